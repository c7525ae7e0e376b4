//! The places in a card that say where the agent is.

use http::uri::PathAndQuery;
use serde_json::{Value, json};

use super::InvalidCard;

/// Each list of interfaces, and the field that names a binding in it. The second is 0.3's.
const LISTS: [(&str, &str); 2] = [("supportedInterfaces", "protocolBinding"), ("additionalInterfaces", "transport")];

/// Where a card says that JSON-RPC calls go.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JsonRpcInterface {
    /// A path, with any query.
    pub target: String,
    pub tenant: Option<String>,
    /// Whether it speaks 0.3 rather than 1.x.
    pub is_legacy: bool,
}

/// Those of a card that has been published, in its order of preference.
pub fn json_rpc_interfaces(card: &Value) -> impl Iterator<Item = JsonRpcInterface> {
    let listed = card["supportedInterfaces"].as_array().into_iter().flatten();
    listed.filter(|interface| interface["protocolBinding"] == "JSONRPC").filter_map(|interface| {
        let target = target(interface["url"].as_str()?)?;
        Some(JsonRpcInterface {
            target: if target.starts_with('/') { target.to_owned() } else { format!("/{target}") },
            tenant: interface["tenant"].as_str().filter(|tenant| !tenant.is_empty()).map(str::to_owned),
            is_legacy: interface["protocolVersion"].as_str().is_some_and(|version| version.starts_with("0.")),
        })
    })
}

/// Drops each interface that cannot be served, and gives a 0.3 card the list that 1.0 reads.
pub fn keep_http(card: &mut Value) -> Result<(), InvalidCard> {
    let fields = card.as_object_mut().ok_or(InvalidCard::NoInterface)?;
    for ((list, binding), twin) in LISTS.into_iter().zip(["supported_interfaces", "additional_interfaces"]) {
        // SDKs read either spelling, so an address left under the other could lead a client round the sandbox.
        let twin = fields.remove(twin);
        if let Some(Value::Array(mut interfaces)) = fields.remove(list).or(twin) {
            interfaces.retain(|interface| is_http(&interface["url"], &interface[binding]));
            fields.insert(list.into(), interfaces.into());
        }
    }
    fields.remove("preferred_transport");

    let main = fields.remove("url").map(|url| {
        let transport = fields.remove("preferredTransport").filter(Value::is_string);
        json!({"url": url, "transport": transport.unwrap_or("JSONRPC".into())})
    });
    let others = fields.get("additionalInterfaces").and_then(Value::as_array).into_iter().flatten();
    let mut old: Vec<_> =
        main.iter().chain(others).filter(|it| is_http(&it["url"], &it["transport"])).cloned().collect();
    old.dedup();
    if let Some(first) = old.first() {
        fields.insert("url".into(), first["url"].clone());
        fields.insert("preferredTransport".into(), first["transport"].clone());
    }

    let version = fields.get("protocolVersion").and_then(Value::as_str).filter(|it| it.len() < 16);
    let version = version.unwrap_or("0.3.0").to_owned();
    let upgraded =
        |old: &Value| json!({"url": old["url"], "protocolBinding": old["transport"], "protocolVersion": version});
    let current = fields.entry("supportedInterfaces").or_insert_with(|| old.iter().map(upgraded).collect());
    current.get(0).map(drop).ok_or(InvalidCard::NoInterface)
}

/// Puts `base` in the place of each interface's origin.
pub fn relocate(card: &mut Value, base: &str) {
    let relocate = |holder: &mut Value| {
        if let Some(url) = holder.get_mut("url") {
            *url =
                format!("{}{}", base.trim_end_matches('/'), url.as_str().and_then(target).unwrap_or_default()).into();
        }
    };
    relocate(card);
    for (list, _) in LISTS {
        card.get_mut(list).and_then(Value::as_array_mut).into_iter().flatten().for_each(relocate);
    }
}

fn is_http(url: &Value, binding: &Value) -> bool {
    let is_grpc = binding.as_str().is_some_and(|name| name.eq_ignore_ascii_case("GRPC"));
    !is_grpc && url.as_str().and_then(target).is_some()
}

/// What follows the origin. It is empty or starts with `/` or `?`, so it cannot change the origin it is put after.
fn target(url: &str) -> Option<&str> {
    let url = url.split('#').next()?;
    let target = match url.split_once("://") {
        _ if url.starts_with('/') => url,
        Some((scheme, rest)) if ["http", "https"].contains(&&*scheme.to_ascii_lowercase()) => {
            rest.find(['/', '?']).map_or("", |start| &rest[start..])
        }
        _ => return None,
    };
    (target.is_empty() || target.parse::<PathAndQuery>().is_ok()).then_some(target)
}
