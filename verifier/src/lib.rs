//! The owner's service: appraises evidence, releases secrets and keeps the ledger.

mod admission;
pub mod collateral;
mod error;
mod store;
mod verifier;

pub use admission::{Admission, Admitted};
pub use error::Error;
pub use verifier::{Expectation, Verifier};
