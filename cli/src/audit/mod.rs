//! `cloister audit`.

mod print;
mod verify;

use std::io::BufWriter;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use cloister_identity::Did;
use cloister_policies::{Address, Tag};

use crate::owner::{self, LOCAL};
use crate::places;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write all that the ledger holds as one bundle
    Export { file: PathBuf },
    /// Check a bundle, with no network, and show what each run did
    Verify(verify::Arguments),
    /// Show the pseudonym under which a run would have logged a URL's origin or a tag
    Pseudonym {
        /// The run's sandbox, as `audit verify` shows it
        sandbox: Did,
        #[arg(value_name = "URL|TAG")]
        guess: String,
    },
    /// Destroy the key of a run's pseudonyms, for good. The ledger still verifies
    Erase {
        /// The run's sandbox, as `audit verify` shows it
        sandbox: Did,
    },
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let verifier = || owner::verifier(&places::home()?);
        let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build();
        match self {
            Self::Verify(arguments) => return verify::run(&arguments),
            Self::Export { file } => {
                let verifier = verifier()?;
                let entries = replace(&file, |bundle| Ok(verifier.export(LOCAL, bundle)?))?;
                eprintln!("Wrote {entries} entries to {}, signed by {}", file.display(), verifier.did());
            }
            Self::Pseudonym { sandbox, guess } => {
                let key = runtime()?.block_on(verifier()?.pseudonym_key(LOCAL, sandbox))?;
                let key = key.context("this run's key has been erased")?;
                let is_url = guess.contains("://");
                println!(
                    "{}",
                    if is_url {
                        key.origin(guess.parse::<Address>()?.origin())
                    } else {
                        key.tag(&guess.parse::<Tag>()?)
                    }
                );
            }
            Self::Erase { sandbox } => {
                runtime()?.block_on(verifier()?.erase_pseudonym_key(LOCAL, sandbox))?;
                eprintln!("Erased the key. Backups of the verifier's database still hold it.");
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// `path` gets the whole of what `write` writes, or stays as it was.
fn replace<T>(
    path: &Path,
    write: impl FnOnce(&mut BufWriter<&std::fs::File>) -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    let cannot_write = || format!("cannot write {}", path.display());
    let absolute = std::path::absolute(path).with_context(cannot_write)?;
    let file = tempfile::NamedTempFile::new_in(absolute.parent().unwrap_or(&absolute)).with_context(cannot_write)?;
    let mut writer = BufWriter::new(file.as_file());
    let written = write(&mut writer)?;
    writer
        .into_inner()
        .map_err(|error| error.into_error())
        .and_then(|file| file.sync_all())
        .with_context(cannot_write)?;
    file.persist(path).map_err(|failed| failed.error).with_context(cannot_write)?;
    Ok(written)
}
