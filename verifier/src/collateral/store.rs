//! The cache on disk, one file for each item. A file has the form of an exported bundle with one entry.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::{fs, slice};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use cloister_attestation::{
    Authenticator, Endorsement, Evidence, Fingerprint, Timestamp, Validity, Wanted, decode_text,
};
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;
/// Room for the certificates of some 9,000 chips.
pub const MAX_BUNDLE_BYTES: usize = 64 << 20;
const HOUR: i64 = 60 * 60;

/// One item of the cache, which its vendor signed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Entry {
    pub wanted: Wanted,
    pub validity: Validity,
    pub fetched: Timestamp,
    pub(super) parts: Vec<Vec<u8>>,
    pub(super) substance: Fingerprint,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Imported {
    pub kept: usize,
    /// Entries of which the cache has a later issue.
    pub superseded: usize,
}

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StoreError {
    #[error("cannot use the collateral cache at {}: {error}; check the folder's owner and free space", path.display())]
    Disk { path: PathBuf, error: io::Error },
    #[error("this is not a file from `cloister collateral export` ({0}); export it again, and copy it whole")]
    Damaged(String),
    #[error("a collateral file may have at most {} MiB; export it in several parts", MAX_BUNDLE_BYTES >> 20)]
    TooLarge,
    #[error("the collateral file has version {0}, and this Cloister reads version {VERSION}; update Cloister")]
    Version(u32),
    #[error("nothing was imported, since the entry for {wanted} is refused: {why}")]
    Refused { wanted: Wanted, why: String },
}

#[derive(Serialize, Deserialize)]
struct Bundle<Entries> {
    cloister_collateral: u32,
    entries: Entries,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    item: Wanted,
    fetched: Timestamp,
    parts: Vec<String>,
}

impl Entry {
    pub(super) fn new(wanted: Wanted, endorsement: Endorsement, fetched: Timestamp) -> Self {
        Self {
            wanted,
            validity: endorsement.validity,
            fetched,
            parts: endorsement.parts,
            substance: endorsement.substance,
        }
    }

    /// Daily for what is reissued, so that revocations arrive, and hourly for anything in its last week.
    pub(super) fn is_due(&self, now: Timestamp) -> bool {
        let older_than = |hours: i64| self.fetched.plus(hours * HOUR) <= now;
        (self.wanted.is_reissued() && older_than(24))
            || (self.validity.until <= now.plus(7 * 24 * HOUR) && older_than(1))
    }
}

pub(super) struct Store {
    folder: PathBuf,
}

impl Store {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder }
    }

    /// A file that is missing or damaged is simply fetched again.
    pub fn read(&self, wanted: &Wanted, authenticator: &Authenticator) -> Option<Entry> {
        read_file(&self.path(wanted), authenticator).filter(|entry| entry.wanted == *wanted)
    }

    pub fn entries(&self, authenticator: &Authenticator) -> Result<Vec<Entry>, StoreError> {
        let mut paths = match fs::read_dir(&self.folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            listing => listing
                .and_then(|listing| listing.map(|file| Ok(file?.path())).collect())
                .map_err(|error| self.disk(error))?,
        };
        paths.retain(|path| path.extension().is_some_and(|extension| extension == "json"));
        paths.sort();
        Ok(paths.iter().filter_map(|path| read_file(path, authenticator)).collect())
    }

    /// Whether `entry` was written. It is not if the cache has a later issue, which an old file must not roll back.
    pub fn keep(&self, entry: &Entry, authenticator: &Authenticator) -> Result<bool, StoreError> {
        let age = |entry: &Entry| (entry.validity.from, entry.fetched);
        match self.read(&entry.wanted, authenticator) {
            Some(held) if held.validity.from > entry.validity.from => return Ok(false),
            Some(held) if age(&held) == age(entry) => return Ok(true),
            _ => {}
        }
        let write = || {
            fs::create_dir_all(&self.folder)?;
            let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
            file.write_all(&bundle(slice::from_ref(entry)))?;
            file.persist(self.path(&entry.wanted))?;
            Ok(true)
        };
        write().map_err(|error| self.disk(error))
    }

    pub fn import(&self, bytes: &[u8], authenticator: &Authenticator) -> Result<Imported, StoreError> {
        let mut imported = Imported { kept: 0, superseded: 0 };
        for entry in unbundle(bytes, authenticator)? {
            *if self.keep(&entry, authenticator)? { &mut imported.kept } else { &mut imported.superseded } += 1;
        }
        Ok(imported)
    }

    fn path(&self, wanted: &Wanted) -> PathBuf {
        let name = wanted.path().replace(|letter: char| !letter.is_ascii_alphanumeric(), "-");
        self.folder.join(name.trim_start_matches('-')).with_extension("json")
    }

    fn disk(&self, error: io::Error) -> StoreError {
        StoreError::Disk { path: self.folder.clone(), error }
    }
}

pub(super) fn bundle(entries: &[Entry]) -> Vec<u8> {
    let stored = |entry: &Entry| Stored {
        item: entry.wanted.clone(),
        fetched: entry.fetched,
        parts: entry.parts.iter().map(|part| BASE64_STANDARD.encode(part)).collect(),
    };
    let bundle = Bundle { cloister_collateral: VERSION, entries: entries.iter().map(stored).collect::<Vec<_>>() };
    serde_json::to_vec_pretty(&bundle).expect("numbers and strings always serialise")
}

pub(super) fn unbundle(bytes: &[u8], authenticator: &Authenticator) -> Result<Vec<Entry>, StoreError> {
    if bytes.len() > MAX_BUNDLE_BYTES {
        return Err(StoreError::TooLarge);
    }
    let text = decode_text(bytes).ok_or_else(|| StoreError::Damaged("it is not text".into()))?;
    let damaged = |error: serde_json::Error| StoreError::Damaged(error.to_string().escape_debug().take(200).collect());
    let header: Bundle<Option<serde::de::IgnoredAny>> = serde_json::from_str(&text).map_err(damaged)?;
    if header.cloister_collateral != VERSION {
        return Err(StoreError::Version(header.cloister_collateral));
    }
    let bundle: Bundle<Vec<Stored>> = serde_json::from_str(&text).map_err(damaged)?;
    let present = Timestamp::from(std::time::SystemTime::now());
    let entry = |Stored { item, fetched, parts }| {
        let refused = |why: String| StoreError::Refused { wanted: item.clone(), why };
        let parts = parts.iter().map(|part| BASE64_STANDARD.decode(part)).collect::<Result<Vec<_>, _>>();
        let parts = parts.map_err(|_| refused("it is not valid base64".into()))?;
        let endorsement = authenticator.endorse(&item, &parts, &Evidence::default());
        let endorsement = endorsement.map_err(|rejection| refused(rejection.to_string()))?;
        // The time of fetching is unsigned, and must not put off a refresh.
        Ok(Entry::new(item, endorsement, fetched.min(present)))
    };
    bundle.entries.into_iter().map(entry).collect()
}

fn read_file(path: &Path, authenticator: &Authenticator) -> Option<Entry> {
    unbundle(&fs::read(path).ok()?, authenticator).ok()?.pop()
}
