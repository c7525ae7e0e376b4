//! The verifier's own channel to a sandbox: it attests, checks the claim, releases secrets, then keeps the run's log.

use std::collections::BTreeMap;

use cloister_identity::channel::{self, Binding};
use cloister_identity::{Did, Signed, frame, random};
use cloister_ledger::{Event, Launch, Run};
use cloister_policies::SecretName;
use cloister_protocol::Failure;
use cloister_protocol::record::{PseudonymKey, Record};
use cloister_protocol::verifier::{Logged, Release, Secret};
use cloister_protocol::workload::Claimed;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsStream;

use crate::verifier::{Attested, now};
use crate::{Error, Expectation, Verifier};

/// An owner's request to let one sandbox start its run.
#[derive(Debug)]
#[non_exhaustive]
pub struct Admission {
    /// The key that signed the claim.
    pub owner: Did,
    pub sandbox: Did,
    pub expectation: Expectation,
    /// For this run alone. They are never stored.
    pub secrets: BTreeMap<SecretName, Secret>,
}

/// A sandbox that has its secrets. It can disclose nothing unless [`Admitted::keep_log`] is running.
pub struct Admitted<S> {
    verifier: Verifier,
    owner: String,
    sandbox: TlsStream<S>,
    run: Run,
}

impl Admission {
    pub fn new(owner: Did, sandbox: Did, expectation: Expectation, secrets: BTreeMap<SecretName, Secret>) -> Self {
        Self { owner, sandbox, expectation, secrets }
    }
}

impl Verifier {
    /// `transport` may pass through anyone: the channel inside it ends in the sandbox.
    pub async fn admit<S>(&self, transport: S, admission: Admission) -> Result<Admitted<S>, Error>
    where
        S: AsyncRead + AsyncWrite + Unpin,
    {
        let (owner, sandbox) = (self.store.owner_of(admission.owner).await?, admission.sandbox);
        let admitted = self.release(transport, admission, &owner).await;
        self.log_refusal(&owner, sandbox, admitted).await
    }

    async fn release<S>(&self, transport: S, admission: Admission, owner: &str) -> Result<Admitted<S>, Error>
    where
        S: AsyncRead + AsyncWrite + Unpin,
    {
        let offer = channel::connect(transport, &self.key).await?;
        let binding = *offer.binding();
        let Attested { accepted, evidence, time, verdict } =
            self.attest(&binding, offer.evidence(), &admission.expectation).await?;
        let channel = verdict.verify(&self.did()).ok().and_then(|verdict| offer.accept(&verdict).ok());
        let mut stream = channel.ok_or(Error::UnboundClaim)?.into_stream();

        let claimed: Box<Claimed> = frame::read(&mut stream).await?;
        self.check_claim(&claimed, &binding, &admission)?;
        let Admission { sandbox, mut secrets, expectation, .. } = admission;
        secrets.retain(|name, _| claimed.workload.policy.uses_secret(name));

        let run = Run::new(sandbox, &claimed);
        let launch = Launch {
            binding,
            measurement: accepted.measurement(),
            assurance: accepted.assurance(),
            root: accepted.root(),
            appraisal: expectation.policy,
            evidence,
        };
        let events = vec![
            Event::Launch(launch.into()),
            Event::Claim { sandbox, claimed },
            Event::Release { sandbox, secrets: secrets.keys().cloned().collect() },
        ];
        let pseudonym_key = PseudonymKey(random());
        self.store.begin_run(owner.to_owned(), sandbox, pseudonym_key.clone(), events, time).await?;
        frame::write(&mut stream, &Ok::<_, Failure>(Release { credential: verdict, secrets, pseudonym_key })).await?;
        Ok(Admitted { verifier: self.clone(), owner: owner.to_owned(), sandbox: stream, run })
    }

    fn check_claim(&self, claimed: &Claimed, binding: &Binding, admission: &Admission) -> Result<(), Error> {
        let claim = claimed.verify(&admission.owner, &binding.attester)?;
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
        self.verifier.store.append(self.owner.clone(), records.into_iter().map(Event::Record).collect(), time).await?;
        self.run = run;
        Ok(Logged { now: time.unix() })
    }
}
