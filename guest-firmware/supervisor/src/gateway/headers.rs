//! Keeps what is about one connection, or about routing, from crossing the gateway.

use std::collections::BTreeMap;

use cloister_policies::Origin;
pub use cloister_protocol::headers::strip_hop_by_hop;
use cloister_protocol::peer::HEADER_PREFIX;
use http::request::Parts;
use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderName, HeaderValue, Version, header};

/// Some servers let these replace the method, host or path that was judged.
const REROUTING: [&str; 10] = [
    "x-http-method",
    "x-http-method-override",
    "x-method-override",
    "forwarded",
    "x-forwarded-host",
    "x-forwarded-prefix",
    "x-forwarded-uri",
    "x-host",
    "x-original-url",
    "x-rewrite-url",
];

pub fn rebuild_request(head: &mut Parts, origin: &Origin) {
    let chunked = head.headers.contains_key(header::TRANSFER_ENCODING);
    strip_hop_by_hop(&mut head.headers);
    // To some servers, an underscore in a header's name is a hyphen.
    retain(&mut head.headers, |name| {
        !REROUTING.iter().chain(&["expect", "host"]).any(|own| name.replace('_', "-") == *own)
    });
    if chunked {
        head.headers.remove(header::CONTENT_LENGTH);
        head.headers.insert(header::TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
    head.headers.extend(HeaderValue::try_from(origin.authority()).map(|host| (header::HOST, host)));
    head.uri = head.uri.path_and_query().cloned().unwrap_or(PathAndQuery::from_static("/")).into();
    head.version = Version::HTTP_11;
    head.extensions.clear();
}

/// For a body that has been read whole, and perhaps changed.
pub fn set_length(head: &mut Parts, length: usize) {
    let had_body =
        head.headers.remove(header::TRANSFER_ENCODING).or(head.headers.remove(header::CONTENT_LENGTH)).is_some();
    if had_body || length > 0 {
        head.headers.insert(header::CONTENT_LENGTH, length.into());
    }
}

/// A body that was judged as JSON must not be read as anything else.
pub fn insist_on_json(head: &mut Parts) {
    head.headers.remove(header::CONTENT_ENCODING);
    head.headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
}

pub fn retain(headers: &mut HeaderMap, keep: impl Fn(&str) -> bool) {
    let dropped: Vec<_> = headers.keys().filter(|name| !keep(name.as_str())).cloned().collect();
    for name in dropped {
        headers.remove(name);
    }
}

/// Takes out those that only a supervisor may write.
pub fn strip_own(headers: &mut HeaderMap) {
    retain(headers, |name| !name.replace('_', "-").starts_with(HEADER_PREFIX));
}

/// A value that cannot stand in a header is left out.
pub fn set(headers: &mut HeaderMap, name: &'static str, value: impl TryInto<HeaderValue>) {
    headers.extend(value.try_into().ok().map(|value| (HeaderName::from_static(name), value)));
}

/// The bytes of a request's head that the agent chose.
pub fn size(head: &Parts) -> u64 {
    let target = head.uri.path_and_query().map_or(0, |target| target.as_str().len());
    (head.method.as_str().len() + target + length(&head.headers)) as u64
}

pub fn length(headers: &HeaderMap) -> usize {
    headers.iter().map(|(name, value)| name.as_str().len() + value.len()).sum()
}

/// As hooks are shown them.
pub fn as_text(headers: &HeaderMap) -> BTreeMap<String, String> {
    let values = |name| headers.get_all(name).iter().map(|value| String::from_utf8_lossy(value.as_bytes()));
    headers.keys().map(|name| (name.to_string(), values(name).collect::<Vec<_>>().join(", "))).collect()
}
