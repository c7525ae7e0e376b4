//! A private tree for the agent to change, and the patch of what it did. The tree itself is only ever read.

mod git;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};

use cloister_identity::frame;
use cloister_policies::Tag;
use cloister_protocol::RelativePath;
use cloister_protocol::owner::Place;
use cloister_protocol::workload::Entry;
use cloister_protocol::workspace::{FOLDER, GENERATED, Listing, is_compared};
use walkdir::WalkDir;

use self::git::Git;
use crate::{Item, ProgramError, program};

/// Files and links, each with git's mode for it and its bytes.
type Files<'a> = BTreeMap<RelativePath, (u32, &'a [u8])>;

const LINK: u32 = 0o120_000;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum WorkspaceError {
    #[error(transparent)]
    Unreadable(#[from] ProgramError),
    #[error("a workspace needs git on this machine, to read its ignore rules and to write its patch; install git")]
    NoGit,
    #[error("git failed on the workspace: {0}")]
    Git(String),
    #[error("cannot handle the workspace: {0}")]
    Io(#[from] io::Error),
}

#[non_exhaustive]
pub struct Patch {
    /// For `git apply`. Empty if nothing has changed.
    pub text: Vec<u8>,
    pub files: usize,
    /// Binary files and links, which a reader of the patch could not judge or could miss.
    pub obscure: Vec<RelativePath>,
    /// What could not come back.
    pub skipped: u32,
}

/// All of `folder` with its `.git`, but for what git ignores, what is generated, and the paths in `except`.
pub fn read(folder: &Path, tag: Tag, except: &[&Path], max_bytes: u64) -> Result<Item, WorkspaceError> {
    let (git, mut ignored) = (Git::new()?, BTreeSet::new());
    let is_generated = |path: &Path| GENERATED.iter().any(|name| path.ends_with(name));
    // git does not look into submodules and other repositories below a folder.
    let mut walk = WalkDir::new(folder).into_iter();
    while let Some(found) = walk.next() {
        let Some(found) = found.ok().filter(|found| found.depth() == 0 || found.file_type().is_dir()) else { continue };
        let inside = found.path().strip_prefix(folder).unwrap_or(found.path());
        if is_generated(inside) || inside.ends_with(".git") || ignored.contains(inside) {
            walk.skip_current_dir();
        } else if found.depth() == 0 || found.path().join(".git").exists() {
            ignored.extend(git.ignored_in(found.path())?.iter().map(|path| inside.join(path)));
        }
    }
    let except: Vec<_> = except.iter().map(PathBuf::from).collect();
    let tree = program::walk(folder, &except, &|path| is_generated(path) || ignored.contains(path), max_bytes)?;
    let (entries, contents): (Vec<_>, Vec<_>) = tree.into_iter().unzip();
    let mut bytes = Vec::new();
    frame::write_blocking(&mut bytes, &Listing { entries, ..Listing::default() })?;
    contents.into_iter().for_each(|file| bytes.extend(file));
    Ok(Item { name: program::relative(Path::new(FOLDER))?, tag, place: Place::Workspace, bytes })
}

/// `sent` is what [`read`] gave for `folder`, and `returned` all that came back for
/// [`Sink::Workspace`](cloister_protocol::owner::Sink::Workspace).
pub fn patch(folder: &Path, sent: &Item, returned: &[u8]) -> Result<Patch, WorkspaceError> {
    let (git, (mut sent_bytes, mut returned)) = (Git::new()?, (&sent.bytes[..], returned));
    let (sent, changes): (Listing, Listing) =
        (frame::read_blocking(&mut sent_bytes)?, frame::read_blocking(&mut returned)?);
    let (mut before, mut after) = (files(&sent, sent_bytes)?, files(&changes, returned)?);

    // git answers no question about a path below a link, where the agent may have made a folder.
    let link_above = |path: &RelativePath| {
        let mut folders = path.as_str().match_indices('/').map(|(end, _)| &path.as_str()[..end]);
        folders.find(|it| folder.join(it).is_symlink()).and_then(|it| RelativePath::try_from(it.to_owned()).ok())
    };
    let mut new = Vec::new();
    after.retain(|path, _| match link_above(path) {
        // A link that was not sent is ignored, and so is all below it.
        Some(link) => before.contains_key(&link),
        None => {
            new.extend(Some(path).filter(|path| !before.contains_key(*path)).cloned());
            true
        }
    });
    let ignored = git.would_ignore(folder, new.iter())?;
    after.retain(|path, _| !ignored.contains(Path::new(path.as_str())));

    let mut touched: Vec<_> = after.keys().chain(&changes.removed).collect();
    touched.sort();
    before.retain(|path, _| touched.binary_search(&path).is_ok());
    let was_binary = |path| before.get(path).is_some_and(|(_, bytes)| bytes.contains(&0));
    let obscure = after.iter().filter(|(path, (mode, bytes))| *mode == LINK || bytes.contains(&0) || was_binary(*path));
    let obscure = obscure.map(|(path, _)| path.clone()).collect();
    Ok(Patch { text: git.diff(&before, &after)?, obscure, files: touched.len(), skipped: changes.skipped })
}

fn files<'a>(listing: &'a Listing, mut bytes: &'a [u8]) -> io::Result<Files<'a>> {
    let mut files = Files::new();
    for entry in &listing.entries {
        let file = match entry {
            Entry::Folder { .. } => continue,
            Entry::Link { target, .. } => (LINK, target.as_bytes()),
            Entry::File { size, executable, .. } => {
                let own = bytes.split_off(..*size as usize).ok_or(io::ErrorKind::UnexpectedEof)?;
                (if *executable { 0o100_755 } else { 0o100_644 }, own)
            }
        };
        if is_compared(entry.path()) {
            files.insert(entry.path().clone(), file);
        }
    }
    Ok(files)
}
