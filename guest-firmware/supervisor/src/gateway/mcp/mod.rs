//! The MCP gateway. A message is read, takes its tool's annotations, and goes through the pipeline like any request.

mod conceal;
mod events;
mod hooked;
mod local;
mod pins;
mod redact;
mod reply;
mod request;
mod threads;

use std::sync::Arc;

use cloister_policies::{Origin, PartyName, Server};
use cloister_protocol::json::Json;
use cloister_protocol::record::Reason;
use http::request::Parts;
use http::{Method, StatusCode};
use http_body_util::BodyExt;
use serde_json::{Map, Value, json};

pub use self::local::Locals;
pub use self::pins::Pins;
use self::redact::Known;
pub use self::request::Asked;
use self::request::{Malformed, Message};
pub use self::threads::Threads;
use super::answers::{self, Answer, Stopped};
use super::body::{MAX_WHOLE, Sent};
use super::{Gateway, headers};
use crate::api::SUPERVISOR;
use crate::handles::Content;

/// Besides those that mirror arguments. No credential is among them, nor `Last-Event-ID`, which would replay a tool's
/// result outside its annotations.
const HEADERS: [&str; 8] = [
    "accept",
    "content-type",
    "mcp-method",
    "mcp-name",
    "mcp-protocol-version",
    "mcp-session-id",
    "origin",
    "user-agent",
];
const MAX_PAGES: usize = 100;

impl Gateway {
    /// The server at this address: its own URL, or the supervisor's for it.
    pub(super) fn server_at(&self, origin: &Origin, path: &str) -> Option<(&PartyName, &Server)> {
        let policy = Some(self.flow.policy()).filter(|policy| !policy.servers().is_empty())?;
        if origin.host() == SUPERVISOR {
            return policy.servers().get_key_value(&path.strip_prefix("/mcp/")?.trim_end_matches('/').parse().ok()?);
        }
        let (name, party) = policy.route(origin, path)?;
        policy.servers().get_key_value(name).filter(|_| path.trim_end_matches('/') == party.url.prefix())
    }

    /// In the form that MCP clients are configured with.
    pub fn list_servers(&self) -> Content {
        let entry =
            |name| (format!("{name}"), json!({ "type": "http", "url": format!("http://{SUPERVISOR}/mcp/{name}") }));
        let servers: Map<_, _> =
            self.flow.policy().servers().keys().filter(|name| self.lists(name)).map(entry).collect();
        Content::json(json!({ "mcpServers": servers }).to_string())
    }

    pub(super) async fn call_server(
        self: &Arc<Self>,
        (name, server): (&PartyName, &Server),
        mut head: Parts,
        sent: &mut Sent,
    ) -> Result<Answer, Stopped> {
        if ![Method::POST, Method::GET, Method::DELETE].contains(&head.method) {
            return Err(self.flow.refuse(Reason::UnsupportedMethod, None, name.into()).into());
        }
        let body = self.buffers.read_whole(sent, MAX_WHOLE).await?;
        let message = match Message::read(&head, &body) {
            Ok(message) => message,
            Err(Malformed { status, id, code, why }) => {
                return Ok(reply::error(status, id.as_deref(), json!({ "code": code, "message": why })));
            }
        };
        headers::retain(&mut head.headers, |name| HEADERS.contains(&name) || name.starts_with("mcp-param-"));
        let (id, is_call) = (message.id.clone(), message.is_call());
        let outcome = async {
            self.may_reach(name).await?;
            let (mut asked, body) =
                message.judge((name, server), &self.threads).map_err(|reason| self.refuse_message(reason, name))?;
            // First, since the check of a pin passes some of the message on.
            let body = self.before_message(&mut asked, &mut head, body).await?;
            if let Some(tool) = asked.tool.as_deref().filter(|tool| self.pins.is_in_doubt(name, server, tool)) {
                self.confirm((name, server), tool, head.clone(), request::meta(&body)).await?;
            }
            self.recall_vault(&mut asked).await?;
            sent.rewrite(body);
            self.forward(asked, head, sent).await
        };
        match (outcome.await, id) {
            (Err(stopped), Some(id)) => {
                self.flow.terms.journal.catch_up().await;
                Ok(reply::stopped(stopped, &id, is_call))
            }
            (outcome, _) => outcome,
        }
    }

