//! Splits what a server sends into messages, within the compartment's quota of buffers.

use bytes::{Buf, Bytes, BytesMut};
use cloister_protocol::sse::{EventReader, Piece};
use http_body_util::BodyExt;

use crate::gateway::answers::AnswerBody;
use crate::gateway::body::{Buffers, Growing, MAX_WHOLE};

/// Bytes that have come and are not yet a whole message.
#[derive(Default)]
pub struct Pending {
    bytes: BytesMut,
    /// How far they are known to hold no line's end.
    searched: usize,
    room: Growing,
}

/// A JSON body is one message, and a stream of server-sent events has one in each.
pub struct Messages {
    /// `None` at the end.
    body: Option<AnswerBody>,
    /// `None` for a JSON body.
    events: Option<EventReader>,
    /// The rest of the body's latest piece.
    unread: Bytes,
    /// The length of this event so far, with the lines that are not its data.
    length: usize,
    message: Pending,
}

impl Pending {
    pub fn push(&mut self, piece: &[u8], buffers: &Buffers) -> Result<(), String> {
        let length = self.bytes.len() + piece.len();
        if length > MAX_WHOLE || !self.room.cover(length, buffers) {
            return Err(too_much());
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
        let events = is_stream.then(EventReader::default);
        Self { body: Some(body), events, unread: Bytes::new(), length: 0, message: Pending::default() }
    }

    pub async fn next(&mut self, buffers: &Buffers) -> Result<Option<Bytes>, String> {
        loop {
            if let Some(message) = self.read_on(buffers)? {
                return Ok(Some(message));
            }
            let Some(body) = &mut self.body else {
                return Ok(unless_blank(self.message.take()).filter(|_| self.events.is_none()));
            };
            match body.frame().await.transpose().map_err(|_| "its reply was cut off")? {
                Some(frame) => self.unread = frame.into_data().unwrap_or_default(),
                None => self.body = None,
            }
            // A server that never pauses must not keep the supervisor's one thread from all else.
            tokio::task::coop::consume_budget().await;
        }
    }

    /// Stops at the end of an event that has data.
    fn read_on(&mut self, buffers: &Buffers) -> Result<Option<Bytes>, String> {
        let Some(events) = &mut self.events else {
            return self.message.push(&std::mem::take(&mut self.unread), buffers).map(|()| None);
        };
        let (mut rest, mut message) = (&self.unread[..], None);
        while message.is_none() && !rest.is_empty() {
            self.length += rest.len();
            let piece = events.next(&mut rest);
            self.length -= rest.len();
            match piece {
                _ if self.length > MAX_WHOLE => return Err(too_much()),
                Some(Piece::Data(data)) => self.message.push(data, buffers)?,
                Some(Piece::End) => (message, self.length) = (unless_blank(self.message.take()), 0),
                None => {}
            }
        }
        let read = self.unread.len() - rest.len();
        self.unread.advance(read);
        Ok(message)
    }
}

fn too_much() -> String {
    format!("it sent a message that is over the limit of {MAX_WHOLE} bytes, or too many at once")
}

fn unless_blank(message: Bytes) -> Option<Bytes> {
    (!message.trim_ascii().is_empty()).then_some(message)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gateway::answers;

    async fn messages(text: impl Into<Bytes>) -> Result<Vec<Bytes>, String> {
        let (mut stream, mut all) = (Messages::new(answers::whole(text.into()), true), Vec::new());
        while let Some(message) = stream.next(&Buffers::default()).await? {
            all.push(message);
        }
        Ok(all)
    }

    #[tokio::test]
    async fn only_finished_events_are_messages_whatever_ends_their_lines() {
        for end in ["\n", "\r\n", "\r"] {
            let text = ": hello||id: 1|data:[1,|data:2]||data:||data:3||data:4|".replace('|', end);
            assert_eq!(messages(text).await.unwrap(), ["[1,2]", "3"]);
        }
    }

    #[tokio::test]
    async fn the_limit_is_for_each_event_and_counts_its_comments() {
        let comment = format!(":{}\n", "x".repeat(MAX_WHOLE / 2));
        assert_eq!(messages(format!("{comment}\n{comment}data:1\n\n")).await.unwrap(), ["1"]);
        assert_eq!(messages(format!("{comment}{comment}data:1\n\n")).await.unwrap_err(), too_much());
    }
}
