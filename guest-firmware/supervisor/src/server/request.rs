//! A peer's request, from its envelope to the compartment that it belongs in.

use std::sync::Arc;

use bytes::Bytes;
use cloister_identity::channel::Binder;
use cloister_identity::{Digest, Signed};
use cloister_policies::{Label, Peer};
use cloister_protocol::a2a::{Listing, Topic};
use cloister_protocol::envelope::{self, Envelope};
use cloister_protocol::peer::{RECEIPT_HEADER, Receipt, request_digest};
use cloister_protocol::record::{Source, Usage};
use http::request::Parts;
use http::{HeaderValue, Method, Request, StatusCode, header};
use http_body_util::{BodyExt, Limited};

use super::conversation::Turn;
use super::reply::{Reply, withheld};
use super::{Asker, Server};
use crate::flow::{Call, keeps_pace};
use crate::gateway::answers::{self, Answer, Stopped};
use crate::gateway::body::{MAX_WHOLE, Sent};
use crate::gateway::headers;
use crate::peers::Caller;
use crate::tasks::lock;

/// Names the context, for a server that does not speak A2A.
const CONTEXT_HEADER: &str = "conversation-id";
pub const MAX_CONTEXT: usize = 256;
/// Of one compartment's tasks, for one listing.
const MAX_PAGES: usize = 200;

#[derive(Clone, Copy)]
pub enum Via {
    Channel(Binder),
    /// The owner ended its TLS, and so can read the reply.
    Web,
    /// From the owner's own caller.
    Owner,
}

/// What goes with an answer, whatever that is.
#[derive(Default)]
struct Told {
    /// The request's label.
    asked: Label,
    /// The answer's.
    announced: Label,
    receipt: Option<Receipt>,
}

/// A request that has been read, with its label.
struct Arrived<'a> {
    caller: &'a Caller,
    via: Via,
    label: Label,
    hops: u8,
    head: Parts,
    body: Bytes,
}

impl Server {
    pub(super) async fn answer(&self, caller: &Caller, via: Via, head: Parts, mut sent: Sent) -> Answer {
        let Some(peer) = self.first.policy().peers().get(&caller.name) else { return withheld().into_answer() };
        let mut told = Told::default();
        let outcome = self.take(caller, peer, via, (head, &mut sent), &mut told).await;
        sent.discard().await;
        let mut answer = outcome.unwrap_or_else(Stopped::into_answer);
        if peer.attested {
            // Without one, the peer's supervisor takes nothing of the reply.
            let envelope = self
                .services
                .society
                .envelope(&told.announced.without_consents_of(&told.asked), &caller.name)
                .to_header();
            envelope.into_iter().for_each(|text| headers::set(answer.headers_mut(), envelope::HEADER, text));
        } else if let Some(receipt) = told.receipt {
            let signed = Signed::new(receipt, &self.services.society.sender().key);
            headers::set(answer.headers_mut(), RECEIPT_HEADER, envelope::to_header(&signed));
        }
        answer
    }

    async fn take(
        &self,
        caller: &Caller,
        peer: &Peer,
        via: Via,
        (mut head, sent): (Parts, &mut Sent),
        Told { asked, announced, receipt }: &mut Told,
    ) -> Result<Answer, Stopped> {
        let (agent, (pace, buffers)) = (self.first.policy().agent(), &self.quotas[&caller.name]);
        if !caller.bond.holds() || !keeps_pace(&mut lock(pace), agent) {
            let why = format!("this agent takes {} requests a minute from each peer", agent.per_minute);
            return Err(Stopped::Failed(StatusCode::TOO_MANY_REQUESTS, why));
        }
        if head.method == Method::CONNECT {
            return Err(Stopped::bad_request("this is no proxy"));
        }
        let _held = sent.whole().map(|body| buffers.try_hold(body.len()).ok_or_else(busy)).transpose()?;
        let body = buffers.read_whole(sent, MAX_WHOLE).await?;
        let (mut label, mut hops, mut compartment) = (Label::default(), agent.hops, [0; 16]);
        if let Via::Channel(binder) = via {
            let text = head.headers.get(envelope::HEADER).map_or(&[][..], HeaderValue::as_bytes);
            let envelope = Envelope::from_header(text).map_err(Stopped::bad_request)?;
            label = self.services.society.open(&envelope, &caller.name, peer).map_err(Stopped::bad_request)?;
            (hops, compartment) = (envelope.hops, envelope.caller);
            *receipt = caller.did.parse().ok().filter(|_| !peer.attested).map(|sender| Receipt {
                binder,
                sender,
                request: request_digest(head.method.as_str(), &head.uri.to_string(), &body),
                envelope: Digest::of(text),
                tags: envelope.tags().to_vec(),
                time: self.first.terms.clock.now().estimated,
            });
        }
        if peer.untrusted {
            label.distrust(caller.name.clone());
        }
        if let Some((page, size)) = self.pages.get(&head) {
            let cost = Usage { requests: 1, bytes: size as u64 };
            let permit =
                self.first.disclose(Call::to(caller.name.clone()), cost, None).await.map_err(|_| withheld())?;
            if matches!(via, Via::Web) {
                self.first.may_tell_owner().map_err(|_| withheld())?;
            }
            announced.clone_from(permit.label());
            return Ok(page);
        }
        let terms = &self.first.terms;
        if terms.ceiling().admit(&label).is_err() || !terms.goes_freely(&label.foreign(), &caller.name) {
            return Err(unanswerable());
        }
        terms.journal.catch_up().await;

        asked.clone_from(&label);
        *announced = self.most_for(caller);
        let asker = Asker { peer: caller.name.clone(), did: caller.did.clone(), compartment };
        let topic = match head.headers.get(CONTEXT_HEADER).map(HeaderValue::to_str) {
            Some(Ok(id)) if id.len() <= MAX_CONTEXT => Topic::Context(id.to_owned()),
            Some(_) => {
                return Err(Stopped::bad_request(format_args!(
                    "{CONTEXT_HEADER} is at most {MAX_CONTEXT} ASCII characters"
                )));
            }
            None => Topic::of(&head, &body),
        };
        self.rewrite(&mut head, caller);
        let arrived = Arrived { caller, via, label, hops, head, body };
        let listed = if matches!(topic, Topic::List) { self.seats_of(&asker) } else { Vec::new() };
        if !listed.is_empty() {
            return self.list(listed, arrived, announced).await;
        }
        let turn = self.seat(&asker, topic).ok_or_else(busy)?;
        arrived.put_to(turn, arrived.head.uri.clone(), arrived.body.clone(), announced).await
    }

