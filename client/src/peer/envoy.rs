//! What the proxy does with a request: it checks the owner's grants, attests the agent, logs the handover, attaches the
//! label, and keeps the receipt.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, Write};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use cloister_attestation::{Measurement, Timestamp};
use cloister_identity::channel::Binding;
use cloister_identity::{Digest, Hashed, Signed};
use cloister_policies::{Effect, Grant, Label, Moment, Origin, PartyName, Policy, Recipient, Tag};
use cloister_protocol::a2a::card;
use cloister_protocol::envelope::{self, Sender};
use cloister_protocol::peer::{RECEIPT_HEADER, RENEWAL, Rebuff, Receipt, request_digest};
use cloister_protocol::workload::Claim;
use cloister_verifier::api::{HandOver, ListGrants, ListKeys, ListRevokedAgents, MetPeer};
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;

use super::{KeptReceipt, Line};
use crate::lock;
use crate::proxy::TAGS_HEADER;
use crate::proxy::{Answered, Refused, Upstream};
use crate::{Error, Owner};

const MAX_IDLE: usize = 32;

/// Whom the proxy calls, and on what terms.
#[non_exhaustive]
pub struct Errand {
    pub policy: Policy,
    pub peer: PartyName,
    /// Of a request that names none.
    pub tags: Vec<Tag>,
    pub appraisal: cloister_attestation::Policy,
    pub simulate: bool,
    /// Opened for appending.
    pub receipts: File,
}

#[derive(Clone)]
pub struct Envoy(Arc<Shared>);

struct Shared {
    owner: Owner,
    errand: Errand,
    origin: Origin,
    idle: Mutex<Vec<Channel>>,
    /// The verifier's last answers, each good for [`RENEWAL`].
    grants: Mutex<Option<(Instant, Arc<[Grant]>)>>,
    revoked: Mutex<HashMap<Measurement, (Instant, BTreeSet<String>)>>,
}

struct Channel {
    sender: SendRequest<Full<Bytes>>,
    binding: Binding,
    claim: Signed<Claim>,
    met: Arc<MetPeer>,
    opened: Instant,
    /// The categories that the ledger already has for it.
    logged: Label,
}

impl Errand {
    pub fn new(policy: Policy, peer: PartyName, receipts: File) -> Self {
        Self { policy, peer, tags: vec![Tag::task_input()], appraisal: Default::default(), simulate: false, receipts }
    }
}

impl Envoy {
    /// The agent has been attested once when this returns.
    pub async fn start(owner: Owner, errand: Errand) -> Result<(Self, Arc<MetPeer>), Error> {
        let party = errand.policy.attested_peer(&errand.peer).and(errand.policy.parties().get(&errand.peer));
        let origin = party.ok_or_else(|| Error::UnknownPeer(errand.peer.clone()))?.url.origin().clone();
        let (idle, grants, revoked) = Default::default();
        let envoy = Self(Shared { owner, errand, origin, idle, grants, revoked }.into());
        let channel = envoy.open().await?;
        let met = channel.met.clone();
        lock(&envoy.0.idle).push(channel);
        Ok((envoy, met))
    }

