//! Reading and writing the files that a command line names.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

use anyhow::{Context, Result};

#[derive(Clone, Copy, PartialEq)]
pub enum Readers {
    ThisUser,
    /// Those of the file that is replaced, or else whom the umask allows.
    AsBefore,
}

/// A file, or standard input for `-`. It stops one byte past `limit`, which the parser then refuses.
pub fn read(path: &Path, limit: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut read = |source: &mut dyn Read| source.take(limit as u64 + 1).read_to_end(&mut bytes);
    let outcome = if path == "-" { read(&mut io::stdin()) } else { File::open(path).and_then(|mut it| read(&mut it)) };
    outcome.with_context(|| format!("cannot read {}", shown(path)))?;
    Ok(bytes)
}

pub fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    replace(path, Readers::AsBefore, |file| Ok(file.write_all(bytes)?))
}

/// `path` gets the whole of what `write` writes, or stays as it was. A device or a pipe is only written to.
pub fn replace<T>(path: &Path, readers: Readers, write: impl FnOnce(&mut BufWriter<&File>) -> Result<T>) -> Result<T> {
    let cannot_write = || format!("cannot write {}", shown(path));
    let fill = |file: &File| {
        let mut writer = BufWriter::new(file);
        let written = write(&mut writer)?;
        writer.flush().with_context(cannot_write).map(|()| written)
    };
    let old = path.metadata().ok();
    if old.as_ref().is_some_and(|old| !old.is_file()) {
        return fill(&File::create(path).with_context(cannot_write)?);
    }
    let folder = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let staged = match readers {
        Readers::ThisUser => tempfile::NamedTempFile::new_in(folder),
        Readers::AsBefore => tempfile::Builder::new().make_in(folder, |name| File::create_new(name)),
    };
    let staged = staged.with_context(cannot_write)?;
    if let Some(old) = old.filter(|_| readers == Readers::AsBefore) {
        staged.as_file().set_permissions(old.permissions()).with_context(cannot_write)?;
    }
    let written = fill(staged.as_file())?;
    staged.as_file().sync_all().and_then(|()| Ok(staged.persist(path)?)).with_context(cannot_write)?;
    Ok(written)
}

/// A file's name, which may come from an archive that someone else made, with nothing a terminal would obey.
pub fn shown(path: &Path) -> String {
    if path == "-" { "standard input".into() } else { path.to_string_lossy().replace(char::is_control, "?") }
}
