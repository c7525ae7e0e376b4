use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use cloister_identity::{Document, SigningKey, WebDid};
use http::request::Parts;
use proptest::prelude::*;

use super::*;
use crate::testing::{head, seeded, spoiled};

const URL: &str = "https://agent.example/rpc?a=1";
const BODY: &[u8] = b"{}";
const NOW: u64 = 1_800_000_000;

struct Caller {
    key: SigningKey,
    did: WebDid,
    document: Document,
}

impl Caller {
    fn new(seed: u8) -> Self {
        let key = SigningKey::from_seed(&[seed; 32]);
        let did = WebDid::wba("caller.example", &["agent"], &key.did()).unwrap();
        let document = Document::verify(&did, Document::publish(&did, &key, &[], NOW).to_string().as_bytes()).unwrap();
        Self { key, did, document }
    }

    fn signed(&self, body: &[u8]) -> Parts {
        let mut head = head("POST /rpc?a=1");
        sign(&mut head, URL, body, &self.key, &self.did.key_id(), NOW);
        head
    }

    fn check(&self, head: &Parts, url: &str, body: &[u8], now: u64) -> Result<(), Fault> {
        Presented::read(head, url, body, now)?.verify(&self.document, &mut Nonces::default(), now)
    }
}

#[test]
fn a_request_passes_once_and_a_forgery_does_not_spend_its_nonce() {
    let (caller, mut nonces) = (Caller::new(1), Nonces::default());
    for body in [BODY, b""] {
        let head = caller.signed(body);
        let mut verify = |url| Presented::read(&head, url, body, NOW)?.verify(&caller.document, &mut nonces, NOW);
        assert_eq!(verify("https://other.example/rpc?a=1"), Err(Fault::InvalidSignature));
        assert_eq!([verify(URL), verify(URL)], [Ok(()), Err(Fault::Replayed)]);
    }
}

#[test]
fn method_query_body_and_signer_are_all_bound() {
    let caller = Caller::new(1);
    let mut head = caller.signed(BODY);
    assert_eq!(caller.check(&head, URL, BODY, NOW), Ok(()));
    assert_eq!(caller.check(&head, &URL.replace('1', "2"), BODY, NOW), Err(Fault::InvalidSignature));
    assert_eq!(caller.check(&head, URL, b"[]", NOW), Err(Fault::InvalidContentDigest));
    assert_eq!(caller.check(&head, URL, b"", NOW), Err(Fault::InvalidContentDigest));
    assert_eq!(caller.check(&caller.signed(b""), URL, BODY, NOW), Err(Fault::Uncovered));
    assert_eq!(Caller::new(2).check(&head, URL, BODY, NOW), Err(Fault::InvalidDid));
    let impostor = Caller { key: Caller::new(2).key, ..Caller::new(1) };
    assert_eq!(caller.check(&impostor.signed(BODY), URL, BODY, NOW), Err(Fault::InvalidSignature));
    head.method = http::Method::PUT;
    assert_eq!(caller.check(&head, URL, BODY, NOW), Err(Fault::InvalidSignature));
}

#[test]
fn a_signature_is_good_from_a_minute_early_to_five_minutes_late() {
    let caller = Caller::new(1);
    let (head, stale) = (caller.signed(BODY), Err(Fault::InvalidTimestamp));
    let verdicts = [NOW - 61, NOW - 60, NOW + 300, NOW + 301].map(|now| caller.check(&head, URL, BODY, now));
    assert_eq!(verdicts, [stale, Ok(()), Ok(()), stale]);
    let presented = Presented::read(&head, URL, BODY, NOW).unwrap();
    assert_eq!(presented.verify(&caller.document, &mut Nonces::default(), NOW + 301), stale);
}

