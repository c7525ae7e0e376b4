//! The kinds of key that other people's DID documents can hold for us to use.

use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED, ParsedPublicKey, UnparsedPublicKey};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::Value;

use crate::Did;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PublicKey {
    Ed25519(Did),
    /// A point on the curve, in either form of SEC 1.
    P256(Vec<u8>),
}

impl PublicKey {
    /// The key of a verification method, if it has exactly one, of a kind that we know.
    pub fn of_method(method: &Value) -> Option<Self> {
        let material = ["publicKeyMultibase", "publicKeyJwk", "publicKeyBase58"].map(|name| method.get(name));
        match (method["type"].as_str()?, material) {
            ("Multikey" | "Ed25519VerificationKey2020", [Some(text), None, None]) => {
                Self::from_multibase(text.as_str()?)
            }
            (_, [None, Some(jwk), None]) => Self::from_jwk(jwk),
            ("Ed25519VerificationKey2018", [None, None, Some(text)]) => Self::ed25519(&base58(text.as_str()?)?),
            _ => None,
        }
    }

    pub fn from_multibase(text: &str) -> Option<Self> {
        match &base58(text.strip_prefix('z')?)?[..] {
            [0xed, 0x01, key @ ..] => Self::ed25519(key),
            [0x80, 0x24, point @ ..] if point.len() == 33 => Self::p256(point.to_vec()),
            _ => None,
        }
    }

    pub fn did(&self) -> Option<Did> {
        match self {
            Self::Ed25519(did) => Some(*did),
            Self::P256(_) => None,
        }
    }

    pub fn signed(&self, message: &[u8], signature: &[u8]) -> bool {
        match self {
            Self::Ed25519(did) => did.signed(message, signature),
            Self::P256(point) => {
                UnparsedPublicKey::new(&ECDSA_P256_SHA256_FIXED, point).verify(message, signature).is_ok()
            }
        }
    }

    fn from_jwk(jwk: &Value) -> Option<Self> {
        let part = |name: &str| URL_SAFE_NO_PAD.decode(jwk[name].as_str()?).ok().filter(|bytes| bytes.len() == 32);
        match (jwk["kty"].as_str()?, jwk["crv"].as_str()?) {
            // A key that was published with its private half proves nothing.
            _ if jwk.get("d").is_some() => None,
            ("OKP", "Ed25519") => Self::ed25519(&part("x")?),
            ("EC", "P-256") => Self::p256([vec![4], part("x")?, part("y")?].concat()),
            _ => None,
        }
    }

    fn ed25519(key: &[u8]) -> Option<Self> {
        Some(Self::Ed25519(Did::from_public_key(key.try_into().ok()?)))
    }

    fn p256(point: Vec<u8>) -> Option<Self> {
        ParsedPublicKey::new(&ECDSA_P256_SHA256_FIXED, &point).is_ok().then_some(Self::P256(point))
    }
}

/// No more than a signature's worth, since base58 takes quadratic time.
pub fn base58(text: &str) -> Option<Vec<u8>> {
    (text.len() <= 88).then(|| bs58::decode(text).into_vec().ok())?
}
