//! The messages between owner, host, verifier and supervisor.
//!
//! | Module | Between | Carried by |
//! |---|---|---|
//! | [`host_api`] | owner and host | HTTP |
//! | [`link`] | host and supervisor | a [`mux`] on the guest's one port |
//! | [`owner`] | owner and supervisor | a [`mux`] in an attested channel |
//! | [`verifier`] | verifier and supervisor | an attested channel of its own, in a stream of the owner's |
//! | [`a2a`], [`anp`] | agents, in protocols that others define | HTTP |
//! | [`peer`], [`envelope`] | two agents | HTTP, in a channel that both ends have attested |

pub mod a2a;
pub mod anp;
pub mod approval;
pub mod capture;
pub mod envelope;
pub mod headers;
pub mod hook;
#[cfg(feature = "openapi")]
pub mod host_api;
pub mod json;
pub mod kept;
pub mod limits;
pub mod link;
pub mod mux;
#[cfg(feature = "openapi")]
pub mod openapi;
pub mod order;
pub mod outline;
pub mod owner;
pub mod peer;
pub mod record;
pub mod series;
pub mod sse;
pub mod vault;
pub mod verifier;
pub mod workload;
pub mod workspace;

mod path;
#[cfg(test)]
mod testing;

pub use path::{RelativePath, UnsafePath};

/// Why the other side will not go on, in words for the user.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize, thiserror::Error)]
#[error("{0}")]
pub struct Failure(pub String);

impl Failure {
    pub fn new(cause: impl std::fmt::Display) -> Self {
        Self(cause.to_string())
    }
}
