//! One run of a sandbox that takes orders: from a start or a resume, to its end or its next long pause.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cloister_attestation::Timestamp;
use cloister_identity::{Verdict, frame};
use cloister_policies::Name;
use cloister_protocol::kept::Kept;
use cloister_protocol::mux::{Opener, Stream};
use cloister_protocol::owner::{Ending, Outcome, Request, Sink};
use cloister_protocol::{Failure, RelativePath};
use tokio::sync::{Notify, oneshot, watch};

use super::volumes::Held;
use super::{Orders, Roster, after};
use crate::session::{Ready, Tether};
use crate::{Error, Job, Observer, Placement};

/// In seconds, before the supervisor ends the run.
const TIME_TO_SEAL: u64 = 600;

pub struct Life {
    /// At which it can still be paused or saved.
    pub last_moment: Timestamp,
    pub verdict: Verdict,
    pub orders: Orders,
    pub woke: bool,
    pub can_sleep: bool,
    pub placement: Placement,
    pub host_id: String,
    requests: Opener,
    halted: watch::Sender<bool>,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    stop: Notify,
    /// The VM is to be saved, and not destroyed.
    sleeps: AtomicBool,
    why_it_ended: watch::Sender<Option<String>>,
}

/// Such a sandbox has no output of its own.
struct Witness(Option<oneshot::Sender<Verdict>>);

impl Life {
    pub async fn start(
        roster: Arc<Roster>,
        (placement, host_id): (Placement, String),
        job: Job,
        (held, state): (Held, Option<Name>),
    ) -> Result<Self, Error> {
        let opens = held.volumes.iter().cloned().map(Kept::Volume).chain(state.map(Kept::State)).collect();
        let last_moment = after(job.limits.seconds - TIME_TO_SEAL.min(job.limits.seconds / 2));
        let ((ready, is_ready), (attested, verdict)) = (oneshot::channel(), oneshot::channel());
        let (halted, shared) = (watch::Sender::new(false), Arc::new(Shared::default()));
        let own = (placement.clone(), host_id.clone(), halted.subscribe(), shared.clone());
        let task = tokio::spawn(async move {
            let (placement, id, halted, shared) = own;
            let (tether, mut witness) =
                (Tether { opens, shelf: Some(&roster.shelf), halted, ready }, Witness(Some(attested)));
            let mut outcome = roster
                .owner
                .attend((&placement, &id), &job, &mut witness, pin!(shared.stop.notified()), Some(tether))
                .await;
            if !(shared.sleeps.load(Ordering::Relaxed) && outcome.is_ok()) {
                outcome = placement.clear_away(&id, outcome).await;
            }
            drop(held);
            let why = in_words(&outcome);
            shared.why_it_ended.send_replace(Some(why.clone()));
            outcome.err().unwrap_or_else(|| Failure::new(why).into())
        });
        let (Ok(verdict), Ok(Ready { requests, woke, can_sleep })) = (verdict.await, is_ready.await) else {
            return Err(task.await.unwrap_or(Error::Interrupted));
        };
        Ok(Self {
            last_moment,
            verdict,
            orders: Orders::attested(requests.clone()),
            woke,
            can_sleep,
            placement,
            host_id,
            requests,
            halted,
            shared,
        })
    }

    pub async fn open(&self, request: &Request) -> io::Result<Stream> {
        self.requests.open(request).await
    }

    pub async fn halt(&self) -> Result<(), Error> {
        self.halted.send_replace(true);
        let halted = self.placement.within_patience(self.placement.host.pause(&self.host_id)).await;
        self.halted.send_replace(halted.is_ok());
        halted
    }

    pub async fn go_on(&self) -> Result<(), Error> {
        if !*self.halted.borrow() {
            return Ok(());
        }
        let steps = async {
            self.placement.host.resume(&self.host_id).await?;
            self.halted.send_replace(false);
            Ok(frame::read::<Result<(), Failure>>(&mut self.open(&Request::CatchUp).await?).await??)
        };
        self.placement.within_patience(steps).await
    }

    pub fn set_to_sleep(&self, sleeps: bool) {
        self.shared.sleeps.store(sleeps, Ordering::Relaxed);
    }

    /// Returns once its log is sealed and its VM is gone.
    pub async fn end(&self) {
        self.shared.stop.notify_one();
        self.ended().await;
    }

    pub async fn ended(&self) -> String {
        let mut why = self.shared.why_it_ended.subscribe();
        why.wait_for(Option::is_some).await.ok().and_then(|why| why.clone()).unwrap_or_default()
    }
}

impl Observer for Witness {
    fn attested(&mut self, verdict: &Verdict) {
        if let Some(to) = self.0.take() {
            let _ = to.send(verdict.clone());
        }
    }

    fn file(&mut self, _: &RelativePath) -> io::Result<()> {
        Ok(())
    }

    fn write(&mut self, _: Sink, _: &[u8]) -> io::Result<()> {
        Ok(())
    }
}

fn in_words(outcome: &Result<Outcome, Error>) -> String {
    match outcome {
        Ok(Outcome::Ended { ending: Ending::TimedOut, .. }) => "it reached the longest time between two pauses",
        Ok(Outcome::Ended { ending: Ending::OutOfMemory, .. }) => "it ran out of memory; raise --memory",
        Ok(Outcome::Ended { ending: Ending::TooManyRefusals, .. }) => {
            "too many of its requests were refused; `cloister policy explain` shows why"
        }
        Ok(Outcome::Withheld) => "it ended, and why is withheld, as it had read data that \"caller\" may not have",
        Ok(_) => "it ended",
        Err(error) => return error.to_string(),
    }
    .into()
}
