//! DID documents: which keys speak for a DID, and where its services are.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::proof::{self, ASSERTION, AUTHENTICATION, Proof};
use crate::public_key::PublicKey;
use crate::{Did, SigningKey, WebDid, jcs};

const CONTEXT: [&str; 3] = [
    "https://www.w3.org/ns/did/v1",
    "https://w3id.org/security/data-integrity/v2",
    "https://w3id.org/security/multikey/v1",
];

/// A document that belongs to its DID. Keys of kinds other than Ed25519 and P-256 are passed over.
#[derive(Clone, Debug)]
pub struct Document {
    json: Value,
    authentication: Keys,
    assertion: Keys,
    services: Vec<Service>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Service {
    /// Its `type`, such as `AgentDescription`.
    pub kind: String,
    pub url: String,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidDocument {
    #[error("the DID document is over the limit of {} bytes", Document::MAX_LENGTH)]
    TooLong,
    #[error("the DID document is not usable JSON: {0}")]
    Json(#[from] jcs::InvalidJson),
    #[error("the DID document's id is not the DID that was asked for")]
    WrongId,
    #[error("the DID document gives one id to two different keys")]
    AmbiguousKey,
    #[error("the DID document has no eddsa-jcs-2022 proof by a key under assertionMethod, which e1_ requires")]
    Unproven,
    #[error("the DID document is signed by a key other than the one whose thumbprint is in the DID")]
    WrongKey,
    #[error("the DID document was changed after it was signed")]
    Forged,
    #[error("the DID names no key of a supported kind: Ed25519, or P-256 in a did:key")]
    UnsupportedKey,
}

/// By their full ids.
type Keys = BTreeMap<String, PublicKey>;

impl Document {
    pub const MAX_LENGTH: usize = 64 << 10;

    /// The JSON to serve at [`WebDid::document_url`]. Each service is a type and a URL.
    pub fn publish(did: &WebDid, key: &SigningKey, services: &[(&str, &str)], now: u64) -> Value {
        let mut document = with_one_key(&did.to_string(), &did.key_id(), &key.did().multibase());
        if !services.is_empty() {
            let entry = |((kind, url), number): (&(&str, &str), usize)| json!({ "id": format!("{did}#service-{number}"), "type": kind, "serviceEndpoint": url });
            document["service"] = services.iter().zip(1..).map(entry).collect();
        }
        proof::add(document, proof::options(ASSERTION, &did.key_id(), now), key)
    }

    /// `bytes` must have come from [`WebDid::document_url`] over TLS, unless the DID ends in `e1_` and a thumbprint.
    pub fn verify(did: &WebDid, bytes: &[u8]) -> Result<Self, InvalidDocument> {
        if bytes.len() > Self::MAX_LENGTH {
            return Err(InvalidDocument::TooLong);
        }
        let document = Self::read(&did.to_string(), jcs::parse(bytes)?)?;
        // That profile promises a binding to a secp256k1 key, which we cannot check.
        if did.fingerprint("k1_").is_some() {
            return Err(InvalidDocument::UnsupportedKey);
        }
        if let Some(thumbprint) = did.fingerprint("e1_") {
            document.check_binding(thumbprint)?;
        }
        Ok(document)
    }

    /// The document that a did:key stands for. Its key is Ed25519 or P-256.
    pub fn of_key(did: &str) -> Result<Self, InvalidDocument> {
        let key = did.strip_prefix("did:key:").filter(|key| PublicKey::from_multibase(key).is_some());
        let key = key.ok_or(InvalidDocument::UnsupportedKey)?;
        Self::read(did, with_one_key(did, &format!("{did}#{key}"), key))
    }

    pub fn id(&self) -> &str {
        self.json["id"].as_str().unwrap_or_default()
    }

    pub fn json(&self) -> &Value {
        &self.json
    }

    /// The Ed25519 key with this id, if it may prove that a request comes from the DID.
    pub fn authenticates(&self, key_id: &str) -> Option<Did> {
        self.key(AUTHENTICATION, key_id)?.did()
    }

    /// The Ed25519 key with this id, if it may sign statements for the DID.
    pub fn asserts(&self, key_id: &str) -> Option<Did> {
        self.key(ASSERTION, key_id)?.did()
    }

    /// Those whose endpoint is one URL.
    pub fn services(&self) -> &[Service] {
        &self.services
    }

    pub(crate) fn key(&self, purpose: &str, key_id: &str) -> Option<&PublicKey> {
        let keys = if purpose == ASSERTION { &self.assertion } else { &self.authentication };
        keys.get(&absolute(self.id(), key_id))
    }

    fn read(did: &str, json: Value) -> Result<Self, InvalidDocument> {
        if json["id"] != did {
            return Err(InvalidDocument::WrongId);
        }
        let id_of = |entry: &Value| Some(absolute(did, entry.as_str().or(entry["id"].as_str())?));
        let mut methods = BTreeMap::new();
        let entries = ["verificationMethod", AUTHENTICATION, ASSERTION].into_iter().flat_map(|name| each(&json[name]));
        for (id, method) in entries.filter(|entry| entry.is_object()).filter_map(|it| Some((id_of(it)?, it))) {
            if methods.insert(id, method).is_some_and(|earlier| earlier != method) {
                return Err(InvalidDocument::AmbiguousKey);
            }
        }
        // A document cannot say what another DID's key ids mean.
        let own = methods.into_iter().filter(|(id, _)| id.split_once('#').is_some_and(|(owner, _)| owner == did));
        let keys: Keys = own.filter_map(|(id, method)| Some((id, PublicKey::of_method(method)?))).collect();
        let listed = |purpose: &str| {
            let ids = each(&json[purpose]).iter().filter_map(id_of);
            ids.filter_map(|id| keys.get(&id).cloned().map(|key| (id, key))).collect()
        };
        let services = each(&json["service"]).iter().filter_map(|service| {
            let kind = each(&service["type"]).first()?.as_str()?;
            Some(Service { kind: kind.into(), url: service["serviceEndpoint"].as_str()?.into() })
        });
        Ok(Self {
            authentication: listed(AUTHENTICATION),
            assertion: listed(ASSERTION),
            services: services.collect(),
            json,
        })
    }

    fn check_binding(&self, thumbprint: &str) -> Result<(), InvalidDocument> {
        let proof = Proof::of(&self.json).ok().filter(|proof| proof.is_for(ASSERTION));
        let proof = proof.ok_or(InvalidDocument::Unproven)?;
        let key = self.asserts(proof.key_id()).ok_or(InvalidDocument::Unproven)?;
        if key.thumbprint() != thumbprint {
            return Err(InvalidDocument::WrongKey);
        }
        if proof.is_by(&key) || proof.is_in_base64_by(&key) { Ok(()) } else { Err(InvalidDocument::Forged) }
    }
}

impl From<Did> for Document {
    fn from(did: Did) -> Self {
        Self::of_key(&did.to_string()).expect("a Did is an Ed25519 did:key")
    }
}

/// JSON-LD writes a set of one as its member, and an empty one as nothing.
pub(crate) fn each(set: &Value) -> &[Value] {
    match set {
        Value::Null => &[],
        Value::Array(members) => members,
        member => std::slice::from_ref(member),
    }
}

fn with_one_key(did: &str, key_id: &str, multibase: &str) -> Value {
    json!({
        "@context": CONTEXT,
        "id": did,
        "verificationMethod": [{ "id": key_id, "type": "Multikey", "controller": did, "publicKeyMultibase": multibase }],
        AUTHENTICATION: [key_id],
        ASSERTION: [key_id],
    })
}

fn absolute(did: &str, key_id: &str) -> String {
    if key_id.starts_with('#') { format!("{did}{key_id}") } else { key_id.into() }
}
