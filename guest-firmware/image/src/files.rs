//! Reading and writing the store's files.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{Context, Error, Result};

/// The version of every JSON document that this crate writes.
pub const FORMAT: u64 = 1;
/// A lock file of all Debian's packages would be half this size.
pub const MAX_DOCUMENT: u64 = 32 << 20;

pub fn read(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let file = File::open(path).cannot("read", path)?;
    bytes.reserve(file.metadata().map_or(0, |metadata| metadata.len().min(limit) as usize));
    file.take(limit + 1).read_to_end(&mut bytes).cannot("read", path)?;
    if bytes.len() as u64 > limit {
        return Err(io::Error::other(format!("it is larger than {} KiB", limit >> 10))).cannot("read", path);
    }
    Ok(bytes)
}

/// Reads a versioned JSON document; `kind` says what it should have been.
pub fn read_document<T: DeserializeOwned>(path: &Path, kind: &'static str) -> Result<T> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u64,
    }

    let malformed = |reason: String| Error::Malformed { path: path.into(), kind, reason };
    let bytes = read(path, MAX_DOCUMENT)?;
    if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") || bytes.iter().take(2).any(|&byte| byte == 0) {
        return Err(malformed("it looks like UTF-16; save it as UTF-8".into()));
    }
    let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    match serde_json::from_slice(json).map_err(|error| malformed(error.to_string()))? {
        Versioned { version: FORMAT } => serde_json::from_slice(json).map_err(|error| malformed(error.to_string())),
        Versioned { version: found } => Err(Error::NewerFormat { path: path.into(), found }),
    }
}

pub fn document(value: &impl Serialize) -> Vec<u8> {
    let mut json = serde_json::to_vec_pretty(value).expect("documents have only string keys");
    json.push(b'\n');
    json
}

/// Readers see the old contents or the new, never a part.
pub fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    let folder = path.parent().unwrap_or(Path::new("."));
    create_folder(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder).cannot("write to", folder)?;
    file.write_all(bytes).cannot("write", path)?;
    file.persist(path).map(drop).cannot("write", path)
}

/// Moves a finished folder into place, over any earlier one.
pub fn publish(staged: &Path, place: &Path) -> Result<()> {
    create_folder(place.parent().unwrap_or(Path::new(".")))?;
    if place.exists() {
        fs::rename(place, staged.with_extension("replaced")).cannot("replace", place)?;
    }
    fs::rename(staged, place).cannot("create", place)
}

pub fn create_folder(path: &Path) -> Result<()> {
    fs::create_dir_all(path).cannot("create", path)
}

/// The entries of a folder in the order of their names, or none if it does not exist.
pub fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let listed: io::Result<Vec<_>> = match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        listing => listing.and_then(|listing| listing.map(|entry| Ok(entry?.path())).collect()),
    };
    let mut paths = listed.cannot("list", folder)?;
    paths.sort();
    Ok(paths)
}

/// The last part of a path, or nothing if that is not text.
pub fn name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

/// Opens a file that exists only to be locked. The system unlocks it when the process ends, however that happens.
pub fn lock(path: &Path, waiting: impl FnOnce()) -> Result<File> {
    let file = File::options().create(true).truncate(false).write(true).open(path).cannot("create", path)?;
    if file.try_lock().is_err() {
        waiting();
        file.lock().cannot("lock", path)?;
    }
    Ok(file)
}
