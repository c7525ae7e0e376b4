//! The credential in which an owner names an agent, and the delegations that can only narrow it.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::claims::Claims;
use super::secured::id_of;
use super::{Credential, Invalid, Terms, draft, status, subject};
use crate::document::each;
use crate::{Did, SigningKey};

/// An unknown claim is refused, since a later version could mean it as a restriction.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Agent {
    pub name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub role: Option<String>,
    /// Compared as they are written: none is a pattern for another.
    #[serde(default)]
    pub may: BTreeSet<String>,
}

/// What a chain from the expected root leaves to the expected holder.
#[derive(Clone, Debug)]
pub struct Delegated {
    agent: Agent,
    last_issuer: Did,
    until: u64,
}

/// A credential that follows from those before it. Its dates and status are not yet checked.
struct Link {
    claims: Claims,
    issuer: Did,
    holder: Did,
    agent: Agent,
    until: u64,
}

impl Agent {
    pub const TYPE: &str = "CloisterAgentCredential";
    /// The owner's credential and its delegations, together.
    pub const MAX_CHAIN: usize = 8;

    /// `parents`, followed by a new credential for `holder`. With parents it is a delegation, and ends no later than they do.
    pub fn issue(
        &self,
        parents: &[Credential],
        issuer: &SigningKey,
        holder: &Did,
        from: u64,
        until: u64,
    ) -> Result<Vec<Credential>, Invalid> {
        self.issue_on(Terms::between(from, until), parents, issuer, holder)
    }

    /// As [`Agent::issue`], with a choice of format and status.
    pub fn issue_on(
        &self,
        mut terms: Terms,
        parents: &[Credential],
        issuer: &SigningKey,
        holder: &Did,
    ) -> Result<Vec<Credential>, Invalid> {
        if parents.len() >= Self::MAX_CHAIN {
            return Err(Invalid::ChainLength(parents.len() + 1));
        }
        let mut subject = subject(holder, self);
        if let Some(parent) = parents.last() {
            let held = Self::held(parents, &issuer.did())?;
            if held.until <= terms.from {
                return Err(Invalid::Expired { until: held.until, now: terms.from });
            }
            self.check_within(&held.agent)?;
            terms.until = terms.until.min(held.until);
            subject["parent"] = json!(parent.digest());
        }
        let link = Credential::sign(draft(Self::TYPE, subject), &issuer.into(), &terms).within_limits()?;
        Ok([parents, &[link]].concat())
    }

    /// Whether `credential` says that it is a link of a chain, and so must be verified as one.
    pub fn is_alleged_by(credential: &Credential) -> bool {
        credential.alleged().is_ok_and(|json| each(&json["type"]).iter().any(|name| name == Self::TYPE))
    }

    /// What `holder` could delegate from a chain of its own. This trusts the chain's root and ignores dates and status.
    pub fn alleged(chain: &[Credential], holder: &Did) -> Result<Self, Invalid> {
        Self::held(chain, holder).map(|link| link.agent)
    }

    /// A chain in which any link can be revoked is refused: see [`Agent::verify_with_status`].
    pub fn verify(chain: &[Credential], root: &Did, holder: &Did, now: u64) -> Result<Delegated, Invalid> {
        Self::verify_with_status(chain, root, holder, &[], now)
    }

    /// Each list is checked in turn: it must be in date, and from the issuer of the link that names it.
    pub fn verify_with_status(
        chain: &[Credential],
        root: &Did,
        holder: &Did,
        status_lists: &[Credential],
        now: u64,
    ) -> Result<Delegated, Invalid> {
        let (earlier, last) = follow(chain, root, holder)?;
        for link in earlier.iter().chain([&last]) {
            link.claims.check_time(now)?;
            status::check(&link.claims, &link.issuer.into(), status_lists, now)?;
        }
        Ok(Delegated { agent: last.agent, last_issuer: last.issuer, until: last.until })
    }

    fn held(chain: &[Credential], holder: &Did) -> Result<Link, Invalid> {
        let first = chain.first().ok_or(Invalid::ChainLength(0))?.alleged()?;
        let root = id_of(&first["issuer"]).and_then(|id| id.parse().ok());
        let root = root.ok_or(Invalid::Unsupported("an agent's issuer is not the did:key of an Ed25519 key"))?;
        follow(chain, &root, holder).map(|(_, last)| last)
    }

    fn check_within(&self, parent: &Self) -> Result<(), Invalid> {
        if self.name != parent.name {
            Err(Invalid::Widened("changes the agent's name"))
        } else if self.role != parent.role {
            Err(Invalid::Widened("changes the agent's role"))
        } else if !self.may.is_subset(&parent.may) {
            Err(Invalid::Widened("allows what its parent does not"))
        } else {
            Ok(())
        }
    }
}

impl Delegated {
    pub fn agent(&self) -> &Agent {
        &self.agent
    }

    /// The root, if nothing was delegated.
    pub fn last_issuer(&self) -> Did {
        self.last_issuer
    }

    /// When the first of its links ends.
    pub fn until(&self) -> u64 {
        self.until
    }
}

impl Link {
    fn read(credential: &Credential, issuer: Did, parent: Option<&Credential>) -> Result<Self, Invalid> {
        let claims = credential.signed_by(&issuer.into())?;
        claims.check_type(Agent::TYPE)?;
        let subject = &claims.json["credentialSubject"];
        // Otherwise a delegation could be moved under any other credential of its issuer's, from another owner too.
        if subject["parent"] != json!(parent.map(Credential::digest)) {
            return Err(Invalid::BrokenChain);
        }
        let holder = subject["id"].as_str().and_then(|id| id.parse().ok());
        let holder = holder.ok_or(Invalid::Unsupported("an agent's holder is not the did:key of an Ed25519 key"))?;
        Ok(Self { issuer, holder, agent: claims.subject(&["id", "parent"])?, until: claims.end()?, claims })
    }
}

/// The links before the last, and the last.
fn follow(chain: &[Credential], root: &Did, holder: &Did) -> Result<(Vec<Link>, Link), Invalid> {
    let first = chain.first().filter(|_| chain.len() <= Agent::MAX_CHAIN).ok_or(Invalid::ChainLength(chain.len()))?;
    let (mut earlier, mut last) = (Vec::new(), Link::read(first, *root, None)?);
    for (parent, credential) in chain.iter().zip(&chain[1..]) {
        let link = Link::read(credential, last.holder, Some(parent))?;
        link.agent.check_within(&last.agent)?;
        if link.until > last.until {
            return Err(Invalid::Widened("outlasts its parent"));
        }
        earlier.push(std::mem::replace(&mut last, link));
    }
    last.claims.check_subject(&holder.to_string())?;
    Ok((earlier, last))
}
