//! The verifier's own channel to a sandbox: it attests, checks the claim, and releases secrets.

use std::collections::{BTreeMap, VecDeque};

use cloister_identity::channel::{self, Binding};
use cloister_identity::credential::Attestation;
use cloister_identity::{frame, random};
use cloister_ledger::{Event, Launch, Run};
use cloister_policies::{Name, SecretName};
use cloister_protocol::Failure;
use cloister_protocol::kept::{Kept, MAX_VOLUMES};
use cloister_protocol::record::PseudonymKey;
use cloister_protocol::vault::Collection;
use cloister_protocol::verifier::{Provisions, Secret};
use cloister_protocol::workload::Claimed;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::api::Admission;
use crate::conversation::{Admitted, Conversation, Credentials};
use crate::peers::Demands;
use crate::release::{Applicant, Withheld, only_exchanged, only_over_tls};
use crate::society::Society;
use crate::spiffe;
use crate::store::{Beginning, Mandate};
use crate::verifier::Attested;
use crate::{Error, Verifier};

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
        let mut states = admission.opens.iter().filter(|kept| matches!(kept, Kept::State(_)));
        let inherits = states.next().cloned();
        if states.next().is_some() || admission.opens.len() > MAX_VOLUMES + usize::from(inherits.is_some()) {
            return Err(Error::bad_request(format!("a sandbox opens one state and {MAX_VOLUMES} volumes at most")));
        }
        let offer = channel::connect(transport, &self.key).await?;
        let binding = *offer.binding();
        let guarded = admission.reads_vault || !admission.stored_secrets.is_empty() || !admission.opens.is_empty();
        let attested = self.attest(owner, &binding, offer.evidence().to_vec(), &admission.expectation, guarded).await?;
        let channel = attested.verdict.verify(&self.did()).ok().and_then(|verdict| offer.accept(&verdict).ok());
        let mut stream = channel.ok_or(Error::UnboundClaim)?.into_stream();

        let claimed: Box<Claimed> = frame::read(&mut stream).await?;
        self.check_claim(&claimed, &binding, &admission)?;
        if !guarded && spiffe::is_wanted_by(&claimed.workload.policy) {
            // Others rely on an identity, so the run's own appraisal cannot be the only one.
            self.attest(owner, &binding, attested.case.evidence.clone(), &admission.expectation, true).await?;
        }
        let credentials = Credentials {
            workload: claimed.workload.digest(),
            measurement: attested.reported,
            has_reference_value: matches!(attested.case.terms.reference_for(&attested.reported), Ok(Some(_))),
            assurance: attested.accepted.assurance(),
        };
        let series = self.store.series_of(owner, credentials.workload, &attested.reported).await?;
        let applicant = credentials.applying(&claimed.workload.policy, &series);
        let secrets = self.secrets_for(owner, &admission, &applicant).await?;
        let collections = self.collections_for(owner, &applicant, guarded).await?;

        let Admission { key, sandbox, expectation, stored_secrets, opens, .. } = admission;
        let Attested { accepted, reported, case, verdict, tcb } = attested;
        let (names, simulate) = (
            [claimed.workload.policy.agent().name.to_string(), sandbox.to_string()],
            !expectation.simulator_roots.is_empty(),
        );
        let attestation = Attestation {
            owner: key,
            workload: credentials.workload,
            measurement: reported.to_string(),
            tcb,
            assurance: credentials.assurance.to_string(),
        };
        let mut society = Society::new(attestation, Demands { appraisal: expectation.policy.clone(), simulate });
        let credential = society.issue(&self.key, &sandbox, case.terms.time);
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
        let (mandate, pseudonym_key) = (
            Mandate {
                owner: owner.to_owned(),
                key,
                reported,
                assurance: credentials.assurance,
                workload: credentials.workload,
                series,
                names,
            },
            PseudonymKey(random()),
        );
        let beginning = Beginning {
            mandate: mandate.clone(),
            pseudonym_key: pseudonym_key.clone(),
            events,
            opens,
            has_reference_value: credentials.has_reference_value,
            time: case.terms.time,
        };
        let opened = self.store.begin_run(beginning).await?;
        let standing = self.store.standing_grants(owner.to_owned(), sandbox, run.terms()).await?;
        let state = Conversation {
            verifier: self.clone(),
            mandate,
            sandbox,
            run,
            attested: credentials,
            collections: collections.clone(),
            standing: standing.clone().into(),
            stored_secrets: secrets.clone().into_iter().filter(|(name, _)| stored_secrets.contains(name)).collect(),
            recalled: BTreeMap::new(),
            indexed: Default::default(),
            society,
            inherits,
            new_keys: VecDeque::new(),
        };
        let provisions = Provisions { verdict, credential, secrets, pseudonym_key, standing, collections, opened };
        frame::write(&mut stream, &Ok::<_, Failure>(provisions)).await?;
        Ok(Admitted { sandbox: stream, state })
    }

    /// All that the policy lists of the vault. One that is withheld stops the run.
    async fn collections_for(
        &self,
        owner: &str,
        to: &Applicant<'_>,
        guarded: bool,
    ) -> Result<BTreeMap<Name, Collection>, Error> {
        let mut collections = BTreeMap::new();
        for name in to.policy.vault() {
            let why = match self.store.shelf(owner.to_owned(), name.clone()).await? {
                None => "there is nothing of that name; add it with `cloister vault`, or take it out of the policy",
                Some(_) if !guarded => "the run was not appraised as one that reads the vault",
                Some(shelf) => match shelf.withholds(to.assurance, to.workload, to.series) {
                    Some(why) => why,
                    None => {
                        collections.insert(name.clone(), shelf.tagging);
                        continue;
                    }
                },
            };
            return Err(Error::Unshelved(name.clone(), why));
        }
        Ok(collections)
    }

    /// Of the secrets that the owner named, those that the policy uses. One that is withheld stops the run.
    async fn secrets_for(
        &self,
        owner: &str,
        admission: &Admission,
        applicant: &Applicant<'_>,
    ) -> Result<BTreeMap<SecretName, Secret>, Error> {
        let policy = applicant.policy;
        let withheld = |name: &SecretName, why: Withheld| Error::Withheld(name.clone(), why.into());
        let mut secrets = admission.secrets.clone();
        secrets.retain(|name, _| policy.uses_secret(name));
        for name in admission.stored_secrets.iter().filter(|name| policy.uses_secret(name)) {
            let (rule, value) =
                self.stored_secret(owner, name).await?.ok_or_else(|| withheld(name, Withheld::Unknown))?;
            rule.releases(name, applicant).map_err(|why| withheld(name, why))?;
            secrets.insert(name.clone(), value);
        }
        for name in secrets.keys() {
            only_over_tls(policy, name).and(only_exchanged(policy, name)).map_err(|why| withheld(name, why))?;
        }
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
