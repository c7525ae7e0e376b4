//! `cloister credential issue` and `delegate`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use cloister_attestation::Timestamp;
use cloister_identity::credential::{Agent, Credential, Invalid, Terms};
use cloister_identity::{Did, Document, WebDid};
use serde_json::Value;

use super::revocations::Revocations;
use super::{FormatOption, SignerOptions, file};
use crate::did::{KeyOption, https_url};
use crate::files::shown;
use crate::values::{now, when};

#[derive(clap::Args)]
pub struct Issue {
    /// The DID of who will hold it. For an agent, a did:key
    #[arg(long, value_name = "DID")]
    to: String,
    /// The agent's name, which stays the same when its keys change
    #[arg(long, value_parser = word, required_unless_present = "kind", conflicts_with_all = ["kind", "claims", "alias"])]
    name: Option<String>,
    /// The agent's role, such as booker. No delegation can change it
    #[arg(long, value_parser = word, conflicts_with = "kind")]
    role: Option<String>,
    /// What the agent may do, such as search,book
    #[arg(long, value_name = "ACTION", value_parser = word, value_delimiter = ',', conflicts_with = "kind")]
    may: Vec<String>,
    /// In place of --name: a type of your own, such as MembershipCredential
    #[arg(long = "type", value_name = "TYPE", value_parser = word, requires = "claims")]
    kind: Option<String>,
    /// With --type: a JSON object of claims about the holder
    #[arg(long, value_name = "FILE", requires = "kind")]
    claims: Option<PathBuf>,
    #[command(flatten)]
    terms: TermsOptions,
    #[command(flatten)]
    signer: SignerOptions,
}

#[derive(clap::Args)]
pub struct Delegate {
    /// The credential or chain that you hold, or - for standard input
    file: PathBuf,
    /// The did:key of who will hold the new chain
    #[arg(long, value_name = "DID")]
    to: Did,
    /// What they may do [default: all that you may]
    #[arg(long, value_name = "ACTION", value_parser = word, value_delimiter = ',')]
    may: Option<Vec<String>>,
    #[command(flatten)]
    terms: TermsOptions,
    #[command(flatten)]
    key: KeyOption,
}

#[derive(clap::Args)]
struct TermsOptions {
    /// When it starts [default: now]
    #[arg(long, value_name = "TIME", value_parser = when)]
    from: Option<Timestamp>,
    /// When it ends, such as 12h, 2027-01-31 or 2027-01-31T12:00:00Z. A delegation never outlasts its parent
    #[arg(long, value_name = "TIME", value_parser = when, default_value = "30d")]
    expires: Timestamp,
    /// Make it revocable, through a list that you will serve at this address
    #[arg(long, value_name = "URL", value_parser = https_url)]
    status_list: Option<String>,
    #[command(flatten)]
    format: FormatOption,
}

impl Issue {
    pub fn run(self) -> Result<()> {
        if let (Some(kind), Some(claims)) = (&self.kind, &self.claims) {
            return self.with_claims(kind, claims);
        }
        let holder: Did = self.to.trim().parse().context("--to cannot hold an agent credential")?;
        let name = self.name.context("give --name, or --type and --claims")?;
        let (agent, key) =
            (Agent { name, role: self.role, may: self.may.into_iter().collect() }, self.signer.key.load()?);
        file::print_chain(&agent.issue_on(self.terms.settle(&key.did().to_string())?, &[], &key, &holder)?)
    }

    fn with_claims(&self, kind: &str, claims: &Path) -> Result<()> {
        let holder = self.to.trim();
        let is_did = Document::of_key(holder).is_ok() || holder.parse::<WebDid>().is_ok();
        ensure!(is_did, "--to is not a did:key, did:web or did:wba; `cloister did show` prints one");
        let Value::Object(mut subject) = file::read_json(claims)? else {
            bail!("{} must hold one JSON object, such as {{\"level\": \"gold\"}}", shown(claims))
        };
        if let Some((name, _)) = subject.iter().find(|(_, claim)| would_be_rounded(claim)) {
            bail!("{name:?} in {} has a number too long to be signed exactly; put it in quotes", shown(claims));
        }
        let named = subject.insert("id".into(), holder.into());
        ensure!(named.is_none_or(|id| id == holder), "the id in {} is not --to; take it out", shown(claims));
        let issuer = self.signer.load()?;
        file::print_chain(&[Credential::issue(kind, subject, &issuer, &self.terms.settle(issuer.id())?)?])
    }
}

impl Delegate {
    pub fn run(self) -> Result<()> {
        let (parents, key) = (file::read_chain(&self.file)?, self.key.load()?);
        let held = Agent::alleged(&parents, &key.did()).map_err(|fault| match fault {
            Invalid::WrongSubject { .. } => anyhow!("{fault}; give its holder's key with --key"),
            _ => anyhow!(fault).context(format!("cannot delegate {}", shown(&self.file))),
        })?;
        let may: BTreeSet<_> = self.may.map_or_else(|| held.may.clone(), |may| may.into_iter().collect());
        if let Some(extra) = may.difference(&held.may).next() {
            bail!("a delegation can only narrow, and {extra:?} is not among {:?}", Vec::from_iter(&held.may));
        }
        let terms = self.terms.settle(&key.did().to_string())?;
        file::print_chain(&Agent { may, ..held }.issue_on(terms, &parents, &key, &self.to)?)
    }
}

impl TermsOptions {
    /// Takes a place in the status list, if there is one.
    fn settle(&self, issuer: &str) -> Result<Terms> {
        let terms = self.format.terms(self.from.unwrap_or_else(now), self.expires)?;
        let status = self.status_list.as_ref().map(|url| Revocations::reserve(issuer, url)).transpose()?;
        Ok(Terms { status, ..terms })
    }
}

/// Numbers are signed as doubles, which would change the last digits of a long account number.
fn would_be_rounded(claim: &Value) -> bool {
    match claim {
        Value::Number(number) => number.as_f64().is_none_or(|number| number.abs() >= 2_f64.powi(53)),
        Value::Array(items) => items.iter().any(would_be_rounded),
        Value::Object(members) => members.values().any(would_be_rounded),
        _ => false,
    }
}

fn word(text: &str) -> Result<String, &'static str> {
    let word = Some(text.trim()).filter(|word| !word.is_empty() && !word.contains(char::is_control));
    word.map(Into::into).ok_or("write some text, on one line")
}
