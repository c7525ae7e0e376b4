//! The one file that an owner gives another, so that their agents can meet.

use cloister_attestation::{Assurance, Fingerprint, Measurement};
use cloister_identity::{Did, Digest, Hashed, Signed, Statement, jcs};
use cloister_policies::{Address, Tag};
use cloister_protocol::outline::Outline;
use cloister_protocol::series::Edition;
use cloister_protocol::workload::Workload;
use cloister_verifier::api::ListReleases;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Error, Job, Owner, Placement};

const VERSION: u64 = 1;

/// Its signature is over its canonical JSON, so it can be indented or sent as text.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct PeerFile {
    cloister_peer: u64,
    pub owner: Did,
    pub verifier: Did,
    pub address: Option<Address>,
    pub assurance: Assurance,
    pub images: Vec<Measurement>,
    pub simulator_roots: Vec<Fingerprint>,
    /// The categories of its owner's data that its policy names.
    pub tags: Vec<Tag>,
    pub workload: Outline,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub edition: Option<Edition>,
}

#[derive(Serialize, Deserialize)]
struct Canonical(Digest);

impl Statement for Canonical {
    const KIND: &'static str = "peer-file";
}

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum BadPeerFile {
    #[error("it is not a file from `cloister peer export` ({0})")]
    Malformed(String),
    #[error("it has format version {0}; upgrade Cloister to read it")]
    NewerVersion(u64),
    #[error("it is not as its owner signed it; ask them for it again")]
    Changed,
}

impl Owner {
    /// Describes this job as it would run there, signed.
    pub async fn export_peer(
        &self,
        job: &Job,
        placement: &Placement,
        address: Option<Address>,
    ) -> Result<String, Error> {
        let own = job.policy.tags().filter(|tag| !tag.is_foreign()).chain(job.data.iter().map(|item| &item.tag));
        let file = PeerFile {
            cloister_peer: VERSION,
            owner: self.key.did(),
            verifier: self.verifier_did,
            address,
            assurance: if placement.launch.simulate { Assurance::Simulated } else { Assurance::Hardware },
            images: vec![placement.expectation.measurement],
            simulator_roots: placement.expectation.simulator_roots.clone(),
            tags: own.map(Tag::category).collect::<std::collections::BTreeSet<_>>().into_iter().collect(),
            workload: Outline::of(&job.workload()),
            edition: self.edition_of(&job.workload()).await?,
        };
        let mut json = serde_json::json!(file);
        json["signature"] = serde_json::json!(Signed::new(Canonical::of(&json), &self.key));
        Ok(format!("{json:#}\n"))
    }

    /// Its highest version that counts, if it has been released.
    pub(crate) async fn edition_of(&self, workload: &Hashed<Workload>) -> Result<Option<Edition>, Error> {
        let releases = self.verifier.call(&ListReleases { workload: Some(workload.digest()) }).await?;
        let newest = releases.into_iter().filter(|it| it.counts).map(|it| it.release).max_by_key(|it| it.version);
        Ok(newest.map(|it| Edition {
            series: it.series,
            version: it.version,
            policy: Outline::of(workload).policy_digest(),
        }))
    }
}

impl PeerFile {
    /// It is signed by the owner that it names. Whether that is the right owner is for its reader to find out.
    pub fn verify(json: &str) -> Result<Self, BadPeerFile> {
        let malformed = |why: &dyn std::fmt::Display| {
            BadPeerFile::Malformed(why.to_string().chars().filter(|it| !it.is_control()).take(200).collect())
        };
        let mut json = jcs::parse(json.as_bytes()).map_err(|why| malformed(&why))?;
        if let Some(newer) = json["cloister_peer"].as_u64().filter(|version| *version > VERSION) {
            return Err(BadPeerFile::NewerVersion(newer));
        }
        let signature = json.as_object_mut().and_then(|fields| fields.remove("signature"));
        let signature = signature.ok_or_else(|| malformed(&"it has no signature"))?;
        let signed: Signed<Canonical> =
            serde_json::from_str(&signature.to_string()).map_err(|_| BadPeerFile::Changed)?;
        let file = Self::deserialize(&json).map_err(|why| malformed(&why))?;
        if !signed.verify(&file.owner).is_ok_and(|signed| signed.0 == Canonical::of(&json).0) {
            return Err(BadPeerFile::Changed);
        }
        file.workload.workload().map_err(|why| malformed(&why))?.policy.check().map_err(|why| malformed(&why))?;
        Ok(file)
    }
}

impl Canonical {
    fn of(json: &Value) -> Self {
        Self(Digest::of(jcs::canonical(json).as_bytes()))
    }
}
