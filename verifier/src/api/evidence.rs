//! Evidence, explained to a reader. Nothing is stored, and nothing is released on it.

use cloister_attestation::{Assurance, Evidence, Fingerprint, Genuine, Policy, Rejection, Roots, Timestamp};
use cloister_identity::{Blob, Did};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Caller, Check, Outcome, Refusal, call};
use crate::judge::listed;
use crate::verifier::now;
use crate::{Error, Verifier};

call!(Inspect => Explained, POST "/v1/evidence", [Owner, Auditor], MAX_LARGE_REQUEST);
call!(ExplainRun => Explained, GET "/v1/ledger/attestation", [Owner, Auditor]);

/// Judges recorded evidence by the owner's policy. It cannot tell whether the evidence is fresh.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Inspect {
    /// The report or quote and whatever came with it, each in base64.
    #[schemars(with = "Vec<String>")]
    pub evidence: Vec<Blob>,
    /// Now, by default.
    #[schemars(with = "Option<String>")]
    pub at: Option<Timestamp>,
    #[schemars(with = "Option<String>")]
    pub simulator_root: Option<Fingerprint>,
}

/// Repeats the attestation with which a run began, as of its own date.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ExplainRun {
    #[schemars(with = "String")]
    pub sandbox: Did,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Explained {
    #[serde(flatten)]
    pub outcome: Outcome,
    pub checks: Vec<Check>,
    /// All that genuine evidence says, as `cloister verify --json` gives it.
    #[schemars(with = "Option<super::Object>")]
    pub claims: Option<Value>,
}

pub async fn inspect(verifier: Verifier, caller: Caller, call: Inspect) -> Result<Explained, Error> {
    if call.simulator_root.is_some() && !verifier.simulate {
        return Err(Error::Simulation);
    }
    let (mut parts, time) = (call.evidence.into_iter().map(|part| part.0).collect(), call.at.unwrap_or_else(now));
    if let Some(collateral) = &verifier.collateral {
        parts = collateral.complete(parts, time).await.parts;
    }
    let standing = verifier.store.standing(&caller.owner).await?;
    let (policy, genuine) =
        (verifier.policy(standing.policy).await?, verifier.genuine(&parts, call.simulator_root, time));
    let reported = genuine.as_ref().ok().and_then(Genuine::measurement);
    let matching =
        standing.references.iter().filter(|it| reported.is_some_and(|reported| it.measurement.admits(&reported)));
    let reference = matching.clone().find(|it| it.is_current(time)).map(|it| it.measurement);
    let mut explained = Explained::new(genuine, |genuine| Policy::review(&policy, genuine, None, reference.as_ref()));
    if matching.into_iter().any(|it| it.revoked.is_some()) {
        explained.outcome.accepted = false;
        explained.outcome.reason = Some(Refusal::new("reference_revoked", "its image has been revoked"));
    }
    Ok(explained)
}

pub async fn explain(verifier: Verifier, caller: Caller, call: ExplainRun) -> Result<Explained, Error> {
    let (time, launch) = verifier.store.launch(caller.owner, call.sandbox).await?;
    let genuine =
        verifier.genuine(&launch.evidence, (launch.assurance == Assurance::Simulated).then_some(launch.root), time);
    let bound = launch.binding.report_data().0;
    Ok(Explained::new(genuine, |genuine| launch.appraisal.review(genuine, Some(&bound), Some(&launch.measurement))))
}

impl Verifier {
    fn genuine(
        &self,
        parts: &[impl AsRef<[u8]>],
        simulated: Option<Fingerprint>,
        time: Timestamp,
    ) -> Result<Genuine, Rejection> {
        let roots = simulated.into_iter().fold(Roots::vendors(), Roots::with_simulated);
        self.authenticator.authenticate(&Evidence::from_parts(parts)?, &roots, time)
    }
}

impl Explained {
    fn new(
        genuine: Result<Genuine, Rejection>,
        review: impl FnOnce(&Genuine) -> Result<Vec<cloister_attestation::Check>, Rejection>,
    ) -> Self {
        let (mut checks, mut reason) = (listed(genuine.as_ref().map_or_else(Rejection::checks, Genuine::checks)), None);
        match genuine.as_ref().map(review) {
            Ok(Ok(more)) => checks.extend(listed(&more)),
            Ok(Err(rejection)) => {
                checks.extend(listed(rejection.checks()));
                reason = Some(Refusal::from(&rejection));
            }
            Err(rejection) => reason = Some(rejection.into()),
        }
        let genuine = genuine.ok();
        let claims = genuine.as_ref().map(|genuine| serde_json::json!(genuine.claims()));
        Self { outcome: Outcome::new(genuine.as_ref(), reason), checks, claims }
    }
}
