//! What a supervisor logs about its run. No field can hold a value, or text that an agent chose.

use std::fmt;

use aws_lc_rs::hmac;
use cloister_identity::{Did, Digest, Statement};
use cloister_policies::{Name, Origin, PartyName, Policy, Recipient, Tag};
use serde::{Deserialize, Serialize};

/// One link of a run's chain, signed by the sandbox's attested key.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Record {
    /// The digest of the record before, or of the claim for the first.
    pub previous: Digest,
    /// The agent's is 0, and its children are numbered as they start.
    pub compartment: u32,
    pub event: Event,
}

impl Statement for Record {
    const KIND: &'static str = "record";
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[non_exhaustive]
pub enum Event {
    /// The compartment has been given data with this tag.
    Read {
        tag: LoggedTag,
        from: Source,
    },
    /// The compartment has been given text that an outsider could have written.
    Distrusted {
        from: Source,
    },
    LeaseOpened(Lease),
    LeaseClosed {
        lease: u64,
        used: Usage,
    },
    Refused {
        reason: Reason,
        tag: Option<LoggedTag>,
        party: LoggedParty,
        /// The grant that denied it, if one did.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        grant: Option<Digest>,
    },
    /// A request is about to be shown to the approver.
    Asked {
        question: Digest,
        tags: Vec<LoggedTag>,
        party: PartyName,
    },
    /// The child starts with its parent's label.
    Spawned {
        child: u32,
        ceiling: Vec<LoggedTag>,
    },
    /// A sealed value has been made into one with a lower tag.
    Transformed {
        transform: Name,
        tag: LoggedTag,
    },
    /// The compartment is about to learn this much of data with these tags, and its label will not show it.
    Declassified {
        tags: Vec<LoggedTag>,
        millibits: u32,
    },
    /// This compartment, a server's, has been given to one caller.
    Called {
        peer: PartyName,
    },
    /// A channel was not opened. It is logged once a minute at most for each peer and code.
    Rebuffed {
        /// The one that it was meant, or claimed, to be.
        peer: Option<PartyName>,
        code: String,
    },
    /// Files and labels have been sealed for later sandboxes.
    Kept {
        states: u32,
        volumes: u32,
    },
    /// This run goes on from a state or a volume that that sandbox kept.
    Inherited {
        from: Did,
    },
    /// A request or a reply has been kept for the auditor. `content` is the digest of its ciphertext.
    Captured {
        content: Digest,
        tags: Vec<LoggedTag>,
    },
    /// The run is over, and its log is complete.
    Sealed,
}

/// From now on, data with these tags may go to this party, up to the bounds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Lease {
    /// Counted from 0.
    pub number: u64,
    pub tags: Vec<LoggedTag>,
    pub party: PartyName,
    /// Whom the party passes it on to.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub onward: Vec<Pseudonym>,
    /// The [`grant_id`](crate::verifier::grant_id)s that it rests on. It spends a use of each for every request in its bound.
    pub grants: Vec<Digest>,
    /// The question whose approval it spends.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub approval: Option<Digest>,
    pub bound: Usage,
    pub seconds: u32,
}

/// Where a compartment got something.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Source {
    Input,
    Vault,
    /// A reply, by its route's annotations.
    Reply(PartyName),
    /// A reply, because of what the party had been told before.
    Memory(PartyName),
    Handle,
    Declassifier,
    /// A request or a reply, by its envelope.
    Peer(PartyName),
    /// A paused state or a volume.
    Kept,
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
    /// A grant denies it.
    Denied,
    /// The approver said no, or nothing.
    NotApproved,
    /// After text that is not trusted, it was consequential or went to a new address.
    Untrusted,
    /// The party has no route for this method, path or query.
    NoRoute,
    /// The route's annotations cannot be applied to it.
    Unreadable,
    /// It asked a model provider to fetch from, or send to, someone else.
    OnwardEgress,
    /// A write does not fit under the label of a keyed store.
    OverKey,
    /// A read would pass the compartment's ceiling.
    OverCeiling,
    /// A declassifier would pass its budget.
    OverBudget,
    /// A reply held a secret, and was cut off.
    SecretEchoed,
    /// The chain of calls that led to it is as long as allowed.
    TooManyHops,
    /// A server has made all the calls that one request allows.
    FanOut,
    TooFast,
    /// The policy lists no such tool, resource or prompt.
    NotOffered,
    /// A tool's definition is not the one that its pin stands for.
    ChangedTool,
    /// The caller's manifest does not list the party.
    NotInManifest,
    /// A hook objected, or failed.
    Hook,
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
    /// See [`Policy::declared`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub declared: Option<Tag>,
    /// Of the whole tag, unless `declared` is the whole tag.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pseudonym: Option<Pseudonym>,
    /// Of the one person that it is about, if there is one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub subject: Option<Pseudonym>,
    /// It is another owner's, and rests on their grants. Of such a tag, no more than `declared` is ever logged.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub foreign: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum LoggedParty {
    Declared(PartyName),
    Undeclared(Pseudonym),
    /// An address or a subject to whom a declared party would have passed it on.
    Onward(Pseudonym),
    /// The compartment itself, for a read that was refused.
    Compartment,
    /// One that the agent chose while it held another owner's data.
    Unnamed,
}

