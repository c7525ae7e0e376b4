//! The host's HTTP API. Every request carries the host's token as a bearer token.
//!
//! | Request | Answer |
//! |---|---|
//! | `POST /v1/sandboxes` with a [`Launch`] | 201 with a [`Sandbox`], which may still be booting |
//! | `GET /v1/sandboxes/{id}/channel`, upgrading to [`CHANNEL_PROTOCOL`] | 101, then bytes to and from the supervisor |
//! | `DELETE /v1/sandboxes/{id}` | 200 with an [`Ended`], once nothing of it is left |
//!
//! Any other status comes with a [`Problem`]. Whatever the host says is a hint: only evidence is believed.

use std::fmt;

use serde::{Deserialize, Serialize};

pub const SANDBOXES: &str = "/v1/sandboxes";
pub const CHANNEL_PROTOCOL: &str = "cloister-channel";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Backend {
    /// A microVM under QEMU.
    Qemu,
    /// The supervisor in Linux namespaces, for development. Its evidence is always simulated.
    Process,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Launch {
    /// The digest of an image that the host has.
    pub image: String,
    pub backend: Backend,
    /// `snp` or `tdx`.
    pub tee: String,
    pub simulate: bool,
    pub vcpus: u32,
    pub memory_mib: u32,
    /// The SHA-256 of firmware that the host's operator offers in place of the image's own.
    #[serde(default)]
    pub firmware: Option<String>,
    /// PCI addresses of GPUs that the host's operator offers.
    #[serde(default)]
    pub gpus: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sandbox {
    pub id: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ended {
    /// How it stopped, and how far its boot had come.
    pub how: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Problem {
    pub message: String,
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Qemu => "qemu",
            Self::Process => "process",
        })
    }
}

impl std::str::FromStr for Backend {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let named = [Self::Qemu, Self::Process].into_iter().find(|backend| backend.to_string() == text);
        named.ok_or("the backends are qemu and process")
    }
}
