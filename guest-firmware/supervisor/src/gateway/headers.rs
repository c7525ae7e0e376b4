//! Keeps what is about one connection, or about routing, from crossing the gateway.

use cloister_policies::Origin;
use http::request::Parts;
use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderName, HeaderValue, Version, header};

const HOP_BY_HOP: [&str; 9] = [
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

/// Some servers let these replace the host or path that was judged.
const REROUTING: [&str; 7] = [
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
    for name in REROUTING.into_iter().chain(["expect", "host"]) {
        head.headers.remove(name);
    }
    if chunked {
        head.headers.remove(header::CONTENT_LENGTH);
        head.headers.insert(header::TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
    head.headers.extend(HeaderValue::try_from(origin.authority()).map(|host| (header::HOST, host)));
    head.uri = head.uri.path_and_query().cloned().unwrap_or(PathAndQuery::from_static("/")).into();
    head.version = Version::HTTP_11;
    head.extensions.clear();
}

pub fn strip_hop_by_hop(headers: &mut HeaderMap) {
    let listed =
        headers.get_all(header::CONNECTION).iter().flat_map(|value| value.as_bytes().split(|byte| *byte == b','));
    let listed: Vec<_> = listed.filter_map(|name| HeaderName::from_bytes(name.trim_ascii()).ok()).collect();
    for name in listed.iter().map(HeaderName::as_str).chain(HOP_BY_HOP) {
        headers.remove(name);
    }
}

/// The bytes of a request's head that the agent chose.
pub fn size(head: &Parts) -> u64 {
    let headers: usize = head.headers.iter().map(|(name, value)| name.as_str().len() + value.len()).sum();
    (head.method.as_str().len() + head.uri.path_and_query().map_or(0, |target| target.as_str().len()) + headers) as u64
}
