//! The run's one conversation with its verifier: the chain of records, the leases, and what the owner's stores say.
//!
//! An agent can abandon a request at any moment, and that must never leave a message half sent. So each exchange runs
//! in a task of its own, and they take turns.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use cloister_identity::{Digest, Signed, SigningKey, frame};
use cloister_policies::{Label, PartyName, SecretName};
use cloister_protocol::Failure;
use cloister_protocol::record::{Event, Lease, Record, Usage};
use cloister_protocol::verifier::{Declined, Detail, Granted, Reply, Request, Secret, Standing};
use tokio::sync::{OwnedMutexGuard, watch};

use super::leases::{LeaseKey, Leases};
use crate::clock::Clock;
use crate::host::Duplex;
use crate::tasks::lock;

const PATIENCE: Duration = Duration::from_secs(45);
/// Notes wait this long for company, so that a burst of them costs the verifier one write.
const GATHER: Duration = Duration::from_millis(100);
const BATCH: usize = 256;

pub type Rotated = Box<dyn Fn(BTreeMap<SecretName, Secret>) + Send + Sync>;

pub struct Journal {
    line: Arc<tokio::sync::Mutex<Line>>,
    state: Mutex<State>,
    clock: Arc<Clock>,
    rotated: Rotated,
    revoked: watch::Sender<BTreeSet<String>>,
}

struct Line {
    /// `None` once an exchange has broken off, since nobody knows then what was logged.
    verifier: Option<Box<dyn Duplex>>,
    key: SigningKey,
    previous: Digest,
    /// The verifier's last answer about each party.
    remembered: BTreeMap<PartyName, Arc<Label>>,
}

#[derive(Default)]
struct State {
    leases: Leases,
    /// Each with its compartment. They are logged before anything that comes after them.
    notes: Vec<(u32, Event)>,
    /// Those that have been given pseudonyms since the last record was logged.
    subjects: BTreeSet<String>,
    gathering: bool,
    standing: Arc<Standing>,
    /// Counts the changes to the stored grants.
    revision: u64,
    /// Why nothing more may be sent, not even under an open lease.
    halted: Option<Failure>,
}

impl Journal {
    pub fn new(
        verifier: impl Duplex,
        key: SigningKey,
        claim: Digest,
        standing: Standing,
        clock: Arc<Clock>,
        rotated: Rotated,
    ) -> Arc<Self> {
        let line = Arc::new(
            Line { verifier: Some(Box::new(verifier)), key, previous: claim, remembered: BTreeMap::new() }.into(),
        );
        Arc::new(Self {
            line,
            state: Mutex::new(State { standing: standing.into(), ..State::default() }),
            clock,
            rotated,
            revoked: watch::Sender::default(),
        })
    }

    /// The names of the agents that are cut off.
    pub fn revoked(&self) -> watch::Receiver<BTreeSet<String>> {
        self.revoked.subscribe()
    }

    pub fn standing(&self) -> (Arc<Standing>, u64) {
        let state = lock(&self.state);
        (state.standing.clone(), state.revision)
    }

    /// For an event that lets nothing out, and so need not wait for the disk.
    pub fn note(self: &Arc<Self>, compartment: u32, event: Event) {
        let mut state = lock(&self.state);
        state.notes.push((compartment, event));
        if !std::mem::replace(&mut state.gathering, true) {
            let this = self.clone();
            tokio::spawn(async move {
                tokio::time::sleep(GATHER).await;
                lock(&this.state).gathering = false;
                // A ledger that has failed halts the run's leases and fails its seal.
                let _ = this.append(&mut *this.line.lock().await, None).await;
            });
        }
    }

    /// Call this before noting or logging a record with the subject's pseudonym.
    pub fn mention(&self, subject: String) {
        lock(&self.state).subjects.insert(subject);
    }

    /// Holds back an agent that makes notes faster than they are logged.
    pub async fn catch_up(self: &Arc<Self>) {
        if lock(&self.state).notes.len() > BATCH {
            let _ = self.in_turn(async |this, mut line| this.append(&mut line, None).await).await;
        }
    }

    /// Returns once the event is on the verifier's disk.
    pub async fn log(self: &Arc<Self>, compartment: u32, event: Event, detail: Detail) -> Result<(), Declined> {
        self.in_turn(async move |this, mut line| this.append(&mut line, Some((compartment, event, detail))).await).await
    }

    /// The same, for an event that was decided under the grants of `revision`, and only while those stand.
    pub async fn log_decided(
        self: &Arc<Self>,
        (compartment, revision): (u32, u64),
        event: Event,
        detail: Detail,
    ) -> Result<(), Declined> {
        self.in_turn(async move |this, mut line| {
            if this.standing().1 != revision {
                return Err(Declined::Stale);
            }
            this.append(&mut line, Some((compartment, event, detail))).await
        })
        .await
    }

