//! A tree of the agent's files, to and from a sealed part.
//!
//! The supervisor has full privilege, and the agent may be changing the tree. So no link is ever followed, and no error
//! holds a name.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileExt, MetadataExt, fchown};
use std::path::{Path, PathBuf};

use cloister_identity::Blob;
use rustix::fs::{AtFlags, Mode, OFlags, ResolveFlags, SeekFrom, Timespec, Timestamps, openat2};
use rustix::io::Errno;
use rustix::process::{Gid, Uid};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};

use super::cipher::{Sealer, Unsealer};

const EXTENT: u64 = 64 << 10;

pub struct Tree {
    root: OwnedFd,
    /// Who owns what is unpacked, where that is not the supervisor's own user.
    agent: Option<u32>,
}

/// Holes and hard links stay what they are, or a tree could outgrow the disk that it came from.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Item {
    Folder {
        path: Blob,
        mode: u32,
        modified: (i64, i64),
    },
    File {
        path: Blob,
        mode: u32,
        modified: (i64, i64),
        size: u64,
    },
    /// Bytes of the last file follow.
    Extent(u64),
    Link {
        path: Blob,
        target: Blob,
    },
    HardLink {
        path: Blob,
        first: Blob,
    },
    End,
}

impl Tree {
    pub fn at(root: &Path, agent: Option<u32>) -> io::Result<Self> {
        Ok(Self { root: File::open(root)?.into(), agent })
    }

    /// The tree at a folder of this one, which is made if it is missing.
    pub fn below(&self, path: &Path) -> io::Result<Self> {
        let mut tree = Self { root: self.root.try_clone()?, agent: self.agent };
        for name in path {
            tree.make_folder(name.as_ref(), 0o755)?;
            tree.root = tree.open(name.as_ref(), OFlags::DIRECTORY)?.into();
        }
        Ok(tree)
    }

    pub fn empty(&self) -> io::Result<()> {
        fs::read_dir(by_descriptor(&self.root))?.try_for_each(|entry| {
            let entry = entry?;
            if entry.file_type()?.is_dir() { fs::remove_dir_all(entry.path()) } else { fs::remove_file(entry.path()) }
        })
    }

    /// Of the whole disk that it is on, in bytes.
    pub fn capacity(&self) -> io::Result<u64> {
        Ok(rustix::fs::fstatvfs(&self.root).map(|disk| disk.f_blocks * disk.f_frsize)?)
    }

    /// Gives the bytes of disk that its files take. Pipes and sockets mean nothing without their processes, and are left out.
    pub async fn pack(&self, except: &[PathBuf], to: &mut Sealer<'_, impl AsyncWrite + Unpin>) -> io::Result<u64> {
        let (mut folders, mut first_names, mut taken) = (vec![PathBuf::new()], HashMap::<u64, Blob>::new(), 0);
        while let Some(next) = folders.pop() {
            let folder = self.open(&Path::new(".").join(&next), OFlags::DIRECTORY)?;
            for entry in fs::read_dir(by_descriptor(&folder))? {
                let entry = entry?;
                let (name, found) = (next.join(entry.file_name()), entry.metadata()?);
                let (path, mode) = (Blob(name.as_os_str().as_bytes().to_vec()), found.mode() & 0o1777);
                let modified = (found.mtime(), found.mtime_nsec());
                if except.contains(&name) {
                } else if found.is_dir() {
                    to.json(&Item::Folder { path, mode, modified }).await?;
                    folders.push(name);
                } else if found.is_symlink() {
                    // What could not be opened by its whole name could not be unpacked.
                    self.open(&name, OFlags::PATH | OFlags::NOFOLLOW)?;
                    to.json(&Item::Link {
                        path,
                        target: Blob(fs::read_link(entry.path())?.into_os_string().into_vec()),
                    })
                    .await?;
                } else if let Some(first) = first_names.get(&found.ino()) {
                    to.json(&Item::HardLink { path, first: first.clone() }).await?;
                } else if found.is_file() {
                    first_names.extend((found.nlink() > 1).then(|| (found.ino(), path.clone())));
                    to.json(&Item::File { path, mode, modified, size: found.len() }).await?;
                    pack_extents(&self.open(&name, OFlags::NONBLOCK)?, found.len(), to).await?;
                    taken += found.blocks() * 512;
                }
            }
        }
        to.json(&Item::End).await.map(|()| taken)
    }

