//! Repeats the verifier's decisions, entry by entry, each as of its own date.

use std::collections::HashMap;

use cloister_attestation::{
    Assurance, Authenticator, Evidence, Expected, Measurement, Policy, Rejection, Roots, Timestamp,
};
use cloister_identity::{Did, Signed};
use cloister_policies::SecretName;
use cloister_protocol::outline::Outline;
use cloister_protocol::workload::Claimed;
use cloister_protocol::{peer, record};

use super::search::Search;
use super::standing::Standing;
use super::trace::Trace;
use super::{Fault, Handover, PeerReport, RunReport, Strictness, TurnedAway};
use crate::{Acquaintance, Breach, Entry, Event, Launch, Run};

pub struct Replay {
    verifier: Did,
    pinned: Option<Vec<Measurement>>,
    simulate: bool,
    authenticator: Authenticator,
    standing: Standing,
    /// A run's launch, claim and release are logged together, so at most one run is between them.
    starting: Option<Starting>,
    runs: Vec<RunReport>,
    /// Those that are not sealed. The others need no more than their reports, which keeps a long audit small.
    under_way: HashMap<Did, Run>,
    positions: HashMap<Did, usize>,
    /// The peers that the proxy has met, by its key and their sandbox.
    met_by_proxy: HashMap<(Did, Did), PeerReport>,
    handovers: Vec<Handover>,
    turned_away: Vec<TurnedAway>,
    own_appraisal_policy: bool,
    pub strictness: Strictness,
    pub search: Option<Search>,
    pub trace: Option<Trace>,
}

type Replayed = (Vec<RunReport>, Vec<Handover>, Vec<TurnedAway>);

struct Starting {
    time: Timestamp,
    launch: Box<Launch>,
    /// Every register, where the launch's measurement may leave some open.
    reported: Measurement,
    claimed: Option<Box<Claimed>>,
}

impl Replay {
    pub fn new(verifier: Did, pinned: Option<Vec<Measurement>>, simulate: bool) -> Self {
        Self {
            verifier,
            pinned,
            simulate,
            authenticator: Authenticator::new(),
            standing: Standing::default(),
            starting: None,
            runs: Vec::new(),
            under_way: HashMap::new(),
            positions: HashMap::new(),
            met_by_proxy: HashMap::new(),
            handovers: Vec::new(),
            turned_away: Vec::new(),
            own_appraisal_policy: false,
            strictness: Strictness::PrivateMemory,
            search: None,
            trace: None,
        }
    }

    pub fn apply(&mut self, place: u64, Entry { time, event }: Entry) -> Result<(), Fault> {
        match (event, self.starting.take()) {
            (Event::Enrolled { key }, None) => self.standing.enrol(key)?,
            (Event::KeyRetired { key }, None) => self.standing.retire(key),
            (Event::KeyRevoked { key }, None) => self.standing.revoke_key(key),
            (Event::ReferenceRevoked(measurement), None) => self.standing.revoke_image(*measurement),
            (Event::AgentRevoked(name), None) => self.standing.revoke_agent(name),
            (Event::AgentReinstated(name), None) => self.standing.reinstate_agent(&name),
            (Event::Met(peer), None) => self.meet(*peer, time)?,
            (Event::HandedOver { key, sandbox, tags }, None) => {
                let peer = self.met_by_proxy.get(&(key, sandbox)).ok_or(Fault::Order)?.clone();
                let handover = Handover { time, tags, peer };
                self.search.iter_mut().for_each(|search| search.handover(place, &handover));
                self.handovers.push(handover);
            }
            (Event::Granted { grant, effect, issuer }, None) => self.standing.grant(grant, effect, issuer)?,
            (Event::GrantRevoked { grant }, None) => self.standing.revoke_grant(grant),
            (Event::Answered(answer), None) => self.standing.answer(&answer)?,
            (Event::ContentErased { .. }, None) => {}
            (Event::TurnedAway { sandbox, reason }, None) => {
                self.turned_away.push(TurnedAway { time, sandbox, reason })
            }
            (Event::Launch(launch), None) if !self.positions.contains_key(&launch.binding.attester) => {
                let reported = self.attest(&launch, time)?;
                if self.pinned.as_ref().is_some_and(|pinned| !pinned.iter().any(|pin| pin.admits(&launch.measurement)))
                {
                    return Err(Fault::UnpinnedMeasurement(launch.measurement.into()));
                }
                self.starting = Some(Starting { time, launch, reported, claimed: None });
            }
            (Event::Claim { sandbox, claimed }, Some(starting @ Starting { claimed: None, .. }))
                if sandbox == starting.launch.binding.attester =>
            {
                self.check_claim(&starting.launch, &claimed)?;
                self.standing.claim(
                    sandbox,
                    claimed.claim.alleged_signer(),
                    starting.reported,
                    &claimed.workload.policy.agent().name,
                )?;
                self.starting = Some(Starting { claimed: Some(claimed), ..starting });
            }
            (Event::Release { sandbox, secrets }, Some(Starting { time, launch, claimed: Some(claimed), .. }))
                if sandbox == launch.binding.attester =>
            {
                self.begin(time, &launch, &claimed, secrets)?;
            }
            (Event::Record(record), None) => self.record((place, time), &record)?,
            _ => return Err(Fault::Order),
        }
        Ok(())
    }

