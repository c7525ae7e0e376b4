//! Limits on how many connections and requests there are.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::OwnedSemaphorePermit;

/// A connection that holds its place among the others for as long as it is open, after an upgrade too.
pub struct Counted<S> {
    stream: S,
    _place: OwnedSemaphorePermit,
}

/// One caller's allowance of requests, as the time by which those so far are paid for.
#[derive(Clone, Copy, Default)]
pub struct Pace(Option<Instant>);

impl Pace {
    /// Whether one more request fits, if each costs `each` and `burst` may be used at once.
    pub fn charge(&mut self, each: Duration, burst: Duration, now: Instant) -> bool {
        let next = self.0.map_or(now, |paid_by| paid_by.max(now)) + each;
        let fits = next <= now + burst;
        self.0 = if fits { Some(next) } else { self.0 };
        fits
    }

    pub fn is_paid(&self, now: Instant) -> bool {
        self.0.is_none_or(|paid_by| paid_by <= now)
    }
}

impl<S> Counted<S> {
    pub fn new(stream: S, place: OwnedSemaphorePermit) -> Self {
        Self { stream, _place: place }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Counted<S> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, into)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Counted<S> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
