//! The keys with which an owner claims sandboxes, and those with which their results are signed.

use cloister_attestation::Timestamp;
use cloister_identity::{Did, Signed, SigningKey, Statement, random};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::{Caller, call};
use crate::master_key::Sealed;
use crate::verifier::now;
use crate::{Error, Verifier, ear};

call!(EnrolKey => (), POST "/v1/keys", [Owner]);
call!(ListKeys => Vec<OwnerKey>, GET "/v1/keys", [Owner, Auditor]);
call!(RevokeKey => (), POST "/v1/keys/revoke", [Owner]);
call!(GetResultKeys => Jwks, GET "/v1/jwks", []);
call!(RotateResultKey => Jwk, POST "/v1/jwks/rotate", [Owner]);

/// Lets a key claim sandboxes for the owner.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EnrolKey {
    /// Signed by the key, so that nobody enrols another's.
    #[schemars(with = "super::Object")]
    pub enrolment: Signed<Enrolment>,
    /// This key claims nothing more. The runs that it has claimed go on.
    #[schemars(with = "Option<String>")]
    pub replaces: Option<Did>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Enrolment {
    pub verifier: Did,
    pub owner: String,
}

impl Statement for Enrolment {
    const KIND: &'static str = "enrolment";
}

/// Lists every key that the owner has enrolled.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ListKeys {}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct OwnerKey {
    #[schemars(with = "String")]
    pub key: Did,
    #[schemars(with = "String")]
    pub enrolled: Timestamp,
    #[schemars(with = "Option<String>")]
    pub retired: Option<Timestamp>,
    #[schemars(with = "Option<String>")]
    pub revoked: Option<Timestamp>,
}

/// Ends a key for good. The runs that it has claimed get no further lease.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RevokeKey {
    #[schemars(with = "String")]
    pub key: Did,
}

/// Gives the keys that sign an owner's results. Each owner has their own, since each sets their own policy.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GetResultKeys {
    pub owner: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Jwks {
    pub keys: Vec<Jwk>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Jwk {
    pub kty: String,
    pub crv: String,
    pub alg: String,
    #[serde(rename = "use")]
    pub usage: String,
    pub kid: String,
    pub x: String,
}

/// Signs results with a new key. The old one stays published until its results have expired.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RotateResultKey {
    /// Stop publishing all earlier keys now.
    #[serde(default)]
    pub withdraw: bool,
}

impl OwnerKey {
    pub fn is_current(&self) -> bool {
        self.retired.is_none() && self.revoked.is_none()
    }
}

impl Verifier {
    /// It is made on first use.
    pub(crate) async fn result_key(&self, owner: &str) -> Result<SigningKey, Error> {
        let sealed = match self.store.result_key(owner).await? {
            Some(sealed) => sealed,
            None => {
                let (key, seed) = self.new_result_key(owner);
                self.store.first_result_key(owner, key, seed).await?
            }
        };
        let seed = self.master_key.open(&("result key", owner), &sealed)?;
        Ok(SigningKey::from_seed(seed.as_slice().try_into().map_err(|_| Error::Damaged)?))
    }

    fn new_result_key(&self, owner: &str) -> (Did, Sealed) {
        let seed = Zeroizing::new(random());
        (SigningKey::from_seed(&seed).did(), self.master_key.seal(&("result key", owner), &*seed))
    }
}

pub async fn enrol(verifier: Verifier, Caller { owner, .. }: Caller, call: EnrolKey) -> Result<(), Error> {
    let (key, wanted) = (call.enrolment.alleged_signer(), Enrolment { verifier: verifier.did(), owner: owner.clone() });
    if !call.enrolment.verify(&key).is_ok_and(|enrolment| *enrolment == wanted) {
        return Err(Error::bad_request("the key has not signed its enrolment for this owner and verifier"));
    }
    verifier.store.enrol(&owner, key, call.replaces, now()).await
}

pub async fn list(verifier: Verifier, caller: Caller, _: ListKeys) -> Result<Vec<OwnerKey>, Error> {
    verifier.store.owner_keys(caller.owner).await
}

pub async fn revoke(verifier: Verifier, caller: Caller, call: RevokeKey) -> Result<(), Error> {
    verifier.store.revoke_key(&caller.owner, call.key, now()).await
}

pub async fn result_keys(verifier: Verifier, call: GetResultKeys) -> Result<Jwks, Error> {
    Ok(Jwks { keys: verifier.store.published_result_keys(call.owner, now()).await?.iter().map(ear::jwk).collect() })
}

pub async fn rotate_result_key(verifier: Verifier, caller: Caller, call: RotateResultKey) -> Result<Jwk, Error> {
    let (key, seed) = verifier.new_result_key(&caller.owner);
    // A result that is being made now may still get the old key.
    let until = now().plus(if call.withdraw { 0 } else { 2 * ear::LIFETIME_SECONDS });
    verifier.store.rotate_result_key(caller.owner, key, seed, until).await?;
    Ok(ear::jwk(&key))
}