    pub async fn unpack(&self, from: &mut Unsealer<impl AsyncRead + Unpin>) -> io::Result<()> {
        let (mut last, mut times) = (None, Vec::new());
        loop {
            match from.json().await? {
                Item::Folder { path, mode, modified } => {
                    self.make_folder(as_path(&path), mode)?;
                    times.push((path, modified));
                }
                Item::File { path, mode, modified, size } => {
                    let file = self.open(as_path(&path), OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?;
                    self.give(&file, mode).and_then(|()| file.set_len(size))?;
                    times.push((path, modified));
                    last = Some(file);
                }
                Item::Extent(offset) => {
                    last.as_ref().ok_or(io::ErrorKind::InvalidData)?.write_all_at(&from.bytes().await?, offset)?;
                }
                Item::Link { path, target } => {
                    let ((folder, name), agent) = (self.parent(as_path(&path))?, self.agent);
                    rustix::fs::symlinkat(as_path(&target), &folder, name)?;
                    rustix::fs::chownat(
                        folder,
                        name,
                        agent.map(Uid::from_raw),
                        agent.map(Gid::from_raw),
                        AtFlags::SYMLINK_NOFOLLOW,
                    )?;
                }
                Item::HardLink { path, first } => {
                    let (old, new) = (self.parent(as_path(&first))?, self.parent(as_path(&path))?);
                    rustix::fs::linkat(old.0, old.1, new.0, new.1, AtFlags::empty())?;
                }
                Item::End => break,
            }
        }
        times.into_iter().try_for_each(|(path, (tv_sec, tv_nsec))| {
            let ((folder, name), time) = (self.parent(as_path(&path))?, Timespec { tv_sec, tv_nsec });
            let times = Timestamps { last_access: time, last_modification: time };
            Ok(rustix::fs::utimensat(folder, name, &times, AtFlags::SYMLINK_NOFOLLOW)?)
        })
    }

    /// One that is there already stays as it is.
    fn make_folder(&self, path: &Path, mode: u32) -> io::Result<()> {
        let (folder, name) = self.parent(path)?;
        match rustix::fs::mkdirat(folder, name, Mode::RWXU) {
            Err(Errno::EXIST) => Ok(()),
            made => made.map_err(Into::into).and_then(|()| self.give(&self.open(path, OFlags::DIRECTORY)?, mode)),
        }
    }

    fn give(&self, file: &File, mode: u32) -> io::Result<()> {
        fchown(file, self.agent, self.agent)?;
        Ok(rustix::fs::fchmod(file, Mode::from_raw_mode(mode))?)
    }

    fn parent<'a>(&self, path: &'a Path) -> io::Result<(File, &'a OsStr)> {
        let (folder, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidData)?;
        Ok((self.open(&Path::new(".").join(folder), OFlags::DIRECTORY)?, name))
    }

    fn open(&self, path: &Path, flags: OFlags) -> io::Result<File> {
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
        Ok(openat2(&self.root, path, flags | OFlags::CLOEXEC, Mode::empty(), resolve)?.into())
    }
}

async fn pack_extents(file: &File, size: u64, to: &mut Sealer<'_, impl AsyncWrite + Unpin>) -> io::Result<()> {
    let mut offset = 0;
    loop {
        offset = match rustix::fs::seek(file, SeekFrom::Data(offset)) {
            Ok(start) if start < size => start,
            Ok(_) | Err(Errno::NXIO) => return Ok(()),
            Err(error) => return Err(error.into()),
        };
        let end = rustix::fs::seek(file, SeekFrom::Hole(offset))?.min(size);
        while offset < end {
            let mut bytes = vec![0; (end - offset).min(EXTENT) as usize];
            file.read_exact_at(&mut bytes, offset)?;
            to.json(&Item::Extent(offset)).await?;
            to.bytes(&bytes).await?;
            offset += bytes.len() as u64;
        }
    }
}

fn by_descriptor(folder: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", folder.as_raw_fd()).into()
}

fn as_path(bytes: &Blob) -> &Path {
    OsStr::from_bytes(&bytes.0).as_ref()
}
