//! Parses, authenticates and appraises hardware evidence.
