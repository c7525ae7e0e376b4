//! AMD SEV-SNP attestation reports.

mod report;
#[cfg(test)]
mod tests;
mod verify;

pub use report::{Cpuid, Product, SigningKey, SnpClaims, SnpTcb};
pub(crate) use report::{REPORT_BYTES, Report};
pub(crate) use verify::{authenticate, certifies, wanted};

/// 1.3.6.1.4.1.3704.1, under which AMD's certificate extensions stand.
pub(crate) const AMD_ARC: &[u8] = &[0x2B, 6, 1, 4, 1, 0x9C, 0x78, 1];
