//! The cache of images:
//!
//! ```text
//! images/DIGEST/   manifest.json and the parts
//! names/NAME       a digest
//! roots/SHA256/    an unpacked root, for the process backend
//! packages/        Debian's, pip's and npm's packages, and the layers made from them, by hash
//! dependencies/    for projects: what each dependency file was pinned to, and the hash of the layer for those pins
//! bases/KEY/       what was made from one lock file: kernel, modules and root
//! defaults/        the default lock file, and the image that each build of Cloister made from it
//! staging/         unfinished work; everything else appears by one rename
//! ```

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::{fmt, path};

use tempfile::TempDir;

use crate::error::{Context, Error, Result};
use crate::image::{MANIFEST, Manifest};
use crate::{FileDigest, Image, ImageDigest, Lock, Recipe, build, files};

/// The name of the image that this build of Cloister makes by itself.
pub const DEFAULT: &str = "default";
const SHORTEST_PREFIX: usize = 8;

#[derive(Clone, Debug)]
pub struct Store {
    folder: PathBuf,
}

/// How to build an image. The default takes the newest packages from the bootstrap tool's mirror.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct BuildOptions {
    /// What to add to the root, or to put in its place.
    pub recipe: Option<Recipe>,
    /// Use exactly these packages.
    pub lock: Option<Lock>,
    /// Store the image under this name and leave the default image as it is.
    pub name: Option<String>,
    pub mirror: Option<String>,
    /// Where security updates come from; beside a named mirror, its URL with `-security` appended.
    pub security_mirror: Option<String>,
    /// Debian's archive keys, when the system's are too old.
    pub keyring: Option<PathBuf>,
}

/// What a build is doing. `total` is zero for a step that has no parts to count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    pub step: &'static str,
    pub done: usize,
    pub total: usize,
}

/// The right to change the store, and a folder to prepare the change in.
pub(crate) struct Staging {
    folder: TempDir,
    _lock: File,
}

impl Store {
    pub fn open(cache: impl AsRef<Path>) -> Result<Self> {
        let folder = path::absolute(&cache).cannot("find", cache.as_ref())?;
        files::create_folder(&folder)?;
        Ok(Self { folder })
    }

    /// The image of this build of Cloister, which is built now if it has to be.
    pub fn default_image(&self, mut progress: impl FnMut(Progress)) -> Result<Image> {
        build::default_image(self, &mut progress)
    }

    pub fn build(&self, options: &BuildOptions, mut progress: impl FnMut(Progress)) -> Result<Image> {
        options.name.as_deref().map(check_name).transpose()?;
        // The default image is what every run gets unasked, so nothing of a user's own may become it.
        if options.name.is_none() && (options.recipe.is_some() || options.lock.as_ref().is_some_and(Lock::is_custom)) {
            return Err(Error::Unnamed);
        }
        let image = build::image(self, options, &mut progress)?;
        if let Some(name) = &options.name {
            self.set_name(name, &image)?;
        }
        Ok(image)
    }

    /// Finds an image by its name, its digest, or eight or more digits from the start of that. Builds nothing.
    pub fn find(&self, wanted: &str) -> Result<Image> {
        let wanted = wanted.trim();
        let not_found = || Error::NotFound(wanted.escape_debug().to_string());
        let digits = wanted.strip_prefix("sha256:").unwrap_or(wanted).to_ascii_lowercase();
        if wanted == DEFAULT {
            build::cached_default(self).ok_or_else(not_found)
        } else if reads_as_digest(&digits) {
            let mut matching = self.digests()?.into_iter().filter(|digest| digest.to_string().starts_with(&digits));
            match (matching.next(), matching.next()) {
                (Some(digest), None) => self.get(digest),
                (Some(_), Some(_)) => Err(Error::Ambiguous(digits)),
                (None, _) => Err(not_found()),
            }
        } else {
            check_name(wanted).ok().and_then(|()| self.follow(&self.path("names").join(wanted))).ok_or_else(not_found)
        }
    }

