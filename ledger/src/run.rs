//! The rules for one run's records.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use cloister_identity::{Did, Digest, Signed};
use cloister_policies::{Effect, Grant, Name, PartyName, Policy, Tag};
use cloister_protocol::peer::Rebuff;
use cloister_protocol::record::{Event, Lease, LoggedParty, LoggedTag, Pseudonym, Reason, Record, Usage};
use cloister_protocol::verifier::grant_id;
use cloister_protocol::workload::Claimed;
use serde::Serialize;

/// A run's log so far, every record of which has kept the rules.
#[derive(Clone, Debug)]
pub struct Run {
    sandbox: Did,
    terms: Arc<RunTerms>,
    previous: Digest,
    sealed: bool,
    leases_opened: u64,
    open: BTreeMap<u64, (Purpose, Usage)>,
    read: BTreeSet<LoggedTag>,
    children: u32,
    continues: BTreeSet<Did>,
    times_kept: u64,
    captures: u64,
    conversations: BTreeMap<PartyName, u64>,
    rebuffed: BTreeSet<(Option<PartyName>, String)>,
    /// Questions whose approval no lease has spent.
    asked: BTreeSet<Digest>,
    declassified: BTreeMap<(LoggedTag, Option<Name>), (u64, u64)>,
    closed: BTreeMap<Purpose, Usage>,
    refused: BTreeMap<(LoggedParty, Option<LoggedTag>, Reason), u64>,
}

/// What a run's claim fixed.
#[derive(Debug)]
#[non_exhaustive]
pub struct RunTerms {
    pub policy: Policy,
    /// The policy's own grants, by their ids. Whoever keeps or audits the log must check any other that a lease cites.
    pub grants: BTreeMap<Digest, Grant>,
}

type Purpose = (PartyName, Vec<Pseudonym>, Vec<LoggedTag>);

/// What a run did, added up.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Activity {
    /// If not, the run is still going or was cut short.
    pub sealed: bool,
    pub read: Vec<LoggedTag>,
    pub children: u32,
    /// The sandboxes whose paused state or volumes it opened.
    pub continues: Vec<Did>,
    /// How often it sealed its files for later sandboxes.
    pub times_kept: u64,
    /// How many requests and replies it kept for the auditor.
    pub captures: u64,
    /// How many compartments a server gave to each peer.
    pub conversations: BTreeMap<PartyName, u64>,
    /// Each peer for which a channel was not opened, and why not.
    pub rebuffed: Vec<(Option<PartyName>, String)>,
    pub disclosures: Vec<Disclosure>,
    pub declassifications: Vec<Declassification>,
    pub refusals: Vec<Refusals>,
}

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Disclosure {
    pub party: PartyName,
    /// Whom the party was to pass it on to.
    pub onward: Vec<Pseudonym>,
    pub tags: Vec<LoggedTag>,
    #[serde(flatten)]
    pub usage: Usage,
    /// False if it includes a lease that was never closed, which counts as fully used.
    pub exact: bool,
}

/// Something of a tag has become known where the tag is not.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Declassification {
    pub tag: LoggedTag,
    /// If `None`, it was by declassifiers.
    pub transform: Option<Name>,
    pub count: u64,
    pub millibits: u64,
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
    #[error("lease {0} lacks an approval of its own, or allows more than the one request that was approved")]
    Unapproved(u64),
    #[error("{0} was declassified, which the policy does not allow")]
    Undeclassifiable(LoggedTag),
}

impl Run {
    /// The claim must have been verified for `sandbox`.
    pub fn new(sandbox: Did, claimed: &Claimed) -> Self {
        let policy = claimed.workload.policy.clone();
        let grants = policy.grants().iter().map(|grant| (grant_id(grant), grant.clone())).collect();
        Self {
            sandbox,
            terms: Arc::new(RunTerms { policy, grants }),
            previous: claimed.claim.digest(),
            sealed: false,
            leases_opened: 0,
            open: BTreeMap::new(),
            read: BTreeSet::new(),
            children: 0,
            continues: BTreeSet::new(),
            times_kept: 0,
            captures: 0,
            conversations: BTreeMap::new(),
            rebuffed: BTreeSet::new(),
            asked: BTreeSet::new(),
            declassified: BTreeMap::new(),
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
            Event::Read { tag, .. } => {
                self.require_declared([&tag], None)?;
                self.read.insert(tag);
            }
            Event::Distrusted { .. } => {}
            Event::LeaseOpened(lease) => self.open(lease)?,
            Event::LeaseClosed { lease, used } => {
                let (purpose, bound) = self.open.remove(&lease).ok_or(Breach::LeaseOrder(lease))?;
                if !used.is_within(bound) {
                    return Err(Breach::Overrun(lease));
                }
                let total = self.closed.entry(purpose).or_default();
                *total = total.plus(used);
            }
            Event::Refused { reason, tag, party, .. } => {
                let named = if let LoggedParty::Declared(name) = &party { Some(name) } else { None };
                self.require_declared(tag.as_ref(), named)?;
                *self.refused.entry((party, tag, reason)).or_default() += 1;
            }
            Event::Asked { question, tags, party } => {
                self.require_declared(&tags, Some(&party))?;
                self.asked.insert(question);
            }
            Event::Spawned { ceiling, .. } => {
                self.require_declared(&ceiling, None)?;
                self.children += 1;
            }
            Event::Transformed { transform, tag } => {
                let from = self.terms.policy.transforms().get(&transform).map(|transform| transform.from.clone());
                self.declassify(tag, from, Some(transform), 0)?;
            }
            Event::Declassified { tags, millibits } => {
                let budgeted: Vec<_> = self.terms.policy.budgets().keys().cloned().collect();
                tags.into_iter().try_for_each(|tag| self.declassify(tag, budgeted.clone(), None, millibits))?;
            }
            Event::Called { peer } => {
                self.require_declared([], Some(&peer))?;
                *self.conversations.entry(peer).or_default() += 1;
            }
            Event::Rebuffed { peer, code } if Rebuff::is_code(&code) => {
                self.require_declared([], peer.as_ref())?;
                self.rebuffed.insert((peer, code));
            }
            Event::Kept { .. } => self.times_kept += 1,
            Event::Captured { tags, .. } if self.terms.policy.capture().is_some() => {
                self.require_declared(&tags, None)?;
                self.captures += 1;
            }
            Event::Inherited { from } => self.continues.extend([from]),
            Event::Sealed => self.sealed = true,
            _ => return Err(Breach::Undeclared),
        }
        Ok(record.event.clone())
    }

