//! What private data is called.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use crate::Invalid;
use crate::names::{as_text, is_dotted};

const MAX_CATEGORY: usize = 128;
const EXPECTED: &str = "a tag: write a category such as customer.record, customer.* or *, then @ and whom it is about, \
    if that is known, as in customer.record@customer:42";

/// Some private data, written `[owner/]category[@subject][#item]`.
///
/// A tag is also a pattern. A part that is left out, or that ends in `*`, stands for all that it could be; so a label
/// can be widened, and only as wide a grant then covers it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tag(Arc<Parts>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Parts {
    /// `None` is the owner of the run.
    owner: Option<String>,
    category: String,
    subject: Option<String>,
    item: Option<String>,
}

impl Tag {
    /// The tag of data that was given with none.
    pub fn task_input() -> Self {
        Self::any().with(|parts| parts.category = "task.input".into())
    }

    /// All of the run's owner's data.
    pub fn any() -> Self {
        Self(Parts { owner: None, category: "*".into(), subject: None, item: None }.into())
    }

    /// Whether it is another owner's, to which none of this owner's grants, approvals or declassifiers apply.
    pub fn is_foreign(&self) -> bool {
        self.0.owner.is_some()
    }

    /// The DID of its owner, unless that is the owner of the run.
    pub fn owner(&self) -> Option<&str> {
        self.0.owner.as_deref()
    }

    /// As others see it, if the run is `owner`'s.
    pub fn owned_by(&self, owner: &str) -> Self {
        self.with(|parts| parts.owner = Some(self.owner().unwrap_or(owner).to_owned()))
    }

    /// As a run of `owner`'s sees it.
    pub fn seen_by(&self, owner: &str) -> Self {
        self.with(|parts| drop(parts.owner.take_if(|own| own == owner)))
    }

    /// All of its owner's data.
    pub fn widest(&self) -> Self {
        self.category().with(|parts| parts.category = "*".into())
    }

    /// The one person that it is about, if there is one.
    pub fn subject(&self) -> Option<&str> {
        self.0.subject.as_deref().filter(|subject| !subject.ends_with('*'))
    }

    /// The same for all spellings of its one subject, for counting what has been revealed of them.
    pub fn subject_however_spelled(&self) -> Option<String> {
        self.subject().map(loosely_spelled)
    }

    /// The same kind of data, about anyone.
    pub fn category(&self) -> Self {
        self.with(|parts| (parts.subject, parts.item) = (None, None))
    }

    /// The same kind of data, about one person.
    pub fn about(&self, subject: &str) -> Result<Self, Invalid> {
        if !is_identifier(subject) {
            return Err(Invalid::new(subject, "a subject: use up to 100 letters, digits and any of _ - . : + @"));
        }
        Ok(self.with(|parts| parts.subject = Some(subject.to_owned())))
    }

    /// This category, about whomever `other` is about.
    pub fn with_subject_of(&self, other: &Self) -> Self {
        self.with(|parts| (parts.subject, parts.item) = (other.0.subject.clone(), None))
    }

    /// Whether all data that `other` could stand for is within this.
    pub fn covers(&self, other: &Self) -> bool {
        self.0.owner == other.0.owner && self.parts().into_iter().zip(other.parts()).all(|(a, b)| stem_covers(a, b))
    }

    /// Whether any data could be within both. Subjects that a server could take for one another count as one.
    pub fn overlaps(&self, other: &Self) -> bool {
        let [own, others] = [self, other].map(|tag| {
            let [category, subject, item] = tag.parts();
            [category.to_owned(), loosely_spelled(subject), loosely_spelled(item)]
        });
        let mut parts = own.iter().zip(&others);
        self.0.owner == other.0.owner && parts.all(|(a, b)| stem_covers(a, b) || stem_covers(b, a))
    }

    /// Whether it could be about `subject`.
    pub(crate) fn may_concern(&self, subject: &str) -> bool {
        stem_covers(&loosely_spelled(self.parts()[1]), &loosely_spelled(subject))
    }

    /// Ever wider forms of it: without its item, without its subject, and as all of its owner's data.
    pub(crate) fn widenings(&self) -> [Self; 3] {
        [self.with(|parts| parts.item = None), self.category(), self.widest()]
    }

    fn with(&self, change: impl FnOnce(&mut Parts)) -> Self {
        let mut parts = Parts::clone(&self.0);
        change(&mut parts);
        Self(parts.into())
    }

