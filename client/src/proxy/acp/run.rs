//! An ACP run, built up from what an A2A agent says of its task.

use std::time::SystemTime;

use cloister_attestation::Timestamp;
use serde_json::{Value, json};

use super::content::parts_of;
use super::invalid;
use crate::proxy::Refused;

/// As the supervisor has it.
const MAX_ID: usize = 256;
const MAX_ARTIFACTS: usize = 1000;

#[derive(Clone)]
pub struct Run {
    id: String,
    agent_name: String,
    /// `None` until the agent names one, and for ever if it answers with only a message.
    task: Option<String>,
    context: Option<String>,
    status: Status,
    /// The parts of the status's message: a question, a reason for failing, or a last word.
    remark: Vec<Value>,
    /// The ids of the artifacts, each with its parts.
    artifacts: Vec<(Value, Vec<Value>)>,
    created: Timestamp,
    finished: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Status {
    Created,
    InProgress,
    Awaiting,
    Completed,
    Cancelled,
    Failed,
}

impl Run {
    pub fn new(agent_name: String, session: Option<String>) -> Result<Self, Refused> {
        if !session.as_deref().is_none_or(is_uuid) {
            return Err(invalid("a session's id must be a UUID"));
        }
        Ok(Self {
            id: uuid(),
            agent_name,
            task: None,
            context: session,
            status: Status::Created,
            remark: Vec::new(),
            artifacts: Vec::new(),
            created: SystemTime::now().into(),
            finished: None,
        })
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn task(&self) -> Option<&str> {
        self.task.as_deref()
    }

    pub fn context(&self) -> Option<&str> {
        self.context.as_deref()
    }

    pub fn status(&self) -> Status {
        self.status
    }

    /// Takes in a task, a message or an update, of either version. Gives the parts that it adds to the output.
    pub fn absorb(&mut self, result: &Value) -> Result<Vec<Value>, Refused> {
        let wrapped = ["task", "message", "statusUpdate", "artifactUpdate"].into_iter().find_map(|key| result.get(key));
        let event = wrapped.unwrap_or(result);
        let id = |key: &str| event[key].as_str().filter(|id| (1..=MAX_ID).contains(&id.len())).map(str::to_owned);
        self.context = id("contextId").or(self.context.take());

        let mut added = Vec::new();
        if event.get("parts").is_some() {
            added = self.add(event, &event["messageId"], false)?;
            if self.task.is_none() {
                self.set_status(Status::Completed);
            }
            return Ok(added);
        }
        self.task = Some(id("taskId").or(id("id")).ok_or_else(|| Refused::bad_reply("it names no task"))?);
        for artifact in event["artifacts"].as_array().into_iter().flatten().chain(event.get("artifact")) {
            added.extend(self.add(artifact, &artifact["artifactId"], event["append"] == true)?);
        }
        if let Some(status) = event.get("status") {
            self.set_status(Status::of(status["state"].as_str().unwrap_or_default()));
            self.remark = parts_of(&status["message"]);
            added.extend(self.last_word().cloned());
        }
        Ok(added)
    }

    /// Without what the agent can be asked for again.
    pub fn outline(&self) -> Self {
        let artifacts = if self.task.is_none() { self.artifacts.clone() } else { Vec::new() };
        let (id, agent_name) = (self.id.clone(), self.agent_name.clone());
        Self {
            id,
            agent_name,
            task: self.task.clone(),
            context: self.context.clone(),
            remark: Vec::new(),
            artifacts,
            ..*self
        }
    }

    /// About how many bytes of output it holds.
    pub fn weight(&self) -> usize {
        self.artifacts.iter().map(|artifact| json!(artifact).to_string().len()).sum()
    }

    pub fn message<'a>(&self, parts: impl IntoIterator<Item = &'a Value>) -> Value {
        json!({"role": format!("agent/{}", self.agent_name), "parts": Vec::from_iter(parts)})
    }

    pub fn to_json(&self) -> Value {
        let output: Vec<_> = self.artifacts.iter().flat_map(|(_, parts)| parts).chain(self.last_word()).collect();
        let question = || json!({"type": "message", "message": self.message(&self.remark)});
        let failure = || {
            let reason = self.remark.iter().find_map(|part| part["content"].as_str());
            json!({"code": "server_error", "message": reason.unwrap_or("the agent gave no reason")})
        };
        json!({
            "run_id": self.id,
            "agent_name": self.agent_name,
            "session_id": self.context().filter(|context| is_uuid(context)),
            "status": self.status.name(),
            "await_request": (self.status == Status::Awaiting).then(question),
            "output": Vec::from_iter((!output.is_empty()).then(|| self.message(output))),
            "error": (self.status == Status::Failed).then(failure),
            "created_at": self.created,
            "finished_at": self.finished,
        })
    }

    fn last_word(&self) -> impl Iterator<Item = &Value> {
        self.remark.iter().filter(|_| self.status == Status::Completed)
    }

    fn set_status(&mut self, status: Status) {
        self.status = status;
        self.finished = status.is_final().then(|| self.finished.unwrap_or_else(|| SystemTime::now().into()));
    }

