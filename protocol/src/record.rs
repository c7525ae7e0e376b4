//! What a supervisor logs about its run. No field can hold a value, or text that an agent chose.

use std::fmt;

use aws_lc_rs::hmac;
use cloister_identity::{Digest, Statement};
use cloister_policies::{Origin, PartyName, Policy, Tag, TagPattern};
use serde::{Deserialize, Serialize};

/// One link of a run's chain, signed by the sandbox's attested key.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Record {
    /// The digest of the record before, or of the claim for the first.
    pub previous: Digest,
    pub event: Event,
}

impl Statement for Record {
    const KIND: &'static str = "record";
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Event {
    /// The agent is about to be given data with this tag.
    Read {
        tag: LoggedTag,
    },
    /// From now on, data with these tags may go to this party, up to the bounds. Leases are numbered from 0.
    LeaseOpened {
        lease: u64,
        tags: Vec<LoggedTag>,
        party: PartyName,
        bound: Usage,
        seconds: u32,
    },
    LeaseClosed {
        lease: u64,
        used: Usage,
    },
    Refused {
        reason: Reason,
        tag: Option<LoggedTag>,
        party: LoggedParty,
    },
    /// The run is over, and its log is complete.
    Sealed,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Usage {
    pub requests: u64,
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reason {
    /// The policy does not let the tag go to the party.
    NoGrant,
    /// The destination is no party's.
    Undeclared,
    /// A secret's handle was aimed at a party or header that it is not for.
    MisplacedSecret,
    /// The request asked for a tunnel or an echo.
    UnsupportedMethod,
}

/// A keyed digest that stands for text. Once its key is erased, nobody can test a guess against it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Pseudonym(#[serde(with = "hex")] pub [u8; 16]);

/// Each run has its own, which the verifier keeps apart from the log.
#[derive(Clone, Serialize, Deserialize)]
pub struct PseudonymKey(#[serde(with = "hex")] pub [u8; 32]);

/// A tag, as far as the policy spells it out.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LoggedTag {
    /// The narrowest pattern of the policy that matches.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub declared: Option<TagPattern>,
    /// Of the whole tag, unless `declared` is the whole tag.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pseudonym: Option<Pseudonym>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LoggedParty {
    Declared(PartyName),
    Undeclared(Pseudonym),
}

impl PseudonymKey {
    pub fn logged_tag(&self, policy: &Policy, tag: &Tag) -> LoggedTag {
        let declared = policy.pattern_of(tag).cloned();
        let spelled_out = declared.as_ref().is_some_and(|pattern| pattern.as_str() == tag.as_str());
        LoggedTag { declared, pseudonym: (!spelled_out).then(|| self.tag(tag)) }
    }

    pub fn tag(&self, tag: &Tag) -> Pseudonym {
        self.of(&format!("tag {tag}"))
    }

    pub fn origin(&self, origin: &Origin) -> Pseudonym {
        self.of(&format!("origin {origin}"))
    }

    fn of(&self, text: &str) -> Pseudonym {
        let code = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &self.0), text.as_bytes());
        Pseudonym(*code.as_ref().first_chunk().expect("HMAC-SHA256 gives 32 bytes"))
    }
}

impl Usage {
    pub fn plus(self, other: Self) -> Self {
        Self { requests: self.requests.saturating_add(other.requests), bytes: self.bytes.saturating_add(other.bytes) }
    }

    pub fn is_within(self, bound: Self) -> bool {
        self.requests <= bound.requests && self.bytes <= bound.bytes
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NoGrant => "no grant",
            Self::Undeclared => "undeclared destination",
            Self::MisplacedSecret => "a secret is not for this party or header",
            Self::UnsupportedMethod => "unsupported method",
        })
    }
}

impl fmt::Display for Pseudonym {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "#{}", hex::encode(&self.0[..6]))
    }
}

impl fmt::Display for LoggedTag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.declared.iter().try_for_each(|pattern| write!(f, "{pattern}"))?;
        self.pseudonym.iter().try_for_each(|pseudonym| write!(f, "{pseudonym}"))
    }
}

impl fmt::Display for LoggedParty {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Declared(name) => name.fmt(f),
            Self::Undeclared(pseudonym) => pseudonym.fmt(f),
        }
    }
}