    /// Takes `cost` from an open lease, if that can be done.
    pub fn charge(&self, key: &LeaseKey, cost: Usage) -> bool {
        let mut state = lock(&self.state);
        state.halted.is_none() && state.leases.charge(key, cost, Instant::now())
    }

    pub fn refund(&self, key: &LeaseKey, cost: Usage, charged: Instant) {
        lock(&self.state).leases.refund(key, cost, charged);
    }

    /// Logs `lease` under the next number, and takes `cost` from it. `revision` is that of the grants it rests on, and
    /// `told` is what its party will be remembered to know.
    pub async fn open(
        self: &Arc<Self>,
        (compartment, revision): (u32, u64),
        key: Arc<LeaseKey>,
        (lease, told): (Lease, Label),
        cost: Usage,
    ) -> Result<(), Declined> {
        self.in_turn(async move |this, mut line| {
            let (asked, bound) = (Instant::now(), lease.bound);
            let number = {
                let state = &mut *lock(&this.state);
                state.halted.clone().map_or(Ok(()), |failure| Err(Declined::Failed(failure)))?;
                if state.revision != revision {
                    return Err(Declined::Stale);
                } else if state.leases.charge(&key, cost, asked) {
                    return Ok(());
                }
                state.notes.extend(state.leases.close_spent(&key, asked).into_iter().map(|closed| (0, closed)));
                state.leases.next_number()
            };
            let opened = Event::LeaseOpened(Lease { number, ..lease });
            this.append(&mut line, Some((compartment, opened, Detail::Told(told)))).await?;
            let mut state = lock(&this.state);
            state.leases.add(key.clone(), bound, asked);
            let overfull = || Declined::Failed(Failure::new("more was sent at once than a lease holds"));
            state.leases.charge(&key, cost, asked).then_some(()).ok_or_else(overfull)
        })
        .await
    }

    /// For a request that neither logs nor recalls.
    pub async fn call(self: &Arc<Self>, request: Request) -> Result<Granted, Failure> {
        self.in_turn(async move |this, mut line| this.exchange(&mut line, &request).await).await.map_err(failure)
    }

    /// All that the party has been told, in any run.
    pub async fn recall(self: &Arc<Self>, party: PartyName) -> Result<Arc<Label>, Failure> {
        let recalled = self.in_turn(async move |this, mut line| {
            if let Granted::Remembered(label) = this.exchange(&mut line, &Request::Recall(party.clone())).await? {
                line.remembered.insert(party.clone(), label.into());
            }
            line.remembered.get(&party).cloned().ok_or_else(out_of_reach)
        });
        recalled.await.map_err(failure)
    }

    /// Whatever is sent next needs a new one, and so the verifier's word.
    pub fn close_leases(&self) {
        let state = &mut *lock(&self.state);
        state.notes.extend(state.leases.close_all().into_iter().map(|closed| (0, closed)));
    }

    /// Closes every lease and ends the log.
    pub async fn seal(self: &Arc<Self>) -> Result<(), Failure> {
        let sealed = self.in_turn(async |this, mut line| {
            lock(&this.state).halted.get_or_insert_with(|| Failure::new("the run's log is sealed"));
            this.close_leases();
            let sealed = this.append(&mut line, Some((0, Event::Sealed, Detail::None))).await;
            line.verifier = None;
            sealed
        });
        sealed.await.map_err(failure)
    }

