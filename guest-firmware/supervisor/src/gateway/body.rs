//! Bodies: streamed where they can be, and read whole, within a quota, where they must be understood.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, Incoming};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use super::answers::Stopped;

/// The largest body that is read whole.
pub const MAX_WHOLE: usize = 16 << 20;
/// The longest request line and headers.
pub const MAX_HEAD: usize = 128 << 10;
const BUFFERS_KIB: usize = 2 * ((MAX_HEAD + MAX_WHOLE) >> 10);

/// One sender's quota for bodies that must be read whole, in kibibytes.
#[derive(Clone)]
pub struct Buffers(Arc<Semaphore>);

/// Room for a message that is still arriving.
#[derive(Default)]
pub struct Growing(Option<OwnedSemaphorePermit>);

/// Stands for the memory that a request takes.
pub type Room = Arc<OwnedSemaphorePermit>;

/// A request's body.
pub enum Sent {
    Unread(Incoming),
    Whole(Bytes),
    /// Whoever goes on with it keeps its room.
    Held(Bytes, Room),
}

/// A body whose pieces come from a task. `None` marks its end, so that a task that stops short is no clean end.
pub struct Piped(Option<mpsc::Receiver<Option<Bytes>>>);

struct Held(Bytes, #[expect(dead_code, reason = "it is held")] OwnedSemaphorePermit);

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Default for Buffers {
    fn default() -> Self {
        Self(Semaphore::new(BUFFERS_KIB).into())
    }
}

impl Buffers {
    /// For a body that has been read under another quota.
    pub fn try_hold(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        self.0.clone().try_acquire_many_owned(bytes.div_ceil(1024).try_into().ok()?).ok()
    }

    /// Waits for room for up to [`MAX_WHOLE`] bytes.
    pub async fn reserve(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        self.0.clone().acquire_many_owned(bytes.div_ceil(1024).try_into().ok()?).await.ok()
    }

    /// For a reply: an agent that reads nothing must not make the supervisor keep more than its quota.
    pub fn hold(&self, bytes: Bytes) -> Result<Bytes, Stopped> {
        let room = self.try_hold(bytes.len()).ok_or_else(|| Stopped::bad_gateway("too many replies are unread"))?;
        Ok(Bytes::from_owner(Held(bytes, room)))
    }

    /// `sent` then holds the body, and its room.
    pub async fn read_whole(&self, sent: &mut Sent, limit: usize) -> Result<Bytes, Stopped> {
        let body = match sent {
            Sent::Whole(bytes) | Sent::Held(bytes, _) => return Ok(bytes.clone()),
            Sent::Unread(body) => body,
        };
        let too_large = || {
            Stopped::Failed(
                StatusCode::PAYLOAD_TOO_LARGE,
                format!("this request must be read whole, and is over the limit of {limit} bytes"),
            )
        };
        let most = usize::try_from(body.size_hint().exact().unwrap_or(limit as u64))
            .ok()
            .filter(|most| *most <= limit)
            .ok_or_else(too_large)?;
        let (room, mut bytes) =
            (self.0.clone().acquire_many_owned((MAX_HEAD + most).div_ceil(1024) as u32).await.ok(), Vec::new());
        while let Some(frame) = body.frame().await {
            bytes.extend_from_slice(&frame.map_err(Stopped::bad_request)?.into_data().unwrap_or_default());
            if bytes.len() > limit {
                return Err(too_large());
            }
        }
        // A body of unknown length had to reserve the most.
        let room =
            room.and_then(|mut room| room.split((MAX_HEAD + bytes.len().min(most)).div_ceil(1024))).map(Arc::new);
        let bytes = Bytes::from(bytes);
        *sent = room.map_or_else(|| Sent::Whole(bytes.clone()), |room| Sent::Held(bytes.clone(), room));
        Ok(bytes)
    }
}

impl Growing {
    /// False if the quota has too little left for `bytes` in all.
    pub fn cover(&mut self, bytes: usize, buffers: &Buffers) -> bool {
        let held = self.0.as_ref().map_or(0, |permit| permit.num_permits() << 10);
        let Some(mut more) = buffers.try_hold(bytes.saturating_sub(held)) else { return false };
        self.0.take().into_iter().for_each(|permit| more.merge(permit));
        self.0 = Some(more);
        true
    }
}

impl Sent {
    pub fn new(body: Incoming) -> Self {
        if body.is_end_stream() { Self::Whole(Bytes::new()) } else { Self::Unread(body) }
    }

    pub fn take(&mut self) -> Self {
        std::mem::replace(self, Self::Whole(Bytes::new()))
    }

    /// Puts other bytes in the same room.
    pub fn rewrite(&mut self, bytes: Bytes) {
        *self = self.room().map_or_else(|| Self::Whole(bytes.clone()), |room| Self::Held(bytes.clone(), room));
    }

    pub fn room(&self) -> Option<Room> {
        if let Self::Held(_, room) = self { Some(room.clone()) } else { None }
    }

    pub fn whole(&self) -> Option<&Bytes> {
        if let Self::Whole(bytes) | Self::Held(bytes, _) = self { Some(bytes) } else { None }
    }

    /// Most clients read no answer until they have written all of their request, and would report only a broken pipe.
    pub async fn discard(self) {
        let Self::Unread(mut body) = self else { return };
        let drain =
            async { while let Ok(Some(Ok(_))) = tokio::time::timeout(Duration::from_secs(2), body.frame()).await {} };
        let _ = tokio::time::timeout(Duration::from_secs(30), drain).await;
    }
}

impl Piped {
    pub fn new() -> (mpsc::Sender<Option<Bytes>>, Self) {
        let (sender, receiver) = mpsc::channel(2);
        (sender, Self(Some(receiver)))
    }
}

impl From<Bytes> for Piped {
    fn from(bytes: Bytes) -> Self {
        if bytes.is_empty() {
            return Self(None);
        }
        let (sender, piped) = Self::new();
        let _ = sender.try_send(Some(bytes)).and_then(|()| sender.try_send(None));
        piped
    }
}

impl Body for Piped {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let Some(pieces) = &mut self.0 else { return Poll::Ready(None) };
        Poll::Ready(match std::task::ready!(pieces.poll_recv(context)) {
            Some(Some(piece)) => Some(Ok(Frame::data(piece))),
            Some(None) => {
                self.0 = None;
                None
            }
            None => Some(Err(io::Error::other("its body was cut off"))),
        })
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_keeps_its_room_until_it_has_been_read() {
        let (buffers, reply) = (Buffers::default(), Bytes::from(vec![0; MAX_WHOLE]));
        let unread = [(); 2].map(|()| buffers.hold(reply.clone()).ok());
        assert!(unread.iter().all(Option::is_some) && buffers.hold(reply.clone()).is_err());
        drop(unread);
        assert!(buffers.hold(reply).is_ok());
    }
}
