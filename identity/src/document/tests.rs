use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

use super::*;
use crate::public_key::base58;
use crate::testing::{NOW, damaged, for_all, json_vector, key, reshaped};

fn wba() -> WebDid {
    WebDid::wba("example.com", &["agent"], &key(1).did()).unwrap()
}

fn web() -> WebDid {
    WebDid::web("example.com", &[]).unwrap()
}

fn published(did: &WebDid) -> Value {
    Document::publish(did, &key(1), &[("AgentDescription", "https://example.com/ad.json")], NOW)
}

fn verify(did: &WebDid, json: &Value) -> Result<Document, InvalidDocument> {
    Document::verify(did, json.to_string().as_bytes())
}

fn changed(did: &WebDid, change: impl FnOnce(&mut Value)) -> Result<Document, InvalidDocument> {
    let mut json = published(did);
    change(&mut json);
    verify(did, &json)
}

#[test]
fn a_published_document_gives_its_key_and_services() {
    for did in [wba(), web()] {
        let document = verify(&did, &published(&did)).unwrap();
        assert_eq!(document.authenticates(&format!("{did}#key-1")), Some(key(1).did()));
        assert_eq!(document.asserts("#key-1"), Some(key(1).did()));
        assert_eq!(document.authenticates(&format!("{did}#key-2")), None);
        let service = Service { kind: "AgentDescription".into(), url: "https://example.com/ad.json".into() };
        assert_eq!(document.services(), [service]);
    }
}

#[test]
fn the_host_of_an_e1_document_can_change_nothing() {
    let refusal = |change: fn(&mut Value)| changed(&wba(), change).unwrap_err();
    assert_eq!(refusal(|it| it["service"][0]["serviceEndpoint"] = "https://b.example".into()), InvalidDocument::Forged);
    assert_eq!(refusal(|it| it["proof"] = Value::Null), InvalidDocument::Unproven);
    assert_eq!(refusal(|it| it["proof"]["proofPurpose"] = AUTHENTICATION.into()), InvalidDocument::Unproven);
    assert_eq!(refusal(|it| it[ASSERTION] = json!([])), InvalidDocument::Unproven);
    assert_eq!(refusal(|it| *it = published(&web())), InvalidDocument::WrongId);
    assert_eq!(refusal(|it| *it = Document::publish(&wba(), &key(2), &[], NOW)), InvalidDocument::WrongKey);
    assert_eq!(refusal(|it| it["padding"] = "x".repeat(Document::MAX_LENGTH).into()), InvalidDocument::TooLong);
}

#[test]
fn a_proof_in_bare_base64url_is_accepted_if_it_holds() {
    let mut json = published(&wba());
    let signature = base58(&json["proof"]["proofValue"].as_str().unwrap()[1..]).unwrap();
    json["proof"]["proofValue"] = URL_SAFE_NO_PAD.encode(signature).into();
    assert!(verify(&wba(), &json).is_ok());
    json["service"] = json!([]);
    assert_eq!(verify(&wba(), &json).unwrap_err(), InvalidDocument::Forged);
}

#[test]
fn a_binding_that_we_cannot_check_is_refused() {
    assert!(changed(&"did:wba:example.com:k1".parse().unwrap(), |_| {}).is_ok());
    assert_eq!(
        changed(&"did:wba:example.com:k1_a".parse().unwrap(), |_| {}).unwrap_err(),
        InvalidDocument::UnsupportedKey
    );
}

#[test]
fn a_key_serves_only_the_purposes_that_list_it() {
    let document = changed(&web(), |it| it[AUTHENTICATION] = json!([])).unwrap();
    assert_eq!((document.authenticates("#key-1"), document.asserts("#key-1")), (None, Some(key(1).did())));
}

#[test]
fn a_key_can_be_embedded_unless_it_is_private_foreign_or_named_twice() {
    let embedded = |id: &str, jwk: Value| {
        let method = json!([{ "id": id, "type": "JsonWebKey2020", "publicKeyJwk": jwk }]);
        changed(&web(), |it| it[AUTHENTICATION] = method).map(|document| document.authenticates(id))
    };
    let (public, mut private) = (key(2).did().jwk(), key(2).did().jwk());
    private["d"] = "AA".into();
    assert_eq!(embedded("#other", public.clone()), Ok(Some(key(2).did())));
    assert_eq!(embedded("#other", private), Ok(None));
    assert_eq!(embedded("did:web:example.org#other", public.clone()), Ok(None));
    assert_eq!(embedded("#key-1", public), Err(InvalidDocument::AmbiguousKey));
}

#[test]
fn a_did_key_has_a_document_only_if_it_holds_a_key() {
    let did = key(1).did();
    assert_eq!(Document::from(did).authenticates(&did.key_id()), Some(did));
    let off_the_curve =
        format!("did:key:z{}", bs58::encode([&[0x80, 0x24, 2][..], &[0xff; 32]].concat()).into_string());
    for other in ["did:key:", "did:key:z6Mk", &did.key_id(), &off_the_curve] {
        assert_eq!(Document::of_key(other).unwrap_err(), InvalidDocument::UnsupportedKey);
    }
}

#[test]
fn the_published_ed25519_vectors_pass() {
    let Some(Value::Object(vectors)) = json_vector("did-key/ed25519-x25519.json") else { return };
    assert_eq!(vectors.len(), 5);
    for (did, vector) in vectors {
        let seed = hex::decode(vector["seed"].as_str().unwrap()).unwrap();
        let ours = SigningKey::from_seed(&seed.try_into().unwrap()).did();
        assert_eq!(ours.to_string(), did);
        assert_eq!(Document::read(&did, vector["didDocument"].clone()).unwrap().asserts(&ours.key_id()), Some(ours));
    }
}

#[test]
fn the_published_p256_keys_verify_and_the_larger_curves_are_refused() {
    let Some(Value::Object(vectors)) = json_vector("did-key/nist-curves.json") else { return };
    let mut verified = 0;
    for (did, vector) in vectors {
        if !did.starts_with("did:key:zDn") {
            assert_eq!(Document::of_key(&did).unwrap_err(), InvalidDocument::UnsupportedKey);
            continue;
        }
        let method = &vector["verificationMethod"];
        let jwk = |name: &str| URL_SAFE_NO_PAD.decode(method["privateKeyJwk"][name].as_str().unwrap()).unwrap();
        let [private, public] = match ["privateKeyBase58", "publicKeyBase58"].map(|name| method[name].as_str()) {
            [Some(private), Some(public)] => [private, public].map(|text| base58(text).unwrap()),
            _ => [jwk("d"), [vec![4], jwk("x"), jwk("y")].concat()],
        };
        let pair = EcdsaKeyPair::from_private_key_and_public_key(&ECDSA_P256_SHA256_FIXED_SIGNING, &private, &public);
        let signature = pair.unwrap().sign(&aws_lc_rs::rand::SystemRandom::new(), b"hi").unwrap();
        let document = Document::of_key(&did).unwrap();
        let key = document.key(ASSERTION, method["id"].as_str().unwrap()).unwrap();
        assert!(key.signed(b"hi", signature.as_ref()) && !key.signed(b"ho", signature.as_ref()));
        verified += 1;
    }
    assert_eq!(verified, 3);
}

#[test]
fn no_other_e1_document_verifies() {
    let original = published(&wba());
    for_all(damaged(original.to_string()), |bytes| {
        assert_eq!(Document::verify(&wba(), &bytes).is_ok(), jcs::parse(&bytes).is_ok_and(|json| json == original));
    });
    for_all(reshaped(original.clone()), |json| assert_eq!(verify(&wba(), &json).is_ok(), json == original));
}
