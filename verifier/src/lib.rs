//! The owner's service: appraises evidence, releases secrets and keeps the ledger.

pub mod collateral;
