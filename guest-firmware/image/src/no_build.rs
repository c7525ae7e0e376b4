//! Takes the builder's place where the guest's programs cannot be compiled. Images are imported there.

use crate::error::{Error, Result};
use crate::{BuildOptions, Dependencies, Image, Installed, Progress, Store};

#[doc(hidden)]
pub static VMM: Option<&[u8]> = None;

pub fn cached_default(_: &Store) -> Option<Image> {
    None
}

pub fn default_image(_: &Store, _: &mut dyn FnMut(Progress)) -> Result<Image> {
    Err(Error::CannotBuildHere)
}

pub fn make_default(_: &Store, _: &Image) -> Result<()> {
    Err(Error::NotDefault)
}

pub fn dependencies(
    _: &Store,
    _: &Image,
    _: &Dependencies,
    _: &mut dyn FnMut(Progress),
) -> Result<Vec<(String, Installed)>> {
    Err(Error::Recipe("packages are laid out on x86-64 Linux only; run this there, or put them in an image".into()))
}

pub fn image(_: &Store, _: &BuildOptions, _: &mut dyn FnMut(Progress)) -> Result<Image> {
    Err(Error::CannotBuildHere)
}
