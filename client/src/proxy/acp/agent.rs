//! The A2A agent behind the adapter, over JSON-RPC.

use bytes::Bytes;
use cloister_protocol::a2a::card::{JsonRpcInterface, VerifiedCard, json_rpc_interfaces};
use cloister_protocol::sse::{EventReader, Piece};
use http::header::{ACCEPT, CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, StatusCode};
use http_body_util::{BodyExt, Limited};
use serde_json::{Value, json};

use crate::proxy::TAGS_HEADER;
use crate::proxy::{Body, MAX_BODY, Refused, Upstream, card};

pub struct Agent<'a, U> {
    upstream: &'a U,
    client_headers: &'a HeaderMap,
    card: VerifiedCard,
    interface: JsonRpcInterface,
}

#[derive(Clone, Copy)]
pub enum Method {
    Send,
    Stream,
    Get,
    Cancel,
}

/// The results in a reply: one for each event of a stream, and otherwise just one.
pub struct Results {
    status: StatusCode,
    /// `None` once it has ended. A run holds all of its output, so a stream has the limit that a whole reply has.
    body: Option<Limited<Body>>,
    events: Option<EventReader>,
    unread: Bytes,
    data: Vec<u8>,
}

impl<'a, U: Upstream> Agent<'a, U> {
    pub async fn find(upstream: &'a U, client_headers: &'a HeaderMap) -> Result<Self, Refused> {
        let card = card::fetch(upstream, client_headers).await?;
        let interface =
            json_rpc_interfaces(card.json()).min_by_key(|interface| interface.is_legacy).ok_or_else(|| {
                let message = "ACP needs the agent to have a JSON-RPC interface; use an A2A client";
                Refused::new(StatusCode::BAD_GATEWAY, "no_interface", message)
            })?;
        Ok(Self { upstream, client_headers, card, interface })
    }

    /// The card's name, made into the DNS label that ACP wants.
    pub fn name(&self) -> String {
        let name = self.card.json()["name"].as_str().unwrap_or_default().to_ascii_lowercase();
        let words: Vec<_> =
            name.split(|it: char| !it.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
        if words.is_empty() { "agent".into() } else { format!("{:.63}", words.join("-")).trim_end_matches('-').into() }
    }

    pub fn manifest(&self) -> Value {
        let card = self.card.json();
        let types = |modes: &str| if card[modes][0].is_string() { card[modes].clone() } else { json!(["*/*"]) };
        json!({
            "name": self.name(),
            "description": card["description"].as_str(),
            "input_content_types": types("defaultInputModes"),
            "output_content_types": types("defaultOutputModes"),
        })
    }

    pub fn is_legacy(&self) -> bool {
        self.interface.is_legacy
    }

    pub fn streams(&self) -> bool {
        self.card.json()["capabilities"]["streaming"] == true
    }

    pub async fn call(&self, method: Method, params: Value) -> Result<Value, Refused> {
        self.open(method, params).await?.next().await?.ok_or_else(|| Refused::bad_reply("it is empty"))
    }

    pub async fn open(&self, method: Method, mut params: Value) -> Result<Results, Refused> {
        let (current, legacy, accept) = match method {
            Method::Send => ("SendMessage", "message/send", "application/json"),
            Method::Stream => ("SendStreamingMessage", "message/stream", "text/event-stream"),
            Method::Get => ("GetTask", "tasks/get", "application/json"),
            Method::Cancel => ("CancelTask", "tasks/cancel", "application/json"),
        };
        let (method, version) = if self.is_legacy() { (legacy, "0.3") } else { (current, "1.0") };
        if let Some(tenant) = &self.interface.tenant {
            params["tenant"] = json!(tenant);
        }
        let body = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).to_string();

        let mut request =
            card::request(self.interface.target.parse().map_err(Refused::bad_reply)?, self.client_headers);
        let headers = request.headers_mut();
        for tags in self.client_headers.get_all(TAGS_HEADER) {
            headers.append(TAGS_HEADER, tags.clone());
        }
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.insert(CONTENT_LENGTH, body.len().into());
        headers.insert(ACCEPT, HeaderValue::from_static(accept));
        headers.insert("a2a-version", HeaderValue::from_static(version));
        (*request.method_mut(), *request.body_mut()) = (http::Method::POST, body.into());

        let (head, body) = self.upstream.send(request).await?.response.into_parts();
        let is_stream =
            head.headers.get(CONTENT_TYPE).is_some_and(|it| it.as_bytes().starts_with(b"text/event-stream"));
        let (body, events) = (Some(Limited::new(body, MAX_BODY)), is_stream.then(EventReader::default));
        Ok(Results { status: head.status, body, events, unread: Bytes::new(), data: Vec::new() })
    }
}

impl Results {
    pub async fn next(&mut self) -> Result<Option<Value>, Refused> {
        while !self.take_unread() {
            let Some(body) = &mut self.body else { break };
            match body.frame().await.transpose().map_err(Refused::bad_reply)? {
                Some(frame) => self.unread = frame.into_data().unwrap_or_default(),
                None => self.body = None,
            }
        }
        let data = std::mem::take(&mut self.data);
        if data.is_empty() && self.status.is_success() { Ok(None) } else { result(self.status, &data).map(Some) }
    }

    /// Whether that completed an event.
    fn take_unread(&mut self) -> bool {
        let unread = std::mem::take(&mut self.unread);
        let Some(events) = &mut self.events else {
            self.data.extend_from_slice(&unread);
            return false;
        };
        let mut rest = &unread[..];
        while let Some(piece) = events.next(&mut rest) {
            match piece {
                Piece::Data(data) => self.data.extend_from_slice(data),
                Piece::End if self.data.trim_ascii().is_empty() => self.data.clear(),
                Piece::End => {
                    self.unread = unread.slice_ref(rest);
                    return true;
                }
            }
        }
        false
    }
}

fn result(status: StatusCode, reply: &[u8]) -> Result<Value, Refused> {
    let mut json: Value = serde_json::from_slice(reply).unwrap_or_default();
    if let Some(result) = json.get_mut("result").filter(|result| result.is_object()) {
        return Ok(result.take());
    }
    let status = match json["error"]["code"].as_i64() {
        Some(-32001) => StatusCode::NOT_FOUND,
        Some(-32602 | -32002 | -32004 | -32005) => StatusCode::BAD_REQUEST,
        _ if status.is_client_error() => status,
        _ => StatusCode::BAD_GATEWAY,
    };
    let text = String::from_utf8_lossy(reply);
    let said = json["error"]["message"].as_str().unwrap_or(&text);
    Err(Refused::new(status, "agent_error", format!("the agent answered: {said:.600}")))
}
