//! Intel TDX quotes, their collateral and their event logs.

mod documents;
mod event_log;
mod pck;
mod quote;
mod status;
#[cfg(test)]
mod tests;
mod verify;

pub use documents::TcbStatus;
pub(crate) use documents::{Document, QeIdentity, TcbInfo};
pub use event_log::BootEvent;
pub(crate) use event_log::EventLog;
pub(crate) use pck::Pck;
pub(crate) use quote::Quote;
pub use quote::TdBody;
pub use status::TdxTcb;
pub use verify::TdxClaims;
pub(crate) use verify::{Collateral, authenticate, signing_chain, wanted};

/// 1.2.840.113741.1.13.1, the extension of a PCK certificate that describes its platform.
pub(crate) const SGX_ARC: &[u8] = &[0x2A, 0x86, 0x48, 0x86, 0xF8, 0x4D, 1, 13, 1];
pub(crate) const INTEL_QE_VENDOR: [u8; 16] = 0x939a_7233_f79c_4ca9_940a_0db3_957f_0607_u128.to_be_bytes();
