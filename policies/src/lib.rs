//! Labels, grants and the decisions made from them. Nothing here does I/O or reads a clock.

mod address;
mod label;
mod names;
mod policy;
#[cfg(feature = "source")]
pub mod source;

pub use address::{Address, Origin};
pub use label::Label;
pub use names::{Invalid, PartyName, SecretName, Tag, TagPattern};
pub use policy::{Party, Policy, Ungranted};
