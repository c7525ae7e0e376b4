//! A log in one file, as lines of JSON: a [`Header`], the entries, and a closing line in which the verifier signs its
//! checkpoint and the digest of every byte before.
//!
//! Where entries are left out, a gap stands for them with the hashes of their subtrees. So the file still adds up to the
//! checkpoint, and is its own proof of inclusion for every entry in it.

use cloister_attestation::Timestamp;
use cloister_identity::{Did, Digest, Hasher, Signed, SigningKey, Statement};
use serde::{Deserialize, Serialize};

pub const VERSION: u32 = 1;
/// Above a launch with the largest evidence and appraisal policy.
pub const MAX_LINE: usize = 16 << 20;

/// A period's entries start this many seconds early: a lease lasts a minute, and a launch bears the time at which it was
/// judged, up to ten minutes before it is logged.
pub const MARGIN: i64 = 15 * 60;

pub(crate) const CLOSING_PREFIX: &[u8] = b"{\"closing\":";
pub(crate) const GAP_PREFIX: &[u8] = b"{\"gap\":";

/// Which runs a bundle holds. It holds each of them whole, with all the owner's keys, grants and revocations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[non_exhaustive]
pub enum Scope {
    #[default]
    Whole,
    /// Every run that logged anything in it. `until` is the first second that is left out.
    Period { since: Option<Timestamp>, until: Option<Timestamp> },
    /// Every run that logged this entry or a later one.
    From(u64),
    /// Those that the verifier's index gave for a run or a subject. Nothing proves that they are all.
    Selection,
}

impl Scope {
    /// Whether it holds every run that logged anything in that period.
    pub fn covers(self, since: Option<Timestamp>, until: Option<Timestamp>) -> bool {
        let Self::Period { since: start, until: end } = self else { return self == Self::Whole };
        start.is_none_or(|start| since.is_some_and(|since| start <= since))
            && end.is_none_or(|end| until.is_some_and(|until| until <= end))
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(crate) enum GapLine {
    Gap { entries: u64, hashes: Vec<Digest> },
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Header {
    /// The format's version.
    pub cloister_bundle: u32,
    pub verifier: Did,
    pub owner: String,
    pub scope: Scope,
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
    pub fn start(verifier: Did, owner: &str, scope: Scope) -> (Self, String) {
        let mut writer = Self { written: Hasher::default() };
        let header =
            writer.entry(&json(&Header { cloister_bundle: VERSION, verifier, owner: owner.to_owned(), scope }));
        (writer, header)
    }

    pub fn entry(&mut self, entry: &str) -> String {
        let line = format!("{entry}\n");
        self.written.update(line.as_bytes());
        line
    }

    /// `hashes` are those of the [`subtrees`](crate::merkle::subtrees) of the entries that are left out.
    pub fn gap(&mut self, entries: u64, hashes: Vec<Digest>) -> String {
        self.entry(&json(&GapLine::Gap { entries, hashes }))
    }

    pub fn finish(self, checkpoint: String, verifier: &SigningKey) -> String {
        json(&ClosingLine { closing: Signed::new(Closing { checkpoint, digest: self.written.finish() }, verifier) })
            + "\n"
    }
}

pub(crate) fn json(line: &impl Serialize) -> String {
    serde_json::to_string(line).expect("bundles have only string keys")
}
