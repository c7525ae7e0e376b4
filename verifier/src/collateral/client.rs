//! Asks AMD's KDS and Intel's PCS, or their mirrors, and keeps to the pace that they ask for.

use std::collections::HashMap;
use std::error::Error;
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use cloister_attestation::{Tee, Wanted};
use percent_encoding::percent_decode;
use reqwest::header::{HeaderMap, RETRY_AFTER};
use reqwest::{Certificate, Proxy, StatusCode, Url, redirect};

use super::{Cause, Settings, lock};

const MAX_ANSWER_BYTES: usize = 1 << 20;
/// Anyone can make up reports that name new chips. This keeps them from getting our address banned.
pub(super) const MAX_REQUESTS_A_MINUTE: u32 = 60;
const MINUTE: Duration = Duration::from_secs(60);
const ATTEMPTS: u32 = 3;
const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(3600);
/// How long a refresh may delay a verdict that the cache could already give, and how long its failure is remembered.
const REFRESH_PATIENCE: Duration = Duration::from_secs(3);
const REFRESH_PAUSE: Duration = Duration::from_secs(300);

pub(super) struct Client {
    settings: Settings,
    /// Made on first use, since loading the system's CAs takes longer than a verdict.
    http: OnceLock<Result<reqwest::Client, Cause>>,
    paces: Mutex<HashMap<Tee, Pace>>,
}

/// What one service has been asked, and what it asked of us.
struct Pace {
    not_before: Instant,
    no_refresh_before: Instant,
    minute_started: Instant,
    requests: u32,
}

enum Failure {
    Passing(Cause),
    Lasting(Cause),
}

impl Client {
    pub fn new(settings: Settings) -> Self {
        Self { settings, http: OnceLock::new(), paces: Mutex::default() }
    }

    /// The answer's body and the issuer chains in its headers. An item that is not `needed` gets one short attempt.
    pub async fn get(&self, wanted: &Wanted, needed: bool) -> Result<Vec<Vec<u8>>, Cause> {
        let http = self.http.get_or_init(|| build(&self.settings).map_err(|error| Cause::Settings(root_cause(&error))));
        let (http, url) = (http.as_ref().map_err(Cause::clone)?, self.url(wanted)?);
        let patience = if needed { self.settings.patience } else { self.settings.patience.min(REFRESH_PATIENCE) };
        let (deadline, mut attempt) = (Instant::now() + patience, 1);
        loop {
            let turn = self.take_turn(wanted.tee(), needed, deadline)?;
            tokio::time::sleep_until(turn.into()).await;
            let cause = match self.attempt(http.get(url.clone()).timeout(deadline - turn), wanted).await {
                Ok(answer) => return Ok(answer),
                Err(Failure::Lasting(cause)) => return Err(cause),
                Err(Failure::Passing(cause)) => cause,
            };
            self.pace(wanted.tee(), |pace| pace.no_refresh_before = Instant::now() + REFRESH_PAUSE);
            let backoff = FIRST_BACKOFF * attempt;
            if !needed || attempt == ATTEMPTS || Instant::now() + backoff >= deadline {
                return Err(cause);
            }
            tokio::time::sleep(backoff).await;
            attempt += 1;
        }
    }

    /// The address for messages, without a mirror's password.
    pub fn shown_url(&self, wanted: &Wanted) -> String {
        let Ok(mut url) = self.url(wanted) else { return wanted.url() };
        url.set_password(None).ok();
        url.into()
    }

