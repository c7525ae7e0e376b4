//! The rules for one run's records.

use std::collections::BTreeMap;

use cloister_identity::{Did, Digest, Signed};
use cloister_policies::{PartyName, Policy};
use cloister_protocol::record::{Event, LoggedParty, LoggedTag, Reason, Record, Usage};
use cloister_protocol::workload::Claimed;
use serde::Serialize;

/// A run's log so far, every record of which has kept the rules.
#[derive(Clone, Debug)]
pub struct Run {
    sandbox: Did,
    policy: std::sync::Arc<Policy>,
    previous: Digest,
    sealed: bool,
    leases_opened: u64,
    open: BTreeMap<u64, (Purpose, Usage)>,
    read: Vec<LoggedTag>,
    closed: BTreeMap<Purpose, Usage>,
    refused: BTreeMap<(LoggedParty, Option<LoggedTag>, Reason), u64>,
}

type Purpose = (PartyName, Vec<LoggedTag>);

/// What a run did, added up.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Activity {
    /// If not, the run is still going or was cut short.
    pub sealed: bool,
    pub read: Vec<LoggedTag>,
    pub disclosures: Vec<Disclosure>,
    pub refusals: Vec<Refusals>,
}

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Disclosure {
    pub party: PartyName,
    pub tags: Vec<LoggedTag>,
    #[serde(flatten)]
    pub usage: Usage,
    /// False if it includes a lease that was never closed, which counts as fully used.
    pub exact: bool,
}

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Refusals {
    pub party: LoggedParty,
    pub tag: Option<LoggedTag>,
    pub reason: Reason,
    pub count: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Breach {
    #[error("a record was not signed by the run's attested key")]
    Signature,
    #[error("a record does not follow the one before it")]
    Chain,
    #[error("a record follows the run's seal")]
    AfterSeal,
    #[error("a record names something that the policy does not declare")]
    Undeclared,
    #[error("a lease lets {0} go to {1}, which the policy does not allow")]
    Ungranted(LoggedTag, PartyName),
    #[error("lease {0} was opened or closed out of turn")]
    LeaseOrder(u64),
    #[error("more was sent under lease {0} than it allowed")]
    Overrun(u64),
}

impl Run {
    /// The claim must have been verified for `sandbox`.
    pub fn new(sandbox: Did, claimed: &Claimed) -> Self {
        Self {
            sandbox,
            policy: claimed.workload.policy.clone().into(),
            previous: claimed.claim.digest(),
            sealed: false,
            leases_opened: 0,
            open: BTreeMap::new(),
            read: Vec::new(),
            closed: BTreeMap::new(),
            refused: BTreeMap::new(),
        }
    }

    /// Adds the record, and gives its event. After a breach, this value must be dropped.
    pub fn apply(&mut self, signed: &Signed<Record>) -> Result<Event, Breach> {
        let record = signed.verify(&self.sandbox).map_err(|_| Breach::Signature)?;
        if self.sealed {
            return Err(Breach::AfterSeal);
        }
        if record.previous != self.previous {
            return Err(Breach::Chain);
        }
        self.previous = signed.digest();
        match record.event.clone() {
            Event::Read { tag } => {
                self.require_declared(Some(&tag), None)?;
                self.read.push(tag);
            }
            Event::LeaseOpened { lease, tags, party, bound, .. } => self.open(lease, (party, tags), bound)?,
            Event::LeaseClosed { lease, used } => {
                let (purpose, bound) = self.open.remove(&lease).ok_or(Breach::LeaseOrder(lease))?;
                if !used.is_within(bound) {
                    return Err(Breach::Overrun(lease));
                }
                let total = self.closed.entry(purpose).or_default();
                *total = total.plus(used);
            }
            Event::Refused { reason, tag, party } => {
                let named = if let LoggedParty::Declared(name) = &party { Some(name) } else { None };
                self.require_declared(tag.as_ref(), named)?;
                *self.refused.entry((party, tag, reason)).or_default() += 1;
            }
            Event::Sealed => self.sealed = true,
        }
        Ok(record.event.clone())
    }

    pub fn is_sealed(&self) -> bool {
        self.sealed
    }

    pub fn activity(&self) -> Activity {
        let mut totals: BTreeMap<_, _> = self.closed.iter().map(|(purpose, used)| (purpose, (*used, true))).collect();
        for (purpose, bound) in self.open.values() {
            let total = totals.entry(purpose).or_default();
            *total = (total.0.plus(*bound), false);
        }
        let disclosures = totals.into_iter().map(|((party, tags), (usage, exact))| Disclosure {
            party: party.clone(),
            tags: tags.clone(),
            usage,
            exact,
        });
        let refusals = self.refused.clone().into_iter().map(|((party, tag, reason), count)| Refusals {
            party,
            tag,
            reason,
            count,
        });
        Activity {
            sealed: self.sealed,
            read: self.read.clone(),
            disclosures: disclosures.collect(),
            refusals: refusals.collect(),
        }
    }

    fn open(&mut self, lease: u64, purpose: Purpose, bound: Usage) -> Result<(), Breach> {
        if lease != self.leases_opened {
            return Err(Breach::LeaseOrder(lease));
        }
        let (party, tags) = &purpose;
        self.require_declared(None, Some(party))?;
        for tag in tags {
            self.require_declared(Some(tag), None)?;
            if !tag.declared.as_ref().is_some_and(|pattern| self.policy.grants(pattern, party)) {
                return Err(Breach::Ungranted(tag.clone(), party.clone()));
            }
        }
        self.leases_opened += 1;
        self.open.insert(lease, (purpose, bound));
        Ok(())
    }

    fn require_declared(&self, tag: Option<&LoggedTag>, party: Option<&PartyName>) -> Result<(), Breach> {
        let declared =
            tag.and_then(|tag| tag.declared.as_ref()).is_none_or(|pattern| self.policy.declares_pattern(pattern))
                && party.is_none_or(|party| self.policy.declares(party));
        if declared { Ok(()) } else { Err(Breach::Undeclared) }
    }
}