    /// An artifact that comes again replaces itself, and only what lies past its old parts is new.
    fn add(&mut self, artifact: &Value, id: &Value, append: bool) -> Result<Vec<Value>, Refused> {
        let parts = parts_of(artifact);
        let Some((_, held)) = self.artifacts.iter_mut().rev().find(|(own, _)| own == id) else {
            if self.artifacts.len() == MAX_ARTIFACTS {
                return Err(Refused::bad_reply(format!("it has over {MAX_ARTIFACTS} artifacts; use an A2A client")));
            }
            self.artifacts.push((id.clone(), parts.clone()));
            return Ok(parts);
        };
        if append {
            held.extend_from_slice(&parts);
            return Ok(parts);
        }
        let added = parts.strip_prefix(&held[..]).unwrap_or(&parts).to_vec();
        *held = parts;
        Ok(added)
    }
}

impl Status {
    fn of(state: &str) -> Self {
        match &*state.trim_start_matches("TASK_STATE_").to_ascii_lowercase().replace('_', "-") {
            "submitted" => Self::Created,
            "input-required" | "auth-required" => Self::Awaiting,
            "completed" => Self::Completed,
            "canceled" => Self::Cancelled,
            "failed" | "rejected" => Self::Failed,
            _ => Self::InProgress,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Created => "created",
            Self::InProgress => "in-progress",
            Self::Awaiting => "awaiting",
            Self::Completed => "completed",
            Self::Cancelled => "cancelled",
            Self::Failed => "failed",
        }
    }

    pub fn is_final(self) -> bool {
        matches!(self, Self::Completed | Self::Cancelled | Self::Failed)
    }
}

/// A random one, of version 4.
pub fn uuid() -> String {
    let mut bytes = cloister_identity::random::<16>();
    (bytes[6], bytes[8]) = (bytes[6] & 0x0f | 0x40, bytes[8] & 0x3f | 0x80);
    [0..4, 4..6, 6..8, 8..10, 10..16].map(|group| hex::encode(&bytes[group])).join("-")
}

fn is_uuid(text: &str) -> bool {
    text.split('-').map(str::len).eq([8, 4, 4, 4, 12]) && text.bytes().all(|it| it == b'-' || it.is_ascii_hexdigit())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn run() -> Run {
        Run::new("echo".into(), None).unwrap()
    }

    fn contents(parts: &Value) -> String {
        parts.as_array().unwrap().iter().map(|part| part["content"].as_str().unwrap()).collect()
    }

    #[test]
    fn chunks_add_up_and_a_snapshot_does_not_repeat_them() {
        let (mut run, artifact) = (
            run(),
            |parts: &[&str]| json!({"artifactId": "a", "parts": parts.iter().map(|text| json!({"text": text})).collect::<Value>()}),
        );
        let done = json!({"state": "TASK_STATE_COMPLETED", "message": {"parts": [{"text": "!"}]}});
        let added = [
            json!({"artifactUpdate": {"taskId": "t", "artifact": artifact(&["a"])}}),
            json!({"kind": "artifact-update", "taskId": "t", "append": true, "artifact": artifact(&["b"])}),
            json!({"task": {"id": "t", "contextId": "no UUID", "artifacts": [artifact(&["a", "b", "c"])], "status": done}}),
        ];
        assert_eq!(added.map(|result| contents(&json!(run.absorb(&result).unwrap()))), ["a", "b", "c!"]);
        let json = run.to_json();
        assert_eq!((contents(&json["output"][0]["parts"]), &json["session_id"]), ("abc!".into(), &Value::Null));
        assert!(json["finished_at"].is_string() && run.outline().weight() == 0);
    }

    #[test]
    fn a_bare_message_completes_a_run_and_a_rejection_fails_it() {
        let mut answered = run();
        answered.absorb(&json!({"message": {"messageId": "m", "parts": [{"text": "hello"}]}})).unwrap();
        let json = answered.outline().to_json();
        assert_eq!((&json["status"], contents(&json["output"][0]["parts"])), (&json!("completed"), "hello".into()));

        let mut rejected = run();
        rejected
            .absorb(&json!({"id": "t", "status": {"state": "rejected", "message": {"parts": [{"text": "no"}]}}}))
            .unwrap();
        let json = rejected.to_json();
        assert_eq!(
            [&json["status"], &json["error"]["message"], &json["output"]],
            [&json!("failed"), &json!("no"), &json!([])]
        );
    }

    #[test]
    fn a_session_that_is_no_uuid_and_a_result_that_is_no_task_are_refused() {
        assert!(Run::new("echo".into(), Some(uuid())).is_ok());
        assert_eq!(Run::new("echo".into(), Some("mine".into())).err().unwrap().code, "invalid_input");
        assert_eq!(run().absorb(&json!({"status": {}})).unwrap_err().code, "bad_reply");
    }

    #[test]
    fn a_run_holds_only_so_many_artifacts() {
        let task =
            |count| json!({"id": "t", "artifacts": Value::from_iter((0..count).map(|id| json!({"artifactId": id})))});
        assert_eq!(run().absorb(&task(MAX_ARTIFACTS)), Ok(Vec::new()));
        assert_eq!(run().absorb(&task(MAX_ARTIFACTS + 1)).unwrap_err().code, "bad_reply");
    }

    fn any_result() -> impl Strategy<Value = Value> {
        let words =
            || prop::sample::select(vec!["task", "id", "status", "state", "parts", "text", "artifact", "completed"]);
        words().prop_map(Value::from).prop_recursive(4, 32, 4, move |inner| {
            let fields = prop::collection::vec((words(), inner.clone()), 0..5).prop_map(Value::from_iter);
            prop_oneof![3 => fields, 1 => prop::collection::vec(inner, 0..3).prop_map(Value::from)]
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]
        #[test]
        fn whatever_an_agent_says_a_run_has_an_end_time_just_when_it_has_ended(results in prop::collection::vec(any_result(), 1..5)) {
            let mut run = run();
            for result in results {
                run.absorb(&result).ok();
                prop_assert_eq!(run.to_json()["finished_at"].is_string(), run.status().is_final());
            }
        }
    }
}
