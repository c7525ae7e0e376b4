//! A fact as people and spreadsheets get it.

use cloister_attestation::{Assurance, Timestamp};
use cloister_identity::{Did, Digest};
use cloister_protocol::record::{LoggedTag, Pseudonym};
use serde::Serialize;

use super::{Fact, Query, Verdict};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Concern {
    Surely,
    /// The data names no one person, or its run's key has been erased.
    Perhaps,
}

#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Row {
    pub entry: u64,
    pub time: Timestamp,
    pub verdict: Verdict,
    /// Their categories, each once.
    pub tags: Vec<String>,
    pub party: Option<String>,
    pub onward: Vec<String>,
    pub requests: Option<u64>,
    pub bytes: Option<u64>,
    pub exact: bool,
    pub reason: Option<String>,
    pub concerns: Option<Concern>,
    pub agent: Option<String>,
    pub purpose: Option<String>,
    pub simulated: bool,
    pub run: Did,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capture: Option<Digest>,
}

impl Row {
    pub fn new(fact: &Fact) -> Self {
        let mut tags: Vec<_> = fact.tags.iter().map(LoggedTag::category).collect();
        tags.dedup();
        Self {
            entry: fact.entry,
            time: fact.time,
            verdict: fact.verdict,
            tags,
            party: fact.party.as_ref().map(ToString::to_string),
            onward: fact.onward.iter().map(ToString::to_string).collect(),
            requests: fact.usage.map(|usage| usage.requests),
            bytes: fact.usage.map(|usage| usage.bytes),
            exact: fact.exact,
            reason: fact.reason.clone(),
            concerns: None,
            agent: fact.agent.as_ref().map(ToString::to_string),
            purpose: fact.purpose.clone(),
            simulated: fact.assurance == Assurance::Simulated,
            run: fact.run,
            capture: fact.capture,
        }
    }

    /// The fact with only those of its tags that are, or else could be, about the subject that has this pseudonym in
    /// its run.
    pub fn about(subject: Option<Pseudonym>, query: &Query, mut fact: Fact) -> Option<Self> {
        let concern = |tag: &LoggedTag| match tag.subject.zip(subject) {
            Some((logged, theirs)) => (logged == theirs).then_some(Concern::Surely),
            None => Some(Concern::Perhaps),
        };
        let surest = fact.tags.iter().filter(|tag| query.wants(tag)).filter_map(concern).min()?;
        fact.tags.retain(|tag| query.wants(tag) && concern(tag) == Some(surest));
        Some(Self { concerns: Some(surest), ..Self::new(&fact) })
    }
}