    pub fn saw_own_appraisal_policy(&self) -> bool {
        self.own_appraisal_policy && !matches!(self.strictness, Strictness::Own(_))
    }

    pub fn finish(mut self) -> Result<Replayed, Fault> {
        if self.starting.is_some() {
            return Err(Fault::Order);
        }
        for (sandbox, run) in &self.under_way {
            self.runs[self.positions[sandbox]].activity = run.activity();
        }
        Ok((self.runs, self.handovers, self.turned_away))
    }

    fn record(&mut self, at: (u64, Timestamp), record: &Signed<record::Record>) -> Result<(), Fault> {
        let sandbox = record.alleged_signer();
        let report = &mut self.runs[*self.positions.get(&sandbox).ok_or(Fault::Order)?];
        let run = self.under_way.get_mut(&sandbox).ok_or(Breach::AfterSeal)?;
        let event = run.apply(record)?;
        if let record::Event::LeaseOpened(lease) = &event {
            self.standing.open(&sandbox, lease, &run.terms())?;
        }
        if let Some(search) = &mut self.search {
            search.record(at, report, event);
        }
        if run.is_sealed() {
            report.activity = run.activity();
            self.under_way.remove(&sandbox);
            self.standing.forget(&sandbox);
        }
        Ok(())
    }

    fn attest(&mut self, launch: &Launch, time: Timestamp) -> Result<Measurement, Fault> {
        let roots = match launch.assurance {
            Assurance::Hardware => Roots::vendors(),
            Assurance::Simulated if self.simulate => Roots::vendors().with_simulated(launch.root),
            Assurance::Simulated => return Err(Fault::Simulated),
        };
        let expected = Expected { report_data: launch.binding.report_data().0, measurement: launch.measurement };
        let refused = |rejection: Rejection| Fault::Evidence(rejection.to_string());
        let evidence = Evidence::from_parts(&launch.evidence).map_err(refused)?;
        let genuine = self.authenticator.authenticate(&evidence, &roots, time).map_err(refused)?;
        let accepted = launch.appraisal.appraise(&genuine, &expected).map_err(refused)?;
        if (accepted.assurance(), accepted.root()) != (launch.assurance, launch.root) {
            return Err(Fault::Evidence("it verifies under another root than the log says".into()));
        }
        let again = match &self.strictness {
            Strictness::PrivateMemory if launch.appraisal != Policy::default() => {
                launch.appraisal.for_private_memory().appraise(&genuine, &expected).map(drop)
            }
            Strictness::Own(policy) => policy.appraise(&genuine, &expected).map(drop),
            _ => Ok(()),
        };
        again.map_err(|rejection| Fault::Lax(rejection.to_string()))?;
        self.own_appraisal_policy |= launch.appraisal != Policy::default();
        if let Some(trace) = &mut self.trace {
            trace.compare(launch.binding.attester, (&evidence, &genuine), (&self.authenticator, &roots, time));
        }
        Ok(genuine.measurement().unwrap_or(launch.measurement))
    }

