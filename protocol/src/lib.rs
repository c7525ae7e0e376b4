//! The messages between owner, host, verifier and supervisor.
