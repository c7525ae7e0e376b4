//! The first process of a compartment. It builds the agent's view of the world, gives up every privilege, starts the
//! agent and reaps its orphans. It is a fresh program, so it holds nothing of the supervisor's memory.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind, Seek, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, ExitCode};

use cloister_identity::frame;
use cloister_protocol::Failure;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mount::MountFlags;
use rustix::process::{WaitOptions, wait};
use rustix::thread::UnshareFlags;

use super::{Launch, Role, Work, confine, mounts, scratch, shared, shell_status, unshare};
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
    match prepare().map(|launch| launch.work) {
        Ok(Work::Command { words, environment, input }) => {
            ExitCode::from(supervise(&words, &environment, input.as_deref()))
        }
        Ok(Work::Forked) => loop {
            std::thread::park();
        },
        Err(_) => ExitCode::FAILURE,
    }
}

/// A compartment's environment: the usual variables, and then `given`.
pub fn variables(given: impl IntoIterator<Item = (String, String)>) -> BTreeMap<String, String> {
    let mut all: BTreeMap<_, _> =
        VARIABLES.into_iter().map(|(name, value)| (name.into(), value.into())).chain(given).collect();
    let module = shared::MODULE_INSIDE;
    all.entry("PYTHONPATH".into()).and_modify(|path| *path += &format!(":{module}")).or_insert(module.into());
    all
}

/// Standard input is a socket to the supervisor. Before the agent exists, it is shut for all but the work's input.
fn prepare() -> io::Result<Launch> {
    let mut control = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let launch: Launch = frame::read_blocking(&mut control)?;
    let confined = build_root(&launch).and_then(|()| confine::apply(&launch.limits, launch.role));
    frame::write_blocking(&mut control, &confined.as_ref().map_err(Failure::new))?;
    let is_input = matches!(launch.work, Work::Command { input: None, .. });
    control.shutdown(if is_input { Shutdown::Write } else { Shutdown::Both })?;
    confined.map(|()| launch)
}

fn build_root(Launch { role, limits, .. }: &Launch) -> io::Result<()> {
    unshare(UnshareFlags::NEWNS | UnshareFlags::NEWCGROUP).step("make the compartment's namespaces")?;
    mounts::make_private()?;
    if let Role::Child(_) = role {
        // Over the agent's files, in this namespace alone.
        scratch::mount_own(limits.disk_mib, *role)?;
    }
    let root = scratch::path("root");
    let inside = |path: &str| root.join(path.trim_start_matches('/'));
    mounts::bind(Path::new("/"), &root, MountFlags::RDONLY)?;
    mounts::devices(&inside("/dev"))?;
    mounts::processes(&inside("/proc"), *role != Role::Alone)?;
    for (name, place) in scratch::writable(*role) {
        mounts::bind(&scratch::path(name), &inside(place), MountFlags::empty())?;
    }
    if !matches!(role, Role::Child(_)) {
        mounts::bind(&scratch::path("input"), &inside("/input"), MountFlags::RDONLY)?;
    }
    for (source, place) in shared::views(*role) {
        mounts::bind(&source, &inside(place), MountFlags::RDONLY)?;
    }
    mounts::pivot(&root)
}

/// The agent's exit status, or a shell's for a command that could not start.
fn supervise(words: &[String], environment: &BTreeMap<String, String>, input: Option<&str>) -> u8 {
    let Some((program, arguments)) = words.split_first() else { return 127 };
    let start = || {
        let mut command = Command::new(program);
        if let Some(input) = input {
            let mut stdin = File::from(memfd_create("input", MemfdFlags::CLOEXEC)?);
            stdin.write_all(input.as_bytes()).and_then(|()| stdin.rewind())?;
            command.stdin(stdin);
        }
        command.args(arguments).envs(environment).current_dir("/work").spawn()
    };
    let agent = match start() {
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
