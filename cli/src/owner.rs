//! This home's owner, and the options that say which verifier a command talks to.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use cloister_attestation::{Fingerprint, decode_text};
use cloister_client::sandboxes::{Profile, ServedVerifier};
use cloister_client::{Owner, VerifierClient};
use cloister_identity::keyfile;
use cloister_verifier::collateral::Collateral;
use cloister_verifier::{Limits, Service, Storage, Verifier};

use crate::evidence::Sources;
use crate::files::{read, shown};
use crate::places;

const TOKEN: &str = "CLOISTER_VERIFIER_TOKEN";
const MAX_PEM: usize = 4 << 20;

#[derive(clap::Args)]
#[command(next_help_heading = "Which verifier (this home's own by default)")]
pub struct VerifierOptions {
    /// Use this verifier, with the token in CLOISTER_VERIFIER_TOKEN
    #[arg(long, value_name = "URL", env = "CLOISTER_VERIFIER", hide_env_values = true, global = true)]
    verifier: Option<String>,
    /// Accept only the certificate with this SHA-256, which the verifier prints when it starts
    #[arg(long, value_name = "SHA256", env = "CLOISTER_VERIFIER_PIN", global = true)]
    verifier_pin: Option<Fingerprint>,
    /// Accept its certificate from these PEM authorities, in place of the system's
    #[arg(long, value_name = "FILE", env = "CLOISTER_VERIFIER_CA", global = true)]
    verifier_ca: Option<PathBuf>,
    /// Act for this owner of this home's verifier [default: local]
    #[arg(long, value_name = "NAME", global = true)]
    owner: Option<String>,
    #[command(flatten)]
    files: VerifierFiles,
}

#[derive(clap::Args)]
pub struct VerifierFiles {
    /// The key that seals this home's stored secrets. Keep it out of backups [default: master.key in the home]
    #[arg(long, value_name = "FILE", env = "CLOISTER_MASTER_KEY_FILE", global = true)]
    master_key: Option<PathBuf>,
}

impl VerifierFiles {
    pub fn storage(&self) -> Result<Storage> {
        let storage = Storage::of_home(&places::home()?)?;
        Ok(self.master_key.iter().fold(storage, |storage, path| storage.with_master_key(path)))
    }

    pub fn open(&self) -> Result<Verifier> {
        Ok(Verifier::open(&self.storage()?)?)
    }
}

impl VerifierOptions {
    /// `sources` is for commands that judge new evidence.
    pub fn client(&self, sources: Option<&Sources>) -> Result<VerifierClient> {
        let Some(served) = self.served()? else {
            // A run names a simulated root only under --simulate.
            return Ok(VerifierClient::embedded(
                self.service(sources, true)?,
                self.owner.as_deref().unwrap_or("local"),
            ));
        };
        let token =
            env::var(TOKEN).with_context(|| format!("--verifier needs your token in {TOKEN}; ask its operator"))?;
        Ok(served.client(&token)?)
    }

    /// This home's own, whose operator is the owner.
    pub fn service(&self, sources: Option<&Sources>, simulate: bool) -> Result<Service> {
        let mut verifier = Verifier::open_at_home(&self.files.storage()?)?.with_simulation(simulate);
        if let Some(sources) = sources {
            verifier = verifier.with_collateral(Collateral::new(sources.settings()?));
        }
        Ok(Service::new(verifier, Limits::default()))
    }

    pub fn served(&self) -> Result<Option<ServedVerifier>> {
        let Some(url) = self.verifier.clone() else { return Ok(None) };
        ensure!(self.owner.is_none(), "with --verifier, the token says who the owner is; leave out --owner");
        ensure!(
            self.verifier_pin.is_none() || self.verifier_ca.is_none(),
            "give --verifier-pin or --verifier-ca, not both"
        );
        let authorities = self.verifier_ca.as_deref().map(read_pem).transpose()?.map(String::from_utf8).transpose()?;
        Ok(Some(ServedVerifier { url, pin: self.verifier_pin, authorities }))
    }

    pub fn is_embedded(&self) -> bool {
        self.verifier.is_none()
    }

    /// The owner's key is made on first use. Only this home's own verifier enrols it unasked.
    pub async fn owner(&self, home: &Path, sources: &Sources) -> Result<Owner> {
        let (key, verifier) = (keyfile::signing_key(&key_file(home))?, self.client(Some(sources))?);
        if self.is_embedded() {
            verifier.enrol(&key, None).await?;
        }
        Ok(Owner::connect(key, verifier).await?)
    }
}

pub fn key_file(home: &Path) -> PathBuf {
    Profile::key_file(home)
}

pub fn verifier_folder(home: &Path) -> PathBuf {
    home.join("verifier")
}

/// As UTF-8 with plain lines, however it was saved or pasted.
pub fn read_pem(path: &Path) -> Result<Vec<u8>> {
    let bytes = read(path, MAX_PEM)?;
    let text = decode_text(&bytes).filter(|text| bytes.len() <= MAX_PEM && text.contains("-----BEGIN"));
    let text =
        text.with_context(|| format!("{} is not a PEM file of at most 4 MiB; convert it to PEM", shown(path)))?;
    Ok(text.split(['\r', '\n']).flat_map(|line| [line.trim(), "\n"]).collect::<String>().into_bytes())
}