#[test]
fn each_spoiled_header_has_its_own_fault() {
    let caller = Caller::new(1);
    let long_nonce = format!("nonce=\"{}", "n".repeat(225));
    for (header, good, bad, fault) in [
        ("signature", "sig1", "sig2", Fault::InvalidRequest),
        ("signature", "=:", "=:!", Fault::InvalidRequest),
        ("signature-input", "\"@authority\"", "\"@method\"", Fault::InvalidRequest),
        ("signature-input", "@authority", "x-absent", Fault::InvalidRequest),
        ("signature-input", ";nonce", ";created=1;nonce", Fault::InvalidRequest),
        ("signature-input", "\"@method\" ", "", Fault::Uncovered),
        ("signature-input", "\"@target-uri\" ", "", Fault::Uncovered),
        ("signature-input", "created", "made", Fault::InvalidTimestamp),
        ("signature-input", "expires=18", "expires=17", Fault::InvalidTimestamp),
        ("signature-input", "expires=", "expires=-", Fault::InvalidTimestamp),
        ("signature-input", "1800000000;expires=18", "1700000000;expires=19", Fault::InvalidTimestamp),
        ("signature-input", "nonce", "tag", Fault::InvalidNonce),
        ("signature-input", "nonce=\"", &long_nonce, Fault::InvalidNonce),
        ("signature-input", "did:wba", "did:key", Fault::InvalidDid),
        ("signature-input", "#", "#other-", Fault::InvalidVerificationMethod),
        ("signature-input", ";keyid", ";alg=\"hmac-sha256\";keyid", Fault::InvalidVerificationMethod),
        ("signature-input", "nonce=\"", "nonce=\"x", Fault::InvalidSignature),
        ("content-digest", "sha-256", "md5", Fault::InvalidContentDigest),
        ("content-digest", "sha-256", "sha-512=:AAAA:, sha-256", Fault::InvalidContentDigest),
    ] {
        let mut head = caller.signed(BODY);
        let spoiled = head.headers[header].to_str().unwrap().replacen(good, bad, 1);
        head.headers.insert(header, spoiled.parse().unwrap());
        assert_eq!(caller.check(&head, URL, BODY, NOW), Err(fault), "{spoiled}");
    }
    assert_eq!(caller.check(&head("GET /"), URL, b"", NOW), Err(Fault::InvalidRequest));
}

#[test]
fn another_signers_choice_of_components_and_parameters_passes() {
    let (caller, mut head) = (Caller::new(1), head("GET /rpc?a=1"));
    let input = format!(
        r#"("x-list" "@path" "@query" "@target-uri" "@method");keyid="{}";alg="ed25519";nonce="a,b;c";created={NOW}"#,
        caller.did.key_id()
    );
    let base = format!(
        "\"x-list\": a, b\n\"@path\": /rpc\n\"@query\": ?a=1\n\"@target-uri\": {URL}\n\"@method\": GET\n\
         \"@signature-params\": {input}"
    );
    let signature = format!("relay=:AAAA:, own=:{}:", STANDARD.encode(caller.key.sign(base.as_bytes())));
    let input = format!(r#"own={input}, relay=("@method");created=1"#);
    for (name, value) in [("x-list", "a"), ("x-list", "b"), ("signature", &signature), ("signature-input", &input)] {
        head.headers.append(name, value.parse().unwrap());
    }
    assert_eq!(caller.check(&head, URL, b"", NOW), Ok(()));
}

#[test]
fn a_refusal_says_how_to_sign_unless_signing_would_not_help() {
    let refused = Fault::Replayed.response("agent.example\"\r\n");
    let challenge = refused.headers()["www-authenticate"].to_str().unwrap();
    assert!(challenge.starts_with(r#"DIDWba realm="agent.example", error="invalid_nonce", error_description=""#));
    assert_eq!((refused.status().as_u16(), refused.headers().contains_key("accept-signature")), (401, true));
    let forbidden = Fault::ForbiddenDid.response("agent.example");
    assert_eq!((forbidden.status().as_u16(), forbidden.headers().contains_key("accept-signature")), (403, false));
}

#[test]
fn no_change_to_the_parameters_passes() {
    let caller = Caller::new(1);
    let head = caller.signed(BODY);
    let good = head.headers["signature-input"].as_bytes();
    proptest!(seeded(), |(input in spoiled(good))| {
        if let Ok(value) = http::HeaderValue::from_bytes(&input) {
            let mut head = head.clone();
            head.headers.insert("signature-input", value);
            prop_assert_eq!(caller.check(&head, URL, BODY, NOW).is_ok(), input.trim_ascii() == good);
        }
    });
}
