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
    /// Answered by `Result<(), Undialled>`; then the stream is that TCP connection.
    Dial { host: String, port: u16 },
    /// Asks the simulator for evidence. Answered by `Result<Vec<Blob>, Failure>`.
    Simulate(ReportData),
}

/// Why a host made no connection. The agent is told, so the host chooses among these and writes no text of its own.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "snake_case")]
pub enum Undialled {
    #[error(
        "the host does not dial private, loopback or link-local addresses; its operator can add this one with --allow"
    )]
    NotAllowed,
    #[error(
        "the host cannot resolve the name; behind a proxy, its operator can leave that to the proxy with --allow HOST:PORT"
    )]
    Unresolved,
    #[error("the connection was refused")]
    Refused,
    #[error("the host got no answer")]
    Unreachable,
    #[error("the host's proxy answered 407; its URL needs a user and password that it accepts")]
    ProxyWantsPassword,
    #[error("the host's proxy answered {0}")]
    ProxyAnswered(u16),
    #[error("the host's proxy cannot be used: it is out of reach, or its answer is not HTTP")]
    ProxyUnusable,
}
