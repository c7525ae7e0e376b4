//! What the verifier does for an admitted sandbox: it keeps the log, spends what must be spent, and answers from the
//! owner's lasting stores.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use cloister_attestation::{Assurance, Measurement};
use cloister_identity::{Blob, Did, Digest, Signed, frame, random};
use cloister_ledger::{Breach, Run};
use cloister_policies::{Credential, Name, OauthGrant, PartyName, SecretName};
use cloister_protocol::Failure;
use cloister_protocol::kept::{Kept, Key, MAX_VOLUMES, Version};
use cloister_protocol::record::{Event, Record};
use cloister_protocol::vault::Collection;
use cloister_protocol::verifier::{Declined, Detail, Granted, Reply, Request, Secret, Standing};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsStream;

use crate::release::Applicant;
use crate::society::Society;
use crate::store::{Act, Logging, Mandate, Told};
use crate::verifier::now;
use crate::{Error, Verifier};

/// Above a full batch of records, each with a full label.
const MAX_MENTIONED: usize = 20_000;
const MAX_REMEMBERED: usize = 1000;

/// A sandbox that has its secrets. It can disclose nothing unless [`Admitted::keep_log`] is running.
pub struct Admitted<S> {
    pub(crate) sandbox: TlsStream<S>,
    pub(crate) state: Conversation,
}

pub(crate) struct Conversation {
    pub verifier: Verifier,
    pub mandate: Mandate,
    pub sandbox: Did,
    pub run: Run,
    pub attested: Credentials,
    pub collections: BTreeMap<Name, Collection>,
    /// What the sandbox was last sent of each of these.
    pub standing: Arc<Standing>,
    pub stored_secrets: BTreeMap<SecretName, Secret>,
    pub recalled: BTreeMap<PartyName, Told>,
    /// Subjects under which this run is known to be indexed.
    pub indexed: BTreeSet<String>,
    pub society: Society,
    /// The state whose key it was given.
    pub inherits: Option<Kept>,
    /// The last that it asked for.
    pub new_keys: VecDeque<Key>,
}

/// What release rules ask of a sandbox, apart from its policy.
#[derive(Clone, Copy)]
pub(crate) struct Credentials {
    pub workload: Digest,
    pub measurement: Measurement,
    pub has_reference_value: bool,
    pub assurance: Assurance,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Admitted<S> {
    /// Logs the sandbox's records, each before it is acknowledged. Returns `Ok` once the run is sealed.
    pub async fn keep_log(mut self) -> Result<(), Error> {
        let ended = self.converse().await;
        let Conversation { verifier, sandbox, .. } = &self.state;
        ended.and(verifier.store.withdraw_questions(*sandbox, now()).await)
    }

    async fn converse(&mut self) -> Result<(), Error> {
        let mut first_error = None;
        while !self.state.run.is_sealed() {
            let request = frame::read(&mut self.sandbox).await?;
            let mut reply = Reply {
                now: 0,
                standing: None,
                secrets: BTreeMap::new(),
                revoked: None,
                outcome: Ok(Granted::Nothing),
            };
            let (is_log, mut is_in_doubt) = (matches!(request, Request::Log { .. }), false);
            if let Err(error) = self.state.answer(request, &mut reply).await {
                // The records may be on disk all the same, and any others in their place would fork the run's chain.
                is_in_doubt = is_log && matches!(error, Error::Database(_));
                reply.outcome = Err(Declined::Failed(Failure::new(&error)));
                first_error.get_or_insert(error);
            }
            frame::write(&mut self.sandbox, &Reply { now: now().unix(), ..reply }).await?;
            if is_in_doubt {
                break;
            }
        }
        first_error.map_or(Ok(()), Err)
    }
}

impl Conversation {
    async fn answer(&mut self, request: Request, reply: &mut Reply) -> Result<(), Error> {
        // With each lease too, since a host can stall the clock that paces renewals.
        if matches!(request, Request::Renew | Request::Meet(_) | Request::Log { detail: Detail::Told(_), .. }) {
            reply.revoked = self.revocations().await?;
        }
        let (store, owner) = (&self.verifier.store, &self.mandate.owner);
        let granted = match request {
            Request::Log { records, detail, subjects } => return self.log(records, detail, subjects, reply).await,
            Request::Recall(name) => {
                let party = self.run.policy().parties().get(&name).ok_or(Breach::Undeclared)?;
                let told = store.told(owner, party).await?;
                if self.recalled.get(&name) == Some(&told) {
                    return Ok(());
                }
                let label = store.open_told(owner, &told)?;
                self.recalled.insert(name, told);
                Some(Granted::Remembered(label))
            }
            Request::Fetch { collection, id } => {
                let tagged = self.collections.get(&collection).ok_or(Breach::Undeclared)?.clone();
                store.fetch(self.mandate.clone(), collection, tagged, id).await?.map(Blob).map(Granted::Fetched)
            }
            Request::Answer(question) => store.answer_to(self.sandbox, question).await?.map(Granted::Answered),
            Request::Meet(meeting) => Some(self.meet(*meeting).await?),
            Request::Renew => self.renew().await?,
            Request::Time => None,
            Request::NewKey => {
                self.new_keys.truncate(MAX_VOLUMES);
                self.new_keys.push_front(Key { version: Version(random()), secret: random() });
                self.new_keys.front().cloned().map(Granted::Key)
            }
            Request::JwtSvid { audience } => Some(Granted::JwtSvid(self.jwt_svid(&audience).await?)),
            Request::X509Svid { party, key } => Some(Granted::X509Svid(self.x509_svid(&party, &key).await?)),
            Request::Rotate { name, value } => return self.keep_refresh_token(name, value).await,
        };
        reply.outcome = Ok(granted.unwrap_or(Granted::Nothing));
        Ok(())
    }

