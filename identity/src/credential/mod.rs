//! Verifiable Credentials 2.0 and presentations, secured with `eddsa-jcs-2022` or as JWTs.
//!
//! Nothing here fetches anything or reads a clock. Times are Unix seconds, and the caller names the issuer it trusts.

mod agent;
mod attestation;
mod claims;
mod invalid;
mod presentation;
mod secured;
mod status;
#[cfg(test)]
mod tests;

use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::{Map, Value, json};

pub use self::agent::{Agent, Delegated};
pub use self::attestation::Attestation;
use self::claims::Claims;
pub use self::invalid::Invalid;
pub use self::presentation::{Audience, Presentation, Presented};
use self::secured::{BASE_CONTEXT, CREDENTIAL, Secured};
pub use self::secured::{Format, Signer};
pub use self::status::{StatusEntry, StatusList};
use crate::{Did, Digest, Document, jcs, rfc3339};

/// Says that the credential's own terms have no JSON-LD definitions, as VC 2.0 requires of one that gives none.
const UNDEFINED_TERMS: &str = "https://www.w3.org/ns/credentials/undefined-terms/v2";

/// A JSON object of bounded size, in which nothing is trusted yet. A JWT is held as an `EnvelopedVerifiableCredential`.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(transparent)]
pub struct Credential(Secured);

/// A credential that the expected issuer signed, that is in date, and that has not been revoked.
#[derive(Clone, Debug)]
pub struct Accepted(Claims);

/// All that an issuer chooses apart from the claims.
#[derive(Clone, Debug)]
pub struct Terms {
    pub from: u64,
    /// The first second in which it is no longer valid.
    pub until: u64,
    /// Where its revocation will be published, if it can be revoked.
    pub status: Option<StatusEntry>,
    pub format: Format,
}

impl Terms {
    /// With an embedded proof and no status.
    pub fn between(from: u64, until: u64) -> Self {
        Self { from, until, status: None, format: Format::Json }
    }
}

impl Credential {
    /// A credential of any type. `subject` holds the claims, and the subject's `id` if it has one.
    pub fn issue(kind: &str, subject: Map<String, Value>, issuer: &Signer, terms: &Terms) -> Result<Self, Invalid> {
        Self::sign(draft(kind, subject.into()), issuer, terms).within_limits()
    }

    /// Takes what [`jcs::parse`] has read.
    pub fn from_json(json: Value) -> Result<Self, Invalid> {
        Secured::new(json, &CREDENTIAL).map(Self)
    }

    pub fn from_jwt(jwt: &str) -> Result<Self, Invalid> {
        Secured::from_jwt(jwt, &CREDENTIAL).map(Self)
    }

    pub fn jwt(&self) -> Option<&str> {
        self.0.jwt(&CREDENTIAL)
    }

    /// What it says before any check, for finding out what to check it with.
    pub fn alleged(&self) -> Result<Value, Invalid> {
        self.0.alleged(&CREDENTIAL)
    }

    /// If it has a `credentialStatus`, the list that this names must be among `status_lists`.
    pub fn verify(&self, issuer: &Document, status_lists: &[Self], now: u64) -> Result<Accepted, Invalid> {
        let claims = self.signed_by(issuer)?;
        claims.check_time(now)?;
        status::check(&claims, issuer, status_lists, now)?;
        Ok(Accepted(claims))
    }

    /// Where `issuer` can revoke it, whatever the time.
    pub fn revocation_entry(&self, issuer: &Document) -> Result<Option<StatusEntry>, Invalid> {
        status::revocation_entry(&self.signed_by(issuer)?)
    }

    fn sign(mut draft: Value, issuer: &Signer, terms: &Terms) -> Self {
        draft["issuer"] = issuer.id().into();
        draft["validFrom"] = rfc3339::format(terms.from).into();
        draft["validUntil"] = rfc3339::format(terms.until).into();
        if let Some(entry) = &terms.status {
            draft["credentialStatus"] = entry.json();
        }
        Self(match terms.format {
            Format::Json => Secured::with_proof(draft, issuer.proof_options(&CREDENTIAL, terms.from), issuer),
            Format::Jwt => {
                // So that a library that knows only JWTs still enforces the end.
                (draft["iat"], draft["exp"]) = (terms.from.into(), terms.until.into());
                Secured::as_jwt(draft, issuer, &CREDENTIAL)
            }
        })
    }

    /// Nothing should be issued that no one could read.
    fn within_limits(self) -> Result<Self, Invalid> {
        let read = Self::from_json(jcs::parse(self.0.canonical().as_bytes())?)?;
        read.alleged().map(|_| read)
    }

    fn signed_by(&self, issuer: &Document) -> Result<Claims, Invalid> {
        Claims::read(self.0.open(issuer, &CREDENTIAL)?)
    }

    fn digest(&self) -> Digest {
        Digest::of(self.0.canonical().as_bytes())
    }
}

impl<'de> Deserialize<'de> for Credential {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::from_json(jcs::strictly(deserializer)?).map_err(de::Error::custom)
    }
}

impl Accepted {
    /// The whole credential, without its proof.
    pub fn json(&self) -> &Value {
        &self.0.json
    }

    pub fn until(&self) -> Option<u64> {
        self.0.until
    }

    /// Refuses it unless its one subject has this id.
    pub fn about(self, subject: &str) -> Result<Self, Invalid> {
        self.0.check_subject(subject).map(|()| self)
    }
}

fn draft(kind: &str, subject: Value) -> Value {
    json!({ "@context": [BASE_CONTEXT, UNDEFINED_TERMS], "type": [CREDENTIAL.name, kind], "credentialSubject": subject })
}

/// `claims` is one of our structs.
fn subject(id: &Did, claims: &impl Serialize) -> Value {
    let mut subject = json!(claims);
    subject["id"] = json!(id);
    subject
}
