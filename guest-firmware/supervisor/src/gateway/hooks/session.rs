//! The events that belong to no tool: the start and the end of a session, and a change of the stored grants.

use std::sync::atomic::Ordering;

use cloister_policies::HookEvent;
use cloister_protocol::json::Json;
use cloister_protocol::owner::Ending;
use serde_json::{Value, json};

use crate::gateway::Gateway;
use crate::gateway::answers::Stopped;

const GRANTS: &str = "policy_settings";

impl Gateway {
    pub async fn start_session(&self) -> Result<(), Stopped> {
        let context = self.announce(HookEvent::SessionStart, "startup", json!({ "source": "startup" })).await?;
        self.consulted.context.get_or_init(|| context);
        Ok(())
    }

    pub fn session_context(&self) -> &[String] {
        self.consulted.context.get().map_or(&[], Vec::as_slice)
    }

    pub async fn end_session(&self, ending: Ending) -> Result<(), Stopped> {
        self.announce(HookEvent::SessionEnd, "other", json!({ "reason": "other", "ending": ending })).await.map(drop)
    }

    pub(in crate::gateway) fn hears_news(&self) -> bool {
        self.hooks(HookEvent::ConfigChange, GRANTS).next().is_some()
    }

    /// Whether the stored grants differ from those that the hooks last accepted.
    pub(in crate::gateway) fn has_news(&self) -> bool {
        self.hears_news() && self.flow.terms.journal.standing().1 != self.consulted.revision.load(Ordering::Relaxed)
    }

    /// An objection undoes nothing, or a hook could keep a revoked grant alive. It stops the request in hand.
    pub(in crate::gateway) async fn announce_news(&self) -> Result<(), Stopped> {
        if self.has_news() {
            let (standing, revision) = self.flow.terms.journal.standing();
            self.announce(HookEvent::ConfigChange, GRANTS, json!({ "source": GRANTS, "grants": standing.grants }))
                .await?;
            self.consulted.revision.store(revision, Ordering::Relaxed);
        }
        Ok(())
    }

    async fn announce(&self, event: HookEvent, matched: &str, told: Value) -> Result<Vec<String>, Stopped> {
        let mut context = Vec::new();
        for hook in self.hooks(event, matched) {
            context.extend(self.heed(hook, Json::of(&told), None).await?.context);
        }
        Ok(context)
    }
}
