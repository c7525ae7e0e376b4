//! This sandbox among other agents: who it is to them, and who they are to it.

mod bond;
mod handshake;
mod web;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use cloister_identity::credential::{Agent, Credential};
use cloister_identity::{Did, Signed};
use cloister_policies::{Label, Origin, PartyName, Peer};
use cloister_protocol::Failure;
use cloister_protocol::envelope::{BadEnvelope, Bearer, Envelope, Sender};
use cloister_protocol::peer::{RENEWAL, Rebuff};
use cloister_protocol::record::Event;
use cloister_protocol::verifier::{Granted, Request};
use cloister_protocol::workload::Claim;

pub use self::bond::Bond;
use self::handshake::Appraisals;
pub use self::web::Web;
use crate::flow::Terms;
use crate::sandbox::Sandbox;
use crate::tasks::lock;

/// Anyone can be turned away, so without a pause anyone could fill the ledger.
const BETWEEN_LOGGED_REBUFFS: Duration = Duration::from_secs(60);

pub struct Society {
    sandbox: Arc<Sandbox>,
    terms: Arc<Terms>,
    sender: Sender,
    papers: Papers,
    attestation: Mutex<Credential>,
    /// `None` unless the agent's address is a name, as did:wba needs.
    pub web: Option<Web>,
    rebuffs: Mutex<HashMap<(Option<PartyName>, String), Instant>>,
    /// Each peer has one appraisal at a time, so that none can keep the verifier from the run's own business.
    appraisals: HashMap<PartyName, Arc<tokio::sync::Mutex<Appraisals>>>,
}

/// What a sandbox is known by, for all of its life.
pub struct Papers {
    pub claim: Signed<Claim>,
    pub verifier: Did,
    pub credentials: Vec<Credential>,
    pub assurance: String,
    pub address: Option<Origin>,
}

/// An authenticated peer that has called.
pub struct Caller {
    pub name: PartyName,
    /// Its sandbox's, or an ordinary peer's own.
    pub did: String,
    /// As its credential has it, if it is attested.
    pub agent: Option<Agent>,
    pub bond: Bond,
}

impl Society {
    pub fn new(
        sandbox: Arc<Sandbox>,
        terms: Arc<Terms>,
        papers: Papers,
        attestation: Credential,
        web: Option<Web>,
    ) -> Arc<Self> {
        let appraisals = terms.policy.peers().keys().map(|name| (name.clone(), Arc::default())).collect();
        let sender = Sender { key: sandbox.key.clone(), claim: Some(papers.claim.clone()) };
        Arc::new(Self {
            sandbox,
            terms,
            sender,
            papers,
            attestation: attestation.into(),
            web,
            appraisals,
            rebuffs: Mutex::default(),
        })
    }

    /// Keeps the credential and the revocations fresh. Returns only if the run may not go on.
    pub async fn renew(&self) -> Failure {
        if self.terms.policy.peers().is_empty() {
            return std::future::pending().await;
        }
        loop {
            match self.terms.journal.call(Request::Renew).await {
                Ok(Granted::Renewed(credential)) => *lock(&self.attestation) = credential,
                Ok(_) => {}
                Err(failure) => return failure,
            }
            tokio::time::sleep(RENEWAL).await;
        }
    }

    pub fn sender(&self) -> &Sender {
        &self.sender
    }

    pub fn address(&self) -> Option<&Origin> {
        self.papers.address.as_ref()
    }

    pub fn assurance(&self) -> &str {
        &self.papers.assurance
    }

    fn attestation(&self) -> Credential {
        lock(&self.attestation).clone()
    }

    pub fn envelope(&self, label: &Label, peer: &PartyName) -> Envelope {
        let (standing, _) = self.terms.journal.standing();
        self.sender.envelope(&self.terms.policy, &self.terms.live_grants(&standing), label, peer)
    }

    pub fn open(&self, envelope: &Envelope, name: &PartyName, peer: &Peer) -> Result<Label, BadEnvelope> {
        envelope.label(Bearer { name, owner: &peer.owner, attested: peer.attested }, &self.sender.owner())
    }

    /// An ordinary peer has no channel to close, so each request to it is checked.
    pub fn check_ordinary(&self, name: &PartyName) -> Result<(), Rebuff> {
        let ordinary = self.terms.policy.peers().get(name).filter(|peer| !peer.attested);
        let is_revoked =
            ordinary.is_some_and(|peer| self.terms.journal.revoked().borrow().iter().any(|did| peer.is(did)));
        if is_revoked { Err(Rebuff::revoked()) } else { Ok(()) }
    }

    /// Whether this is news.
    pub fn log_rebuff(&self, peer: Option<&PartyName>, code: &str) -> bool {
        let (mut rebuffs, key) = (lock(&self.rebuffs), (peer.cloned(), code.to_owned()));
        let is_news = rebuffs.get(&key).is_none_or(|last| last.elapsed() > BETWEEN_LOGGED_REBUFFS);
        if is_news {
            rebuffs.insert(key.clone(), Instant::now());
            self.terms.journal.note(0, Event::Rebuffed { peer: key.0, code: key.1 });
        }
        is_news
    }
}
