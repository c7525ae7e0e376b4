//! What the proxy stands in front of.

use std::fmt::Display;
use std::io;

use bytes::Bytes;
use cloister_identity::Did;
use http::header::{CONTENT_TYPE, WWW_AUTHENTICATE};
use http::{HeaderValue, Request, Response, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, Limited};
use serde_json::json;

pub type Body = UnsyncBoxBody<Bytes, io::Error>;

/// The way to one agent.
pub trait Upstream: Send + Sync + 'static {
    /// The request has a path for its URI, and neither a `Host` nor the proxy's token.
    fn send(&self, request: Request<Bytes>) -> impl Future<Output = Result<Answered, Refused>> + Send;
}

pub struct Answered {
    pub response: Response<Body>,
    /// The attested sandbox that answered, which must be the one that signed its card.
    pub signer: Did,
}

/// Why the agent did not answer. A client gets `{"error": {"code", "message"}}` with this status.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Refused {
    pub status: StatusCode,
    pub code: String,
    pub message: String,
}

impl Refused {
    pub fn new(status: StatusCode, code: &str, message: impl Display) -> Self {
        Self { status, code: code.to_owned(), message: message.to_string() }
    }

    pub(super) fn bad_reply(cause: impl Display) -> Self {
        Self::new(StatusCode::BAD_GATEWAY, "bad_reply", format!("cannot use the agent's reply: {cause}"))
    }

    pub(super) fn into_response(self) -> Response<Body> {
        let body = json!({"error": {"code": self.code, "message": self.message}});
        let mut response = json_response(self.status, body.to_string());
        if self.status == StatusCode::UNAUTHORIZED {
            response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}

pub fn json_response(status: StatusCode, json: impl Into<Bytes>) -> Response<Body> {
    let mut response = Response::new(Full::new(json.into()).map_err(|never| match never {}).boxed_unsync());
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

pub async fn read_reply(body: Body, limit: usize) -> Result<Bytes, Refused> {
    Ok(Limited::new(body, limit).collect().await.map_err(Refused::bad_reply)?.to_bytes())
}
