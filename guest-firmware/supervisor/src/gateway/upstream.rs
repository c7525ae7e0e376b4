//! Sends a permitted request to its party, and keeps the connection for the next.

use std::error::Error;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use cloister_policies::PartyName;
use cloister_protocol::peer::Rebuff;
use http::request::Parts;
use http::{Request, Response, Uri, header};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::{TrySendError, http1, http2};
use hyper_util::rt::TokioIo;
use tokio::sync::{mpsc, oneshot};

use super::answers::Stopped;
use super::body::{Piped, Sent};
use crate::dial::{ClientCertificate, Connection, Dialer};
use crate::flow::{Denied, Flow, Link, Permit};
use crate::peers::{Bond, Society};
use crate::step::Step;
use crate::tasks::{AbortOnDrop, lock};

const MAX_IDLE: usize = 32;
const CONNECT_PATIENCE: Duration = Duration::from_secs(60);

pub struct Upstreams {
    flow: Arc<Flow>,
    dialer: Arc<Dialer>,
    society: Arc<Society>,
    idle: Mutex<Vec<(PartyName, Sender, ClientCertificate)>>,
}

enum Sender {
    /// With its bond, if it is a channel to a peer.
    One(http1::SendRequest<Piped>, Option<Bond>),
    /// With the scheme and authority that each request must name.
    Two(http2::SendRequest<Piped>, Uri),
}

/// HTTP/2 starts tasks of its own, and they too must end when the label forbids their party.
#[derive(Clone)]
struct Exchange(Arc<Flow>, Link);

impl Upstreams {
    pub fn new(flow: Arc<Flow>, dialer: Arc<Dialer>, society: Arc<Society>) -> Arc<Self> {
        Arc::new(Self { flow, dialer, society, idle: Mutex::default() })
    }

    pub async fn send(
        self: &Arc<Self>,
        permit: Permit,
        head: Parts,
        sent: Sent,
    ) -> Result<Response<Incoming>, Stopped> {
        let (link, (refuse, mut refused)) = (permit.link.clone(), oneshot::channel());
        let call = permit.call().clone();
        let (body, unspent) = match sent {
            Sent::Whole(bytes) | Sent::Held(bytes, _) => (bytes.into(), Some(permit)),
            Sent::Unread(body) => {
                let (pieces, piped) = Piped::new();
                let judged = judge(self.flow.clone(), permit, body, pieces, refuse);
                self.flow.exchange(&link, judged);
                (piped, None)
            }
        };
        match self.exchange(&link, Request::from_parts(head, body)).await {
            Ok(response) => Ok(response),
            Err(rebuffed @ Stopped::Rebuffed(..)) => {
                unspent.into_iter().for_each(|permit| self.flow.refund(permit));
                self.flow.count_refusal();
                Err(rebuffed)
            }
            Err(failure) => {
                // If it was cut off because the label rose or the ledger went, that is the answer.
                refused.try_recv().map_or_else(|_| self.flow.check(&call).map(drop), Err)?;
                Err(failure)
            }
        }
    }

    /// The request must have been permitted.
    pub async fn exchange(
        self: &Arc<Self>,
        link: &Link,
        request: Request<Piped>,
    ) -> Result<Response<Incoming>, Stopped> {
        let ((reply, replied), this, own_link) = (oneshot::channel(), self.clone(), link.clone());
        let task = self.flow.exchange(link, async move { drop(reply.send(this.round_trip(&own_link, request).await)) });
        let _abandon_with_the_agent = task.map(AbortOnDrop);
        let response = replied.await.unwrap_or_else(|_| Err(io::Error::other("the request was cut off")));
        response.map_err(|error| match error.downcast::<Rebuff>() {
            Ok(rebuff) => Stopped::Rebuffed(link.party().clone(), rebuff),
            Err(error) => Stopped::bad_gateway(format_args!("{}: {error}", link.party())),
        })
    }

    async fn round_trip(self: Arc<Self>, link: &Link, mut request: Request<Piped>) -> io::Result<Response<Incoming>> {
        let upgrades = request.headers().contains_key(header::UPGRADE);
        self.society.check_ordinary(link.party()).map_err(io::Error::other)?;
        loop {
            let kept = if upgrades { None } else { self.take_idle(link.party()) };
            let was_kept = kept.is_some();
            let (mut sender, shown) = match kept {
                Some(kept) => kept,
                None => {
                    tokio::time::timeout(CONNECT_PATIENCE, self.connect(link, !upgrades)).await.step("connect")??
                }
            };
            match sender.send(request).await {
                Ok(response) => {
                    self.flow.exchange(link, self.clone().keep(link.party().clone(), sender, shown));
                    return Ok(response);
                }
                Err(mut failed) => match failed.take_message() {
                    // The party had closed it, and nothing was sent.
                    Some(unsent) if was_kept && matches!(sender, Sender::One(..)) => request = unsent,
                    _ => {
                        let error = failed.into_error();
                        // Only our own words: HTTP/2 lets a party put text in an error.
                        let own_cause = error.source().filter(|cause| cause.is::<io::Error>());
                        return Err(own_cause.unwrap_or(&error).to_string()).step("finish the request");
                    }
                },
            }
        }
    }

