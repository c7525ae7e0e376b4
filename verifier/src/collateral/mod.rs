//! Gets the certificates and collateral that evidence lacks, from a lasting cache or from the vendors.
//!
//! Nothing here is trusted: what it adds is verified with the rest of the evidence. The cache checks signatures as
//! well, but only so that one bad answer cannot spoil later verdicts.

mod client;
mod store;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, SystemTime};

use cloister_attestation::{Authenticator, Evidence, Tee, Timestamp, Validity, Wanted};
use tokio::sync::OnceCell;

use self::client::Client;
use self::store::Store;
pub use self::store::{Entry, Imported, MAX_BUNDLE_BYTES, StoreError};

/// Where collateral comes from.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// The cache's folder, made on first use.
    pub cache: PathBuf,
    /// Use the cache alone.
    pub offline: bool,
    /// Also get CRLs and Intel's documents when the evidence brings its own in date. A host would otherwise choose the
    /// oldest issue that is still valid, from before a revocation.
    pub second_source: bool,
    /// A mirror of AMD's KDS.
    pub amd_url: Option<String>,
    /// A PCCS, in place of Intel's PCS.
    pub intel_url: Option<String>,
    /// Ask Intel for its `early` TCB evaluation, about a year ahead of `standard`.
    pub early_updates: bool,
    /// In place of the one in `HTTPS_PROXY`.
    pub proxy: Option<String>,
    /// PEM certificates to trust for TLS beside the system's.
    pub extra_cas: Vec<u8>,
    /// How long one item may take, with retries and the waits that a service asks for.
    pub patience: Duration,
}

impl Settings {
    pub fn new(cache: impl Into<PathBuf>) -> Self {
        Self {
            cache: cache.into(),
            offline: false,
            second_source: true,
            amd_url: None,
            intel_url: None,
            early_updates: false,
            proxy: None,
            extra_cas: Vec::new(),
            patience: Duration::from_secs(30),
        }
    }
}

/// Evidence with whatever could be added. Store these parts with the verdict, so that it can be repeated.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completed {
    pub parts: Vec<Vec<u8>>,
    /// What could not be had or refreshed. Verification and policy decide whether that matters.
    pub problems: Vec<Problem>,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("cannot get {wanted}: {cause}")]
#[non_exhaustive]
pub struct Problem {
    pub wanted: Wanted,
    pub cause: Cause,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Cause {
    #[error("it is not in the cache; get it from {0}, or use `cloister collateral import`")]
    Offline(String),
    #[error("{url} cannot be reached ({why}); check the network, the proxy and the CA")]
    Unreachable { url: String, why: String },
    #[error("{url} answered with status {status}")]
    Status { url: String, status: u16 },
    #[error("its service may not be asked for another {0} seconds; try again then")]
    Throttled(u64),
    #[error("the answer from {url} is of no use: {why}")]
    BadAnswer { url: String, why: String },
    #[error("the issue at hand is valid from {} to {}; give the one of the time that is judged", .0.from, .0.until)]
    OutOfDate(Validity),
    #[error("the network settings are not valid: {0}")]
    Settings(String),
    #[error("it was fetched but not kept: {0}")]
    NotKept(String),
}

type Flight = OnceCell<Result<Entry, Cause>>;

/// A source of collateral. Share one, so that parallel requests for the same item merge.
pub struct Collateral {
    settings: Settings,
    authenticator: Authenticator,
    client: Client,
    store: Store,
    flights: Mutex<HashMap<Wanted, Weak<Flight>>>,
    /// Fetches that failed, and those that brought a new TCB evaluation or new revocations.
    pub(crate) failures: AtomicU64,
    pub(crate) changes: AtomicU64,
}

impl Collateral {
    /// Touches neither the disk nor the network yet.
    pub fn new(settings: Settings) -> Self {
        let (client, store) = (Client::new(settings.clone()), Store::new(settings.cache.clone()));
        let (flights, failures, changes) = Default::default();
        Self { settings, authenticator: Authenticator::new(), client, store, flights, failures, changes }
    }

    /// Adds what `parts` needs at `now`. Simulated and unreadable evidence comes back as it is, with nothing fetched.
    pub async fn complete(&self, mut parts: Vec<Vec<u8>>, now: Timestamp) -> Completed {
        let (given, mut tried, mut problems) = (parts.len(), Vec::new(), Vec::new());
        let Ok(mut known) = Evidence::from_parts(&parts) else { return Completed { parts, problems } };
        if self.settings.second_source {
            known = known.without_collateral();
        }
        // Each addition can show what else is wanted, or that a candidate no longer is.
        let wanted = |evidence: &Evidence| self.authenticator.wanted(evidence, now).unwrap_or_default();
        while let Some(next) = wanted(&known).into_iter().find(|next| !tried.contains(next)) {
            let (entry, cause) = self.obtain(&next, &known, now).await;
            for part in entry.into_iter().flat_map(|entry| entry.parts) {
                // Past a limit the part is added all the same. The evidence is then refused, where leaving the part out
                // would let a host crowd out a revocation.
                known.add(&part).ok();
                if !parts.contains(&part) {
                    parts.push(part);
                }
            }
            problems.extend(cause.map(|cause| Problem { wanted: next.clone(), cause }));
            tried.push(next);
        }
        let extended = if parts.len() > given { Evidence::from_parts(&parts).ok() } else { None };
        // Intel's collateral gives a status only as a whole, and half of it is refused.
        if extended.is_some_and(|evidence| evidence.tee() == Some(Tee::Tdx) && !wanted(&evidence).is_empty()) {
            parts.truncate(given);
        }
        // Of the products that an old report may come from, all but one have no such chip.
        let has_vcek = !wanted(&known).iter().any(|it| matches!(it, Wanted::Vcek { .. }));
        problems.retain(|it| !(has_vcek && matches!(it.wanted, Wanted::Vcek { .. })) || it.is_about_the_cache());
        Completed { parts, problems }
    }

