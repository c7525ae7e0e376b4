//! What the gateway itself says to the agent.

use std::fmt::Display;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header};
use http_body_util::{BodyExt, Either, Full};
use hyper::body::Incoming;
use serde_json::{Value, json};

use crate::flow::{Denied, Destination, Refusal};

pub type Answer = Response<Either<Full<Bytes>, Incoming>>;

pub fn denied(denied: &Denied) -> Answer {
    let terms = match denied {
        Denied::Refused(Refusal { reason, tag, to }) => {
            let party = match to {
                Destination::Party(party) => party.to_string(),
                Destination::Undeclared(origin) => origin.to_string(),
            };
            json!({ "tag": tag, "party": party, "reason": reason.to_string() })
        }
        Denied::Unlogged(failure) => json!({ "tag": null, "party": null, "reason": failure.to_string() }),
    };
    with_json(StatusCode::FORBIDDEN, json!({ "denied": terms }))
}

pub fn error(status: StatusCode, message: impl Display) -> Answer {
    with_json(status, json!({ "error": format!("cloister gateway: {message}") }))
}

pub fn bytes(status: StatusCode, content_type: &'static str, body: Bytes) -> Answer {
    let mut answer = Response::new(Either::Left(Full::new(body)));
    *answer.status_mut() = status;
    answer.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    answer
}

/// Most clients read no answer until they have written all of their request, and would report only a broken pipe.
pub async fn discard(mut body: Incoming) {
    let drain =
        async { while let Ok(Some(Ok(_))) = tokio::time::timeout(Duration::from_secs(2), body.frame()).await {} };
    let _ = tokio::time::timeout(Duration::from_secs(30), drain).await;
}

fn with_json(status: StatusCode, body: Value) -> Answer {
    bytes(status, "application/json", format!("{body}\n").into())
}
