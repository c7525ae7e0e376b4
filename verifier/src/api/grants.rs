//! Grants that hold for all of an owner's runs, beside those of each run's policy.

use cloister_identity::{Did, Digest, Signed};
use cloister_policies::Grant;
use cloister_protocol::approval::Issued;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Caller, call};
use crate::verifier::now;
use crate::{Error, Verifier};

/// All of an owner's grants must fit in one message to a sandbox.
const MAX_GRANT: usize = 4 << 10;

call!(AddGrant => NewGrant, POST "/v1/grants", [Owner]);
call!(ListGrants => Vec<StoredGrant>, GET "/v1/grants", [Owner, Approver]);
call!(RevokeGrant => (), POST "/v1/grants/revoke", [Owner]);

/// Keeps a grant that one of the owner's keys has signed. Runs under way learn of it with their next lease.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AddGrant {
    #[schemars(with = "super::Object")]
    pub grant: Signed<Issued>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct NewGrant {
    #[schemars(with = "String")]
    pub id: Digest,
}

/// Lists the grants that have not been revoked.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ListGrants {}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct StoredGrant {
    #[schemars(with = "String")]
    pub id: Digest,
    #[schemars(with = "String")]
    pub issuer: Did,
    #[schemars(with = "super::Object")]
    pub grant: Grant,
    /// Counted only if its uses are limited.
    pub used: u64,
}

/// No lease rests on it any more. One that is open can last another minute.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RevokeGrant {
    #[schemars(with = "String")]
    pub id: Digest,
}

pub async fn add(verifier: Verifier, caller: Caller, AddGrant { grant: signed }: AddGrant) -> Result<NewGrant, Error> {
    let grant = signed.verify(&signed.alleged_signer()).map_err(Error::bad_request)?.0.clone();
    grant.check().map_err(Error::bad_request)?;
    // The ledger names it by its digest, which must not confirm a guess at whom it is about.
    if grant.serial.as_ref().is_none_or(|serial| serial.len() < 16) {
        return Err(Error::bad_request("a stored grant needs a random serial of at least 16 characters"));
    }
    if serde_json::to_vec(&grant).map_or(true, |json| json.len() > MAX_GRANT) {
        return Err(Error::TooLarge(MAX_GRANT >> 10));
    }
    Ok(NewGrant { id: verifier.store.add_grant(caller.owner, signed, grant, now()).await? })
}

pub async fn list(verifier: Verifier, caller: Caller, _: ListGrants) -> Result<Vec<StoredGrant>, Error> {
    verifier.store.grants(caller.owner).await
}

pub async fn revoke(verifier: Verifier, caller: Caller, call: RevokeGrant) -> Result<(), Error> {
    verifier.store.revoke_grant(caller.owner, call.id, now()).await
}
