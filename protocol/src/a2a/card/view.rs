//! The bytes over which the A2A SDKs check a card's signature.
//!
//! Each reads the card into its own types and writes it out again. That loses unknown fields and defaults, and then
//! it strips whatever is empty. The specification keeps empty required fields, but no SDK does.

use std::fmt::Write;

use cloister_identity::jcs;
use serde_json::{Map, Value, json};

use self::Shape::{Any, Fields, Flag, MapOf, Unless};

/// What a reader keeps of a value, or of each item if it is a list.
enum Shape {
    Any,
    /// Left out when false.
    Flag,
    /// Left out when it is this default.
    Unless(&'static str),
    /// Names to keep whole, separated by spaces, and fields with shapes of their own.
    Fields(&'static str, &'static [(&'static str, Shape)]),
    MapOf(&'static Shape),
}

const PROVIDER: Shape = Fields("url organization", &[]);
const REQUIREMENT: Shape = Fields("", &[("schemes", MapOf(&Fields("list", &[])))]);
const FLOW: Shape =
    Fields("authorizationUrl deviceAuthorizationUrl tokenUrl refreshUrl scopes", &[("pkceRequired", Flag)]);
const FLOWS: [(&str, Shape); 5] = [
    ("authorizationCode", FLOW),
    ("clientCredentials", FLOW),
    ("implicit", FLOW),
    ("password", FLOW),
    ("deviceCode", FLOW),
];
const SCHEME: Shape = Fields(
    "",
    &[
        ("apiKeySecurityScheme", Fields("description location name", &[])),
        ("httpAuthSecurityScheme", Fields("description scheme bearerFormat", &[])),
        ("oauth2SecurityScheme", Fields("description oauth2MetadataUrl", &[("flows", Fields("", &FLOWS))])),
        ("openIdConnectSecurityScheme", Fields("description openIdConnectUrl", &[])),
        ("mtlsSecurityScheme", Fields("description", &[])),
    ],
);
const EXTENSION: Shape = Fields("uri description params", &[("required", Flag)]);
const CARD: Shape = Fields(
    "name description version documentationUrl iconUrl defaultInputModes defaultOutputModes",
    &[
        ("supportedInterfaces", Fields("url protocolBinding tenant protocolVersion", &[])),
        ("provider", PROVIDER),
        ("capabilities", Fields("streaming pushNotifications extendedAgentCard", &[("extensions", EXTENSION)])),
        ("securitySchemes", MapOf(&SCHEME)),
        ("securityRequirements", REQUIREMENT),
        (
            "skills",
            Fields(
                "id name description tags examples inputModes outputModes",
                &[("securityRequirements", REQUIREMENT)],
            ),
        ),
    ],
);

const OLD_SCHEME: Shape = Fields(
    "description in name scheme bearerFormat oauth2MetadataUrl openIdConnectUrl",
    &[("flows", MapOf(&Fields("authorizationUrl tokenUrl refreshUrl scopes", &[])))],
);
const OLD_EXTENSION: Shape = Fields("uri description params required", &[]);
const OLD_CARD: Shape = Fields(
    "name description version url documentationUrl iconUrl defaultInputModes defaultOutputModes security \
     supportsAuthenticatedExtendedCard",
    &[
        ("preferredTransport", Unless("JSONRPC")),
        ("protocolVersion", Unless("0.3.0")),
        ("additionalInterfaces", Fields("url transport", &[])),
        ("provider", PROVIDER),
        (
            "capabilities",
            Fields("streaming pushNotifications stateTransitionHistory", &[("extensions", OLD_EXTENSION)]),
        ),
        ("securitySchemes", MapOf(&OLD_SCHEME)),
        ("skills", Fields("id name description tags examples inputModes outputModes security", &[])),
    ],
);

/// The views of the 1.x SDKs for JavaScript and Python, which are mostly the same, and of 0.3's if it can use the card.
pub fn all(card: &Value) -> Vec<String> {
    let view = |shape: &Shape, card: &Value| jcs::canonical(&shape.keep(card).unwrap_or(json!({})));
    let mut views = vec![view(&CARD, card), view(&CARD, &upgraded(card.clone()))];
    views.extend(card.get("url").map(|_| in_ascii(&view(&OLD_CARD, card))));
    views.dedup();
    views
}

impl Shape {
    fn keep(&self, value: &Value) -> Option<Value> {
        match (self, value) {
            (_, Value::Null) | (Flag, Value::Bool(false)) => None,
            (Unless(default), Value::String(text)) if text == default => None,
            (_, Value::String(text)) if text.is_empty() => None,
            (_, Value::Array(items)) => {
                let kept: Vec<_> = items.iter().filter_map(|item| self.keep(item)).collect();
                (!kept.is_empty()).then_some(kept.into())
            }
            (_, Value::Object(fields)) => {
                let kept = fields.iter().filter_map(|(key, value)| Some((key.clone(), self.field(key)?.keep(value)?)));
                Some(kept.collect::<Map<_, _>>()).filter(|kept| !kept.is_empty()).map(Value::from)
            }
            _ => Some(value.clone()),
        }
    }

    fn field(&self, key: &str) -> Option<&Self> {
        match self {
            Fields(whole, _) if !key.is_empty() && whole.split(' ').any(|name| name == key) => Some(&Any),
            Fields(_, shaped) => shaped.iter().find(|(name, _)| *name == key).map(|(_, shape)| shape),
            MapOf(shape) => Some(shape),
            Any | Flag | Unless(_) => Some(&Any),
        }
    }
}

/// Python's 1.x SDK turns 0.3's fields into their successors before it checks anything.
fn upgraded(mut card: Value) -> Value {
    if card["supportsAuthenticatedExtendedCard"] == true
        && let Some(capabilities) = card["capabilities"].as_object_mut()
    {
        capabilities.entry("extendedAgentCard").or_insert(true.into());
    }
    upgrade_requirements(&mut card);
    card["skills"].as_array_mut().into_iter().flatten().for_each(upgrade_requirements);
    card["securitySchemes"].as_object_mut().into_iter().flat_map(Map::values_mut).for_each(upgrade_scheme);
    card
}

fn upgrade_requirements(holder: &mut Value) {
    let (Some(old), None) = (holder["security"].as_array(), holder.get("securityRequirements")) else { return };
    let upgrade = |requirement: &Value| {
        let schemes = requirement.as_object().into_iter().flatten();
        json!({"schemes": schemes.map(|(name, scopes)| (name.clone(), json!({"list": scopes}))).collect::<Map<_, _>>()})
    };
    holder["securityRequirements"] = old.iter().map(upgrade).collect();
}

fn upgrade_scheme(scheme: &mut Value) {
    let name = match scheme["type"].as_str() {
        Some("apiKey") => "apiKeySecurityScheme",
        Some("http") => "httpAuthSecurityScheme",
        Some("oauth2") => "oauth2SecurityScheme",
        Some("openIdConnect") => "openIdConnectSecurityScheme",
        Some("mutualTLS") => "mtlsSecurityScheme",
        _ => return,
    };
    scheme["location"] = scheme["in"].take();
    // 1.0 has room for one flow.
    if let Some((flow, _)) = FLOWS.iter().find(|(flow, _)| !scheme["flows"][flow].is_null()) {
        scheme["flows"] = json!({*flow: scheme["flows"][flow]});
    }
    *scheme = json!({name: scheme.take()});
}

/// 0.3's SDK uses Python's own JSON writer in place of RFC 8785.
fn in_ascii(json: &str) -> String {
    json.encode_utf16().fold(String::new(), |mut ascii, unit| {
        match u8::try_from(unit) {
            Ok(byte @ ..0x7f) => ascii.push(byte.into()),
            _ => write!(ascii, "\\u{unit:04x}").expect("a string takes any text"),
        }
        ascii
    })
}
