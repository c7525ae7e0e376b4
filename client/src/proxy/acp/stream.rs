//! A run as server-sent events.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::header::{CACHE_CONTROL, CONTENT_TYPE};
use http::{HeaderValue, Response};
use http_body_util::BodyExt;
use hyper::body::Frame;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::agent::Results;
use super::run::{Run, Status};
use super::{Runs, error};
use crate::proxy::{Body, Refused};

struct Events(mpsc::Receiver<Bytes>);

struct Narrator {
    events: mpsc::Sender<Bytes>,
    runs: Arc<Runs>,
    run: Run,
}

pub fn respond(results: Results, runs: Arc<Runs>, run: Run) -> Response<Body> {
    let (events, receiver) = mpsc::channel(1);
    tokio::spawn(async move {
        let mut narrator = Narrator { events: events.clone(), runs, run };
        tokio::select! {
            () = events.closed() => {}
            ended = narrator.narrate(results) => if let Err(refused) = ended {
                narrator.tell("error", "error", error(&refused)).await;
            },
        }
    });
    let mut response = Response::new(Events(receiver).boxed_unsync());
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/event-stream"));
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

impl Narrator {
    async fn narrate(&mut self, mut results: Results) -> Result<(), Refused> {
        let (mut began, mut told) = (false, Vec::new());
        while let Some(result) = results.next().await? {
            let is_new = self.run.task().is_none();
            let parts = self.run.absorb(&result)?;
            let is_first = !std::mem::replace(&mut began, true);
            if is_first {
                self.runs.remember(&self.run);
                if is_new {
                    self.tell_status(Status::Created).await;
                }
                self.tell_status(Status::InProgress).await;
            }
            for part in parts {
                if told.is_empty() {
                    self.tell("message.created", "message", self.run.message([])).await;
                }
                self.tell("message.part", "part", part.clone()).await;
                told.push(part);
            }
            // A resumed task may first be shown as it was, still waiting.
            if self.run.status().is_final() || (self.run.status() == Status::Awaiting && !is_first) {
                break;
            }
        }
        if !began || matches!(self.run.status(), Status::Created | Status::InProgress) {
            return Err(Refused::bad_reply("its stream ended before the run did; ask for the run's status"));
        }
        self.runs.remember(&self.run);
        if !told.is_empty() {
            self.tell("message.completed", "message", self.run.message(&told)).await;
        }
        self.tell_status(self.run.status()).await;
        Ok(())
    }

    async fn tell_status(&self, status: Status) {
        let mut run = self.run.to_json();
        run["status"] = status.name().into();
        self.tell(&format!("run.{}", status.name()), "run", run).await;
    }

    /// A client that has left is noticed by [`respond`].
    async fn tell(&self, kind: &str, field: &str, value: Value) {
        let _ = self.events.send(format!("data: {}\n\n", json!({"type": kind, field: value})).into()).await;
    }
}

impl hyper::body::Body for Events {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        self.0.poll_recv(context).map(|event| event.map(|event| Ok(Frame::data(event))))
    }
}
