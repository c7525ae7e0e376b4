//! The verifier itself: its key, its owners, and its verdicts on evidence.

use std::io::Write;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use cloister_attestation::{
    Accepted, Authenticator, Evidence, Expected, Fingerprint, Measurement, Policy, Rejection, Roots, Timestamp,
};
use cloister_identity::channel::Binding;
use cloister_identity::{Blob, Did, Signed, SigningKey, Verdict, keyfile};
use cloister_ledger::Event;
use cloister_protocol::record::PseudonymKey;

use crate::Error;
use crate::collateral::{Collateral, Problem};
use crate::store::Store;

/// Clones share one verifier.
#[derive(Clone)]
pub struct Verifier {
    pub(crate) key: SigningKey,
    pub(crate) store: Store,
    authenticator: Arc<Authenticator>,
    collateral: Option<Arc<Collateral>>,
}

/// What an owner requires of a sandbox's evidence.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Expectation {
    /// Predicted by the owner from their own copy of the image.
    pub measurement: Measurement,
    /// Empty unless the owner has asked for simulation.
    pub simulated_roots: Vec<Fingerprint>,
    pub policy: Policy,
}

/// Evidence that met an expectation for one binding.
pub(crate) struct Attested {
    pub accepted: Accepted,
    pub evidence: Vec<Blob>,
    pub time: Timestamp,
    pub verdict: Signed<Verdict>,
}

impl Expectation {
    /// Hardware evidence of this measurement, under the default policy.
    pub fn new(measurement: Measurement) -> Self {
        Self { measurement, simulated_roots: Vec::new(), policy: Policy::default() }
    }
}

impl Verifier {
    /// The verifier whose key and database are in `folder`. Both are made on first use.
    pub fn open(folder: &Path) -> Result<Self, Error> {
        let key = keyfile::signing_key(&folder.join("identity.key"))?;
        let store = Store::open(&folder.join("verifier.sqlite"), key.clone())?;
        Ok(Self { key, store, authenticator: Arc::default(), collateral: None })
    }

    /// Real hardware seldom brings the certificates and collateral that its evidence needs. This is where they come from.
    #[must_use]
    pub fn with_collateral(self, collateral: Collateral) -> Self {
        Self { collateral: Some(collateral.into()), ..self }
    }

    pub fn did(&self) -> Did {
        self.key.did()
    }

    /// Lets `key` claim sandboxes for `owner`. Enrolling it again changes nothing.
    pub async fn enrol(&self, owner: &str, key: Did) -> Result<(), Error> {
        self.store.enrol(owner.to_owned(), key, now()).await
    }

    /// Judges the evidence on a channel of the owner who holds `key`. A refusal is logged.
    pub async fn appraise(
        &self,
        key: Did,
        binding: &Binding,
        evidence: &[Blob],
        expectation: &Expectation,
    ) -> Result<Signed<Verdict>, Error> {
        let owner = self.store.owner_of(key).await?;
        let attested = self.attest(binding, evidence, expectation).await;
        self.log_refusal(&owner, binding.attester, attested).await.map(|attested| attested.verdict)
    }

    /// Writes the owner's whole log as a bundle, and gives the number of entries. It blocks.
    pub fn export(&self, owner: &str, bundle: &mut impl Write) -> Result<u64, Error> {
        self.store.export(owner, |bytes| bundle.write_all(bytes.as_bytes()).map_err(Error::Export))
    }

    /// The key of a run's pseudonyms, unless it was erased.
    pub async fn pseudonym_key(&self, owner: &str, sandbox: Did) -> Result<Option<PseudonymKey>, Error> {
        self.store.pseudonym_key(owner.to_owned(), sandbox).await
    }

    /// Destroys that key. The log still verifies, but nobody can tell any more what its pseudonyms stood for.
    pub async fn erase_pseudonym_key(&self, owner: &str, sandbox: Did) -> Result<(), Error> {
        self.store.erase_pseudonym_key(owner.to_owned(), sandbox).await
    }

    pub(crate) async fn attest(
        &self,
        binding: &Binding,
        evidence: &[Blob],
        expectation: &Expectation,
    ) -> Result<Attested, Error> {
        let (time, report_data) = (now(), binding.report_data());
        let (evidence, problems) = self.complete(evidence, time).await;
        let roots = expectation.simulated_roots.iter().copied().fold(Roots::vendors(), Roots::with_simulated);
        let expected = Expected { report_data: report_data.0, measurement: expectation.measurement };
        let judge = || -> Result<Accepted, Rejection> {
            let genuine = self.authenticator.authenticate(&Evidence::from_parts(&evidence)?, &roots, time)?;
            expectation.policy.appraise(&genuine, &expected)
        };
        let accepted = judge().map_err(|rejection| match problems.into_iter().next() {
            Some(problem) => Error::Unendorsed(rejection, problem.into()),
            None => Error::Evidence(rejection),
        })?;
        let verdict = Verdict {
            sandbox: binding.attester,
            report_data,
            measurement: accepted.measurement().to_string(),
            assurance: accepted.assurance().to_string(),
            issued: time.unix(),
        };
        Ok(Attested { accepted, evidence, time, verdict: Signed::new(verdict, &self.key) })
    }

    async fn complete(&self, evidence: &[Blob], time: Timestamp) -> (Vec<Blob>, Vec<Problem>) {
        let Some(collateral) = &self.collateral else { return (evidence.to_vec(), Vec::new()) };
        let completed = collateral.complete(evidence.iter().map(|part| part.0.clone()).collect(), time).await;
        (completed.parts.into_iter().map(Blob).collect(), completed.problems)
    }

    pub(crate) async fn log_refusal<T>(&self, owner: &str, sandbox: Did, result: Result<T, Error>) -> Result<T, Error> {
        if let Some(reason) = result.as_ref().err().and_then(Error::refusal_code) {
            let event = Event::TurnedAway { sandbox, reason: reason.to_owned() };
            self.store.append(owner.to_owned(), vec![event], now()).await?;
        }
        result
    }
}

pub(crate) fn now() -> Timestamp {
    Timestamp::from_unix(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs())
}