    async fn deliver(&self, request: Request<Bytes>) -> Result<Answered, Error> {
        let ((mut head, body), Shared { owner, errand, origin, .. }) = (request.into_parts(), &*self.0);
        if head.headers.get_all(TAGS_HEADER).iter().count() > 1 {
            return Err(Error::Tags("their header is repeated; put them all in one".into()));
        }
        let label = match head.headers.remove(TAGS_HEADER) {
            Some(tags) => parse_tags(&tags)?,
            None if head.method == Method::GET
                && head.uri.query().is_none()
                && card::PATHS.contains(&head.uri.path()) =>
            {
                Label::default()
            }
            None => errand.tags.iter().cloned().collect(),
        };
        let envelope = self.envelope(&label).await?;
        let mut channel = self.channel().await?;
        if !channel.logged.includes(&label) {
            let tags: Vec<_> = label.tags().map(Tag::category).collect();
            owner.verifier.call(&HandOver { ticket: channel.met.ticket.clone(), tags: tags.clone() }).await?;
            channel.logged.join(&tags.into_iter().collect());
        }
        let digest = request_digest(head.method.as_str(), &head.uri.to_string(), &body);
        for (name, value) in [(header::HOST.as_str(), origin.authority()), (envelope::HEADER, envelope.clone())] {
            head.headers.insert(name, HeaderValue::try_from(value).map_err(|why| self.unreachable(why))?);
        }
        let sent = channel.sender.send_request(Request::from_parts(head, body.into())).await;
        let mut response = sent.map_err(|why| self.unreachable(why))?;
        if label.tags().next().is_some() {
            self.keep_receipt(&channel, &response, digest, envelope)?;
        }
        response.headers_mut().remove(RECEIPT_HEADER);
        let (signer, this) = (channel.binding.attester, self.clone());
        tokio::spawn(async move {
            if channel.sender.ready().await.is_ok() && lock(&this.0.idle).len() < MAX_IDLE {
                lock(&this.0.idle).push(channel);
            }
        });
        Ok(Answered { response: response.map(|body| body.map_err(io::Error::other).boxed_unsync()), signer })
    }

    /// Nothing here can ask or count uses, so a grant that needs either does not let data go.
    async fn envelope(&self, label: &Label) -> Result<String, Error> {
        let (Errand { policy, peer, .. }, stored) = (&self.0.errand, self.stored_grants().await?);
        let now = Timestamp::from(SystemTime::now()).unix();
        let is_live = |grant: &&Grant| {
            !grant.is_limited() && grant.is_live(policy.purpose(), Moment { last_heard: now, estimated: now })
        };
        let live: Vec<_> = policy.grants().iter().chain(&*stored).filter(is_live).collect();
        let ungranted = match policy.decide(&live, label, &[Recipient::Party(peer.clone())], now) {
            Ok(granted) => granted.ask_about.into_iter().next(),
            Err(ungranted) => Some(ungranted.tag),
        };
        ungranted.map_or(Ok(()), |tag| Err(Error::Ungranted(tag.category(), peer.clone())))?;
        let mut envelope = Sender { key: self.0.owner.key.clone(), claim: None }.envelope(policy, &live, label, peer);
        // Data with other tags, such as another person's, must not reach this request's conversations.
        envelope.caller.copy_from_slice(&Hashed::new(label).digest().0[..16]);
        envelope.hops = policy.agent().hops.saturating_sub(1);
        envelope.to_header().map_err(|why| Error::Tags(why.to_string()))
    }

    /// A request that was refused before it was taken has no receipt.
    fn keep_receipt(
        &self,
        channel: &Channel,
        response: &Response<Incoming>,
        request: Digest,
        envelope: String,
    ) -> Result<(), Error> {
        let Some(header) = response.headers().get(RECEIPT_HEADER) else {
            return if response.status().is_client_error() { Ok(()) } else { Err(Error::NoReceipt) };
        };
        let receipt = envelope::from_header(header.as_bytes()).ok_or(Error::NoReceipt)?;
        let kept = KeptReceipt { receipt, claim: channel.claim.clone(), envelope };
        let is_ours = |receipt: &Receipt| (receipt.binder, receipt.request) == (channel.binding.binder, request);
        kept.verify().filter(|(receipt, ..)| is_ours(receipt)).ok_or(Error::NoReceipt)?;
        let line = serde_json::to_string(&kept).map_err(|why| Error::Receipts(why.into()))? + "\n";
        (&self.0.errand.receipts).write_all(line.as_bytes()).map_err(Error::Receipts)
    }

    async fn channel(&self) -> Result<Channel, Error> {
        let kept = {
            let mut idle = lock(&self.0.idle);
            idle.retain(|channel| !channel.sender.is_closed() && channel.opened.elapsed() < self.age() / 2);
            idle.pop()
        };
        match kept {
            Some(channel) => self.check_revocations(&channel.met).await.map(|()| channel),
            None => self.open().await,
        }
    }

