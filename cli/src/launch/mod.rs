//! Commands about images and the machines that launch them.

mod doctor;
mod image;
mod measure;
mod progress;

use std::process::ExitCode;

use cloister_image::{DEFAULT, Dependencies, Image, Installed, Store};

use self::progress::Spinner;
use crate::places;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Build guest images, look inside them, and move them between machines
    #[command(subcommand)]
    Image(image::Command),
    /// Predict the measurement of a launch, offline
    Measure(measure::Arguments),
    /// Show what this machine can do, and the fix for what it cannot
    Doctor(doctor::Arguments),
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Image(command) => command.run().map(|()| ExitCode::SUCCESS),
            Self::Measure(arguments) => measure::run(arguments).map(|()| ExitCode::SUCCESS),
            Self::Doctor(arguments) => Ok(doctor::run(&arguments)),
        }
    }
}

/// The files of a project's packages. Unless they are in the cache, there is progress on standard error.
pub fn dependencies(image: &str, wanted: &Dependencies) -> anyhow::Result<Vec<(String, Installed)>> {
    let (image, mut spinner) = (find_image(image)?, Spinner::default());
    spinner.work = Some(format!("Installing {}", crate::files::shown(&wanted.file)));
    Ok(Store::open(places::cache()?)?.dependencies(&image, wanted, |progress| spinner.show(progress))?)
}

/// The image with this name or digest. The default image is built if need be, with progress on standard error.
pub fn find_image(name: &str) -> anyhow::Result<Image> {
    let store = Store::open(places::cache()?)?;
    if name != DEFAULT {
        return Ok(store.find(name)?);
    }
    let mut spinner = Spinner::default();
    Ok(store.default_image(|progress| spinner.show(progress))?)
}
