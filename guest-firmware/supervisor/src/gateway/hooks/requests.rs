//! Requests to a party, which hooks see as the tool `http__PARTY`. Secrets and sealed values are still handles.

use std::collections::BTreeMap;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use cloister_policies::{Hooks, Origin};
use cloister_protocol::json::Json;
use cloister_protocol::record::Reason;
use http::{HeaderMap, HeaderValue, Request, Response, header};
use http_body_util::{BodyExt, Limited};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::ToolUse;
use crate::gateway::answers::{self, Answer, Stopped};
use crate::gateway::body::{MAX_WHOLE, Sent};
use crate::gateway::pipeline::Routed;
use crate::gateway::{Gateway, headers};

/// A request or a reply.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Message {
    #[serde(skip_serializing_if = "String::is_empty")]
    method: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    url: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    status: Option<u16>,
    headers: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    body: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    body_base64: Option<String>,
}

impl Gateway {
    pub(in crate::gateway) async fn dispatch_past_hooks<'a>(
        self: &'a Arc<Self>,
        mut routed: Routed<'a>,
        sent: &mut Sent,
    ) -> Result<Answer, Stopped> {
        let (party, name) = (routed.name, Hooks::name_of_request(routed.name));
        if !self.is_hooked(&name) {
            return self.dispatch(routed, sent).await;
        } else if routed.upgrade.is_some() || routed.head.headers.contains_key(header::CONTENT_ENCODING) {
            return Err(self.flow.refuse(Reason::Unreadable, None, party.into()).into());
        }
        self.flow.check(&routed.call)?;
        let body = self.buffers.read_whole(sent, MAX_WHOLE).await?;
        let (method, url) =
            (routed.head.method.to_string(), format!("{}{}", routed.party.url.origin(), routed.head.uri));
        let input = json!(Message { method, url, ..Message::of(&routed.head.headers, &body) });
        let mut tool = ToolUse::new(name, Some(party), &input);
        if let Some(input) = self.before(&mut tool).await? {
            let unusable =
                || self.stop_for_hook(Some(party), format!("updatedInput is not a whole request to {party}"));
            let (head, body) = Message::request(&input).ok_or_else(unusable)?.into_parts();
            let origin = Origin::of(&head.uri).ok_or_else(unusable)?;
            routed = self.route(&origin, head, None, None)?;
            sent.rewrite(body);
            if routed.name != party {
                return Err(unusable());
            }
        }
        if self.is_reviewed(&tool.name) {
            routed.head.headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
            routed.reviewed = Some(tool.into());
        }
        self.dispatch(routed, sent).await
    }

    /// The label must have risen for `answer` already.
    pub(in crate::gateway) async fn review_reply(&self, tool: &ToolUse, answer: Answer) -> Result<Answer, Stopped> {
        let ((head, body), _turn) = (answer.into_parts(), self.sealings.acquire().await);
        let cut_off = |_| Stopped::bad_gateway(format_args!("the reply was cut off, or is over {MAX_WHOLE} bytes"));
        let body = Limited::new(body, MAX_WHOLE).collect().await.map_err(cut_off)?.to_bytes();
        if head.headers.get(header::CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity") {
            return Err(Stopped::bad_gateway("a hook must read the reply, and it came compressed"));
        }
        let shown =
            Json::of(&json!(Message { status: Some(head.status.as_u16()), ..Message::of(&head.headers, &body) }));
        let mut response = shown.clone();
        self.after(tool, &mut response).await?;
        let reply = if response == shown { Some(Response::from_parts(head, body)) } else { Message::reply(&response) };
        let unusable = || self.stop_for_hook(tool.party.as_ref(), "updatedToolOutput is not a whole reply".into());
        let (head, body) = reply.ok_or_else(unusable)?.into_parts();
        Ok(Response::from_parts(head, answers::whole(self.buffers.hold(body)?)))
    }
}

impl Message {
    /// Without the headers that frame the body, which would be wrong for one that a hook has changed.
    fn of(all: &HeaderMap, body: &[u8]) -> Self {
        let mut headers = headers::as_text(all);
        headers.retain(|name, _| !is_framing(name));
        match str::from_utf8(body) {
            Ok(text) => Self { headers, body: Some(text.into()), ..Self::default() },
            Err(_) => Self { headers, body_base64: Some(BASE64_STANDARD.encode(body)), ..Self::default() },
        }
    }

    fn request(json: &Json<'_>) -> Option<Request<Bytes>> {
        let (message, headers, body) = Self::read(json)?;
        let mut request = Request::builder().method(&*message.method).uri(message.url).body(body).ok()?;
        *request.headers_mut() = headers;
        Some(request)
    }

    fn reply(json: &Json<'_>) -> Option<Response<Bytes>> {
        let (message, headers, body) = Self::read(json)?;
        let mut reply = Response::builder().status(message.status.filter(|it| *it >= 200)?).body(body).ok()?;
        *reply.headers_mut() = headers;
        Some(reply)
    }

    fn read(json: &Json<'_>) -> Option<(Self, HeaderMap, Bytes)> {
        let mut message: Self = serde_json::from_str(&json.to_string()).ok()?;
        let kept = message.headers.iter().filter(|(name, _)| !is_framing(name));
        let headers = kept.map(|(name, value)| name.parse().ok().zip(value.parse().ok())).collect::<Option<_>>()?;
        let body = match (message.body.take(), &message.body_base64) {
            (text, None) => text.unwrap_or_default().into_bytes(),
            (None, Some(encoded)) => BASE64_STANDARD.decode(encoded).ok()?,
            _ => return None,
        };
        Some((message, headers, body.into()))
    }
}

fn is_framing(name: &str) -> bool {
    ["content-length", "transfer-encoding", "host"].iter().any(|own| name.eq_ignore_ascii_case(own))
}