    fn parts(&self) -> [&str; 3] {
        [&self.0.category, self.0.subject.as_deref().unwrap_or("*"), self.0.item.as_deref().unwrap_or("*")]
    }
}

/// Without case, punctuation or leading zeros, all of which some server ignores in an id.
fn loosely_spelled(id: &str) -> String {
    let mut kept = String::new();
    for character in id.chars().filter(|character| character.is_ascii_alphanumeric() || *character == '*') {
        if character != '0' || kept.ends_with(|last: char| last.is_ascii_digit()) {
            kept.push(character.to_ascii_lowercase());
        }
    }
    kept
}

fn stem_covers(wide: &str, narrow: &str) -> bool {
    wide.strip_suffix('*').map_or(wide == narrow, |stem| narrow.starts_with(stem))
}

pub(crate) fn is_identifier(text: &str) -> bool {
    (1..=100).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.:+@".contains(&byte))
}

impl FromStr for Tag {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (owner, rest) = text.split_once('/').map_or((None, text), |(owner, rest)| (Some(owner), rest));
        let (rest, item) = rest.split_once('#').map_or((rest, None), |(rest, item)| (rest, Some(item)));
        let (category, subject) = rest.split_once('@').map_or((rest, None), |(rest, subject)| (rest, Some(subject)));
        let (subject, item) = (subject.filter(|part| *part != "*"), item.filter(|part| *part != "*"));
        let valid = owner.is_none_or(is_identifier)
            && category.len() <= MAX_CATEGORY
            && (category == "*" || is_dotted(category.strip_suffix(".*").unwrap_or(category)))
            && subject.into_iter().chain(item).all(|part| is_identifier(part.strip_suffix('*').unwrap_or(part)));
        let own = |part: Option<&str>| part.map(str::to_owned);
        let tag = || {
            Self(
                Parts { owner: own(owner), category: category.to_owned(), subject: own(subject), item: own(item) }
                    .into(),
            )
        };
        valid.then(tag).ok_or_else(|| Invalid::new(text, EXPECTED))
    }
}

impl fmt::Display for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.owner.iter().try_for_each(|owner| write!(f, "{owner}/"))?;
        f.write_str(&self.0.category)?;
        self.0.subject.iter().try_for_each(|subject| write!(f, "@{subject}"))?;
        self.0.item.iter().try_for_each(|item| write!(f, "#{item}"))
    }
}

as_text!(Tag);

#[cfg(test)]
mod tests {
    use super::*;

    fn tag(text: &str) -> Tag {
        text.parse().unwrap()
    }

    #[test]
    fn a_tag_covers_whole_words_of_its_own_owner() {
        for (wide, narrow) in [("a.b", "a.b@c:1#d"), ("a.*", "a.b.c"), ("*", "a"), ("a@c:*", "a@c:1"), ("o/*", "o/a")] {
            assert!(tag(wide).covers(&tag(narrow)) && !tag(narrow).covers(&tag(wide)), "{wide} {narrow}");
            assert!(tag(narrow).overlaps(&tag(wide)));
        }
        for (one, other) in [("a", "a.b"), ("a.*", "a"), ("a.*", "ab.c"), ("a@c:1", "a@c:12"), ("*", "o/a")] {
            assert!(!tag(one).overlaps(&tag(other)), "{one} {other}");
        }
        assert!(tag("a.*@c:1").overlaps(&tag("a.b")) && !tag("a.*@c:1").covers(&tag("a.b")));
    }

    #[test]
    fn another_spelling_of_a_subject_meets_its_restrictions_and_not_its_permissions() {
        for other in ["a@c:042", "a@C:+42", "a@c:4-2", "a@c:0*"] {
            assert!(tag("a@c:42").overlaps(&tag(other)) && !tag("a@c:42").covers(&tag(other)), "{other}");
        }
        assert!(!tag("a@c:42").overlaps(&tag("a@c:420")) && !tag("a@c:42").overlaps(&tag("a@c:402")));
    }

    #[test]
    fn a_tag_reads_back_and_malformed_ones_are_refused() {
        for text in ["a", "did:key:z6Mk/a.b@customer:ann@example.com#card"] {
            assert_eq!(tag(text).to_string(), text);
        }
        for text in ["", "a..b", ".a", "a b", "a*", "*.a", "a.*.b", "a@", "a@b*c", "/a", "a#", &"a".repeat(129)] {
            assert!(text.parse::<Tag>().is_err(), "{text}");
        }
        assert!(tag("a").about("c:*").is_err());
    }
}
