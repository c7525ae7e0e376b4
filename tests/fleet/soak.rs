//! Two verifiers, two hosts and their database under load, each killed in turn. `CLOISTER_SOAK_KILLS` says how often.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Mutex, RwLock};
use std::time::Duration;

use cloister_client::VerifierClient;
use cloister_identity::{Digest, Signed, SigningKey};
use cloister_protocol::approval::Answer;
use cloister_verifier::api::*;
use serde_json::Value;

use super::{OPTIONS, Shared};
use crate::support::{Owner, RUNTIME, RealHost, ServedVerifier, eventually, finish};

/// Each request to the insurer spends a use, and so needs an entry of its own. Each to analytics needs an approval.
const POLICY: &str = "grants = [{ tag = 'customer.record', to = ['insurer'], uses = 1000000 }]
    ask.'customer.record' = ['analytics']\nallow.'customer.record' = ['caller']\napprovals.seconds = 5";
const AGENT: &str = "read()\nfor to in [INSURER, INSURER, INSURER, ANALYTICS] * 3: call(to, os.environ['RUN'])";

struct Fleet {
    verifiers: RwLock<[ServedVerifier; 2]>,
    hosts: RwLock<[RealHost; 2]>,
    token: String,
    is_over: AtomicBool,
    runs: AtomicU64,
    seen: Mutex<Seen>,
}

/// What the clients were told.
#[derive(Default)]
struct Seen {
    sealed_runs: BTreeSet<String>,
    revoked_agents: BTreeSet<String>,
    /// Each with the number of times that it was taken.
    nonces: BTreeMap<Digest, usize>,
    answers: BTreeMap<Digest, usize>,
}

struct End<'a>(&'a AtomicBool);

impl Drop for End<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::SeqCst);
    }
}

fn host() -> RealHost {
    RealHost::start(&["--allow=127.0.0.0/8", "--unattended=5s"])
}

impl Fleet {
    fn clients(&self) -> [VerifierClient; 2] {
        self.verifiers.read().unwrap().each_ref().map(|verifier| verifier.holder(&self.token).client)
    }

    /// Makes a call of both verifiers at once, and counts those that took it.
    fn race(&self, call: &impl Call) -> usize {
        let [one, other] = self.clients();
        let (one, other) = RUNTIME.block_on(async { tokio::join!(one.call(call), other.call(call)) });
        usize::from(one.is_ok()) + usize::from(other.is_ok())
    }

    fn run_agents(&self, owner: &Owner, verifier: usize) {
        while !self.is_over.load(Ordering::SeqCst) {
            let number = self.runs.fetch_add(1, Ordering::SeqCst);
            let name = format!("run-{number}");
            owner.scene.parties(&format!("purpose = '{name}'\n{POLICY}"), "", "");
            let (verifiers, hosts) = (self.verifiers.read().unwrap(), self.hosts.read().unwrap());
            let (verifier, host) = (&verifiers[verifier], &hosts[(number / 2 % 2) as usize]);
            let [at, root] = host.options();
            let mut placed = owner.agent(&[&format!("--env=RUN={name}"), &at, &root], AGENT);
            placed.envs(verifier.variables(&verifier.holder(&self.token))).env("CLOISTER_HOST_TOKEN", &host.token);
            drop((verifiers, hosts));
            match finish(&mut placed).status {
                0 => drop(self.seen.lock().unwrap().sealed_runs.insert(name)),
                _ => std::thread::sleep(Duration::from_millis(200)),
            }
        }
    }

    fn make_calls(&self) {
        let key = SigningKey::generate();
        for round in (0_usize..).take_while(|_| !self.is_over.load(Ordering::SeqCst)) {
            let client = &self.clients()[round % 2];
            for Waiting { id, .. } in RUNTIME.block_on(client.call(&ListWaiting {})).unwrap_or_default() {
                let taken =
                    self.race(&AnswerQuestion { answer: Signed::new(Answer { question: id, approved: true }, &key) });
                *self.seen.lock().unwrap().answers.entry(id).or_default() += taken;
            }
            let fresh = RUNTIME.block_on(client.call(&NewChallenge { seconds: None })).map(|challenge| challenge.nonce);
            let earlier = self.seen.lock().unwrap().nonces.keys().nth_back(round % 7).copied();
            for nonce in fresh.into_iter().chain(earlier) {
                let taken =
                    self.race(&Appraise { nonce, bound: None, evidence: Vec::new(), simulator_roots: Vec::new() });
                *self.seen.lock().unwrap().nonces.entry(nonce).or_default() += taken;
            }
            let name = format!("other-{round}");
            if RUNTIME.block_on(client.call(&RevokeAgent { name: name.clone() })).is_ok() {
                self.seen.lock().unwrap().revoked_agents.insert(name.clone());
            }
            self.race(&ReinstateAgent { name });
            std::thread::sleep(Duration::from_millis(50));
        }
    }
}

