//! An image as one file: a tar archive of its manifest and then its parts, in a fixed order.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use crate::error::{Context, Error, Result};
use crate::image::{MANIFEST, Manifest};
use crate::{FileDigest, Image, ImageDigest, Part, Store, files};

const MAX_PART: u64 = 64 << 30;

impl Image {
    /// Writes the archive, which is the same bytes every time. A changed image is refused.
    pub fn export(&self, to: impl Write) -> Result<()> {
        self.verify()?;
        let mut archive = tar::Builder::new(to);
        for name in std::iter::once(MANIFEST).chain(Part::ALL.map(Part::file_name)) {
            let path = self.folder().join(name);
            let file = File::open(&path).cannot("read", &path)?;
            let mut header = tar::Header::new_gnu();
            header.set_size(file.metadata().cannot("read", &path)?.len());
            header.set_mode(0o644);
            archive.append_data(&mut header, name, file).cannot("export", &path)?;
        }
        archive.into_inner().and_then(|mut to| to.flush()).cannot("export", self.folder())
    }
}

impl Store {
    /// Stores an exported image if each part matches its manifest, and the manifest matches `expected`.
    pub fn import(&self, from: impl Read, expected: Option<ImageDigest>) -> Result<Image> {
        let staging = self.stage(&mut |_| {})?;
        let folder = staging.folder("image")?;
        let mut archive = tar::Archive::new(from);
        // Raw entries, so that no extension header is ever read into memory.
        let mut entries = archive.entries().map_err(unreadable)?.raw(true);
        let mut receive = |name: &str, limit, file: File| {
            let entry = entries.next().transpose().map_err(unreadable)?;
            let entry = entry
                .filter(|entry| *entry.path_bytes() == *name.as_bytes() && entry.header().entry_type().is_file())
                .ok_or_else(|| Error::BadArchive(format!("`{name}` is missing or out of place")))?;
            if entry.size() > limit {
                return Err(Error::BadArchive(format!("`{name}` is larger than {} MiB", limit >> 20)));
            }
            FileDigest::copying(entry, file).cannot("import", Path::new(name))
        };

        let manifest = File::create(folder.join(MANIFEST)).cannot("write to", &folder)?;
        let found = ImageDigest(receive(MANIFEST, files::MAX_DOCUMENT, manifest)?);
        if let Some(expected) = expected.filter(|&expected| expected != found) {
            return Err(Error::OtherImage { expected, found });
        }
        let manifest = Manifest::read(&folder).map_err(|error| match error {
            Error::Malformed { reason, .. } => Error::BadArchive(format!("its manifest is unreadable ({reason})")),
            Error::NewerFormat { found, .. } => Error::NewerFormat { path: "the archive".into(), found },
            other => other,
        })?;
        for part in Part::ALL {
            let name = part.file_name();
            if receive(name, MAX_PART, part.create_in(&folder)?)? != manifest.digest_of(part) {
                return Err(Error::BadArchive(format!("`{name}` is cut short or changed")));
            }
        }
        self.add(&folder)
    }
}

/// The tar library quotes the bytes that it could not parse, which are no use to anyone.
fn unreadable(error: io::Error) -> Error {
    Error::BadArchive(match error.raw_os_error() {
        Some(_) => error.to_string(),
        None => "it is cut short, compressed, or not a tar file".into(),
    })
}
