//! What was checked, and why evidence was refused.

use std::fmt;

use serde::{Serialize, Serializer};

macro_rules! reasons {
    ($($variant:ident = $code:literal,)*) => {
        /// Why evidence was refused. The manual explains each code.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Reason {
            $($variant,)*
        }

        #[cfg(test)]
        const CODES: &[&str] = &[$($code,)*];

        impl Reason {
            /// A name that scripts can rely on.
            pub fn code(self) -> &'static str {
                match self {
                    $(Self::$variant => $code,)*
                }
            }
        }
    };
}

reasons! {
    // The input cannot be read.
    UnrecognisedInput = "unrecognised_input",
    MalformedEvidence = "malformed_evidence",
    UnsupportedEvidence = "unsupported_evidence",
    AmbiguousEvidence = "ambiguous_evidence",
    IncompleteEvidence = "incomplete_evidence",
    LimitExceeded = "limit_exceeded",
    // The evidence is not genuine.
    MissingCertificate = "missing_certificate",
    UntrustedRoot = "untrusted_root",
    BadCertificateChain = "bad_certificate_chain",
    CertificateExpired = "certificate_expired",
    CertificateNotYetValid = "certificate_not_yet_valid",
    CertificateRevoked = "certificate_revoked",
    AskRevoked = "ask_revoked",
    BadCollateralSignature = "bad_collateral_signature",
    CollateralExpired = "collateral_expired",
    CollateralNotYetValid = "collateral_not_yet_valid",
    CollateralMismatch = "collateral_mismatch",
    IncompleteCollateral = "incomplete_collateral",
    BadReportSignature = "bad_report_signature",
    SigningKeyMismatch = "signing_key_mismatch",
    ProductMismatch = "product_mismatch",
    TcbMismatch = "tcb_mismatch",
    ChipIdMismatch = "chip_id_mismatch",
    BadQeReportSignature = "bad_qe_report_signature",
    AttestationKeyMismatch = "attestation_key_mismatch",
    BadQuoteSignature = "bad_quote_signature",
    QeIdentityMismatch = "qe_identity_mismatch",
    ModuleIdentityMismatch = "module_identity_mismatch",
    NoMatchingTcbLevel = "no_matching_tcb_level",
    TcbRevoked = "tcb_revoked",
    RuntimeClaimsMismatch = "runtime_claims_mismatch",
    BadTpmSignature = "bad_tpm_signature",
    PcrMismatch = "pcr_mismatch",
    // The evidence is genuine, and the policy refuses it.
    DebugEnabled = "debug_enabled",
    MeasurementMismatch = "measurement_mismatch",
    ReportDataMismatch = "report_data_mismatch",
    HostNotAllowed = "host_not_allowed",
    ProductNotAllowed = "product_not_allowed",
    VmplMismatch = "vmpl_mismatch",
    MigrationAllowed = "migration_allowed",
    SmtEnabled = "smt_enabled",
    ProtectionMissing = "protection_missing",
    UnknownCpu = "unknown_cpu",
    TcbBelowFloor = "tcb_below_floor",
    ConfigurationMismatch = "configuration_mismatch",
    CollateralRequired = "collateral_required",
    CollateralTooOld = "collateral_too_old",
    TcbStatusNotAllowed = "tcb_status_not_allowed",
    AdvisoryNotAllowed = "advisory_not_allowed",
    ParavisorNotAllowed = "paravisor_not_allowed",
    CpuRequired = "cpu_required",
    GpuRequired = "gpu_required",
    GpuMeasurementMismatch = "gpu_measurement_mismatch",
}

impl Reason {
    /// Whether the input could not be read at all, as opposed to being judged and refused.
    pub fn is_unreadable(self) -> bool {
        use Reason::*;
        matches!(
            self,
            UnrecognisedInput
                | MalformedEvidence
                | UnsupportedEvidence
                | AmbiguousEvidence
                | IncompleteEvidence
                | LimitExceeded
        )
    }

    pub(crate) fn because(self, message: impl Into<String>) -> Fault {
        Fault { reason: self, message: message.into() }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.code())
    }
}

impl Serialize for Reason {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.code())
    }
}

/// A refusal. Its message names the cause and the next step.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}", fault.message)]
pub struct Rejection {
    fault: Fault,
    checks: Vec<Check>,
}

impl Rejection {
    pub fn reason(&self) -> Reason {
        self.fault.reason
    }

    pub fn code(&self) -> &'static str {
        self.fault.reason.code()
    }

    /// The checks of the step that refused, the failed ones included.
    pub fn checks(&self) -> &[Check] {
        &self.checks
    }

    pub(crate) fn unreadable(fault: Fault) -> Self {
        Checklist::default().reject(fault)
    }
}

/// One line of a verdict.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Check {
    pub name: &'static str,
    pub status: Status,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Passed,
    Failed,
    /// The detail says what the verdict therefore does not prove.
    NotChecked,
}

/// A refusal on its way up to the checklist that records it.
#[derive(Clone, Debug)]
pub(crate) struct Fault {
    pub reason: Reason,
    pub message: String,
}

/// Returns a [`Fault`] unless the condition holds.
macro_rules! require {
    ($condition:expr, $reason:ident, $($message:tt)+) => {
        if !$condition {
            return Err($crate::verdict::Reason::$reason.because(format!($($message)+)));
        }
    };
}
pub(crate) use require;

#[derive(Default)]
pub(crate) struct Checklist {
    checks: Vec<Check>,
    first_fault: Option<Fault>,
}

impl Checklist {
    /// Records a check whose result later checks build on.
    pub fn obtain<T>(&mut self, name: &'static str, outcome: Result<(T, String), Fault>) -> Result<T, Fault> {
        match outcome {
            Ok((value, detail)) => {
                self.checks.push(Check { name, status: Status::Passed, detail });
                Ok(value)
            }
            Err(fault) => {
                self.checks.push(Check { name, status: Status::Failed, detail: fault.message.clone() });
                self.first_fault.get_or_insert_with(|| fault.clone());
                Err(fault)
            }
        }
    }

    /// Records a check without which later ones mean nothing.
    pub fn require(&mut self, name: &'static str, outcome: Result<String, Fault>) -> Result<(), Fault> {
        self.obtain(name, outcome.map(|detail| ((), detail)))
    }

    /// Records a check and carries on, so that one verdict lists every failure. [`Self::finish`] then refuses.
    pub fn note(&mut self, name: &'static str, outcome: Result<String, Fault>) {
        self.require(name, outcome).ok();
    }

    pub fn skip(&mut self, name: &'static str, unproved: impl Into<String>) {
        self.checks.push(Check { name, status: Status::NotChecked, detail: unproved.into() });
    }

    pub fn finish(self) -> Result<Vec<Check>, Rejection> {
        match self.first_fault {
            None => Ok(self.checks),
            Some(fault) => Err(Rejection { fault, checks: self.checks }),
        }
    }

    pub fn reject(mut self, fault: Fault) -> Rejection {
        if self.first_fault.is_none() {
            self.note("format", Err(fault.clone()));
        }
        Rejection { fault, checks: self.checks }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_manual_explains_every_code() {
        let manual = [include_str!("../../docs/evidence.md"), include_str!("../../docs/appraisal.md")].concat();
        for code in super::CODES {
            assert!(manual.contains(&format!("`{code}`")), "{code}");
        }
    }
}
