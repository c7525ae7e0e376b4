//! Who may use a host, as its operator writes it down.

use std::collections::{BTreeMap, HashSet};

use aws_lc_rs::digest::{SHA256, digest};
use cloister_attestation::{InvalidSettings, parse_settings};
use serde::Deserialize;

use super::Quota;

/// The tenant whose token is the host's own.
pub(super) const OPERATOR: &str = "operator";
const MAX_NAME: usize = 63;

/// The tenants beside the operator.
#[derive(Default)]
pub struct Tenants(pub(super) Vec<Tenant>);

pub(super) struct Tenant {
    pub name: String,
    pub token: TokenHash,
    pub quota: Quota,
}

pub(super) type TokenHash = [u8; 32];

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum InvalidTenants {
    #[error("{0}; each [NAME] has token_sha256, sandboxes, memory_mib and snapshots")]
    Malformed(InvalidSettings),
    #[error("{0:?} cannot name a tenant; use up to {MAX_NAME} letters, digits, - and _, and not \"{OPERATOR}\"")]
    Name(String),
    #[error("the token of {0} is empty or also another's; give each tenant a token of its own")]
    Token(String),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    #[serde(with = "hex")]
    token_sha256: TokenHash,
    sandboxes: u64,
    memory_mib: u64,
    snapshots: u64,
}

impl Tenants {
    pub fn from_toml(source: impl AsRef<[u8]>) -> Result<Self, InvalidTenants> {
        let entries: BTreeMap<String, Entry> = parse_settings(source.as_ref()).map_err(InvalidTenants::Malformed)?;
        let mut tokens = HashSet::from([hash(b"")]);
        let check = |(name, Entry { token_sha256: token, sandboxes, memory_mib, snapshots }): (String, Entry)| {
            let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
            if !plain || !(1..=MAX_NAME).contains(&name.len()) || name == OPERATOR {
                return Err(InvalidTenants::Name(name));
            }
            if !tokens.insert(token) {
                return Err(InvalidTenants::Token(name));
            }
            Ok(Tenant { name, token, quota: Quota { sandboxes, memory_mib, snapshots } })
        };
        entries.into_iter().map(check).collect::<Result<_, _>>().map(Self)
    }
}

/// Tokens are looked up by their hash, so the time that takes says nothing of them.
pub(super) fn hash(token: &[u8]) -> TokenHash {
    let mut hash = TokenHash::default();
    hash.copy_from_slice(digest(&SHA256, token).as_ref());
    hash
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(name: &str, token: &str) -> String {
        let hash = hex::encode(hash(token.as_bytes()));
        format!("[{name}]\ntoken_sha256 = \"{hash}\"\nsandboxes = 1\nmemory_mib = 256\nsnapshots = 0\n")
    }

    #[test]
    fn each_tenant_needs_a_plain_name_a_token_of_its_own_and_every_quota() {
        let with = |second: String| Tenants::from_toml(entry("a", "one") + &second);
        assert_eq!(with(entry("b", "two")).unwrap().0.len(), 2);
        for token in ["one", ""] {
            assert!(matches!(with(entry("b", token)), Err(InvalidTenants::Token(_))));
        }
        for name in [OPERATOR, "\"b c\"", "\"\""] {
            assert!(matches!(with(entry(name, "two")), Err(InvalidTenants::Name(_))));
        }
        for changed in ["", "snapshot = 0"] {
            let second = entry("b", "two").replace("snapshots = 0", changed);
            assert!(matches!(with(second), Err(InvalidTenants::Malformed(_))));
        }
    }
}
