//! What an agent gets of a server's messages, and what the gateway says in a server's place.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use cloister_policies::Server;
use cloister_protocol::json::Json;
use http::{HeaderValue, Response, StatusCode, header};
use http_body_util::BodyExt;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};

use super::conceal::Concealer;
use super::events::Messages;
use super::request::{Asked, CALL, LIST, MAX_NAME, TOOLS_CHANGED};
use super::threads::Id;
use crate::flow::Link;
use crate::gateway::answers::{self, Answer, Stopped};
use crate::gateway::body::{MAX_WHOLE, Piped};
use crate::gateway::{Gateway, headers};
use crate::handles::Content;

pub const INTERNAL_ERROR: i16 = -32603;
/// Outside the range that JSON-RPC and MCP keep for themselves.
const DENIED: i16 = 403;
const HEADERS: [&str; 4] = ["allow", "mcp-protocol-version", "mcp-session-id", "retry-after"];
const EVENTS: &str = "text/event-stream";
/// Of all that a server may send for one request.
const MAX_SENT: usize = 2 * MAX_WHOLE;
const LINGER: Duration = Duration::from_millis(50);
const NO_INPUT: &str = "it asked the client for input, which this tool's annotations rule out";
const NONSENSE: &str = "it sent something that is not a JSON-RPC answer to this request";

pub enum Sifted {
    Response(String),
    Other(String),
    Dropped,
}

/// The rest of one reply.
struct Sieve {
    gateway: Arc<Gateway>,
    asked: Arc<Asked>,
    messages: Messages,
    deadline: Instant,
    seen: usize,
}