    async fn log(
        &mut self,
        records: Vec<Signed<Record>>,
        detail: Detail,
        subjects: BTreeSet<String>,
        reply: &mut Reply,
    ) -> Result<(), Error> {
        if subjects.len() > MAX_MENTIONED {
            return Err(Error::bad_request(format!(
                "records that are logged together mention {MAX_MENTIONED} people at most"
            )));
        }
        let mut run = self.run.clone();
        let mut events = records.iter().map(|record| run.apply(record)).collect::<Result<Vec<_>, _>>()?;
        let act = match (events.pop(), detail) {
            (Some(Event::LeaseOpened(lease)), Detail::Told(label)) => Act::Open(lease.into(), label),
            (Some(Event::Asked { question, .. }), Detail::Asked(asked)) if asked.digest() == question => {
                Act::Ask(asked)
            }
            (Some(Event::Declassified { millibits, .. }), Detail::Declassified(tags)) => {
                Act::Declassify(tags, millibits)
            }
            (Some(Event::Kept { .. }), Detail::Kept { versions, ends }) => {
                let keyed =
                    |(kept, version)| Some((kept, self.new_keys.iter().find(|key| key.version == version)?.clone()));
                Act::Keep {
                    keys: versions.into_iter().map(keyed).collect::<Option<_>>().ok_or(Breach::Undeclared)?,
                    ends,
                }
            }
            (Some(Event::Captured { content: digest, .. }), Detail::Captured { content, subjects })
                if Digest::of(&content.0) == digest =>
            {
                Act::Capture(content.0, subjects)
            }
            (Some(Event::Inherited { .. }), Detail::Inherited) => {
                Act::UseUp(self.inherits.take().ok_or(Breach::Undeclared)?)
            }
            (last, _) => {
                events.extend(last);
                Act::None
            }
        };
        if events.iter().any(|event| {
            matches!(
                event,
                Event::LeaseOpened(_) | Event::Asked { .. } | Event::Declassified { .. } | Event::Captured { .. }
            )
        }) {
            return Err(Error::bad_request("a record that spends something must come last, with its detail"));
        }
        // Read first and sent only with a lease, so that a run that has been revoked never gets a secret's new value.
        let secrets = if matches!(act, Act::Open(..)) { self.changed_secrets().await? } else { BTreeMap::new() };
        let asked = if let Act::Ask(question) = &act { Some(question.digest()) } else { None };
        let (time, patience) = (now(), self.run.policy().asks().seconds);
        let (mandate, known) = (self.mandate.clone(), self.standing.clone());
        let fresh: Vec<_> = subjects.into_iter().filter(|subject| !self.indexed.contains(subject)).collect();
        let logging = Logging {
            mandate,
            sandbox: self.sandbox,
            run: self.run.terms(),
            known,
            records,
            subjects: fresh.clone(),
            act,
            time,
        };
        let (standing, outcome) = self.verifier.store.log_records(logging).await?;
        if let Some(question) = asked.filter(|_| outcome.is_ok()) {
            self.verifier.notify(&self.mandate.owner, question, time.plus(patience.into()));
        }
        if standing != *self.standing {
            self.standing = Arc::new(standing.clone());
            reply.standing = Some(standing);
        }
        reply.outcome = outcome.map(|()| {
            self.run = run;
            self.run.forget_totals();
            if self.indexed.len() > MAX_REMEMBERED {
                self.indexed.clear();
            }
            self.indexed.extend(fresh);
            self.stored_secrets.extend(secrets.clone());
            reply.secrets = secrets;
            Granted::Nothing
        });
        Ok(())
    }

    /// A value whose new rule would not release it is not sent, and the sandbox keeps the old one.
    async fn changed_secrets(&self) -> Result<BTreeMap<SecretName, Secret>, Error> {
        let (mut changed, Mandate { owner, workload, reported, .. }) = (BTreeMap::new(), &self.mandate);
        for (name, sent) in &self.stored_secrets {
            let stored = self.verifier.stored_secret(owner, name).await?;
            let Some((rule, value)) = stored.filter(|(_, value)| value != sent) else { continue };
            // The minimum may have risen since the run began.
            let series = self.verifier.store.series_of(owner, *workload, reported).await?;
            if rule.releases(name, &self.attested.applying(self.run.policy(), &series)).is_ok() {
                changed.insert(name.clone(), value);
            }
        }
        Ok(changed)
    }

    /// A secret that was given for this run alone is never stored, so its replacement ends with the run.
    async fn keep_refresh_token(&mut self, name: SecretName, value: Secret) -> Result<(), Error> {
        let is_refresh = |credential: &Credential| matches!(credential, Credential::Oauth(oauth) if oauth.grant == OauthGrant::RefreshToken);
        if !self.run.policy().parties().values().any(|party| party.secrets.get(&name).is_some_and(is_refresh)) {
            return Err(Breach::Undeclared.into());
        }
        let Some(sent) = self.stored_secrets.get_mut(&name) else { return Ok(()) };
        self.verifier.store.check_mandate(self.mandate.clone()).await?;
        let old = std::mem::replace(sent, value.clone());
        self.verifier.replace_secret(&self.mandate.owner, name, old, value).await
    }
}

impl Credentials {
    pub fn applying<'a>(self, policy: &'a cloister_policies::Policy, series: &'a BTreeSet<Name>) -> Applicant<'a> {
        let Self { workload, measurement, has_reference_value, assurance } = self;
        Applicant { workload, series, policy, measurement, has_reference_value, assurance }
    }
}