    async fn open(&self) -> Result<Channel, Error> {
        let Shared { owner, errand: Errand { policy, peer: name, appraisal, simulate, .. }, origin, .. } = &*self.0;
        let peer = policy.attested_peer(name).ok_or_else(|| Error::UnknownPeer(name.clone()))?;
        let Line { stream, binding, claim, met } = owner.call_peer((name, peer, origin), appraisal, *simulate).await?;
        let (mut sender, connection) = handshake(TokioIo::new(stream)).await.map_err(|why| self.unreachable(why))?;
        let (met, age, this) = (Arc::new(met), self.age(), Arc::downgrade(&self.0));
        let watched = met.clone();
        tokio::spawn(async move {
            let revoked = async {
                while let Some(this) = this.upgrade().map(Self)
                    && this.check_revocations(&watched).await.is_ok()
                {
                    drop(this);
                    tokio::time::sleep(RENEWAL).await;
                }
            };
            tokio::select! {
                _ = connection => {}
                _ = tokio::time::timeout(age, revoked) => {}
            }
        });
        sender.ready().await.map_err(|why| self.unreachable(why))?;
        Ok(Channel { sender, binding, claim, met, opened: Instant::now(), logged: Label::default() })
    }

    async fn check_revocations(&self, MetPeer { met, reported, .. }: &MetPeer) -> Result<(), Error> {
        if lock(&self.0.revoked).get(reported).is_none_or(|(asked, _)| asked.elapsed() >= RENEWAL) {
            let answer =
                (Instant::now(), self.0.owner.verifier.call(&ListRevokedAgents { image: Some(*reported) }).await?);
            lock(&self.0.revoked).insert(*reported, answer);
        }
        let is_revoked = met.names.iter().any(|name| lock(&self.0.revoked)[reported].1.contains(name));
        if is_revoked { Err(Rebuff::revoked().into()) } else { Ok(()) }
    }

    /// Revoking a key takes back what it allowed, and leaves what it restricted in force.
    async fn stored_grants(&self) -> Result<Arc<[Grant]>, Error> {
        if let Some((_, grants)) = lock(&self.0.grants).as_ref().filter(|(asked, _)| asked.elapsed() < RENEWAL) {
            return Ok(grants.clone());
        }
        let (asked, verifier) = (Instant::now(), &self.0.owner.verifier);
        let (stored, keys) = tokio::try_join!(verifier.call(&ListGrants {}), verifier.call(&ListKeys {}))?;
        let is_good = |did| keys.iter().any(|key| key.key == did && key.revoked.is_none());
        if !is_good(self.0.owner.key.did()) {
            return Err(Error::Verifier(cloister_verifier::Error::KeyRevoked(self.0.owner.key.did()).into()));
        }
        let standing = stored.into_iter().filter(|it| it.grant.effect != Effect::Allow || is_good(it.issuer));
        Ok(lock(&self.0.grants).insert((asked, standing.map(|it| it.grant).collect())).1.clone())
    }

    fn age(&self) -> Duration {
        Duration::from_secs(self.0.errand.policy.agent().channel_seconds.into())
    }

    fn unreachable(&self, cause: impl ToString) -> Error {
        Error::PeerUnreachable(self.0.origin.to_string(), cause.to_string())
    }
}

impl Upstream for Envoy {
    async fn send(&self, request: Request<Bytes>) -> Result<Answered, Refused> {
        self.deliver(request).await.map_err(|error| {
            let (status, code) = match &error {
                Error::Tags(_) => (StatusCode::BAD_REQUEST, "bad_tags"),
                Error::Ungranted(..) => (StatusCode::FORBIDDEN, "no_grant"),
                Error::Peer(Rebuff { code, .. }) => (StatusCode::FORBIDDEN, &**code),
                Error::Verifier(problem) => (StatusCode::FORBIDDEN, &*problem.code),
                _ => (StatusCode::BAD_GATEWAY, "failed"),
            };
            Refused { status, code: code.to_owned(), message: error.to_string() }
        })
    }
}

fn parse_tags(header: &HeaderValue) -> Result<Label, Error> {
    let text = header.to_str().map_err(|_| Error::Tags("they are not ASCII text".into()))?;
    text.split(',').map(|tag| tag.trim().parse::<Tag>().map_err(|why| Error::Tags(why.to_string()))).collect()
}
