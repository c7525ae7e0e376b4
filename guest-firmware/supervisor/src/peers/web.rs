//! Ordinary peers on the web, which know each other by did:wba and sign each request (ANP).

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytes::Bytes;
use cloister_identity::{Document, SigningKey, WebDid};
use cloister_policies::{Name, Origin, PartyName, Peer};
use cloister_protocol::anp::{self, Fault, Nonces, Presented, description};
use cloister_protocol::limits::Pace;
use http::request::Parts;
use http::{Request, header};

use super::{Bond, Caller, Society};
use crate::dial::{self, Dialer};
use crate::tasks::lock;

const MAX_DOCUMENT: usize = 64 << 10;
const MAX_DOCUMENTS: usize = 256;
/// A key that is taken out of a document stops working within this time.
const DOCUMENT_LIFE: Duration = Duration::from_secs(300);
/// Anyone can name a peer, and so make us fetch from it.
const BETWEEN_FETCHES: Duration = Duration::from_millis(200);
const FETCH_PATIENCE: Duration = Duration::from_secs(15);

/// The sandbox's alias. Its key is in the name, so whoever serves the document cannot swap that.
pub struct Web {
    pub origin: Origin,
    pub did: WebDid,
    pub document: Bytes,
    dialer: Arc<Dialer>,
    nonces: Mutex<Nonces>,
    documents: Mutex<HashMap<String, (Arc<Document>, Instant)>>,
    fetches: Mutex<HashMap<PartyName, Pace>>,
}

impl Web {
    pub fn new(origin: Origin, agent: &Name, key: &SigningKey, dialer: Arc<Dialer>, now: u64) -> Option<Self> {
        let did = WebDid::wba(&origin.authority(), &["agents", agent.as_str()], &key.did()).ok()?;
        let services = [("AgentDescription", &*format!("{origin}{}", description::PATH))];
        let document = Document::publish(&did, key, &services, now).to_string().into();
        let (nonces, documents, fetches) = Default::default();
        Some(Self { origin, did, document, dialer, nonces, documents, fetches })
    }

    async fn resolve(&self, did: &WebDid, (name, peer): (&PartyName, &Peer)) -> Option<Arc<Document>> {
        lock(&self.documents).retain(|_, (_, fetched)| fetched.elapsed() < DOCUMENT_LIFE);
        if let Some((document, _)) = lock(&self.documents).get(&did.to_string()) {
            return Some(document.clone());
        }
        let burst = BETWEEN_FETCHES * 50;
        lock(&self.fetches)
            .entry(name.clone())
            .or_default()
            .charge(BETWEEN_FETCHES, burst, Instant::now())
            .then_some(())?;
        let fetch = async {
            let origin = peer.home()?;
            let request = Request::get(did.path()).header(header::HOST, origin.authority()).body(Default::default());
            let stream = self.dialer.connect(&origin, peer.ca.as_deref(), false).await.ok()?.stream;
            dial::fetch(stream, request.ok()?, MAX_DOCUMENT).await.ok().filter(|(head, _)| head.status.is_success())
        };
        let (_, bytes) = tokio::time::timeout(FETCH_PATIENCE, fetch).await.ok()??;
        let (document, mut known) = (Arc::new(Document::verify(did, &bytes).ok()?), lock(&self.documents));
        if known.len() < MAX_DOCUMENTS {
            known.insert(did.to_string(), (document.clone(), Instant::now()));
        }
        Some(document)
    }
}

impl Society {
    pub fn sign(&self, head: &mut Parts, to: &Origin, body: &[u8]) -> Result<(), &'static str> {
        let web = self.web.as_ref().ok_or(
            "an ordinary peer fetches this agent's DID document; give it --listen, and an --address with a host name",
        )?;
        let (target, key_id) = (format!("{to}{}", head.uri), format!("{}#key-1", web.did));
        anp::sign(head, &target, body, &self.sandbox.key, &key_id, self.terms.clock.now().estimated);
        Ok(())
    }

    /// Only a declared peer's document is ever fetched.
    pub async fn authenticate(&self, web: &Web, head: &Parts, body: &[u8]) -> Result<Caller, Fault> {
        let target = format!("{}{}", web.origin, head.uri.path_and_query().ok_or(Fault::InvalidRequest)?);
        let presented = Presented::read(head, &target, body, self.terms.clock.now().estimated)?;
        let did = presented.did().to_string();
        let fitting = self.terms.policy.peers().iter().filter(|(_, peer)| !peer.attested && peer.is(&did));
        let peer = fitting.max_by_key(|(_, peer)| peer.owner.len()).ok_or(Fault::ForbiddenDid)?;
        let document = web.resolve(presented.did(), peer).await.ok_or(Fault::InvalidDid)?;
        presented.verify(&document, &mut lock(&web.nonces), self.terms.clock.now().estimated)?;
        let caller = Caller { name: peer.0.clone(), bond: Bond::new(vec![did.clone()], &self.terms), did, agent: None };
        if caller.bond.is_revoked() { Err(Fault::ForbiddenDid) } else { Ok(caller) }
    }
}
