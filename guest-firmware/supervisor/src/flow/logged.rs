//! What a compartment's records may say.
//!
//! The owner of a run reads its ledger and holds the key to its pseudonyms. So a compartment with data that this owner
//! may not have is *discreet*: nothing that it chose is logged, and it cannot spell anything out by repeating itself.

use std::sync::{Arc, Mutex};

use cloister_identity::Digest;
use cloister_policies::{Label, PartyName, Recipient, Tag};
use cloister_protocol::record::{Event, LoggedParty, LoggedTag, Pseudonym, PseudonymKey};

use super::{Call, Denied, Destination, Flow, Refusal};
use crate::tasks::lock;

/// What a compartment and its descendants have logged while discreet.
#[derive(Clone, Default)]
pub struct Noted(Arc<Mutex<Vec<Event>>>);

impl Flow {
    /// For a request to the verifier in which the agent chooses something, since its owner can watch those.
    pub fn may_tell_owner(&self) -> Result<(), Denied> {
        self.decide(&Call::to(PartyName::caller()), &self.label().foreign()).map(drop)
    }

    pub fn note(&self, event: Event) {
        if self.is_discreet() {
            let repeats = |earlier: &Event| match (earlier, &event) {
                (Event::Refused { party: earlier, .. }, Event::Refused { party, .. }) => earlier == party,
                _ => *earlier == event,
            };
            let mut noted = lock(&self.noted.0);
            if noted.iter().any(repeats) {
                return;
            }
            noted.extend(Some(event.clone()).filter(|event| !matches!(event, Event::Spawned { .. })));
        }
        self.terms.journal.note(self.compartment, event);
    }

    pub fn logged_tag(&self, tag: &Tag) -> LoggedTag {
        LoggedTag::new(self.policy(), tag, self.pseudonyms())
    }

    pub(super) fn logged_tags(&self, label: &Label) -> Vec<LoggedTag> {
        let key = self.pseudonyms();
        let mut tags: Vec<_> = label.tags().map(|tag| LoggedTag::new(self.policy(), tag, key)).collect();
        tags.sort();
        tags.dedup();
        tags
    }

    pub(super) fn logged_recipients(&self, recipients: &[Recipient]) -> Vec<Pseudonym> {
        self.pseudonyms().map_or_else(Vec::new, |key| recipients.iter().map(|it| key.recipient(it)).collect())
    }

    /// What the verifier is to remember that a party was told. Wider is safe, and says less.
    pub(super) fn told(&self, label: &Label) -> Label {
        let is_discreet = self.is_discreet();
        let coarse = |tag: &Tag| self.policy().declared(tag).unwrap_or_else(|| tag.widest());
        let mut told: Label =
            label.tags().map(|tag| if is_discreet || tag.is_foreign() { coarse(tag) } else { tag.clone() }).collect();
        label.untrusted().for_each(|origin| told.distrust(origin.clone()));
        told
    }

    pub(super) fn note_spawn(&self, child: u32, ceiling: &Label) {
        let ceiling = if self.is_discreet() { Vec::new() } else { self.logged_tags(ceiling) };
        self.note(Event::Spawned { child, ceiling });
    }

    pub(super) fn note_refusal(&self, Refusal { reason, tag, to }: &Refusal, grant: Option<Digest>) {
        let key = self.pseudonyms();
        let party = match (to, key) {
            (Destination::Recipient(Recipient::Party(party)), _) => LoggedParty::Declared(party.clone()),
            (Destination::Compartment, _) => LoggedParty::Compartment,
            (Destination::Recipient(other), Some(key)) => LoggedParty::Onward(key.recipient(other)),
            (Destination::Undeclared(origin), Some(key)) => LoggedParty::Undeclared(key.origin(origin)),
            (_, None) => LoggedParty::Unnamed,
        };
        let (tag, grant) = (tag.as_ref().map(|tag| self.logged_tag(tag)), grant.filter(|_| key.is_some()));
        self.note(Event::Refused { reason: *reason, tag, party, grant });
    }

    fn pseudonyms(&self) -> Option<&PseudonymKey> {
        (!self.is_discreet()).then_some(&self.terms.pseudonyms)
    }

    fn is_discreet(&self) -> bool {
        let label = self.label();
        label.tags().any(Tag::is_foreign) && !self.terms.goes_freely(&label.foreign(), &PartyName::caller())
    }
}