    pub fn get(&self, digest: ImageDigest) -> Result<Image> {
        Image::open(self, digest)
    }

    /// Every image, with its names.
    pub fn list(&self) -> Result<Vec<(Image, Vec<String>)>> {
        let mut names: Vec<_> = build::cached_default(self).map(|image| (image, DEFAULT.into())).into_iter().collect();
        for path in files::entries(&self.path("names"))? {
            names.extend(self.follow(&path).map(|image| (image, files::name(&path).to_owned())));
        }
        let names_of =
            |digest| names.iter().filter(|(image, _)| image.digest() == digest).map(|(_, name)| name.clone()).collect();
        self.digests()?.into_iter().map(|digest| Ok((self.get(digest)?, names_of(digest)))).collect()
    }

    /// [`DEFAULT`] can name only an image that this Cloister could have built as its default.
    pub fn set_name(&self, name: &str, image: &Image) -> Result<()> {
        if name == DEFAULT {
            return build::make_default(self, image);
        }
        check_name(name)?;
        files::replace(&self.path("names").join(name), image.digest().to_string().as_bytes())
    }

    /// Moves an image whose files were changed to the digest that they have now. For showing what a peer makes of it.
    #[doc(hidden)]
    pub fn adopt_changed(&self, image: Image) -> Result<Image> {
        Manifest::write(image.folder())?;
        self.add(image.folder())
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    pub(crate) fn image_folder(&self, digest: ImageDigest) -> PathBuf {
        self.path("images").join(digest.to_string())
    }

    /// The image whose digest a file holds.
    pub(crate) fn follow(&self, pointer: &Path) -> Option<Image> {
        self.get(fs::read_to_string(pointer).ok()?.parse().ok()?).ok()
    }

    pub(crate) fn stage(&self, progress: &mut dyn FnMut(Progress)) -> Result<Staging> {
        let lock = files::lock(&self.path("lock"), || progress(Progress::step("waiting for another build")))?;
        let staging = self.path("staging");
        // Whatever is here was left by an interrupted process. It is in nobody's way if it cannot be removed.
        let _ = fs::remove_dir_all(&staging);
        files::create_folder(&staging)?;
        Ok(Staging { folder: TempDir::new_in(&staging).cannot("write to", &staging)?, _lock: lock })
    }

    /// Stores a staged folder that holds a manifest and its parts. An intact copy that may be in use stays in place.
    pub(crate) fn add(&self, staged: &Path) -> Result<Image> {
        let digest = ImageDigest(FileDigest::of_file(&staged.join(MANIFEST))?);
        if self.get(digest).and_then(|image| image.verify()).is_err() {
            files::publish(staged, &self.image_folder(digest))?;
        }
        self.get(digest)
    }

    fn digests(&self) -> Result<Vec<ImageDigest>> {
        Ok(files::entries(&self.path("images"))?.iter().filter_map(|path| files::name(path).parse().ok()).collect())
    }
}

impl Staging {
    /// Makes an empty folder that is removed with the rest unless it is moved away.
    pub fn folder(&self, name: &str) -> Result<PathBuf> {
        let path = self.folder.path().join(name);
        files::create_folder(&path).map(|()| path)
    }
}

impl Progress {
    pub(crate) fn step(step: &'static str) -> Self {
        Self { step, done: 0, total: 0 }
    }
}

impl fmt::Display for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self { step, total: 0, .. } => f.write_str(step),
            Self { step, done, total } => write!(f, "{step} ({done} of {total})"),
        }
    }
}

fn reads_as_digest(text: &str) -> bool {
    text.len() >= SHORTEST_PREFIX && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

pub(crate) fn check_name(name: &str) -> Result<()> {
    let plain = name.len() <= 64
        && name.starts_with(|first: char| first.is_ascii_lowercase())
        && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_' | b'.'));
    match plain && name != DEFAULT && !reads_as_digest(name) {
        true => Ok(()),
        false => Err(Error::BadName(name.escape_debug().to_string())),
    }
}
