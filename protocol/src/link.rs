//! Between the host and the supervisor. Neither trusts the other, and nothing private is said here.

use cloister_identity::ReportData;
use serde::{Deserialize, Serialize};

/// The longest first frame of a stream, in either direction.
pub const MAX_PURPOSE: usize = 4096;

/// Streams that the host opens.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ToGuest {
    /// Someone's attested channel follows.
    Channel,
}

/// Streams that the supervisor opens.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ToHost {
    /// Answered by `Result<(), Failure>`; then the stream is that TCP connection.
    Dial { host: String, port: u16 },
    /// Asks the simulator for evidence. Answered by `Result<Vec<Blob>, Failure>`.
    Simulate(ReportData),
}
