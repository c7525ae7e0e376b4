//! Takes the builder's place where the guest's programs cannot be compiled. Images are imported there.

use crate::error::{Error, Result};
use crate::{BuildOptions, Image, Progress, Store};

pub fn cached_default(_: &Store) -> Option<Image> {
    None
}

pub fn default_image(_: &Store, _: &mut dyn FnMut(Progress)) -> Result<Image> {
    Err(Error::CannotBuildHere)
}

pub fn image(_: &Store, _: &BuildOptions, _: &mut dyn FnMut(Progress)) -> Result<Image> {
    Err(Error::CannotBuildHere)
}
