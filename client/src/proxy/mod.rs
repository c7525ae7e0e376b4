//! The loopback server through which stock A2A and ACP clients reach an attested agent.
//!
//! It knows HTTP and nothing of attestation, which is the [`Upstream`]'s business. Any program on this machine can
//! reach a loopback port, and so can any web page, so each request must show a token.

mod acp;
mod card;
pub(crate) mod guard;
pub(crate) mod headers;
mod upstream;

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use cloister_identity::SigningKey;
use cloister_protocol::a2a::card::PATHS;
use http::{Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::{Body as _, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use self::guard::Guard;
pub use self::upstream::{Answered, Body, Refused, Upstream};

/// The most bytes in a request, and in a reply that has to be read whole.
/// In which a client says what data its request holds.
pub(crate) const TAGS_HEADER: &str = "cloister-tags";
const MAX_BODY: usize = 16 << 20;

pub struct Proxy<U> {
    listener: TcpListener,
    front: Arc<Front<U>>,
}

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ProxyError {
    #[error("the proxy speaks plain HTTP, so it cannot listen on {0}; use 127.0.0.1 or ::1")]
    NotLoopback(SocketAddr),
    #[error("cannot tell where the proxy listens: {0}")]
    Listener(io::Error),
}

struct Front<U> {
    upstream: U,
    key: SigningKey,
    guard: Guard,
    runs: Arc<acp::Runs>,
}

impl<U: Upstream> Proxy<U> {
    /// `key` signs the agent's card anew, since moving its addresses to the proxy breaks the sandbox's signature.
    pub fn new(upstream: U, key: SigningKey, listener: TcpListener) -> Result<Self, ProxyError> {
        let guard = Guard::new(&listener, hex::encode(cloister_identity::random::<24>()))?;
        Ok(Self { listener, front: Arc::new(Front { upstream, key, guard, runs: Arc::default() }) })
    }

    /// The base URL for an A2A client, with the token in it. An ACP client adds `/acp`.
    pub fn url(&self) -> String {
        self.front.guard.url()
    }

    /// For a client that would rather send it as a bearer token than as the start of the path.
    pub fn token(&self) -> &str {
        self.front.guard.token()
    }

    /// Serves until `stop` is ready, and then closes every connection.
    pub async fn serve(self, stop: impl Future<Output = ()>) {
        serve_each(self.listener, stop, move |request| {
            let front = self.front.clone();
            async move { front.answer(request).await }
        })
        .await;
    }
}

pub(crate) async fn serve_each<F>(
    listener: TcpListener,
    stop: impl Future<Output = ()>,
    answer: impl Fn(Request<Incoming>) -> F + Clone + Send + 'static,
) where
    F: Future<Output = Result<Response<Body>, Refused>> + Send + 'static,
{
    let (mut connections, mut stop) = (JoinSet::new(), std::pin::pin!(stop));
    loop {
        let accepted = tokio::select! {
            () = &mut stop => return connections.shutdown().await,
            Some(_) = connections.join_next() => continue,
            accepted = listener.accept() => accepted,
        };
        let Ok((stream, _)) = accepted else {
            // Most likely there are no descriptors left until a connection ends.
            tokio::time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        // Otherwise each event of a stream would wait for the one before it to be acknowledged.
        let (_, answer) = (stream.set_nodelay(true), answer.clone());
        let service = service_fn(move |request| {
            let answered = answer(request);
            async { Ok::<_, Infallible>(answered.await.unwrap_or_else(Refused::into_response)) }
        });
        // A failure here is the client's, and there is no one left to tell.
        connections
            .spawn(http1::Builder::new().timer(TokioTimer::new()).serve_connection(TokioIo::new(stream), service));
    }
}

impl<U: Upstream> Front<U> {
    async fn answer(&self, request: Request<Incoming>) -> Result<Response<Body>, Refused> {
        let (mut head, body) = request.into_parts();
        self.guard.admit(&mut head)?;
        let body = read_request(body).await?;
        headers::prepare_request(&mut head.headers, body.len());

        if let Some(path) = head.uri.path().strip_prefix("/acp/") {
            return Ok(acp::answer(&self.upstream, &self.runs, &head, path, &body).await);
        }
        if matches!(head.method, Method::GET | Method::HEAD) && PATHS.contains(&head.uri.path()) {
            return card::answer(&self.upstream, &head, &self.guard.url(), &self.key).await;
        }
        let mut request = Request::new(body);
        (*request.method_mut(), *request.uri_mut(), *request.headers_mut()) = (head.method, head.uri, head.headers);
        headers::prepare_reply(self.upstream.send(request).await?.response, &self.guard.url())
    }
}

pub(crate) async fn read_request(body: Incoming) -> Result<Bytes, Refused> {
    let too_large = || {
        let message = format!("the request is over {} MiB; send a large file by its URL", MAX_BODY >> 20);
        Refused::new(StatusCode::PAYLOAD_TOO_LARGE, "too_large", message)
    };
    if body.size_hint().lower() > MAX_BODY as u64 {
        return Err(too_large());
    }
    match Limited::new(body, MAX_BODY).collect().await {
        Ok(body) => Ok(body.to_bytes()),
        Err(cause) if cause.is::<LengthLimitError>() => Err(too_large()),
        Err(cause) => {
            Err(Refused::new(StatusCode::BAD_REQUEST, "bad_request", format!("cannot read the body: {cause}")))
        }
    }
}
