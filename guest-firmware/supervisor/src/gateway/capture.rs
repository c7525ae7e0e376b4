//! Under `[capture]`, a request goes nowhere until it has been kept, and a reply does not end until it has.

use std::sync::Arc;

use bytes::Bytes;
use cloister_identity::{Blob, random};
use cloister_policies::{Capture, Label, Origin};
use cloister_protocol::capture::{Content, MAX_BODY};
use http::header;
use http::request::Parts;
use http_body_util::BodyExt;
use hyper::body::Body;
use tokio::sync::mpsc;

use super::Gateway;
use super::answers::{Answer, AnswerBody, Stopped};
use super::body::{Growing, MAX_WHOLE, Piped, Room, Sent};

/// A request that has been kept, and what its reply will be kept under.
pub struct Captured {
    terms: Capture,
    content: Content,
    _room: Option<Room>,
}

impl Gateway {
    pub(super) async fn capture_request(
        &self,
        origin: &Origin,
        head: &Parts,
        sent: &mut Sent,
    ) -> Result<Option<Captured>, Stopped> {
        let Some(terms) = self.flow.policy().capture().cloned() else { return Ok(None) };
        self.flow.may_capture(&Label::default())?;
        let body = self.buffers.read_whole(sent, MAX_WHOLE).await?;
        let room = sent.room();
        let content = Content {
            // Small enough for any reader of JSON.
            exchange: u64::from_le_bytes(random()) >> 11,
            method: head.method.to_string(),
            url: format!("{origin}{}", head.uri.path_and_query().map_or("/", |target| target.as_str())),
            status: None,
            stopped: false,
            body: Blob(Vec::new()),
            whole: true,
        };
        let kept = Blob(body[..body.len().min(MAX_BODY)].to_vec());
        let (request, flow) =
            (Content { body: kept, whole: body.len() <= MAX_BODY, ..content.clone() }, self.flow.clone());
        // In a task that keeps the room, since the copy outlives an agent that hangs up.
        let capture =
            async move { flow.capture(&terms, request).await.map(|()| Captured { terms, content, _room: room }) };
        Ok(Some(tokio::spawn(capture).await.map_err(Stopped::bad_gateway)??))
    }

    /// `stopped` says that the answer is the gateway's own.
    pub(super) async fn capture_reply(self: &Arc<Self>, captured: Captured, answer: Answer, stopped: bool) -> Answer {
        let Captured { terms, mut content, .. } = captured;
        let withheld = |answer| match stopped {
            true => answer,
            false => Stopped::bad_gateway("the request was sent, but its reply cannot be captured, and is withheld")
                .into_answer(),
        };
        if self.flow.may_capture(&Label::default()).is_err() {
            return withheld(answer);
        }
        (content.status, content.stopped) = (Some(answer.status().as_u16()), stopped);
        let length = answer.headers().get(header::CONTENT_LENGTH).and_then(|it| it.to_str().ok()?.parse().ok());
        if answer.body().is_end_stream() || length == Some(0) {
            return if self.flow.capture(&terms, content).await.is_ok() { answer } else { withheld(answer) };
        }
        let ((head, body), (pieces, piped), this) = (answer.into_parts(), Piped::new(), self.clone());
        tokio::spawn(async move {
            let mut room = Growing::default();
            let last = this.pass_on(body, length, &pieces, (&mut content, &mut room)).await;
            content.whole &= last.is_some();
            let is_kept = this.flow.capture(&terms, content).await.is_ok();
            if let Some(last) = last.filter(|_| is_kept || stopped) {
                let _ = pieces.send(Some(last)).await.and(pieces.send(None).await);
            }
        });
        Answer::from_parts(head, piped.boxed_unsync())
    }

    /// Passes on all but what would show the agent that the reply is complete, and gives that. `None` if it broke off.
    async fn pass_on(
        &self,
        mut body: AnswerBody,
        length: Option<usize>,
        pieces: &mpsc::Sender<Option<Bytes>>,
        (content, room): (&mut Content, &mut Growing),
    ) -> Option<Bytes> {
        const STEP: usize = 16 << 10;
        let mut total = 0;
        loop {
            let frame = tokio::select! {
                frame = body.frame() => frame,
                () = pieces.closed() => return None,
            };
            let Some(frame) = frame else { return Some(Bytes::new()) };
            let piece = frame.ok()?.into_data().unwrap_or_default();
            let kept = &piece[..piece.len().min(MAX_BODY.saturating_sub(total))];
            if !room.cover((content.body.0.len() + kept.len()).next_multiple_of(STEP), &self.buffers) {
                return None;
            }
            content.body.0.extend_from_slice(kept);
            total += piece.len();
            content.whole = total <= MAX_BODY;
            if length.is_some_and(|length| total >= length) {
                return Some(piece);
            }
            pieces.send(Some(piece)).await.ok()?;
        }
    }
}