#[test]
fn no_kill_loses_an_entry_spends_anything_twice_or_lets_anything_out_unlogged() {
    let kills: usize = std::env::var("CLOISTER_SOAK_KILLS").map_or(5, |kills| kills.parse().unwrap());
    let mut shared = Shared::new();
    let verifiers = [shared.verifier(&[]), shared.verifier(&[])];
    let (mut owners, token) =
        (verifiers.each_ref().map(|it| Owner::at(it, "acme")), verifiers[0].caller("acme", "owner").token);
    let (is_over, runs, seen) = Default::default();
    let fleet = Fleet { verifiers: verifiers.into(), hosts: [host(), host()].into(), token, is_over, runs, seen };
    let received = || owners.iter().map(|owner| owner.scene.insurer.received().len()).sum::<usize>();
    std::thread::scope(|scope| {
        let (fleet, _end) = (&fleet, End(&fleet.is_over));
        (0..).zip(&owners).for_each(|(verifier, owner)| drop(scope.spawn(move || fleet.run_agents(owner, verifier))));
        scope.spawn(|| fleet.make_calls());
        for kill in 0..kills {
            let before = received();
            eventually("data left again", || received() > before + kill % 4);
            std::thread::sleep(Duration::from_millis(kill as u64 * 37 % 90));
            match kill % 5 {
                which @ (0 | 3) => {
                    let mut verifiers = fleet.verifiers.write().unwrap();
                    verifiers[which % 2].restart(&OPTIONS);
                }
                which @ (1 | 4) => {
                    let new = host();
                    drop(std::mem::replace(&mut fleet.hosts.write().unwrap()[which % 2], new).take_process());
                }
                _ => shared.postgres.crash(|| {}),
            }
        }
        let sealed = || fleet.seen.lock().unwrap().sealed_runs.len();
        let before = sealed();
        eventually("whole runs went through again", || sealed() > before + 1);
    });

    let (verifier, seen) = (&fleet.verifiers.read().unwrap()[0], fleet.seen.lock().unwrap());
    owners[0].variables =
        verifier.variables(&verifier.holder(&fleet.token)).map(|(name, it)| (name, it.to_owned())).into();
    owners[0].does("audit export bundle").ok();
    let (report, bundle) = (
        owners[0].does("audit verify bundle --simulate --json").json(),
        std::fs::read_to_string(owners[0].scene.path("bundle")).unwrap(),
    );
    let runs: BTreeMap<_, _> =
        report["runs"].as_array().unwrap().iter().map(|run| (run["purpose"].as_str().unwrap(), run)).collect();
    assert!(
        seen.sealed_runs.iter().all(|name| runs[&**name]["sealed"] == true)
            && runs.values().any(|run| run["sealed"] == false)
    );
    assert!(seen.revoked_agents.iter().all(|name| bundle.contains(&format!(r#""agent_revoked":"{name}""#))));
    for taken in [&seen.nonces, &seen.answers] {
        assert_eq!(taken.values().max(), Some(&1));
    }
    let answered = |id: &Digest| bundle.matches(&format!(r#"{{"question":"{id}","approved""#)).count();
    assert!(seen.answers.iter().all(|(id, taken)| (*taken..=1).contains(&answered(id))));

    let mut arrived = BTreeMap::<_, u64>::new();
    for (party, mock) in
        owners.iter().flat_map(|it| [("insurer", &it.scene.insurer), ("analytics", &it.scene.analytics)])
    {
        mock.bodies()
            .into_iter()
            .filter(|run| !run.is_empty())
            .for_each(|run| *arrived.entry((run, party)).or_default() += 1);
    }
    for ((run, party), arrived) in &arrived {
        let logged = runs[&**run]["disclosures"].as_array().unwrap().iter().filter(|it| it["party"] == *party);
        assert!(*arrived <= logged.map(|it: &Value| it["requests"].as_u64().unwrap()).sum(), "{run} to {party}");
    }
    let to_analytics: u64 =
        arrived.iter().filter(|((_, party), _)| *party == "analytics").map(|(_, count)| count).sum();
    assert!((1..=seen.answers.keys().map(answered).sum::<usize>() as u64).contains(&to_analytics));
    eprintln!(
        "{kills} kills: {} entries, {} runs of which {} whole, {} requests, {} approvals, {} challenges",
        report["entries"],
        runs.len(),
        seen.sealed_runs.len(),
        arrived.values().sum::<u64>(),
        seen.answers.len(),
        seen.nonces.len(),
    );
}
