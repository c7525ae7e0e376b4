//! The owner's word on whether some data may go to someone.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::names::words;
use crate::{Grantee, Tag};

/// Part of a policy, or kept by the verifier under the owner's signature.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Grant {
    pub effect: Effect,
    pub tag: Tag,
    pub to: BTreeSet<Grantee>,
    /// It holds only under a policy with this purpose.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub purpose: Option<String>,
    #[serde(default, skip_serializing_if = "Scope::is_standing")]
    pub scope: Scope,
    /// Unix seconds, by the ledger's clock.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expires: Option<u64>,
    /// The most requests that may rest on it, in all runs together.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub uses: Option<u64>,
    /// Tells apart grants that are otherwise alike, so that each has a count of its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub serial: Option<String>,
}

/// Deny beats ask, and ask beats allow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Effect {
    Allow,
    Ask,
    Deny,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    /// One request.
    Once,
    /// The first run that rests on it.
    Task,
    #[default]
    Standing,
}

/// The ledger's time, as well as a guest can know it: its host can hurry or stall the clock between two readings.
#[derive(Clone, Copy, Debug)]
pub struct Moment {
    pub last_heard: u64,
    pub estimated: u64,
}

impl Grant {
    pub fn new(effect: Effect, tag: Tag, to: BTreeSet<Grantee>) -> Self {
        Self { effect, tag, to, purpose: None, scope: Scope::Standing, expires: None, uses: None, serial: None }
    }

    /// What is wrong with it, if anything.
    pub fn check(&self) -> Result<(), &'static str> {
        match self {
            _ if self.tag.is_foreign() => Err("only its own owner can grant another owner's tag"),
            _ if self.is_limited() && self.to.iter().any(|to| matches!(to, Grantee::Via(..))) => {
                Err("a peer cannot count uses for you; give PEER/NAME a grant of its own, with no scope or uses")
            }
            Self { effect: Effect::Allow, uses: Some(0), .. } => Err("uses must be at least 1"),
            Self { effect: Effect::Allow, scope: Scope::Once, uses: Some(2..), .. } => {
                Err("the scope once means one use; take out one of the two")
            }
            Self { effect: Effect::Allow, .. } | Self { scope: Scope::Standing, uses: None, .. } => Ok(()),
            _ => Err("only a grant that allows can be used up; take out its scope and uses"),
        }
    }

    pub fn most_uses(&self) -> Option<u64> {
        if self.scope == Scope::Once { Some(1) } else { self.uses }
    }

    /// Whether the ledger must count or place its use.
    pub fn is_limited(&self) -> bool {
        self.uses.is_some() || self.scope != Scope::Standing
    }

    /// Case and punctuation are ignored, so that a slip cannot switch a denial off.
    pub fn is_for(&self, purpose: Option<&str>) -> bool {
        let plain = |text: &str| {
            text.split(|letter: char| !letter.is_alphanumeric()).map(str::to_lowercase).collect::<String>()
        };
        self.purpose.as_deref().is_none_or(|own| purpose.map(plain) == Some(plain(own)))
    }

    /// Doubt about the time ends an allowance early and keeps a restriction in force.
    pub fn is_live(&self, purpose: Option<&str>, now: Moment) -> bool {
        let now = if self.effect == Effect::Allow { now.estimated } else { now.last_heard };
        self.is_for(purpose) && self.expires.is_none_or(|end| now < end)
    }
}

impl Scope {
    fn is_standing(&self) -> bool {
        *self == Self::Standing
    }
}

words!(Effect, "allow, ask or deny", Allow = "allow", Ask = "ask", Deny = "deny");
words!(Scope, "once, task or standing", Once = "once", Task = "task", Standing = "standing");
