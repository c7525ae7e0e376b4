//! A compartment's label, and the one decision that everything leaving it passes: check, log, then permit.

mod journal;
mod leases;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cloister_policies::{Label, Origin, PartyName, Policy, Tag, Ungranted};
use cloister_protocol::Failure;
use cloister_protocol::record::{Event, LoggedParty, PseudonymKey, Reason, Usage};
use tokio::sync::Notify;
use tokio::task::{AbortHandle, JoinSet};

pub use self::journal::Journal;

/// Every refusal is logged, so without a limit an agent could fill the owner's disk.
const MAX_REFUSALS: u32 = 1000;

pub struct Flow {
    policy: Policy,
    journal: Journal,
    pseudonyms: PseudonymKey,
    state: Mutex<State>,
    too_many_refusals: Notify,
}

#[derive(Default)]
struct State {
    label: Label,
    /// Every task that can touch a connection to each party.
    exchanges: HashMap<PartyName, JoinSet<()>>,
    refusals: u32,
    ended: bool,
}

/// Only [`Flow::disclose`] makes one: the label was granted to this party, and a logged lease covers the cost.
pub struct Permit(PartyName);

#[derive(Debug)]
pub enum Denied {
    Refused(Refusal),
    /// The ledger is out of reach, or will open no more leases.
    Unlogged(Failure),
}

#[derive(Debug)]
pub struct Refusal {
    pub reason: Reason,
    pub tag: Option<Tag>,
    pub to: Destination,
}

#[derive(Debug)]
pub enum Destination {
    Party(PartyName),
    Undeclared(Origin),
}

pub struct AbortOnDrop(pub AbortHandle);

impl Flow {
    pub fn new(policy: Policy, journal: Journal, pseudonyms: PseudonymKey) -> Arc<Self> {
        Arc::new(Self { policy, journal, pseudonyms, state: Mutex::default(), too_many_refusals: Notify::new() })
    }

    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    /// Call this before the compartment gets the first byte that carries `tag`.
    pub async fn raise(&self, tag: &Tag) -> Result<(), Failure> {
        if self.state().label.tags().any(|held| held == tag) {
            return Ok(());
        }
        self.journal.note(Event::Read { tag: self.pseudonyms.logged_tag(&self.policy, tag) }).await?;
        let State { label, exchanges, .. } = &mut *self.state();
        label.raise(tag.clone());
        // Even whether an open request is finished or abandoned would tell its party something.
        exchanges.retain(|party, _| self.policy.check(label, party).is_ok());
        Ok(())
    }

    /// Call this with the bytes in hand, so that the label covers all that they could depend on.
    pub async fn disclose(&self, party: &PartyName, cost: Usage) -> Result<Permit, Denied> {
        let label = self.state().label.clone();
        if let Err(Ungranted(tag)) = self.policy.check(&label, party) {
            let to = Destination::Party(party.clone());
            return Err(self.refuse(Refusal { reason: Reason::NoGrant, tag: Some(tag), to }).await);
        }
        let tags = label.tags().map(|tag| self.pseudonyms.logged_tag(&self.policy, tag)).collect();
        self.journal.charge(tags, party.clone(), cost).await.map_err(Denied::Unlogged)?;
        Ok(Permit(party.clone()))
    }

    pub async fn refuse(&self, refusal: Refusal) -> Denied {
        let count = {
            let mut state = self.state();
            state.refusals = state.refusals.saturating_add(1);
            state.refusals
        };
        if count >= MAX_REFUSALS {
            self.too_many_refusals.notify_one();
        }
        let party = match &refusal.to {
            Destination::Party(party) => LoggedParty::Declared(party.clone()),
            Destination::Undeclared(origin) => LoggedParty::Undeclared(self.pseudonyms.origin(origin)),
        };
        let tag = refusal.tag.as_ref().map(|tag| self.pseudonyms.logged_tag(&self.policy, tag));
        // It is refused whether or not this works, and a ledger that failed fails the run's seal.
        let _ = self.journal.note(Event::Refused { reason: refusal.reason, tag, party }).await;
        Denied::Refused(refusal)
    }

    /// Runs part of an exchange with a party for as long as the label allows that party. Otherwise it is dropped.
    pub fn exchange(&self, permit: &Permit, task: impl Future<Output = ()> + Send + 'static) -> Option<AbortHandle> {
        let mut state = self.state();
        if state.ended || self.policy.check(&state.label, permit.party()).is_err() {
            return None;
        }
        let tasks = state.exchanges.entry(permit.party().clone()).or_default();
        while tasks.try_join_next().is_some() {}
        Some(tasks.spawn(task))
    }

    pub fn end_exchanges(&self) {
        let mut state = self.state();
        state.ended = true;
        state.exchanges.clear();
    }

    pub async fn refused_too_often(&self) {
        self.too_many_refusals.notified().await;
    }

    /// Closes every lease and ends the log.
    pub async fn seal(&self) -> Result<(), Failure> {
        self.end_exchanges();
        self.journal.seal().await
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Permit {
    pub fn party(&self) -> &PartyName {
        &self.0
    }
}

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        self.0.abort();
    }
}
