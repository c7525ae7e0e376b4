//! An agent's address. It listens in the owner's process, so that the sandbox's host needs no open port.

use std::io::{self, Cursor};
use std::sync::Arc;
use std::time::Duration;

use cloister_identity::channel::ALPN;
use cloister_policies::Address;
use cloister_protocol::mux::Opener;
use cloister_protocol::owner::{MAX_VISITS, Request, Visit};
use cloister_verifier::Certificate;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::timeout;

const PATIENCE: Duration = Duration::from_secs(20);
const TLS_HANDSHAKE: u8 = 0x16;
const BUFFER: usize = 32 << 10;

/// Attested channels pass through as ciphertext. Other TLS ends here, under the certificate.
#[non_exhaustive]
pub struct Door {
    pub listener: TcpListener,
    /// The origin at which others reach the listener.
    pub address: Address,
    /// Without one, ordinary callers speak plain HTTP.
    pub certificate: Option<Arc<Certificate>>,
}

impl Door {
    pub fn new(listener: TcpListener, address: Address) -> Self {
        Self { listener, address, certificate: None }
    }

    /// Dropping this closes every connection.
    pub(crate) async fn serve(&self, sandbox: &Opener) -> ! {
        let mut visits = JoinSet::new();
        loop {
            let accepted = self.listener.accept().await;
            while visits.try_join_next().is_some() {}
            match accepted {
                Ok((stream, _)) if visits.len() < MAX_VISITS => {
                    visits.spawn(visit(stream, self.certificate.clone(), sandbox.clone()));
                }
                Ok(_past_the_limit) => {}
                // Most likely there are no descriptors left until a connection ends.
                Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            }
        }
    }
}

async fn visit(mut stream: TcpStream, certificate: Option<Arc<Certificate>>, sandbox: Opener) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let start = timeout(PATIENCE, read_start(&mut stream)).await??;
    // Guessing wrong only fails the handshake.
    let (is_tls, names_us) = (start[0] == TLS_HANDSHAKE, memchr::memmem::find(&start, ALPN).is_some());
    let (reader, writer) = stream.into_split();
    let stream = tokio::io::join(Cursor::new(start).chain(reader), writer);
    match (is_tls, certificate) {
        (true, _) if names_us => relay(stream, Visit::Channel, &sandbox).await,
        (true, Some(certificate)) => {
            relay(timeout(PATIENCE, certificate.acceptor().accept(stream)).await??, Visit::Web, &sandbox).await
        }
        (false, None) => relay(stream, Visit::Web, &sandbox).await,
        _ => Ok(()),
    }
}

/// The whole first record of TLS, or the first bytes of anything else.
async fn read_start(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut start = vec![0; 5];
    stream.read_exact(&mut start).await?;
    if start[0] == TLS_HANDSHAKE {
        start.resize(5 + usize::from(u16::from_be_bytes([start[3], start[4]])), 0);
        stream.read_exact(&mut start[5..]).await?;
    }
    Ok(start)
}

async fn relay(mut caller: impl AsyncRead + AsyncWrite + Unpin, visit: Visit, sandbox: &Opener) -> io::Result<()> {
    let mut stream = sandbox.open(&Request::Visit(visit)).await?;
    let ((mut from_caller, mut to_caller), (mut from_sandbox, mut to_sandbox)) =
        (tokio::io::split(&mut caller), tokio::io::split(&mut stream));
    // Neither end half-closes, so the first to leave ends it.
    tokio::select! {
        copied = copy(&mut from_caller, &mut to_sandbox) => copied,
        copied = copy(&mut from_sandbox, &mut to_caller) => copied,
    }
}

async fn copy(from: impl AsyncRead + Unpin, to: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
    tokio::io::copy_buf(&mut tokio::io::BufReader::with_capacity(BUFFER, from), to).await.map(drop)
}
