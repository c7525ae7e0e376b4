//! Trusted functions that make a less private value of a sealed one.

use serde::{Deserialize, Serialize};

use crate::Tag;
use crate::names::words;

/// What a function gives for a value that it cannot read. An error would tell the agent something about the value.
const UNKNOWN: &str = "unknown";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Transform {
    /// The tag that its input must be within.
    pub from: Tag,
    pub function: Function,
    /// The category of its result, which is about the same subject.
    pub tag: Tag,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Function {
    /// The last four letters or digits, of eight or more.
    Last4,
    /// `30-39`, from a date of birth such as `1990-05-17`.
    AgeBand,
    /// What follows the @ of an e-mail address.
    Domain,
    /// `A.B.`, from a name.
    Initials,
}

words!(
    Function,
    "last4, age_band, domain or initials",
    Last4 = "last4",
    AgeBand = "age_band",
    Domain = "domain",
    Initials = "initials"
);

impl Function {
    /// `today` is year, month and day.
    pub fn apply(self, value: &str, today: (i32, u8, u8)) -> String {
        let result = match self {
            Self::Last4 => {
                let kept: String = value.chars().filter(char::is_ascii_alphanumeric).collect();
                (kept.len() >= 8).then(|| kept[kept.len() - 4..].to_owned())
            }
            Self::AgeBand => age(value.trim(), today).map(|age| match age / 10 * 10 {
                90.. => "90+".to_owned(),
                decade => format!("{decade}-{}", decade + 9),
            }),
            Self::Domain => {
                let contact = value.trim().parse::<crate::Contact>().ok().map(|contact| contact.to_string());
                contact.and_then(|contact| Some(contact.split_once('@')?.1.to_owned()))
            }
            Self::Initials => {
                let firsts = value
                    .split_whitespace()
                    .filter_map(|word| word.chars().next().filter(|first| first.is_alphabetic()));
                Some(firsts.take(3).flat_map(|first| [first, '.']).collect::<String>())
                    .filter(|initials| !initials.is_empty())
            }
        };
        result.unwrap_or_else(|| UNKNOWN.to_owned())
    }
}

fn age(born: &str, (year, month, day): (i32, u8, u8)) -> Option<i32> {
    let mut parts = born.get(..10)?.split('-');
    let born_in: i32 = parts.next()?.parse().ok()?;
    let birthday: (u8, u8) = (parts.next()?.parse().ok()?, parts.next()?.parse().ok()?);
    Some(year - born_in - i32::from((month, day) < birthday)).filter(|age| *age >= 0)
}

#[cfg(test)]
mod tests {
    use super::Function::*;

    #[test]
    fn each_function_gives_its_part_or_says_unknown() {
        for (function, value, expected) in [
            (Last4, "4000 0000 0000 1234", "1234"),
            (Last4, "1234", "unknown"),
            (AgeBand, "1990-05-17", "30-39"),
            (AgeBand, "1990-05-18T00:00:00Z", "20-29"),
            (AgeBand, "1901-01-01", "90+"),
            (AgeBand, "2021-01-01", "unknown"),
            (AgeBand, "17/05/1990", "unknown"),
            (Domain, "a@Example.com", "example.com"),
            (Domain, "a@example.com and more", "unknown"),
            (Initials, "Åsa van der Berg", "Å.v.d."),
            (Initials, "42", "unknown"),
        ] {
            assert_eq!(function.apply(value, (2020, 5, 17)), expected, "{value}");
        }
    }
}
