//! `cloister verifier`, and the commands that administer one. Each works alike on this home's verifier and a served one.

mod backup;
mod keys;
mod policy;
mod references;
mod secrets;
mod series;
mod serve;
mod spiffe;
mod tokens;
mod verdicts;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use cloister_client::VerifierClient;
use cloister_identity::{SigningKey, keyfile};
use cloister_verifier::api::{Call, GetResultKeys, RotateResultKey, WhoAmI};
use serde::Serialize;

use crate::evidence::Sources;
use crate::interrupt::runtime;
use crate::owner::{VerifierOptions, key_file};
use crate::places;
use crate::values::print_json;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Serve a verifier, and set what it requires of hardware
    #[command(subcommand)]
    Verifier(VerifierCommand),
    /// Say which images you trust
    Reference(Administer<references::Command>),
    /// Keep secrets in the verifier, for the workloads you name
    Secret(Administer<secrets::Command>),
    /// Publish and list releases, which secrets, volumes and peers can follow
    Series(Administer<series::Command>),
    /// Manage the keys that claim sandboxes
    Key(Administer<keys::Command>),
    /// Manage who may call a served verifier
    Token(Administer<tokens::Command>),
    /// Read the verifier's verdicts, and repeat them
    Verdict(Administer<verdicts::Command>),
}

#[derive(clap::Subcommand)]
pub enum VerifierCommand {
    /// Serve this home's verifier over TLS. Prints one line of JSON when it is listening
    Serve(serve::Arguments),
    /// Write one snapshot of this home's database, which may be in use
    Backup(backup::Arguments),
    /// Fill this home's empty database, SQLite or PostgreSQL, from a backup
    Restore(backup::Arguments),
    /// Show the verifier's DID, and the owner and role that you have there
    Whoami(Options),
    /// Show, set or try out your appraisal policy
    Policy(Administer<policy::Command>),
    /// Print the keys that sign your attestation results, as a JWK set
    Jwks(Options),
    /// Print your SPIFFE trust domain, its bundle and its root certificate. Their keys are made on first use
    Spiffe(spiffe::Arguments),
    /// Sign your attestation results with a new key
    Rotate {
        /// Stop publishing the earlier keys now, and not once their results have expired
        #[arg(long)]
        withdraw: bool,
        #[command(flatten)]
        options: Options,
    },
}

/// A group of commands that talk to a verifier.
#[derive(clap::Args)]
pub struct Administer<C: clap::Subcommand> {
    #[command(subcommand)]
    command: C,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
pub struct Options {
    /// Print the verifier's answer as JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    verifier: VerifierOptions,
}

/// What a command talks to and prints through.
pub struct Desk {
    pub client: VerifierClient,
    is_embedded: bool,
    json: bool,
}

impl Command {
    pub fn run(self) -> Result<ExitCode> {
        runtime()?.block_on(async {
            match self {
                Self::Reference(it) => it.command.run(&it.options.desk(None)?).await?,
                Self::Secret(it) => it.command.run(&it.options.desk(None)?).await?,
                Self::Series(it) => it.command.run(&it.options.desk(None)?).await?,
                Self::Key(it) => it.command.run(&it.options.desk(None)?).await?,
                Self::Token(it) => it.command.run(&it.options.desk(None)?).await?,
                Self::Verdict(it) => return it.command.run(&it.options.desk(None)?).await,
                Self::Verifier(command) => return command.run().await,
            }
            Ok(ExitCode::SUCCESS)
        })
    }
}

impl VerifierCommand {
    async fn run(self) -> Result<ExitCode> {
        match self {
            Self::Serve(arguments) => tokio::task::spawn_blocking(|| arguments.run()).await??,
            Self::Backup(arguments) => tokio::task::spawn_blocking(|| arguments.back_up()).await??,
            Self::Restore(arguments) => tokio::task::spawn_blocking(|| arguments.restore()).await??,
            Self::Policy(it) => return it.command.run(&it.options.desk(it.command.sources())?).await,
            Self::Whoami(options) => {
                let desk = options.desk(None)?;
                desk.ask(&WhoAmI {}, |it| [format!("{} role of {}, at {}", it.role, it.owner, it.verifier)]).await?;
            }
            Self::Jwks(options) => {
                let client = options.desk(None)?.client;
                print_json(&client.call(&GetResultKeys { owner: client.call(&WhoAmI {}).await?.owner }).await?)?;
            }
            Self::Spiffe(arguments) => arguments.run().await?,
            Self::Rotate { withdraw, options } => {
                options.desk(None)?.ask(&RotateResultKey { withdraw }, |key| [key.kid.clone()]).await?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl<C: clap::Subcommand> Administer<C> {
    pub fn perform(self, run: impl AsyncFnOnce(C, &Desk) -> Result<()>) -> Result<ExitCode> {
        runtime()?.block_on(async { run(self.command, &self.options.desk(None)?).await }).map(|()| ExitCode::SUCCESS)
    }
}

impl Options {
    pub fn desk(&self, sources: Option<&Sources>) -> Result<Desk> {
        Ok(Desk { client: self.verifier.client(sources)?, is_embedded: self.verifier.is_embedded(), json: self.json })
    }
}

impl Desk {
    /// This home's key, made on first use. Only this home's own verifier enrols it unasked.
    pub async fn key(&self) -> Result<SigningKey> {
        let key = keyfile::signing_key(&key_file(&places::home()?))?;
        if self.is_embedded {
            self.client.enrol(&key, None).await?;
        }
        Ok(key)
    }

    /// Makes a call, and prints its answer as JSON or as `lines`.
    pub async fn ask<C: Call, L>(&self, call: &C, lines: impl FnOnce(&C::Answer) -> L) -> Result<C::Answer>
    where
        L: IntoIterator<Item = String>,
    {
        let answer = self.client.call(call).await?;
        self.print(&answer, lines(&answer))?;
        Ok(answer)
    }

    /// Makes a call that answers with a list, and prints a line for each item.
    pub async fn list<C: Call<Answer = Vec<T>>, T>(&self, call: &C, line: impl Fn(&T) -> String) -> Result<()> {
        self.ask(call, |items| items.iter().map(line).collect::<Vec<_>>()).await.map(drop)
    }

    /// Makes a call that has no result, and says what it did.
    pub async fn tell(&self, call: &impl Call<Answer = ()>, done: &str) -> Result<()> {
        self.client.call(call).await?;
        eprintln!("{done}");
        Ok(())
    }

    pub fn print(&self, answer: &impl Serialize, lines: impl IntoIterator<Item = String>) -> Result<()> {
        if self.json {
            return print_json(answer);
        }
        let mut lines = lines.into_iter().map(|line| line.replace(char::is_control, " "));
        Ok(lines.try_for_each(|line| writeln!(io::stdout(), "{}", line.trim_end()))?)
    }
}
