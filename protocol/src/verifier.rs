//! Between the verifier and the supervisor.
//!
//! The supervisor sends its [`Claimed`](crate::workload::Claimed), answered by `Result<Provisions, Failure>`. After that it
//! sends [`Request`]s, one at a time, each answered by a [`Reply`].

use std::collections::{BTreeMap, BTreeSet};

use cloister_identity::credential::Credential;
use cloister_identity::{Blob, Digest, Hashed, Signed, Verdict};
use cloister_policies::{Address, Grant, Label, Name, PartyName, SecretName, Tag};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::Failure;
use crate::approval::{Answer, Question};
use crate::kept::{Kept, Key, Version};
use crate::peer::{Meeting, Met, Rebuff};
use crate::record::{PseudonymKey, Record};
use crate::vault::Collection;

/// The largest secret.
pub const MAX_SECRET: usize = 16 << 10;

/// A secret's value. It is wiped when dropped, and never printed.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Secret(Zeroizing<String>);

#[derive(Debug, thiserror::Error)]
#[error("a secret must be one line of text, neither empty nor over {MAX_SECRET} bytes")]
pub struct UnusableSecret;

/// What the verifier releases to a sandbox that it has admitted.
#[derive(Serialize, Deserialize)]
pub struct Provisions {
    pub verdict: Signed<Verdict>,
    /// It is short-lived, and [`Request::Renew`] gives the next.
    pub credential: Credential,
    pub secrets: BTreeMap<SecretName, Secret>,
    pub pseudonym_key: PseudonymKey,
    pub standing: Standing,
    /// Those that the policy lists under `vault`.
    pub collections: BTreeMap<Name, Collection>,
    /// A volume that has never been saved has no key.
    pub opened: Vec<(Kept, Option<Key>)>,
}

/// What the owner's lasting stores add to a run's policy.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Standing {
    pub grants: Vec<Grant>,
    /// The [`grant_id`]s of grants, the policy's too, that are used up, expired or another run's.
    pub spent: BTreeSet<Digest>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Logs all of the records and does what the last one needs, or does nothing. Answered once that is on disk.
    ///
    /// `subjects` are those that the records have pseudonyms of, for the verifier's index.
    Log { records: Vec<Signed<Record>>, detail: Detail, subjects: BTreeSet<String> },
    /// All that a party was ever told, as a [`Label`], unless this run has had that very answer.
    Recall(PartyName),
    /// A record of a collection as a [`Blob`], if it exists. With no id: a single item, or the JSON list of ids.
    Fetch { collection: Name, id: Option<String> },
    /// The answer to a question, if there is one yet.
    Answer(Digest),
    /// A stored refresh token has been replaced by its issuer.
    Rotate { name: SecretName, value: Secret },
    /// Judges a peer, and logs it if it is accepted.
    Meet(Box<Meeting>),
    /// Whether the run may go on, with a new credential if it is due.
    Renew,
    /// Nothing but the time, which every reply brings.
    Time,
    /// To seal one version with. It counts for nothing until a record keeps that version.
    NewKey,
    /// A JWT-SVID, for a token server with which the policy exchanges tokens.
    JwtSvid { audience: Address },
    /// An X.509-SVID, for a party that the policy shows one to. `key` is an uncompressed point of P-256.
    X509Svid { party: PartyName, key: Blob },
}

/// What the ledger must not hold, but the verifier needs in order to act on a record.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Detail {
    None,
    /// For a lease: the label that its party will remember.
    Told(Label),
    Asked(Box<Hashed<Question>>),
    Declassified(Vec<Tag>),
    /// The ciphertext, and whom it is about.
    Captured {
        content: Blob,
        subjects: BTreeSet<String>,
    },
    /// With `ends`, whoever opens one of these states ends this run.
    Kept {
        versions: Vec<(Kept, Version)>,
        ends: bool,
    },
    /// The state that this run was given is used up.
    Inherited,
}

#[derive(Serialize, Deserialize)]
pub struct Reply {
    /// The verifier's clock, in Unix seconds. It answers a request on this channel, so it is no replay.
    pub now: u64,
    /// Present when it has changed.
    pub standing: Option<Standing>,
    /// Stored secrets whose values have changed.
    pub secrets: BTreeMap<SecretName, Secret>,
    /// The names of the agents that are cut off, when those have changed.
    pub revoked: Option<BTreeSet<String>>,
    pub outcome: Result<Granted, Declined>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Granted {
    /// Done; or there is nothing new, no such record, or no answer yet.
    Nothing,
    Remembered(Label),
    Fetched(Blob),
    Answered(Signed<Answer>),
    Met(Result<Box<Met>, Rebuff>),
    Renewed(Credential),
    Key(Key),
    JwtSvid(Secret),
    /// The certificate, in DER. Its issuer is the trust domain's root.
    X509Svid(Blob),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Declined {
    /// The lease or the question was decided under other grants than now stand. Decide again.
    Stale,
    /// The index of a tag that has too few bits left.
    OverBudget(usize),
    /// Nothing was kept, and the run can go on.
    Unkept(Failure),
    /// Nothing more may be sent.
    Failed(Failure),
}

/// Names a grant in the ledger, and keys the count of its uses.
pub fn grant_id(grant: &Grant) -> Digest {
    Hashed::new(grant).digest()
}

impl Secret {
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for Secret {
    type Error = UnusableSecret;

    /// Space around the value is dropped: it comes from the file that the value was read from.
    fn try_from(text: String) -> Result<Self, UnusableSecret> {
        let text = Zeroizing::new(text);
        let value = text.trim_matches(|character: char| character.is_whitespace() || character == '\u{feff}');
        let usable = (1..=MAX_SECRET).contains(&value.len()) && !value.contains(char::is_control);
        if usable { Ok(Self(Zeroizing::new(value.to_owned()))) } else { Err(UnusableSecret) }
    }
}

impl std::fmt::Debug for Secret {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Secret(..)")
    }
}
