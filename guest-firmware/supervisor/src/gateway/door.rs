//! Accepts the compartment's connections, and turns the ways of addressing a proxy into an origin and a request.

use std::convert::Infallible;
use std::io;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use cloister_policies::Origin;
use http::uri::Authority;
use http::{Method, Request, StatusCode};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use super::Gateway;
use super::answers::{self, Answer};

/// Further connections wait their turn.
const MAX_CONNECTIONS: usize = 128;
/// The longest request line and headers.
const MAX_HEAD: usize = 64 << 10;
const TLS_HANDSHAKE: u8 = 0x16;

impl Gateway {
    pub async fn serve(self: Arc<Self>, door: TcpListener) {
        let mut connections = JoinSet::new();
        loop {
            while connections.try_join_next().is_some() {}
            if connections.len() >= MAX_CONNECTIONS {
                connections.join_next().await;
            }
            if let Ok((connection, _)) = door.accept().await {
                connections.spawn(self.clone().serve_proxy(connection));
            }
        }
    }

    /// Requests with absolute URLs, until a CONNECT.
    async fn serve_proxy(self: Arc<Self>, connection: TcpStream) -> io::Result<()> {
        connection.set_nodelay(true)?;
        let tunnel = OnceLock::<Authority>::new();
        let service = service_fn(|request: Request<Incoming>| {
            let (gateway, tunnel) = (&self, &tunnel);
            Box::pin(async move {
                Ok::<_, Infallible>(match (request.uri().authority(), Origin::of(request.uri())) {
                    (Some(authority), _)
                        if request.method() == Method::CONNECT && Origin::new(true, authority).is_some() =>
                    {
                        tunnel.get_or_init(|| authority.clone());
                        answers::bytes(StatusCode::OK, "text/plain", Bytes::new())
                    }
                    (_, Some(origin)) => gateway.handle(origin, request).await,
                    _ => answers::error(StatusCode::BAD_REQUEST, "this is a proxy; send an absolute URL, or CONNECT"),
                })
            })
        });
        let served = server().serve_connection(TokioIo::new(connection), service).without_shutdown();
        let http1::Parts { io, read_buf, .. } = served.await.map_err(io::Error::other)?;
        let Some(authority) = tunnel.get() else { return Ok(()) };
        let (reader, writer) = io.into_inner().into_split();
        self.serve_tunnel(authority, BufReader::new(tokio::io::join((&read_buf[..]).chain(reader), writer))).await
    }

    /// Some clients use CONNECT for plain HTTP too, so the first byte tells which it is.
    async fn serve_tunnel(
        &self,
        to: &Authority,
        mut tunnel: BufReader<impl AsyncRead + AsyncWrite + Unpin>,
    ) -> io::Result<()> {
        let secure = tunnel.fill_buf().await?.first() == Some(&TLS_HANDSHAKE);
        let origin = Origin::new(secure, to).ok_or(io::ErrorKind::InvalidInput)?;
        if secure {
            self.serve_origin(&origin, self.authority.acceptor(origin.host())?.accept(tunnel).await?).await
        } else {
            self.serve_origin(&origin, tunnel).await
        }
    }

    /// Whatever `Host` or URL a request names in here, it goes where the CONNECT did.
    async fn serve_origin(&self, origin: &Origin, stream: impl AsyncRead + AsyncWrite + Unpin) -> io::Result<()> {
        let service =
            service_fn(|request| async { Ok::<Answer, Infallible>(self.handle(origin.clone(), request).await) });
        server().serve_connection(TokioIo::new(stream), service).await.map_err(io::Error::other)
    }
}

fn server() -> http1::Builder {
    let mut builder = http1::Builder::new();
    builder.max_buf_size(MAX_HEAD).title_case_headers(true);
    builder
}
