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
/// The MRSIGNER in Intel's QE identity, and the simulator's.
const INTEL_QE_SIGNER: [[u8; 16]; 2] = [
    0xdc9e_2a7c_6f94_8f17_474e_34a7_fc43_ed03_u128.to_be_bytes(),
    0x0f7c_1563_f1ba_bddf_6340_c82e_0e54_a8c5_u128.to_be_bytes(),
];
pub(crate) const SIMULATED_QE_SIGNER: [u8; 32] = [0x51; 32];
pub(crate) const INTEL_QE_VENDOR: [u8; 16] = 0x939a_7233_f79c_4ca9_940a_0db3_957f_0607_u128.to_be_bytes();
