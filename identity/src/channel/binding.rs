//! What evidence must commit to, so that it speaks for one end of one connection.

use aws_lc_rs::digest::{Context, SHA512};
use serde::{Deserialize, Serialize};

use crate::{Did, Digest, ReportData};

/// A value exported from a TLS session's keys. Both ends derive it; it is never taken from the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Binder(#[serde(with = "hex")] pub [u8; 32]);

/// The facts behind a report's data. They are logged, so that an auditor can derive it again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Binding {
    pub binder: Binder,
    /// Whose evidence it is. Naming both ends in order stops one from reflecting the other's evidence.
    pub attester: Did,
    pub audience: Did,
    /// The digest of the claim on the sandbox, once there is one.
    pub claim: Option<Digest>,
}

impl Binding {
    pub fn report_data(&self) -> ReportData {
        let claim = self.claim.as_ref().map_or(&[][..], |digest| &digest.0);
        let fields =
            [&b"cloister/1/report"[..], &self.binder.0, self.attester.public_key(), self.audience.public_key(), claim];
        let mut hash = Context::new(&SHA512);
        for field in fields {
            hash.update(&[field.len() as u8]);
            hash.update(field);
        }
        ReportData(hash.finish().as_ref().try_into().expect("SHA-512 gives 64 bytes"))
    }
}
