//! Splits what a server sends into messages, within the compartment's quota of buffers.

use bytes::{Bytes, BytesMut};
use http_body_util::BodyExt;
use tokio::sync::OwnedSemaphorePermit;

use crate::gateway::answers::AnswerBody;
use crate::gateway::body::{Buffers, MAX_WHOLE};

/// Bytes that have come and are not yet a whole message.
#[derive(Default)]
pub struct Pending {
    bytes: BytesMut,
    /// How far they are known to hold no line's end.
    searched: usize,
    room: Vec<OwnedSemaphorePermit>,
}

/// A JSON body is one message, and a stream of server-sent events has one in each.
pub struct Messages {
    /// `None` at the end.
    body: Option<AnswerBody>,
    is_stream: bool,
    pending: Pending,
    event: Pending,
}

impl Pending {
    pub fn push(&mut self, piece: &[u8], buffers: &Buffers) -> Result<(), String> {
        let too_much = || format!("it sent a message that is over the limit of {MAX_WHOLE} bytes, or too many at once");
        let length = self.bytes.len() + piece.len();
        let held: usize = self.room.iter().map(|permit| permit.num_permits() << 10).sum();
        if length > held {
            let more = buffers.try_hold((length - held).max(held / 8)).filter(|_| length <= MAX_WHOLE);
            self.room.push(more.ok_or_else(too_much)?);
        }
        self.bytes.extend_from_slice(piece);
        Ok(())
    }

    pub fn line(&mut self) -> Option<Bytes> {
        let Some(end) = memchr::memchr(b'\n', &self.bytes[self.searched..]) else {
            self.searched = self.bytes.len();
            return None;
        };
        let line = self.bytes.split_to(std::mem::take(&mut self.searched) + end + 1).freeze();
        if self.bytes.is_empty() {
            *self = Self::default();
        }
        Some(line.slice_ref(line.trim_ascii_end()))
    }

    fn take(&mut self) -> Bytes {
        std::mem::take(self).bytes.freeze()
    }
}

impl Messages {
    pub fn new(body: AnswerBody, is_stream: bool) -> Self {
        Self { body: Some(body), is_stream, pending: Pending::default(), event: Pending::default() }
    }

    pub async fn next(&mut self, buffers: &Buffers) -> Result<Option<Bytes>, String> {
        while let Some(body) = &mut self.body {
            while let Some(line) = self.is_stream.then(|| self.pending.line()).flatten() {
                if let Some(data) = line.strip_prefix(b"data:") {
                    self.event.push(data, buffers).and_then(|()| self.event.push(b"\n", buffers))?;
                } else if line.is_empty()
                    && let Some(message) = unless_blank(self.event.take())
                {
                    return Ok(Some(message));
                }
            }
            match body.frame().await.transpose().map_err(|_| "its reply was cut off")? {
                Some(frame) => self.pending.push(&frame.into_data().unwrap_or_default(), buffers)?,
                None => self.body = None,
            }
            // A server that never pauses must not keep the supervisor's one thread from all else.
            tokio::task::coop::consume_budget().await;
        }
        Ok(unless_blank(self.pending.take()).filter(|_| !self.is_stream))
    }
}

fn unless_blank(message: Bytes) -> Option<Bytes> {
    (!message.trim_ascii().is_empty()).then_some(message)
}
