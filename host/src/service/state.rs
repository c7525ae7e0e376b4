//! Where a host keeps saved VMs:
//!
//! ```text
//! snapshots/ID.vm     memory and devices
//! snapshots/ID.json   its description. It is written last and removed first; whatever has none is a leftover
//! ```

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use cloister_attestation::Measurement;
use cloister_protocol::host_api::Launch;
use serde::{Deserialize, Serialize};

pub(super) const FORMAT: u32 = 1;

/// By default nothing has a name, so nothing outlasts the process.
#[derive(Default)]
pub struct State(Option<Folder>);

struct Folder {
    path: PathBuf,
    /// Locked for as long as the host runs.
    open: File,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot keep state in {}: {cause}; choose another folder with --state", folder.display())]
pub struct UnusableState {
    folder: PathBuf,
    cause: io::Error,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Description {
    pub version: u32,
    pub tenant: String,
    pub launch: Launch,
    /// Of the bytes that the first VM booted from.
    pub measurement: Measurement,
    pub vmm: String,
    pub created: u64,
}

impl State {
    /// Removes what a host that was killed left half made.
    pub fn open(folder: &Path) -> Result<Self, UnusableState> {
        let take = || {
            let path = folder.join("snapshots");
            DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
            // The files in it are readable by all, for the VMMs' sake, so this is what keeps them private.
            fs::set_permissions(&path, Permissions::from_mode(0o700))?;
            let open = File::open(&path)?;
            open.try_lock().map_err(|_| io::Error::other("another host is using it"))?;
            let all = files(&path)?;
            // Before anything is removed, since a newer format may lay its files out in another way.
            all.iter().filter(|file| is_description(file)).try_for_each(|file| describe(file).map(drop))?;
            all.iter().filter(|file| !is_whole(file)).try_for_each(fs::remove_file)?;
            Ok(Self(Some(Folder { path, open })))
        };
        take().map_err(|cause| UnusableState { folder: folder.into(), cause })
    }

    pub(super) fn load(&self) -> io::Result<Vec<(String, Description, File)>> {
        let Some(folder) = &self.0 else { return Ok(Vec::new()) };
        let load = |path: PathBuf| {
            let id = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
            Ok((id, describe(&path)?, File::open(path.with_extension("vm"))?))
        };
        files(&folder.path)?.into_iter().filter(|path| is_description(path)).map(load).collect()
    }

    /// A file that is gone once it is closed.
    pub(super) fn scratch(&self) -> io::Result<File> {
        self.0.as_ref().map_or_else(tempfile::tempfile, |folder| tempfile::tempfile_in(&folder.path))
    }

    pub(super) fn create(&self, id: &str) -> io::Result<File> {
        self.0.as_ref().map_or_else(tempfile::tempfile, |folder| File::create_new(folder.file(id, "vm")))
    }

    /// Blocks until the snapshot would survive a loss of power.
    pub(super) fn keep(&self, id: &str, description: &Description, saved: &File) -> io::Result<()> {
        let Some(folder) = &self.0 else { return Ok(()) };
        let mut staged = File::create_new(folder.file(id, "partial"))?;
        staged.write_all(&serde_json::to_vec_pretty(description)?)?;
        staged.sync_all()?;
        saved.sync_all()?;
        fs::rename(folder.file(id, "partial"), folder.file(id, "json"))?;
        folder.open.sync_all()
    }

    pub(super) fn remove(&self, id: &str) -> io::Result<()> {
        let Some(folder) = &self.0 else { return Ok(()) };
        for extension in ["json", "vm", "partial"] {
            match fs::remove_file(folder.file(id, extension)) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
        folder.open.sync_all()
    }
}

impl Folder {
    fn file(&self, id: &str, extension: &str) -> PathBuf {
        self.path.join(id).with_extension(extension)
    }
}

fn files(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let ours = |path: &PathBuf| path.extension().is_some_and(|it| it == "vm" || it == "json" || it == "partial");
    let paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    Ok(paths.into_iter().filter(ours).collect())
}

fn describe(path: &Path) -> io::Result<Description> {
    let description = serde_json::from_slice::<Description>(&fs::read(path)?).ok();
    description.filter(|description| description.version == FORMAT).ok_or_else(|| {
        io::Error::other(format!("{} is damaged, or from a newer Cloister; delete it, or upgrade", path.display()))
    })
}

fn is_description(file: &Path) -> bool {
    file.extension() == Some("json".as_ref())
}

fn is_whole(file: &Path) -> bool {
    ["vm", "json"].iter().all(|extension| file.with_extension(extension).exists())
}
