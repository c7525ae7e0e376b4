//! What a compartment may know, and the most that it may come to know.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Consent, PartyName, Tag};

/// Past this, tags are widened until they merge.
const MAX_TAGS: usize = 64;
const MAX_ORIGINS: usize = 16;

/// The tags of all that a compartment has been given, and where any text in it that is not trusted came from.
///
/// It can only rise: there is no way to take anything out. No tag in it covers another.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Label {
    tags: BTreeSet<Tag>,
    untrusted: BTreeSet<PartyName>,
    /// They can name people whom neither the agent nor its owner may know of, so they are never written out.
    #[serde(skip)]
    consents: BTreeSet<Arc<Consent>>,
}

/// Fixed when a compartment starts. A read that would pass it is refused.
#[derive(Clone, Debug)]
pub enum Ceiling {
    /// The first compartment's, unless the policy sets one.
    None,
    Some {
        tags: Vec<Tag>,
        untrusted: bool,
        /// Whether it leaves other owners' tags to those owners' own grants.
        foreign: bool,
    },
}

/// What a ceiling does not admit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Excess {
    Tag(Tag),
    Untrusted,
}

impl Label {
    pub fn raise(&mut self, tag: Tag) {
        self.insert(tag);
        for step in 0..3 {
            while self.tags.len() > MAX_TAGS
                && let Some(wider) = self.best_merge(step)
            {
                self.insert(wider);
            }
        }
    }

    pub fn distrust(&mut self, origin: PartyName) {
        // Any origin closes the same gates, so those past the limit lose only their names.
        if self.untrusted.len() < MAX_ORIGINS {
            self.untrusted.insert(origin);
        }
    }

    pub fn accept(&mut self, consent: Arc<Consent>) {
        self.consents.insert(consent);
    }

    pub fn join(&mut self, other: &Self) {
        self.consents.extend(other.consents.iter().cloned());
        other.tags.iter().for_each(|tag| self.raise(tag.clone()));
        other.untrusted.iter().for_each(|origin| self.distrust(origin.clone()));
    }

    pub fn tags(&self) -> impl Iterator<Item = &Tag> {
        self.tags.iter()
    }

    pub fn untrusted(&self) -> impl Iterator<Item = &PartyName> {
        self.untrusted.iter()
    }

    pub fn consents(&self) -> impl Iterator<Item = &Arc<Consent>> {
        self.consents.iter()
    }

    /// The part of it that is other owners'.
    pub fn foreign(&self) -> Self {
        let tags = self.tags().filter(|tag| tag.is_foreign()).cloned().collect();
        Self { tags, untrusted: BTreeSet::new(), consents: self.consents.clone() }
    }

    /// For a reply to a request with the label `asked`. Its sender holds those consents still, and for a shorter way.
    pub fn without_consents_of(&self, asked: &Self) -> Self {
        Self { consents: &self.consents - &asked.consents, ..self.clone() }
    }

    pub fn is_trusted(&self) -> bool {
        self.untrusted.is_empty()
    }

    pub fn holds(&self, tag: &Tag) -> bool {
        self.tags.iter().any(|held| held.covers(tag))
    }

    /// Whether joining `other` would change no decision.
    pub fn includes(&self, other: &Self) -> bool {
        other.tags().all(|tag| self.holds(tag))
            && (other.is_trusted() || !self.is_trusted())
            && other.consents.is_subset(&self.consents)
    }

    fn insert(&mut self, tag: Tag) {
        if !self.holds(&tag) {
            self.tags.retain(|held| !tag.covers(held));
            self.tags.insert(tag);
        }
    }

    /// The widening at this step that takes the place of the most tags, if any takes the place of two.
    fn best_merge(&self, step: usize) -> Option<Tag> {
        let mut counts = BTreeMap::<Tag, usize>::new();
        self.tags.iter().for_each(|tag| *counts.entry(tag.widenings()[step].clone()).or_default() += 1);
        counts.into_iter().filter(|(_, count)| *count > 1).max_by_key(|(_, count)| *count).map(|(tag, _)| tag)
    }
}

impl FromIterator<Tag> for Label {
    fn from_iter<I: IntoIterator<Item = Tag>>(tags: I) -> Self {
        let mut label = Self::default();
        tags.into_iter().for_each(|tag| label.raise(tag));
        label
    }
}

