//! Turns the paths on a command line into cases, each the evidence of one VM.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use cloister_attestation::{Evidence, MAX_EVIDENCE_BYTES, MAX_PARTS, Reason};

use crate::files::{read, shown};

const MAX_DEPTH: usize = 8;
const MAX_CASES: usize = 100_000;

pub struct Part {
    pub name: String,
    pub bytes: Vec<u8>,
}

/// The files that were named go into every case, and the folders say what the cases are.
pub struct Cases {
    named: Vec<Part>,
    folders: Vec<Vec<PathBuf>>,
}

/// A case that has been read.
pub struct Loaded {
    pub parts: Vec<Part>,
    /// A note for each file that was left out.
    pub ignored: Vec<String>,
}

/// Why a case could not be read.
pub struct Unreadable {
    pub code: &'static str,
    pub message: String,
}

impl Cases {
    pub fn find(paths: &[PathBuf], together: bool) -> Result<Self> {
        let (mut named, mut folders, mut bytes) = (Vec::new(), Vec::new(), 0);
        for path in paths {
            if path.is_dir() {
                descend(path, 0, &mut folders)?;
            } else if bytes <= MAX_EVIDENCE_BYTES {
                named.push(Part { name: shown(path), bytes: read(path, MAX_EVIDENCE_BYTES)? });
                bytes += named.last().map_or(0, |part| part.bytes.len());
            }
        }
        let folders = match folders.len() {
            2.. if !together => folders.into_iter().map(|folder| vec![folder]).collect(),
            _ => vec![folders],
        };
        Ok(Self { named, folders })
    }

    pub fn count(&self) -> usize {
        self.folders.len()
    }

    pub fn name(&self, case: usize) -> String {
        match &self.folders[case][..] {
            [] => self.named.iter().map(|part| part.name.as_str()).collect::<Vec<_>>().join(", "),
            folders => folders.iter().map(|folder| shown(folder)).collect::<Vec<_>>().join(", "),
        }
    }

    pub fn load(&self, case: usize) -> Result<Loaded, Unreadable> {
        let (mut evidence, mut loaded) = (Evidence::default(), Loaded { parts: Vec::new(), ignored: Vec::new() });
        let mut take = |part: Part, was_named: bool| {
            match evidence.add(&part.bytes) {
                // Not an error, since a host with no certificates gives an empty table.
                Ok(()) if part.bytes.is_empty() => loaded.ignored.push(format!("{} is empty", part.name)),
                Ok(()) => loaded.parts.push(part),
                Err(why) if why.reason() == Reason::UnrecognisedInput && !was_named => {
                    loaded.ignored.push(format!("{} is not evidence, and was left out", part.name));
                }
                Err(why) => return Err(Unreadable { code: why.code(), message: format!("{}: {why}", part.name) }),
            }
            Ok(())
        };
        for Part { name, bytes } in &self.named {
            take(Part { name: name.clone(), bytes: bytes.clone() }, true)?;
        }
        let unreadable = |error: anyhow::Error| Unreadable { code: "unreadable_file", message: format!("{error:#}") };
        for folder in &self.folders[case] {
            for file in list(folder).map_err(unreadable)?.0 {
                take(Part { name: shown(&file), bytes: read(&file, MAX_EVIDENCE_BYTES).map_err(unreadable)? }, false)?;
            }
        }
        Ok(loaded)
    }
}

/// A folder is a case, unless it has folders and no report of its own.
fn descend(folder: &Path, depth: usize, cases: &mut Vec<PathBuf>) -> Result<()> {
    ensure!(
        depth <= MAX_DEPTH,
        "{} lies more than {MAX_DEPTH} folders deep; name a folder nearer to it",
        shown(folder)
    );
    ensure!(cases.len() < MAX_CASES, "there are more than {MAX_CASES} cases; verify them in several calls");
    let (files, folders) = list(folder)?;
    let is_report = |file: &PathBuf| {
        let evidence = read(file, MAX_EVIDENCE_BYTES).ok().map(|bytes| Evidence::from_parts(&[bytes]));
        // A damaged report must be reported, not passed over.
        evidence.is_none_or(|it| it.map_or_else(|why| why.reason() != Reason::UnrecognisedInput, |it| it.has_report()))
    };
    if folders.is_empty() || files.iter().take(MAX_PARTS).any(is_report) {
        cases.push(folder.into());
        return Ok(());
    }
    folders.iter().try_for_each(|inner| descend(inner, depth + 1, cases))
}

/// The ordinary files and the folders in `folder`, sorted, without what file managers and archivers hide there.
fn list(folder: &Path) -> Result<(Vec<PathBuf>, Vec<PathBuf>)> {
    let (mut files, mut folders) = (Vec::new(), Vec::new());
    let context = || format!("cannot list {}", shown(folder));
    for entry in fs::read_dir(folder).with_context(context)? {
        let entry = entry.with_context(context)?;
        let (name, path) = (entry.file_name(), entry.path());
        if name.as_encoded_bytes().starts_with(b".") || name == "__MACOSX" {
            continue;
        }
        if path.is_dir() {
            folders.push(path);
        } else if path.is_file() || !path.exists() {
            files.push(path);
        }
    }
    files.sort();
    folders.sort();
    Ok((files, folders))
}
