//! The Agent Network Protocol: requests signed for a did:wba or did:web, agent descriptions, and discovery.
//!
//! Every request is signed (RFC 9421, with RFC 9530 for the body). No access token is issued, since ANP does not bind
//! one to its holder.

pub mod description;
pub mod discovery;

mod fault;
mod fields;
mod nonces;
mod signature;

pub use fault::Fault;
pub use nonces::Nonces;
pub use signature::{Presented, sign};

#[cfg(test)]
mod tests;
