//! `did:key` names for Ed25519 keys.

use std::fmt;
use std::str::FromStr;

use aws_lc_rs::signature::{ED25519, UnparsedPublicKey};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{Digest, jcs};

const PREFIX: &str = "did:key:z";
const MULTICODEC_ED25519: [u8; 2] = [0xed, 0x01];

/// The name of a party, which is also its public key.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Did([u8; 32]);

#[derive(Debug, thiserror::Error)]
#[error("expected the did:key of an Ed25519 key, which starts with did:key:z6Mk")]
pub struct InvalidDid;

impl Did {
    pub fn from_public_key(key: [u8; 32]) -> Self {
        Self(key)
    }

    pub fn public_key(&self) -> &[u8; 32] {
        &self.0
    }

    /// The name of its one key, as proofs and JWS headers give it: `did:key:z..#z..`.
    pub fn key_id(&self) -> String {
        format!("{self}#{}", self.multibase())
    }

    /// The members that RFC 8037 requires, and no others.
    pub fn jwk(&self) -> Value {
        json!({ "crv": "Ed25519", "kty": "OKP", "x": URL_SAFE_NO_PAD.encode(self.0) })
    }

    /// The RFC 7638 thumbprint of its JWK, in base64url.
    pub fn thumbprint(&self) -> String {
        URL_SAFE_NO_PAD.encode(Digest::of(jcs::canonical(&self.jwk()).as_bytes()).0)
    }

    pub(crate) fn multibase(&self) -> String {
        format!("z{}", bs58::encode([&MULTICODEC_ED25519[..], &self.0].concat()).into_string())
    }

    /// Whether this party's key made `signature` over `message`.
    pub fn signed(&self, message: &[u8], signature: &[u8]) -> bool {
        UnparsedPublicKey::new(&ED25519, &self.0).verify(message, signature).is_ok()
    }
}

impl FromStr for Did {
    type Err = InvalidDid;

    fn from_str(text: &str) -> Result<Self, InvalidDid> {
        // A fixed buffer, since base58 takes quadratic time on long input.
        let mut bytes = [0; 34];
        let encoded = text.strip_prefix(PREFIX).filter(|rest| rest.len() < 64).ok_or(InvalidDid)?;
        let length = bs58::decode(encoded).onto(&mut bytes).map_err(|_| InvalidDid)?;
        let key = bytes[..length].strip_prefix(&MULTICODEC_ED25519).ok_or(InvalidDid)?;
        key.try_into().map(Self).map_err(|_| InvalidDid)
    }
}

impl fmt::Display for Did {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "did:key:{}", self.multibase())
    }
}

impl fmt::Debug for Did {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl TryFrom<String> for Did {
    type Error = InvalidDid;

    fn try_from(text: String) -> Result<Self, InvalidDid> {
        text.parse()
    }
}

impl From<Did> for String {
    fn from(did: Did) -> Self {
        did.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::SigningKey;

    #[test]
    fn a_did_reads_back_and_others_are_refused() {
        let did = SigningKey::generate().did();
        let text = did.to_string();
        assert!(text.starts_with("did:key:z6Mk"));
        assert_eq!(text.parse::<Did>().unwrap(), did);
        let p256 = format!("{PREFIX}{}", bs58::encode([&[0x80, 0x24][..], &[2; 32]].concat()).into_string());
        for other in ["", "did:web:example.com", &text[..text.len() - 1], &format!("{text}1"), &p256] {
            assert!(other.parse::<Did>().is_err(), "{other}");
        }
    }
}
