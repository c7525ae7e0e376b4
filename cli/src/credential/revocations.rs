//! What this home has issued and revoked under one status list.
//!
//! Each place in the list is an empty file in `issued/`, and in `revoked/` once it is revoked. Making a file is atomic,
//! so commands that run together lose nothing.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use cloister_identity::credential::{StatusEntry, StatusList};
use cloister_identity::{Digest, random};

use crate::files::shown;
use crate::places;

pub struct Revocations {
    issued: PathBuf,
    revoked: PathBuf,
}

impl Revocations {
    /// A list made from no records would bring back all that was revoked.
    pub fn existing(issuer: &str, url: &str) -> Result<Self> {
        let records = Self::at(issuer, url)?;
        ensure!(
            records.issued.is_dir(),
            "this home has issued nothing as {issuer} under {url:?}; check the address, --key and CLOISTER_HOME"
        );
        Ok(records)
    }

    /// The place is chosen at random, so that it does not tell when the credential was issued.
    pub fn reserve(issuer: &str, url: &str) -> Result<StatusEntry> {
        let Self { issued, revoked } = Self::at(issuer, url)?;
        let cannot_write = || format!("cannot write in {}", shown(&issued));
        if !issued.is_dir() {
            fs::create_dir_all(revoked).and_then(|()| fs::create_dir_all(&issued)).with_context(cannot_write)?;
        }
        let start = u32::from_le_bytes(random()) as usize % StatusList::ENTRIES;
        for index in (start..StatusList::ENTRIES).chain(0..start) {
            if mark(&issued, index).with_context(cannot_write)? {
                return Ok(StatusEntry { list: url.into(), index });
            }
        }
        bail!("the status list {url} is full; give --status-list another address")
    }

    pub fn revoke(&self, index: usize) -> Result<()> {
        let is_ours = self.issued.join(index.to_string()).exists();
        ensure!(is_ours, "this home has no record of issuing it; revoke it in the home that did");
        mark(&self.revoked, index).map(drop).with_context(|| format!("cannot write in {}", shown(&self.revoked)))
    }

    pub fn list(&self) -> Result<StatusList> {
        let cannot_read = || format!("cannot read {}", shown(&self.revoked));
        let mut list = StatusList::default();
        for entry in fs::read_dir(&self.revoked).with_context(cannot_read)? {
            // Anything else is a file browser's litter.
            if let Ok(index) = entry.with_context(cannot_read)?.file_name().to_string_lossy().parse() {
                list.revoke(index).with_context(cannot_read)?;
            }
        }
        Ok(list)
    }

    fn at(issuer: &str, url: &str) -> Result<Self> {
        let name = Digest::of(format!("{issuer} {url}").as_bytes());
        let folder = places::home()?.join("status-lists").join(name.to_string());
        Ok(Self { issued: folder.join("issued"), revoked: folder.join("revoked") })
    }
}

/// False if it was marked already.
fn mark(folder: &Path, index: usize) -> io::Result<bool> {
    match File::create_new(folder.join(index.to_string())) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(false),
        made => made?.sync_all()?,
    }
    if cfg!(unix) {
        File::open(folder)?.sync_all()?;
    }
    Ok(true)
}