impl LoggedTag {
    /// Without a key, it has no pseudonym.
    pub fn new(policy: &Policy, tag: &Tag, key: Option<&PseudonymKey>) -> Self {
        let (declared, foreign) = (policy.declared(tag), tag.is_foreign());
        let key = key.filter(|_| !foreign && declared.as_ref() != Some(tag));
        Self {
            declared,
            pseudonym: key.map(|key| key.tag(tag)),
            subject: key.and_then(|key| key.subject(tag)),
            foreign,
        }
    }

    /// In words, and without its pseudonym.
    pub fn category(&self) -> String {
        Self { pseudonym: None, ..self.clone() }.to_string()
    }
}

impl PseudonymKey {
    pub fn recipient(&self, recipient: &Recipient) -> Pseudonym {
        self.of(&format!("recipient {recipient}"))
    }

    pub fn tag(&self, tag: &Tag) -> Pseudonym {
        self.of(&format!("tag {tag}"))
    }

    /// One for all spellings, so that an agent cannot hide a person from a search by how it writes their id.
    pub fn subject(&self, tag: &Tag) -> Option<Pseudonym> {
        tag.subject_however_spelled().map(|subject| self.of(&format!("subject {subject}")))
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

    pub fn minus(self, other: Self) -> Self {
        Self { requests: self.requests.saturating_sub(other.requests), bytes: self.bytes.saturating_sub(other.bytes) }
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
            Self::Denied => "denied by a grant",
            Self::NotApproved => "not approved",
            Self::Untrusted => "untrusted input has been read",
            Self::NoRoute => "no route for this method, path and query",
            Self::Unreadable => "not readable as its route requires",
            Self::OnwardEgress => "the provider would contact someone else",
            Self::OverKey => "more private than what this key holds",
            Self::OverCeiling => "above the ceiling",
            Self::OverBudget => "over the budget of bits",
            Self::SecretEchoed => "the reply held a secret",
            Self::TooManyHops => "too many hops",
            Self::FanOut => "too many calls for one request",
            Self::TooFast => "too many requests a minute",
            Self::NotOffered => "not among the server's tools, resources and prompts in the policy",
            Self::ChangedTool => "the tool is gone, or differs from its pin",
            Self::NotInManifest => "not in the manifest",
            Self::Hook => "stopped by a hook",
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
        if self.declared.is_none() && self.pseudonym.is_none() {
            return f.write_str(if self.foreign { "another owner's data" } else { "unnamed data" });
        }
        self.declared.iter().try_for_each(|pattern| write!(f, "{pattern}"))?;
        self.pseudonym.iter().try_for_each(|pseudonym| write!(f, "{pseudonym}"))
    }
}

impl fmt::Display for LoggedParty {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Declared(name) => name.fmt(f),
            Self::Undeclared(pseudonym) => write!(f, "the address {pseudonym}"),
            Self::Onward(pseudonym) => write!(f, "the recipient {pseudonym}"),
            Self::Compartment => f.write_str("the agent"),
            Self::Unnamed => f.write_str("a destination that is not logged"),
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Input => f.write_str("an input file"),
            Self::Vault => f.write_str("the vault"),
            Self::Reply(party) => write!(f, "a reply from {party}"),
            Self::Memory(party) => write!(f, "a reply from {party}, which had been told it before"),
            Self::Handle => f.write_str("a handle that it opened"),
            Self::Kept => f.write_str("a paused state or a volume"),
            Self::Declassifier => f.write_str("a declassifier's answer"),
            Self::Peer(peer) => write!(f, "the peer {peer}"),
        }
    }
}
