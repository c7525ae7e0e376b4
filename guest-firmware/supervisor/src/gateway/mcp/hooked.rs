//! Tool calls, reads of resources and other messages to a server, as hooks see them.

use std::sync::Arc;

use bytes::Bytes;
use cloister_policies::Hooks;
use cloister_protocol::json::Json;
use cloister_protocol::record::Reason;
use http::request::Parts;
use serde_json::json;

use super::redact::{Known, Redactor};
use super::reply;
use super::request::{Asked, CALL, READ};
use crate::flow::Call;
use crate::gateway::answers::Stopped;
use crate::gateway::{Gateway, ToolUse, headers};
use crate::handles::Kind;

/// Claude Code's name for it.
const READ_RESOURCE: &str = "ReadMcpResourceTool";

impl Gateway {
    /// Gives the body to send.
    pub(super) async fn before_message(
        &self,
        asked: &mut Asked,
        head: &mut Parts,
        body: Bytes,
    ) -> Result<Bytes, Stopped> {
        let is_request = |method| asked.method == method && asked.id.is_some();
        let (name, is_other) = match &asked.tool {
            Some(tool) if is_request(CALL) => (Hooks::name_of_tool(&asked.party, tool), false),
            _ if is_request(READ) => (READ_RESOURCE.to_owned(), false),
            _ => (Hooks::name_of_message(&asked.party), true),
        };
        if !self.is_hooked(&name) {
            return Ok(body);
        }
        // A GET or a DELETE has no message.
        let mut message =
            Json::parse(&body).unwrap_or_else(|| Json::of(&json!({ "http_method": head.method.as_str() })));
        if !asked.server(&self.flow).is_local() {
            self.flow.check(&Call::to(asked.party.clone()))?;
        }
        // These could tell the server, or the agent, something other than what the hooks saw.
        headers::retain(&mut head.headers, |name| !name.starts_with("mcp-param-"));
        asked.only_response |= self.is_reviewed(&name);

        let param = |key| message.get("params")?.get(key).filter(|it| !it.is_null());
        let input = match asked.tool {
            _ if is_other => message.to_string(),
            Some(_) => param("arguments").map_or("{}".into(), Json::to_string),
            None => {
                let uri = param("uri").and_then(Json::as_string);
                let uri = uri.ok_or_else(|| self.refuse_message(Reason::Unreadable, &asked.party))?;
                json!({ "server": asked.party, "uri": uri }).to_string()
            }
        };
        let mut tool = ToolUse::new(name, Some(&asked.party), &input);
        if let Some(mut rest) = message.get("params").filter(|_| !is_other).cloned() {
            let shown = if asked.tool.is_some() { &["name", "arguments"][..] } else { &["uri"] };
            rest.retain(|key| !shown.contains(&key));
            tool.other_params = Some(rest.to_string());
        }
        tool.headers = Some(json!(headers::as_text(&head.headers)).to_string());
        let changed = self.before(&mut tool).await?;
        asked.hooked = Some(tool.into());
        let Some(arguments) = changed else { return Ok(body) };
        if is_other || asked.tool.is_none() {
            return Err(self.stop_for_hook(Some(&asked.party), "only a tool's arguments can be changed".into()));
        }
        message.get_mut("params").into_iter().for_each(|params| params.set("arguments", arguments.clone()));
        let server = asked.server(&self.flow);
        asked.read_call(&mut message, server).map_err(|reason| self.refuse_message(reason, &asked.party))?;
        Ok(message.to_string().into())
    }

    /// The response, once names in it are handles and the hooks have had their say.
    pub(super) async fn review(self: &Arc<Self>, asked: &Asked, response: String) -> Result<String, Stopped> {
        let names = asked.tool(&self.flow).and_then(|tool| tool.names.as_ref());
        let Some(tool) = &asked.hooked else {
            return names
                .map_or(Ok(response), |_| Err(asked.failed("no hook finds the names that are to be redacted")));
        };
        let mut message = Json::parse(response.as_bytes()).ok_or_else(|| asked.failed("its result is too large"))?;
        let (key, mut part) = match message.remove("result") {
            Some(result) => ("result", result),
            None => ("error", message),
        };
        part.retain(|own| key == "result" || own == "error");
        if let Some((names, matched)) = names.zip(asked.matched(&self.flow)) {
            let label = matched.sealed_label(names, &asked.party).map_err(Stopped::bad_gateway)?;
            let found = self.find_names(tool, &part, &label).await?;
            let known = Known::new(found.into_iter().map(|name| (name, label.clone(), Kind::Source)))?;
            Redactor::new(Default::default(), Some(&known), &self.services.handles).redact(&mut part)?;
        }
        let result_type = part.get("resultType").cloned();
        let context = self.after(tool, &mut part).await?;
        if let Some(error) = part.get("error").filter(|_| key == "error") {
            return Ok(reply::response(asked.id.as_deref(), key, error));
        }
        result_type.into_iter().for_each(|kind| part.set("resultType", kind));
        if let Some(Json::Array(content)) = part.get_mut("content") {
            content.extend(context.iter().map(|text| Json::of(&json!({ "type": "text", "text": text }))));
        }
        Ok(reply::response(asked.id.as_deref(), "result", &part))
    }
}