    /// The proxy's policy is not in the log, so for its peers there is only the evidence and the claim to check.
    fn meet(&mut self, Acquaintance { name, launch, claim }: Acquaintance, time: Timestamp) -> Result<(), Fault> {
        let (reported, owner) = (self.attest(&launch, time)?, claim.alleged_signer());
        let Launch { binding, measurement, assurance, .. } = launch;
        let bound = claim.verify(&owner).ok().filter(|terms| terms.sandbox == binding.attester);
        let bound = bound.filter(|_| binding.claim == Some(claim.digest()));
        let workload = bound.ok_or_else(|| Fault::Claim("a peer's evidence does not bind its claim".into()))?.as_peer;
        self.standing.meet([owner, binding.attester], &reported)?;
        let report = PeerReport { name, owner, sandbox: binding.attester, workload, measurement, assurance };

        let Some(own) = self.positions.get(&binding.audience).map(|position| &mut self.runs[*position]) else {
            self.met_by_proxy.insert((binding.audience, binding.attester), report);
            return if self.standing.may_claim(&binding.audience) { Ok(()) } else { Err(Fault::Order) };
        };
        let run = self.under_way.get(&binding.audience).ok_or(Fault::Order)?;
        let named = run.policy().attested_peer(&report.name).filter(|peer| {
            peer::check_claim(&claim, &binding, peer).is_ok()
                && peer
                    .pins
                    .images
                    .iter()
                    .any(|image| image.parse().is_ok_and(|pin: Measurement| pin.admits(&reported)))
                && (peer.needs.simulated || assurance == Assurance::Hardware)
        });
        named.ok_or_else(|| Fault::Claim("a run met a peer that its policy does not name".into()))?;
        own.peers.extend(Some(report).filter(|report| !own.peers.contains(report)));
        Ok(())
    }

    fn check_claim(&self, launch: &Launch, claimed: &Claimed) -> Result<(), Fault> {
        let owner = claimed.claim.alleged_signer();
        let claim = claimed.verify(&owner, &launch.binding.attester).map_err(|bad| Fault::Claim(bad.to_string()))?;
        let fault = if launch.binding.claim != Some(claimed.claim.digest()) {
            "a run's evidence does not bind its claim"
        } else if claim.verifier != self.verifier || launch.binding.audience != self.verifier {
            "a run was claimed for another verifier"
        } else {
            return Ok(());
        };
        Err(Fault::Claim(fault.into()))
    }

    fn begin(
        &mut self,
        launched: Timestamp,
        launch: &Launch,
        claimed: &Claimed,
        secrets: Vec<SecretName>,
    ) -> Result<(), Fault> {
        let policy = &claimed.workload.policy;
        if !secrets.iter().all(|secret| policy.uses_secret(secret)) {
            return Err(Fault::Claim("a secret was released that the run's policy does not name".into()));
        }
        let (sandbox, &Launch { assurance, root, measurement, .. }) = (launch.binding.attester, launch);
        let (run, purpose) = (Run::new(sandbox, claimed), policy.purpose().map(str::to_owned));
        let (workload, activity) = (claimed.workload.digest(), run.activity());
        let as_peer = (!policy.peers().is_empty()).then(|| Outline::of(&claimed.workload).digest());
        self.positions.insert(sandbox, self.runs.len());
        self.under_way.insert(sandbox, run);
        self.runs.push(RunReport {
            sandbox,
            agent: policy.agent().name.clone(),
            launched,
            assurance,
            root,
            measurement,
            workload,
            as_peer,
            purpose,
            secrets,
            peers: Vec::new(),
            activity,
        });
        Ok(())
    }
}
