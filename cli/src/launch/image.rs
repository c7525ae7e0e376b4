use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use cloister_attestation::Tee;
use cloister_image::{BuildOptions, DEFAULT, Image, ImageDigest, LaunchPlan, Lock, Part, Recipe, Shape, Store};
use serde_json::json;

use super::progress::Spinner;
use super::{find_image, measure};
use crate::files::{Readers, replace};
use crate::places;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Build an image from Debian's newest packages, a recipe or a lock file, and print its digest
    Build(Build),
    /// List the images in the cache
    List {
        #[arg(long)]
        json: bool,
    },
    /// Check an image, and show what is measured
    Inspect(Inspect),
    /// Write an image to one file, and print its digest
    Export {
        /// Where to write it; `-` is standard output
        file: PathBuf,
        #[arg(long, value_name = "NAME", default_value = DEFAULT)]
        image: String,
    },
    /// Check an exported image, put it in the cache, and print its digest
    Import {
        /// `-` is standard input
        file: PathBuf,
        /// Refuse any image but this one
        #[arg(long)]
        digest: Option<ImageDigest>,
        /// A name to use in place of the digest. A release's own image can be named `default`
        #[arg(long)]
        name: Option<String>,
    },
}

#[derive(clap::Args)]
pub struct Build {
    /// A TOML file with a `name`, and `debian`, `pip` and `npm` lists or an `oci` archive
    recipe: Option<PathBuf>,
    /// Use exactly the packages in this lock file
    #[arg(long, value_name = "FILE")]
    lock: Option<PathBuf>,
    /// Also write the image's lock file here
    #[arg(long, value_name = "FILE")]
    write_lock: Option<PathBuf>,
    /// Store it under this name, and leave the default image as it is [default: the recipe's]
    #[arg(long)]
    name: Option<String>,
    /// A Debian mirror [default: mmdebstrap's]
    #[arg(long, value_name = "URL")]
    mirror: Option<String>,
    /// Its security archive [default: the mirror's URL with -security appended]
    #[arg(long, value_name = "URL")]
    security_mirror: Option<String>,
    /// Debian's archive keys [default: those of the debian-archive-keyring package]
    #[arg(long, value_name = "FILE")]
    keyring: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct Inspect {
    /// A name or digest
    #[arg(default_value = DEFAULT)]
    image: String,
    /// The vCPUs to predict the measurements for
    #[arg(long, value_name = "N", default_value_t = 1)]
    vcpus: u32,
    #[arg(long)]
    json: bool,
    /// Print its files, packages and crates as CycloneDX
    #[arg(long, conflicts_with = "json")]
    cyclonedx: bool,
}

impl Command {
    pub fn run(self) -> Result<()> {
        let store = Store::open(places::cache()?)?;
        match self {
            Self::Build(arguments) => build(&store, arguments),
            Self::List { json } => list(&store, json),
            Self::Inspect(arguments) => inspect(&arguments),
            Self::Export { file, image } => export(&find_image(&image)?, &file),
            Self::Import { file, digest, name } => import(&store, &file, digest, name.as_deref()),
        }
    }
}

fn build(store: &Store, arguments: Build) -> Result<()> {
    let mut options = BuildOptions::default();
    options.lock = arguments.lock.as_deref().map(Lock::read).transpose()?;
    options.recipe = arguments.recipe.as_deref().map(Recipe::read).transpose()?;
    options.name = arguments.name.or_else(|| options.recipe.as_ref()?.name.clone());
    options.mirror = arguments.mirror;
    options.security_mirror = arguments.security_mirror;
    options.keyring = arguments.keyring;
    let mut spinner = Spinner::default();
    let image = store.build(&options, move |progress| spinner.show(progress))?;
    let scripts = image.lock()?.scripts_not_run.join(", ");
    if !scripts.is_empty() {
        eprintln!("These Debian packages have install scripts, which were not run: {}", scripts.escape_debug());
    }
    let mut lock = image.path(Part::Lock);
    if let Some(copy) = arguments.write_lock {
        fs::copy(&lock, &copy).with_context(|| format!("cannot write {}", copy.display()))?;
        lock = copy;
    }
    eprintln!("Lock file: {}", lock.display());
    println!("{}", image.digest());
    Ok(())
}

fn list(store: &Store, json: bool) -> Result<()> {
    let images = store.list()?;
    if json {
        let images = images.iter().map(|(image, names)| json!({ "digest": image.digest(), "names": names }));
        println!("{}", json!({ "images": images.collect::<Vec<_>>() }));
    } else if images.is_empty() {
        eprintln!("There are no images yet. `cloister image build` makes one, and so does the first run.");
    } else {
        images
            .iter()
            .for_each(|(image, names)| println!("{}", format!("{}  {}", image.digest(), names.join(" ")).trim_end()));
    }
    Ok(())
}

fn inspect(arguments: &Inspect) -> Result<()> {
    let image = find_image(&arguments.image)?;
    image.verify()?;
    if arguments.cyclonedx {
        println!("{:#}", image.cyclonedx()?);
        return Ok(());
    }
    let shape = Shape { vcpus: arguments.vcpus, ..Shape::default() };
    let measure = |tee| LaunchPlan::new(image.clone(), shape, tee).measurement();
    let (snp, tdx, lock, command_line) = (measure(Tee::Snp)?, measure(Tee::Tdx)?, image.lock()?, image.command_line()?);
    if arguments.json {
        let file = |part: Part| {
            let details =
                json!({ "sha256": image.recorded(part), "path": image.path(part), "measured": measured(part) });
            (part.file_name().to_owned(), details)
        };
        let report = json!({
            "digest": image.digest(),
            "files": serde_json::Map::from_iter(Part::ALL.map(file)),
            "cmdline": command_line,
            "vcpus": arguments.vcpus,
            "snp": measure::as_json(&snp),
            "tdx": measure::as_json(&tdx),
            "lock": lock,
        });
        println!("{report}");
        return Ok(());
    }
    // An imported image's words are a stranger's.
    let (suite, kernel) = (lock.suite.escape_debug(), lock.kernel.version.escape_debug());
    println!("Image {}\nDebian {suite}: Linux {kernel}\nRoot: {}\n", image.digest(), lock.summary());
    for part in Part::ALL {
        let kib = image.path(part).metadata()?.len().div_ceil(1024);
        println!("{:<10}  {kib:>6} KiB  {:.16}  {}", part.file_name(), image.recorded(part), measured(part));
    }
    println!("\nCommand line:\n{}", command_line.escape_debug());
    println!("\nMeasurements with --vcpus {}:\n{snp}\n{tdx}", arguments.vcpus);
    Ok(())
}

fn measured(part: Part) -> &'static str {
    match part {
        Part::Firmware => "by the hardware: launch digest, MRTD",
        Part::Kernel => "through the firmware: hash table, RTMR1",
        Part::Initrd | Part::CommandLine => "through the firmware: hash table, RTMR2",
        Part::Root => "through the command line: dm-verity",
        Part::Supervisor => "as /init in the initrd",
        _ => "not measured: it describes the others",
    }
}

fn export(image: &Image, path: &Path) -> Result<()> {
    if path == "-" {
        ensure!(!io::stdout().is_terminal(), "an image is not text; name a file, or pipe the output");
        image.export(BufWriter::new(io::stdout().lock()))?;
        eprintln!("{}", image.digest());
        return Ok(());
    }
    replace(path, Readers::AsBefore, |file| Ok(image.export(file)?))?;
    println!("{}", image.digest());
    Ok(())
}

fn import(store: &Store, path: &Path, digest: Option<ImageDigest>, name: Option<&str>) -> Result<()> {
    let image = if path == "-" {
        store.import(io::stdin().lock(), digest)?
    } else {
        let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
        store.import(BufReader::new(file), digest)?
    };
    name.map(|name| store.set_name(name, &image)).transpose()?;
    println!("{}", image.digest());
    Ok(())
}
