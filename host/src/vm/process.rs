//! The process that runs a guest.

use std::os::fd::OwnedFd;
use std::process::{ExitStatus, Stdio};
use std::sync::{LazyLock, mpsc};
use std::{io, thread};

use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::net::UnixStream;
use tokio::process::{Child, Command};
use tokio::runtime::Handle;
use tokio::sync::watch;

/// How much is kept of what the VMM and the guest write, however much that is.
const TAIL_BYTES: usize = 2048;
const ERROR_LINES_SHOWN: usize = 3;

/// The process ends when this is dropped, and when this process does, however that happens.
pub struct Vm {
    child: Child,
    serial: Tail,
    errors: Tail,
}

/// How a VM ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Exit {
    /// The VMM's own, which is success whenever the guest reset itself.
    pub status: Option<ExitStatus>,
    /// The end of the VMM's standard error.
    pub last_words: String,
    /// See [`Vm::stage`].
    pub stage: Option<String>,
}

impl Vm {
    /// Runs a VMM's command, and gives the host's end of the link.
    pub fn start(command: std::process::Command) -> io::Result<(Self, UnixStream)> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let mut command = Command::from(command);
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::piped()).stderr(Stdio::piped());
        // In a group of its own, Ctrl-C reaches the host first, which can then say what happened.
        command.process_group(0).kill_on_drop(true);
        let mut child = spawn_for_life(command)?;
        let (serial, errors) = (Tail::of(child.stdout.take()), Tail::of(child.stderr.take()));
        Ok((Self { child, serial, errors }, UnixStream::from_std(ours)?))
    }

    /// Its process id, until it has ended.
    pub fn id(&self) -> Option<u32> {
        self.child.id()
    }

    /// The last line from the firmware or the supervisor: the stage of the boot that it reached, or why it gave up.
    pub fn stage(&self) -> Option<String> {
        self.serial.lines().pop()
    }

    /// The last lines of the serial port, which closes before any agent runs.
    pub fn boot_log(&self) -> Vec<String> {
        self.serial.lines()
    }

    /// Waits for a line of the [`Vm::boot_log`] that holds `words`. False if the VM ends without one.
    pub async fn reach(&mut self, words: &str) -> bool {
        self.serial.0.wait_for(|tail| String::from_utf8_lossy(tail).contains(words)).await.is_ok()
    }

    /// May be cancelled and called again.
    pub async fn wait(&mut self) -> Exit {
        let status = self.child.wait().await.ok();
        self.serial.end().await;
        self.errors.end().await;
        let errors = self.errors.lines();
        let last_words = errors[errors.len().saturating_sub(ERROR_LINES_SHOWN)..].join("; ");
        Exit { status, last_words, stage: self.stage() }
    }

    /// Returns once the process is gone.
    pub async fn kill(&mut self) -> Exit {
        // This fails only if it has ended already.
        let _ = self.child.start_kill();
        self.wait().await
    }
}

impl Exit {
    /// `vmm` is what to call the program.
    pub fn describe(&self, vmm: &str) -> String {
        let how = match self.status {
            Some(status) if status.success() => "the VM stopped".to_owned(),
            Some(status) => format!("{vmm} ended with {status}"),
            None => format!("{vmm} ended"),
        };
        let when = match &self.stage {
            Some(stage) => format!("after \"{stage}\""),
            None => "before the guest reported any stage".to_owned(),
        };
        if self.last_words.is_empty() { format!("{how} {when}") } else { format!("{how} {when}: {}", self.last_words) }
    }
}

/// Printable ASCII only: a guest must not get to drive anyone's terminal.
pub(crate) fn printable(bytes: &[u8]) -> String {
    bytes.iter().filter(|byte| matches!(byte, b' '..=b'~')).map(|&byte| char::from(byte)).collect()
}

/// The end of a stream that is read in the background.
struct Tail(watch::Receiver<Vec<u8>>);

impl Tail {
    fn of(stream: Option<impl AsyncRead + Send + Unpin + 'static>) -> Self {
        let (sender, receiver) = watch::channel(Vec::new());
        tokio::spawn(async move {
            let Some(mut stream) = stream else { return };
            let mut buffer = [0; 512];
            while let Ok(count @ 1..) = stream.read(&mut buffer).await {
                sender.send_modify(|tail| {
                    tail.extend(&buffer[..count]);
                    tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
                });
            }
        });
        Self(receiver)
    }

    fn lines(&self) -> Vec<String> {
        self.0.borrow().split(|&byte| byte == b'\n').map(printable).filter(|line: &String| !line.is_empty()).collect()
    }

    async fn end(&mut self) {
        while self.0.changed().await.is_ok() {}
    }
}

/// Starts a child that the kernel kills when this process dies.
///
/// The kernel ties that to the *thread* that forked, and a runtime retires its threads at will, so every child is
/// forked by one thread that never ends.
#[allow(unsafe_code)]
fn spawn_for_life(mut command: Command) -> io::Result<Child> {
    type Job = Box<dyn FnOnce() + Send>;
    static PARENT: LazyLock<mpsc::Sender<Job>> = LazyLock::new(|| {
        let (sender, jobs) = mpsc::channel::<Job>();
        thread::spawn(move || jobs.into_iter().for_each(|job| job()));
        sender
    });

    let host = getpid();
    let die_with_host = move || {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        if getppid() == Some(host) { Ok(()) } else { Err(io::ErrorKind::BrokenPipe.into()) }
    };
    // SAFETY: between fork and exec the closure only makes two system calls; it allocates nothing and takes no lock.
    unsafe { command.pre_exec(die_with_host) };

    let runtime = Handle::try_current().map_err(io::Error::other)?;
    let (sender, spawned) = mpsc::channel();
    let job = move || {
        let _inside = runtime.enter();
        let _ = sender.send(command.spawn());
    };
    PARENT.send(Box::new(job)).map_err(|_| io::Error::other("the thread that starts VMs has ended"))?;
    spawned.recv().map_err(io::Error::other)?
}
