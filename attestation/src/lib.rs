//! Parses, authenticates and appraises hardware evidence. Nothing here does I/O or reads a clock.
//!
//! Evidence is a list of byte strings, and passes through types that only the step before can make:
//!
//! | Step | Gives | Means |
//! |---|---|---|
//! | [`Evidence::from_parts`] | [`Evidence`] | well formed |
//! | [`Authenticator::authenticate`] | [`Genuine`] | hardware under a trusted root signed it |
//! | [`Policy::appraise`] | [`Accepted`] | it is the expected VM, on a platform that we accept |
//!
//! Each step refuses with a [`Rejection`].
//!
//! ```
//! # #[cfg(feature = "simulate")] {
//! use cloister_attestation::simulate::{Launch, Processor};
//! use cloister_attestation::*;
//!
//! let now: Timestamp = "2026-06-01T00:00:00Z".parse()?;
//! let expected = Expected { report_data: [7; 64], measurement: Measurement::Snp([1; 48]) };
//!
//! // On the host.
//! let processor = Processor::generate(now)?;
//! let parts = processor.attest(&Launch::new(expected.measurement), &expected.report_data)?;
//!
//! // At the verifier.
//! let roots = Roots::vendors().with_simulated(processor.root(Tee::Snp));
//! let genuine = Authenticator::new().authenticate(&Evidence::from_parts(&parts)?, &roots, now)?;
//! let accepted = Policy::default().appraise(&genuine, &expected)?;
//! assert_eq!(accepted.assurance(), Assurance::Simulated);
//! # }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod authenticate;
mod azure;
mod bytes;
mod cache;
mod endorsement;
mod input;
pub mod measure;
mod measurement;
mod nvidia;
mod pki;
mod policy;
mod roots;
#[cfg(any(test, feature = "simulate"))]
pub mod simulate;
mod snp;
mod tdx;
#[cfg(test)]
mod testing;
mod time;
mod verdict;
mod wanted;

pub use authenticate::{Authenticator, Claims, Cpu, Genuine, HostId};
pub use azure::{TpmClaims, VtpmClaims};
pub use bytes::Hex;
pub use endorsement::Endorsement;
pub use input::settings::{InvalidSettings, parse_settings};
pub use input::text::decode as decode_text;
pub use input::{Evidence, MAX_EVIDENCE_BYTES, MAX_PARTS};
pub use measurement::{InvalidValue, Measurement, Tee};
pub use nvidia::{GpuClaims, ManifestMatch};
pub use policy::{Accepted, Expected, MAX_POLICY_BYTES, Policy, PolicyError};
pub use roots::{Assurance, Fingerprint, Roots};
pub use snp::{Cpuid, Product, SigningKey, SnpClaims, SnpTcb};
pub use tdx::{BootEvent, TcbStatus, TdBody, TdxClaims, TdxTcb};
pub use time::{Timestamp, Validity};
pub use verdict::{Check, Reason, Rejection, Status};
pub use wanted::Wanted;
