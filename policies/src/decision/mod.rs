//! May data with this label go to these recipients?

use crate::{Consent, Effect, Grant, Grantee, Label, PartyName, Policy, Recipient, Tag};

/// Every tag has a grant for every recipient, and none is denied.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Granted<'a> {
    /// Those that it rests on, each once.
    pub grants: Vec<&'a Grant>,
    /// The tags that may go only once the owner has approved this very request.
    pub ask_about: Vec<Tag>,
}

/// The first tag that may not go, and to whom.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Ungranted<'a> {
    pub tag: Tag,
    pub to: Recipient,
    /// The grant that denies it. If there is none, no grant allows it.
    pub denial: Option<&'a Grant>,
}

/// A restriction applies wherever it might; a permission only where it surely does.
#[derive(Clone, Copy, PartialEq)]
enum Match {
    Surely,
    Possibly,
}

impl Policy {
    /// `grants` are all that are live: the policy's own, and those that the verifier keeps. Another owner's tag obeys
    /// only the label's consents, as they stand at the time `now`.
    pub fn decide<'a>(
        &self,
        grants: &[&'a Grant],
        label: &Label,
        to: &[Recipient],
        now: u64,
    ) -> Result<Granted<'a>, Ungranted<'a>> {
        let mut granted = Granted::default();
        for (tag, recipient) in label.tags().flat_map(|tag| to.iter().map(move |recipient| (tag, recipient))) {
            let matching = |effect| {
                let applies = move |grant: &&Grant| self.applies(grant, tag, recipient, Match::Surely);
                grants.iter().copied().filter(move |grant| grant.effect == effect).filter(applies)
            };
            let refuse = |denial| Ungranted { tag: tag.clone(), to: recipient.clone(), denial };
            if let Some(denial) = self.denial(grants, tag, recipient) {
                return Err(refuse(Some(denial)));
            }
            if tag.is_foreign() {
                self.is_consented(label, tag, recipient, now).then_some(()).ok_or_else(|| refuse(None))?;
                continue;
            }
            // The approver stands for the owner, and so needs no grant to see the owner's own data.
            if *recipient == Recipient::Party(PartyName::approver()) {
                continue;
            }
            // A grant that can be used up is the last resort, and then one that this request uses anyway.
            let cheapest =
                matching(Effect::Allow).min_by_key(|grant| (grant.is_limited(), !granted.grants.contains(grant)));
            let basis = matching(Effect::Ask).next().or(cheapest).ok_or_else(|| refuse(None))?;
            if !granted.grants.contains(&basis) {
                granted.grants.push(basis);
            }
            if self.asks_about(grants, tag, recipient) && !granted.ask_about.contains(tag) {
                granted.ask_about.push(tag.clone());
            }
        }
        Ok(granted)
    }

