//! Challenge and response for any attester, and the verdicts that were given.

use aws_lc_rs::constant_time::verify_slices_are_equal;
use cloister_attestation::{Assurance, Fingerprint, HostId, Measurement, Policy, Rejection, Status, Timestamp};
use cloister_identity::{Blob, Digest, ReportData, random};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Caller, Reference, call};
use crate::ear::Ear;
use crate::judge::{Case, Terms};
use crate::store::Standing;
use crate::verifier::now;
use crate::{Error, Verifier};

const CHALLENGE_SECONDS: u32 = 300;
const MAX_PAGE: u32 = 1000;

call!(NewChallenge => Challenge, POST "/v1/challenges", [Owner]);
call!(Appraise => Appraised, POST "/v1/appraisals", [Owner], MAX_LARGE_REQUEST);
call!(ListVerdicts => Vec<StoredVerdict>, GET "/v1/verdicts", [Owner, Auditor]);
call!(GetVerdict => VerdictRecord, GET "/v1/verdicts/record", [Owner, Auditor]);
call!(Repeat => Repeated, GET "/v1/verdicts/repeat", [Owner, Auditor]);

/// Gives a challenge, which is good for one appraisal by this owner.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewChallenge {
    /// How long it lasts: at most, and by default, 300.
    pub seconds: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Challenge {
    /// 32 bytes in hex, for the first half of the report data.
    #[schemars(with = "String")]
    pub nonce: Digest,
    #[schemars(with = "String")]
    pub expires: Timestamp,
}

