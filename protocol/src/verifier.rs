//! Between the verifier and the supervisor.
//!
//! The supervisor sends its [`Claimed`](crate::workload::Claimed), answered by `Result<Release, Failure>`. After that it
//! sends lists of signed [`Record`](crate::record::Record)s, each list answered by `Result<Logged, Failure>`.
//! A list is logged whole or not at all.

use std::collections::BTreeMap;

use cloister_identity::{Signed, Verdict};
use cloister_policies::SecretName;
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::record::PseudonymKey;

/// The largest secret.
pub const MAX_SECRET: usize = 16 << 10;

/// A secret's value. It is wiped when dropped, and never printed.
#[derive(Clone, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Secret(Zeroizing<String>);

#[derive(Debug, thiserror::Error)]
#[error("a secret must be one line of text, neither empty nor over {MAX_SECRET} bytes")]
pub struct UnusableSecret;

#[derive(Serialize, Deserialize)]
pub struct Release {
    pub credential: Signed<Verdict>,
    pub secrets: BTreeMap<SecretName, Secret>,
    pub pseudonym_key: PseudonymKey,
}

/// The records are on disk.
#[derive(Debug, Serialize, Deserialize)]
pub struct Logged {
    /// The verifier's clock, in Unix seconds. It answers a record that was never sent before, so it is no replay.
    pub now: u64,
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
