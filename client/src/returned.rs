//! Keeps the files that a run returns. The agent chose their names, so none ever replaces a file that is there.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::path::{Component, Path, PathBuf};

use cloister_protocol::RelativePath;

/// In bytes, on most file systems.
const MAX_NAME: usize = 255;

pub struct ReturnedFiles {
    folder: PathBuf,
    current: Option<File>,
    saved: Vec<PathBuf>,
}

impl ReturnedFiles {
    /// The folder is made when the first file comes.
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, current: None, saved: Vec::new() }
    }

    /// Starts a file. If `report.txt` exists it becomes `report.1.txt`, and so on. So does a folder whose name a file or a link has.
    pub fn begin(&mut self, name: &RelativePath) -> io::Result<()> {
        let relative = Path::new(name.as_str());
        // On Windows, a name can still be a drive.
        if !relative.components().all(|part| matches!(part, Component::Normal(_))) {
            return Err(io::Error::other(format!("{name} is not a plain file name here")));
        }
        // Either would let the agent lay out a repository, whose settings git runs for whoever enters the folder.
        let is_gits = |part: &str| [".git", "head"].contains(&part.to_lowercase().trim_end_matches(['.', ' ']));
        let parts = name.as_str().split('/').map(|part| format!("{}{part}", if is_gits(part) { "agent-" } else { "" }));
        let (mut path, mut parts) = (self.folder.clone(), Vec::from_iter(parts));
        let (own_name, mut options) = (parts.pop().unwrap_or_default(), OpenOptions::new());
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        fs::create_dir_all(&path).map_err(|error| about(&path, &error))?;
        for part in parts {
            // A link there could lead out of the folder.
            let is_folder = |path: &Path| path.symlink_metadata().is_ok_and(|found| found.is_dir());
            (path, ()) = first_free(&path, &part, |path| if is_folder(path) { Ok(()) } else { fs::create_dir(path) })?;
        }
        let (path, file) = first_free(&path, &own_name, |path| options.write(true).create_new(true).open(path))?;
        self.current = Some(file);
        self.saved.push(path);
        Ok(())
    }

    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.current.as_mut().ok_or(ErrorKind::InvalidData)?.write_all(bytes)
    }

    pub fn saved(&self) -> &[PathBuf] {
        &self.saved
    }
}

fn first_free<T>(folder: &Path, name: &str, mut make: impl FnMut(&Path) -> io::Result<T>) -> io::Result<(PathBuf, T)> {
    let (mut path, mut number) = (folder.join(name), 0);
    loop {
        match make(&path) {
            Ok(made) => return Ok((path, made)),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => number += 1,
            Err(error) => return Err(about(&path, &error)),
        }
        path = folder.join(numbered(name, number));
    }
}

fn numbered(name: &str, number: u64) -> String {
    let (stem, ending) = match name.rsplit_once('.') {
        Some((stem, extension)) if !stem.is_empty() && extension.len() < MAX_NAME / 2 => {
            (stem, format!(".{number}.{extension}"))
        }
        _ => (name, format!(".{number}")),
    };
    format!("{}{ending}", &stem[..stem.floor_char_boundary(MAX_NAME - ending.len())])
}

fn about(path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_repository_can_be_laid_out() {
        let folder = tempfile::tempdir().unwrap();
        let mut files = ReturnedFiles::new(folder.path().to_owned());
        for name in ["a/.GIT/config", "HEAD", ".gitignore"] {
            files.begin(&name.to_owned().try_into().unwrap()).unwrap();
        }
        assert_eq!(files.saved(), ["a/agent-.GIT/config", "agent-HEAD", ".gitignore"].map(|it| folder.path().join(it)));
    }

    #[test]
    #[cfg(unix)]
    fn a_name_that_is_taken_neither_stops_the_files_nor_leads_them_elsewhere() {
        let (folder, elsewhere) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        std::os::unix::fs::symlink(elsewhere.path(), folder.path().join("link")).unwrap();
        let (mut files, long) = (ReturnedFiles::new(folder.path().to_owned()), "é".repeat(127));
        for name in ["link/a", "link/b", "file", "file/a", &long, &long] {
            files.begin(&name.to_owned().try_into().unwrap()).unwrap();
        }
        let expected = ["link.1/a", "link.1/b", "file", "file.1/a", &long, &format!("{}.1", &long[2..])];
        assert_eq!(files.saved(), expected.map(|it| folder.path().join(it)));
        assert_eq!(fs::read_dir(elsewhere.path()).unwrap().count(), 0);
    }

    #[test]
    fn an_existing_file_is_never_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let mut files = ReturnedFiles::new(folder.path().to_owned());
        for contents in ["first", "second", "third"] {
            files.begin(&"a/report.txt".to_owned().try_into().unwrap()).unwrap();
            files.write(contents.as_bytes()).unwrap();
        }
        let read = |name| fs::read_to_string(folder.path().join("a").join(name)).unwrap();
        assert_eq!(["report.txt", "report.1.txt", "report.2.txt"].map(read), ["first", "second", "third"]);
    }
}
