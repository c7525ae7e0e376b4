//! `cloister secret`.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use cloister_attestation::{Assurance, Fingerprint, decode_text};
use cloister_identity::Digest;
use cloister_policies::{Address, SecretName};
use cloister_protocol::verifier::{MAX_SECRET, Secret};
use cloister_verifier::api::{AllowWorkload, ListSecrets, RemoveSecret, Rule, StoreSecret, StoredSecret};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use super::Desk;
use super::references::Images;
use crate::files::{read, shown};
use crate::owner::read_pem;
use crate::run::SecretNameParser;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Store the value of the environment variable NAME, or replace the one stored
    #[command(
        after_help = "With neither --image nor --measurement, it goes to any image that `cloister reference` lists."
    )]
    Add(Box<Add>),
    /// Show each secret's name and rule. No command shows a value
    List,
    /// Release a secret to one more workload
    Allow(Workload),
    /// Release it to a workload no longer
    Disallow(Workload),
    /// Delete a secret
    Remove {
        #[arg(value_parser = SecretNameParser)]
        name: SecretName,
    },
}

#[derive(clap::Args)]
pub struct Add {
    /// As a policy's `secrets` names it
    #[arg(value_parser = SecretNameParser)]
    name: SecretName,
    /// Take the value from this file, or from standard input for `-`
    #[arg(long, value_name = "FILE")]
    from: Option<PathBuf>,
    /// An https:// origin that it may go to, with an optional path prefix, or a postgres:// URL
    #[arg(long, required = true)]
    url: Vec<Address>,
    /// The one header that it may go in
    #[arg(long, value_name = "NAME", default_value = "Authorization")]
    header: String,
    /// Let a policy name these PEM certificates as the `ca` of those origins
    #[arg(long, value_name = "FILE")]
    ca: Vec<PathBuf>,
    /// A workload that gets it, as `cloister run --print-workload` prints it
    #[arg(long, value_name = "DIGEST")]
    workload: Vec<Digest>,
    /// A series whose releases get it, each on its own images
    #[arg(long, value_name = "NAME")]
    series: Vec<cloister_policies::Name>,
    #[command(flatten)]
    images: Images,
    /// Release it to simulated hardware too, whose host can read it
    #[arg(long)]
    simulate: bool,
}

#[derive(clap::Args)]
pub struct Workload {
    #[arg(value_parser = SecretNameParser)]
    name: SecretName,
    /// As `cloister run --print-workload` prints it
    #[arg(value_name = "WORKLOAD")]
    digest: Digest,
}

impl Command {
    pub(super) async fn run(self, desk: &Desk) -> Result<()> {
        let change = |Workload { name, digest }, allowed| AllowWorkload { name, workload: digest, allowed };
        match self {
            Self::Add(add) if add.workload.is_empty() && add.series.is_empty() => {
                desk.tell(&add.call()?, "Stored the secret. No workload gets it until you `cloister secret allow` one.")
                    .await
            }
            Self::Add(add) => desk.tell(&add.call()?, "Stored the secret.").await,
            Self::List => {
                desk.ask(&ListSecrets {}, |all| all.iter().flat_map(lines).collect::<Vec<_>>()).await.map(drop)
            }
            Self::Allow(workload) => desk.tell(&change(workload, true), "The workload now gets the secret.").await,
            Self::Disallow(workload) => {
                desk.tell(&change(workload, false), "New runs of it do not get the secret.").await
            }
            Self::Remove { name } => desk.tell(&RemoveSecret { name }, "Deleted the secret.").await,
        }
    }
}

impl Add {
    fn call(self) -> Result<StoreSecret> {
        let value = self.value()?;
        let rule = Rule {
            images: self.images.measurements()?,
            workloads: self.workload.into_iter().collect(),
            series: self.series.into_iter().collect(),
            assurance: if self.simulate { Assurance::Simulated } else { Assurance::Hardware },
            urls: self.url,
            header: self.header,
            cas: self.ca.iter().map(|path| fingerprints(path)).collect::<Result<Vec<_>>>()?.concat(),
        };
        Ok(StoreSecret { name: self.name, value, rule })
    }

    fn value(&self) -> Result<Secret> {
        let Some(path) = &self.from else {
            let unset = |_| anyhow!("the variable {} is not set to text; export it, or use --from FILE", self.name);
            return Ok(env::var(self.name.as_str()).map_err(unset)?.try_into()?);
        };
        // Cut short, even UTF-16 is still over the limit, and so is refused.
        let bytes = read(path, 4 * MAX_SECRET - 1)?;
        let text = decode_text(&bytes).with_context(|| format!("{} is not text; save it as UTF-8", shown(path)))?;
        text.into_owned().try_into().with_context(|| shown(path))
    }
}

fn fingerprints(path: &Path) -> Result<Vec<Fingerprint>> {
    let all: Option<Vec<_>> =
        CertificateDer::pem_slice_iter(&read_pem(path)?).map(|der| Some(Fingerprint::of(&der.ok()?))).collect();
    all.filter(|all| !all.is_empty()).with_context(|| format!("{} is not whole PEM certificates", shown(path)))
}

fn lines(StoredSecret { name, rule, .. }: &StoredSecret) -> Vec<String> {
    let urls: Vec<_> = rule.urls.iter().map(ToString::to_string).collect();
    let hardware = if rule.assurance == Assurance::Simulated { "real or SIMULATED" } else { "real" };
    let place = if rule.urls.iter().all(|url| url.origin().is_database()) { "a login" } else { &rule.header };
    let mut lines = vec![format!("{name}  in {place} to {}, from {hardware} hardware", urls.join(" or "))];
    lines.extend(rule.workloads.iter().map(|digest| format!("  workload {digest}")));
    lines.extend(rule.series.iter().map(|name| format!("  series {name}")));
    lines.extend(rule.images.iter().map(|image| format!("  image {image}")));
    lines.extend(rule.images.is_empty().then(|| "  any image that is a reference value".to_owned()));
    lines.extend(rule.cas.iter().map(|ca| format!("  ca {ca}")));
    lines
}
