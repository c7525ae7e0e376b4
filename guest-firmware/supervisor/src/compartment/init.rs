//! The first process of a compartment. It builds the agent's view of the world, gives up every privilege, starts the
//! agent and reaps its orphans. It is a fresh program, so it holds nothing of the supervisor's memory.

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};

use cloister_identity::frame;
use cloister_protocol::Failure;
use rustix::mount::MountFlags;
use rustix::process::{WaitOptions, wait};
use rustix::thread::UnshareFlags;

use super::{Launch, TRUSTED_CERTIFICATES, confine, mounts, scratch, shell_status, unshare};
use crate::step::Step;

const VARIABLES: [(&str, &str); 6] = [
    ("PATH", "/usr/local/bin:/usr/bin:/bin"),
    ("HOME", "/work"),
    ("USER", "agent"),
    ("LANG", "C.UTF-8"),
    ("TMPDIR", "/tmp"),
    // Output is a pipe, which Python would otherwise not write to until the script ends.
    ("PYTHONUNBUFFERED", "1"),
];

pub fn init() -> ExitCode {
    prepare().map_or(ExitCode::FAILURE, |launch| ExitCode::from(supervise(&launch)))
}

/// Standard input is a socket to the supervisor. It is shut before the agent exists.
fn prepare() -> io::Result<Launch> {
    let mut control = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let launch: Launch = frame::read_blocking(&mut control)?;
    let confined = build_root().and_then(|()| confine::apply(&launch.limits));
    frame::write_blocking(&mut control, &confined.as_ref().map_err(Failure::new))?;
    control.shutdown(std::net::Shutdown::Both)?;
    confined.map(|()| launch)
}

fn build_root() -> io::Result<()> {
    unshare(UnshareFlags::NEWNS | UnshareFlags::NEWCGROUP).step("make the compartment's namespaces")?;
    mounts::make_private()?;
    let root = scratch::path("root");
    let inside = |path: &str| root.join(path.trim_start_matches('/'));
    mounts::bind(Path::new("/"), &root, MountFlags::RDONLY)?;
    mounts::devices(&inside("/dev"))?;
    mounts::processes(&inside("/proc"))?;
    for (name, place) in scratch::WRITABLE {
        mounts::bind(&scratch::path(name), &inside(place), MountFlags::empty())?;
    }
    mounts::bind(&scratch::path("input"), &inside("/input"), MountFlags::RDONLY)?;
    mounts::bind(&scratch::path("ca.pem"), &inside(TRUSTED_CERTIFICATES), MountFlags::RDONLY)?;
    mounts::pivot(&root)
}

/// The agent's exit status, or a shell's for a command that could not start.
fn supervise(launch: &Launch) -> u8 {
    let Some((program, arguments)) = launch.command.split_first() else { return 127 };
    let mut command = Command::new(program);
    command.args(arguments).envs(VARIABLES).envs(&launch.environment).current_dir("/work").stdin(Stdio::null());
    let agent = match command.spawn() {
        Ok(agent) => agent.id(),
        Err(error) => {
            eprintln!(
                "cloister: cannot start {program} in the sandbox: {error}; check its name, its mode and its #! line"
            );
            return if error.kind() == ErrorKind::NotFound { 127 } else { 126 };
        }
    };
    loop {
        match wait(WaitOptions::empty()) {
            Ok(Some((process, status))) if process.as_raw_pid().cast_unsigned() == agent => {
                return shell_status(status.exit_status(), status.terminating_signal());
            }
            Ok(_) | Err(rustix::io::Errno::INTR) => {}
            Err(_) => return u8::MAX,
        }
    }
}
