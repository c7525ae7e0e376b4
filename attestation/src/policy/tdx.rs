//! What a TDX platform and launch must be like.

use serde::{Deserialize, Serialize};

use super::pinned;
use crate::bytes::{Hex, is_zero};
use crate::tdx::{TcbStatus, TdBody, TdxClaims, TdxTcb};
use crate::verdict::{Checklist, Fault, Reason, require};

/// Attribute bits 1 to 7, which the TDX module sets aside for features that expose a TD, such as profiling.
const UNDER_OBSERVATION: u64 = 0xFE;
/// MIGRATABLE, and SERVTD_EXT, with which the service TDs that can export a TD may change after its launch.
const MIGRATION: u64 = 1 << 29 | 1 << 17;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct TdxPolicy {
    statuses: Vec<TcbStatus>,
    refused_advisories: Vec<String>,
    min_evaluation_number: u32,
    require_collateral: bool,
    require_sept_ve_disable: bool,
    allow_profiling: bool,
    allow_migration: bool,
    service_tds: Vec<Hex<48>>,
    config_ids: Option<Vec<Hex<48>>>,
    owners: Option<Vec<Hex<48>>>,
    owner_configs: Option<Vec<Hex<48>>>,
}

impl Default for TdxPolicy {
    fn default() -> Self {
        Self {
            statuses: vec![TcbStatus::UpToDate],
            refused_advisories: Vec::new(),
            min_evaluation_number: 0,
            require_collateral: true,
            require_sept_ve_disable: true,
            allow_profiling: false,
            allow_migration: false,
            service_tds: Vec::new(),
            config_ids: None,
            owners: None,
            owner_configs: None,
        }
    }
}

impl TdxPolicy {
    pub fn for_private_memory(&self) -> Self {
        Self { allow_profiling: false, allow_migration: false, service_tds: Vec::new(), ..self.clone() }
    }

    pub fn apply(&self, TdxClaims { body, tcb, .. }: &TdxClaims, checks: &mut Checklist) {
        match tcb {
            Some(tcb) => checks.note("allowed_status", self.status(tcb)),
            None if self.require_collateral => {
                let message = "without Intel's collateral the platform has no TCB status; add it, or fetch it online";
                checks.note("allowed_status", Err(Reason::CollateralRequired.because(message)));
            }
            None => checks.skip("allowed_status", "the policy accepts a platform whose status is unknown"),
        }
        checks.note("protections", self.protections(body));
        pinned("config_ids", &body.mr_config_id, &self.config_ids, checks);
        pinned("owners", &body.mr_owner, &self.owners, checks);
        pinned("owner_configs", &body.mr_owner_config, &self.owner_configs, checks);
    }

    fn status(&self, tcb: &TdxTcb) -> Result<String, Fault> {
        let TdxTcb { tcb_status, advisory_ids, .. } = tcb;
        let number = tcb.tcb_evaluation_data_number.min(tcb.qe_evaluation_data_number);
        require!(
            number >= self.min_evaluation_number,
            CollateralTooOld,
            "the collateral has evaluation data number {number}, and the policy needs {}; get newer collateral",
            self.min_evaluation_number
        );
        require!(
            self.statuses.contains(tcb_status),
            TcbStatusNotAllowed,
            "the platform is {tcb_status} (advisories: {}); have the host updated, or add the status to `tdx.statuses`",
            if advisory_ids.is_empty() { "none".into() } else { advisory_ids.join(", ") }
        );
        for advisory in advisory_ids {
            require!(
                !self.refused_advisories.iter().any(|refused| refused.trim().eq_ignore_ascii_case(advisory)),
                AdvisoryNotAllowed,
                "the platform is exposed to {advisory}, which the policy refuses; have the host updated"
            );
        }
        Ok(format!("the policy accepts a platform that is {tcb_status}"))
    }

    fn protections(&self, body: &TdBody) -> Result<String, Fault> {
        require!(
            self.allow_profiling || body.attributes() & UNDER_OBSERVATION == 0,
            DebugEnabled,
            "the host may profile this TD; launch it without profiling"
        );
        require!(
            body.sept_ve_disable || !self.require_sept_ve_disable,
            ProtectionMissing,
            "SEPT_VE_DISABLE is clear, so the host can inject exceptions into the TD; launch it with that attribute"
        );
        require!(
            self.allow_migration || body.attributes() & MIGRATION == 0,
            MigrationAllowed,
            "this TD can be moved to another host; launch it as not migratable"
        );
        require!(
            body.mr_service_td.is_none_or(|service| is_zero(&*service) || self.service_tds.contains(&service)),
            ConfigurationMismatch,
            "a service TD is bound to this TD; if you trust it, add its `mr_service_td` to `tdx.service_tds`"
        );
        Ok(format!("the TD's attributes ({}) and service TDs are as the policy needs", body.td_attributes))
    }
}
