//! The owner's appraisal policy, and what a change to it would do.

use cloister_attestation::{HostId, Policy, Timestamp};
use cloister_identity::{Digest, Hashed};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Caller, Refusal, call};
use crate::verifier::now;
use crate::{Error, Verifier};

call!(GetPolicy => StoredPolicy, GET "/v1/policy", [Owner, Approver, Auditor]);
call!(SetPolicy => (), POST "/v1/policy", [Owner], MAX_LARGE_REQUEST);
call!(DryRun => Vec<HostVerdict>, POST "/v1/policy/dry-run", [Owner, Auditor], MAX_LARGE_REQUEST);

/// Gives the owner's appraisal policy.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GetPolicy {}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct StoredPolicy {
    /// False if the owner has set none, and this is the default.
    pub stored: bool,
    /// As results name it.
    #[schemars(with = "String")]
    pub digest: Digest,
    #[schemars(with = "super::Object")]
    pub policy: Policy,
}

/// Sets the policy that all the owner's evidence must meet from now on.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SetPolicy {
    /// Null goes back to the default.
    #[schemars(with = "Option<super::Object>")]
    pub policy: Option<Policy>,
}

/// Judges each known host's last accepted evidence again, as of now and with today's collateral. It stores nothing.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DryRun {
    /// In place of the owner's policy.
    #[schemars(with = "Option<super::Object>")]
    pub policy: Option<Policy>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct HostVerdict {
    #[schemars(with = "String")]
    pub host: HostId,
    #[schemars(with = "String")]
    pub last_accepted: Timestamp,
    /// Why it would be refused, if it would.
    pub reason: Option<Refusal>,
    /// Collateral that could not be had, so that an older issue was used, or none.
    pub problems: Vec<String>,
}

pub async fn get(verifier: Verifier, caller: Caller, _: GetPolicy) -> Result<StoredPolicy, Error> {
    let stored = verifier.store.standing(&caller.owner).await?.policy;
    let policy = verifier.policy(stored).await?;
    Ok(StoredPolicy { stored: stored.is_some(), digest: policy.digest(), policy: Policy::clone(&policy) })
}

pub async fn set(verifier: Verifier, caller: Caller, call: SetPolicy) -> Result<(), Error> {
    verifier.store.set_policy(caller.owner, call.policy.map(Hashed::new)).await
}

pub async fn dry_run(verifier: Verifier, caller: Caller, call: DryRun) -> Result<Vec<HostVerdict>, Error> {
    let policy = match call.policy {
        Some(policy) => policy,
        None => get(verifier.clone(), caller.clone(), GetPolicy {}).await?.policy,
    };
    let mut hosts = Vec::new();
    for id in verifier.store.last_verdicts_of_hosts(&caller.owner).await? {
        let (verdict, mut case) = verifier.store.verdict(&caller.owner, id).await?;
        case.terms.time = now();
        let problems = verifier.complete(&mut case).await;
        let reviewed = case.authenticate(&verifier.authenticator).and_then(|it| policy.review(&it, None, None));
        hosts.push(HostVerdict {
            host: verdict.outcome.host.ok_or(Error::Damaged)?,
            last_accepted: verdict.time,
            reason: reviewed.as_ref().err().map(Refusal::from),
            problems: problems.iter().map(ToString::to_string).collect(),
        });
    }
    Ok(hosts)
}
