//! The names that a policy declares.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

const MAX_LENGTH: usize = 128;

#[derive(Debug, thiserror::Error)]
#[error("{text:?} is not {expected}")]
pub struct Invalid {
    text: String,
    expected: &'static str,
}

impl Invalid {
    pub(crate) fn new(text: &str, expected: &'static str) -> Self {
        Self { text: text.chars().take(MAX_LENGTH).collect(), expected }
    }
}

macro_rules! name {
    ($(#[$doc:meta])* $type:ident, $is_valid:expr, $expected:literal) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(try_from = "String")]
        pub struct $type(String);

        impl $type {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl TryFrom<String> for $type {
            type Error = Invalid;

            fn try_from(text: String) -> Result<Self, Invalid> {
                let valid = text.len() <= MAX_LENGTH && $is_valid(&text);
                if valid { Ok(Self(text)) } else { Err(Invalid::new(&text, $expected)) }
            }
        }

        impl FromStr for $type {
            type Err = Invalid;

            fn from_str(text: &str) -> Result<Self, Invalid> {
                text.to_owned().try_into()
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }
    };
}

name!(
    /// A kind of private data, such as `customer.record`.
    Tag, is_tag, "a tag: use words of letters, digits, - and _, joined by dots, as in customer.record"
);
name!(
    /// A tag, everything below one (`customer.*`), or every tag (`*`).
    TagPattern, is_pattern, "a tag or a pattern: write customer.record, customer.* or *"
);
name!(
    /// Someone who can be given data.
    PartyName, is_word, "a party's name: use letters, digits, - and _"
);
name!(
    /// A secret, and the environment variable that holds its handle.
    SecretName, is_variable, "a secret's name: use letters, digits and _, as for an environment variable"
);

impl Tag {
    /// The tag of data that was given with none.
    pub fn task_input() -> Self {
        Self("task.input".into())
    }
}

impl TagPattern {
    pub fn matches(&self, tag: &Tag) -> bool {
        self.covers_text(&tag.0)
    }

    /// Whether everything that `other` matches, this matches too.
    pub fn covers(&self, other: &Self) -> bool {
        self.covers_text(&other.0)
    }

    fn covers_text(&self, text: &str) -> bool {
        self.0.strip_suffix('*').map_or(self.0 == text, |stem| text.starts_with(stem))
    }
}

impl PartyName {
    /// Whoever started the run, and receives its output.
    pub fn caller() -> Self {
        Self("caller".into())
    }
}

fn is_word(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}

fn is_tag(text: &str) -> bool {
    text.split('.').all(is_word)
}

fn is_pattern(text: &str) -> bool {
    text == "*" || is_tag(text.strip_suffix(".*").unwrap_or(text))
}

fn is_variable(text: &str) -> bool {
    is_word(text) && !text.contains('-') && !text.starts_with(|first: char| first.is_ascii_digit())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_matches_whole_words_only() {
        let matches = |pattern: &str, tag: &str| pattern.parse::<TagPattern>().unwrap().matches(&tag.parse().unwrap());
        assert!(matches("customer.record", "customer.record"));
        assert!(matches("customer.*", "customer.record.card"));
        assert!(matches("*", "task.input"));
        assert!(!matches("customer", "customer.record"));
        assert!(!matches("customer.*", "customer"));
        assert!(!matches("customer.*", "customers.record"));
    }

    #[test]
    fn malformed_names_are_refused() {
        for text in ["", "a..b", ".a", "a b", "customer*", "*.a", "a.*.b", &"a".repeat(129)] {
            assert!(text.parse::<TagPattern>().is_err(), "{text}");
        }
        assert!("a.*".parse::<Tag>().is_err());
        assert!("1KEY".parse::<SecretName>().is_err());
    }
}
