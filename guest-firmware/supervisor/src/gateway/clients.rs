//! What particular stock clients need in order to work, and to show why they were stopped.

use cloister_policies::{Api, Party};
use http::{HeaderMap, HeaderValue, header};

const API_KEY: &str = "x-api-key";

#[derive(Clone, Copy, PartialEq)]
pub enum Client {
    /// It shows a body only if that is plain text.
    Git,
    /// The libraries of OpenAI and Anthropic. The first shows nothing of an answer but its `error.message`.
    Model,
    Other,
}

impl Client {
    pub fn of(headers: &HeaderMap) -> Self {
        if headers.get(header::USER_AGENT).is_some_and(|agent| agent.as_bytes().starts_with(b"git/")) {
            Self::Git
        } else if headers.contains_key("x-stainless-lang") {
            Self::Model
        } else {
            Self::Other
        }
    }
}

/// Anthropic's libraries send the key in one header or another, by version. This moves it to the one that the policy
/// names, where it is then screened like any other.
pub fn place_key(headers: &mut HeaderMap, party: &Party) {
    if party.api != Some(Api::Anthropic) {
        return;
    }
    let declares = |name| party.secrets.values().any(|credential| credential.header() == Some(name));
    let (from, to, scheme) = match (declares("authorization"), declares(API_KEY)) {
        (true, false) => (API_KEY, "authorization", "Bearer "),
        (false, true) => ("authorization", API_KEY, ""),
        _ => return,
    };
    let Some(value) = headers.remove(from) else { return };
    let key = value.as_bytes().strip_prefix(b"Bearer ").unwrap_or(value.as_bytes());
    if let Ok(value) = HeaderValue::from_bytes(&[scheme.as_bytes(), key].concat()) {
        headers.entry(to).or_insert(value);
    }
}
