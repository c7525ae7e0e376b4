//! What a compartment may know.

use std::collections::BTreeSet;

use crate::Tag;

/// The tags of everything a compartment has been given. It can only rise: there is no way to take a tag out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Label(BTreeSet<Tag>);

impl Label {
    /// Adds `tag`, and says whether it was new.
    pub fn raise(&mut self, tag: Tag) -> bool {
        self.0.insert(tag)
    }

    pub fn tags(&self) -> impl Iterator<Item = &Tag> {
        self.0.iter()
    }
}

impl FromIterator<Tag> for Label {
    fn from_iter<I: IntoIterator<Item = Tag>>(tags: I) -> Self {
        Self(tags.into_iter().collect())
    }
}