impl Gateway {
    /// The label must have risen for `answer` already.
    pub(in crate::gateway) async fn sift_reply(
        self: &Arc<Self>,
        asked: &Arc<Asked>,
        (link, deadline): (&Link, Instant),
        answer: Answer,
    ) -> Result<Answer, Stopped> {
        let (mut head, body) = answer.into_parts();
        let is_stream =
            head.headers.get(header::CONTENT_TYPE).is_some_and(|it| it.as_bytes().starts_with(EVENTS.as_bytes()));
        headers::retain(&mut head.headers, |name| HEADERS.contains(&name));
        let messages = Messages::new(body, is_stream);
        let mut sieve = Sieve { gateway: self.clone(), asked: asked.clone(), messages, deadline, seen: 0 };
        if is_stream && !asked.only_response && head.status.is_success() {
            let (pieces, piped) = Piped::new();
            self.flow.exchange(link, sieve.pump(pieces));
            head.headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(EVENTS));
            return Ok(Response::from_parts(head, piped.boxed_unsync()));
        }
        let text = match sieve.response().await {
            Ok(Some(text)) => text,
            Err(stopped @ (Stopped::Hooked(..) | Stopped::Denied(_))) => return Err(stopped),
            _ if !head.status.is_success() => {
                let why = format!("{} answered with status {}", asked.party, head.status.as_u16());
                response(asked.id.as_deref(), "error", &json!({ "code": INTERNAL_ERROR, "message": why }))
            }
            _ if asked.id.is_none() => return Ok(Response::from_parts(head, answers::whole(""))),
            Ok(None) => return Err(asked.failed("it ended its reply with no response")),
            Err(stopped) => return Err(stopped),
        };
        head.headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        Ok(Response::from_parts(head, answers::whole(self.hold(asked, text)?)))
    }

    pub(super) fn hold(&self, asked: &Asked, text: String) -> Result<Bytes, Stopped> {
        self.buffers.hold(text.into()).map_err(|_| asked.failed("too many of its replies are unread"))
    }

    pub(super) fn sift(&self, asked: &Asked, message: &[u8]) -> Result<Sifted, Stopped> {
        let mut json = Json::parse(message).ok_or_else(|| asked.failed(NONSENSE))?;
        let server = asked.server(&self.flow);
        if let Some(method) = json.get("method").and_then(Json::as_string) {
            return self.sift_news(asked, &method, &json);
        }
        let is_ours = asked.sent_id.is_some() && json.get("id").map(Json::to_string) == asked.sent_id;
        let tool = asked.tool(&self.flow).filter(|tool| tool.conceals());
        let tool = tool.and_then(|tool| Some((tool, asked.matched(&self.flow)?)));
        let mut concealer =
            tool.map(|(tool, it)| Concealer::new(tool, it, asked, &self.services.handles)).transpose()?;
        let (key, part) = match (json.remove("result"), json.remove("error")) {
            (Some(mut result @ Json::Object(_)), None) if is_ours => {
                if asked.only_response && result.get("resultType") == Some(&Json::string("input_required")) {
                    return Err(asked.failed(NO_INPUT));
                }
                self.filter(asked, server, &mut result);
                concealer.as_mut().map(|concealer| concealer.result(&mut result)).transpose()?;
                ("result", result)
            }
            // A server that could not read a request answers under an id of its own making.
            (None, Some(mut error @ Json::Object(_))) => {
                error.get_mut("data").into_iter().for_each(|data| data.retain(|key| key != "denied"));
                concealer.as_mut().map(|concealer| concealer.error(&mut error)).transpose()?;
                ("error", error)
            }
            _ => return Err(asked.failed(NONSENSE)),
        };
        Ok(Sifted::Response(response(asked.id.as_deref(), key, &part)))
    }

    /// A stream that belongs to no request gets only news of changes, since a log could tell what a tool read.
    fn sift_news(&self, asked: &Asked, method: &str, json: &Json<'_>) -> Result<Sifted, Stopped> {
        let uri = json.get("params").and_then(|params| params.get("uri")?.as_string());
        if method == TOOLS_CHANGED {
            self.pins.forget(&asked.party);
        }
        let passes = match method {
            _ if asked.only_response && json.get("id").is_some() => {
                return Err(asked.failed(NO_INPUT));
            }
            "notifications/resources/updated" => uri.is_some_and(|uri| asked.server(&self.flow).offers_resource(&uri)),
            "notifications/subscriptions/acknowledged" => true,
            _ => method.ends_with("/list_changed") || !asked.is_standing && asked.id.is_some(),
        };
        if let Some(id) = json.get("id").map(Json::to_string).filter(|id| passes && id.len() <= MAX_NAME) {
            self.threads.keep(Id::OfServer(id), asked);
        }
        Ok(if passes { Sifted::Other(json.to_string()) } else { Sifted::Dropped })
    }

    fn filter(&self, asked: &Asked, server: &Server, result: &mut Json<'_>) {
        let has = |item: &Json<'_>, key, is_offered: fn(&Server, &str) -> bool| {
            item.get(key).and_then(Json::as_string).is_some_and(|name| is_offered(server, &name))
        };
        let mut keep = |list, is_offered: &dyn Fn(&mut Json<'_>) -> bool| {
            match result.get_mut(list) {
                Some(Json::Array(items)) => items.retain_mut(is_offered),
                _ => result.retain(|key| key != list),
            }
            result.get_mut("cacheScope").into_iter().for_each(|scope| *scope = Json::string("private"));
        };
        match asked.method.as_str() {
            LIST => keep("tools", &|tool| self.pins.sift(&asked.party, server, tool)),
            "resources/list" => keep("resources", &|it| has(it, "uri", Server::offers_resource)),
            "resources/templates/list" => {
                keep("resourceTemplates", &|it| has(it, "uriTemplate", Server::offers_resource))
            }
            "prompts/list" => keep("prompts", &|it| has(it, "name", Server::offers_prompt)),
            CALL => {
                result.get_mut("_meta").into_iter().for_each(|meta| meta.retain(|key| !key.starts_with("cloister/")))
            }
            "initialize" | "server/discover" => {
                result.get_mut("capabilities").into_iter().for_each(|offered| offered.retain(|key| key != "tasks"));
                // Clients put this in the prompt, and no pin covers it.
                if server.tools.values().any(|tool| tool.pin.is_some()) {
                    result.retain(|key| key != "instructions");
                }
            }
            _ => {}
        }
    }
}

