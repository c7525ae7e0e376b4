//! Frameworks send traces unasked and for as long as they run, so refusing one must not count against the agent.

use cloister_policies::PartyName;
use cloister_protocol::record::Reason;

use super::{Call, Flow, Refusal};

impl Flow {
    /// Whether a trace lacks a grant, or a place in the manifest. Even one with no tag holds prompts, so it too needs
    /// some grant to its party. This permits nothing.
    pub fn drops_trace(&self, party: &PartyName, is_listed: bool, logs: impl FnOnce() -> bool) -> bool {
        let (standing, _) = self.terms.journal.standing();
        let live = self.usable_grants(&standing);
        let (reason, tag, denial) = match self.consult_grants(&live, &Call::to(party.clone()), &self.label()) {
            _ if !is_listed => (Reason::NotInManifest, None, None),
            Err((Refusal { reason, tag, .. }, denial)) => (reason, tag, denial),
            Ok(_) if self.policy().grants_for(&live, party).is_empty() => (Reason::NoGrant, None, None),
            Ok(_) => return false,
        };
        if logs() {
            self.note_refusal(&Refusal { reason, tag, to: party.into() }, denial);
        }
        true
    }
}
