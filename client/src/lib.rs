//! The owner's library: attests a sandbox, claims it and runs a task in it.
//!
//! [`Owner::run`] does all of it. Nothing of a [`Job`] is sent before the sandbox's evidence has been accepted, and no
//! data before the verifier has attested the sandbox for itself and logged the claim. [`sandboxes`] does the same for
//! sandboxes that stay, and take one command after another.

pub mod app;
pub mod e2b;
pub mod peer;
pub mod proxy;
pub mod sandboxes;
pub mod workspace;

mod discover;
mod door;
mod error;
mod host;
mod job;
mod owner;
mod policy_file;
mod program;
mod returned;
mod session;
mod verifier;

pub use discover::{DiscoveryError, discover};
pub use door::Door;
pub use error::Error;
pub use host::Host;
pub use job::{Item, Job};
pub use owner::{Observer, Owner, Placement};
pub use policy_file::read_policy;
pub use program::{Program, ProgramError};
pub use returned::ReturnedFiles;
pub use verifier::{Trust, VerifierClient};

fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
