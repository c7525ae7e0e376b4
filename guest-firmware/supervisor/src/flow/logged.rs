//! What a compartment's records may say.
//!
//! The owner of a run reads its ledger, holds the key to its pseudonyms, and can supply any number of tags and grants to
//! choose among. So a compartment with data that this owner may not have is *discreet*: its records say what it could
//! have done in place of what it chose, and it cannot spell anything out by repeating itself.

use std::mem::discriminant;
use std::sync::{Arc, Mutex};

use cloister_identity::Digest;
use cloister_policies::{Effect, Grant, Label, PartyName, Recipient, Tag};
use cloister_protocol::record::{Event, Lease, LoggedParty, LoggedTag, Source, Usage};
use cloister_protocol::verifier::grant_id;

use super::leases::{self, LeaseKey};
use super::{Call, Denied, Destination, Flow, Refusal};
use crate::tasks::lock;

/// What a compartment and its descendants have logged while discreet, all under its number.
#[derive(Clone)]
pub struct Noted {
    compartment: u32,
    events: Arc<Mutex<Vec<Event>>>,
}

impl Noted {
    pub fn new(compartment: u32) -> Self {
        Self { compartment, events: Arc::default() }
    }
}

impl Flow {
    /// For a request to the verifier in which the agent chooses something, since its owner can watch those.
    pub fn may_tell_owner(&self) -> Result<(), Denied> {
        self.decide(&Call::to(PartyName::caller()), &self.label().foreign()).map(drop)
    }

    pub fn note(&self, event: Event) {
        if self.is_discreet() {
            let repeats = |earlier: &Event| match (earlier, &event) {
                (Event::Refused { party: earlier, .. }, Event::Refused { party, .. }) => earlier == party,
                (Event::Read { .. }, _) => *earlier == event,
                _ => discriminant(earlier) == discriminant(&event),
            };
            let mut noted = lock(&self.noted.events);
            if noted.iter().any(repeats) {
                return;
            }
            noted.push(event.clone());
        }
        self.terms.journal.note(self.logged_compartment(), event);
    }

    pub fn logged_tag(&self, tag: &Tag) -> LoggedTag {
        let logged = LoggedTag::new(self.policy(), tag, (!self.is_discreet()).then_some(&self.terms.pseudonyms));
        if let Some(subject) = logged.subject.and_then(|_| tag.subject_however_spelled()) {
            self.terms.journal.mention(subject);
        }
        // The names of other owners' tags are this owner's to list, so one counts only if its own owner sent just that.
        if tag.is_foreign() && !self.was_sent(tag) { LoggedTag { declared: None, ..logged } } else { logged }
    }

    pub(super) fn logged_tags(&self, label: &Label) -> Vec<LoggedTag> {
        let mut tags: Vec<_> = label.tags().map(|tag| self.logged_tag(tag)).collect();
        tags.sort();
        tags.dedup();
        tags
    }

    pub(super) fn logged_compartment(&self) -> u32 {
        if self.is_discreet() { self.noted.compartment } else { self.compartment }
    }

    /// With what the verifier is to remember that its party was told. Wider is safe, and says less.
    pub(super) fn logged_lease(&self, key: &LeaseKey, cost: Usage) -> (Lease, Label) {
        let LeaseKey { party, approval, label, .. } = key;
        let (own, onward, grants): (Vec<_>, _, _) = if self.is_discreet() && key.alone.is_none() {
            let (standing, _) = self.terms.journal.standing();
            let mut could = self.policy().grants_for(&self.terms.live_grants(&standing), party);
            could.retain(|grant| grant.effect == Effect::Allow && !grant.is_limited());
            (
                could.iter().map(|grant| grant.tag.category()).collect(),
                Vec::new(),
                could.into_iter().map(grant_id).collect(),
            )
        } else {
            let onward = key.onward.iter().map(|recipient| self.terms.pseudonyms.recipient(recipient)).collect();
            (label.tags().filter(|tag| !tag.is_foreign()).cloned().collect(), onward, key.grants.clone())
        };
        let foreign = label.foreign();
        let tags = self.logged_tags(&own.iter().chain(foreign.tags()).cloned().collect());
        let coarse = |tag: &Tag| self.logged_tag(tag).declared.unwrap_or_else(|| tag.widest());
        let mut told: Label = own.into_iter().chain(foreign.tags().map(coarse)).collect();
        label.untrusted().for_each(|origin| told.distrust(origin.clone()));
        let (party, approval, bound) = (party.clone(), *approval, key.bound(cost));
        (Lease { number: 0, tags, party, onward, grants, approval, bound, seconds: leases::SECONDS }, told)
    }

    /// Which of its counted grants a discreet compartment used would show in their counts.
    pub(super) fn may_use(&self) -> impl Fn(&&Grant) -> bool + use<> {
        let is_discreet = self.is_discreet();
        move |grant| !(is_discreet && grant.is_limited())
    }

    pub(super) fn note_reads(&self, new: &Label, from: &Source) {
        let is_discreet = self.is_discreet();
        for tag in new.tags().filter(|tag| !is_discreet || matches!(from, Source::Peer(_)) && self.was_sent(tag)) {
            self.note(Event::Read { tag: self.logged_tag(tag), from: from.clone() });
        }
    }

    /// Gives the child's number.
    pub(super) fn note_spawn(&self, ceiling: &Label) -> u32 {
        let (child, ceiling) = match self.is_discreet() {
            true => (self.noted.compartment, Vec::new()),
            false => (self.next_compartment(), self.logged_tags(ceiling)),
        };
        self.note(Event::Spawned { child, ceiling });
        child
    }

    pub(super) fn note_refusal(&self, Refusal { reason, tag, to }: &Refusal, grant: Option<Digest>) {
        let key = (!self.is_discreet()).then_some(&self.terms.pseudonyms);
        let party = match (to, key) {
            (Destination::Recipient(Recipient::Party(party)), _) => LoggedParty::Declared(party.clone()),
            (Destination::Compartment, _) => LoggedParty::Compartment,
            (Destination::Recipient(other), Some(key)) => LoggedParty::Onward(key.recipient(other)),
            (Destination::Undeclared(origin), Some(key)) => LoggedParty::Undeclared(key.origin(origin)),
            (_, None) => LoggedParty::Unnamed,
        };
        let tag = tag.as_ref().filter(|tag| key.is_some() || tag.is_foreign()).map(|tag| self.logged_tag(tag));
        self.note(Event::Refused { reason: *reason, tag, party, grant: grant.filter(|_| key.is_some()) });
    }

    fn was_sent(&self, tag: &Tag) -> bool {
        self.label().consents().any(|consent| consent.proof.is_some() && consent.tags.contains(tag))
    }

    fn is_discreet(&self) -> bool {
        let label = self.label();
        label.tags().any(Tag::is_foreign) && !self.terms.goes_freely(&label.foreign(), &PartyName::caller())
    }
}
