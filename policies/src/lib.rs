//! Labels, grants and the decisions made from them.
