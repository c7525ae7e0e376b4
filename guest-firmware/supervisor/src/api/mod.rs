//! What the supervisor itself answers, at `http://cloister/`.

mod children;
mod vault;

use std::sync::Arc;

use cloister_policies::{Label, Manifest, Name};
use cloister_protocol::record::{Event, Source};
use http::StatusCode;
use http::request::Parts;
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;

pub use self::vault::Vault;
use crate::gateway::Gateway;
use crate::gateway::answers::{self, Answer, Stopped};
use crate::gateway::body::Sent;
use crate::handles::{Content, Handle, Kind};

pub const SUPERVISOR: &str = Manifest::SUPERVISOR;
const MAX_REQUEST: usize = 256 << 10;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ToTransform {
    handle: String,
}

impl Gateway {
    pub async fn answer_itself(self: &Arc<Self>, head: &Parts, sent: &mut Sent) -> Result<Answer, Stopped> {
        let segments: Vec<_> =
            head.uri.path().split('/').skip(1).map(|segment| percent_decode_str(segment).decode_utf8_lossy()).collect();
        let segments: Vec<&str> = segments.iter().map(AsRef::as_ref).collect();
        if segments != ["mcp"] {
            self.may_reach(&SUPERVISOR.parse().map_err(Stopped::bad_request)?).await?;
        }
        let content = match (head.method.as_str(), &segments[..]) {
            ("GET", ["task"]) => {
                let label = self.flow.label();
                let (purpose, parameters) = (self.flow.policy().purpose(), self.flow.terms.parameters());
                Content::json(json!({ "purpose": purpose, "parameters": parameters, "label": *label, "context": self.session_context() }).to_string())
            }
            ("GET", ["vault", key @ ..]) if head.uri.query().is_none() => self.read_vault(key).await?,
            ("GET", ["vault", key @ ..]) if head.uri.query() == Some("sealed") => {
                token(self.seal_from_vault(key).await?)
            }
            ("GET", ["mcp"]) => self.list_servers(),
            ("GET", ["handles", handle]) => self.open(&*self.find(handle)?).await?,
            ("POST", ["transforms", name]) => {
                token(self.transform(name, &self.order::<ToTransform>(sent).await?.handle).await?)
            }
            ("POST", ["children"]) => token(self.spawn(self.order(sent).await?)?),
            ("POST", ["declassifiers"]) => {
                Content::json(json!({ "outcome": self.declassify(self.order(sent).await?).await? }).to_string())
            }
            _ => {
                let known = "GET /task, /vault/…, /handles/… and /mcp, and POST /transforms/…, /children, /declassifiers \
                             and /mcp/SERVER";
                return Err(not_found(format_args!("the supervisor answers {known}")));
            }
        };
        Ok(answers::with_content(content))
    }

    /// The label rises before the wait, since how long that takes is as private as the value.
    async fn open(&self, handle: &Handle) -> Result<Content, Stopped> {
        self.flow.raise(&handle.label, Source::Handle)?;
        let content = handle.content().await;
        self.flow.raise(&content.more, Source::Handle)?;
        Ok(content)
    }

    async fn transform(&self, name: &str, handle: &str) -> Result<String, Stopped> {
        let declared = name.parse::<Name>().ok().and_then(|name| self.flow.policy().transforms().get_key_value(&name));
        let (name, transform) = declared.ok_or_else(|| not_found("the policy declares no such transform"))?;
        let handle = self.find(handle)?;
        // On a value that the agent had shaped, such as a child's result, it would give up any part of the agent's choice.
        let is_source = matches!(handle.kind, Kind::Source | Kind::Address);
        let tag = handle.label.tags().next().filter(|tag| is_source && transform.from.covers(tag));
        let tag = tag.ok_or_else(|| {
            Stopped::bad_request(format_args!(
                "{name} takes only a sealed field tagged {}, as it came from its source",
                transform.from
            ))
        })?;

        let mut label = Label::from_iter([transform.tag.with_subject_of(tag)]);
        handle.label.untrusted().for_each(|origin| label.distrust(origin.clone()));
        self.flow.admit_sealed(&label)?;
        self.flow.note(Event::Transformed { transform: name.clone(), tag: self.flow.logged_tag(tag) });
        self.flow.terms.journal.catch_up().await;
        let today = self.flow.terms.clock.date();
        let value = handle.content().await.text().unwrap_or_default();
        let result = transform.function.apply(&value, (today.year(), today.month().into(), today.day()));
        Ok(self.services.handles.seal(label, Kind::Transformed, Content::json(json!(result).to_string()))?)
    }

    fn find(&self, handle: &str) -> Result<Arc<Handle>, Stopped> {
        self.services.handles.get(handle).ok_or_else(|| not_found("this run has no such handle"))
    }

    async fn order<T: DeserializeOwned>(&self, sent: &mut Sent) -> Result<T, Stopped> {
        serde_json::from_slice(&self.buffers.read_whole(sent, MAX_REQUEST).await?).map_err(Stopped::bad_request)
    }
}

fn token(handle: String) -> Content {
    Content::json(json!({ "handle": handle }).to_string())
}

fn not_found(why: impl std::fmt::Display) -> Stopped {
    Stopped::Failed(StatusCode::NOT_FOUND, why.to_string())
}