    /// For whoever only keeps the rules, and would otherwise hold more for as long as the run lasts.
    pub fn forget_totals(&mut self) {
        (self.read, self.declassified, self.closed, self.refused) = Default::default();
    }

    pub fn policy(&self) -> &Policy {
        &self.terms.policy
    }

    pub fn terms(&self) -> Arc<RunTerms> {
        self.terms.clone()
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
        totals.retain(|_, (used, _)| *used != Usage::default());
        let disclosures = totals.into_iter().map(|((party, onward, tags), (usage, exact))| Disclosure {
            party: party.clone(),
            onward: onward.clone(),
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
        let declassified = self.declassified.clone().into_iter();
        let declassified = declassified.map(|((tag, transform), (count, millibits))| Declassification {
            tag,
            transform,
            count,
            millibits,
        });
        Activity {
            sealed: self.sealed,
            read: self.read.iter().cloned().collect(),
            children: self.children,
            continues: self.continues.iter().copied().collect(),
            times_kept: self.times_kept,
            captures: self.captures,
            conversations: self.conversations.clone(),
            rebuffed: self.rebuffed.iter().cloned().collect(),
            declassifications: declassified.collect(),
            disclosures: disclosures.collect(),
            refusals: refusals.collect(),
        }
    }

    fn open(
        &mut self,
        Lease { number, tags, party, onward, grants, approval, bound, .. }: Lease,
    ) -> Result<(), Breach> {
        if number != self.leases_opened {
            return Err(Breach::LeaseOrder(number));
        }
        self.require_declared(&tags, Some(&party))?;
        let own: Vec<_> = grants.iter().filter_map(|id| self.terms.grants.get(id)).collect();
        let covers = |tag: &LoggedTag| {
            tag.declared.as_ref().is_some_and(|category| {
                own.iter().any(|grant| self.terms.policy.could_rest_on(grant, category, &party))
            })
        };
        if let Some(tag) = tags.iter().find(|tag| own.len() == grants.len() && !tag.foreign && !covers(tag)) {
            return Err(Breach::Ungranted(tag.clone(), party));
        }
        let approved = match approval {
            Some(question) => self.asked.remove(&question) && bound.requests == 1,
            None => own.iter().all(|grant| grant.effect == Effect::Allow),
        };
        if !approved {
            return Err(Breach::Unapproved(number));
        }
        self.leases_opened += 1;
        self.open.insert(number, ((party, onward, tags), bound));
        Ok(())
    }

    fn declassify(
        &mut self,
        tag: LoggedTag,
        allowed: impl IntoIterator<Item = Tag>,
        transform: Option<Name>,
        millibits: u32,
    ) -> Result<(), Breach> {
        self.require_declared([&tag], None)?;
        if !allowed.into_iter().any(|allowed| tag.declared.as_ref().is_some_and(|own| allowed.category().covers(own))) {
            return Err(Breach::Undeclassifiable(tag));
        }
        let total = self.declassified.entry((tag, transform)).or_default();
        *total = (total.0 + 1, total.1 + u64::from(millibits));
        Ok(())
    }

    fn require_declared<'a>(
        &self,
        tags: impl IntoIterator<Item = &'a LoggedTag>,
        party: Option<&PartyName>,
    ) -> Result<(), Breach> {
        let is_declared = |LoggedTag { declared, foreign, .. }: &LoggedTag| {
            let mut spelled_out = declared.iter();
            spelled_out.all(|tag| self.terms.policy.declared(tag).as_ref() == Some(tag) && tag.is_foreign() == *foreign)
        };
        let declared = tags.into_iter().all(is_declared) && party.is_none_or(|party| self.terms.policy.declares(party));
        if declared { Ok(()) } else { Err(Breach::Undeclared) }
    }
}