    /// Fetches again whatever in the cache is due. A long-running service calls this hourly, so no request waits.
    pub async fn refresh(&self, now: Timestamp) -> Result<Vec<Problem>, StoreError> {
        let mut problems = Vec::new();
        for entry in self.entries()?.into_iter().filter(|entry| entry.is_due(now)) {
            let issuers = Evidence::from_parts(&entry.parts).unwrap_or_default();
            let (_, cause) = self.cached_or_fetched(&entry.wanted, &issuers, now).await;
            problems.extend(cause.map(|cause| Problem { wanted: entry.wanted, cause }));
        }
        Ok(problems)
    }

    /// What the cache holds.
    pub fn entries(&self) -> Result<Vec<Entry>, StoreError> {
        self.store.entries(&self.authenticator)
    }

    /// The cache as one file, for a site with no network.
    pub fn export(&self) -> Result<Vec<u8>, StoreError> {
        Ok(store::bundle(&self.entries()?))
    }

    /// Takes in an exported file. One entry that its vendor did not sign refuses all, and none replaces a newer one.
    pub fn import(&self, bundle: &[u8]) -> Result<Imported, StoreError> {
        self.store.import(bundle, &self.authenticator)
    }

    /// The item, if there is one in date, and what went wrong, if anything did.
    async fn obtain(&self, wanted: &Wanted, known: &Evidence, now: Timestamp) -> (Option<Entry>, Option<Cause>) {
        let mut issuers = known.clone();
        if let Some(chain) = wanted.issuers() {
            let (entry, _) = self.cached_or_fetched(&chain, known, now).await;
            for part in entry.iter().flat_map(|entry| &entry.parts) {
                issuers.add(part).ok();
            }
        }
        self.cached_or_fetched(wanted, &issuers, now).await
    }

    async fn cached_or_fetched(
        &self,
        wanted: &Wanted,
        issuers: &Evidence,
        now: Timestamp,
    ) -> (Option<Entry>, Option<Cause>) {
        let cached = self.store.read(wanted, &self.authenticator);
        let usable = cached.clone().filter(|entry| entry.validity.contains(now));
        if usable.as_ref().is_some_and(|entry| self.settings.offline || !entry.is_due(now)) {
            return (usable, None);
        }
        let known = cached.as_ref().map(|entry| entry.substance);
        // Vendors serve only their newest issue, which cannot be older than the one in the cache.
        if let Some(entry) = cached.filter(|entry| self.settings.offline || now < entry.validity.from) {
            return (None, Some(Cause::OutOfDate(entry.validity)));
        }
        if self.settings.offline {
            return (None, Some(Cause::Offline(wanted.url())));
        }
        let flight = self.flight(wanted);
        let fetch = async || {
            let fetched = self.fetch(wanted, issuers, usable.is_none(), now).await;
            match &fetched {
                Ok(entry) if known.is_none_or(|known| known == entry.substance) => 0,
                Ok(_) => self.changes.fetch_add(1, Ordering::Relaxed),
                Err(_) => self.failures.fetch_add(1, Ordering::Relaxed),
            };
            fetched
        };
        let fetched = match flight.get_or_init(fetch).await {
            Ok(entry) => entry.clone(),
            Err(cause) => return (usable, Some(cause.clone())),
        };
        let not_kept = self.store.keep(&fetched, &self.authenticator).err().map(|it| Cause::NotKept(it.to_string()));
        let validity = fetched.validity;
        let newest = usable.into_iter().chain([fetched]).filter(|entry| entry.validity.contains(now));
        match newest.max_by_key(|entry| entry.validity.from) {
            Some(entry) => (Some(entry), not_kept),
            None => (None, Some(Cause::OutOfDate(validity))),
        }
    }

    /// The request for `wanted` that is under way, or a new one.
    fn flight(&self, wanted: &Wanted) -> Arc<Flight> {
        let mut flights = lock(&self.flights);
        flights.retain(|_, flight| flight.strong_count() > 0);
        let flight = flights.get(wanted).and_then(Weak::upgrade).unwrap_or_default();
        flights.insert(wanted.clone(), Arc::downgrade(&flight));
        flight
    }

    async fn fetch(&self, wanted: &Wanted, issuers: &Evidence, needed: bool, now: Timestamp) -> Result<Entry, Cause> {
        let answer = self.client.get(wanted, needed).await?;
        let endorsement = self.authenticator.endorse(wanted, &answer, issuers);
        let endorsement = endorsement
            .map_err(|rejection| Cause::BadAnswer { url: self.client.shown_url(wanted), why: rejection.to_string() })?;
        // A verdict for a future time must not put off the next refresh.
        Ok(Entry::new(wanted.clone(), endorsement, now.min(SystemTime::now().into())))
    }
}

impl Problem {
    fn is_about_the_cache(&self) -> bool {
        matches!(self.cause, Cause::NotKept(_))
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
