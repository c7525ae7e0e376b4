//! The verifier itself: its keys, its store, and its verdicts on evidence.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::SystemTime;

use cloister_attestation::{Accepted, Authenticator, Fingerprint, Measurement, Policy, Timestamp};
use cloister_identity::channel::Binding;
use cloister_identity::{Blob, Did, Digest, Hashed, Signed, SigningKey, Verdict, random};
use cloister_ledger::Event;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::collateral::{Collateral, Problem};
use crate::judge::{Case, Judgement, Terms};
use crate::master_key::MasterKey;
use crate::sign_in::Provider;
use crate::store::{Standing, Store};
use crate::webhook::Reach;
use crate::{Error, Storage};

const MAX_SIMULATED_ROOTS: usize = 16;
const MAX_PARSED_POLICIES: usize = 64;

/// Clones share one verifier.
#[derive(Clone)]
pub struct Verifier {
    pub(crate) key: SigningKey,
    pub(crate) master_key: Arc<MasterKey>,
    pub(crate) store: Store,
    pub(crate) authenticator: Arc<Authenticator>,
    pub(crate) collateral: Option<Arc<Collateral>>,
    pub(crate) webhook_reach: Reach,
    pub(crate) provider: Option<Arc<Provider>>,
    /// For exports, until they have been sent.
    pub(crate) folder: Arc<Path>,
    pub(crate) draining: Arc<AtomicBool>,
    pub(crate) simulate: bool,
    policies: Arc<Mutex<ParsedPolicies>>,
}

/// By digest, with the default under `None`. A long list of hosts takes longer to parse than evidence to judge.
type ParsedPolicies = HashMap<Option<Digest>, Arc<Hashed<Policy>>>;

/// What an owner requires of a sandbox's evidence.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Expectation {
    /// Predicted by the owner from their own copy of the image.
    #[schemars(with = "String")]
    pub measurement: Measurement,
    /// Empty unless the owner has asked for simulation.
    #[schemars(with = "Vec<String>")]
    pub simulator_roots: Vec<Fingerprint>,
    /// It applies as well as the owner's stored policy, if there is one.
    #[schemars(with = "crate::api::Object")]
    pub policy: Policy,
}

/// Evidence that met an expectation for one binding.
pub(crate) struct Attested {
    pub accepted: Accepted,
    /// Every register, where the expectation may leave some open.
    pub reported: Measurement,
    pub case: Case,
    pub verdict: Signed<Verdict>,
    pub tcb: serde_json::Value,
}

impl Expectation {
    /// Hardware evidence of this measurement, under the default policy.
    pub fn new(measurement: Measurement) -> Self {
        Self { measurement, simulator_roots: Vec::new(), policy: Policy::default() }
    }
}

impl Verifier {
    pub fn open(storage: &Storage) -> Result<Self, Error> {
        let (key, master_key) = (storage.key()?, Arc::new(MasterKey::load(&storage.master_key, &storage.folder)?));
        let store = Store::open(storage.location.clone(), key.clone(), master_key.clone())?;
        let (authenticator, policies) = Default::default();
        Ok(Self {
            key,
            master_key,
            store,
            authenticator,
            collateral: None,
            webhook_reach: Arc::new(|_, _| false),
            draining: Arc::default(),
            provider: None,
            folder: storage.folder.as_path().into(),
            simulate: false,
            policies,
        })
    }

    /// For one whose operator is its owner, and whose webhook may therefore be at any address.
    pub fn open_at_home(storage: &Storage) -> Result<Self, Error> {
        Ok(Self::open(storage)?.with_webhook_reach(|_, _| true))
    }

    /// Real hardware seldom brings the certificates and collateral that its evidence needs. They come from here.
    #[must_use]
    pub fn with_collateral(self, collateral: Collateral) -> Self {
        Self { collateral: Some(collateral.into()), ..self }
    }

    /// Whether a request may name roots of simulated hardware.
    #[must_use]
    pub fn with_simulation(self, simulate: bool) -> Self {
        Self { simulate, ..self }
    }

    /// Which addresses owners' webhooks may go to, given each URL's host. Without this, none.
    #[must_use]
    pub fn with_webhook_reach(self, permits: impl Fn(&str, SocketAddr) -> bool + Send + Sync + 'static) -> Self {
        Self { webhook_reach: Arc::new(permits), ..self }
    }

    /// Lets people sign in to the console with OpenID Connect.
    #[must_use]
    pub fn with_sign_in(self, provider: Provider) -> Self {
        Self { provider: Some(provider.into()), ..self }
    }

