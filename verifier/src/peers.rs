//! Judges another agent, for one of the owner's sandboxes or for their proxy.

use std::sync::Arc;
use std::time::Duration;

use cloister_attestation::{Assurance, Evidence, Measurement, Policy};
use cloister_identity::credential::{self, Agent, Attestation};
use cloister_identity::{Digest, Hashed, random};
use cloister_ledger::{Acquaintance, Event, Launch};
use cloister_policies::{Needs, Peer};
use cloister_protocol::peer::{Introduction, Meeting, Met, Rebuff};
use cloister_protocol::workload::Claim;

use crate::judge::{Case, Terms};
use crate::store::Standing;
use crate::verifier::{Attested, now};
use crate::{Error, Verifier};

/// A sandbox waits for its verifier's answers in turn, and gives up on all of them after a little more than this.
const PATIENCE: Duration = Duration::from_secs(30);

/// What the owner asks of any peer, beyond what their policy says of this one.
#[derive(Clone)]
pub(crate) struct Demands {
    pub appraisal: Policy,
    /// Whether the owner has asked for simulation at all.
    pub simulate: bool,
}

impl Verifier {
    /// The peer is in the ledger once this accepts it.
    pub(crate) async fn meet(
        &self,
        owner: &str,
        peer: &Peer,
        demands: &Demands,
        meeting: Meeting,
    ) -> Result<Result<(Met, Measurement), Rebuff>, Error> {
        let judged = tokio::time::timeout(PATIENCE, self.judge_peer(owner, peer, demands, meeting)).await;
        match judged {
            Err(_) => Ok(Err(Rebuff::new("appraisal_timed_out", "its vendor's collateral did not come in time"))),
            Ok(Ok(met)) => Ok(Ok(met)),
            Ok(Err(Error::Peer(rebuff))) => Ok(Err(rebuff)),
            Ok(Err(error)) => match error.refusal_code() {
                Some(code) => Ok(Err(Rebuff::new(code, error.to_string()))),
                None => Err(error),
            },
        }
    }

    async fn judge_peer(
        &self,
        owner: &str,
        peer: &Peer,
        demands: &Demands,
        Meeting { name, binding, evidence, introduction }: Meeting,
    ) -> Result<(Met, Measurement), Error> {
        let claim = introduction.check(&binding, peer)?;
        let images: Vec<Measurement> = parse_all(&peer.pins.images)?;
        let alleged = Evidence::from_parts(&evidence).ok().and_then(|evidence| evidence.alleged_measurement());
        let Standing { references, policy } = self.store.standing(owner).await?;
        let hosts = Some(parse_all(&peer.pins.hosts)?).filter(|hosts| !hosts.is_empty());
        let appraisal = demands.appraisal.for_peer(hosts.clone());
        let mut policies = vec![Arc::new(Hashed::new(appraisal.clone()))];
        if policy.is_some() {
            policies.push(Hashed::new(self.policy(policy).await?.for_peer(hosts)).into());
        }
        let terms = Terms {
            time: now(),
            report_data: binding.report_data(),
            measurement: Some(likeliest(&images, alleged)?),
            simulator_roots: if demands.simulate { parse_all(&peer.pins.simulator_roots)? } else { Vec::new() },
            // The policy has approved the image, and only a revocation outweighs that.
            references: references.into_iter().filter(|reference| reference.revoked.is_some()).collect(),
            reference_required: false,
        };
        let (case, judgement) = self.weigh(Case { terms, evidence, policies }).await?;
        let time = case.terms.time;
        let judged = self.vouch(&binding, case.clone(), judgement.clone()).and_then(|attested| {
            let agent = check_assurance(&attested, &peer.needs)
                .and_then(|()| check_credentials(&introduction, &claim, &peer.needs, time.unix()))?;
            Ok((attested, agent))
        });
        let logged = async {
            let (Attested { accepted, reported, case, verdict, .. }, agent) = judged?;
            let peers_owner = introduction.claim.alleged_signer();
            let names = [peers_owner.to_string(), claim.sandbox.to_string(), format!("{peers_owner}/{}", agent.name)];
            let (measurement, assurance, root) = (accepted.measurement(), accepted.assurance(), accepted.root());
            let launch = Launch { binding, measurement, assurance, root, appraisal, evidence: case.evidence };
            let event = Event::Met(Acquaintance { name, launch, claim: introduction.claim }.into());
            self.store
                .log_meeting(owner, names.to_vec(), reported, (binding.audience, binding.attester), event, time)
                .await?;
            Ok((Met { verdict, agent, names: names.into_iter().chain([reported.to_string()]).collect() }, reported))
        };
        // Together, so that they share a commit.
        let (kept, met) =
            tokio::join!(biased; self.store.keep_verdict(owner, Digest(random()), &case, &judgement), logged);
        kept.and(met)
    }
}

/// Which of the approved images to hold the evidence to. What it alleges only chooses among them.
fn likeliest(images: &[Measurement], alleged: Option<Measurement>) -> Result<Measurement, Rebuff> {
    let fits = images.iter().find(|image| alleged.is_some_and(|alleged| image.admits(&alleged)));
    let none = || Rebuff::new("measurement_mismatch", "the policy approves no image for it; run `cloister peer add`");
    fits.or(images.first()).copied().ok_or_else(none)
}

fn check_assurance(attested: &Attested, needs: &Needs) -> Result<(), Error> {
    if attested.accepted.assurance() != Assurance::Hardware && !needs.simulated {
        return Err(
            Rebuff::new("hardware_required", "it runs on simulated hardware, and the policy requires real").into()
        );
    }
    Ok(())
}

fn check_credentials(introduction: &Introduction, claim: &Claim, needs: &Needs, now: u64) -> Result<Agent, Error> {
    let invalid = |why: credential::Invalid| Rebuff::new(why.code(), why.to_string());
    let owner = introduction.claim.alleged_signer();
    let attested =
        Attestation::verify(&introduction.attestation, &claim.verifier, &claim.sandbox, now).map_err(invalid)?;
    let root = parse_all(needs.issuer.as_slice())?.pop().unwrap_or(owner);
    let delegated = Agent::verify(&introduction.credentials, &root, &claim.sandbox, now).map_err(invalid)?;
    if delegated.last_issuer() != owner || (attested.owner, attested.workload) != (owner, claim.workload) {
        return Err(Rebuff::new("credential_wrong_issuer", "its credentials are not those of its owner's claim").into());
    }
    let agent = delegated.agent();
    let fits = needs.agent.as_ref().is_none_or(|name| name.as_str() == agent.name)
        && needs.role.as_ref().is_none_or(|role| Some(role.as_str()) == agent.role.as_deref())
        && needs.may.iter().all(|action| agent.may.contains(action.as_str()));
    let unfit =
        || Rebuff::new("wrong_agent", "its credential lacks the name, role or permission that the policy needs");
    Ok(fits.then(|| agent.clone()).ok_or_else(unfit)?)
}

fn parse_all<T: std::str::FromStr<Err: std::fmt::Display>>(texts: &[String]) -> Result<Vec<T>, Error> {
    texts
        .iter()
        .map(|text| text.parse().map_err(|why| Error::bad_request(format!("a peer's {text:?}: {why}"))))
        .collect()
}
