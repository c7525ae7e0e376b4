//! `cloister credential verify`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use cloister_attestation::Timestamp;
use cloister_identity::Document;
use cloister_identity::credential::{Agent, Audience, Credential, Invalid};
use serde_json::{Value, json};

use super::file::{self, Contents};
use crate::did::{Web, print_indented};
use crate::values::{now, when};

#[derive(clap::Args)]
pub struct Arguments {
    /// JSON or a JWT, or - for standard input
    file: PathBuf,
    /// The issuer that you trust. For a chain, the issuer of its first credential
    #[arg(long, value_name = "DID")]
    issuer: String,
    /// Who must hold it [default: whoever it names]
    #[arg(long, value_name = "DID")]
    holder: Option<String>,
    /// For a presentation: what you gave its holder to sign
    #[arg(long, requires = "domain")]
    challenge: Option<String>,
    /// For a presentation: your name for yourself
    #[arg(long, requires = "challenge")]
    domain: Option<String>,
    /// A status list that it names, as a file or an https:// address. None is fetched unasked
    #[arg(long, value_name = "FILE|URL")]
    status_list: Vec<String>,
    /// Judge it at this time [default: now]
    #[arg(long, value_name = "TIME", value_parser = when)]
    at: Option<Timestamp>,
    #[command(flatten)]
    web: Web,
    #[arg(long)]
    json: bool,
}

/// What credentials are judged against.
struct Judge {
    issuer: Document,
    status_lists: Vec<Credential>,
    now: u64,
}

impl Arguments {
    pub fn run(&self) -> Result<ExitCode> {
        let verdict = match self.judge() {
            Ok(claims) => Ok(claims),
            Err(error) => Err(error.downcast::<Refused>()?.0),
        };
        match (&verdict, self.json) {
            (Ok(claims), true) => {
                writeln!(io::stdout(), "{}", json!({ "accepted": true, "reason": null, "claims": claims }))?
            }
            (Err(fault), true) => {
                let verdict = json!({ "accepted": false, "reason": fault.code(), "detail": fault.to_string() });
                writeln!(io::stdout(), "{verdict}")?;
            }
            (Ok(claims), false) => {
                writeln!(io::stdout(), "Accepted.")?;
                print_indented(claims)?;
            }
            (Err(fault @ Invalid::StatusUnchecked { .. }), false) => {
                writeln!(io::stdout(), "Refused ({}): {fault}; name it with --status-list.", fault.code())?;
            }
            (Err(fault), false) => writeln!(io::stdout(), "Refused ({}): {fault}.", fault.code())?,
        }
        Ok(if verdict.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    fn judge(&self) -> Result<Value> {
        let contents = Contents::read(&self.file)?;
        let lists = self.status_list.iter().map(|source| self.read_status_list(source)).collect::<Result<Vec<_>>>()?;
        let now = self.at.unwrap_or_else(now).unix();
        let judge = Judge { issuer: self.resolve(&self.issuer)?, status_lists: lists.concat(), now };
        let audience = self.challenge.as_deref().zip(self.domain.as_deref());
        match (contents, audience.map(|(challenge, domain)| Audience { challenge, domain })) {
            (Contents::Credentials(credentials), None) => {
                judge.all(&credentials, self.holder.as_deref().map(str::trim))
            }
            (Contents::Presentation(presentation), Some(audience)) => {
                let alleged = presentation.alleged_holder().map_err(Refused)?;
                // A stranger's file must not choose what this machine connects to.
                ensure!(
                    self.holder.is_some() || alleged.starts_with("did:key:"),
                    "its holder is {alleged:?}; to fetch that DID's document, name it with --holder"
                );
                let holder = self.resolve(self.holder.as_ref().unwrap_or(&alleged))?;
                judge
                    .all(presentation.verify(&holder, audience, now).map_err(Refused)?.credentials(), Some(holder.id()))
            }
            (Contents::Presentation(_), None) => bail!("it is a presentation; give its --challenge and --domain"),
            (Contents::Credentials(_), Some(_)) => bail!("it is no presentation, so it answers no --challenge"),
        }
    }

    fn resolve(&self, did: &str) -> Result<Document> {
        self.web.resolve(did.trim())?.with_context(|| format!("cannot resolve {did:?}"))
    }

    fn read_status_list(&self, source: &str) -> Result<Vec<Credential>> {
        ensure!(!source.starts_with("http://"), "status lists are fetched over HTTPS only; or download it first");
        if !source.starts_with("https://") {
            return file::read_chain(Path::new(source));
        }
        match Contents::parse(&self.web.get(source, file::MAX_LENGTH)?)
            .with_context(|| format!("cannot use {source}"))?
        {
            Contents::Credentials(lists) => Ok(lists),
            Contents::Presentation(_) => bail!("{source} holds a presentation, and not a status list"),
        }
    }
}

impl Judge {
    fn all(&self, credentials: &[Credential], holder: Option<&str>) -> Result<Value> {
        if credentials.is_empty() {
            bail!(Refused(Invalid::Malformed("it holds no credential".into())));
        }
        // A link means something only in its chain, so it is never judged as a credential like any other.
        if credentials.iter().any(Agent::is_alleged_by) {
            return self.chain(credentials, holder);
        }
        let one = |credential: &Credential| {
            let accepted = credential.verify(&self.issuer, &self.status_lists, self.now)?;
            Ok(if let Some(holder) = holder { accepted.about(holder)? } else { accepted }.json().clone())
        };
        let accepted: Vec<_> = credentials.iter().map(one).collect::<Result<_, _>>().map_err(Refused)?;
        Ok(json!({ "issuer": self.issuer.id(), "credentials": accepted }))
    }

    fn chain(&self, chain: &[Credential], holder: Option<&str>) -> Result<Value> {
        let holder = holder.map(String::from).or_else(|| file::last_subject(chain)).unwrap_or_default();
        let (Ok(root), Ok(holder)) = (self.issuer.id().parse(), holder.parse()) else {
            bail!(Refused(Invalid::Unsupported(
                "an agent's issuer or holder that is not the did:key of an Ed25519 key"
            )))
        };
        let held = Agent::verify_with_status(chain, &root, &holder, &self.status_lists, self.now).map_err(Refused)?;
        Ok(json!({
            "issuer": root,
            "holder": holder,
            "agent": held.agent(),
            "delegations": chain.len() - 1,
            "expires": Timestamp::from_unix(held.until()),
        }))
    }
}

/// Tells a verdict from input that could not be read.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
struct Refused(Invalid);
