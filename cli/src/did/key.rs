//! Which key a command acts with.

use std::path::{Path, PathBuf, absolute};

use anyhow::{Result, ensure};
use cloister_identity::{SigningKey, keyfile};

use crate::files::shown;
use crate::{owner, places};

#[derive(clap::Args)]
pub struct KeyOption {
    /// A key file from `cloister did new` [default: this home's owner key]
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
}

impl KeyOption {
    /// The owner's key is made on first use, but a mistyped name must not become a new identity.
    pub fn load(&self) -> Result<SigningKey> {
        let Some(path) = &self.key else { return Ok(keyfile::signing_key(&owner::key_file(&places::home()?))?) };
        ensure!(path.exists(), "there is no key file {}; make one with `cloister did new`", shown(path));
        Ok(keyfile::signing_key(path)?)
    }
}

pub fn make(path: &Path) -> Result<SigningKey> {
    ensure!(!path.exists(), "{} already exists; choose another name, or see `cloister did show --key`", shown(path));
    Ok(keyfile::signing_key(&absolute(path)?)?)
}
