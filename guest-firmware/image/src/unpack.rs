//! The root as a folder, for the `process` backend.

use std::collections::HashSet;
use std::fs::{self, File, Permissions};
use std::io::{self, BufReader};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use backhand::{FilesystemReader, InnerNode};

use crate::error::{Context, Result};
use crate::{FileDigest, Image, Part, files};

impl Image {
    /// A folder with the root's contents that any user may read, made on first use. Images with one root share it.
    pub fn unpacked_root(&self) -> Result<PathBuf> {
        let place = |digest: FileDigest| self.store.path("roots").join(digest.to_string());
        let recorded = place(self.recorded(Part::Root));
        if recorded.is_dir() {
            return Ok(recorded);
        }
        let staging = self.store.stage(&mut |_| {})?;
        // A changed root must not take the place of the true one.
        let actual = place(FileDigest::of_file(&self.root())?);
        if !actual.is_dir() {
            let staged = staging.folder("root")?;
            unpack(&self.root(), &staged).cannot("unpack", &self.root())?;
            files::publish(&staged, &actual)?;
        }
        Ok(actual)
    }
}

fn unpack(root: &Path, to: &Path) -> io::Result<()> {
    let filesystem = FilesystemReader::from_reader(BufReader::new(File::open(root)?))?;
    let open_to_all = |path: &Path, mode| fs::set_permissions(path, Permissions::from_mode(mode));
    open_to_all(to, 0o755)?;
    // The image may be a stranger's. Creating only new entries, directly inside folders made here, follows no link.
    let mut folders = HashSet::from([Path::new("/")]);
    for node in filesystem.files().filter(|node| node.fullpath != Path::new("/")) {
        let placed =
            node.fullpath.file_name().is_some() && node.fullpath.parent().is_some_and(|up| folders.contains(up));
        let Some(inside) = node.fullpath.strip_prefix("/").ok().filter(|_| placed) else {
            return Err(io::Error::other(format!("{:?} is not inside one of its folders", node.fullpath)));
        };
        let path = to.join(inside);
        match &node.inner {
            InnerNode::Dir(_) => {
                fs::create_dir(&path)?;
                open_to_all(&path, 0o755)?;
                folders.insert(&node.fullpath);
            }
            InnerNode::File(file) => {
                io::copy(&mut filesystem.file(file).reader_checked()?, &mut File::create_new(&path)?)?;
                open_to_all(&path, if node.header.permissions & 0o100 == 0 { 0o644 } else { 0o755 })?;
            }
            InnerNode::Symlink(target) => symlink(&target.link, &path)?,
            _ => return Err(io::Error::other(format!("{:?} is a device, pipe or socket", node.fullpath))),
        }
    }
    Ok(())
}
