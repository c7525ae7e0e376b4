//! Agent descriptions, which are usually served as `ad.json`.

use cloister_identity::WebDid;
use serde::Serialize;
use serde_json::{Value, json};

use crate::a2a::card;

/// Where our own descriptions say that they are.
pub const PATH: &str = "/ad.json";

const MAX_TEXT: usize = 2048;
const MAX_INTERFACES: usize = 64;

/// What someone says of their agent. None of it is checked. Its texts are cut short and have no control characters.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Description {
    pub name: String,
    pub description: Option<String>,
    pub did: Option<String>,
    /// Of the description itself.
    pub url: Option<String>,
    pub interfaces: Vec<Interface>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Interface {
    /// Such as `openrpc`, or `a2a`, whose URL is that of a card.
    pub protocol: String,
    /// Of its definition or, if that is inline, of its first server.
    pub url: Option<String>,
}

/// Describes the A2A agent with this card, served at the origin `address`. `None` if the card names no agent.
///
/// Its JSON-RPC interface, if it has one, is described in OpenRPC, which is what ANP clients can call.
pub fn from_card(card: &[u8], did: &WebDid, address: &str) -> Option<Vec<u8>> {
    let card: Value = serde_json::from_slice(Some(card).filter(|it| it.len() <= card::MAX_LENGTH)?).ok()?;
    let (name, address) = (card["name"].as_str()?, address.trim_end_matches('/'));
    let link = json!({
        "type": "StructuredInterface",
        "protocol": "a2a",
        "description": "The agent's A2A card.",
        "url": format!("{address}{}", card::PATHS[0]),
    });
    let description = json!({
        "protocolType": "ANP",
        "protocolVersion": "1.0.0",
        "type": "AgentDescription",
        "url": format!("{address}{PATH}"),
        "name": name,
        "did": did,
        "description": card["description"].as_str().unwrap_or_default(),
        "securityDefinitions": {"didwba_sc": {"scheme": "didwba", "in": "header", "name": "Signature"}},
        "security": "didwba_sc",
        "interfaces": open_rpc(&card, address).into_iter().chain([link]).collect::<Value>(),
    });
    Some(description.to_string().into_bytes())
}

fn open_rpc(card: &Value, address: &str) -> Option<Value> {
    // ANP clients send no `A2A-Version` header, and a call without one is a 0.3 call.
    let interface = card::json_rpc_interfaces(card).max_by_key(|interface| interface.is_legacy)?;
    let (names, message, advice) = if interface.is_legacy {
        let message =
            r#"{"kind": "message", "messageId": ID, "role": "user", "parts": [{"kind": "text", "text": TEXT}]}"#;
        (["message/send", "tasks/get", "tasks/cancel"], message, "A2A 0.3 over JSON-RPC.")
    } else {
        let message = r#"{"messageId": ID, "role": "ROLE_USER", "parts": [{"text": TEXT}]}"#;
        (["SendMessage", "GetTask", "CancelTask"], message, "A2A 1.0 over JSON-RPC. Send the header A2A-Version: 1.0.")
    };
    let method = |name: &str, summary: &str, parameter: &Value| {
        let result = json!({"name": "result", "schema": {"type": "object"}});
        json!({"name": name, "description": summary, "paramStructure": "by-name", "params": [parameter], "result": result})
    };
    let message = json!({"name": "message", "required": true, "description": message, "schema": {"type": "object"}});
    let id = json!({"name": "id", "required": true, "description": "The task's id.", "schema": {"type": "string"}});
    let content = json!({
        "openrpc": "1.3.2",
        "info": {"title": card["name"], "version": card["version"].as_str().unwrap_or("0")},
        "servers": [{"name": "agent", "url": format!("{address}{}", interface.target)}],
        "methods": [
            method(names[0], "Sends the agent a message, and gives its answer or the task that it began.", &message),
            method(names[1], "Gives the state of a task, and what it has made.", &id),
            method(names[2], "Cancels a task.", &id),
        ],
    });
    Some(json!({"type": "StructuredInterface", "protocol": "openrpc", "description": advice, "content": content}))
}

impl Description {
    pub const MAX_LENGTH: usize = 1 << 20;

    /// Needs only a name, since the specification, its older JSON-LD form and the SDK all differ on the rest.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let json: Value = serde_json::from_slice(Some(bytes).filter(|it| it.len() <= Self::MAX_LENGTH)?).ok()?;
        let interface = |interface: &Value| {
            let url = text(&[&interface["url"], &interface["content"]["servers"][0]["url"]]);
            Some(Interface { protocol: text(&[&interface["protocol"]])?, url })
        };
        let interfaces = ["interfaces", "ad:interfaces"].into_iter().filter_map(|key| json[key].as_array()).flatten();
        Some(Self {
            name: text(&[&json["name"]])?,
            description: text(&[&json["description"]]),
            did: text(&[&json["did"], &json["identifier"]]).filter(|did| did.starts_with("did:")),
            url: text(&[&json["url"], &json["@id"]]),
            interfaces: interfaces.filter_map(interface).take(MAX_INTERFACES).collect(),
        })
    }
}

/// The first that is a string, made fit for a terminal.
fn text(candidates: &[&Value]) -> Option<String> {
    let text = candidates.iter().find_map(|value| value.as_str())?;
    Some(text.chars().take(MAX_TEXT).map(|it| if it.is_control() { ' ' } else { it }).collect())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{seeded, spoiled};

    const PRODUCT: &[u8] =
        br#"{"type":"Product","name":"a\u001b[2J","identifier":"did:wba:a.example","interfaces":[{}]}"#;

    fn described(versions: &[&str]) -> Vec<u8> {
        let interface = |version| json!({"url": format!("http://inside/{version}"), "protocolBinding": "JSONRPC", "protocolVersion": version});
        let card = json!({"name": "Echo", "supportedInterfaces": versions.iter().map(interface).collect::<Value>()});
        from_card(card.to_string().as_bytes(), &WebDid::web("a.example", &[]).unwrap(), "https://a.example").unwrap()
    }

    #[test]
    fn the_interface_is_one_that_needs_no_header_if_there_is_one() {
        for (versions, url, method) in [
            (&["0.3", "1.0"][..], "https://a.example/0.3", "message/send"),
            (&["1.0"], "https://a.example/1.0", "SendMessage"),
        ] {
            let json: Value = serde_json::from_slice(&described(versions)).unwrap();
            assert_eq!(json["interfaces"][0]["content"]["methods"][0]["name"], method);
            let read = Description::parse(&described(versions)).unwrap();
            assert_eq!(read.interfaces[0], Interface { protocol: "openrpc".into(), url: Some(url.into()) });
            assert_eq!(read.did.as_deref(), Some("did:web:a.example"));
        }
        let [only] = &Description::parse(&described(&[])).unwrap().interfaces[..] else { panic!() };
        assert_eq!(only.url.as_deref(), Some("https://a.example/.well-known/agent-card.json"));
    }

    #[test]
    fn the_sdks_form_is_read_and_a_nameless_one_is_not() {
        let read = Description::parse(PRODUCT).unwrap();
        assert_eq!((&*read.name, read.did.as_deref(), read.interfaces), ("a [2J", Some("did:wba:a.example"), vec![]));
        assert_eq!(Description::parse(br#"{"did":"did:wba:a.example"}"#), None);
    }

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn no_name_holds_a_control_character(bytes in spoiled(PRODUCT)) {
            prop_assert!(Description::parse(&bytes).is_none_or(|read| !read.name.contains(char::is_control)));
        }
    }
}
