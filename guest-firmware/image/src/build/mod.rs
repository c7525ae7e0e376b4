//! Joins an image's kernel and root to the firmware and supervisor that are embedded in this program.

mod alternatives;
mod base;
mod compression;
mod debian;
mod kept;
mod kernel;
mod layer;
mod npm;
mod oci;
mod pip;
mod project;
mod python;
mod root;
mod sources;
mod tool;
mod tree;
mod verity;

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use self::base::Base;
use self::kept::Kept;
pub use self::project::dependencies;
use self::sources::Sources;
use self::verity::Verity;
use crate::error::{Context, Error, Result};
use crate::image::Manifest;
use crate::store::Staging;
use crate::{BuildOptions, FileDigest, Image, Initrd, Lock, Part, Progress, Store, files};

pub static FIRMWARE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/firmware"));
/// The program of the `kvm` backend. It is no part of an image, but is compiled as the supervisor is.
#[doc(hidden)]
pub static VMM: Option<&[u8]> = Some(include_bytes!(concat!(env!("OUT_DIR"), "/vmm")));
static SUPERVISOR: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/supervisor"));
static CRATES: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/crates"));

/// docs/images.md gives the reason for each.
const KERNEL_OPTIONS: &[&str] = &[
    "console=null",
    "8250.nr_uarts=1",
    "initcall_blacklist=acpi_init",
    "panic=-1",
    "oops=panic",
    "reboot=pci",
    "random.trust_cpu=on",
    "random.trust_bootloader=off",
    "ia32_emulation=0",
    "lsm=landlock,lockdown",
    "no_timer_check",
];

pub fn cached_default(store: &Store) -> Option<Image> {
    store.follow(&default_pointer(store, &fs::read(default_lock(store)).ok()?))
}

pub fn default_image(store: &Store, progress: &mut dyn FnMut(Progress)) -> Result<Image> {
    if let Some(image) = cached_default(store) {
        return Ok(image);
    }
    let staging = store.stage(progress)?;
    if let Some(built_meanwhile) = cached_default(store) {
        return Ok(built_meanwhile);
    }
    let options = BuildOptions { lock: Lock::read(&default_lock(store)).ok(), ..BuildOptions::default() };
    build(store, &staging, &options, progress)
}

pub fn image(store: &Store, options: &BuildOptions, progress: &mut dyn FnMut(Progress)) -> Result<Image> {
    build(store, &store.stage(progress)?, options, progress)
}

fn build(
    store: &Store,
    staging: &Staging,
    options: &BuildOptions,
    progress: &mut dyn FnMut(Progress),
) -> Result<Image> {
    let kept = Kept(store.path("packages"));
    let sources = Sources::open(options, staging, &kept)?;
    let lock = sources.lock(progress)?;
    let base = Base::find_or_build(store, staging, &sources, &lock, progress)?;

    let folder = staging.folder("image")?;
    for name in [Part::Kernel, Part::Root].map(Part::file_name) {
        let (from, to) = (base.folder.join(name), folder.join(name));
        fs::hard_link(&from, &to).or_else(|_| fs::copy(&from, &to).map(drop)).cannot("copy", &from)?;
    }
    let lock = files::document(&lock);
    for (part, bytes) in [
        (Part::Firmware, FIRMWARE),
        (Part::Initrd, &initrd(&base)?),
        (Part::CommandLine, command_line(&base.verity).as_bytes()),
        (Part::Supervisor, SUPERVISOR),
        (Part::Lock, &lock),
        (Part::Crates, CRATES),
    ] {
        part.create_in(&folder)?.write_all(bytes).cannot("write to", &folder)?;
    }
    Manifest::write(&folder)?;
    let image = store.add(&folder)?;
    if options.name.is_none() {
        make_default(store, &image)?;
    }
    Ok(image)
}

/// Only what this Cloister could have built as the default may become it.
pub fn make_default(store: &Store, image: &Image) -> Result<()> {
    let (lock, has) = (image.lock()?, |part, bytes| image.recorded(part) == FileDigest::of(bytes));
    if lock.is_custom() || !has(Part::Firmware, FIRMWARE) || !has(Part::Supervisor, SUPERVISOR) {
        return Err(Error::NotDefault);
    }
    let lock = files::document(&lock);
    files::replace(&default_pointer(store, &lock), image.digest().to_string().as_bytes())?;
    files::replace(&default_lock(store), &lock)
}

fn initrd(base: &Base) -> Result<Vec<u8>> {
    let mut initrd = Initrd::new(SUPERVISOR);
    for path in base.modules()? {
        let inside = path.strip_prefix(&base.folder).unwrap_or(&path).to_string_lossy();
        match path.is_dir() {
            true => initrd.folder(&inside),
            false => initrd.file(&inside, &fs::read(&path).cannot("read", &path)?),
        }
    }
    Ok(initrd.finish())
}

fn command_line(Verity { root_hash, data_blocks }: &Verity) -> String {
    format!("{} cloister.root={root_hash}:{data_blocks}", KERNEL_OPTIONS.join(" "))
}

fn default_lock(store: &Store) -> PathBuf {
    store.path("defaults").join(concat!(env!("RECIPE_ID"), ".json"))
}

/// Named after everything that goes into the default image, without hashing megabytes at each start.
fn default_pointer(store: &Store, lock: &[u8]) -> PathBuf {
    let inputs = [concat!(env!("RECIPE_ID"), env!("GUEST_ID")).as_bytes(), lock].concat();
    store.path("defaults").join(FileDigest::of(&inputs).to_string())
}