    /// Writes one snapshot of the whole database, while it is in use, and gives `out` back. No key is in it.
    pub async fn back_up<W: std::io::Write + Send + 'static>(&self, out: W) -> Result<W, Error> {
        self.store.back_up(out).await
    }

    pub fn did(&self) -> Did {
        self.key.did()
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.draining.load(Ordering::SeqCst)
    }

    /// Fails if the database holds sealed values, and none of them is under this master key.
    pub async fn check_master_key(&self) -> Result<(), Error> {
        self.store.check_master_key(self.master_key.id()).await
    }

    /// Judges the evidence on an attested channel. `guarded` is for a sandbox that wants what the verifier keeps: the
    /// run's own policy cannot then be the only one.
    pub(crate) async fn attest(
        &self,
        owner: &str,
        binding: &Binding,
        evidence: Vec<Blob>,
        expectation: &Expectation,
        guarded: bool,
    ) -> Result<Attested, Error> {
        let Standing { references, policy } = self.store.standing(owner).await?;
        let mut policies = vec![Arc::new(Hashed::new(expectation.policy.clone()))];
        if guarded || policy.is_some() {
            policies.push(self.policy(policy).await?);
        }
        let terms = Terms {
            time: now(),
            report_data: binding.report_data(),
            measurement: Some(expectation.measurement),
            simulator_roots: expectation.simulator_roots.clone(),
            reference_required: references.iter().any(|reference| reference.added.is_some()),
            references,
        };
        self.accept(owner, binding, Case { terms, evidence, policies }).await
    }

    /// A verdict for the channel with this binding, if the case holds.
    pub(crate) async fn accept(&self, owner: &str, binding: &Binding, case: Case) -> Result<Attested, Error> {
        let (case, judgement) = self.decide(owner, Digest(random()), case).await?;
        self.vouch(binding, case, judgement)
    }

    /// The result must not leave until the verdict is stored.
    pub(crate) fn vouch(&self, binding: &Binding, case: Case, judgement: Judgement) -> Result<Attested, Error> {
        let accepted = judgement.accepted.map_err(Error::Evidence)?;
        let verdict = Verdict {
            sandbox: binding.attester,
            report_data: case.terms.report_data,
            measurement: accepted.measurement().to_string(),
            assurance: accepted.assurance().to_string(),
            issued: case.terms.time.unix(),
        };
        let reported = judgement.outcome.measurement.expect("accepted evidence has a measurement");
        Ok(Attested { accepted, reported, case, verdict: Signed::new(verdict, &self.key), tcb: judgement.tcb })
    }

    /// Completes the evidence, judges it and stores the verdict. No `id` is ever used twice.
    pub(crate) async fn decide(&self, owner: &str, id: Digest, case: Case) -> Result<(Case, Judgement), Error> {
        let (case, judgement) = self.weigh(case).await?;
        self.store.keep_verdict(owner, id, &case, &judgement).await?;
        Ok((case, judgement))
    }

    /// As [`Self::decide`], for a caller that stores the verdict itself.
    pub(crate) async fn weigh(&self, mut case: Case) -> Result<(Case, Judgement), Error> {
        match case.terms.simulator_roots.len() {
            1.. if !self.simulate => return Err(Error::Simulation),
            ..=MAX_SIMULATED_ROOTS => {}
            _ => return Err(Error::bad_request(format!("name at most {MAX_SIMULATED_ROOTS} simulated roots"))),
        }
        if case.evidence.len() > cloister_attestation::MAX_PARTS {
            return Err(Error::bad_request(format!("give at most {} parts", cloister_attestation::MAX_PARTS)));
        }
        let problems = self.complete(&mut case).await;
        let mut judgement = case.judge(&self.authenticator);
        if let (Err(refusal), Some(problem)) = (&mut judgement.accepted, problems.first()) {
            refusal.message += &format!(". Also, {problem}");
            judgement.outcome.reason = Some(refusal.clone());
        }
        let reported = judgement.outcome.measurement;
        case.terms.references.retain(|it| reported.is_some_and(|reported| it.measurement.admits(&reported)));
        Ok((case, judgement))
    }

    pub(crate) async fn complete(&self, case: &mut Case) -> Vec<Problem> {
        let Some(collateral) = &self.collateral else { return Vec::new() };
        let completed =
            collateral.complete(case.evidence.drain(..).map(|part| part.0).collect(), case.terms.time).await;
        case.evidence = completed.parts.into_iter().map(Blob).collect();
        completed.problems
    }

    /// The stored policy with this digest, or the default.
    pub(crate) async fn policy(&self, digest: Option<Digest>) -> Result<Arc<Hashed<Policy>>, Error> {
        let parsed = || self.policies.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(policy) = parsed().get(&digest) {
            return Ok(policy.clone());
        }
        let policy = match digest {
            Some(digest) => self.store.policy(digest).await?,
            None => Hashed::new(Policy::default()).into(),
        };
        let mut parsed = parsed();
        if parsed.len() >= MAX_PARSED_POLICIES {
            parsed.clear();
        }
        Ok(parsed.entry(digest).or_insert(policy).clone())
    }

    pub(crate) async fn log_refusal<T>(&self, owner: &str, sandbox: Did, result: Result<T, Error>) -> Result<T, Error> {
        if let Some(reason) = result.as_ref().err().and_then(Error::refusal_code) {
            let event = Event::TurnedAway { sandbox, reason: reason.to_owned() };
            self.store.append(owner, sandbox, vec![event], now()).await?;
        }
        result
    }
}

pub(crate) fn now() -> Timestamp {
    SystemTime::now().into()
}
