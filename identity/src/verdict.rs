//! What a verifier says about evidence that it accepted.

use serde::{Deserialize, Serialize};

use crate::{Did, Statement};

/// The 64 bytes that a guest chooses for its hardware to sign.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReportData(#[serde(with = "hex")] pub [u8; 64]);

/// Signed by a verifier, this opens one channel.
///
/// The evidence's properties are text here because supervisors read verdicts, and they link no attestation code.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Verdict {
    pub sandbox: Did,
    /// Ties the verdict to one channel.
    pub report_data: ReportData,
    pub measurement: String,
    /// `hardware` or `simulated`.
    pub assurance: String,
    /// Unix seconds.
    pub issued: u64,
}

impl Statement for Verdict {
    const KIND: &'static str = "verdict";
}
