use std::io;
use std::path::{Path, PathBuf};

use cloister_attestation::Tee;
use cloister_attestation::measure::MeasureError;

use crate::{FileDigest, ImageDigest};

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("cannot {action} {}", path.display())]
    Io { action: &'static str, path: PathBuf, source: io::Error },
    #[error("there is no image `{0}`; see `cloister image list`, or bring it here with `cloister image import`")]
    NotFound(String),
    #[error("more than one image starts with `{0}`; give more of the digest")]
    Ambiguous(String),
    #[error(
        "`{0}` cannot name an image; use up to 64 lower-case letters, digits, `-`, `_` and `.`, starting with a \
         letter, and neither `default` nor something that reads as a digest"
    )]
    BadName(String),
    #[error("the {file} of image {image} has changed since it was stored; build or import the image again")]
    Changed { image: ImageDigest, file: &'static str },
    #[error("the archive holds image {found}, not {expected}; export that image and import it again")]
    OtherImage { expected: ImageDigest, found: ImageDigest },
    #[error("this is not a whole image archive: {0}; make a new one with `cloister image export`")]
    BadArchive(String),
    #[error("{} is not {kind}: {reason}", path.display())]
    Malformed { path: PathBuf, kind: &'static str, reason: String },
    #[error("{} is in format {found}, and this version of Cloister reads format 1; upgrade Cloister", path.display())]
    NewerFormat { path: PathBuf, found: u64 },
    #[error("{0}")]
    BadShape(String),
    #[error(
        "firmware {} (SHA-256 {digest}) is not on your list for {tee}; screen it with `cloister firmware admit`",
        path.display()
    )]
    UnlistedFirmware { path: PathBuf, digest: FileDigest, tee: Tee },
    #[error("cannot measure this launch: {0}")]
    Unmeasurable(MeasureError),
    #[error("images are built on x86-64 Linux; run `cloister image export` there and `cloister image import` here")]
    CannotBuildHere,
    #[error("building an image needs {program}; install it with `sudo apt-get install {package}`")]
    Missing { program: String, package: &'static str },
    #[error("{program} failed:\n{output}")]
    Tool { program: String, output: String },
    #[error(
        "cannot get Debian's packages; check the network, or name a mirror with `cloister image build --mirror URL` \
         (a snapshot archive, if the lock file's versions have been superseded):\n{0}"
    )]
    Mirror(String),
    #[error("these packages do not make an image: {0}")]
    Recipe(String),
    #[error(
        "cannot get the pip packages; check their names and your pip configuration. Only wheels for the image's \
         Python are taken, since building a package would run its code here: for one that has none, use Debian's \
         python3-NAME, or make one with `pip wheel` and name its folder in PIP_FIND_LINKS:\n{0}"
    )]
    Pip(String),
    #[error("cannot get the npm packages; check their names and your npm configuration:\n{0}")]
    Npm(String),
    #[error(
        "the npm packages {0} have install scripts, and no package's code runs on the builder; if they work without \
         them, add `skip_scripts = {0}` to the recipe or to cloister.toml, and otherwise use Debian's packages or an OCI root"
    )]
    NeedsScripts(String),
    #[error(
        "{0} does not have the hash in the lock file; find out whether the lock file or the package has changed \
         before you make a new lock with --write-lock"
    )]
    NotLocked(String),
    #[error("cannot install the packages of {}: {reason}", path.display())]
    Dependencies { path: PathBuf, reason: String },
    #[error("cannot use {} as a root: {reason}", path.display())]
    BadOci { path: PathBuf, reason: String },
    #[error("the lock file is for other packages or another OCI image; make a new one with --write-lock, not --lock")]
    StaleLock,
    #[error("the lock file pins an OCI image; give the recipe that names its archive too")]
    NeedsArchive,
    #[error("an image of your own needs a name; put `name = \"...\"` in its recipe, or give --name")]
    Unnamed,
    #[error("only the plain image of this very release can be the default; give this one another --name")]
    NotDefault,
}

/// Says which file an I/O error was about.
pub(crate) trait Context<T> {
    fn cannot(self, action: &'static str, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn cannot(self, action: &'static str, path: &Path) -> Result<T> {
        self.map_err(|source| Error::Io { action, path: path.into(), source: source.into() })
    }
}
