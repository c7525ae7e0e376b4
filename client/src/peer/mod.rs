//! Dealing with other owners' agents from outside any sandbox.

mod envoy;
mod file;
mod line;
mod receipt;

pub use self::envoy::{Envoy, Errand};
pub use self::file::{BadPeerFile, PeerFile};
pub use self::line::Line;
pub use self::receipt::KeptReceipt;
