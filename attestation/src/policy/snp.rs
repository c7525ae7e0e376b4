//! What an SEV-SNP platform and launch must be like.

use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use super::pinned;
use crate::bytes::{Hex, bit};
use crate::snp::{Cpuid, Product, SnpClaims, SnpTcb};
use crate::verdict::{Checklist, Fault, Reason, require};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct SnpPolicy {
    products: Vec<Product>,
    vmpl: u32,
    allow_migration_agent: bool,
    allow_smt: bool,
    allow_unknown_cpu: bool,
    require_crl: bool,
    require_alias_check: bool,
    require_ciphertext_hiding: bool,
    require_page_swap_disabled: bool,
    min_guest_svn: u32,
    host_data: Option<Vec<Hex<32>>>,
    id_keys: Option<Vec<Hex<48>>>,
    floors: Vec<Floor>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Floor {
    name: String,
    cpuid: Cpuid,
    tcb: SnpTcb,
    /// Bits that both mitigation vectors must have.
    #[serde(default)]
    mitigations: u64,
    as_of: String,
    source: String,
}

static SHIPPED_FLOORS: LazyLock<Vec<Floor>> = LazyLock::new(|| {
    #[derive(Deserialize)]
    struct File {
        floors: Vec<Floor>,
    }
    let file: File = toml::from_str(include_str!("../../../policies/appraisal/snp-floors.toml"))
        .expect("the shipped floors are valid, as every test of the default policy shows");
    file.floors
});

impl Default for SnpPolicy {
    fn default() -> Self {
        Self {
            // Milan's root seed can be extracted in software, and no floor helps against that.
            products: vec![Product::Genoa, Product::Turin],
            vmpl: 0,
            allow_migration_agent: false,
            allow_smt: true,
            allow_unknown_cpu: false,
            require_crl: true,
            require_alias_check: true,
            require_ciphertext_hiding: false,
            require_page_swap_disabled: false,
            min_guest_svn: 0,
            host_data: None,
            id_keys: None,
            floors: SHIPPED_FLOORS.clone(),
        }
    }
}

impl SnpPolicy {
    /// Whatever runs at a more privileged level than the guest can read it.
    pub fn for_private_memory(&self) -> Self {
        Self { allow_migration_agent: false, vmpl: 0, ..self.clone() }
    }

    pub fn apply(&self, claims: &SnpClaims, checks: &mut Checklist) {
        checks.note("allowed_product", self.product(claims));
        checks.note("vmpl", self.vmpl(claims));
        checks.note("protections", self.protections(claims));
        match self.floors.iter().find(|floor| Some(floor.cpuid) == claims.cpuid) {
            Some(floor) => checks.note("tcb_floor", floor.apply(claims)),
            None if self.allow_unknown_cpu => {
                checks.skip("tcb_floor", "no floor is known for this CPU, so it may have known vulnerabilities");
            }
            None => checks.note("tcb_floor", Err(unknown_cpu(claims.cpuid))),
        }
        if self.require_crl && !claims.crl_checked {
            let message = "the policy needs AMD's CRL, and none was given; add it, or set `snp.require_crl = false`";
            checks.note("crl_required", Err(Reason::CollateralRequired.because(message)));
        }
        if self.min_guest_svn > 0 {
            checks.note("guest_svn", self.guest_svn(claims));
        }
        pinned("host_data", &claims.host_data, &self.host_data, checks);
        pinned("id_keys", &claims.id_key_digest, &self.id_keys, checks);
    }

    fn product(&self, SnpClaims { product, .. }: &SnpClaims) -> Result<String, Fault> {
        require!(
            self.products.contains(product),
            ProductNotAllowed,
            "the policy does not accept {product} processors; use another host, or add it to `snp.products`"
        );
        Ok(format!("the policy accepts {product} processors"))
    }

    fn vmpl(&self, SnpClaims { vmpl, .. }: &SnpClaims) -> Result<String, Fault> {
        require!(
            *vmpl == self.vmpl,
            VmplMismatch,
            "the report was asked for at VMPL {vmpl}, not {}; set `snp.vmpl` if your guest runs there",
            self.vmpl
        );
        Ok(format!("the report was asked for at VMPL {vmpl}"))
    }

    fn guest_svn(&self, SnpClaims { guest_svn, .. }: &SnpClaims) -> Result<String, Fault> {
        let least = self.min_guest_svn;
        require!(
            *guest_svn >= least,
            ConfigurationMismatch,
            "the guest's SVN is {guest_svn}, below {least}; update it"
        );
        Ok(format!("the guest's SVN is {guest_svn}"))
    }

    fn protections(&self, claims: &SnpClaims) -> Result<String, Fault> {
        require!(
            self.allow_migration_agent || !claims.migrate_ma,
            MigrationAllowed,
            "a migration agent may export this VM's memory; launch it without one"
        );
        require!(
            self.allow_smt || !bit(claims.platform_info, 0),
            SmtEnabled,
            "the host has simultaneous multithreading on, which the policy forbids; have it turned off"
        );
        let mut held = vec![if claims.migrate_ma { "a migration agent is allowed" } else { "no migration agent" }];
        for (required, present, what) in [
            (self.require_alias_check, claims.alias_check_complete, "the check for aliased memory"),
            (self.require_ciphertext_hiding, bit(claims.platform_info, 4), "ciphertext hiding"),
            (self.require_page_swap_disabled, bit(claims.policy, 25), "the ban on moving pages"),
        ] {
            require!(present || !required, ProtectionMissing, "this VM lacks {what}; have the host enable it");
            held.extend(present.then_some(what));
        }
        Ok(held.join("; "))
    }
}

impl Floor {
    fn apply(&self, claims: &SnpClaims) -> Result<String, Fault> {
        let Self { name, tcb: floor, mitigations, as_of, source, .. } = self;
        // A host can roll back as far as the committed TCB, and a VM stays exposed to the one it was launched on.
        for (which, tcb) in [
            ("reported", claims.reported_tcb),
            ("current", claims.current_tcb),
            ("committed", claims.committed_tcb),
            ("launch", claims.launch_tcb),
        ] {
            require!(
                tcb.meets(*floor),
                TcbBelowFloor,
                "the {which} TCB ({tcb}) is below the floor for {name} ({floor}) set by {source}; the host must \
                 update and commit its firmware, then launch again"
            );
        }
        let applied = claims.launch_mit_vector.unwrap_or(0) & claims.current_mit_vector.unwrap_or(0);
        require!(
            applied & mitigations == *mitigations,
            TcbBelowFloor,
            "the report does not show the mitigations {mitigations:#b} that {name} needs by {source}; the host must \
             apply them, then launch again"
        );
        Ok(format!("every TCB in the report meets the floor for {name} as of {as_of}"))
    }
}

fn unknown_cpu(cpuid: Option<Cpuid>) -> Fault {
    Reason::UnknownCpu.because(match cpuid {
        Some(cpuid) => format!("the policy has no TCB floor for {cpuid}; add one under `snp.floors`"),
        None => "a version 2 report does not name its CPU, so no TCB floor applies; update the host's firmware".into(),
    })
}
