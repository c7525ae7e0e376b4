//! Picks out of a log what left, and what was stopped, as an audit reads it.

use std::collections::HashMap;

use cloister_attestation::{Assurance, Timestamp};
use cloister_identity::{Did, Digest};
use cloister_policies::{Name, PartyName, Tag};
use cloister_protocol::record::{Event, Lease, LoggedParty, LoggedTag, Pseudonym, Usage};
use serde::{Deserialize, Serialize};

use super::{Handover, RunReport};

/// A fact must meet every term that is given.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Query {
    pub since: Option<Timestamp>,
    /// The first second that is left out.
    pub until: Option<Timestamp>,
    /// Only its category counts, since subjects are logged as pseudonyms.
    pub tag: Option<Tag>,
    pub party: Option<PartyName>,
    pub agent: Option<Name>,
    pub run: Option<Did>,
    /// Without it, all but [`Verdict::Captured`].
    pub verdict: Option<Verdict>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Verdict {
    Sent,
    Refused,
    /// Something of the data became known where its tag is not, and so may have gone anywhere.
    Lowered,
    /// A request or a reply was kept for the auditor.
    Captured,
}

/// One lease, handover, refusal, declassification or capture.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Fact {
    /// Its place in the log, from 0.
    pub entry: u64,
    pub time: Timestamp,
    pub verdict: Verdict,
    /// The sandbox that did it or, for a handover, that got it.
    pub run: Did,
    /// `None` for the owner's proxy.
    pub agent: Option<Name>,
    pub purpose: Option<String>,
    pub assurance: Assurance,
    pub tags: Vec<LoggedTag>,
    pub party: Option<LoggedParty>,
    /// Whom the party was to pass it on to.
    pub onward: Vec<Pseudonym>,
    pub usage: Option<Usage>,
    /// False for a lease that was never closed, which counts as fully used.
    pub exact: bool,
    /// Of a refusal: ours, or the code with which a channel to a peer was not opened.
    pub reason: Option<String>,
    /// Of the encrypted content.
    pub capture: Option<Digest>,
}

pub(super) struct Search {
    query: Query,
    found: Vec<Fact>,
    /// Each lease that is open, and its place in `found`.
    open: HashMap<(Did, u64), usize>,
}

impl Search {
    pub fn new(query: Query) -> Self {
        Self { query, found: Vec::new(), open: HashMap::new() }
    }

    pub fn record(&mut self, (entry, time): (u64, Timestamp), run: &RunReport, event: Event) {
        let fact = |verdict, tags| Fact {
            agent: Some(run.agent.clone()),
            purpose: run.purpose.clone(),
            ..Fact::new((entry, time), verdict, (run.sandbox, run.assurance), tags)
        };
        match event {
            Event::LeaseOpened(Lease { number, tags, party, onward, bound, seconds, .. }) => {
                let (party, usage) = (Some(LoggedParty::Declared(party)), Some(bound));
                let lease = Fact { party, onward, usage, exact: false, ..fact(Verdict::Sent, tags) };
                if self.consider(lease, seconds) {
                    self.open.insert((run.sandbox, number), self.found.len() - 1);
                }
            }
            Event::LeaseClosed { lease, used } => {
                let Some(place) = self.open.remove(&(run.sandbox, lease)) else { return };
                let is_before = self.query.since.is_some_and(|since| time < since);
                let lease = &mut self.found[place];
                (lease.usage, lease.exact) = (Some(if is_before { Usage::default() } else { used }), true);
            }
            Event::Refused { reason, tag, party, .. } => {
                let refusal = fact(Verdict::Refused, tag.into_iter().collect());
                self.consider(Fact { party: Some(party), reason: Some(reason.to_string()), ..refusal }, 0);
            }
            Event::Rebuffed { peer, code } => {
                let party = Some(peer.map_or(LoggedParty::Unnamed, LoggedParty::Declared));
                self.consider(Fact { party, reason: Some(code), ..fact(Verdict::Refused, Vec::new()) }, 0);
            }
            Event::Transformed { tag, .. } => _ = self.consider(fact(Verdict::Lowered, vec![tag]), 0),
            Event::Declassified { tags, .. } => _ = self.consider(fact(Verdict::Lowered, tags), 0),
            Event::Captured { content, tags } => {
                self.consider(Fact { capture: Some(content), ..fact(Verdict::Captured, tags) }, 0);
            }
            _ => {}
        }
    }

    pub fn handover(&mut self, entry: u64, Handover { time, tags, peer }: &Handover) {
        let logged =
            |tag: &Tag| LoggedTag { declared: Some(tag.clone()), pseudonym: None, subject: None, foreign: false };
        let tags = tags.iter().map(logged).collect();
        let sent = Fact::new((entry, *time), Verdict::Sent, (peer.sandbox, peer.assurance), tags);
        self.consider(Fact { party: Some(LoggedParty::Declared(peer.name.clone())), ..sent }, 0);
    }

    pub fn finish(mut self) -> Vec<Fact> {
        self.found.retain(|fact| fact.usage != Some(Usage::default()));
        self.found
    }

    /// It could have happened at any time in the `seconds` after it was logged.
    fn consider(&mut self, fact: Fact, seconds: u32) -> bool {
        let Query { since, until, tag, party, agent, run, verdict } = &self.query;
        let is_party = |name: &PartyName| matches!(&fact.party, Some(LoggedParty::Declared(own)) if own == name);
        let fits = since.is_none_or(|since| since <= fact.time.plus(seconds.into()))
            && until.is_none_or(|until| fact.time < until)
            && tag.as_ref().is_none_or(|wanted| fact.tags.iter().any(|logged| could_be(logged, wanted)))
            && party.as_ref().is_none_or(is_party)
            && agent.as_ref().is_none_or(|agent| fact.agent.as_ref() == Some(agent))
            && run.is_none_or(|run| run == fact.run)
            && verdict.map_or(fact.verdict != Verdict::Captured, |verdict| verdict == fact.verdict);
        self.found.extend(fits.then_some(fact));
        fits
    }
}

impl Query {
    /// Whether the search was for data like this.
    pub fn wants(&self, logged: &LoggedTag) -> bool {
        self.tag.as_ref().is_none_or(|wanted| could_be(logged, wanted))
    }
}

impl Fact {
    fn new(at: (u64, Timestamp), verdict: Verdict, (run, assurance): (Did, Assurance), tags: Vec<LoggedTag>) -> Self {
        let ((entry, time), (agent, purpose, party, onward, usage, reason, capture)) = (at, Default::default());
        Self {
            entry,
            time,
            verdict,
            run,
            agent,
            purpose,
            assurance,
            tags,
            party,
            onward,
            usage,
            exact: true,
            reason,
            capture,
        }
    }
}

/// A tag is logged only as far as its policy spells it out, and an answer must miss nothing. A wanted tag that names no
/// owner is anyone's.
fn could_be(logged: &LoggedTag, wanted: &Tag) -> bool {
    match &logged.declared {
        Some(declared) if wanted.is_foreign() => declared.overlaps(&wanted.category()),
        Some(declared) => declared.seen_by(declared.owner().unwrap_or_default()).overlaps(&wanted.category()),
        None => logged.foreign || !wanted.is_foreign(),
    }
}
