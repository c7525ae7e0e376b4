//! Sends a permitted request to its party, over TLS that starts here, and keeps the connection for the next.

use std::collections::HashMap;
use std::error::Error;
use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use cloister_policies::{Party, PartyName};
use cloister_protocol::record::Usage;
use http::request::Parts;
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Either};
use hyper::body::{Body, Frame, Incoming};
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{mpsc, oneshot};
use tokio_rustls::TlsConnector;

use super::answers::{self, Answer};
use super::headers;
use crate::clock::Clock;
use crate::compartment::TRUSTED_CERTIFICATES;
use crate::flow::{AbortOnDrop, Flow, Permit};
use crate::host::Host;
use crate::step::Step;

const MAX_IDLE: usize = 32;
const CONNECT_PATIENCE: Duration = Duration::from_secs(60);

pub struct Upstreams {
    flow: Arc<Flow>,
    host: Host,
    clock: Arc<Clock>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    connectors: HashMap<PartyName, TlsConnector>,
    idle: Vec<(PartyName, SendRequest<Judged>)>,
}

/// A request body of which each piece has passed [`Flow::disclose`]. `None` is no body at all.
struct Judged(Option<mpsc::Receiver<Option<Bytes>>>);

impl Upstreams {
    pub fn new(flow: Arc<Flow>, host: Host, clock: Arc<Clock>) -> Arc<Self> {
        Arc::new(Self { flow, host, clock, state: Mutex::default() })
    }

    pub async fn send(self: &Arc<Self>, permit: Permit, head: Parts, body: Incoming) -> Answer {
        let permit = Arc::new(permit);
        let (pieces, judged) = mpsc::channel(1);
        let request = Request::from_parts(head, Judged((!body.is_end_stream()).then_some(judged)));
        if !body.is_end_stream() {
            self.flow.exchange(&permit, judge(self.flow.clone(), permit.clone(), body, pieces));
        }
        let (reply, replied) = oneshot::channel();
        let (this, own_permit) = (self.clone(), permit.clone());
        let task =
            self.flow.exchange(&permit, async move { drop(reply.send(this.round_trip(&own_permit, request).await)) });
        let _abandon_with_the_agent = task.map(AbortOnDrop);

        let failure = match replied.await {
            Ok(Ok(mut response)) => {
                headers::strip_hop_by_hop(response.headers_mut());
                return response.map(Either::Right);
            }
            Ok(Err(error)) => error.to_string(),
            Err(_) => "the request was cut off".to_owned(),
        };
        // If it was cut off because the label rose or the ledger went, that is the answer.
        match self.flow.disclose(permit.party(), Usage::default()).await {
            Ok(_) => answers::error(StatusCode::BAD_GATEWAY, format_args!("{}: {failure}", permit.party())),
            Err(denied) => answers::denied(&denied),
        }
    }

    async fn round_trip(
        self: Arc<Self>,
        permit: &Permit,
        mut request: Request<Judged>,
    ) -> io::Result<Response<Incoming>> {
        loop {
            let kept = self.take_idle(permit.party());
            let was_kept = kept.is_some();
            let mut sender = match kept {
                Some(sender) => sender,
                None => tokio::time::timeout(CONNECT_PATIENCE, self.connect(permit)).await.step("connect")??,
            };
            match sender.try_send_request(request).await {
                Ok(response) => {
                    self.flow.exchange(permit, self.clone().keep(permit.party().clone(), sender));
                    return Ok(response);
                }
                Err(mut failed) => match failed.take_message() {
                    // The party had closed it, and nothing was sent.
                    Some(unsent) if was_kept => request = unsent,
                    _ => {
                        let error = failed.into_error();
                        return Err(error.source().unwrap_or(&error).to_string()).step("finish the request");
                    }
                },
            }
        }
    }

    async fn connect(&self, permit: &Permit) -> io::Result<SendRequest<Judged>> {
        let party = self.flow.policy().parties().get(permit.party()).ok_or(io::ErrorKind::NotFound)?;
        let origin = party.url.origin();
        let stream = self.host.dial(origin).await.step("connect")?;
        if !origin.is_secure() {
            return self.speak_http(permit, stream).await;
        }
        let name = ServerName::try_from(origin.host().to_owned()).step("use the party's name in TLS")?;
        let secured = self.connector(permit.party(), party)?.connect(name, stream).await;
        self.speak_http(permit, secured.step("secure the connection (a private CA goes in the party's `ca`)")?).await
    }

    async fn speak_http<S>(&self, permit: &Permit, stream: S) -> io::Result<SendRequest<Judged>>
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        let handshake = http1::Builder::new().title_case_headers(true).handshake(TokioIo::new(stream));
        let (sender, connection) = handshake.await.step("start HTTP")?;
        self.flow.exchange(permit, async move { drop(connection.await) });
        Ok(sender)
    }

    fn connector(&self, name: &PartyName, party: &Party) -> io::Result<TlsConnector> {
        if let Some(connector) = self.state().connectors.get(name) {
            return Ok(connector.clone());
        }
        // Outside a compartment, that path is the measured image's list of public roots.
        let pem = party.ca.clone().map_or_else(|| std::fs::read_to_string(TRUSTED_CERTIFICATES), Ok)?;
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(pem.as_bytes()).flatten());
        let provider = rustls::crypto::aws_lc_rs::default_provider().into();
        let builder = ClientConfig::builder_with_details(provider, self.clock.clone());
        let builder = builder.with_safe_default_protocol_versions().step("set up TLS")?;
        let connector = TlsConnector::from(Arc::new(builder.with_root_certificates(roots).with_no_client_auth()));
        self.state().connectors.insert(name.clone(), connector.clone());
        Ok(connector)
    }

    fn take_idle(&self, party: &PartyName) -> Option<SendRequest<Judged>> {
        let idle = &mut self.state().idle;
        idle.retain(|(_, sender)| !sender.is_closed());
        idle.iter().rposition(|(kept_for, _)| kept_for == party).map(|index| idle.remove(index).1)
    }

    async fn keep(self: Arc<Self>, party: PartyName, mut sender: SendRequest<Judged>) {
        if sender.ready().await.is_ok() {
            let idle = &mut self.state().idle;
            if idle.len() == MAX_IDLE {
                idle.remove(0);
            }
            idle.push((party, sender));
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Passes on each piece that may go, then `None` if the body was whole. Trailers are dropped.
async fn judge(flow: Arc<Flow>, permit: Arc<Permit>, mut body: Incoming, pieces: mpsc::Sender<Option<Bytes>>) {
    while let Some(frame) = body.frame().await {
        let Ok(frame) = frame else { return };
        let Ok(piece) = frame.into_data() else { continue };
        let cost = Usage { requests: 0, bytes: piece.len() as u64 };
        if flow.disclose(permit.party(), cost).await.is_err() || pieces.send(Some(piece)).await.is_err() {
            return;
        }
    }
    let _ = pieces.send(None).await;
}

impl Body for Judged {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let Some(pieces) = &mut self.0 else { return Poll::Ready(None) };
        pieces.poll_recv(context).map(|piece| match piece {
            Some(piece) => piece.map(Frame::data).map(Ok),
            // Never a clean end: the party must not take part of a request for all of it.
            None => Some(Err(io::Error::other("its body was cut off"))),
        })
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_none()
    }
}
