//! All that a program needs in order to attest sandboxes for itself, as one file. The command writes it, since it has
//! the images from which measurements are predicted.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use cloister_attestation::{Fingerprint, decode_text};
use cloister_identity::keyfile;
use cloister_protocol::host_api::Launch;
use cloister_verifier::collateral::{Collateral, Settings};
use cloister_verifier::{Expectation, Limits, Service, Storage, Verifier};
use serde::{Deserialize, Serialize};

use super::Sandboxes;
use crate::{Error, Host, Job, Owner, Placement, Trust, VerifierClient};

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Profile {
    format: u32,
    /// It has the owner's key, what is kept and, if none is named, the verifier.
    pub home: PathBuf,
    /// The cache of vendors' collateral, for the home's verifier.
    pub collateral: PathBuf,
    pub host: String,
    /// Otherwise it is in `CLOISTER_HOST_TOKEN`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host_token: Option<String>,
    /// Its token is in `CLOISTER_VERIFIER_TOKEN`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub verifier: Option<ServedVerifier>,
    pub templates: BTreeMap<String, Template>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ServedVerifier {
    pub url: String,
    pub pin: Option<Fingerprint>,
    /// In PEM.
    pub authorities: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Template {
    pub launch: Launch,
    pub expectation: Expectation,
}

impl ServedVerifier {
    pub fn client(self, token: &str) -> Result<VerifierClient, Error> {
        let trust = self.pin.map(Trust::Pinned).or(self.authorities.map(|pem| Trust::Authority(pem.into())));
        VerifierClient::served(&self.url, trust.unwrap_or(Trust::System), token)
    }
}

impl Profile {
    pub fn new(home: PathBuf, collateral: PathBuf, host: String, templates: &BTreeMap<String, Placement>) -> Self {
        let template = |it: &Placement| Template { launch: it.launch.clone(), expectation: it.expectation.clone() };
        let templates = templates.iter().map(|(name, placement)| (name.clone(), template(placement))).collect();
        Self { format: FORMAT, home, collateral, host, host_token: None, verifier: None, templates }
    }

    pub fn read(path: &Path) -> Result<Self, Error> {
        let unusable = |why: String| Error::Unusable(format!("cannot use the profile {}: {why}", path.display()));
        let bytes = std::fs::read(path)
            .map_err(|cause| unusable(format!("{cause}; `cloister dev` or `cloister sandbox profile` writes one")))?;
        let text = decode_text(&bytes).ok_or_else(|| unusable("it is not text".into()))?;
        let json: serde_json::Value = serde_json::from_str(&text).map_err(|cause| unusable(cause.to_string()))?;
        if json["format"].as_u64().is_some_and(|format| format > FORMAT.into()) {
            return Err(unusable("it is in a newer format; upgrade Cloister".into()));
        }
        serde_json::from_str(&text).map_err(|cause| unusable(cause.to_string()))
    }

    /// The most memory that a template has.
    pub fn memory_mib(&self) -> u32 {
        self.templates.values().map(|template| template.launch.memory_mib).max().unwrap_or_default()
    }

    /// Where a home keeps its owner's key.
    pub fn key_file(home: &Path) -> PathBuf {
        home.join("owner.key")
    }

    /// Where a home keeps the paused sandboxes and the volumes.
    pub fn shelf(home: &Path) -> PathBuf {
        home.join("kept")
    }

    /// A profile for simulated hardware is refused without `simulate`.
    pub async fn connect(self, job: Job, simulate: bool) -> Result<Sandboxes, Error> {
        let is_simulated = |it: &Template| it.launch.simulate || !it.expectation.simulator_roots.is_empty();
        if !simulate && self.templates.values().any(is_simulated) {
            return Err(Error::Unusable(
                "the profile is for simulated hardware, whose host can read everything; to accept that, set simulate"
                    .into(),
            ));
        }
        let unusable = |cause: &dyn std::error::Error| Error::Unusable(cause.to_string());
        let key = keyfile::signing_key(&Self::key_file(&self.home)).map_err(|cause| unusable(&cause))?;
        let verifier = match self.verifier {
            Some(served) => served.client(&token("CLOISTER_VERIFIER_TOKEN")?)?,
            None => {
                let verifier = Storage::of_home(&self.home).and_then(|storage| Verifier::open_at_home(&storage));
                let verifier = verifier
                    .map_err(|cause| unusable(&cause))?
                    .with_simulation(simulate)
                    .with_collateral(Collateral::new(Settings::new(self.collateral)));
                let verifier = VerifierClient::embedded(Service::new(verifier, Limits::default()), "local");
                verifier.enrol(&key, None).await?;
                verifier
            }
        };
        let host = Host::new(&self.host, &self.host_token.map_or_else(|| token("CLOISTER_HOST_TOKEN"), Ok)?)?;
        let place =
            |(name, Template { launch, expectation })| (name, Placement::new(host.clone(), launch, expectation));
        let owner = Owner::connect(key, verifier).await?;
        owner.check(&job).await?;
        Sandboxes::new(owner, job, self.templates.into_iter().map(place).collect(), &Self::shelf(&self.home))
    }
}

fn token(variable: &str) -> Result<String, Error> {
    std::env::var(variable)
        .map_err(|_| Error::Unusable(format!("the profile needs a token in {variable}; ask the operator")))
}
