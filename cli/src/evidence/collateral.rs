//! `cloister collateral`, and the options that say where collateral comes from.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use cloister_attestation::{Evidence, decode_text};
use cloister_verifier::collateral::{Collateral, MAX_BUNDLE_BYTES, Problem, Settings};

use super::cases::Cases;
use crate::files::{read, shown, write};
use crate::interrupt::runtime;
use crate::places;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Fetch what the given evidence needs, and refresh what the cache already holds
    Fetch {
        /// Evidence, as for `cloister verify`
        #[arg(value_name = "PATH")]
        paths: Vec<PathBuf>,
        #[command(flatten)]
        sources: Sources,
    },
    /// Show what the cache holds, and until when it is valid
    List,
    /// Write the cache to one file, for a site with no network
    Export {
        /// Or `-` for standard output
        file: PathBuf,
    },
    /// Add an exported file to the cache, after checking the vendors' signatures in it
    Import {
        /// Or `-` for standard input
        file: PathBuf,
    },
}

#[derive(clap::Args)]
#[command(next_help_heading = "Collateral (HTTPS_PROXY and NO_PROXY also apply)")]
pub struct Sources {
    /// A mirror of AMD's key distribution service
    #[arg(long, value_name = "URL", env = "CLOISTER_KDS_URL", hide_env_values = true)]
    kds_url: Option<String>,
    /// A PCCS, in place of Intel's service
    #[arg(long, value_name = "URL", env = "CLOISTER_PCCS_URL", hide_env_values = true)]
    pccs_url: Option<String>,
    /// PEM certificates to trust for TLS to those services or a proxy, beside the system's
    #[arg(long, value_name = "FILE", env = "CLOISTER_COLLATERAL_CA")]
    collateral_ca: Option<PathBuf>,
    /// Ask Intel for its early TCB evaluation, which is stricter than the standard one
    #[arg(long)]
    early_updates: bool,
}

impl Sources {
    pub fn settings(&self) -> Result<Settings> {
        let mut settings = cache()?;
        let given = |url: &Option<String>| url.clone().filter(|url| !url.is_empty());
        (settings.amd_url, settings.intel_url) = (given(&self.kds_url), given(&self.pccs_url));
        settings.early_updates = self.early_updates;
        if let Some(path) = &self.collateral_ca {
            let bytes = read(path, 4 << 20)?;
            let pem = decode_text(&bytes).filter(|text| text.contains("-----BEGIN CERTIFICATE-----"));
            let pem = pem.with_context(|| format!("{} holds no PEM certificate; convert it to PEM", shown(path)))?;
            settings.extra_cas = pem.as_bytes().into();
        }
        Ok(settings)
    }
}

impl Command {
    pub fn run(self) -> Result<ExitCode> {
        match self {
            Self::Fetch { paths, sources } => return fetch(&paths, &Collateral::new(sources.settings()?)),
            Self::List => {
                for entry in Collateral::new(cache()?).entries()? {
                    writeln!(io::stdout(), "{}  {}  {}", entry.validity.until, entry.wanted, entry.wanted.path())?;
                }
            }
            Self::Export { file } => {
                let collateral = Collateral::new(cache()?);
                let count = collateral.entries()?.len();
                ensure!(count > 0, "the cache is empty; fill it with `cloister collateral fetch EVIDENCE`");
                let bundle = collateral.export()?;
                if file == *"-" {
                    io::stdout().write_all(&bundle)?
                } else {
                    write(&file, &bundle)?
                }
                eprintln!("cloister: exported {count} items");
            }
            Self::Import { file } => {
                let bundle = read(&file, MAX_BUNDLE_BYTES)?;
                let imported = Collateral::new(cache()?).import(&bundle).with_context(|| shown(&file))?;
                println!("imported {} items; {} were older than the cache's", imported.kept, imported.superseded);
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn cache() -> Result<Settings> {
    Ok(Settings::new(places::collateral()?))
}

fn fetch(paths: &[PathBuf], collateral: &Collateral) -> Result<ExitCode> {
    let (runtime, now) = (runtime()?, SystemTime::now().into());
    let mut problems: Vec<Problem> = runtime.block_on(collateral.refresh(now))?;
    let cases = Cases::find(paths, false)?;
    for case in (0..cases.count()).filter(|_| !paths.is_empty()) {
        eprintln!("cloister: {} of {}: {}", case + 1, cases.count(), cases.name(case));
        let parts: Vec<_> = match cases.load(case) {
            Ok(loaded) => loaded.parts.into_iter().map(|part| part.bytes).collect(),
            Err(unreadable) => bail!(unreadable.message),
        };
        ensure!(Evidence::from_parts(&parts)?.has_report(), "{} holds no report or quote", cases.name(case));
        problems.extend(runtime.block_on(collateral.complete(parts, now)).problems);
    }
    problems.iter().for_each(|problem| eprintln!("cloister: {problem}"));
    println!("the cache holds {} items", collateral.entries()?.len());
    Ok(ExitCode::from(u8::from(!problems.is_empty())))
}
