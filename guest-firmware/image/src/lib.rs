//! Builds, stores and measures guest images.
