//! Who gets a request, and how a grant names them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::names::{as_text, is_word};
use crate::{Address, Invalid, PartyName};

const MAX_STEPS: usize = 17;

/// Someone who can read a request. A mail goes to its service, and to each of its addresses.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Recipient {
    Party(PartyName),
    /// Written out by the agent.
    Contact(Contact),
    /// Named by a handle to this person's own address.
    Subject(String),
}

/// One e-mail address or telephone number, in a form that no server could read as two, or as another.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Contact(String);

/// Whom a grant is for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Grantee {
    Party(PartyName),
    /// Any party at or below this URL, whatever a policy calls it.
    Url(Address),
    Contact(Contact),
    /// `*@example.com`
    Domain(String),
    /// `subject`: the person whom the data is about.
    Subject,
    /// `any-subject`: anyone whose address is on file.
    AnySubject,
    /// `hotel/payments`: someone to whom an attested peer may pass data on, as that peer's policy names them.
    Via(PartyName, Box<Grantee>),
}

impl Contact {
    pub(crate) fn is_at(&self, domain: &str) -> bool {
        self.0.split_once('@').is_some_and(|(_, own)| own == domain)
    }
}

fn is_domain(text: &str) -> bool {
    text.split('.')
        .all(|label| !label.is_empty() && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-'))
}

impl FromStr for Contact {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        // No % or !, with which some servers route mail onward.
        let is_local = |part: &str| {
            !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._+-'".contains(&byte))
        };
        let is_number =
            |digits: &str| (5..=15).contains(&digits.len()) && digits.bytes().all(|byte| byte.is_ascii_digit());
        let valid = text.len() <= 254
            && match text.split_once('@') {
                Some((local, domain)) => is_local(local) && is_domain(domain),
                None => text.strip_prefix('+').is_some_and(is_number),
            };
        let expected = "one plain e-mail address, or a number such as +15550100";
        valid.then(|| Self(text.to_ascii_lowercase())).ok_or_else(|| Invalid::new(text, expected))
    }
}

impl FromStr for Grantee {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        if let Some((peer, rest)) = text.split_once('/').filter(|(peer, _)| is_word(peer)) {
            let steps = text.split('/').take_while(|step| is_word(step)).count();
            return match (steps <= MAX_STEPS).then(|| rest.parse()).transpose()? {
                None => Err(Invalid::new(text, "a way through at most 16 peers")),
                // The peer's owner keeps the addresses, and could put down their own.
                Some(Self::Subject | Self::AnySubject) => Err(Invalid::new(text, "a party or address beyond a peer")),
                Some(rest) => Ok(Self::Via(peer.parse()?, rest.into())),
            };
        }
        match (text, text.strip_prefix("*@")) {
            ("subject", _) => Ok(Self::Subject),
            ("any-subject", _) => Ok(Self::AnySubject),
            (_, Some(domain)) if is_domain(domain) => Ok(Self::Domain(domain.to_ascii_lowercase())),
            _ if text.contains("://") => text.parse().map(Self::Url),
            _ if text.contains(['@', '+']) => text.parse().map(Self::Contact),
            _ => text.parse().map(Self::Party),
        }
    }
}

impl fmt::Display for Contact {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Display for Grantee {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Party(name) => name.fmt(f),
            Self::Url(url) => url.fmt(f),
            Self::Contact(contact) => contact.fmt(f),
            Self::Domain(domain) => write!(f, "*@{domain}"),
            Self::Subject => f.write_str("subject"),
            Self::AnySubject => f.write_str("any-subject"),
            Self::Via(peer, rest) => write!(f, "{peer}/{rest}"),
        }
    }
}

impl fmt::Display for Recipient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Party(name) => name.fmt(f),
            Self::Contact(contact) => contact.fmt(f),
            Self::Subject(subject) => write!(f, "subject {subject}"),
        }
    }
}

as_text!(Contact);
as_text!(Grantee);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_that_could_reach_a_second_person_is_no_contact() {
        assert_eq!("Ann.O'Neil+a@Example.com".parse::<Contact>().unwrap().to_string(), "ann.o'neil+a@example.com");
        for text in [
            "a@b.test,c@d.test",
            "a@b.test c",
            "A <a@b.test>",
            "a%c.test@b.test",
            "a@b.test\nBcc: c",
            "a@b.test.",
            "a",
            "+1",
        ] {
            assert!(text.parse::<Contact>().is_err(), "{text}");
        }
    }
}
