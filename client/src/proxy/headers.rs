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
    // Browsers read a backslash as a slash, and skip tabs.
    let is_own = |path: &&str| path.starts_with('/') && !path.starts_with("//") && !path.contains(['\\', '\t']);
    let path = location.to_str().ok().filter(is_own);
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_redirect_to_the_agents_own_path_passes() {
        let passes = |location: &str| {
            let reply = Response::builder().status(307).header(LOCATION, location).body(Body::default());
            prepare_reply(reply.unwrap(), "").is_ok()
        };
        assert!(passes("/moved?a=b"));
        for elsewhere in ["https://a.test/", "//a.test", "/\\a.test", "/\t/a.test", "a.test"] {
            assert!(!passes(elsewhere), "{elsewhere:?}");
        }
    }
}
