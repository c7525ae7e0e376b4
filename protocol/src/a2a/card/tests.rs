use proptest::prelude::*;

use super::*;
use crate::testing::{seeded, spoiled};

const ADDRESS: &str = "https://agent.example";

fn key() -> SigningKey {
    SigningKey::from_seed(&[1; 32])
}

fn original() -> Value {
    json!({
        "name": "Café",
        "skills": [],
        "url": "http://inside:50051",
        "preferredTransport": "GRPC",
        "additionalInterfaces": [{"url": "http://inside:8000/old?a=1", "transport": "JSONRPC"}],
        "supportedInterfaces": [
            {"url": "http://inside:50051", "protocolBinding": "GRPC"},
            {"url": "wss://inside/socket", "protocolBinding": "urn:socket"},
            {"url": "http://user@inside:8000", "protocolBinding": "HTTP+JSON"},
        ],
        "supported_interfaces": [{"url": "http://inside/twin"}],
        "capabilities": {"extensions": [{"uri": ATTESTATION, "params": {"by": "inside"}}, {"uri": "urn:other"}]},
        "signatures": [{"protected": "inside", "signature": "inside"}],
    })
}

fn published(original: &Value) -> Result<Value, InvalidCard> {
    let card = publish(original.to_string().as_bytes(), ADDRESS, json!({"by": "supervisor"}), &key())?;
    Ok(serde_json::from_slice(&card).unwrap())
}

fn verified(card: &Value) -> Result<VerifiedCard, InvalidCard> {
    verify(card.to_string().as_bytes(), &key().did())
}

#[test]
fn a_published_card_keeps_nothing_that_leads_elsewhere() {
    let card = published(&original()).unwrap();
    assert!(!card.to_string().contains("inside"), "{card:#}");
    assert_eq!(card["supportedInterfaces"], json!([{"url": ADDRESS, "protocolBinding": "HTTP+JSON"}]));
    assert_eq!([&card["url"], &card["preferredTransport"]], ["https://agent.example/old?a=1", "JSONRPC"]);
    let extensions = &card["capabilities"]["extensions"];
    assert_eq!([&extensions[0]["uri"], &extensions[1]["params"]["by"]], ["urn:other", "supervisor"]);
}

#[test]
fn a_card_of_the_old_kind_gains_the_new_list() {
    let interface = json!({"url": "https://agent.example/", "protocolBinding": "JSONRPC", "protocolVersion": "0.3.0"});
    assert_eq!(published(&json!({"url": "http://inside/"})).unwrap()["supportedInterfaces"], json!([interface]));
}

#[test]
fn a_card_that_cannot_be_served_is_refused() {
    let grpc = json!({"url": "http://inside/", "preferredTransport": "grpc"});
    assert_eq!(published(&grpc), Err(InvalidCard::NoInterface));
    assert_eq!(published(&json!({"url": "http://inside/a b"})), Err(InvalidCard::NoInterface));
    assert_eq!(published(&json!({"url": "/", "name": "n".repeat(MAX_LENGTH / 2)})), Err(InvalidCard::TooLarge));
    assert_eq!(published(&json!([])), Err(InvalidCard::Malformed("it is not an object".into())));
}

#[test]
fn no_field_changes_unnoticed_even_one_that_the_sdks_ignore() {
    let card = published(&original()).unwrap();
    assert!(verified(&card).is_ok());
    for (field, value) in [("name", json!("Other")), ("url", json!("https://other")), ("new", json!([]))] {
        let mut changed = card.clone();
        changed[field] = value;
        assert_eq!(verified(&changed).err(), Some(InvalidCard::Forged), "{field}");
    }
    assert_eq!(verify(card.to_string().as_bytes(), &SigningKey::generate().did()).err(), Some(InvalidCard::Forged));
}

#[test]
fn an_sdks_view_does_not_pass_for_the_card() {
    let card = published(&original()).unwrap();
    let mut view: Value = serde_json::from_str(&view::all(&card)[0]).unwrap();
    view["signatures"] = card["signatures"].clone();
    assert_eq!(verified(&view).err(), Some(InvalidCard::Forged));
}

#[test]
fn a_relocated_card_is_the_proxys_and_keeps_the_extension() {
    let (card, proxy) = (published(&original()).unwrap(), SigningKey::generate());
    let moved = verified(&card).unwrap().relocate("http://127.0.0.1:1/token/", &proxy);
    assert_eq!(verify(&moved, &key().did()).err(), Some(InvalidCard::Forged));
    let moved = verify(&moved, &proxy.did()).unwrap();
    assert_eq!(moved.json()["additionalInterfaces"][0]["url"], "http://127.0.0.1:1/token/old?a=1");
    assert_eq!(moved.json()["capabilities"], card["capabilities"]);
}

#[test]
fn each_view_drops_what_its_reader_drops() {
    let card = json!({
        "name": "é\u{7f}", "description": "", "unknown": 1, "url": "/", "protocolVersion": "0.3.0",
        "capabilities": {"streaming": false, "extensions": [{"required": false, "params": {"a": [{}, null, 0]}}]},
        "securitySchemes": {"key": {"type": "apiKey", "in": "header"}},
        "security": [{"key": []}],
    });
    let capabilities = r#"{"capabilities":{"extensions":[{"params":{"a":[0]}}],"streaming":false}"#;
    assert_eq!(
        view::all(&card),
        [
            format!("{capabilities},\"name\":\"é\u{7f}\"}}"),
            format!(
                "{capabilities},\"name\":\"é\u{7f}\",{}",
                r#""securitySchemes":{"key":{"apiKeySecurityScheme":{"location":"header"}}}}"#
            ),
            capabilities.replace("[0]}", r#"[0]},"required":false"#)
                + r#","name":"\u00e9\u007f","securitySchemes":{"key":{"in":"header"}},"url":"/"}"#,
        ]
    );
}

proptest! {
    #![proptest_config(seeded())]
    #[test]
    fn whatever_is_published_verifies_and_stays_at_its_address(original in spoiled(original().to_string().as_bytes())) {
        if let Ok(card) = publish(&original, ADDRESS, json!({}), &key()) {
            let card = verify(&card, &key().did()).unwrap();
            for interface in card.json()["supportedInterfaces"].as_array().unwrap() {
                let url: http::Uri = interface["url"].as_str().unwrap().parse().unwrap();
                prop_assert_eq!(url.host(), Some("agent.example"));
            }
        }
    }
}

#[test]
fn no_extended_card_is_offered() {
    let interface = json!({ "url": "http://a.test/", "protocolBinding": "JSONRPC", "protocolVersion": "1.0" });
    let capabilities = json!({ "extendedAgentCard": true, "streaming": true });
    let own = json!({ "supportedInterfaces": [interface], "capabilities": capabilities, "supportsAuthenticatedExtendedCard": true });
    let card = publish(own.to_string().as_bytes(), "http://b.test", json!({}), &SigningKey::generate()).unwrap();
    let card = String::from_utf8(card).unwrap();
    assert!(card.contains("streaming") && !card.to_lowercase().contains("extended"), "{card}");
}
