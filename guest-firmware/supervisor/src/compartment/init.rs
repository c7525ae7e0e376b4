//! The first process of a compartment. It builds the agent's view of the world, gives up every privilege, starts the
//! agent and reaps its orphans. It is a fresh program, so it holds nothing of the supervisor's memory.

use std::fs::File;
use std::io::{self, ErrorKind, Seek, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use cloister_identity::frame;
use cloister_protocol::Failure;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mount::MountFlags;
use rustix::process::{DumpableBehavior, WaitOptions, set_dumpable_behavior, wait};
use rustix::thread::UnshareFlags;

use super::trace::Tracer;
use super::{Launch, Role, Start, Work, confine, mounts, scratch, shared, shell_status, unshare};
use crate::step::Step;
use crate::steward;

pub fn init() -> ExitCode {
    let Ok((launch, tracer)) = prepare() else { return ExitCode::FAILURE };
    let start = match &launch.work {
        Work::Command(start) => start,
        Work::Steward(variables) => {
            let status = match tracer {
                None => Ok(steward::run(variables)),
                Some(tracer) => tracer.supervise(&launch.profile, false, || {
                    // Its entries in /proc would lead to the supervisor's own file, outside the compartment.
                    let hidden = set_dumpable_behavior(DumpableBehavior::NotDumpable).map_err(io::Error::from);
                    hidden.and_then(|()| confine::filter_calls(&launch)).map_or(u8::MAX, |()| steward::run(variables))
                }),
            };
            return status.unwrap_or(u8::MAX).into();
        }
        Work::Forked => loop {
            std::thread::park();
        },
    };
    let status = command(start).and_then(|mut command| match tracer {
        None => command.spawn().map(|agent| reap(agent.id())),
        Some(tracer) => tracer.supervise(&launch.profile, start.is_declared, || {
            not_started(start, &confine::filter_calls(&launch).map_or_else(|error| error, |()| command.exec()))
        }),
    });
    ExitCode::from(status.unwrap_or_else(|error| not_started(start, &error)))
}

/// Standard input is a socket to the supervisor. Before the agent exists, it is shut for all but the work's input.
fn prepare() -> io::Result<(Launch, Option<Tracer>)> {
    let mut control = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let launch: Launch = frame::read_blocking(&mut control)?;
    let confined = build_root(&launch).and_then(|()| confine::apply(&launch));
    let tracer = confined.and_then(|()| launch.profile.is_traced().then(Tracer::connect).transpose());
    frame::write_blocking(&mut control, &tracer.as_ref().map(drop).map_err(Failure::new))?;
    match launch.work {
        Work::Steward(_) => {}
        Work::Command(Start { input: None, .. }) => control.shutdown(Shutdown::Write)?,
        _ => control.shutdown(Shutdown::Both)?,
    }
    Ok((launch, tracer?))
}

fn build_root(launch @ Launch { role, limits, code, .. }: &Launch) -> io::Result<()> {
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
    if launch.is_steward() {
        mounts::terminals(&inside("/dev"))?;
    }
    mounts::processes(&inside("/proc"), *role != Role::Alone)?;
    for (name, place) in scratch::writable(*role) {
        mounts::bind(&scratch::path(name), &inside(place), MountFlags::empty())?;
    }
    if !matches!(role, Role::Child(_)) {
        mounts::bind(&scratch::path("input"), &inside("/input"), MountFlags::RDONLY)?;
    }
    for (source, place) in shared::views(*role, *code) {
        mounts::bind(&source, &inside(place), MountFlags::RDONLY)?;
    }
    mounts::pivot(&root)
}

fn command(Start { words, environment, input, .. }: &Start) -> io::Result<Command> {
    let (program, arguments) = words.split_first().ok_or(ErrorKind::NotFound)?;
    let mut command = Command::new(program);
    if let Some(input) = input {
        let mut stdin = File::from(memfd_create("input", MemfdFlags::CLOEXEC)?);
        stdin.write_all(input.as_bytes()).and_then(|()| stdin.rewind())?;
        command.stdin(stdin);
    }
    command.args(arguments).envs(environment).current_dir("/work");
    Ok(command)
}

/// Gives a shell's status for it.
fn not_started(start: &Start, error: &io::Error) -> u8 {
    let program = start.words.first().map_or("", String::as_str);
    eprintln!("cloister: cannot start {program} in the sandbox: {error}; check its name, mode, #! line and manifest");
    if error.kind() == ErrorKind::NotFound { 127 } else { 126 }
}

/// Gives the agent's exit status.
fn reap(agent: u32) -> u8 {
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
