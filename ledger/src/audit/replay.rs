//! Repeats the verifier's decisions, entry by entry, each as of its own date.

use std::collections::HashMap;

use cloister_attestation::{Assurance, Authenticator, Evidence, Expected, Measurement, Policy, Roots, Timestamp};
use cloister_identity::Did;
use cloister_policies::SecretName;
use cloister_protocol::record;
use cloister_protocol::workload::Claimed;

use super::standing::Standing;
use super::{Fault, RunReport, TurnedAway};
use crate::{Entry, Event, Launch, Run};

pub struct Replay {
    verifier: Did,
    pinned: Option<Vec<Measurement>>,
    simulate: bool,
    authenticator: Authenticator,
    standing: Standing,
    /// A run's launch, claim and release are logged together, so at most one run is between them.
    starting: Option<Starting>,
    runs: Vec<(RunReport, Run)>,
    positions: HashMap<Did, usize>,
    turned_away: Vec<TurnedAway>,
    own_appraisal_policy: bool,
}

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
            positions: HashMap::new(),
            turned_away: Vec::new(),
            own_appraisal_policy: false,
        }
    }

    pub fn apply(&mut self, Entry { time, event }: Entry) -> Result<(), Fault> {
        match (event, self.starting.take()) {
            (Event::Enrolled { key }, None) => self.standing.enrol(key)?,
            (Event::KeyRetired { key }, None) => self.standing.retire(key),
            (Event::KeyRevoked { key }, None) => self.standing.revoke_key(key),
            (Event::ReferenceRevoked(measurement), None) => self.standing.revoke_image(*measurement),
            (Event::Granted { grant, effect, issuer }, None) => self.standing.grant(grant, effect, issuer)?,
            (Event::GrantRevoked { grant }, None) => self.standing.revoke_grant(grant),
            (Event::Answered(answer), None) => self.standing.answer(&answer)?,
            (Event::TurnedAway { sandbox, reason }, None) => {
                self.turned_away.push(TurnedAway { time, sandbox, reason })
            }
            (Event::Launch(launch), None) if !self.positions.contains_key(&launch.binding.attester) => {
                let reported = self.attest(&launch, time)?;
                self.starting = Some(Starting { time, launch, reported, claimed: None });
            }
            (Event::Claim { sandbox, claimed }, Some(starting @ Starting { claimed: None, .. }))
                if sandbox == starting.launch.binding.attester =>
            {
                self.check_claim(&starting.launch, &claimed)?;
                self.standing.claim(sandbox, claimed.claim.alleged_signer(), starting.reported)?;
                self.starting = Some(Starting { claimed: Some(claimed), ..starting });
            }
            (Event::Release { sandbox, secrets }, Some(Starting { time, launch, claimed: Some(claimed), .. }))
                if sandbox == launch.binding.attester =>
            {
                self.begin(time, &launch, &claimed, secrets)?;
            }
            (Event::Record(record), None) => {
                let position = self.positions.get(&record.alleged_signer()).ok_or(Fault::Order)?;
                let run = &mut self.runs[*position].1;
                if let record::Event::LeaseOpened(lease) = run.apply(&record)? {
                    self.standing.open(&record.alleged_signer(), &lease, &run.terms())?;
                }
            }
            _ => return Err(Fault::Order),
        }
        Ok(())
    }

    pub fn saw_own_appraisal_policy(&self) -> bool {
        self.own_appraisal_policy
    }

    pub fn finish(self) -> Result<(Vec<RunReport>, Vec<TurnedAway>), Fault> {
        if self.starting.is_some() {
            return Err(Fault::Order);
        }
        let runs = self.runs.into_iter().map(|(report, run)| RunReport { activity: run.activity(), ..report });
        Ok((runs.collect(), self.turned_away))
    }

    fn attest(&mut self, launch: &Launch, time: Timestamp) -> Result<Measurement, Fault> {
        let roots = match launch.assurance {
            Assurance::Hardware => Roots::vendors(),
            Assurance::Simulated if self.simulate => Roots::vendors().with_simulated(launch.root),
            Assurance::Simulated => return Err(Fault::Simulated),
        };
        let expected = Expected { report_data: launch.binding.report_data().0, measurement: launch.measurement };
        let (accepted, reported) = Evidence::from_parts(&launch.evidence)
            .and_then(|evidence| self.authenticator.authenticate(&evidence, &roots, time))
            .and_then(|genuine| Ok((launch.appraisal.appraise(&genuine, &expected)?, genuine.measurement())))
            .map_err(|rejection| Fault::Evidence(rejection.to_string()))?;
        if (accepted.assurance(), accepted.root()) != (launch.assurance, launch.root) {
            return Err(Fault::Evidence("it verifies under another root than the log says".into()));
        }
        if self.pinned.as_ref().is_some_and(|pinned| !pinned.iter().any(|pin| pin.admits(&launch.measurement))) {
            return Err(Fault::UnpinnedMeasurement(launch.measurement.into()));
        }
        self.own_appraisal_policy |= launch.appraisal != Policy::default();
        Ok(reported.unwrap_or(launch.measurement))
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
        self.positions.insert(sandbox, self.runs.len());
        self.runs.push((
            RunReport { sandbox, launched, assurance, root, measurement, workload, purpose, secrets, activity },
            run,
        ));
        Ok(())
    }
}
