//! The signed append-only log and its audit bundles.
