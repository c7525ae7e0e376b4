//! Connections that come to the agent's address: attested channels, ordinary HTTP, and the owner's own calls.

use std::convert::Infallible;
use std::io;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use cloister_identity::frame;
use cloister_protocol::mux::{self, Stream};
use cloister_protocol::owner::{Call, Event, MAX_VISITS, Request as OwnerRequest, Visit};
use http::{Method, Request, StatusCode};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::Server;
use super::request::Via;
use crate::gateway::answers::{self, Answer, Stopped};
use crate::gateway::body::{Buffers, MAX_HEAD, Sent};
use crate::handles::Content;
use crate::output::ToOwner;
use crate::peers::Society;

/// For a stranger's handshake, and for the head and the body of a request that nobody has signed yet.
const PATIENCE: Duration = Duration::from_secs(40);
/// Connections that have proved nothing yet, of each kind. Further ones are closed.
const STRANGERS: usize = 128;
const MAX_WEB_BODY: usize = 1 << 20;

pub struct Door {
    society: Arc<Society>,
    to_owner: ToOwner,
    /// Until this is set, only the DID document is served.
    pub server: OnceLock<Arc<Server>>,
    handshakes: Semaphore,
    web_visits: Semaphore,
    strangers: Buffers,
    callers: Buffers,
}

impl Door {
    pub fn new(society: Arc<Society>, to_owner: ToOwner) -> Arc<Self> {
        let (server, [handshakes, web_visits]) = (OnceLock::new(), [STRANGERS; 2].map(Semaphore::new));
        Arc::new(Self {
            society,
            to_owner,
            server,
            handshakes,
            web_visits,
            strangers: Buffers::default(),
            callers: Buffers::default(),
        })
    }

    /// Dropping this closes every connection. It returns if the owner has gone.
    pub async fn serve(self: &Arc<Self>, incoming: &mut mux::Incoming) {
        let mut visits = JoinSet::new();
        while let Ok(mut stream) = incoming.next().await {
            while visits.try_join_next().is_some() {}
            // The owner counts them too, but lets go of one before its task here has.
            if visits.len() >= MAX_VISITS {
                continue;
            }
            let this = self.clone();
            visits.spawn(async move {
                match frame::read(&mut stream).await? {
                    OwnerRequest::Visit(Visit::Channel) => Box::pin(this.serve_channel(stream)).await,
                    OwnerRequest::Visit(Visit::Web) => Box::pin(this.serve_web(stream)).await,
                    OwnerRequest::Call(call) => Box::pin(this.serve_calls(&call, stream)).await,
                    _ => Ok(()),
                }
            });
        }
    }

    async fn serve_channel(&self, stream: Stream) -> io::Result<()> {
        let Some(server) = self.server.get() else { return Ok(()) };
        let answered = {
            let _place = self.handshakes.try_acquire().map_err(io::Error::other)?;
            timeout(PATIENCE, Box::pin(self.society.answer(stream))).await??
        };
        let (stream, binder, caller) = match answered {
            Ok(accepted) => accepted,
            Err((peer, rebuff)) if self.society.log_rebuff(peer.as_ref(), &rebuff.code) => {
                return self.to_owner.send(&Event::TurnedAway { peer, code: rebuff.code }, &[]).await;
            }
            Err(_) => return Ok(()),
        };
        let service = service_fn(|request: Request<Incoming>| {
            let ((head, body), caller) = (request.into_parts(), &caller);
            Box::pin(async move {
                let answer = server.answer(caller, Via::Channel(binder), head, Sent::new(body)).await;
                caller.bond.holds().then_some(answer).ok_or(io::Error::from(io::ErrorKind::ConnectionAborted))
            })
        });
        let mut http = http1::Builder::new();
        tokio::select! {
            served = http.max_buf_size(MAX_HEAD).serve_connection(TokioIo::new(stream), service) => {
                served.map_err(io::Error::other)
            }
            () = caller.bond.clone().ended() => Ok(()),
        }
    }

    async fn serve_calls(&self, call: &Call, stream: Stream) -> io::Result<()> {
        let Some(server) = self.server.get() else { return Ok(()) };
        let service = service_fn(|request: Request<Incoming>| {
            Box::pin(async {
                let (head, body) = request.into_parts();
                let mut sent = Sent::new(body);
                let answer = server.answer_call(call, &self.callers, head, &mut sent).await;
                sent.discard().await;
                Ok::<_, Infallible>(answer.unwrap_or_else(Stopped::into_answer))
            })
        });
        let mut http = http1::Builder::new();
        http.max_buf_size(MAX_HEAD).serve_connection(TokioIo::new(stream), service).await.map_err(io::Error::other)
    }

    async fn serve_web(&self, stream: Stream) -> io::Result<()> {
        let _place = self.web_visits.try_acquire().map_err(io::Error::other)?;
        let service = service_fn(|request| {
            Box::pin(async { Ok::<_, Infallible>(self.answer_web(request).await.unwrap_or_else(Stopped::into_answer)) })
        });
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(PATIENCE).max_buf_size(MAX_HEAD);
        http.serve_connection(TokioIo::new(stream), service).await.map_err(io::Error::other)
    }

    async fn answer_web(&self, request: Request<Incoming>) -> Result<Answer, Stopped> {
        let ((head, body), failed) =
            (request.into_parts(), |status, why: &str| Stopped::Failed(status, why.to_owned()));
        let web = self.society.web.as_ref();
        if let Some(web) = web.filter(|web| head.method == Method::GET && head.uri.path() == web.did.path()) {
            return Ok(answers::with_content(Content::json(web.document.clone())));
        }
        let server =
            self.server.get().ok_or_else(|| failed(StatusCode::SERVICE_UNAVAILABLE, "it takes no calls now"))?;
        if let Some((page, _)) = server.pages.get(&head).filter(|_| server.first.label().tags().next().is_none()) {
            return Ok(page);
        }
        let web = web.ok_or_else(|| failed(StatusCode::FORBIDDEN, "call this agent through `cloister proxy`"))?;
        let mut sent = Sent::new(body);
        let read = timeout(PATIENCE, self.strangers.read_whole(&mut sent, MAX_WEB_BODY)).await;
        let body = read.map_err(|_| failed(StatusCode::REQUEST_TIMEOUT, "its body did not arrive in time"))??;
        let caller = self.society.authenticate(web, &head, &body).await;
        // Its room is the strangers', and a known caller has a quota of its own.
        sent = Sent::Whole(body);
        match caller {
            Ok(caller) => Ok(server.answer(&caller, Via::Web, head, sent).await),
            Err(fault) => {
                self.society.log_rebuff(None, fault.code());
                Ok(fault.response(web.origin.host()).map(answers::whole))
            }
        }
    }
}