impl Sieve {
    async fn next(&mut self) -> Result<Option<Sifted>, Stopped> {
        let (asked, next) = (&self.asked, self.messages.next(&self.gateway.buffers));
        let next = if asked.is_standing { Ok(next.await) } else { timeout_at(self.deadline, next).await };
        let next = next.map_err(|_| Stopped::late(&asked.party))?.map_err(|why| asked.failed(why))?;
        let Some(message) = next else { return Ok(None) };
        self.seen += message.len();
        if self.seen > MAX_SENT && !asked.is_standing {
            return Err(asked.failed(format_args!("it sent over {MAX_SENT} bytes for one request")));
        }
        Ok(Some(match self.gateway.sift(asked, &message)? {
            Sifted::Response(text) if asked.id.is_some() => Sifted::Response(self.gateway.review(asked, text).await?),
            other => other,
        }))
    }

    async fn response(&mut self) -> Result<Option<String>, Stopped> {
        while let Some(sifted) = self.next().await? {
            if let Sifted::Response(text) = sifted {
                self.finish().await;
                return Ok(Some(text));
            }
        }
        Ok(None)
    }

    /// A connection is kept only if its reply was read to the end, which should come with the response.
    async fn finish(&mut self) {
        let _ = tokio::time::timeout(LINGER, self.messages.next(&self.gateway.buffers)).await;
    }

    async fn pump(mut self, pieces: mpsc::Sender<Option<Bytes>>) {
        loop {
            let next = tokio::select! {
                next = self.next() => next,
                () = pieces.closed() => return,
            };
            let failure = |stopped| response(self.asked.id.as_deref(), "error", &error_of(stopped));
            let (text, is_last) = match next {
                Ok(Some(Sifted::Dropped)) => continue,
                Ok(Some(Sifted::Other(text))) => (text, false),
                Ok(Some(Sifted::Response(text))) => (text, true),
                _ if self.asked.is_standing || self.asked.id.is_none() => break,
                Ok(None) => (failure(self.asked.failed("it ended its reply with no response")), true),
                Err(stopped) => (failure(stopped), true),
            };
            let event = |text| format!("event: message\ndata: {text}\n\n");
            let held = self.gateway.hold(&self.asked, event(text));
            let is_last = is_last || held.is_err();
            if pieces.send(Some(held.unwrap_or_else(|stopped| event(failure(stopped)).into()))).await.is_err()
                || is_last
            {
                break;
            }
        }
        let _ = pieces.send(None).await;
        self.finish().await;
    }
}

impl Asked {
    pub fn failed(&self, why: impl Display) -> Stopped {
        Stopped::bad_gateway(format_args!("{}: {why}", self.party))
    }
}

pub fn response(id: Option<&str>, key: &str, part: &dyn Display) -> String {
    format!(r#"{{"jsonrpc":"2.0","id":{},"{key}":{part}}}"#, id.unwrap_or("null"))
}

pub fn error(status: StatusCode, id: Option<&str>, error: Value) -> Answer {
    answers::with_content(Content { status, ..Content::json(response(id, "error", &error)) })
}

pub fn text_result(text: &str, is_error: bool, meta: Value) -> Value {
    json!({ "resultType": "complete", "content": [{ "type": "text", "text": text }], "isError": is_error, "_meta": meta })
}

/// A refused call is a result, so that the model is told and can go on.
pub fn stopped(stopped: Stopped, id: &str, is_call: bool) -> Answer {
    let is_session_over = matches!(stopped, Stopped::Failed(StatusCode::NOT_FOUND, _));
    let mut said = error_of(stopped);
    if is_call && said["code"] == DENIED {
        let meta = json!({ "cloister/denied": said["data"]["denied"].take() });
        let result = text_result(said["message"].as_str().unwrap_or_default(), true, meta);
        return answers::with_content(Content::json(response(Some(id), "result", &result)));
    }
    error(if is_session_over { StatusCode::NOT_FOUND } else { StatusCode::OK }, Some(id), said)
}

fn error_of(stopped: Stopped) -> Value {
    match stopped.explain() {
        Ok((denied, phrase)) => json!({ "code": DENIED, "message": phrase, "data": { "denied": denied } }),
        Err((_, why)) => json!({ "code": INTERNAL_ERROR, "message": format!("cloister gateway: {why}") }),
    }
}