    async fn in_turn<T: Send + 'static, F: Future<Output = Result<T, Declined>> + Send>(
        self: &Arc<Self>,
        work: impl FnOnce(Arc<Self>, OwnedMutexGuard<Line>) -> F + Send + 'static,
    ) -> Result<T, Declined> {
        let this = self.clone();
        let task = tokio::spawn(async move { work(this.clone(), this.line.clone().lock_owned().await).await });
        task.await.unwrap_or_else(|_| Err(out_of_reach()))
    }

    /// Logs the notes, then `last`. What is not logged stays for the next time.
    async fn append(&self, line: &mut Line, mut last: Option<(u32, Event, Detail)>) -> Result<(), Declined> {
        loop {
            let mut events: Vec<_> = lock(&self.state).notes.iter().take(BATCH + 1).cloned().collect();
            let (notes, mut detail, is_last) = (events.len(), Detail::None, events.len() <= BATCH);
            if let Some((compartment, event, own)) = last.take_if(|_| is_last) {
                events.push((compartment, event));
                detail = own;
            }
            if events.is_empty() {
                return Ok(());
            }
            let mut previous = line.previous;
            let sign = |(compartment, event)| {
                let record = Signed::new(Record { previous, compartment, event }, &line.key);
                previous = record.digest();
                record
            };
            let records = events.into_iter().map(sign).collect();
            let revision = lock(&self.state).revision;
            let subjects = lock(&self.state).subjects.clone();
            self.exchange(line, &Request::Log { records, detail, subjects: subjects.clone() }).await?;
            line.previous = previous;
            let mut state = lock(&self.state);
            state.subjects.retain(|subject| !subjects.contains(subject));
            state.notes.drain(..notes);
            if is_last {
                return Ok(());
            } else if state.revision != revision
                && matches!(last, Some((_, Event::LeaseOpened(_) | Event::Asked { .. }, _)))
            {
                return Err(Declined::Stale);
            }
        }
    }

    async fn exchange(&self, line: &mut Line, request: &Request) -> Result<Granted, Declined> {
        let round_trip = async {
            let mut verifier = line.verifier.take()?;
            frame::write(&mut verifier, request).await.ok()?;
            let reply: Reply = frame::read(&mut verifier).await.ok()?;
            line.verifier = Some(verifier);
            Some(reply)
        };
        let outcome = match tokio::time::timeout(PATIENCE, round_trip).await {
            Ok(Some(reply)) => self.absorb(reply),
            _ => Err(out_of_reach()),
        };
        if let Err(Declined::Failed(failure)) = &outcome {
            lock(&self.state).halted.get_or_insert_with(|| failure.clone());
        }
        outcome
    }

    fn absorb(&self, Reply { now, standing, secrets, revoked, outcome }: Reply) -> Result<Granted, Declined> {
        self.clock.set(now);
        revoked.map(|revoked| self.revoked.send_replace(revoked));
        if !secrets.is_empty() {
            (self.rotated)(secrets);
        }
        if let Some(standing) = standing {
            let mut state = lock(&self.state);
            state.revision += u64::from(standing.grants != state.standing.grants);
            state.standing = standing.into();
        }
        outcome
    }
}

pub fn failure(declined: Declined) -> Failure {
    match declined {
        Declined::Failed(failure) | Declined::Unkept(failure) => failure,
        Declined::Stale | Declined::OverBudget(_) => Failure::new("the verifier keeps declining"),
    }
}

fn out_of_reach() -> Declined {
    Declined::Failed(Failure::new("the ledger is out of reach"))
}

#[cfg(test)]
mod tests {
    use tokio::io::DuplexStream;

    use super::super::leases::tests::{REQUEST, to};
    use super::*;

    fn journal() -> (Arc<Journal>, DuplexStream) {
        let ((near, far), clock) = (tokio::io::duplex(1 << 16), Arc::new(Clock::new(0)));
        (
            Journal::new(
                near,
                SigningKey::generate(),
                Digest::of(b"claim"),
                Standing::default(),
                clock,
                Box::new(drop),
            ),
            far,
        )
    }

    async fn open(journal: &Arc<Journal>, party: &str) -> Result<(), String> {
        let (key, party) = (to(party), party.parse().unwrap());
        let bound = key.bound(REQUEST);
        let lease =
            Lease { number: 0, tags: vec![], party, onward: vec![], grants: vec![], approval: None, bound, seconds: 1 };
        journal.open((0, 0), key, (lease, Label::default()), REQUEST).await.map_err(|declined| failure(declined).0)
    }

    /// Gives the number of records that it was sent.
    async fn reply(verifier: &mut DuplexStream, outcome: Result<Granted, Declined>) -> usize {
        let Request::Log { records, .. } = frame::read(verifier).await.unwrap() else { panic!() };
        frame::write(verifier, &Reply { now: 1, standing: None, secrets: BTreeMap::new(), revoked: None, outcome })
            .await
            .unwrap();
        records.len()
    }

    #[tokio::test]
    async fn only_the_opening_of_a_lease_waits_for_the_ledger() {
        let (journal, mut verifier) = journal();
        assert!(!journal.charge(&to("a"), REQUEST));
        assert_eq!(tokio::join!(open(&journal, "a"), reply(&mut verifier, Ok(Granted::Nothing))), (Ok(()), 1));
        drop(verifier);
        assert!(journal.charge(&to("a"), REQUEST));
        assert_eq!(open(&journal, "b").await.unwrap_err(), "the ledger is out of reach");
        assert!(!journal.charge(&to("a"), REQUEST));
    }

    #[tokio::test]
    async fn a_lease_that_is_denied_ends_the_open_ones_and_loses_no_note() {
        let (journal, mut verifier) = journal();
        assert!(tokio::join!(open(&journal, "a"), reply(&mut verifier, Ok(Granted::Nothing))).0.is_ok());
        journal.note(0, Event::Distrusted { from: cloister_protocol::record::Source::Input });
        let revoked = Err(Declined::Failed(Failure::new("revoked")));
        assert_eq!(tokio::join!(open(&journal, "b"), reply(&mut verifier, revoked)), (Err("revoked".into()), 2));
        assert!(!journal.charge(&to("a"), REQUEST));
        assert!(matches!(tokio::join!(journal.seal(), reply(&mut verifier, Ok(Granted::Nothing))), (Ok(()), 3)));
    }
}
