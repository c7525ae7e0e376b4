//! Gives the same bytes to every reader of A2A and ANP. What comes before a first zero byte is a request's target.
#![no_main]

use std::sync::LazyLock;

use cloister_identity::{Document, SigningKey, WebDid};
use cloister_protocol::a2a::{Listing, Sniffer, Topic, card};
use cloister_protocol::anp::{self, Nonces, Presented, description, discovery};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Method, Request};
use serde_json::{Value, json};

const ADDRESS: &str = "https://agent.example";
const NOW: u64 = 1_800_000_000;
const SEEDS: [&str; 7] = [
    r#"{"method":"SendMessage","params":{"message":{"taskId":"t","contextId":"c"},"pageSize":1}}"#,
    "/v1/tasks/t/pushNotificationConfigs?pageToken=cloister.e30&contextId=c\0",
    "data: {\"result\":{\"task\":{\"id\":\"t\",\"contextId\":\"c\"}}}\r\n\r\n",
    r#"{"tasks":[{"id":"t","status":{"timestamp":"2026-01-01T00:00:00Z"}}],"nextPageToken":"n"}"#,
    r#"{"name":"n","url":"http://a/b","security":[{"s":[]}],"securitySchemes":{"s":{"type":"oauth2"}},"skills":[{}]}"#,
    r#"{"name":"n","items":[{"@id":"/a"}],"next":"/b","interfaces":[{"protocol":"p","url":"/c"}]}"#,
    r#"sig1=("@method" "@target-uri" "content-digest");created=1800000000;nonce="n";keyid="did:web:a.example#key-1""#,
];

static KEY: LazyLock<SigningKey> = LazyLock::new(|| SigningKey::from_seed(&[1; 32]));
static DID: LazyLock<WebDid> = LazyLock::new(|| WebDid::web("a.example", &[]).unwrap());
static DOCUMENT: LazyLock<Document> =
    LazyLock::new(|| Document::verify(&DID, Document::publish(&DID, &KEY, &[], NOW).to_string().as_bytes()).unwrap());

libfuzzer_sys::fuzz_target!(init: seed(), |input: &[u8]| {
    let split = input.iter().position(|&byte| byte == 0);
    let (target, body) = split.map_or((&b"/tasks"[..], input), |at| (&input[..at], &input[at + 1..]));
    for method in [Method::GET, Method::POST] {
        if let Ok(request) = Request::builder().method(method).uri(target).body(()) {
            read_call(&request.into_parts().0, body);
        }
    }
    read_reply(body);
    read_card(body);
    read_signature(body);
    discovery::Page::parse(body);
    description::Description::parse(body);
});

fn seed() {
    let corpus = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus/agent_wire");
    std::fs::create_dir_all(&corpus).unwrap();
    for (index, seed) in SEEDS.iter().enumerate() {
        std::fs::write(corpus.join(format!("seed-{index}")), seed).unwrap();
    }
}

fn read_call(head: &Parts, body: &[u8]) {
    if let Topic::Task { id, .. } | Topic::Context(id) = Topic::of(head, body) {
        assert!((1..=256).contains(&id.len()));
    }
    let mut listing = Listing::new(head, body);
    let token = listing.absorb(body).ok().flatten();
    listing.request(token.as_deref());
    serde_json::from_slice::<serde::de::IgnoredAny>(&listing.finish()).unwrap();
}

/// Where a reply is split must not matter.
fn read_reply(body: &[u8]) {
    for kind in ["application/json", "text/event-stream"] {
        let headers = HeaderMap::from_iter([(http::header::CONTENT_TYPE, HeaderValue::from_static(kind))]);
        let (mut whole, mut split) = (Sniffer::new(&headers), Sniffer::new(&headers));
        let found: Vec<_> = body.chunks(1 + body.len() % 7).flat_map(|chunk| split.push(chunk)).collect();
        assert_eq!((whole.push(body), whole.finish()), (found, split.finish()));
    }
}

fn read_card(body: &[u8]) {
    description::from_card(body, &DID, ADDRESS);
    assert!(card::verify(body, &KEY.did()).is_err(), "a fuzzer cannot sign");
    let Ok(published) = card::publish(body, ADDRESS, json!({}), &KEY) else { return };
    let moved = card::verify(&published, &KEY.did()).unwrap().relocate("http://127.0.0.1:1/token", &KEY);
    let moved: Value = serde_json::from_slice(&moved).unwrap();
    for interface in moved["supportedInterfaces"].as_array().unwrap() {
        assert!(interface["url"].as_str().unwrap().starts_with("http://127.0.0.1:1/token"));
    }
}

/// The nonce is new each time, so no header from the fuzzer can be the one that was signed.
fn read_signature(body: &[u8]) {
    let Ok(value) = HeaderValue::from_bytes(body) else { return };
    let mut signed = Request::new(()).into_parts().0;
    anp::sign(&mut signed, ADDRESS, b"{}", &KEY, &DID.key_id(), NOW);
    for name in ["signature-input", "signature"] {
        let mut head = signed.clone();
        head.headers.insert(name, value.clone());
        let verdict = Presented::read(&head, ADDRESS, b"{}", NOW);
        assert!(verdict.and_then(|it| it.verify(&DOCUMENT, &mut Nonces::default(), NOW)).is_err());
    }
}
