//! The owner's service: appraises evidence, releases secrets and keeps the ledger.
//!
//! A [`Verifier`] is reached only through its [`Service`], whose calls are the types in [`api`]. The same router answers
//! over TLS and inside the owner's own process.

mod admission;
pub mod api;
pub mod collateral;
mod conversation;
mod download;
mod ear;
mod error;
mod judge;
mod master_key;
mod metrics;
mod peers;
mod release;
mod service;
mod sign_in;
mod society;
mod spiffe;
mod storage;
mod store;
mod verifier;
mod webhook;

#[doc(hidden)]
pub use download::read_at_most;
pub use error::Error;
pub use service::{Certificate, Limits, Service};
pub use sign_in::Provider;
pub use storage::Storage;
pub use verifier::{Expectation, Verifier};
