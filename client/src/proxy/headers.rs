//! The headers that do not pass the proxy as they are.

use cloister_protocol::headers::strip_hop_by_hop;
use http::header::{CONTENT_LENGTH, CONTENT_SECURITY_POLICY, LOCATION};
use http::{HeaderMap, HeaderValue, Response, StatusCode};

use super::{Body, Refused};

/// For a request whose body has been read, and has this length.
pub fn prepare_request(headers: &mut HeaderMap, length: usize) {
    strip_hop_by_hop(headers);
    // A referrer would hold the token.
    for name in ["host", "expect", "referer"] {
        headers.remove(name);
    }
    if length > 0 {
        headers.insert(CONTENT_LENGTH, length.into());
    }
}

pub fn prepare_reply(reply: Response<Body>, base_url: &str) -> Result<Response<Body>, Refused> {
    let (head, body) = reply.into_parts();
    let mut reply = Response::new(body);
    (*reply.status_mut(), *reply.headers_mut()) = (head.status, head.headers);
    let headers = reply.headers_mut();
    strip_hop_by_hop(headers);
    // Should someone open the URL in a browser, the agent's page runs nothing and loads nothing.
    headers.insert(CONTENT_SECURITY_POLICY, HeaderValue::from_static("sandbox; default-src 'none'"));

    // A client that followed a redirect would send its data where nothing has been attested.
    let Some(location) = headers.remove(LOCATION) else { return Ok(reply) };
    let path = location.to_str().ok().filter(|path| path.starts_with('/') && !path.starts_with("//"));
    match path.and_then(|path| format!("{base_url}{path}").try_into().ok()) {
        Some(moved) => drop(headers.insert(LOCATION, moved)),
        None if head.status.is_redirection() => {
            let message = "the agent redirected to a URL that is not a path of its own; use the address in its card";
            return Err(Refused::new(StatusCode::BAD_GATEWAY, "redirected", message));
        }
        None => {}
    }
    Ok(reply)
}