    async fn forward(self: &Arc<Self>, asked: Asked, mut head: Parts, sent: &mut Sent) -> Result<Answer, Stopped> {
        let body = sent.whole().cloned().unwrap_or_default();
        let Some(party) = self.flow.policy().parties().get(&asked.party) else {
            return self.call_local(asked, &head, body).await;
        };
        if asked.tool(&self.flow).is_some_and(|tool| tool.is_exact()) {
            // They mirror arguments, and could tell the server something other than what was judged.
            headers::retain(&mut head.headers, |name| !name.starts_with("mcp-param-"));
        }
        let slash = if asked.server(&self.flow).ends_in_slash || party.url.prefix().is_empty() { "/" } else { "" };
        head.uri = format!("{}{slash}", party.url.prefix()).parse().map_err(Stopped::bad_request)?;
        self.speak_for_agent(party, &mut head);
        if !body.is_empty() {
            headers::insist_on_json(&mut head);
        }
        let routed = self.route(party.url.origin(), head, None, Some(asked.into()))?;
        self.dispatch(routed, sent).await
    }

    async fn recall_vault(&self, asked: &mut Asked) -> Result<(), Stopped> {
        if asked.tool(&self.flow).is_some_and(|tool| tool.redacts_vault) {
            let subject = asked.admit(&self.flow)?.0.subject;
            asked.known = Some(Known::new(self.values_about(subject.as_deref()).await?)?.into());
        }
        Ok(())
    }

    /// Lists the server's tools as the caller would, until this one is seen to fit its pin.
    async fn confirm(
        self: &Arc<Self>,
        (name, server): (&PartyName, &Server),
        tool: &str,
        mut head: Parts,
        meta: Option<Value>,
    ) -> Result<(), Stopped> {
        headers::retain(&mut head.headers, |name| name != "mcp-name" && !name.starts_with("mcp-param-"));
        headers::set(&mut head.headers, "mcp-method", "tools/list");
        let mut params: Map<_, _> = meta.map(|meta| ("_meta".to_owned(), meta)).into_iter().collect();
        for _ in 0..MAX_PAGES {
            let (asked, body) = Asked::own_listing(name, &params);
            let (answered, page) = self.forward(asked, head.clone(), &mut Sent::Whole(body)).await?.into_parts();
            let page = page.collect().await.map_err(Stopped::bad_gateway)?.to_bytes();
            if !self.pins.is_in_doubt(name, server, tool) {
                return Ok(());
            }
            let page = Json::parse(&page);
            let Some(result) = page.as_ref().and_then(|page| page.get("result")) else {
                let status = Some(answered.status).filter(|it| !it.is_success()).unwrap_or(StatusCode::BAD_GATEWAY);
                return Err(Stopped::Failed(
                    status,
                    format!("{name} did not list its tools, so a pin cannot be checked"),
                ));
            };
            let Some(cursor) = result.get("nextCursor").and_then(Json::as_string) else { break };
            params.insert("cursor".to_owned(), cursor.into());
        }
        Err(self.refuse_message(Reason::ChangedTool, name))
    }

    fn refuse_message(&self, reason: Reason, server: &PartyName) -> Stopped {
        self.flow.refuse(reason, None, server.into()).into()
    }
}

impl Asked {
    /// What the agent gets for a call that a courier makes.
    pub(super) fn acknowledge(&self, handle: &str) -> Answer {
        let text = format!("The call held sealed values, so its reply is sealed too: {handle}");
        let result = reply::text_result(&text, false, json!({ "cloister/reply": handle }));
        answers::with_content(Content::json(reply::response(self.id.as_deref(), "result", &result)))
    }
}
