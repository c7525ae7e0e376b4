//! A sandbox's life, as the host sees it. One task owns the machine, and it ends the machine on every path.

use std::sync::Arc;
use std::time::Duration;

use cloister_protocol::link::ToGuest;
use cloister_protocol::mux::{self, End, Opener};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{Notify, OwnedSemaphorePermit, watch};
use tokio::time::{sleep, timeout};

use super::machine::{self, Machine};
use super::{Service, relay};

/// A sandbox that nobody has been connected to for this long has lost its owner.
const UNATTENDED: Duration = Duration::from_secs(30);
/// How long the cause of a sandbox's end is kept for its owner to ask.
const REMEMBERED: Duration = Duration::from_secs(60);
/// A guest that has closed its link is on its way out, and its own exit says more than a kill would.
const LAST_WORDS: Duration = Duration::from_secs(1);

pub struct Sandbox {
    guest: Opener,
    channels: watch::Sender<usize>,
    stop: Notify,
    ended: watch::Sender<Option<String>>,
}

impl Sandbox {
    pub fn watch(machine: Machine, service: Arc<Service>, id: String, slot: OwnedSemaphorePermit) -> Arc<Self> {
        let Machine { backend, mut process, link, simulated } = machine;
        let (guest, incoming) = mux::start(link, End::Outside);
        let sandbox = Arc::new(Self {
            guest,
            channels: watch::Sender::new(0),
            stop: Notify::new(),
            ended: watch::Sender::new(None),
        });
        let this = sandbox.clone();
        tokio::spawn(async move {
            let how = tokio::select! {
                biased;
                exit = process.wait() => Some(exit),
                () = relay::serve(incoming, service.clone(), simulated) => timeout(LAST_WORDS, process.wait()).await.ok(),
                () = this.stop.notified() => None,
                () = this.unattended() => None,
            };
            let how = match how {
                Some(exit) => machine::describe(backend, &exit),
                None => match process.kill().await.stage {
                    Some(stage) => format!("the host stopped it; its last boot stage was \"{stage}\""),
                    None => "the host stopped it".to_owned(),
                },
            };
            drop(slot);
            this.ended.send_replace(Some(how));
            drop(this);
            sleep(REMEMBERED).await;
            service.sandboxes().remove(&id);
        });
        sandbox
    }

    /// Carries one attested channel. All that the host sees of it is TLS.
    pub async fn attach(&self, owner: impl AsyncRead + AsyncWrite) {
        self.channels.send_modify(|count| *count += 1);
        if let Ok(guest) = self.guest.open(&ToGuest::Channel).await {
            let ((mut from_owner, mut to_owner), (mut from_guest, mut to_guest)) =
                (tokio::io::split(owner), tokio::io::split(guest));
            // Neither end half-closes, so the first to leave ends it, even if the other has hung.
            tokio::select! {
                _ = relay::copy(&mut from_owner, &mut to_guest) => {}
                _ = relay::copy(&mut from_guest, &mut to_owner) => {}
            }
        }
        self.channels.send_modify(|count| *count -= 1);
    }

    /// Returns how it ended, once nothing of it is left.
    pub async fn end(&self) -> String {
        self.stop.notify_one();
        let mut ended = self.ended.subscribe();
        ended.wait_for(Option::is_some).await.ok().and_then(|how| how.clone()).unwrap_or_default()
    }

    async fn unattended(&self) {
        let mut channels = self.channels.subscribe();
        loop {
            let _ = channels.wait_for(|count| *count == 0).await;
            if timeout(UNATTENDED, channels.changed()).await.is_err() {
                return;
            }
        }
    }
}
