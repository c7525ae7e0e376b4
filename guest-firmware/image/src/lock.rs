use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::{FileDigest, files};

const KIND: &str = "an image lock file";

/// The exact Debian packages of an image. It names no mirror, so any mirror gives the same image.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Lock {
    pub(crate) version: u64,
    pub suite: String,
    pub kernel: Package,
    pub packages: Vec<Package>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Package {
    pub name: String,
    pub version: String,
    pub architecture: String,
    pub archive: Archive,
    /// Where the archive keeps it, as the rest of a URL.
    pub path: String,
    pub sha256: FileDigest,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Archive {
    Main,
    Security,
}

impl Lock {
    pub fn read(path: &Path) -> Result<Self> {
        let lock: Self = files::read_document(path, KIND)?;
        let stray = lock.all().find(|package| !is_pool_path(&package.path)).map(|package| package.path.clone());
        match stray {
            Some(stray) => {
                let reason = format!("{stray:?} is not a path under an archive's `pool/`");
                Err(Error::Malformed { path: path.into(), kind: KIND, reason })
            }
            None => Ok(lock),
        }
    }

    /// The kernel, then the root's packages.
    pub fn all(&self) -> impl Iterator<Item = &Package> {
        std::iter::once(&self.kernel).chain(&self.packages)
    }
}

/// Keeps a lock file from steering a download to anything but a package on the mirror.
fn is_pool_path(path: &str) -> bool {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"/._+~-".contains(&byte);
    path.starts_with("pool/") && path.ends_with(".deb") && path.bytes().all(plain) && !path.contains("/..")
}
