//! A whole log in one file, as lines of JSON: a [`Header`], every entry, and a closing line in which the verifier signs
//! its checkpoint and the digest of every byte before.

use cloister_identity::{Did, Digest, Hasher, Signed, SigningKey, Statement};
use serde::{Deserialize, Serialize};

pub const VERSION: u32 = 1;
/// Above a launch with the largest evidence and appraisal policy.
pub const MAX_LINE: usize = 16 << 20;

pub(crate) const CLOSING_PREFIX: &[u8] = b"{\"closing\":";

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Header {
    /// The format's version.
    pub cloister_bundle: u32,
    pub verifier: Did,
    pub owner: String,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ClosingLine {
    pub closing: Signed<Closing>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Closing {
    pub checkpoint: String,
    pub digest: Digest,
}

impl Statement for Closing {
    const KIND: &'static str = "bundle";
}

/// Gives a bundle's bytes piece by piece.
pub struct Writer {
    written: Hasher,
}

impl Writer {
    pub fn start(verifier: Did, owner: &str) -> (Self, String) {
        let mut writer = Self { written: Hasher::default() };
        let header = writer.entry(&json(&Header { cloister_bundle: VERSION, verifier, owner: owner.to_owned() }));
        (writer, header)
    }

    pub fn entry(&mut self, entry: &str) -> String {
        let line = format!("{entry}\n");
        self.written.update(line.as_bytes());
        line
    }

    pub fn finish(self, checkpoint: String, verifier: &SigningKey) -> String {
        json(&ClosingLine { closing: Signed::new(Closing { checkpoint, digest: self.written.finish() }, verifier) })
            + "\n"
    }
}

pub(crate) fn json(line: &impl Serialize) -> String {
    serde_json::to_string(line).expect("bundles have only string keys")
}
