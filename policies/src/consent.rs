//! What another owner allows of the data that they sent here.

use crate::{Effect, Grant, Grantee, Label, PartyName, Scope, Tag};

/// It is part of a label, so it goes wherever the data does.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Consent {
    /// The tags that it came with. They name their owner, as its grants do.
    pub tags: Vec<Tag>,
    /// In this policy's names for parties.
    pub grants: Vec<Grant>,
    /// The peer that it came from, which has the data already.
    pub from: PartyName,
    /// Its owner's signature and the way that it took, to be shown to the next peer. Without one, it only restricts.
    pub proof: Option<String>,
}

impl Label {
    /// As it comes out of a party's memory. Other owners' data in there came under consents that are no longer at hand,
    /// so it can go nowhere but back.
    pub fn recalled_from(&self, party: &PartyName) -> Self {
        let (mut label, tags): (_, Vec<_>) = (self.clone(), self.foreign().tags().cloned().collect());
        if !tags.is_empty() {
            label.accept(Consent { tags, grants: Vec::new(), from: party.clone(), proof: None }.into());
        }
        label
    }
}

impl Grant {
    /// What this says to `peer` of passing data on, in that peer's own names.
    ///
    /// Nobody there can be asked, or count a use, and its clock is its owner's. So a question becomes a denial, and a
    /// denial lasts.
    pub fn beyond(&self, peer: &PartyName) -> Option<Self> {
        let allows = self.effect == Effect::Allow;
        let there = |grantee: &Grantee| match grantee {
            Grantee::Via(through, rest) => (through == peer).then(|| Grantee::clone(rest)),
            Grantee::Party(_) => None,
            anywhere => (!allows).then(|| anywhere.clone()),
        };
        let (effect, expires) = if allows { (Effect::Allow, self.expires) } else { (Effect::Deny, None) };
        let to = self.to.iter().filter_map(there).collect();
        let grant = Self { expires, ..Self::new(effect, self.tag.clone(), to) };
        (!grant.to.is_empty() && self.uses.is_none() && self.scope == Scope::Standing).then_some(grant)
    }
}

/// All that these grants say to `peer` about the owner's own tags in `label`.
pub fn grants_beyond(grants: &[&Grant], label: &Label, peer: &PartyName) -> Vec<Grant> {
    let concerned = grants.iter().filter(|grant| label.tags().any(|tag| grant.tag.overlaps(tag)));
    concerned.filter_map(|grant| grant.beyond(peer)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Policy, Recipient};

    fn grant(effect: &str, tag: &str, to: &[&str]) -> Grant {
        Grant::new(effect.parse().unwrap(), tag.parse().unwrap(), to.iter().map(|to| to.parse().unwrap()).collect())
    }

    fn name(text: &str) -> PartyName {
        text.parse().unwrap()
    }

    /// The label at the peer `hotel`, once the owner `o` has sent `tag` under these grants.
    fn arrived(tag: &str, grants: &[Grant]) -> Label {
        let sent = Label::from_iter([tag.parse().unwrap()]);
        let grants = grants_beyond(&grants.iter().collect::<Vec<_>>(), &sent, &name("hotel"));
        let grants = grants.into_iter().map(|grant| Grant { tag: grant.tag.owned_by("o"), ..grant }).collect();
        let mut label: Label = sent.tags().map(|tag| tag.owned_by("o")).collect();
        let tags = label.tags().cloned().collect();
        label.accept(Consent { tags, grants, from: name("guest"), proof: Some(String::new()) }.into());
        label
    }

    fn goes(label: &Label, to: &str, now: u64) -> bool {
        let own = [grant("allow", "*", &[to]), grant("allow", "o/*", &[to])];
        let to = to.parse().map_or_else(|_| Recipient::Party(name(to)), Recipient::Contact);
        Policy::default().decide(&own.each_ref(), label, &[to], now).is_ok()
    }

    #[test]
    fn only_the_senders_grants_say_where_its_data_goes_next() {
        let label = arrived("a@p:1", &[grant("allow", "a", &["hotel", "bank", "hotel/till", "inn/ads", "x@y.test"])]);
        let reached = ["guest", "till", "bank", "ads", "caller", "approver", "x@y.test"].map(|to| goes(&label, to, 0));
        assert_eq!(reached, [true, true, false, false, false, false, false]);
    }

    #[test]
    fn restrictions_travel_and_allowances_expire() {
        let allow = Grant { expires: Some(10), ..grant("allow", "a", &["hotel/*@y.test"]) };
        let ask = Grant { expires: Some(1), ..grant("ask", "a@p:1", &["ex@y.test"]) };
        let label = arrived("a@p:1", &[allow, ask]);
        assert_eq!([goes(&label, "x@y.test", 9), goes(&label, "x@y.test", 10)], [true, false]);
        assert!(!goes(&label, "ex@y.test", 9));
    }

    #[test]
    fn a_grant_that_is_counted_stays_at_home() {
        let once = Grant { scope: Scope::Once, ..grant("allow", "a", &["hotel/till"]) };
        assert!(once.check().is_err() && !goes(&arrived("a", &[once]), "till", 0));
    }

    #[test]
    fn what_a_store_remembers_does_not_go_where_this_consent_alone_allows() {
        let mut label = arrived("a@p:42", &[grant("allow", "a", &["hotel/till", "hotel/ads"])]);
        assert!(goes(&label, "ads", 0));
        let recalled = Label::from_iter(["o/a".parse().unwrap()]).recalled_from(&name("till"));
        label.join(&recalled);
        assert!(goes(&label, "till", 0) && !goes(&label, "ads", 0) && !goes(&label, "guest", 0));
        assert!(!goes(&recalled, "till", 0));
    }

    #[test]
    fn every_consent_that_came_with_a_tag_must_allow_it() {
        let (wide, none) = ([grant("allow", "*", &["hotel/till"])], []);
        let mut label = arrived("a", &wide);
        label.join(&arrived("b", &wide));
        assert!(goes(&label, "till", 0));
        assert!(!label.includes(&arrived("a", &none)));
        label.join(&arrived("a", &none));
        assert!(!goes(&label, "till", 0) && goes(&label, "guest", 0));

        let mut unconsented = arrived("a", &wide);
        unconsented.raise("o/c".parse().unwrap());
        assert!(!goes(&unconsented, "till", 0) && !goes(&unconsented, "guest", 0));
    }
}
