//! Parses, authenticates and appraises hardware evidence.

mod measurement;

pub use measurement::{InvalidValue, Measurement, Tee};
pub mod measure;