impl Ceiling {
    pub fn admit(&self, label: &Label) -> Result<(), Excess> {
        let Self::Some { tags, untrusted, foreign } = self else { return Ok(()) };
        let is_under = |tag: &Tag| *foreign && tag.is_foreign() || tags.iter().any(|most| most.covers(tag));
        match label.tags().find(|tag| !is_under(tag)) {
            Some(tag) => Err(Excess::Tag(tag.clone())),
            None if *untrusted || label.is_trusted() => Ok(()),
            None => Err(Excess::Untrusted),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), cases: 24, ..ProptestConfig::default() })]

        #[test]
        fn a_label_never_falls_and_stays_small(
            tags in prop::collection::vec(r"(o/)?[a-j]\.[a-j](@[0-9]{2})?(#[a-c])?", 0..300),
            distrust_at in 0..300usize,
        ) {
            let (mut label, mut given) = (Label::default(), Vec::new());
            for (index, tag) in tags.iter().enumerate() {
                let before = label.clone();
                given.push(tag.parse::<Tag>().unwrap());
                label.raise(given[index].clone());
                if index == distrust_at {
                    label.distrust(PartyName::caller());
                }
                prop_assert!(label.includes(&before) && label.tags().count() <= MAX_TAGS);
                prop_assert_eq!(label.is_trusted(), index < distrust_at);
            }
            prop_assert!(given.iter().all(|tag| label.holds(tag)));
        }
    }

    fn label(tags: &[&str], is_trusted: bool) -> Label {
        let mut label: Label = tags.iter().map(|tag| tag.parse().unwrap()).collect();
        (!is_trusted).then(|| label.distrust(PartyName::caller()));
        label
    }

    #[test]
    fn a_label_includes_only_what_it_has_read_distrusted_and_consented_to() {
        let (tagged, doubtful) = (label(&["a.*", "o/b"], true), label(&[], false));
        let consented = tagged.recalled_from(&PartyName::caller());
        assert!(tagged.includes(&label(&["a.x"], true)) && doubtful.includes(&Label::default()));
        assert!(![label(&["b"], true), doubtful.clone(), consented.clone()].iter().any(|more| tagged.includes(more)));
        let mut joined = doubtful.clone();
        joined.join(&consented);
        assert!(joined.includes(&consented) && consented.consents().count() == 1);
        assert_eq!(joined.foreign(), label(&["o/b"], true).recalled_from(&PartyName::caller()));
        assert_eq!(consented.without_consents_of(&joined), tagged);
        let mut other = Label::default();
        other.join(&doubtful);
        assert_eq!(Vec::from_iter(other.untrusted()), [&PartyName::caller()]);
        (0..40).for_each(|number| other.distrust(format!("p{number}").parse().unwrap()));
        assert_eq!(other.untrusted().count(), MAX_ORIGINS);
    }

    #[test]
    fn a_ceiling_admits_only_what_it_names() {
        let admits = |untrusted, foreign| {
            let ceiling = Ceiling::Some { tags: vec!["a.*".parse().unwrap()], untrusted, foreign };
            let labels = [label(&["a.x"], true), label(&["b"], true), label(&[], false), label(&["o/a.x"], true)];
            labels.map(|label| ceiling.admit(&label).is_ok())
        };
        assert_eq!(admits(false, false), [true, false, false, false]);
        assert_eq!(admits(true, true), [true, false, true, true]);
    }

    #[test]
    fn a_label_widens_only_once_it_is_over_its_size() {
        let count =
            |tags| Label::from_iter((0..tags).map(|number| format!("a@{number}").parse().unwrap())).tags().count();
        assert_eq!([count(MAX_TAGS), count(MAX_TAGS + 1)], [MAX_TAGS, 1]);
    }

    #[test]
    fn many_subjects_widen_their_own_category_and_no_other() {
        let many = (0..100).map(|number| format!("ticket@{number}")).chain(["card@7".to_owned()]);
        let label: Label = many.map(|tag| tag.parse().unwrap()).collect();
        assert_eq!(label.tags().map(Tag::to_string).collect::<Vec<_>>(), ["card@7", "ticket"]);
    }
}
