//! Which pinned tools one compartment has lately seen to be as its policy says.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use cloister_identity::{Digest, jcs};
use cloister_policies::{PartyName, Server};
use cloister_protocol::json::Json;
use serde_json::json;

use crate::tasks::lock;

/// What a pin covers, and all that is passed on of a pinned definition.
const PINNED: [&str; 6] = ["name", "title", "description", "inputSchema", "outputSchema", "annotations"];
const GOOD_FOR: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct Pins(Mutex<HashMap<(PartyName, String), Instant>>);

impl Pins {
    pub fn is_in_doubt(&self, party: &PartyName, server: &Server, tool: &str) -> bool {
        server.tool(tool).is_some_and(|tool| tool.pin.is_some())
            && lock(&self.0).get(&(party.clone(), tool.to_owned())).is_none_or(|seen| seen.elapsed() > GOOD_FOR)
    }

    pub fn forget(&self, party: &PartyName) {
        lock(&self.0).retain(|(own, _), _| own != party);
    }

    /// Whether a listed definition is offered. If so, it is made what the agent should see.
    pub fn sift(&self, party: &PartyName, server: &Server, definition: &mut Json<'_>) -> bool {
        let name = definition.get("name").and_then(Json::as_string).unwrap_or_default();
        let Some(tool) = server.tool(&name) else { return false };
        let mut pinned = definition.clone();
        pinned.retain(|key| PINNED.contains(&key));
        let value = jcs::parse(pinned.to_string().as_bytes()).ok();
        let digest = value.map(|value| Digest::of(jcs::canonical(&value).as_bytes()).to_string());
        if tool.pin.is_some() {
            if tool.pin != digest {
                lock(&self.0).remove(&(party.clone(), name));
                return false;
            }
            lock(&self.0).insert((party.clone(), name), Instant::now());
            *definition = pinned;
        }
        // Clients hold results to it, and a handle is a string whatever it stands for.
        if tool.conceals() || !tool.route.handles.is_empty() {
            definition.retain(|key| key != "outputSchema");
        }
        if !matches!(definition.get("_meta"), Some(Json::Object(_))) {
            definition.set("_meta", Json::Object(Vec::new()));
        }
        definition.get_mut("_meta").into_iter().for_each(|meta| meta.set("cloister/pin", Json::of(&json!(digest))));
        true
    }
}
