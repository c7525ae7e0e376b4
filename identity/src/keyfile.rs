//! Secrets that are made on first use and kept in a file that only their user can read.

use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::{fs, str};

use zeroize::Zeroizing;

use crate::{SigningKey, random};

const KEY_PREFIX: &str = "cloister-ed25519-seed-1:";

#[derive(Debug, thiserror::Error)]
#[error("cannot use {}: {cause}", path.display())]
pub struct KeyFileError {
    path: PathBuf,
    cause: io::Error,
}

/// The key in `path`, which is made if there is none. A file that cannot be read is never replaced.
pub fn signing_key(path: &Path) -> Result<SigningKey, KeyFileError> {
    let contents = read_or_make(path, || Ok(format!("{KEY_PREFIX}{}\n", hex::encode(random::<32>())).into_bytes()))?;
    let digits = str::from_utf8(&contents)
        .ok()
        .and_then(|text| text.trim_start_matches('\u{feff}').trim().strip_prefix(KEY_PREFIX));
    let mut seed = Zeroizing::new([0; 32]);
    match digits.map(|digits| hex::decode_to_slice(digits, &mut *seed)) {
        Some(Ok(())) => Ok(SigningKey::from_seed(&seed)),
        _ => Err(KeyFileError {
            path: path.to_owned(),
            cause: io::Error::other("it is damaged, or from a newer Cloister; restore it from a backup, or upgrade"),
        }),
    }
}

/// The contents of `path`, written by `make` if there is no such file. Of several who race, all get the winner's.
pub fn read_or_make(
    path: &Path,
    make: impl FnOnce() -> io::Result<Vec<u8>>,
) -> Result<Zeroizing<Vec<u8>>, KeyFileError> {
    let read = match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => create(path, make).and_then(|()| fs::read(path)),
        other => other,
    };
    read.map(Zeroizing::new).map_err(|cause| KeyFileError { path: path.to_owned(), cause })
}

fn create(path: &Path, make: impl FnOnce() -> io::Result<Vec<u8>>) -> io::Result<()> {
    let folder = path.parent().ok_or(ErrorKind::InvalidInput)?;
    fs::create_dir_all(folder)?;
    let contents = Zeroizing::new(make()?);
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&contents)?;
    file.as_file().sync_all()?;
    match file.persist_noclobber(path) {
        Err(failed) if failed.error.kind() != ErrorKind::AlreadyExists => Err(failed.error),
        _ if cfg!(unix) => fs::File::open(folder)?.sync_all(),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_lasts_and_a_damaged_one_is_left_alone() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("keys/owner.key");
        assert_eq!(signing_key(&path).unwrap().did(), signing_key(&path).unwrap().did());
        #[cfg(unix)]
        assert_eq!(std::os::unix::fs::MetadataExt::mode(&path.metadata().unwrap()) & 0o777, 0o600);

        fs::write(&path, "cloister-ed25519-seed-1:00").unwrap();
        assert!(signing_key(&path).unwrap_err().to_string().contains("owner.key: it is damaged"));
        assert_eq!(fs::read(&path).unwrap(), b"cloister-ed25519-seed-1:00");
    }
}
