//! Each test starts from what is accepted, spoils one thing, and names the refusal.

mod agent;
mod presentation;
mod single;
mod status;

use super::*;
use crate::testing::{NOW, key};
use crate::{Jws, SigningKey};

const FORMATS: [Format; 2] = [Format::Json, Format::Jwt];
const END: u64 = NOW + 1000;
const CHANGED: Invalid = Invalid::Forged("it was changed after signing, or signed by another key");

fn terms(format: Format) -> Terms {
    Terms { format, ..Terms::between(NOW, END) }
}

fn signer(number: u8) -> Signer {
    Signer::from(&key(number))
}

fn document(number: u8) -> Document {
    key(number).did().into()
}

/// From key 1, about key 2.
fn member(terms: &Terms) -> Credential {
    let subject = Map::from_iter([("id".into(), json!(key(2).did())), ("level".into(), "gold".into())]);
    Credential::issue("MemberCredential", subject, &signer(1), terms).unwrap()
}

/// What a careless or dishonest holder of `key` could sign.
fn signed_again(credential: &Credential, key: &SigningKey, change: impl FnOnce(&mut Value)) -> Credential {
    let (mut json, signer) = (credential.alleged().unwrap(), Signer::from(key));
    json.as_object_mut().unwrap().remove("proof");
    change(&mut json);
    Credential(match credential.jwt() {
        None => Secured::with_proof(json, signer.proof_options(&CREDENTIAL, NOW), &signer),
        Some(_) => return from_jws("vc+jwt", &key.did().key_id(), &json, key),
    })
}

fn from_jws(kind: &str, key_id: &str, json: &Value, key: &SigningKey) -> Credential {
    let id = format!("data:application/vc+jwt,{}", Jws::sign(kind, key_id, json.to_string().as_bytes(), key));
    Credential::from_json(json!({ "type": "EnvelopedVerifiableCredential", "id": id })).unwrap()
}

fn remove(object: &mut Value, name: &str) {
    object.as_object_mut().unwrap().remove(name);
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: Result<T, Invalid>, code: &str, words: &str) {
    let fault = outcome.unwrap_err();
    assert!(fault.code() == code && fault.to_string().contains(words), "{}: {fault}", fault.code());
}