    fn url(&self, wanted: &Wanted) -> Result<Url, Cause> {
        let mirror = if wanted.tee() == Tee::Snp { &self.settings.amd_url } else { &self.settings.intel_url };
        // Intel's own tools name a PCCS with this path on the end.
        let mirror =
            mirror.as_ref().map(|url| url.trim().trim_end_matches('/').trim_end_matches("/sgx/certification/v4"));
        let url = match (mirror, wanted) {
            (None, _) => wanted.url(),
            (Some(mirror), Wanted::IntelRootCrl) => format!("{mirror}/sgx/certification/v4/rootcacrl"),
            (Some(mirror), _) => format!("{mirror}{}", wanted.path()),
        };
        let url = Url::parse(&url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let mut url =
            url.ok_or_else(|| Cause::Settings("a mirror's address must start with https:// or http://".into()))?;
        if self.settings.early_updates && matches!(wanted, Wanted::TcbInfo { .. } | Wanted::QeIdentity) {
            url.query_pairs_mut().append_pair("update", "early");
        }
        Ok(url)
    }

    /// When the next request may go out. Refuses at once if that is too late.
    fn take_turn(&self, service: Tee, needed: bool, deadline: Instant) -> Result<Instant, Cause> {
        self.pace(service, |pace| {
            let now = Instant::now();
            let throttled = |until: Instant| Err(Cause::Throttled((until - now).as_secs() + 1));
            if now - pace.minute_started >= MINUTE {
                (pace.minute_started, pace.requests) = (now, 0);
            }
            if pace.requests >= MAX_REQUESTS_A_MINUTE {
                return throttled(pace.minute_started + MINUTE);
            }
            let turn = now.max(pace.not_before).max(if needed { now } else { pace.no_refresh_before });
            if turn >= deadline {
                return throttled(turn);
            }
            pace.requests += 1;
            Ok(turn)
        })
    }

    fn pace<T>(&self, service: Tee, with: impl FnOnce(&mut Pace) -> T) -> T {
        let now = Instant::now();
        let unused = Pace { not_before: now, no_refresh_before: now, minute_started: now, requests: 0 };
        with(lock(&self.paces).entry(service).or_insert(unused))
    }

    async fn attempt(&self, request: reqwest::RequestBuilder, wanted: &Wanted) -> Result<Vec<Vec<u8>>, Failure> {
        let url = || self.shown_url(wanted);
        let unreachable = |error| Failure::Passing(Cause::Unreachable { url: url(), why: root_cause(&error) });
        let response = request.send().await.map_err(unreachable)?;
        let status = response.status();
        let refusal = || Cause::Status { url: url(), status: status.as_u16() };
        if status == StatusCode::TOO_MANY_REQUESTS || status.is_server_error() {
            let until = Instant::now() + retry_after(response.headers()).unwrap_or_default().min(LONGEST_RETRY_AFTER);
            self.pace(wanted.tee(), |pace| pace.not_before = pace.not_before.max(until));
            return Err(Failure::Passing(refusal()));
        }
        if status != StatusCode::OK {
            return Err(Failure::Lasting(refusal()));
        }
        let chains = response.headers().iter().filter(|(name, _)| name.as_str().ends_with("-issuer-chain"));
        let mut answer: Vec<Vec<u8>> = chains.map(|(_, chain)| percent_decode(chain.as_bytes()).collect()).collect();
        let too_large = || Failure::Lasting(Cause::BadAnswer { url: url(), why: "it is larger than 1 MiB".into() });
        answer.push(crate::read_at_most(response, MAX_ANSWER_BYTES).await.map_err(unreachable)?.ok_or_else(too_large)?);
        Ok(answer)
    }
}

fn build(settings: &Settings) -> reqwest::Result<reqwest::Client> {
    let mut builder = reqwest::Client::builder()
        .user_agent(concat!("cloister/", env!("CARGO_PKG_VERSION")))
        .redirect(redirect::Policy::none())
        .tls_certs_merge(Certificate::from_pem_bundle(&settings.extra_cas)?);
    if let Some(proxy) = &settings.proxy {
        builder = builder.proxy(Proxy::all(proxy)?);
    }
    builder.build()
}

/// The header is a number of seconds or a date.
fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let value = headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
    let date = || httpdate::parse_http_date(value).ok()?.duration_since(SystemTime::now()).ok();
    value.parse().ok().map(Duration::from_secs).or_else(date)
}

/// The outer errors only repeat the address.
fn root_cause(error: &reqwest::Error) -> String {
    let causes = std::iter::successors(Some(error as &dyn Error), |&error| error.source());
    causes.last().map(ToString::to_string).unwrap_or_default()
}
