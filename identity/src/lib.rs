//! DIDs, signed statements and the attested channel.

pub mod channel;
pub mod frame;
#[cfg(feature = "keyfile")]
pub mod keyfile;

mod blob;
mod did;
mod digest;
mod key;
mod signed;
mod verdict;

pub use blob::Blob;
pub use did::{Did, InvalidDid};
pub use digest::{Digest, Hashed, Hasher};
pub use key::{SigningKey, random};
pub use signed::{Forged, Signed, Statement, Verified};
pub use verdict::{ReportData, Verdict};
