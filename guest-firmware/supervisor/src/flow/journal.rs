//! The run's chain of records, kept by the verifier.
//!
//! One task owns the chain and the leases. An agent can abandon a request at any moment, and that must never leave a
//! record half sent.

use std::sync::Arc;
use std::time::{Duration, Instant};

use cloister_identity::{Digest, Signed, SigningKey, frame};
use cloister_policies::PartyName;
use cloister_protocol::Failure;
use cloister_protocol::record::{Event, LoggedTag, Record, Usage};
use cloister_protocol::verifier::Logged;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{mpsc, oneshot};

use super::leases::{Leases, Purpose};
use crate::clock::Clock;

const PATIENCE: Duration = Duration::from_secs(45);

pub struct Journal(mpsc::UnboundedSender<(Job, oneshot::Sender<Result<(), Failure>>)>);

enum Job {
    Note(Event),
    Charge(Purpose, Usage),
    Seal,
}

struct Keeper<S> {
    /// `None` once an exchange has broken off, since nobody knows then what was logged.
    verifier: Option<S>,
    key: SigningKey,
    clock: Arc<Clock>,
    previous: Digest,
    leases: Leases,
    /// Why nothing more may be sent, not even under an open lease.
    halted: Option<Failure>,
}

impl Journal {
    pub fn start<S>(verifier: S, key: SigningKey, claim: Digest, clock: Arc<Clock>) -> Self
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        let (jobs, mut queue) = mpsc::unbounded_channel::<(Job, oneshot::Sender<_>)>();
        let mut keeper =
            Keeper { verifier: Some(verifier), key, clock, previous: claim, leases: Leases::default(), halted: None };
        tokio::spawn(async move {
            while let Some((job, done)) = queue.recv().await {
                let last = matches!(job, Job::Seal);
                let _ = done.send(keeper.perform(job).await);
                if last {
                    break;
                }
            }
        });
        Self(jobs)
    }

    /// Returns once the event is on the verifier's disk.
    pub async fn note(&self, event: Event) -> Result<(), Failure> {
        self.ask(Job::Note(event)).await
    }

    /// Takes `cost` from a lease. Only the opening of one waits for the verifier.
    pub async fn charge(&self, tags: Vec<LoggedTag>, party: PartyName, cost: Usage) -> Result<(), Failure> {
        self.ask(Job::Charge((tags, party), cost)).await
    }

    pub async fn seal(&self) -> Result<(), Failure> {
        self.ask(Job::Seal).await
    }

    async fn ask(&self, job: Job) -> Result<(), Failure> {
        let (done, result) = oneshot::channel();
        let _ = self.0.send((job, done));
        result.await.unwrap_or_else(|_| Err(Failure::new("the run's log is sealed")))
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> Keeper<S> {
    async fn perform(&mut self, job: Job) -> Result<(), Failure> {
        match job {
            Job::Note(event) => self.append(vec![event]).await,
            Job::Charge(purpose, cost) => self.charge(&purpose, cost).await,
            Job::Seal => {
                let mut events = self.leases.closings();
                events.push(Event::Sealed);
                self.append(events).await
            }
        }
    }

    async fn charge(&mut self, purpose: &Purpose, cost: Usage) -> Result<(), Failure> {
        self.halted.clone().map_or(Ok(()), Err)?;
        // Taken before asking, so that a host that delays the answer cannot lengthen the lease.
        let now = Instant::now();
        if !self.leases.charge(purpose, cost, now) {
            let (renewed, events) = self.leases.renewed(purpose, now);
            self.append(events).await?;
            self.leases = renewed;
            if !self.leases.charge(purpose, cost, now) {
                return Err(Failure::new("more was sent at once than a lease holds"));
            }
        }
        Ok(())
    }

    async fn append(&mut self, events: Vec<Event>) -> Result<(), Failure> {
        let mut previous = self.previous;
        let sign = |event| {
            let record = Signed::new(Record { previous, event }, &self.key);
            previous = record.digest();
            record
        };
        let records: Vec<_> = events.into_iter().map(sign).collect();
        let answer = self.exchange(&records).await.unwrap_or_else(|| Err(Failure::new("the ledger is out of reach")));
        let logged = answer.inspect_err(|failure| self.halted = Some(failure.clone()))?;
        self.previous = previous;
        self.clock.set(logged.now);
        Ok(())
    }

    async fn exchange(&mut self, records: &[Signed<Record>]) -> Option<Result<Logged, Failure>> {
        let mut verifier = self.verifier.take()?;
        let round_trip = async {
            frame::write(&mut verifier, &records).await?;
            frame::read(&mut verifier).await
        };
        let answer = tokio::time::timeout(PATIENCE, round_trip).await.ok()?.ok()?;
        self.verifier = Some(verifier);
        Some(answer)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::DuplexStream;

    use super::*;

    const REQUEST: Usage = Usage { requests: 1, bytes: 1 };

    fn journal() -> (Journal, DuplexStream) {
        let (near, far) = tokio::io::duplex(1 << 16);
        (Journal::start(near, SigningKey::generate(), Digest::of(b"claim"), Arc::new(Clock::new(0))), far)
    }

    async fn charge(journal: &Journal, party: &str) -> Result<(), Failure> {
        journal.charge(Vec::new(), party.parse().unwrap(), REQUEST).await
    }

    async fn reply(verifier: &mut DuplexStream, answer: Result<Logged, Failure>) {
        frame::read::<Vec<Signed<Record>>>(verifier).await.unwrap();
        frame::write(verifier, &answer).await.unwrap();
    }

    #[tokio::test]
    async fn only_the_first_charge_waits_for_the_ledger() {
        let (journal, mut verifier) = journal();
        assert!(tokio::join!(charge(&journal, "a"), reply(&mut verifier, Ok(Logged { now: 1 }))).0.is_ok());
        drop(verifier);
        assert!(charge(&journal, "a").await.is_ok());
        assert_eq!(charge(&journal, "b").await.unwrap_err().0, "the ledger is out of reach");
    }

    #[tokio::test]
    async fn a_lease_that_is_denied_ends_the_open_ones_too() {
        let (journal, mut verifier) = journal();
        assert!(tokio::join!(charge(&journal, "a"), reply(&mut verifier, Ok(Logged { now: 1 }))).0.is_ok());
        assert!(tokio::join!(charge(&journal, "b"), reply(&mut verifier, Err(Failure::new("revoked")))).0.is_err());
        assert_eq!(charge(&journal, "a").await.unwrap_err().0, "revoked");
        assert!(tokio::join!(journal.seal(), reply(&mut verifier, Ok(Logged { now: 2 }))).0.is_ok());
    }
}
