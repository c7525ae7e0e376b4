//! What a VM behind a cloud's paravisor must be like.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::azure::VtpmClaims;
use crate::bytes::Hex;
use crate::verdict::{Checklist, Fault, require};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct VtpmPolicy {
    /// Off by default: the paravisor is the cloud's code, and it can read the guest.
    allow: bool,
    pcrs: BTreeMap<u8, Hex<32>>,
}

impl VtpmPolicy {
    pub fn apply(&self, claims: Option<&VtpmClaims>, checks: &mut Checklist) {
        if claims.is_some() {
            checks.note("paravisor", self.paravisor());
        }
        // Pins hold even without a wrapping, or leaving it out would be a way around them.
        if !self.pcrs.is_empty() {
            checks.note("pinned_pcrs", self.pinned_pcrs(claims));
        } else if claims.is_some() {
            checks.skip("pinned_pcrs", "the policy pins no PCRs, so the guest may have booted any kernel");
        }
    }

    fn paravisor(&self) -> Result<String, Fault> {
        require!(
            self.allow,
            ParavisorNotAllowed,
            "this VM runs under a cloud's paravisor, which can read it; set `vtpm.allow = true` if you trust that code"
        );
        Ok("the policy trusts the cloud's paravisor".into())
    }

    fn pinned_pcrs(&self, claims: Option<&VtpmClaims>) -> Result<String, Fault> {
        let quote = claims.and_then(|claims| claims.quote.as_ref());
        for (index, pinned) in &self.pcrs {
            let quoted = quote.and_then(|quote| quote.pcrs.get(index));
            require!(
                quoted == Some(pinned),
                MeasurementMismatch,
                "PCR {index} is {}, not {pinned}; check that the guest booted the expected software",
                quoted.map_or("not among the evidence".into(), Hex::to_string)
            );
        }
        Ok(format!("all {} pinned PCRs have their values", self.pcrs.len()))
    }
}
