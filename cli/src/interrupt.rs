//! Ctrl-C and SIGTERM: the command gets a moment to end what it started.

use std::time::Duration;

use tokio::runtime::Runtime;
use tokio::sync::watch;

/// The status of a command that was interrupted, as shells have it.
pub const INTERRUPTED: u8 = 130;
/// Past this, the process exits wherever it is stuck. Whatever it started watches for that.
const GRACE: Duration = Duration::from_secs(8);

#[derive(Clone)]
pub struct Interrupt(watch::Receiver<bool>);

/// For one run. Its tasks only hand messages to each other, which is quickest on one thread.
pub fn runtime_for_one_run() -> std::io::Result<Runtime> {
    tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()
}

impl Interrupt {
    pub fn watch(runtime: &Runtime) -> std::io::Result<Self> {
        Self::with_grace(runtime, GRACE)
    }

    /// For a command that has data to save first.
    pub fn watch_patiently(runtime: &Runtime) -> std::io::Result<Self> {
        Self::with_grace(runtime, 15 * GRACE)
    }

    /// For a service that first waits this long for its work to end.
    pub fn watch_draining(runtime: &Runtime, drain: Duration) -> std::io::Result<Self> {
        Self::with_grace(runtime, drain + GRACE)
    }

    fn with_grace(runtime: &Runtime, grace: Duration) -> std::io::Result<Self> {
        let _inside = runtime.enter();
        let (signal, (sender, receiver)) = (listen()?, watch::channel(false));
        runtime.spawn(async move {
            signal.await;
            sender.send_replace(true);
            tokio::time::sleep(grace).await;
            std::process::exit(INTERRUPTED.into());
        });
        Ok(Self(receiver))
    }

    pub fn has_come(&self) -> bool {
        *self.0.borrow()
    }

    /// Returns once it has come, and then `drained` has or `patience` has passed.
    pub async fn wait_and_drain(self, patience: Duration, drained: impl Future<Output = ()>) {
        self.wait().await;
        let _ = tokio::time::timeout(patience, drained).await;
    }

    pub async fn wait(mut self) {
        let _ = self.0.wait_for(|interrupted| *interrupted).await;
    }
}

#[cfg(unix)]
fn listen() -> std::io::Result<impl Future<Output = ()> + use<>> {
    use tokio::signal::unix::{SignalKind, signal};

    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

#[cfg(windows)]
fn listen() -> std::io::Result<impl Future<Output = ()> + use<>> {
    let mut interrupt = tokio::signal::windows::ctrl_c()?;
    Ok(async move { drop(interrupt.recv().await) })
}

pub fn runtime() -> anyhow::Result<tokio::runtime::Runtime> {
    Ok(tokio::runtime::Builder::new_current_thread().enable_all().build()?)
}
