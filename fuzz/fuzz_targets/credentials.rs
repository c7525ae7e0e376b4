//! DIDs, documents, JWS, credentials, presentations and status lists.
//!
//! The input is read as it is, and also signed first, since a fuzzer cannot sign and much is parsed only after that check.
#![no_main]

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use cloister_identity::credential::{
    Agent, Attestation, Audience, Credential, Format, Presentation, StatusEntry, StatusList, Terms,
};
use cloister_identity::{Digest, Document, Jws, SigningKey, WebDid, jcs};
use serde_json::{Value, json};

const NOW: u64 = 1_800_000_000;
const END: u64 = NOW + 100;
const LIST: &str = "https://example.com/status";
const AUDIENCE: Audience = Audience { challenge: "n", domain: "d" };

/// Every party is this one, so that all inputs reach far.
static KEY: LazyLock<SigningKey> = LazyLock::new(|| SigningKey::from_seed(&[1; 32]));
static DOCUMENT: LazyLock<Document> = LazyLock::new(|| KEY.did().into());
static AGENT: LazyLock<Agent> = LazyLock::new(|| Agent { name: "a".into(), role: None, may: ["book".into()].into() });
static ROOT: LazyLock<Credential> = LazyLock::new(|| chain(&[], Format::Json).remove(0));
static LISTS: LazyLock<[Credential; 1]> =
    LazyLock::new(|| [StatusList::default().publish(LIST, &(&*KEY).into(), &terms(Format::Jwt))]);
static WEB_DIDS: LazyLock<[WebDid; 2]> = LazyLock::new(|| {
    [WebDid::wba("example.com", &[], &KEY.did()), WebDid::web("example.com", &[])].map(Result::unwrap)
});

libfuzzer_sys::fuzz_target!(init: seed(), |bytes: &[u8]| {
    if let Ok(text) = str::from_utf8(bytes) {
        read_text(text);
    }
    if let Ok(json) = jcs::parse(bytes) {
        let canonical = jcs::canonical(&json);
        // Short numbers can grow, and take the text over the limit.
        if canonical.len() <= jcs::MAX_LENGTH {
            assert_eq!(jcs::canonical(&jcs::parse(canonical.as_bytes()).expect("canonical JSON reads back")), canonical);
        }
        let [bound, _] = WEB_DIDS.each_ref().map(|did| Document::verify(did, bytes));
        assert!(bound.is_err() || bound.is_ok_and(|it| it.asserts("#key-1") == Some(KEY.did())), "a key was swapped");
        Credential::from_json(json.clone()).into_iter().for_each(judge);
        Presentation::from_json(json).into_iter().for_each(judge_presentation);
        for kind in ["vc+jwt", "vp+jwt"] {
            read_text(&Jws::sign(kind, &KEY.did().key_id(), bytes, &KEY).to_string());
        }
    }
});

fn read_text(text: &str) {
    assert!(text.parse::<WebDid>().into_iter().all(|did| !did.document_url().contains(['@', '?', '#', '\\'])));
    assert!(text.parse::<Jws>().into_iter().all(|jws| jws.to_string() == text));
    assert!(Document::of_key(text).into_iter().all(|document| document.id() == text));
    Credential::from_jwt(text).into_iter().for_each(judge);
    Presentation::from_jwt(text).into_iter().for_each(judge_presentation);
}

fn judge(credential: Credential) {
    let did = KEY.did();
    Attestation::verify(&credential, &did, &did, NOW).ok();
    ROOT.verify(&DOCUMENT, std::slice::from_ref(&credential), NOW).ok();
    if let Ok(held) = Agent::verify_with_status(&[ROOT.clone(), credential], &did, &did, &*LISTS, NOW) {
        assert!(held.agent().name == AGENT.name && held.agent().may.is_subset(&AGENT.may) && held.until() <= END);
    }
}

fn judge_presentation(presentation: Presentation) {
    if let Ok(presented) = presentation.verify(&DOCUMENT, AUDIENCE, NOW) {
        presented.credentials().iter().cloned().for_each(judge);
    }
}

fn terms(format: Format) -> Terms {
    Terms { format, ..Terms::between(NOW, END) }
}

fn chain(parents: &[Credential], format: Format) -> Vec<Credential> {
    let terms = Terms { status: Some(StatusEntry { list: LIST.into(), index: 9 }), ..terms(format) };
    AGENT.issue_on(terms, parents, &KEY, &KEY.did()).expect("a chain")
}

fn seed() {
    let (did, mut seeds) = (KEY.did(), Vec::<Value>::new());
    let (measurement, assurance) = ("00".into(), "simulated".into());
    let attestation = Attestation { owner: did, workload: Digest::of(b""), measurement, tcb: json!([1.5]), assurance };
    let mut credentials = vec![attestation.issue(&KEY, &did, NOW, END), LISTS[0].clone()];
    for format in [Format::Json, Format::Jwt] {
        credentials.extend(chain(std::slice::from_ref(&ROOT), format));
        let shown = Presentation::sign(&credentials[..1], &(&*KEY).into(), AUDIENCE, format, NOW);
        seeds.push(json!(shown.expect("a presentation")));
    }
    seeds.extend(credentials.iter().flat_map(|it| [json!(it), it.alleged().expect("a credential")]));
    seeds.extend(WEB_DIDS.iter().map(|it| Document::publish(it, &KEY, &[("Agent", LIST)], NOW)));
    let names = [did.to_string(), WEB_DIDS[0].to_string(), LISTS[0].jwt().expect("a JWT").into()];
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus/credentials");
    fs::create_dir_all(&folder).expect("a corpus folder");
    for (number, seed) in seeds.iter().map(Value::to_string).chain(names).enumerate() {
        fs::write(folder.join(format!("seed-{number}")), seed).expect("a seed");
    }
}
