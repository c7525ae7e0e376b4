//! The Agent Communication Protocol, as a thin adapter over the agent's A2A interface.
//!
//! A run is a task, and a session is a context. No history is kept, so neither a session nor a run's past events can
//! be read back.

mod agent;
mod content;
mod run;
mod runs;
mod stream;

use std::sync::Arc;

use http::request::Parts;
use http::{Response, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use self::agent::{Agent, Method};
use self::content::Message;
use self::run::Run;
pub use self::runs::Runs;
use super::upstream::json_response;
use super::{Body, Refused, Upstream};

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Mode {
    #[default]
    Sync,
    Async,
    Stream,
}

#[derive(Deserialize)]
struct Start {
    agent_name: String,
    session_id: Option<String>,
    session: Option<Session>,
    input: Vec<Message>,
    #[serde(default)]
    mode: Mode,
}

#[derive(Deserialize)]
struct Session {
    id: String,
}

#[derive(Deserialize)]
struct Resume {
    await_resume: Answer,
    #[serde(default)]
    mode: Mode,
}

#[derive(Deserialize)]
struct Answer {
    message: Message,
}

/// `path` is what follows `/acp/`.
pub async fn answer(
    upstream: &impl Upstream,
    runs: &Arc<Runs>,
    head: &Parts,
    path: &str,
    body: &[u8],
) -> Response<Body> {
    let answered = route(upstream, runs, head, path, body).await;
    answered.unwrap_or_else(|refused| reply(refused.status, &error(&refused)))
}

async fn route(
    upstream: &impl Upstream,
    runs: &Arc<Runs>,
    head: &Parts,
    path: &str,
    body: &[u8],
) -> Result<Response<Body>, Refused> {
    let agent = Agent::find(upstream, &head.headers).await?;
    let named = |name: &str| (name == agent.name()).then_some(()).ok_or_else(|| not_found("agent"));
    let known = |id| runs.get(id).ok_or_else(|| not_found("run"));
    match (head.method.as_str(), &path.split('/').collect::<Vec<_>>()[..]) {
        ("GET", ["ping"]) => Ok(reply(StatusCode::OK, &json!({}))),
        ("GET", ["agents"]) => Ok(reply(StatusCode::OK, &json!({"agents": [agent.manifest()]}))),
        ("GET", ["agents", name]) => named(name).map(|()| reply(StatusCode::OK, &agent.manifest())),
        ("POST", ["runs"]) => {
            let start: Start = parse(body)?;
            named(&start.agent_name)?;
            let run = Run::new(start.agent_name, start.session_id.or(start.session.map(|session| session.id)))?;
            advance(&agent, runs, run, &start.input, start.mode).await
        }
        ("POST", ["runs", id]) => {
            let (resume, run): (Resume, _) = (parse(body)?, known(id)?);
            run.task().ok_or_else(has_ended)?;
            advance(&agent, runs, run, &[resume.await_resume.message], resume.mode).await
        }
        ("GET", ["runs", id]) => {
            let mut run = known(id)?;
            if let Some(task) = run.task() {
                run.absorb(&agent.call(Method::Get, json!({"id": task})).await?)?;
            }
            Ok(report(StatusCode::OK, runs, &run))
        }
        ("POST", ["runs", id, "cancel"]) => {
            let mut run = known(id)?;
            run.absorb(&agent.call(Method::Cancel, json!({"id": run.task().ok_or_else(has_ended)?})).await?)?;
            Ok(report(StatusCode::ACCEPTED, runs, &run))
        }
        _ => Err(not_found("path")),
    }
}

/// Sends the agent `input` as one message.
async fn advance(
    agent: &Agent<'_, impl Upstream>,
    runs: &Arc<Runs>,
    mut run: Run,
    input: &[Message],
    mode: Mode,
) -> Result<Response<Body>, Refused> {
    let params = content::send_params(input, run.task(), run.context(), mode != Mode::Async, agent.is_legacy())?;
    if mode == Mode::Stream {
        let method = if agent.streams() { Method::Stream } else { Method::Send };
        return Ok(stream::respond(agent.open(method, params).await?, runs.clone(), run));
    }
    run.absorb(&agent.call(Method::Send, params).await?)?;
    Ok(report(if mode == Mode::Async { StatusCode::ACCEPTED } else { StatusCode::OK }, runs, &run))
}

fn report(status: StatusCode, runs: &Runs, run: &Run) -> Response<Body> {
    runs.remember(run);
    reply(status, &run.to_json())
}

fn reply(status: StatusCode, body: &Value) -> Response<Body> {
    json_response(status, body.to_string())
}

fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, Refused> {
    serde_json::from_slice(body).map_err(|cause| invalid(format!("this is not an ACP request: {cause}")))
}

/// ACP has three codes. A refusal's own goes under `data`.
fn error(refused: &Refused) -> Value {
    let code = match refused.status {
        StatusCode::NOT_FOUND => "not_found",
        status if status.is_client_error() => "invalid_input",
        _ => "server_error",
    };
    json!({"code": code, "message": refused.message, "data": {"code": refused.code}})
}

fn invalid(message: impl std::fmt::Display) -> Refused {
    Refused::new(StatusCode::BAD_REQUEST, "invalid_input", message)
}

fn not_found(what: &str) -> Refused {
    Refused::new(StatusCode::NOT_FOUND, "not_found", format!("there is no such {what} at this proxy"))
}

fn has_ended() -> Refused {
    invalid("the run has ended; start another")
}
