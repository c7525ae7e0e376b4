//! `cloister audit`.

mod content;
mod html;
mod person;
mod print;
mod query;
mod rows;
mod scope;
mod siem;
mod terms;
mod verify;

use std::fs::File;
use std::io::{BufWriter, Seek};
use std::path::PathBuf;
use std::process::ExitCode;

use cloister_client::VerifierClient;
use cloister_identity::Did;
use cloister_verifier::api::{ErasePseudonyms, EraseSubject, Export, GetProof, GetPseudonym, WhoAmI};
use indicatif::{ProgressBar, ProgressFinish};

use self::scope::Period;
use crate::files::{Readers, replace};
use crate::interrupt::runtime;
use crate::owner::VerifierOptions;
use crate::values::print_json;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write the ledger as one bundle: all of it, or the runs of a period, or one run
    Export {
        file: PathBuf,
        #[command(flatten)]
        period: Period,
        #[arg(long, value_name = "SANDBOX", conflicts_with_all = ["since", "until"])]
        run: Option<Did>,
        /// Have a part of the ledger prove that it extends this trust file's checkpoint
        #[arg(long, value_name = "FILE")]
        trust: Option<PathBuf>,
        #[command(flatten)]
        verifier: VerifierOptions,
    },
    /// Check a bundle, with no network, and show what each run did
    Verify(verify::Arguments),
    /// Verify the ledger or a bundle, and list what left and what was stopped
    Query(Box<query::Arguments>),
    /// Report all that was disclosed about one person
    Subject(Box<query::SubjectArguments>),
    /// Print what leaves and what is stopped as it is logged, once it has been verified
    Tail(Box<query::TailArguments>),
    /// Print the newest checkpoint as JSON, with proofs for other software to check
    Prove {
        /// Prove that this entry, counted from 0, is in the log
        #[arg(long)]
        entry: Option<u64>,
        /// Prove that the log extends the checkpoint of this size
        #[arg(long, value_name = "SIZE")]
        extends: Option<u64>,
        #[command(flatten)]
        verifier: VerifierOptions,
    },
    /// Make an auditor's key in FILE, if there is none, and print its public half for a policy's [capture]
    Key { file: PathBuf },
    /// Verify the ledger, and print the captured requests and replies as lines of JSON
    Content(Box<content::Arguments>),
    /// Show the pseudonym under which a run would have logged a URL's origin, a tag or a recipient
    Pseudonym {
        /// The run's sandbox, as `audit verify` shows it
        sandbox: Did,
        /// A recipient is an address or a subject, as in to:ann@example.com or to:customer:42, or account:iban:GB29…
        #[arg(value_name = "URL|TAG|to:RECIPIENT")]
        guess: String,
        #[command(flatten)]
        verifier: VerifierOptions,
    },
    /// Destroy a run's pseudonyms and captures, or one person's captures, for good. The ledger still verifies
    Erase {
        /// The run's sandbox, as `audit verify` shows it
        #[arg(required_unless_present = "subject")]
        sandbox: Option<Did>,
        #[arg(long, value_parser = scope::subject, conflicts_with = "sandbox")]
        subject: Option<String>,
        #[command(flatten)]
        verifier: VerifierOptions,
    },
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Verify(arguments) => return verify::run(&arguments),
            Self::Query(arguments) => return arguments.run(),
            Self::Subject(arguments) => return arguments.run(),
            Self::Tail(arguments) => return arguments.run(),
            Self::Content(arguments) => return arguments.run(),
            Self::Key { file } => println!("{}", content::public_key(&file)?),
            Self::Prove { entry, extends, verifier } => {
                print_json(&runtime()?.block_on(verifier.client(None)?.call(&GetProof { entry, extends }))?)?;
            }
            Self::Export { file, period, run, trust, verifier } => {
                let mut wanted = Export::default();
                (wanted.since, wanted.until, wanted.run) = (period.since, period.until, run);
                wanted.extends = trust.as_deref().map(terms::read_trust).transpose()?.and_then(|trust| trust.size());
                let (runtime, client) = (runtime()?, verifier.client(None)?);
                let signer = runtime.block_on(client.call(&WhoAmI {}))?.verifier;
                let progress = ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear);
                let entries = replace(&file, Readers::ThisUser, move |bundle| {
                    Ok(runtime.block_on(client.export(&wanted, &mut progress.wrap_write(bundle)))?)
                })?;
                eprintln!("Wrote {entries} entries to {}, signed by {signer}", file.display());
            }
            Self::Pseudonym { sandbox, guess, verifier } => {
                println!("{}", runtime()?.block_on(verifier.client(None)?.call(&GetPseudonym { sandbox, guess }))?);
            }
            Self::Erase { sandbox, subject, verifier } => {
                let (runtime, client) = (runtime()?, verifier.client(None)?);
                let erased = match sandbox {
                    Some(sandbox) => {
                        runtime.block_on(client.call(&ErasePseudonyms { sandbox })).map(|()| "the key".into())
                    }
                    None => {
                        let captures =
                            runtime.block_on(client.call(&EraseSubject { subject: subject.unwrap_or_default() }));
                        captures.map(|count| print::counted(count, "capture", "captures"))
                    }
                };
                eprintln!("Erased {}. Backups of the verifier's database are not changed.", erased?);
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// The ledger as a bundle in a temporary file, and the number of its entries.
pub async fn download(
    verifier: &VerifierClient,
    wanted: &Export,
    progress: &ProgressBar,
) -> anyhow::Result<(File, u64)> {
    let mut bundle = BufWriter::new(tempfile::tempfile()?);
    let entries = verifier.export(wanted, &mut progress.wrap_write(&mut bundle)).await?;
    let mut bundle = bundle.into_inner()?;
    bundle.rewind()?;
    Ok((bundle, entries))
}
