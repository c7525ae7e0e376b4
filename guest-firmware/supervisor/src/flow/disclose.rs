//! The one decision that everything leaving a compartment passes: grants, the integrity gate, the owner's answer if
//! one is needed, the log, and only then a permit.

use std::sync::Arc;
use std::time::Instant;

use cloister_identity::{Digest, random};
use cloister_policies::{Contact, Effect, Grant, Granted, Label, PartyName, Recipient, Tag, Ungranted};
use cloister_protocol::record::{Reason, Usage};
use cloister_protocol::verifier::{Declined, Standing, grant_id};

use super::leases::LeaseKey;
use super::{Denied, Destination, Flow, Link, Refusal, Shown, Terms, journal};

/// Each retry follows news of the grants, so this many is more than chance brings.
pub(super) const ATTEMPTS: usize = 8;

/// Who would get a request, and what it would do.
#[derive(Clone)]
pub struct Call {
    pub party: PartyName,
    /// Whom the party would pass it on to.
    pub onward: Vec<Recipient>,
    /// A subject is granted as a person, and the owner may yet deny, or ask about, the address that they turn out to have.
    pub addresses: Vec<Recipient>,
    /// Whether text that is not trusted must have no hand in it.
    pub consequential: bool,
}

/// Only [`Flow::disclose`] makes one: the label was granted to these recipients, and a logged lease covers the cost.
pub struct Permit {
    pub link: Link,
    /// For one that hooks accepted under the grants as they were.
    pub ends_with_revision: bool,
    call: Call,
    key: Arc<LeaseKey>,
    revision: u64,
    cost: Usage,
    charged: Instant,
}

/// What the grants say, where they do not refuse.
#[derive(PartialEq)]
pub struct Decision {
    grants: Vec<Digest>,
    spends: bool,
    pub(super) revision: u64,
    pub(super) ask_about: Vec<Tag>,
    pub(super) gated: bool,
}

impl Call {
    pub fn to(party: PartyName) -> Self {
        Self { party, onward: Vec::new(), addresses: Vec::new(), consequential: false }
    }
}

impl Permit {
    pub fn call(&self) -> &Call {
        &self.call
    }

    /// The label that it was given for.
    pub fn label(&self) -> &Label {
        &self.key.label
    }
}

impl Decision {
    pub fn needs_approval(&self) -> bool {
        self.gated || !self.ask_about.is_empty()
    }
}

impl Flow {
    /// Logs a refusal, but permits nothing.
    pub fn check(&self, call: &Call) -> Result<Decision, Denied> {
        self.decide(call, &self.label())
    }

    /// Call this with the bytes in hand, so that the label covers all that they could depend on. Without `shown`, a
    /// request that needs approval is refused.
    pub async fn disclose(&self, call: Call, cost: Usage, shown: Option<Shown<'_>>) -> Result<Permit, Denied> {
        let (label, link) = (self.label(), self.link(&call.party));
        let mut approved: Option<(Digest, Vec<Tag>, bool)> = None;
        for _ in 0..ATTEMPTS {
            let decision = self.decide(&call, &label)?;
            let answered = approved
                .as_ref()
                .is_some_and(|(_, about, gated)| *about == decision.ask_about && *gated == decision.gated);
            if decision.needs_approval() && !answered {
                approved = Some((self.ask(&call, &label, &decision, shown).await?, decision.ask_about, decision.gated));
                // The grants may have changed while the owner thought.
                continue;
            }
            let approval = approved.as_ref().map(|(question, ..)| *question);
            let key = Arc::new(LeaseKey {
                party: call.party.clone(),
                onward: call.onward.clone(),
                label: label.clone(),
                grants: decision.grants,
                approval,
                alone: (decision.spends || approval.is_some()).then(random),
            });
            // Whatever spends a use counts as a request, even if it only goes on with one.
            let cost = Usage { requests: cost.requests.max(key.alone.is_some().into()), ..cost };
            if self.charge(&key, decision.revision, cost).await? {
                let (revision, charged) = (decision.revision, Instant::now());
                return Ok(Permit { link, ends_with_revision: false, call, key, revision, cost, charged });
            }
        }
        Err(Denied::Unlogged(journal::failure(Declined::Stale)))
    }

    /// Call this with each further piece of a permitted request in hand.
    pub async fn pass(&self, permit: &mut Permit, bytes: usize) -> Result<(), Denied> {
        let cost = Usage { requests: 0, bytes: bytes as u64 };
        let unchanged = Arc::ptr_eq(&permit.key.label, &self.label())
            && permit.revision == self.terms.journal.standing().1
            && permit.key.approval.is_none();
        // The verifier, which renews no lease under a grant that has expired, sees no other owner's.
        if unchanged && permit.label().tags().any(Tag::is_foreign) {
            let has_spent = permit.key.alone.is_some();
            self.decide(&permit.call, &if has_spent { permit.label().foreign() } else { permit.label().clone() })?;
        }
        if !(unchanged && self.charge(&permit.key, permit.revision, cost).await?) {
            let next = self.disclose(permit.call.clone(), cost, None).await?;
            if permit.ends_with_revision && next.revision != permit.revision {
                self.refund(next);
                return Err(self.refuse(Reason::Hook, None, (&permit.call.party).into()));
            }
            *permit = Permit { link: permit.link.clone(), ends_with_revision: permit.ends_with_revision, ..next };
        }
        Ok(())
    }