    /// The label of every reply to this peer, whatever was read for it: a failure or a delay could tell as much.
    fn most_for(&self, caller: &Caller) -> Label {
        let (terms, policy) = (&self.first.terms, self.first.policy());
        let mut label = policy.most_for(&terms.live_grants(&terms.journal.standing().0), &caller.name);
        if policy.reads_untrusted() {
            label.distrust(caller.name.clone());
        }
        label
    }

    /// The server is told who calls, in headers that nobody else can write.
    fn rewrite(&self, head: &mut Parts, Caller { name, did, agent, .. }: &Caller) {
        self.services.society.address().into_iter().for_each(|address| headers::rebuild_request(head, address));
        headers::strip_own(&mut head.headers);
        // Its reply is read for the ids of tasks.
        head.headers.remove(header::ACCEPT_ENCODING);
        let mut set = |header, value: &str| headers::set(&mut head.headers, header, value);
        set("cloister-peer", name.as_str());
        set("cloister-did", did);
        if let Some(agent) = agent {
            set("cloister-agent", &agent.name);
            agent.role.iter().for_each(|role| set("cloister-role", role));
            set("cloister-may", &agent.may.iter().map(String::as_str).collect::<Vec<_>>().join(", "));
        }
    }

    /// One list of the tasks in all of a caller's conversations.
    async fn list(&self, turns: Vec<Turn>, arrived: Arrived<'_>, announced: &mut Label) -> Result<Answer, Stopped> {
        let (mut listing, mut last) = (Listing::new(&arrived.head, &arrived.body), None);
        for conversation in turns.iter().map(|turn| Arc::clone(&turn.0)) {
            let mut token = None;
            for _ in 0..MAX_PAGES {
                let (target, body) = listing.request(token.as_deref());
                let (head, page) =
                    arrived.put_to(conversation.turn(), target, body.into(), announced).await?.into_parts();
                let page = Limited::new(page, MAX_WHOLE).collect().await.map_err(|_| withheld())?.to_bytes();
                let Ok(next) = listing.absorb(&page) else { return Ok(Answer::from_parts(head, answers::whole(page))) };
                (token, last) = (next, Some(head));
                if token.is_none() {
                    break;
                }
            }
        }
        let mut head = last.ok_or_else(withheld)?;
        head.headers.remove(header::CONTENT_LENGTH);
        Ok(Answer::from_parts(head, answers::whole(listing.finish())))
    }
}

impl Arrived<'_> {
    async fn put_to(
        &self,
        turn: Turn,
        target: http::Uri,
        body: Bytes,
        announced: &mut Label,
    ) -> Result<Answer, Stopped> {
        let flow = &turn.0.flow;
        flow.receive(&self.label, Source::Peer(self.caller.name.clone())).map_err(|_| unanswerable())?;
        flow.take_request(self.hops);
        let mut head = self.head.clone();
        head.uri = target;
        headers::set_length(&mut head, body.len());
        let (call, bond) = (Call::to(self.caller.name.clone()), Some(self.caller.bond.clone()));
        Reply::open(turn, call, self.via, bond).await?.to(Request::from_parts(head, body.into()), announced).await
    }
}

pub fn unanswerable() -> Stopped {
    let why = "its label is too large, is above this agent's ceiling, or would let no reply go back";
    Stopped::Failed(StatusCode::FORBIDDEN, why.into())
}

pub fn busy() -> Stopped {
    Stopped::Failed(
        StatusCode::SERVICE_UNAVAILABLE,
        "it has no room for another request or conversation; try again".into(),
    )
}
