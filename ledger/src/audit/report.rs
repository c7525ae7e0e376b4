//! What goes into an audit, and what comes out.

use cloister_attestation::{Assurance, Fingerprint, Measurement, Policy, Timestamp};
use cloister_identity::{Did, Digest};
use cloister_policies::{Name, PartyName, SecretName, Tag};
use serde::{Deserialize, Serialize};

use super::{Fact, Traced};
use crate::bundle::Scope;
use crate::{Activity, Breach};

/// What an auditor knows from elsewhere than the bundle.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Trust {
    pub verifier: Did,
    /// If given, the log must be this owner's.
    pub owner: Option<String>,
    /// If given, every run must have one of these.
    pub measurements: Option<Vec<Measurement>>,
    /// If given, the bundle must extend the log as it was then.
    pub checkpoint: Option<String>,
}

/// What evidence must meet beside the appraisal policy in the log, which whoever runs the verifier could have written.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Strictness {
    /// No host, paravisor or migration service could read the VM's memory.
    PrivateMemory,
    /// The auditor's own policy.
    Own(Box<Policy>),
    /// Nothing, for a verifier that reads its own log.
    AsLogged,
}

/// A bundle that passed every check.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// Whether the verifier and the measurements were pinned.
    pub anchored: bool,
    /// What was taken on the bundle's own word.
    pub assumed: Vec<String>,
    pub verifier: Did,
    pub owner: String,
    pub scope: Scope,
    /// In the bundle.
    pub entries: u64,
    /// Of the log, as its checkpoint says.
    pub size: u64,
    pub checkpoint: String,
    pub runs: Vec<RunReport>,
    pub handovers: Vec<Handover>,
    pub turned_away: Vec<TurnedAway>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub traced: Option<Traced>,
    /// What a search found, in the log's order.
    #[serde(skip)]
    pub found: Vec<Fact>,
    #[serde(skip)]
    pub(super) pinned: Vec<Measurement>,
}

#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct RunReport {
    pub sandbox: Did,
    pub agent: Name,
    pub launched: Timestamp,
    pub assurance: Assurance,
    pub root: Fingerprint,
    pub measurement: Measurement,
    pub workload: Digest,
    /// The workload as its peers know it, if it has any.
    pub as_peer: Option<Digest>,
    pub purpose: Option<String>,
    pub secrets: Vec<SecretName>,
    pub peers: Vec<PeerReport>,
    #[serde(flatten)]
    pub activity: Activity,
}

/// A peer whose attestation the audit has repeated.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct PeerReport {
    pub name: PartyName,
    pub owner: Did,
    pub sandbox: Did,
    pub workload: Digest,
    pub measurement: Measurement,
    pub assurance: Assurance,
}

/// Data that the owner's proxy sent to a peer.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Handover {
    pub time: Timestamp,
    pub tags: Vec<Tag>,
    pub peer: PeerReport,
}

#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct TurnedAway {
    pub time: Timestamp,
    pub sandbox: Did,
    pub reason: String,
}

#[derive(Debug, thiserror::Error)]
#[error("line {line}: {fault}")]
#[non_exhaustive]
pub struct Finding {
    pub line: u64,
    pub fault: Fault,
}

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Fault {
    #[error("this is not a line of a Cloister bundle ({0}); use the file exactly as `cloister audit export` wrote it")]
    Malformed(String),
    #[error("this bundle has format version {0}; upgrade Cloister to read it")]
    NewerVersion(u64),
    #[error("the bundle ends before its closing line; copy or export it again")]
    Truncated,
    #[error("the bundle is not as its verifier signed it; copy or export it again")]
    Changed,
    #[error("the bundle is from the verifier {0}, which is not the pinned one")]
    OtherVerifier(Did),
    #[error("the bundle is the log of {0:?}, which is not the pinned owner")]
    OtherOwner(String),
    #[error("the pinned checkpoint is damaged, or belongs to another verifier or owner")]
    BadPinnedCheckpoint,
    #[error("the log does not extend the pinned checkpoint: entries were changed or dropped, or this bundle is older")]
    Forked,
    #[error("the bundle leaves out the entries around the pinned checkpoint; export it with the same --trust")]
    Unproved,
    #[error("the bundle leaves out entries that it says it holds; export it again, and report it if that lasts")]
    Incomplete,
    #[error("a run was on simulated hardware, which proves nothing about its host; pass --simulate to accept that")]
    Simulated,
    #[error("a run's evidence does not hold: {0}")]
    Evidence(String),
    #[error("the verifier accepted evidence that this audit does not ({0}); --appraisal says what the audit accepts")]
    Lax(String),
    #[error("a run has the measurement {0}, which is not pinned")]
    UnpinnedMeasurement(Box<Measurement>),
    #[error("{0}")]
    Claim(String),
    #[error("a run's launch, claim, release and records are missing, repeated or out of order")]
    Order,
    #[error("a key, an image or an agent was used after it had been retired or revoked")]
    Revoked,
    #[error("a lease rests on a grant or an approval that the owner had not given, or had taken back")]
    Unfounded,
    #[error(transparent)]
    Record(#[from] Breach),
}

impl Trust {
    /// The size that the pinned checkpoint states, for asking a verifier to prove that it has kept to it.
    pub fn size(&self) -> Option<u64> {
        self.checkpoint.as_ref()?.trim().lines().nth(1)?.trim().parse().ok()
    }
}

impl Report {
    /// The runs that are still going or were cut short, and whose last records may be missing.
    pub fn unsealed(&self) -> usize {
        self.runs.iter().filter(|run| !run.activity.sealed).count()
    }

    /// What to pin, having accepted this bundle, so that the next must continue it.
    pub fn trust(&self) -> Trust {
        let seen = self.runs.iter().map(|run| run.measurement);
        let measurements: std::collections::BTreeSet<_> = seen.chain(self.pinned.iter().copied()).collect();
        let measurements = Some(measurements.into_iter().collect());
        Trust {
            verifier: self.verifier,
            owner: Some(self.owner.clone()),
            measurements,
            checkpoint: Some(self.checkpoint.clone()),
        }
    }
}

impl Fault {
    /// A name that scripts can rely on.
    pub fn code(&self) -> &'static str {
        match self {
            Self::Malformed(_) => "malformed_bundle",
            Self::NewerVersion(_) => "newer_version",
            Self::Truncated => "truncated",
            Self::Changed => "changed",
            Self::OtherVerifier(_) => "other_verifier",
            Self::OtherOwner(_) => "other_owner",
            Self::BadPinnedCheckpoint => "bad_pinned_checkpoint",
            Self::Forked => "forked",
            Self::Unproved => "unproved",
            Self::Incomplete => "incomplete",
            Self::Simulated => "simulated",
            Self::Evidence(_) => "bad_evidence",
            Self::Lax(_) => "lax_appraisal",
            Self::UnpinnedMeasurement(_) => "unpinned_measurement",
            Self::Claim(_) => "bad_claim",
            Self::Unfounded => "unfounded_lease",
            Self::Order => "out_of_order",
            Self::Revoked => "used_after_revocation",
            Self::Record(_) => "bad_record",
        }
    }

    /// Whether the file could not be read at all, as opposed to being judged and refused.
    pub fn is_unreadable(&self) -> bool {
        matches!(self, Self::Malformed(_) | Self::NewerVersion(_))
    }
}