/// Judges evidence by the owner's policy and reference values. A refusal is a verdict too, and spends the challenge.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Appraise {
    #[schemars(with = "String")]
    pub nonce: Digest,
    /// The second half of the report data, such as the SHA-256 of a public key. Zeros if null.
    #[schemars(with = "Option<String>")]
    pub bound: Option<Digest>,
    /// The report or quote and whatever came with it, each in base64.
    #[schemars(with = "Vec<String>")]
    pub evidence: Vec<Blob>,
    #[serde(default)]
    #[schemars(with = "Vec<String>")]
    pub simulator_roots: Vec<Fingerprint>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Appraised {
    #[serde(flatten)]
    pub verdict: StoredVerdict,
    pub checks: Vec<Check>,
    /// The result as an EAR.
    pub jwt: String,
    /// The same as a tagged COSE_Sign1, in base64.
    #[schemars(with = "String")]
    pub cose: Blob,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct StoredVerdict {
    #[schemars(with = "String")]
    pub id: Digest,
    #[schemars(with = "String")]
    pub time: Timestamp,
    #[serde(flatten)]
    pub outcome: Outcome,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Outcome {
    pub accepted: bool,
    pub reason: Option<Refusal>,
    /// Null, like the two below, unless the evidence is genuine.
    #[schemars(with = "Option<String>")]
    pub assurance: Option<Assurance>,
    #[schemars(with = "Option<String>")]
    pub measurement: Option<Measurement>,
    #[schemars(with = "Option<String>")]
    pub host: Option<HostId>,
}

/// Two are equal if their codes are: the words may change.
#[derive(Clone, Debug, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Refusal {
    pub code: String,
    pub message: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Check {
    pub name: String,
    /// `passed`, `failed` or `not_checked`.
    pub status: String,
    pub detail: String,
}

/// Lists verdicts, newest first, those on the owner's runs included.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ListVerdicts {
    /// The id of the last verdict of the page before.
    #[schemars(with = "Option<String>")]
    pub before: Option<Digest>,
    /// At most 1000, and 100 by default.
    pub limit: Option<u32>,
}

/// Gives a verdict with all that it rests on, for repeating it elsewhere.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GetVerdict {
    #[schemars(with = "String")]
    pub id: Digest,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct VerdictRecord {
    #[serde(flatten)]
    pub verdict: StoredVerdict,
    #[schemars(with = "String")]
    pub report_data: ReportData,
    /// The owner's prediction, for a run.
    #[schemars(with = "Option<String>")]
    pub expected: Option<Measurement>,
    #[schemars(with = "Vec<String>")]
    pub simulator_roots: Vec<Fingerprint>,
    /// Those that matched, as they stood then.
    pub references: Vec<Reference>,
    #[schemars(with = "Vec<super::Object>")]
    pub policies: Vec<Policy>,
    /// With the certificates and collateral that were used.
    #[schemars(with = "Vec<String>")]
    pub evidence: Vec<Blob>,
}

/// Judges a verdict's stored inputs again, as of its own time. It fetches nothing.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Repeat {
    #[schemars(with = "String")]
    pub id: Digest,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Repeated {
    pub same: bool,
    pub then: StoredVerdict,
    pub now: Outcome,
    pub checks: Vec<Check>,
}

impl Challenge {
    pub fn report_data(&self, bound: Option<Digest>) -> [u8; 64] {
        report_data(self.nonce, bound)
    }
}

impl Refusal {
    pub(crate) fn new(code: &str, message: impl Into<String>) -> Self {
        Self { code: code.to_owned(), message: message.into() }
    }
}

impl PartialEq for Refusal {
    fn eq(&self, other: &Self) -> bool {
        self.code == other.code
    }
}

impl From<&Rejection> for Refusal {
    fn from(rejection: &Rejection) -> Self {
        Self::new(rejection.code(), rejection.to_string())
    }
}

impl From<&cloister_attestation::Check> for Check {
    fn from(check: &cloister_attestation::Check) -> Self {
        let status = match check.status {
            Status::Passed => "passed",
            Status::Failed => "failed",
            Status::NotChecked => "not_checked",
        };
        Self { name: check.name.into(), status: status.into(), detail: check.detail.clone() }
    }
}

pub async fn challenge(verifier: Verifier, caller: Caller, call: NewChallenge) -> Result<Challenge, Error> {
    let seconds @ 1..=CHALLENGE_SECONDS = call.seconds.unwrap_or(CHALLENGE_SECONDS) else {
        return Err(Error::bad_request(format!("a challenge lasts from 1 to {CHALLENGE_SECONDS} seconds")));
    };
    let (expires, mut bytes) = (now().plus(seconds.into()), random::<32>());
    bytes[..8].copy_from_slice(&expires.unix().to_be_bytes());
    Ok(Challenge { nonce: vouched_for(&verifier, &caller.owner, bytes), expires })
}

pub async fn appraise(verifier: Verifier, Caller { owner, .. }: Caller, call: Appraise) -> Result<Appraised, Error> {
    let (Appraise { nonce, bound, evidence, simulator_roots }, time) = (call, now());
    verify_slices_are_equal(&nonce.0, &vouched_for(&verifier, &owner, nonce.0).0)
        .map_err(|_| Error::UnknownChallenge)?;
    if time.unix().to_be_bytes()[..] >= nonce.0[..8] {
        return Err(Error::ChallengeExpired);
    }
    let (Standing { references, policy }, key) =
        tokio::try_join!(verifier.store.standing(&owner), verifier.result_key(&owner))?;
    let (policy, report_data) = (verifier.policy(policy).await?, ReportData(report_data(nonce, bound)));
    let terms = Terms { time, report_data, measurement: None, simulator_roots, references, reference_required: true };
    let (_, judged) = verifier.decide(&owner, nonce, Case { terms, evidence, policies: vec![policy.clone()] }).await?;
    let (outcome, policy) = (judged.outcome, policy.digest());
    let (jwt, cose) =
        Ear { verifier: verifier.did(), owner: &owner, nonce, bound, time, policy, outcome: &outcome }.sign(&key);
    Ok(Appraised { verdict: StoredVerdict { id: nonce, time, outcome }, checks: judged.checks, jwt, cose: Blob(cose) })
}

pub async fn list(verifier: Verifier, caller: Caller, call: ListVerdicts) -> Result<Vec<StoredVerdict>, Error> {
    let limit @ ..=MAX_PAGE = call.limit.unwrap_or(100) else {
        return Err(Error::bad_request(format!("a page has at most {MAX_PAGE} verdicts")));
    };
    verifier.store.verdicts(caller.owner, call.before, limit).await
}

pub async fn get(verifier: Verifier, caller: Caller, call: GetVerdict) -> Result<VerdictRecord, Error> {
    let (verdict, Case { terms, evidence, policies }) = verifier.store.verdict(&caller.owner, call.id).await?;
    let Terms { report_data, measurement: expected, simulator_roots, references, .. } = terms;
    let policies = policies.iter().map(|policy| Policy::clone(policy)).collect();
    Ok(VerdictRecord { verdict, report_data, expected, simulator_roots, references, policies, evidence })
}

pub async fn repeat(verifier: Verifier, caller: Caller, call: Repeat) -> Result<Repeated, Error> {
    let (then, case) = verifier.store.verdict(&caller.owner, call.id).await?;
    let again = case.judge(&verifier.authenticator);
    Ok(Repeated { same: again.outcome == then.outcome, then, now: again.outcome, checks: again.checks })
}

/// A challenge is its expiry (8 bytes), randomness (8) and a code over those and its owner (16), so that one that is
/// never answered costs nothing. This fills in the code.
fn vouched_for(verifier: &Verifier, owner: &str, mut nonce: [u8; 32]) -> Digest {
    let message = [&nonce[..16], verifier.did().public_key(), owner.as_bytes()].concat();
    nonce[16..].copy_from_slice(&verifier.master_key.code::<16>("challenge", &message));
    Digest(nonce)
}

fn report_data(nonce: Digest, bound: Option<Digest>) -> [u8; 64] {
    [nonce.0, bound.map_or([0; 32], |bound| bound.0)].as_flattened().try_into().expect("two halves make 64 bytes")
}
