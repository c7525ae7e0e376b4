//! The credential in which a verifier says what a sandbox runs.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Accepted, Credential, Invalid, Terms, draft, subject};
use crate::{Did, Digest, SigningKey};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Attestation {
    pub owner: Did,
    pub workload: Digest,
    pub measurement: String,
    /// Numbers are signed as doubles, so an integer beyond 2^53 belongs in a string.
    pub tcb: Value,
    /// `hardware` or `simulated`.
    pub assurance: String,
}

impl Attestation {
    pub const TYPE: &str = "CloisterAttestationCredential";

    pub fn issue(&self, issuer: &SigningKey, sandbox: &Did, from: u64, until: u64) -> Credential {
        Credential::sign(draft(Self::TYPE, subject(sandbox, self)), &issuer.into(), &Terms::between(from, until))
    }

    pub fn verify(credential: &Credential, issuer: &Did, sandbox: &Did, now: u64) -> Result<Self, Invalid> {
        let Accepted(claims) = credential.verify(&(*issuer).into(), &[], now)?;
        claims.check_type(Self::TYPE)?;
        claims.check_subject(&sandbox.to_string())?;
        claims.end()?;
        claims.subject(&["id"])
    }
}
