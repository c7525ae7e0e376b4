//! The owner's library: attests a sandbox, claims it and runs a task in it.
