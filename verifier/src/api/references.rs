//! Reference values: the measurements of the images that an owner trusts.

use cloister_attestation::{Measurement, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Caller, call, check_note};
use crate::verifier::now;
use crate::{Error, Verifier};

call!(AddReference => Reference, POST "/v1/references", [Owner]);
call!(ListReferences => Vec<Reference>, GET "/v1/references", [Owner, Approver, Auditor]);
call!(ExpireReference => Reference, POST "/v1/references/expire", [Owner]);
call!(RevokeReference => Reference, POST "/v1/references/revoke", [Owner]);

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Reference {
    #[schemars(with = "String")]
    pub measurement: Measurement,
    pub note: String,
    /// Null for a measurement that was revoked without ever being listed.
    #[schemars(with = "Option<String>")]
    pub added: Option<Timestamp>,
    #[schemars(with = "Option<String>")]
    pub expires: Option<Timestamp>,
    #[schemars(with = "Option<String>")]
    pub revoked: Option<Timestamp>,
}

/// Trusts a measurement, or renews it. Once an owner has added one, only listed images run.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AddReference {
    #[schemars(with = "String")]
    pub measurement: Measurement,
    #[serde(default)]
    pub note: String,
    #[schemars(with = "Option<String>")]
    pub expires: Option<Timestamp>,
}

/// Lists the reference values, with the expired and the revoked.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ListReferences {}

/// Accepts no new evidence of a measurement from a given time, or from now. Runs under way go on.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ExpireReference {
    #[schemars(with = "String")]
    pub measurement: Measurement,
    #[schemars(with = "Option<String>")]
    pub at: Option<Timestamp>,
}

/// Ends a measurement for good, listed or not. Its runs get no further secret or lease.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RevokeReference {
    #[schemars(with = "String")]
    pub measurement: Measurement,
}

impl Reference {
    pub fn is_current(&self, time: Timestamp) -> bool {
        self.revoked.is_none() && self.expires.is_none_or(|end| time < end)
    }
}

pub async fn add(verifier: Verifier, caller: Caller, call: AddReference) -> Result<Reference, Error> {
    let (AddReference { measurement, note, expires }, time) = (call, now());
    check_note(&note)?;
    let change = move |old| match old {
        Some(Reference { revoked: Some(_), .. }) => Err(Error::ReferenceRevoked(measurement.into())),
        _ => Ok(Reference { measurement, note, added: Some(time), expires, revoked: None }),
    };
    verifier.store.change_reference(caller.owner, measurement, time, change).await
}

pub async fn list(verifier: Verifier, caller: Caller, _: ListReferences) -> Result<Vec<Reference>, Error> {
    Ok(verifier.store.standing(&caller.owner).await?.references)
}

pub async fn expire(verifier: Verifier, caller: Caller, call: ExpireReference) -> Result<Reference, Error> {
    let (time, expires) = (now(), call.at.or(Some(now())));
    let change = move |old: Option<_>| Ok(Reference { expires, ..old.ok_or(Error::Unknown("reference"))? });
    verifier.store.change_reference(caller.owner, call.measurement, time, change).await
}

pub async fn revoke(verifier: Verifier, caller: Caller, call: RevokeReference) -> Result<Reference, Error> {
    let (measurement, time) = (call.measurement, now());
    let change = move |old: Option<Reference>| {
        let old =
            old.unwrap_or(Reference { measurement, note: String::new(), added: None, expires: None, revoked: None });
        Ok(Reference { revoked: old.revoked.or(Some(time)), ..old })
    };
    verifier.store.change_reference(caller.owner, measurement, time, change).await
}
