//! One verdict, as a function of what is stored with it. Nothing here does I/O or reads a clock.

use std::sync::Arc;

use cloister_attestation::{
    Accepted, Authenticator, Cpu, Evidence, Expected, Fingerprint, Genuine, Measurement, Policy, Rejection, Roots,
    Timestamp,
};
use cloister_identity::{Blob, Hashed, ReportData};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::api::{Check, Outcome, Reference, Refusal};

/// All that a verdict depends on.
#[derive(Clone)]
pub struct Case {
    pub terms: Terms,
    /// With the certificates and collateral that were fetched for it.
    pub evidence: Vec<Blob>,
    /// Each must accept. There is at least one.
    pub policies: Vec<Arc<Hashed<Policy>>>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Terms {
    pub time: Timestamp,
    pub report_data: ReportData,
    /// The owner's prediction, for a run.
    pub measurement: Option<Measurement>,
    pub simulator_roots: Vec<Fingerprint>,
    pub references: Vec<Reference>,
    pub reference_required: bool,
}

#[derive(Clone)]
pub struct Judgement {
    pub outcome: Outcome,
    pub checks: Vec<Check>,
    pub accepted: Result<Accepted, Refusal>,
    /// The platform's security versions, as a credential states them.
    pub tcb: Value,
}

impl Case {
    pub fn judge(&self, authenticator: &Authenticator) -> Judgement {
        let genuine = self.authenticate(authenticator);
        let mut checks = listed(genuine.as_ref().map_or_else(Rejection::checks, Genuine::checks));
        let accepted = genuine.as_ref().map_err(Refusal::from).and_then(|genuine| self.accept(genuine, &mut checks));
        let genuine = genuine.ok();
        let outcome = Outcome::new(genuine.as_ref(), accepted.as_ref().err().cloned());
        let tcb = match genuine.as_ref().and_then(|genuine| genuine.claims().cpu.as_ref()) {
            Some(Cpu::Snp(claims)) => json!(claims.reported_tcb),
            Some(Cpu::Tdx(claims)) => json!({ "status": claims.tcb.as_ref().map(|tcb| &tcb.tcb_status) }),
            _ => Value::Null,
        };
        Judgement { outcome, checks, accepted, tcb }
    }

    pub fn authenticate(&self, authenticator: &Authenticator) -> Result<Genuine, Rejection> {
        let roots = self.terms.simulator_roots.iter().copied().fold(Roots::vendors(), Roots::with_simulated);
        authenticator.authenticate(&Evidence::from_parts(&self.evidence)?, &roots, self.terms.time)
    }

    fn accept(&self, genuine: &Genuine, checks: &mut Vec<Check>) -> Result<Accepted, Refusal> {
        let no_cpu =
            || Refusal::new("cpu_required", "a GPU's report says nothing of the VM; add the VM's own evidence");
        let reported = genuine.measurement().ok_or_else(no_cpu)?;
        // Without a prediction, what was compared is a reference value, with whatever registers it leaves open.
        let reference = self.terms.reference_for(&reported);
        let measurement = self.terms.measurement.or(reference.clone().ok().flatten());
        let measurement = measurement.map_or_else(|| reference.clone().map(|_| reported), Ok)?;
        let expected = Expected { report_data: self.terms.report_data.0, measurement };
        let mut first = None;
        for policy in &self.policies {
            let appraised = policy.appraise(genuine, &expected);
            let more = listed(appraised.as_ref().map_or_else(Rejection::checks, Accepted::checks));
            checks.extend(more.into_iter().filter(|check| !checks.contains(check)).collect::<Vec<_>>());
            first.get_or_insert(appraised.map_err(|rejection| Refusal::from(&rejection))?);
        }
        reference?;
        first.ok_or_else(|| Refusal::new("no_policy", "the verdict has no policy"))
    }
}

impl Outcome {
    pub(crate) fn new(genuine: Option<&Genuine>, reason: Option<Refusal>) -> Self {
        Self {
            accepted: reason.is_none(),
            reason,
            assurance: genuine.map(Genuine::assurance),
            measurement: genuine.and_then(Genuine::measurement),
            host: genuine.and_then(Genuine::host).cloned(),
        }
    }
}

impl Terms {
    /// The current reference value that admits `reported`. A revoked one that does outweighs all others.
    pub fn reference_for(&self, reported: &Measurement) -> Result<Option<Measurement>, Refusal> {
        let matching = || self.references.iter().filter(|reference| reference.measurement.admits(reported));
        if matching().any(|reference| reference.revoked.is_some()) {
            return Err(Refusal::new("reference_revoked", "its image has been revoked; use another image"));
        }
        match matching().find(|reference| reference.is_current(self.time)) {
            Some(reference) => Ok(Some(reference.measurement)),
            None if matching().next().is_some() => Err(Refusal::new(
                "reference_expired",
                "its image's reference value has expired; use another image, or `cloister reference add` it again",
            )),
            None if self.reference_required => Err(Refusal::new(
                "unknown_measurement",
                format!("{reported} is no reference value; if you trust the image, `cloister reference add` it"),
            )),
            None => Ok(None),
        }
    }
}

pub fn listed(checks: &[cloister_attestation::Check]) -> Vec<Check> {
    checks.iter().map(Check::from).collect()
}