    /// For a request of which no byte was sent, so that the ledger does not say otherwise.
    pub fn refund(&self, permit: Permit) {
        self.terms.journal.refund(&permit.key, permit.cost, permit.charged);
    }

    pub(super) fn decide(&self, call: &Call, label: &Label) -> Result<Decision, Denied> {
        let ((standing, revision), policy) = (self.terms.journal.standing(), self.policy());
        let live = self.usable_grants(&standing);
        let granted = self.consult_grants(&live, call, label).map_err(|(refusal, by)| self.refuse_by(refusal, by))?;

        let is_new = |to: &Recipient| matches!(to, Recipient::Contact(_)) && !policy.knows(&live, to);
        let gated = !label.is_trusted() && (call.consequential || call.onward.iter().any(is_new));
        if gated && !policy.asks().about_untrusted {
            return Err(self.refuse(Reason::Untrusted, None, (&call.party).into()));
        }
        let spends = granted.grants.iter().any(|grant| grant.most_uses().is_some());
        let grants = granted.grants.iter().copied().map(grant_id).collect();
        Ok(Decision { grants, spends, revision, ask_about: granted.ask_about, gated })
    }

    pub(super) fn usable_grants<'a>(&'a self, standing: &'a Standing) -> Vec<&'a Grant> {
        self.terms.live_grants(standing).into_iter().filter(self.may_use()).collect()
    }

    /// Logs nothing. A refusal comes with the grant that denies it, if one does.
    pub(super) fn consult_grants<'a>(
        &self,
        grants: &[&'a Grant],
        call: &Call,
        label: &Label,
    ) -> Result<Granted<'a>, (Refusal, Option<Digest>)> {
        let refusal = |tag, to, denial: Option<&Grant>| {
            let reason = if denial.is_some() { Reason::Denied } else { Reason::NoGrant };
            (Refusal { reason, tag: Some(tag), to: Destination::Recipient(to) }, denial.map(grant_id))
        };
        let (policy, now) = (self.policy(), self.terms.clock.now().estimated);
        let everyone: Vec<_> = [Recipient::Party(call.party.clone())].into_iter().chain(call.onward.clone()).collect();
        let granted = policy.decide(grants, label, &everyone, now);
        let mut granted = granted.map_err(|Ungranted { tag, to, denial, .. }| refusal(tag, to, denial))?;
        for (tag, to) in label.tags().flat_map(|tag| call.addresses.iter().map(move |to| (tag, to))) {
            if let denial @ Some(_) = policy.denial(grants, tag, to) {
                return Err(refusal(tag.clone(), to.clone(), denial));
            }
            if policy.asks_about(grants, tag, to) && !granted.ask_about.contains(tag) {
                granted.ask_about.push(tag.clone());
            }
        }
        Ok(granted)
    }

    /// False if the grants have changed, so that the decision must be made again.
    async fn charge(&self, key: &Arc<LeaseKey>, revision: u64, cost: Usage) -> Result<bool, Denied> {
        let journal = &self.terms.journal;
        if journal.charge(key, cost) {
            return Ok(true);
        }
        let logged = self.logged_lease(key, cost);
        match journal.open((self.logged_compartment(), revision), key.clone(), logged, cost).await {
            Ok(()) => Ok(true),
            Err(Declined::Stale) => Ok(false),
            Err(other) => Err(Denied::Unlogged(journal::failure(other))),
        }
    }
}

impl Terms {
    pub fn recipient(&self, contact: Contact) -> Recipient {
        let is_given =
            self.parameters().values().any(|value| value.parse().is_ok_and(|given: Contact| given == contact));
        if is_given { Recipient::InTask(contact) } else { Recipient::Contact(contact) }
    }

    /// Whether these tags could go to the party with nobody asked and nothing spent.
    pub fn goes_freely(&self, label: &Label, party: &PartyName) -> bool {
        let (standing, _) = self.journal.standing();
        let (to, now) = (self.reached_through(party), self.clock.now().estimated);
        let granted = self.policy.decide(&self.live_grants(&standing), label, &to, now);
        granted
            .is_ok_and(|granted| granted.ask_about.is_empty() && !granted.grants.iter().any(|grant| grant.is_limited()))
    }

    pub fn live_grants<'a>(&'a self, standing: &'a Standing) -> Vec<&'a Grant> {
        let (purpose, now) = (self.policy.purpose(), self.clock.now());
        let is_spent = |grant: &Grant| {
            grant.effect == Effect::Allow && grant.is_limited() && standing.spent.contains(&grant_id(grant))
        };
        let all = self.policy.grants().iter().chain(&standing.grants);
        all.filter(|grant| grant.is_live(purpose, now) && !is_spent(grant)).collect()
    }
}
