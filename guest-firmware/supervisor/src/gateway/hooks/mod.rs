//! Hooks: the owner's programs and servers, consulted under the label of the compartment that they watch.
//!
//! A hook's consent skips no check, and what it changes is judged afresh. Its failure counts as an objection.

mod commands;
mod consult;
mod requests;
mod session;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use cloister_identity::random;
use cloister_policies::{Hook, HookEvent, Label, PartyName};
use cloister_protocol::hook::Said;
use cloister_protocol::json::Json;
use cloister_protocol::record::{Reason, Source};
use serde_json::json;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::answers::Stopped;
use super::{AT_ONCE, Gateway, Occupant};
use crate::flow::Destination;

const MAX_REASON: usize = 2000;

/// What one compartment has had to do with its hooks.
pub struct Consulted {
    /// That of the hooks themselves, so that connections to them are kept.
    gateway: OnceLock<Arc<Gateway>>,
    turns: Semaphore,
    /// The last revision of the stored grants that they accepted.
    revision: AtomicU64,
    /// What they said as the session started.
    context: OnceLock<Vec<String>>,
}

/// A tool call, a request or a command, as hooks see it.
pub struct ToolUse {
    name: String,
    id: String,
    /// `None` for a command.
    party: Option<PartyName>,
    folder: String,
    /// JSON.
    input: String,
    /// JSON: all else that an MCP call tells its server.
    pub(super) other_params: Option<String>,
    /// JSON: those of an MCP message.
    pub(super) headers: Option<String>,
    /// What hooks have for the agent to read.
    context: Vec<String>,
    started: Instant,
}

impl Consulted {
    pub fn since(revision: u64) -> Self {
        let (gateway, context) = Default::default();
        Self { gateway, turns: Semaphore::new(AT_ONCE), revision: revision.into(), context }
    }

    /// A copy, since shared state would show one compartment what another had done.
    pub fn inherited(&self) -> Self {
        Self::since(self.revision.load(Ordering::Relaxed))
    }
}

impl ToolUse {
    pub fn new(name: String, party: Option<&PartyName>, input: &impl ToString) -> Self {
        let (id, party, input) = (hex::encode(random::<16>()), party.cloned(), input.to_string());
        Self {
            name,
            id,
            party,
            folder: "/work".into(),
            input,
            other_params: None,
            headers: None,
            context: Vec::new(),
            started: Instant::now(),
        }
    }

    fn told(&self, response: Option<&Json<'_>>) -> Json<'_> {
        let mut told = Json::of(&json!({ "cwd": self.folder, "tool_name": self.name, "tool_use_id": self.id }));
        told.set("tool_input", Json::Leaf(self.input.as_str().into()));
        for (key, json) in [("other_params", &self.other_params), ("headers", &self.headers)] {
            json.iter().for_each(|json| told.set(key, Json::Leaf(json.as_str().into())));
        }
        if let Some(response) = response {
            told.set("tool_response", Json::Leaf(response.to_string().into()));
            told.set("duration_ms", Json::Leaf(self.started.elapsed().as_millis().to_string().into()));
        }
        told
    }
}

impl Gateway {
    /// Whether any hook would see this before or after it is done.
    pub(super) fn is_hooked(&self, name: &str) -> bool {
        self.hooks(HookEvent::PreToolUse, name).next().is_some() || self.is_reviewed(name)
    }

    pub(super) fn is_reviewed(&self, name: &str) -> bool {
        self.hooks(HookEvent::PostToolUse, name).next().is_some()
    }

    /// Gives the input as the hooks have changed it, if they have. Each sees what those before it left.
    pub(super) async fn before(&self, tool: &mut ToolUse) -> Result<Option<Json<'static>>, Stopped> {
        let (mut changed, mut question) = (None, None);
        for hook in self.hooks(HookEvent::PreToolUse, &tool.name.clone()) {
            let said = self.heed(hook, tool.told(None), tool.party.as_ref()).await?;
            if let Some(input) = said.replacement.filter(|new| Json::parse(tool.input.as_bytes()).as_ref() != Some(new))
            {
                (tool.input, changed) = (input.to_string(), Some(input));
            }
            tool.context.extend(said.context);
            question = question.or(said.question);
        }
        if let Some(reason) = question {
            self.flow.confirm(tool.party.as_ref(), (&tool.name, &tool.input), shortened(reason)).await?;
        }
        tool.started = Instant::now();
        Ok(changed)
    }

    /// Gives all that the hooks have for the agent to read, from before the tool ran too.
    pub(super) async fn after(&self, tool: &ToolUse, response: &mut Json<'_>) -> Result<Vec<String>, Stopped> {
        let mut context = tool.context.clone();
        for hook in self.hooks(HookEvent::PostToolUse, &tool.name).filter(|hook| !hook.finds_names) {
            let said = self.heed(hook, tool.told(Some(response)), tool.party.as_ref()).await?;
            said.replacement.into_iter().for_each(|output| *response = output);
            context.extend(said.context);
        }
        Ok(context)
    }

    /// The finders see the names, and so work under their `label` too. Nothing else that they say reaches the agent.
    pub(super) async fn find_names(
        &self,
        tool: &ToolUse,
        response: &Json<'_>,
        label: &Label,
    ) -> Result<Vec<String>, Stopped> {
        let (finder, mut found) = (self.beside(self.flow.courier(label), Occupant::Hook), Vec::new());
        for hook in self.hooks(HookEvent::PostToolUse, &tool.name).filter(|hook| hook.finds_names) {
            let _turn = self.consulted.turns.acquire().await;
            let said = finder.consult(hook, tool.told(Some(response))).await;
            found.push(said.ok().filter(|said| said.objection.is_none()).and_then(|said| said.names));
        }
        finder.flow.end_exchanges();
        // Which words they picked could spell out anything else that they have read.
        let read = finder.flow.label();
        let mut more = read.foreign();
        more.join(&read.tags().filter(|tag| !label.holds(tag)).cloned().collect());
        self.flow.raise(&more, Source::Handle)?;
        let found: Option<Vec<_>> = found.into_iter().collect();
        let failed =
            || self.stop_for_hook(tool.party.as_ref(), "no hook gave the names that are to be redacted".into());
        found.filter(|lists| !lists.is_empty()).map(|lists| lists.concat()).ok_or_else(failed)
    }

    pub(super) fn stop_for_hook(&self, party: Option<&PartyName>, why: String) -> Stopped {
        let to = party.map_or(Destination::Compartment, Into::into);
        Stopped::Hooked(self.flow.refuse(Reason::Hook, None, to), shortened(why))
    }

    /// What a hook does is not put to hooks again.
    fn hooks(&self, event: HookEvent, name: &str) -> impl Iterator<Item = &Hook> {
        self.flow.policy().hooks().matching(event, name).filter(|_| self.occupant != Occupant::Hook)
    }

    /// What it said, unless it objects or fails.
    async fn heed(&self, hook: &Hook, told: Json<'_>, party: Option<&PartyName>) -> Result<Said, Stopped> {
        let own = self.consulted.gateway.get_or_init(|| self.beside(self.flow.clone(), Occupant::Hook));
        let _turn = self.consulted.turns.acquire().await;
        match own.consult(hook, told).await {
            Ok(Said { objection: Some(why), .. }) => Err(self.stop_for_hook(party, why)),
            Ok(said) => Ok(said),
            Err(why) => Err(self.stop_for_hook(party, format!("a {} hook failed: {why}", hook.event))),
        }
    }
}

fn shortened(mut text: String) -> String {
    text.truncate(text.floor_char_boundary(MAX_REASON));
    text
}
