//! Many streams, each with its own flow control, on one byte stream (yamux). A stream starts with a frame that says
//! what it is for.

use std::future::poll_fn;
use std::io;
use std::task::{Context, Poll};

use cloister_identity::frame;
use serde::Serialize;
use tokio::io::{AsyncRead, AsyncWrite, BufStream};
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::compat::{Compat, FuturesAsyncReadCompatExt, TokioAsyncReadCompatExt};
use yamux::{Config, Connection, Mode};

const MAX_STREAMS: usize = 512;
/// What the other end can make us buffer beyond each stream's first window.
const EXTRA_WINDOW: usize = 16 << 20;
const FRAME_SIZE: usize = 64 << 10;

pub type Stream = Compat<yamux::Stream>;

/// The two ends must differ.
#[derive(Clone, Copy)]
pub enum End {
    Outside,
    Guest,
}

/// Opens streams. The connection lasts while an opener or its [`Incoming`] does.
#[derive(Clone)]
pub struct Opener(mpsc::UnboundedSender<Option<Order>>, watch::Receiver<()>);

/// The streams that the other end opens.
pub struct Incoming(mpsc::Receiver<Stream>, #[expect(dead_code, reason = "keeps the connection")] Opener);

type Order = oneshot::Sender<Stream>;

pub fn start(transport: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, end: End) -> (Opener, Incoming) {
    start_for(MAX_STREAMS, transport, end)
}

/// The connection ends if it is asked for more than `streams` at once.
pub fn start_for(
    streams: usize,
    transport: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    end: End,
) -> (Opener, Incoming) {
    let mut config = Config::default();
    config
        .set_max_num_streams(streams)
        .set_max_connection_receive_window(Some(streams * yamux::DEFAULT_CREDIT as usize + EXTRA_WINDOW))
        .set_split_send_size(FRAME_SIZE);
    let mode = match end {
        End::Outside => Mode::Client,
        End::Guest => Mode::Server,
    };
    // yamux writes a frame's header and its body apart, and each write would wake the other end.
    let transport = BufStream::with_capacity(2 * FRAME_SIZE, 2 * FRAME_SIZE, transport);
    let (opener, orders) = mpsc::unbounded_channel();
    let (arrivals, incoming) = mpsc::channel(streams);
    let mut driver =
        Driver { connection: Connection::new(transport.compat(), config, mode), orders, order: None, arrivals };
    let (holds_transport, released) = watch::channel(());
    tokio::spawn(async move {
        poll_fn(|context| driver.poll(context)).await;
        drop((driver.orders, driver.order, driver.arrivals));
        // An error here only means that the other end went first.
        let _ = poll_fn(|context| driver.connection.poll_close(context)).await;
        drop((driver.connection, holds_transport));
    });
    let opener = Opener(opener, released);
    (opener.clone(), Incoming(incoming, opener))
}

impl Opener {
    pub async fn open(&self, purpose: &impl Serialize) -> io::Result<Stream> {
        let (order, opened) = oneshot::channel();
        self.0.send(Some(order)).map_err(|_| closed())?;
        let mut stream = opened.await.map_err(|_| closed())?;
        frame::write(&mut stream, purpose).await?;
        Ok(stream)
    }

    /// Ends the connection for every holder. Returns once all that was written is sent and the transport is dropped.
    pub async fn close(&self) {
        let _ = self.0.send(None);
        let _ = self.1.clone().changed().await;
    }
}

impl Incoming {
    /// The next stream, with its first frame unread.
    pub async fn next(&mut self) -> io::Result<Stream> {
        self.0.recv().await.ok_or_else(closed)
    }
}

struct Driver<T> {
    connection: Connection<Compat<T>>,
    orders: mpsc::UnboundedReceiver<Option<Order>>,
    order: Option<Order>,
    arrivals: mpsc::Sender<Stream>,
}

impl<T: AsyncRead + AsyncWrite + Unpin> Driver<T> {
    /// Ready when the connection has ended or nobody wants it.
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<()> {
        loop {
            if self.order.is_none() {
                match self.orders.poll_recv(context) {
                    Poll::Ready(None | Some(None)) => return Poll::Ready(()),
                    Poll::Ready(Some(order)) => self.order = order,
                    Poll::Pending => {}
                }
            }
            if self.order.is_some()
                && let Poll::Ready(opened) = self.connection.poll_new_outbound(context)
            {
                let (Ok(stream), Some(order)) = (opened, self.order.take()) else { return Poll::Ready(()) };
                let _ = order.send(stream.compat());
                continue;
            }
            match std::task::ready!(self.connection.poll_next_inbound(context)) {
                // A stream that nobody takes is reset as it drops.
                Some(Ok(stream)) => drop(self.arrivals.try_send(stream.compat())),
                _ => return Poll::Ready(()),
            }
        }
    }
}

fn closed() -> io::Error {
    io::Error::new(io::ErrorKind::ConnectionAborted, "the connection has closed")
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test]
    async fn a_stream_that_nobody_reads_does_not_hold_up_another() {
        let (near, far) = tokio::io::duplex(4096);
        let ((opener, _near), (_far, mut incoming)) = (start(near, End::Outside), start(far, End::Guest));
        let mut stalled = opener.open(&"stalled").await.unwrap();
        tokio::spawn(async move { stalled.write_all(&vec![0; 64 << 20]).await });
        let _unread = incoming.next().await.unwrap();

        let sent: Vec<u8> = (0..1_000_000).map(|index| (index % 251) as u8).collect();
        let mut near = opener.open(&"flowing").await.unwrap();
        let mut far = incoming.next().await.unwrap();
        assert_eq!(frame::read::<String>(&mut far).await.unwrap(), "flowing");
        let mut received = Vec::new();
        let send = async {
            near.write_all(&sent).await?;
            near.shutdown().await
        };
        tokio::try_join!(send, far.read_to_end(&mut received)).unwrap();
        assert!(received == sent);
    }

    /// A host waits for that before it says anything to other firmware's guests.
    #[tokio::test]
    async fn the_guests_end_speaks_unasked() {
        let (mut near, far) = tokio::io::duplex(4096);
        let _guest = start(far, End::Guest);
        tokio::time::timeout(std::time::Duration::from_secs(60), near.read_u8()).await.unwrap().unwrap();
    }

    #[tokio::test]
    async fn dropping_one_end_ends_the_other() {
        let (near, far) = tokio::io::duplex(4096);
        let (opener, mut incoming) = start(far, End::Guest);
        drop(start(near, End::Outside));
        assert!(incoming.next().await.is_err());
        assert!(opener.open(&()).await.is_err());
    }
}