    async fn connect(&self, link: &Link, offer_http2: bool) -> io::Result<(Sender, ClientCertificate)> {
        let party = self.flow.policy().parties().get(link.party()).ok_or(io::ErrorKind::NotFound)?;
        let origin = party.url.origin();
        let ((Connection { stream, is_http2 }, shown), bond) =
            if self.flow.policy().attested_peer(link.party()).is_some() {
                let (stream, bond) = self.society.call(link.party(), origin).await?;
                ((Connection { stream: Box::new(stream), is_http2: false }, ClientCertificate::default()), Some(bond))
            } else {
                (self.dialer.connect_to_party((link.party(), party), offer_http2).await?, None)
            };
        if is_http2 {
            let mut builder = http2::Builder::new(Exchange(self.flow.clone(), link.clone()));
            let handshake = builder
                .initial_stream_window_size(1 << 20)
                .initial_connection_window_size(2 << 20)
                .handshake(TokioIo::new(stream));
            let (sender, connection) = handshake.await.step("start HTTP/2")?;
            self.flow.exchange(link, async move { drop(connection.await) });
            return Ok((Sender::Two(sender, origin.to_string().parse().step("name the party")?), shown));
        }
        let handshake = http1::Builder::new().title_case_headers(true).handshake(TokioIo::new(stream));
        let (sender, connection) = handshake.await.step("start HTTP")?;
        let ended = bond.clone().map(Bond::ended);
        self.flow.exchange(link, async move {
            let ended = async {
                ended?.await;
                Some(())
            };
            tokio::select! {
                _ = connection.with_upgrades() => {}
                Some(()) = ended => {}
            }
        });
        Ok((Sender::One(sender, bond), shown))
    }

    fn take_idle(&self, party: &PartyName) -> Option<(Sender, ClientCertificate)> {
        let mut idle = lock(&self.idle);
        idle.retain(|(_, sender, shown)| !sender.is_closed() && !shown.is_replaced());
        let index = idle.iter().rposition(|(kept_for, ..)| kept_for == party)?;
        let (_, sender, shown) = idle.remove(index);
        Some((sender, shown))
    }

    async fn keep(self: Arc<Self>, party: PartyName, mut sender: Sender, shown: ClientCertificate) {
        if let Sender::One(sender, _) = &mut sender
            && sender.ready().await.is_err()
        {
            return;
        }
        let mut idle = lock(&self.idle);
        if idle.len() == MAX_IDLE {
            idle.remove(0);
        }
        idle.push((party, sender, shown));
    }
}

impl Sender {
    async fn send(&mut self, mut request: Request<Piped>) -> Result<Response<Incoming>, TrySendError<Request<Piped>>> {
        match self {
            Self::One(sender, _) => sender.try_send_request(request).await,
            Self::Two(sender, origin) => {
                request.headers_mut().remove(header::HOST);
                let mut whole = origin.clone().into_parts();
                whole.path_and_query = request.uri().path_and_query().cloned().or(whole.path_and_query);
                *request.uri_mut() = Uri::from_parts(whole).expect("it has a scheme, an authority and a path");
                sender.try_send_request(request).await
            }
        }
    }

    fn is_closed(&self) -> bool {
        match self {
            Self::One(sender, bond) => sender.is_closed() || bond.as_ref().is_some_and(|bond| !bond.is_young()),
            Self::Two(sender, _) => sender.is_closed(),
        }
    }
}

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for Exchange {
    fn execute(&self, task: F) {
        self.0.exchange(&self.1, task);
    }
}

/// Passes on each piece that may go, then the end if the body was whole. Trailers are dropped.
async fn judge(
    flow: Arc<Flow>,
    mut permit: Permit,
    mut body: Incoming,
    pieces: mpsc::Sender<Option<Bytes>>,
    refuse: oneshot::Sender<Denied>,
) {
    loop {
        let Ok(frame) = body.frame().await.transpose() else { return };
        let piece = frame.map(|frame| frame.into_data().unwrap_or_default());
        let is_end = piece.is_none();
        if let Err(denied) = flow.pass(&mut permit, piece.as_ref().map_or(0, Bytes::len)).await {
            return drop(refuse.send(denied));
        }
        if pieces.send(piece).await.is_err() || is_end {
            return;
        }
    }
}
