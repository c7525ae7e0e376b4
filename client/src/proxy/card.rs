//! The agent's card, which reaches a client only once it has been checked.

use bytes::Bytes;
use cloister_identity::SigningKey;
use cloister_protocol::a2a::card::{self, VerifiedCard};
use http::header::{AUTHORIZATION, CACHE_CONTROL, ETAG, IF_NONE_MATCH, LAST_MODIFIED};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, StatusCode, Uri};

use super::upstream::{json_response, read_reply};
use super::{Answered, Body, Refused, Upstream, headers};

/// Answers a request for the card with one that leads to `base_url`.
pub async fn answer(
    upstream: &impl Upstream,
    head: &Parts,
    base_url: &str,
    key: &SigningKey,
) -> Result<Response<Body>, Refused> {
    let answered = upstream.send(request(head.uri.clone(), &head.headers)).await?;
    if !answered.response.status().is_success() && !answered.response.status().is_redirection() {
        return headers::prepare_reply(answered.response, base_url);
    }
    let caching = copied(answered.response.headers(), &[CACHE_CONTROL, LAST_MODIFIED]);
    let card = verify(answered).await?.relocate(base_url, key);

    let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, &card);
    let tag = HeaderValue::try_from(format!("\"{}\"", hex::encode(digest))).expect("hex is printable");
    let mut reply = match head.headers.get(IF_NONE_MATCH) {
        Some(known) if *known == tag => json_response(StatusCode::NOT_MODIFIED, ""),
        _ => json_response(StatusCode::OK, card),
    };
    reply.headers_mut().extend(caching);
    reply.headers_mut().insert(ETAG, tag);
    Ok(reply)
}

/// The card, for the proxy's own use on behalf of a client that sent these headers.
pub async fn fetch(upstream: &impl Upstream, headers: &HeaderMap) -> Result<VerifiedCard, Refused> {
    verify(upstream.send(request(Uri::from_static(card::PATHS[0]), headers)).await?).await
}

/// With only the client's credentials, since its other headers could ask for a part of the card or a compressed one.
pub fn request(target: Uri, headers: &HeaderMap) -> Request<Bytes> {
    let mut request = Request::new(Bytes::new());
    (*request.uri_mut(), *request.headers_mut()) = (target, copied(headers, &[AUTHORIZATION]));
    request
}

async fn verify(Answered { response, signer }: Answered) -> Result<VerifiedCard, Refused> {
    let refused = |cause: String| Refused::new(StatusCode::BAD_GATEWAY, "bad_card", cause);
    if response.status() != StatusCode::OK {
        return Err(refused(format!("the agent answered {} when asked for its card", response.status())));
    }
    let bytes = read_reply(response.into_body(), card::MAX_LENGTH).await?;
    card::verify(&bytes, &signer).map_err(|cause| refused(cause.to_string()))
}

fn copied(headers: &HeaderMap, names: &[HeaderName]) -> HeaderMap {
    headers.iter().filter(|(name, _)| names.contains(name)).map(|(name, value)| (name.clone(), value.clone())).collect()
}
