//! A recording of a TCP port's traffic.

use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{Arc, Mutex};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};

use super::RUNTIME;

type Recording = Arc<Mutex<Vec<u8>>>;

/// Listens on a port of its own, and passes everything on.
pub struct Tap {
    pub port: u16,
    server: Arc<AtomicU16>,
    sent: Recording,
    answered: Recording,
}

impl Tap {
    pub fn before(server: u16) -> Self {
        let listener = RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let (port, server) = (listener.local_addr().unwrap().port(), Arc::new(AtomicU16::new(server)));
        let tap = Self { port, server: server.clone(), sent: Arc::default(), answered: Arc::default() };
        let (sent, answered) = (tap.sent.clone(), tap.answered.clone());
        RUNTIME.spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let Ok(server) = TcpStream::connect(("127.0.0.1", server.load(Ordering::SeqCst))).await else {
                    continue;
                };
                let ((from_client, to_client), (from_server, to_server)) = (client.into_split(), server.into_split());
                tokio::spawn(copy(from_client, to_server, sent.clone()));
                tokio::spawn(copy(from_server, to_client, answered.clone()));
            }
        });
        tap
    }

    pub fn server(&self) -> u16 {
        self.server.load(Ordering::SeqCst)
    }

    /// Later connections go there.
    pub fn redirect(&self, server: u16) {
        self.server.store(server, Ordering::SeqCst);
    }

    /// What clients sent.
    pub fn sent(&self) -> Vec<u8> {
        self.sent.lock().unwrap().clone()
    }

    pub fn both_ways(&self) -> Vec<u8> {
        [self.sent(), self.answered.lock().unwrap().clone()].concat()
    }
}

async fn copy(mut from: OwnedReadHalf, mut to: OwnedWriteHalf, recording: Recording) -> std::io::Result<()> {
    to.as_ref().set_nodelay(true)?;
    let mut buffer = vec![0; 1 << 16];
    while let length @ 1.. = from.read(&mut buffer).await? {
        recording.lock().unwrap().extend_from_slice(&buffer[..length]);
        to.write_all(&buffer[..length]).await?;
    }
    Ok(())
}
