use std::path::{Path, PathBuf};

use cloister_attestation::Tee;
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::{FileDigest, files};

/// The firmware that an owner trusts besides an image's own.
///
/// On SNP only the firmware ties the measured hashes to the kernel that runs, so a matching digest proves nothing
/// unless the firmware is known to check them.
#[derive(Clone, Debug)]
pub struct FirmwareList {
    home: PathBuf,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ListedFirmware {
    pub sha256: FileDigest,
    pub tee: Tee,
    /// A reminder for the owner, such as the file's name.
    #[serde(default)]
    pub note: String,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    version: u64,
    firmware: Vec<ListedFirmware>,
}

impl FirmwareList {
    /// The list in an owner's home folder. Nothing is read until it is needed.
    pub fn in_home(home: impl AsRef<Path>) -> Self {
        Self { home: home.as_ref().into() }
    }

    pub fn path(&self) -> PathBuf {
        self.home.join("firmware.json")
    }

    pub fn entries(&self) -> Result<Vec<ListedFirmware>> {
        if !self.path().exists() {
            return Ok(Vec::new());
        }
        files::read_document(&self.path(), "a firmware list").map(|document: Document| document.firmware)
    }

    pub fn contains(&self, sha256: FileDigest, tee: Tee) -> Result<bool> {
        Ok(self.entries()?.iter().any(|entry| (entry.sha256, entry.tee) == (sha256, tee)))
    }

    pub fn add(&self, sha256: FileDigest, tee: Tee, note: &str) -> Result<()> {
        files::create_folder(&self.home)?;
        let _lock = files::lock(&self.home.join("firmware.lock"), || {})?;
        let mut firmware = self.entries()?;
        firmware.retain(|entry| (entry.sha256, entry.tee) != (sha256, tee));
        firmware.push(ListedFirmware { sha256, tee, note: note.into() });
        files::replace(&self.path(), &files::document(&Document { version: files::FORMAT, firmware }))
    }
}
