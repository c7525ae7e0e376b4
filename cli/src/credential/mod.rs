//! `cloister credential`.

mod file;
mod issue;
mod revocations;
mod verify;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use cloister_attestation::Timestamp;
use cloister_identity::credential::{Audience, Format, Presentation, Signer, Terms};
use cloister_identity::{Document, SigningKey, WebDid};

pub use self::file::read_chain;
use self::revocations::Revocations;
use crate::did::{KeyOption, https_url};
use crate::values::{now, when};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Sign a credential that names an agent and what it may do, or one with claims of your own
    Issue(issue::Issue),
    /// Pass an agent credential that you hold to another key, with the same rights or fewer
    Delegate(issue::Delegate),
    /// Sign credentials that you hold for one party's challenge
    Present(Present),
    /// Check a credential, a chain of delegations or a presentation
    Verify(verify::Arguments),
    /// Take back a credential that you issued with --status-list. Then publish that list again
    Revoke(Revoke),
    /// Print a signed status list for your web server
    StatusList(Publish),
}

#[derive(clap::Args)]
pub struct Present {
    /// A credential or a chain, or - for standard input
    file: PathBuf,
    /// What the other party gave you to sign, so that it can tell this from a replay
    #[arg(long)]
    challenge: String,
    /// The other party's name for itself, such as example.com
    #[arg(long)]
    domain: String,
    #[command(flatten)]
    signer: SignerOptions,
    #[command(flatten)]
    format: FormatOption,
}

#[derive(clap::Args)]
pub struct Revoke {
    /// The credential. In a chain, the last one that you signed is revoked, and so all that follow it
    file: PathBuf,
    #[command(flatten)]
    signer: SignerOptions,
}

#[derive(clap::Args)]
pub struct Publish {
    /// The address that was given to --status-list
    #[arg(value_parser = https_url)]
    url: String,
    /// Until then this copy can be shown in place of a newer one. After it, its credentials need a newer one
    #[arg(long, value_name = "TIME", value_parser = when, default_value = "1d")]
    expires: Timestamp,
    #[command(flatten)]
    signer: SignerOptions,
    #[command(flatten)]
    format: FormatOption,
}

#[derive(clap::Args)]
struct SignerOptions {
    #[command(flatten)]
    key: KeyOption,
    /// Sign as this did:wba or did:web from `cloister did document`, and not as the key's did:key
    #[arg(long = "as", value_name = "DID")]
    alias: Option<WebDid>,
}

#[derive(clap::Args)]
struct FormatOption {
    /// Sign it as a JWT, and not with an eddsa-jcs-2022 proof
    #[arg(long)]
    jwt: bool,
}

impl Command {
    pub fn run(self) -> Result<ExitCode> {
        match self {
            Self::Issue(issue) => issue.run()?,
            Self::Delegate(delegate) => delegate.run()?,
            Self::Present(present) => present.run()?,
            Self::Verify(arguments) => return arguments.run(),
            Self::Revoke(revoke) => revoke.run()?,
            Self::StatusList(publish) => publish.run()?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl Present {
    fn run(&self) -> Result<()> {
        let (credentials, holder) = (read_chain(&self.file)?, self.signer.load()?);
        if let Some(subject) = file::last_subject(&credentials) {
            ensure!(subject == holder.id(), "the credential is held by {subject:?}; give that party's key with --key");
        }
        let audience = Audience { challenge: &self.challenge, domain: &self.domain };
        let presentation = Presentation::sign(&credentials, &holder, audience, self.format.get(), now().unix())?;
        file::print(&presentation, presentation.jwt())
    }
}

impl Revoke {
    fn run(&self) -> Result<()> {
        let (chain, issuer) = (read_chain(&self.file)?, self.signer.document()?);
        let own = chain.iter().rfind(|link| link.alleged().is_ok_and(|json| json["issuer"] == issuer.id()));
        let Some(own) = own else {
            anyhow::bail!("{} did not issue it; give its issuer's key with --key", issuer.id())
        };
        let Some(entry) = own.revocation_entry(&issuer)? else {
            anyhow::bail!("it was issued without --status-list, so it cannot be revoked and lasts until it expires")
        };
        Revocations::existing(issuer.id(), &entry.list)?.revoke(entry.index)?;
        eprintln!(
            "cloister: revoked; others learn of it once you publish `cloister credential status-list {}`",
            entry.list
        );
        Ok(())
    }
}

impl Publish {
    fn run(&self) -> Result<()> {
        let (issuer, terms) = (self.signer.load()?, self.format.terms(now(), self.expires)?);
        file::print_chain(&[Revocations::existing(issuer.id(), &self.url)?.list()?.publish(&self.url, &issuer, &terms)])
    }
}

impl SignerOptions {
    fn load(&self) -> Result<Signer> {
        let key = self.key.load()?;
        let Some(alias) = &self.alias else { return Ok(Signer::from(&key)) };
        own_document(alias, &key).map(|_| Signer::named(alias, &key))
    }

    fn document(&self) -> Result<Document> {
        let key = self.key.load()?;
        self.alias.as_ref().map_or(Ok(key.did().into()), |alias| own_document(alias, &key))
    }
}

impl FormatOption {
    fn get(&self) -> Format {
        if self.jwt { Format::Jwt } else { Format::Json }
    }

    fn terms(&self, from: Timestamp, until: Timestamp) -> Result<Terms> {
        ensure!(from < until, "--expires must be later than {from}; a date means its start in UTC");
        Ok(Terms { format: self.get(), ..Terms::between(from.unix(), until.unix()) })
    }
}

/// What `cloister did document` would print, which also shows whether a did:wba is this key's.
fn own_document(alias: &WebDid, key: &SigningKey) -> Result<Document> {
    let published = Document::publish(alias, key, &[], now().unix()).to_string();
    Document::verify(alias, published.as_bytes())
        .map_err(|_| anyhow::anyhow!("{alias} belongs to another key; give that one with --key"))
}
