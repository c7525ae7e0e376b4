//! The host's end of a guest's link, which outlives each multiplexer. [`cloister_protocol::link`] has the exchange.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use cloister_identity::random;
use cloister_protocol::link::{DORMANT, DROWSY, Nonce, Seed};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::UnixStream;

use super::lock;

const NOTICE: usize = size_of::<Nonce>() + DROWSY.len();

/// One clone at a time may use it.
#[derive(Clone)]
pub struct Link(Arc<Mutex<Shared>>);

struct Shared {
    socket: UnixStream,
    /// The multiplexer reads ahead, so it may have swallowed the guest's notice.
    last_read: [u8; NOTICE],
}

impl Link {
    pub fn new(socket: UnixStream) -> Self {
        Self(Arc::new(Mutex::new(Shared { socket, last_read: [0; NOTICE] })))
    }

    /// Returns once the guest has said something, or has left.
    pub async fn heard_from(&self) {
        let _ = std::future::poll_fn(|context| lock(&self.0).socket.poll_read_ready(context)).await;
    }

    /// Once the multiplexer has let go: returns when the guest is dormant, and fails if it has left.
    pub async fn settle(&mut self) -> io::Result<()> {
        let nonce = loop {
            let last_read = lock(&self.0).last_read;
            match last_read.strip_suffix(&DROWSY) {
                Some(nonce) => break nonce.to_vec(),
                None if self.read(&mut [0; 1024]).await? == 0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                None => {}
            }
        };
        self.write_all(&nonce).await?;
        if self.read_u8().await? == DORMANT { Ok(()) } else { Err(io::ErrorKind::InvalidData.into()) }
    }

    pub async fn wake(&mut self) -> io::Result<()> {
        let seed: Seed = random();
        self.write_all(&seed).await
    }
}

impl AsyncRead for Link {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let (mut shared, before) = (lock(&self.0), buffer.filled().len());
        ready!(Pin::new(&mut shared.socket).poll_read(context, buffer))?;
        let new = &buffer.filled()[before.max(buffer.filled().len().saturating_sub(NOTICE))..];
        shared.last_read.copy_within(new.len().., 0);
        shared.last_read[NOTICE - new.len()..].copy_from_slice(new);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Link {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut lock(&self.0).socket).poll_write(context, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    /// The socket stays open for the next multiplexer.
    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The guest says `last` after the notice, of which the multiplexer has already read `swallowed` bytes.
    async fn settle(swallowed: usize, last: u8) -> io::Result<()> {
        let (ours, mut guest) = UnixStream::pair()?;
        let mut link = Link::new(ours);
        guest.write_all(&[&[9; 100][..], &[1; 16], &DROWSY].concat()).await?;
        link.read_exact(&mut vec![0; 100 + swallowed]).await?;
        let answer = async {
            let mut nonce = Nonce::default();
            guest.read_exact(&mut nonce).await?;
            assert_eq!(nonce, [1; 16]);
            guest.write_u8(last).await
        };
        tokio::try_join!(link.settle(), answer).map(drop)
    }

    #[tokio::test]
    async fn the_notice_is_found_however_much_of_it_was_read_ahead() {
        for swallowed in 0..=NOTICE {
            settle(swallowed, DORMANT).await.unwrap();
        }
        assert_eq!(settle(0, b'x').await.unwrap_err().kind(), io::ErrorKind::InvalidData);
    }
}
