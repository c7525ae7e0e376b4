//! The verifier's own channel to a sandbox: it attests, checks the claim, releases secrets, then keeps the run's log.

use std::collections::BTreeMap;

use cloister_identity::channel::{self, Binding};
use cloister_identity::{Signed, frame, random};
use cloister_ledger::{Event, Launch, Run};
use cloister_policies::SecretName;
use cloister_protocol::Failure;
use cloister_protocol::record::{PseudonymKey, Record};
use cloister_protocol::verifier::{Logged, Release, Secret};
use cloister_protocol::workload::Claimed;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsStream;

use crate::api::Admission;
use crate::release::{Applicant, Withheld, only_over_tls};
use crate::store::Mandate;
use crate::verifier::{Attested, now};
use crate::{Error, Verifier};

/// A sandbox that has its secrets. It can disclose nothing unless [`Admitted::keep_log`] is running.
pub struct Admitted<S> {
    verifier: Verifier,
    mandate: Mandate,
    sandbox: TlsStream<S>,
    run: Run,
}

impl Verifier {
    /// `transport` may pass through anyone: the channel inside it ends in the sandbox.
    pub(crate) async fn admit<S>(&self, owner: &str, transport: S, admission: Admission) -> Result<Admitted<S>, Error>
    where
        S: AsyncRead + AsyncWrite + Unpin,
    {
        let sandbox = admission.sandbox;
        let admitted = self.release(transport, admission, owner).await;
        self.log_refusal(owner, sandbox, admitted).await
    }

    async fn release<S>(&self, transport: S, admission: Admission, owner: &str) -> Result<Admitted<S>, Error>
    where
        S: AsyncRead + AsyncWrite + Unpin,
    {
        self.store.check_key(owner, admission.key).await?;
        let offer = channel::connect(transport, &self.key).await?;
        let (binding, guarded) = (*offer.binding(), !admission.stored_secrets.is_empty());
        let attested = self.attest(owner, &binding, offer.evidence().to_vec(), &admission.expectation, guarded).await?;
        let channel = attested.verdict.verify(&self.did()).ok().and_then(|verdict| offer.accept(&verdict).ok());
        let mut stream = channel.ok_or(Error::UnboundClaim)?.into_stream();

        let claimed: Box<Claimed> = frame::read(&mut stream).await?;
        self.check_claim(&claimed, &binding, &admission)?;
        let secrets = self.secrets_for(owner, &admission, &claimed, &attested).await?;

        let Admission { key, sandbox, expectation, .. } = admission;
        let Attested { accepted, reported, case, verdict } = attested;
        let run = Run::new(sandbox, &claimed);
        let launch = Launch {
            binding,
            measurement: accepted.measurement(),
            assurance: accepted.assurance(),
            root: accepted.root(),
            appraisal: expectation.policy,
            evidence: case.evidence,
        };
        let events = vec![
            Event::Launch(launch.into()),
            Event::Claim { sandbox, claimed },
            Event::Release { sandbox, secrets: secrets.keys().cloned().collect() },
        ];
        let (mandate, pseudonym_key) = (Mandate { owner: owner.to_owned(), key, reported }, PseudonymKey(random()));
        self.store.begin_run(mandate.clone(), sandbox, pseudonym_key.clone(), events, case.terms.time).await?;
        frame::write(&mut stream, &Ok::<_, Failure>(Release { credential: verdict, secrets, pseudonym_key })).await?;
        Ok(Admitted { verifier: self.clone(), mandate, sandbox: stream, run })
    }

    /// Of the secrets that the owner named, those that the policy uses. One that is withheld stops the run.
    async fn secrets_for(
        &self,
        owner: &str,
        admission: &Admission,
        claimed: &Claimed,
        attested: &Attested,
    ) -> Result<BTreeMap<SecretName, Secret>, Error> {
        let policy = &claimed.workload.policy;
        let applicant = Applicant {
            workload: claimed.workload.digest(),
            policy,
            measurement: attested.reported,
            has_reference_value: matches!(attested.case.terms.reference_for(&attested.reported), Ok(Some(_))),
            assurance: attested.accepted.assurance(),
        };
        let withheld = |name: &SecretName, why: Withheld| Error::Withheld(name.clone(), why.into());
        let mut secrets = admission.secrets.clone();
        secrets.retain(|name, _| policy.uses_secret(name));
        for name in admission.stored_secrets.iter().filter(|name| policy.uses_secret(name)) {
            let (rule, value) =
                self.stored_secret(owner, name).await?.ok_or_else(|| withheld(name, Withheld::Unknown))?;
            rule.releases(name, &applicant).map_err(|why| withheld(name, why))?;
            secrets.insert(name.clone(), value);
        }
        secrets.keys().try_for_each(|name| only_over_tls(policy, name).map_err(|why| withheld(name, why)))?;
        Ok(secrets)
    }

    fn check_claim(&self, claimed: &Claimed, binding: &Binding, admission: &Admission) -> Result<(), Error> {
        let claim = claimed.verify(&admission.key, &binding.attester)?;
        let bound = binding.attester == admission.sandbox
            && binding.claim == Some(claimed.claim.digest())
            && claim.verifier == self.did();
        if bound { Ok(()) } else { Err(Error::UnboundClaim) }
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> Admitted<S> {
    /// Logs the sandbox's records, each before it is acknowledged. Returns `Ok` once the run is sealed.
    pub async fn keep_log(mut self) -> Result<(), Error> {
        let mut first_error = None;
        while !self.run.is_sealed() {
            let records = frame::read(&mut self.sandbox).await?;
            let logged = self.log(records).await;
            frame::write(&mut self.sandbox, &logged.as_ref().map_err(Failure::new)).await?;
            first_error = first_error.or(logged.err());
        }
        first_error.map_or(Ok(()), Err)
    }

    async fn log(&mut self, records: Vec<Signed<Record>>) -> Result<Logged, Error> {
        let mut run = self.run.clone();
        for record in &records {
            run.apply(record)?;
        }
        let time = now();
        self.verifier.store.log_records(self.mandate.clone(), records, time).await?;
        self.run = run;
        Ok(Logged { now: time.unix() })
    }
}
