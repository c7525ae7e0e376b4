//! Data Integrity proofs of the suite `eddsa-jcs-2022`.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::{Value, json};

use crate::public_key::base58;
use crate::{Did, Digest, SigningKey, jcs, rfc3339};

/// Each names both a proof's purpose and the list in a DID document of the keys that may serve it.
pub const ASSERTION: &str = "assertionMethod";
pub const AUTHENTICATION: &str = "authentication";
const TYPE: &str = "DataIntegrityProof";
const SUITE: &str = "eddsa-jcs-2022";

/// A document's proof, not yet checked.
pub struct Proof {
    /// All but the signature.
    pub options: Value,
    value: String,
    message: Vec<u8>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Unusable {
    Absent,
    OtherSuite,
}

/// What every proof says of itself. A caller can add to it before [`add`].
pub fn options(purpose: &str, key_id: &str, created: u64) -> Value {
    json!({
        "type": TYPE,
        "cryptosuite": SUITE,
        "created": rfc3339::format(created),
        "verificationMethod": key_id,
        "proofPurpose": purpose,
    })
}

/// `document` is an object with an `@context` and no proof.
pub fn add(mut document: Value, mut options: Value, key: &SigningKey) -> Value {
    options["@context"] = document["@context"].clone();
    let signature = key.sign(&message(&options, &document));
    options["proofValue"] = format!("z{}", bs58::encode(signature).into_string()).into();
    document["proof"] = options;
    document
}

impl Proof {
    pub fn of(secured: &Value) -> Result<Self, Unusable> {
        let mut document = secured.clone();
        let mut options = match take(&mut document, "proof").ok_or(Unusable::Absent)? {
            Value::Array(mut set) if set.len() == 1 => set.remove(0),
            proof => proof,
        };
        if options["type"] != TYPE || options["cryptosuite"] != SUITE || options.get("previousProof").is_some() {
            return Err(Unusable::OtherSuite);
        }
        let Some(Value::String(value)) = take(&mut options, "proofValue") else { return Err(Unusable::Absent) };
        // The suite lets contexts be appended after signing. They could change what terms mean, so here that is forgery.
        Ok(Self { message: message(&options, &document), options, value })
    }

    pub fn key_id(&self) -> &str {
        self.options["verificationMethod"].as_str().unwrap_or_default()
    }

    pub fn is_for(&self, purpose: &str) -> bool {
        self.options["proofPurpose"] == purpose
    }

    pub fn is_by(&self, signer: &Did) -> bool {
        self.value.strip_prefix('z').and_then(base58).is_some_and(|signature| signer.signed(&self.message, &signature))
    }

    /// ANP's SDK writes the signature as bare base64url, against the suite.
    pub fn is_in_base64_by(&self, signer: &Did) -> bool {
        URL_SAFE_NO_PAD.decode(&self.value).is_ok_and(|signature| signer.signed(&self.message, &signature))
    }
}

fn message(options: &Value, document: &Value) -> Vec<u8> {
    [options, document].map(|part| Digest::of(jcs::canonical(part).as_bytes()).0).concat()
}

fn take(object: &mut Value, name: &str) -> Option<Value> {
    object.as_object_mut()?.remove(name)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::json_vector;

    #[test]
    fn the_published_vector_is_made_and_verified() {
        let Some(pair) = json_vector("eddsa-jcs-2022/keyPair.json") else { return };
        let [unsigned, config, signed] = ["unsigned", "proofConfigJCS", "signedJCS"]
            .map(|it| json_vector(&format!("eddsa-jcs-2022/{it}.json")).unwrap());
        let seed = base58(&pair["privateKeyMultibase"].as_str().unwrap()[1..]).unwrap();
        let key = SigningKey::from_seed(seed[2..].try_into().unwrap());
        let created = rfc3339::parse(config["created"].as_str().unwrap()).unwrap();
        assert_eq!(add(unsigned, options(ASSERTION, &key.did().key_id(), created), &key), signed);
        assert!(Proof::of(&signed).unwrap().is_by(&key.did()));
    }
}
