//! A compartment: a process tree that can reach nothing but its own files and the supervisor's door.

mod confine;
mod init;
mod memory;
pub mod mounts;
mod scratch;
mod syscalls;

use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

use cloister_identity::frame;
use cloister_protocol::Failure;
use cloister_protocol::owner::{Ending, Limits};
use rustix::thread::UnshareFlags;
use serde::{Deserialize, Serialize};
use tokio::net::{TcpListener, UnixStream};
use tokio::process::{Child, ChildStderr, ChildStdout, Command};

pub use self::init::init;
use self::memory::MemoryLimit;
pub use self::scratch::Scratch;
use crate::step::Step;

pub const INIT_ARGUMENT: &str = "--compartment";
/// Where the gateway listens, in the compartment's own network namespace.
pub const DOOR: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 3128);
/// In a compartment, this holds the gateway's certificate and no other: no other could ever be seen there.
pub const TRUSTED_CERTIFICATES: &str = "/etc/ssl/certs/ca-certificates.crt";

#[derive(Serialize, Deserialize)]
pub struct Launch {
    pub command: Vec<String>,
    pub environment: BTreeMap<String, String>,
    pub limits: Limits,
    pub in_vm: bool,
}

pub struct Compartment {
    init: Child,
    memory: MemoryLimit,
}

/// The supervisor's ends of all that connects it to a compartment.
pub struct Ends {
    pub door: TcpListener,
    pub stdout: ChildStdout,
    pub stderr: ChildStderr,
}

impl Compartment {
    /// Returns once the confinement is complete, or with the reason why it could not be.
    pub async fn start(_: &Scratch, launch: Launch) -> io::Result<(Self, Ends)> {
        let memory = MemoryLimit::new(&launch)?;
        let (mut control, theirs) = UnixStream::pair()?;
        let theirs = theirs.into_std()?;
        theirs.set_nonblocking(false)?;
        let runtime = tokio::runtime::Handle::current();
        // These namespaces belong to a thread, so one is spent on making them, the door in them, and the first process.
        let maker = std::thread::spawn(move || {
            let _entered = runtime.enter();
            spawn_in_namespaces(theirs.into())
        });
        let (mut init, door) = maker.join().map_err(|_| io::Error::other("cannot start the compartment"))??;
        memory.admit(init.id().ok_or(io::ErrorKind::NotFound)?)?;
        frame::write(&mut control, &launch).await?;
        let confined: Result<(), Failure> = frame::read(&mut control).await.step("start the compartment")?;
        confined.map_err(io::Error::other)?;
        let (stdout, stderr) = init.stdout.take().zip(init.stderr.take()).ok_or(io::ErrorKind::BrokenPipe)?;
        Ok((Self { init, memory }, Ends { door, stdout, stderr }))
    }

    pub async fn wait(&mut self) -> io::Result<Ending> {
        let status = tokio::select! {
            status = self.init.wait() => status?,
            () = self.memory.exceeded() => return Ok(Ending::OutOfMemory),
        };
        if self.memory.has_killed() {
            return Ok(Ending::OutOfMemory);
        }
        Ok(Ending::Status(shell_status(status.code(), status.signal())))
    }

    /// When this returns, no process of the compartment is left: a PID namespace's first process is the last to go.
    pub async fn kill(&mut self) -> io::Result<()> {
        if self.init.try_wait()?.is_none() {
            self.init.kill().await?;
        }
        Ok(())
    }
}

#[expect(unsafe_code, reason = "rustix marks unshare as unsafe for the sake of one flag")]
pub fn unshare(namespaces: UnshareFlags) -> rustix::io::Result<()> {
    assert!(!namespaces.contains(UnshareFlags::FILES));
    // SAFETY: the danger is in unsharing the descriptor table, which the assertion rules out.
    unsafe { rustix::thread::unshare_unsafe(namespaces) }
}

fn shell_status(code: Option<i32>, signal: Option<i32>) -> u8 {
    code.or(signal.map(|signal| 128 + signal)).and_then(|status| status.try_into().ok()).unwrap_or(u8::MAX)
}

fn spawn_in_namespaces(control: OwnedFd) -> io::Result<(Child, TcpListener)> {
    unshare(UnshareFlags::NEWNET | UnshareFlags::NEWPID | UnshareFlags::NEWIPC | UnshareFlags::NEWUTS)
        .step("make the compartment's namespaces")?;
    rustix::system::sethostname(b"localhost")?;
    raise_loopback().step("start the compartment's loopback interface")?;
    let door = std::net::TcpListener::bind(DOOR)?;
    door.set_nonblocking(true)?;
    let mut command = Command::new("/proc/self/exe");
    command.arg(INIT_ARGUMENT).env_clear().stdin(control).stdout(Stdio::piped()).stderr(Stdio::piped());
    Ok((command.kill_on_drop(true).spawn().step("start the compartment")?, TcpListener::from_std(door)?))
}

#[expect(unsafe_code, reason = "interface flags are set by ioctl")]
fn raise_loopback() -> io::Result<()> {
    use std::os::fd::AsRawFd;

    let socket = std::net::UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    let mut name = [0; libc::IFNAMSIZ];
    name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
    let request =
        libc::ifreq { ifr_name: name, ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags: libc::IFF_UP as _ } };
    // SAFETY: the socket is open, and SIOCSIFFLAGS only reads the name and flags of an `ifreq` that outlives the call.
    match unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &request) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