    pub fn denial<'a>(&self, grants: &[&'a Grant], tag: &Tag, to: &Recipient) -> Option<&'a Grant> {
        self.restriction(Effect::Deny, grants, tag, to)
    }

    /// Whether the owner wants to be asked before this tag goes there.
    pub fn asks_about(&self, grants: &[&Grant], tag: &Tag, to: &Recipient) -> bool {
        self.restriction(Effect::Ask, grants, tag, to).is_some()
    }

    /// Whether a grant that allows names this recipient, so that it is not one that untrusted text made up.
    pub fn knows(&self, grants: &[&Grant], recipient: &Recipient) -> bool {
        let mut named = grants.iter().filter(|grant| grant.effect == Effect::Allow).flat_map(|grant| &grant.to);
        // Anyone can open an account.
        named.any(|grantee| {
            !matches!(grantee, Grantee::Accounts(_)) && self.names(grantee, &Tag::any(), recipient, Match::Surely)
        })
    }

    /// Whether the grant could be why data of `category` went to `party`. The ledger shows no more than this.
    pub fn could_rest_on(&self, grant: &Grant, category: &Tag, party: &PartyName) -> bool {
        let (party, wide) = (Recipient::Party(party.clone()), grant.tag.category());
        grant.effect != Effect::Deny
            && wide.covers(category)
            && grant.to.iter().any(|grantee| self.names(grantee, category, &party, Match::Surely))
    }

    /// Those of `grants` on which a request to `party` could rest.
    pub fn grants_for<'a>(&self, grants: &[&'a Grant], party: &PartyName) -> Vec<&'a Grant> {
        grants.iter().copied().filter(|grant| self.could_rest_on(grant, &grant.tag, party)).collect()
    }

    /// The categories of the owner's data that these grants could ever let go to `party`.
    pub fn most_for(&self, grants: &[&Grant], party: &PartyName) -> Label {
        self.grants_for(grants, party).iter().map(|grant| grant.tag.category()).collect()
    }

    fn restriction<'a>(&self, effect: Effect, grants: &[&'a Grant], tag: &Tag, to: &Recipient) -> Option<&'a Grant> {
        grants.iter().copied().find(|grant| grant.effect == effect && self.applies(grant, tag, to, Match::Possibly))
    }

    fn is_consented(&self, label: &Label, tag: &Tag, recipient: &Recipient, now: u64) -> bool {
        let party = if let Recipient::Party(party) = recipient { Some(party) } else { None };
        if party.and_then(|party| self.peers.get(party)).is_some_and(|peer| Some(&*peer.owner) == tag.owner()) {
            return true;
        }
        let recipient = &party.map_or_else(|| recipient.clone(), |party| Recipient::Party(self.known_as(party)));
        let consents: Vec<_> = label.consents().filter(|it| it.tags.iter().any(|own| own.overlaps(tag))).collect();
        // A tag that has been widened can stand for data that came another way.
        let is_whole = consents.iter().flat_map(|consent| &consent.tags).any(|own| own.covers(tag));
        let allows = |consent: &Consent| {
            let any = |effect, how| {
                let live = |grant: &&Grant| grant.effect == effect && grant.expires.is_none_or(|end| now < end);
                consent.grants.iter().filter(live).any(|grant| self.applies(grant, tag, recipient, how))
            };
            is_whole && party == Some(&consent.from)
                || any(Effect::Allow, Match::Surely) && !any(Effect::Deny, Match::Possibly)
        };
        consents.iter().any(|consent| consent.proof.is_some()) && consents.iter().all(|consent| allows(consent))
    }

    fn applies(&self, grant: &Grant, tag: &Tag, recipient: &Recipient, how: Match) -> bool {
        let about_it = if how == Match::Surely { grant.tag.covers(tag) } else { grant.tag.overlaps(tag) };
        about_it && grant.to.iter().any(|grantee| self.names(grantee, tag, recipient, how))
    }

    fn names(&self, grantee: &Grantee, tag: &Tag, recipient: &Recipient, how: Match) -> bool {
        match (grantee, recipient) {
            (Grantee::Party(named), Recipient::Party(party)) => named == party,
            (Grantee::Url(url), Recipient::Party(party)) => self.parties.get(party).is_some_and(|party| match how {
                // Traces go below a model's own URL, and must not ride on its grant.
                Match::Surely if party.takes_traces() => *url == party.url,
                Match::Surely => url.contains(&party.url),
                Match::Possibly => url.contains(&party.url) || party.url.contains(url),
            }),
            (Grantee::InTask, Recipient::InTask(_)) => true,
            (_, Recipient::Contact(contact) | Recipient::InTask(contact)) => match grantee {
                Grantee::Contact(named) if how == Match::Surely => named == contact,
                Grantee::Contact(named) => named.could_be(contact),
                Grantee::Domain(domain) => contact.is_at(domain),
                Grantee::Accounts(kind) => contact.kind() == Some(kind),
                _ => false,
            },
            (Grantee::Subject, Recipient::Subject(subject)) if how == Match::Surely => tag.subject() == Some(subject),
            (Grantee::Subject, Recipient::Subject(subject)) => tag.may_concern(subject),
            (Grantee::AnySubject, Recipient::Subject(_)) => true,
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests;
