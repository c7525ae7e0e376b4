//! How two agents meet, on an attested channel that then carries HTTP/1.1.
//!
//! The called end sends evidence and an [`Introduction`]. The caller judges those, and only then sends its own, or
//! none if it is an ordinary peer. The called end answers with `Result<(), Rebuff>`.

use std::io;

use cloister_identity::channel::{Binder, Binding, Channel};
use cloister_identity::credential::{Agent, Credential};
use cloister_identity::{Blob, Did, Digest, Signed, Statement, Verdict, frame};
use cloister_policies::{PartyName, Peer, Pins, Tag};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::series::Edition;
use crate::workload::Claim;

/// Headers that start with this are the supervisors' own. None that an agent writes is passed on.
pub const HEADER_PREFIX: &str = "cloister-";
pub const RECEIPT_HEADER: &str = "cloister-receipt";
/// How often each end asks its verifier what has been revoked.
pub const RENEWAL: std::time::Duration = std::time::Duration::from_secs(2);
const MAX_REBUFF: usize = 4096;

/// What a sandbox says of itself, beside its evidence.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Introduction {
    /// What it says that its evidence is bound to. This only names a fault: evidence is held to our own binding.
    pub said: Binding,
    pub claim: Signed<Claim>,
    /// From its own verifier, which still stands behind it.
    pub attestation: Credential,
    /// The last is from its owner.
    pub credentials: Vec<Credential>,
}

/// All that a verifier needs in order to judge a peer.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Meeting {
    pub name: PartyName,
    pub binding: Binding,
    pub evidence: Vec<Blob>,
    pub introduction: Introduction,
}

/// A verifier's acceptance of a [`Meeting`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Met {
    pub verdict: Signed<Verdict>,
    pub agent: Agent,
    /// Revoking any of these closes the channel.
    pub names: Vec<String>,
}

/// Why a peer was turned away.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message} ({code})")]
pub struct Rebuff {
    pub code: String,
    pub message: String,
}

/// A sandbox's word that it took one request, under one envelope.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Receipt {
    pub binder: Binder,
    pub sender: Did,
    /// See [`request_digest`].
    pub request: Digest,
    /// Of the header's value.
    pub envelope: Digest,
    pub tags: Vec<Tag>,
    /// By the clock of the sandbox's own verifier.
    pub time: u64,
}

impl Statement for Receipt {
    const KIND: &'static str = "receipt";
}

impl Introduction {
    /// Whether it was made for this very connection.
    pub fn check_channel(&self, binding: &Binding) -> Result<(), Rebuff> {
        if [self.said.attester, binding.attester].contains(&binding.audience) {
            Err(Rebuff::new("reflected", "it sent back our own evidence"))
        } else if self.said.audience != binding.audience {
            Err(Rebuff::new("relayed", "its evidence was made for someone else, who stands between us"))
        } else if self.said != *binding {
            Err(Rebuff::new("replayed", "its evidence was made for an earlier connection"))
        } else {
            Ok(())
        }
    }

    /// All that signatures alone can show. A supervisor checks this for itself, so that not even its own verifier can
    /// pass off a sandbox as another owner's.
    pub fn check(&self, binding: &Binding, peer: &Peer) -> Result<Claim, Rebuff> {
        self.check_channel(binding)?;
        check_claim(&self.claim, binding, peer)
    }
}

/// Whether the evidence with this binding is that of a sandbox which the peer's owner gave to an approved workload.
pub fn check_claim(signed: &Signed<Claim>, binding: &Binding, peer: &Peer) -> Result<Claim, Rebuff> {
    let claim = peer.owner.parse().ok().and_then(|owner| signed.verify(&owner).ok());
    let claim =
        claim.ok_or_else(|| Rebuff::new("wrong_owner", "it was not claimed by the owner that the policy names"))?;
    if claim.sandbox != binding.attester || binding.claim != Some(signed.digest()) {
        return Err(Rebuff::new("unbound_claim", "it showed the claim on another sandbox"));
    }
    if !peer.pins.workloads.contains(&claim.as_peer.to_string()) {
        check_edition(claim.edition.as_ref(), &peer.pins)?;
    }
    if claim.simulated && !peer.needs.simulated {
        return Err(Rebuff::hardware_required());
    }
    Ok(Claim::clone(&claim))
}

/// For a workload that was not approved itself. Its code may be new, since the policy is what confines that.
fn check_edition(edition: Option<&Edition>, pins: &Pins) -> Result<(), Rebuff> {
    let (code, why) = match edition.filter(|edition| pins.series.as_ref() == Some(&edition.series)) {
        None => ("wrong_workload", "its policy, code or command is not one that you approved"),
        Some(edition) if edition.version < pins.minimum => ("version_too_old", "its version is below your minimum"),
        Some(edition) if pins.policies.contains(&edition.policy.to_string()) => return Ok(()),
        Some(_) => ("policy_needs_approval", "you follow its code, but its policy has changed"),
    };
    Err(Rebuff::new(code, format!("{why}; ask its owner for a new `cloister peer export`")))
}

/// The caller's last step: no request may be sent before this.
pub async fn await_welcome<S: AsyncRead + AsyncWrite + Unpin>(
    channel: &mut Channel<S>,
) -> io::Result<Result<(), Rebuff>> {
    let answer: Result<(), Rebuff> = frame::read_at_most(channel.stream(), MAX_REBUFF).await?;
    Ok(answer.map_err(|theirs| match Rebuff::is_code(&theirs.code) {
        true if theirs.code == "wrong_workload" => Rebuff::new(
            "refused_by_peer",
            "it turned us away: wrong_workload; if your policy, code or command has changed, send a new `peer export`",
        ),
        true => Rebuff::new("refused_by_peer", format!("it turned us away: {}", theirs.code)),
        false => Rebuff::new("refused_by_peer", "it turned us away"),
    }))
}

pub fn request_digest(method: &str, target: &str, body: &[u8]) -> Digest {
    Digest::of_parts(&[method.as_bytes(), b" ", target.as_bytes(), b"\n", body])
}

impl Rebuff {
    pub fn new(code: &str, message: impl Into<String>) -> Self {
        Self { code: code.to_owned(), message: message.into() }
    }

    pub fn revoked() -> Self {
        Self::new("credential_revoked", "it has been revoked; see `cloister agent revoked`")
    }

    pub fn hardware_required() -> Self {
        Self::new("hardware_required", "it runs on simulated hardware, and the policy requires real")
    }

    pub fn not_attested() -> Self {
        Self::new("not_attested", "it is declared as attested, and showed no evidence of a claimed sandbox")
    }

    /// Only such a word is logged, or shown to an agent.
    pub fn is_code(text: &str) -> bool {
        (1..=40).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_')
    }
}
