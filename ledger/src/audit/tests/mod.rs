//! Each test starts from a good log and spoils one thing. The verifier's key signs whatever it is given here, so these
//! also show what a dishonest verifier cannot get past an auditor.

use std::sync::LazyLock;

use cloister_attestation::simulate::{self, Processor};
use cloister_attestation::{Assurance, Measurement, Policy, Tee, Timestamp};
use cloister_identity::channel::{Binder, Binding};
use cloister_identity::{Blob, Digest, Hashed, Signed, SigningKey};
use cloister_protocol::outline::Outline;
use cloister_protocol::record::{self, Lease, LoggedParty, LoggedTag, Reason, Record, Usage};
use cloister_protocol::verifier::grant_id;
use cloister_protocol::workload::{Claim, Claimed, Workload};

mod parts;
mod peers;

use super::*;
use crate::bundle::Scope;
use crate::{Breach, Entry, Event, Launch};

const NOW: Timestamp = Timestamp::from_unix(1_790_000_000);
const MEASUREMENT: Measurement = Measurement::Snp([1; 48]);
const BOUND: Usage = Usage { requests: 10, bytes: 1000 };
const POLICY: &str = "[parties.insurer]\nurl = 'https://a.test'\nsecrets = { KEY = 'X-Key' }\n\
    [parties.analytics]\nurl = 'https://b.test'\n[allow]\n'customer.*' = ['insurer']";

static PROCESSOR: LazyLock<Processor> = LazyLock::new(|| Processor::generate(NOW).unwrap());

struct Log {
    verifier: SigningKey,
    sandbox: SigningKey,
    previous: Digest,
    events: Vec<Event>,
}

impl Log {
    fn launched() -> Self {
        Self::launched_with(|_| {}, |_| {})
    }

    fn launched_with(spoil_claim: impl FnOnce(&mut Claim), spoil_binding: impl FnOnce(&mut Binding)) -> Self {
        Self::launched_under(policy(), spoil_claim, spoil_binding)
    }

    fn launched_under(
        policy: cloister_policies::Policy,
        spoil_claim: impl FnOnce(&mut Claim),
        spoil_binding: impl FnOnce(&mut Binding),
    ) -> Self {
        let [owner, verifier, sandbox] = [(); 3].map(|()| SigningKey::generate());
        let workload = Hashed::new(Workload { policy, code: Digest::of(b"code") });
        let mut claim = Claim {
            edition: None,
            as_peer: Outline::of(&workload).digest(),
            simulated: true,
            workload: workload.digest(),
            verifier: verifier.did(),
            sandbox: sandbox.did(),
            binder: Binder([1; 32]),
        };
        spoil_claim(&mut claim);
        let claimed = Box::new(Claimed { claim: Signed::new(claim, &owner), workload });
        let previous = claimed.claim.digest();
        let mut binding = Binding {
            binder: Binder([2; 32]),
            attester: sandbox.did(),
            audience: verifier.did(),
            claim: Some(previous),
        };
        spoil_binding(&mut binding);
        let evidence = PROCESSOR.attest(&guest(&sandbox), &binding.report_data().0).unwrap();
        let launch = Launch {
            binding,
            measurement: MEASUREMENT,
            assurance: Assurance::Simulated,
            root: PROCESSOR.root(Tee::Snp),
            appraisal: Policy::default(),
            evidence: evidence.into_iter().map(Blob).collect(),
        };
        let events = vec![
            Event::Enrolled { key: owner.did() },
            Event::Launch(launch.into()),
            Event::Claim { sandbox: sandbox.did(), claimed },
            Event::Release { sandbox: sandbox.did(), secrets: vec!["KEY".parse().unwrap()] },
        ];
        Self { verifier, sandbox, previous, events }
    }

    fn complete() -> Self {
        let party = LoggedParty::Declared("analytics".parse().unwrap());
        Self::launched()
            .with(lease(0, "customer.*", "insurer"))
            .with(record::Event::Refused { reason: Reason::NoGrant, tag: Some(tag("customer.*")), party, grant: None })
            .with(record::Event::LeaseClosed { lease: 0, used: Usage { requests: 1, bytes: 5 } })
            .with(record::Event::Sealed)
    }

    fn with(mut self, event: record::Event) -> Self {
        let record = Signed::new(Record { previous: self.previous, compartment: 0, event }, &self.sandbox);
        self.previous = record.digest();
        self.events.push(Event::Record(record));
        self
    }

    fn edited(mut self, edit: impl FnOnce(&mut Vec<Event>)) -> Self {
        edit(&mut self.events);
        self
    }

    fn with_launch(self, edit: impl FnOnce(&mut Launch)) -> Self {
        self.edited(|events| {
            if let Event::Launch(launch) = &mut events[1] {
                edit(launch)
            }
        })
    }

    fn bundle(&self) -> Vec<u8> {
        let ((mut writer, mut text), mut tree) =
            (bundle::Writer::start(self.verifier.did(), "acme", Scope::Whole), Tree::default());
        for event in &self.events {
            let line = Entry { time: NOW, event: event.clone() }.to_line();
            tree.push(line.as_bytes());
            text += &writer.entry(&line);
        }
        (text + &writer.finish(Checkpoint::sign(&tree, "acme", &self.verifier), &self.verifier)).into_bytes()
    }

    fn fault(&self) -> Fault {
        audit(&self.bundle(), None, true).unwrap_err()
    }
}

fn guest(sandbox: &SigningKey) -> simulate::Launch {
    let mut launch = simulate::Launch::new(MEASUREMENT);
    launch.report_id = *sandbox.did().public_key();
    launch
}

fn tag(pattern: &str) -> LoggedTag {
    LoggedTag { declared: Some(pattern.parse().unwrap()), pseudonym: None, subject: None, foreign: false }
}

fn lease(lease: u64, pattern: &str, party: &str) -> record::Event {
    record::Event::LeaseOpened(terms(lease, pattern, party))
}

fn terms(number: u64, pattern: &str, party: &str) -> Lease {
    let (tags, party, grants) = (vec![tag(pattern)], party.parse().unwrap(), vec![grant_id(&policy().grants()[0])]);
    Lease { number, tags, party, onward: Vec::new(), grants, approval: None, bound: BOUND, seconds: 60 }
}

fn policy() -> cloister_policies::Policy {
    cloister_policies::source::parse(POLICY.as_bytes(), &|_| unreachable!()).unwrap()
}

fn audit(bundle: &[u8], trust: Option<Trust>, simulate: bool) -> Result<Report, Fault> {
    let mut lines = bundle.split_inclusive(|byte| *byte == b'\n');
    let auditor = Auditor::new(lines.next().unwrap_or_default(), trust, simulate);
    auditor
        .and_then(|auditor| lines.try_fold(auditor, Auditor::line))
        .and_then(Auditor::finish)
        .map_err(|found| found.fault)
}

#[test]
fn a_good_log_is_added_up_and_needs_simulate() {
    let bundle = Log::complete().bundle();
    let report = audit(&bundle, None, true).unwrap();
    assert!(!report.anchored);
    assert_eq!(report.assumed.len(), 3);
    let activity = &report.runs[0].activity;
    assert!(activity.sealed && activity.disclosures[0].exact);
    assert_eq!((activity.disclosures[0].usage, activity.refusals[0].count), (Usage { requests: 1, bytes: 5 }, 1));
    assert!(matches!(audit(&bundle, None, false), Err(Fault::Simulated)));
}

#[test]
fn a_lease_that_was_never_closed_counts_as_fully_used() {
    let report = audit(&Log::launched().with(lease(0, "customer.*", "insurer")).bundle(), None, true).unwrap();
    let activity = &report.runs[0].activity;
    assert!(!activity.sealed && !activity.disclosures[0].exact);
    assert_eq!(activity.disclosures[0].usage, BOUND);
}

#[test]
fn no_byte_can_change_go_or_be_added() {
    let small = Log::launched().edited(|events| events.truncate(1)).bundle();
    let whole = Log::complete().bundle();
    for (bundle, step) in [(small, 1), (whole, 101)] {
        assert!(audit(&bundle, None, true).is_ok());
        for at in (0..bundle.len()).step_by(step) {
            let (before, byte, after) = (&bundle[..at], bundle[at], &bundle[at + 1..]);
            for middle in [&[byte ^ 1][..], &[byte ^ 0x20], &[], &[b' ', byte]] {
                assert!(audit(&[before, middle, after].concat(), None, true).is_err(), "byte {at} became {middle:?}");
            }
            assert!(audit(before, None, true).is_err(), "cut at {at}");
        }
        assert!(matches!(audit(&[&bundle[..], b"\n"].concat(), None, true), Err(Fault::Changed)));
    }
}

#[test]
fn a_newer_format_is_named_as_such() {
    assert!(matches!(audit(b"{\"cloister_bundle\":2,\"new\":1}\n", None, true), Err(Fault::NewerVersion(2))));
}

#[test]
fn records_that_break_the_rules_are_found() {
    let open = || Log::launched().with(lease(0, "customer.*", "insurer"));
    let closed = |lease, requests| record::Event::LeaseClosed { lease, used: Usage { requests, bytes: 0 } };
    let tags =
        vec![LoggedTag { declared: None, pseudonym: Some(record::Pseudonym([0; 16])), subject: None, foreign: false }];
    let unnamed = record::Event::LeaseOpened(Lease { tags, ..terms(0, "customer.*", "insurer") });
    let declassified = record::Event::Declassified { tags: vec![tag("customer.*")], millibits: 1 };
    for (log, expected) in [
        (Log::launched().with(lease(0, "customer.*", "analytics")), "lets customer.* go to analytics"),
        (Log::launched().with(declassified), "was declassified"),
        (Log::launched().with(unnamed), "which the policy does not allow"),
        (Log::launched().with(lease(0, "customer.alice", "insurer")), "does not declare"),
        (Log::launched().with(lease(0, "customer.*", "stranger")), "does not declare"),
        (
            Log::launched().with(record::Event::Read { tag: tag("alice"), from: record::Source::Vault }),
            "does not declare",
        ),
        (open().with(lease(0, "customer.*", "insurer")), "out of turn"),
        (open().with(closed(1, 0)), "out of turn"),
        (open().with(closed(0, 11)), "more was sent"),
        (Log::complete().with(record::Event::Sealed), "follows the run's seal"),
        (Log::complete().edited(|events| drop(events.remove(5))), "does not follow"),
        (Log::complete().edited(|events| events.swap(5, 6)), "does not follow"),
    ] {
        let fault = log.fault();
        assert!(matches!(fault, Fault::Record(_)) && fault.to_string().contains(expected), "{fault}, not {expected}");
    }
}

#[test]
fn a_record_that_the_sandbox_did_not_sign_is_found() {
    let log = Log::complete().edited(|events| {
        let json = serde_json::to_string(&events[6]).unwrap().replace("\"bytes\":5", "\"bytes\":0");
        events[6] = serde_json::from_str(&json).unwrap();
    });
    assert!(matches!(log.fault(), Fault::Record(Breach::Signature)));
}

#[test]
fn a_lease_can_cite_only_a_stored_grant_that_stands() {
    let (grant, stranger) = (Digest::of(b"grant"), SigningKey::generate().did());
    let verdict = |before: &dyn Fn(cloister_identity::Did) -> Vec<Event>| {
        let log = Log::launched().edited(|events| {
            let Event::Enrolled { key } = events[0] else { unreachable!() };
            events.extend(before(key));
        });
        let lease = Lease { grants: vec![grant], ..terms(0, "customer.*", "analytics") };
        audit(&log.with(record::Event::LeaseOpened(lease)).bundle(), None, true).map(drop).map_err(|fault| fault.code())
    };
    let granted = |effect: &str, issuer| Event::Granted { grant, effect: effect.parse().unwrap(), issuer };
    assert_eq!(verdict(&|owner| vec![granted("allow", owner)]), Ok(()));
    for spoiled in [
        verdict(&|_| vec![]),
        verdict(&|_| vec![granted("allow", stranger)]),
        verdict(&|owner| vec![granted("ask", owner)]),
        verdict(&|owner| vec![granted("allow", owner), Event::GrantRevoked { grant }]),
    ] {
        assert_eq!(spoiled, Err("unfounded_lease"));
    }
}

#[test]
fn an_approval_is_good_for_one_request() {
    let (question, one) = (Digest::of(b"question"), Usage { requests: 1, ..BOUND });
    let answered = |approved| {
        let answer = Signed::new(cloister_protocol::approval::Answer { question, approved }, &SigningKey::generate());
        let asked = record::Event::Asked { question, tags: Vec::new(), party: "insurer".parse().unwrap() };
        Log::launched().with(asked).edited(|events| events.push(Event::Answered(answer)))
    };
    let lease = |number, bound| {
        record::Event::LeaseOpened(Lease { approval: Some(question), bound, ..terms(number, "customer.*", "insurer") })
    };
    assert!(audit(&answered(true).with(lease(0, one)).bundle(), None, true).is_ok());
    assert!(matches!(answered(false).with(lease(0, one)).fault(), Fault::Unfounded));
    assert!(matches!(answered(true).with(lease(0, BOUND)).fault(), Fault::Record(Breach::Unapproved(0))));
    assert!(matches!(
        answered(true).with(lease(0, one)).with(lease(1, one)).fault(),
        Fault::Record(Breach::Unapproved(1))
    ));
}

#[test]
fn a_launch_is_attested_again() {
    for log in [
        Log::launched().with_launch(|launch| launch.measurement = Measurement::Snp([2; 48])),
        Log::launched().with_launch(|launch| launch.binding.binder = Binder([3; 32])),
        Log::launched().with_launch(|launch| launch.evidence[0].0[0x90] ^= 1),
        Log::launched().with_launch(|launch| launch.assurance = Assurance::Hardware),
    ] {
        assert!(matches!(log.fault(), Fault::Evidence(_)));
    }
}

#[test]
fn a_claim_must_tie_owner_workload_sandbox_and_verifier() {
    let stranger = SigningKey::generate().did();
    let other_secret = |events: &mut Vec<Event>| {
        if let Event::Release { secrets, .. } = &mut events[3] {
            secrets.push("OTHER".parse().unwrap());
        }
    };
    for (log, expected) in [
        (Log::launched().edited(|events| drop(events.remove(0))), "had not enrolled"),
        (Log::launched_with(|claim| claim.sandbox = stranger, |_| {}), "another sandbox"),
        (Log::launched_with(|claim| claim.workload = Digest::of(b""), |_| {}), "another workload"),
        (Log::launched_with(|claim| claim.verifier = stranger, |_| {}), "another verifier"),
        (Log::launched_with(|_| {}, |binding| binding.audience = stranger), "another verifier"),
        (Log::launched_with(|_| {}, |binding| binding.claim = None), "does not bind"),
        (Log::launched().edited(other_secret), "does not name"),
    ] {
        let fault = log.fault();
        assert!(matches!(&fault, Fault::Claim(why) if why.contains(expected)), "{fault}, not {expected}");
    }
}

#[test]
fn a_run_starts_once_and_in_order() {
    for removed in 1..=3 {
        assert!(matches!(Log::complete().edited(|events| drop(events.remove(removed))).fault(), Fault::Order));
    }
    assert!(matches!(Log::launched().edited(|events| events.truncate(3)).fault(), Fault::Order));
    assert!(matches!(Log::launched().edited(|events| events.extend_from_within(1..4)).fault(), Fault::Order));
}

#[test]
fn pins_anchor_a_log_and_find_a_fork() {
    let log = Log::launched().with(lease(0, "customer.*", "insurer"));
    let trust = audit(&log.bundle(), None, true).unwrap().trust();
    let with = |log: &Log, trust: &Trust| audit(&log.bundle(), Some(trust.clone()), true);

    let longer = log.with(record::Event::Sealed);
    let report = with(&longer, &trust).unwrap();
    assert!(report.anchored && report.assumed.is_empty());
    let other_image = Trust { measurements: Some(vec![Measurement::Snp([2; 48])]), ..trust.clone() };
    assert!(matches!(with(&longer, &other_image), Err(Fault::UnpinnedMeasurement(_))));
    assert!(matches!(
        with(&longer, &Trust { checkpoint: Some("x".into()), ..trust.clone() }),
        Err(Fault::BadPinnedCheckpoint)
    ));
    assert!(matches!(with(&Log::complete(), &trust), Err(Fault::OtherVerifier(_))));

    let shorter = longer.edited(|events| events.truncate(4));
    assert!(matches!(with(&shorter, &trust), Err(Fault::Forked)));
    let rewritten = shorter.edited(|events| events.extend_from_within(..1));
    assert!(matches!(with(&rewritten, &trust), Err(Fault::Forked)));
}

#[test]
fn a_revocation_ends_launches_and_leases_and_a_retirement_only_launches() {
    let faults = |event: fn(cloister_identity::Did) -> Event| {
        // Before the launch, before the lease opens, and before it closes.
        [1, 4, 5].map(|position| {
            let log = Log::complete().edited(|events| {
                let Event::Enrolled { key } = events[0] else { unreachable!() };
                events.insert(position, event(key));
            });
            audit(&log.bundle(), None, true).err().map(|fault| fault.code())
        })
    };
    let revoked = Some("used_after_revocation");
    assert_eq!(faults(|key| Event::KeyRetired { key }), [revoked, None, None]);
    assert_eq!(faults(|key| Event::KeyRevoked { key }), [revoked, revoked, None]);
    assert_eq!(faults(|_| Event::ReferenceRevoked(MEASUREMENT.into())), [revoked, revoked, None]);
    assert_eq!(faults(|_| Event::KeyRevoked { key: SigningKey::generate().did() }), [None; 3]);
    assert_eq!(faults(|_| Event::ReferenceRevoked(Measurement::Snp([2; 48]).into())), [None; 3]);
}

#[test]
fn a_revoked_key_is_not_enrolled_again() {
    let log = Log::complete().edited(|events| {
        let Event::Enrolled { key } = events[0] else { unreachable!() };
        events.extend([Event::KeyRevoked { key }, Event::Enrolled { key }]);
    });
    assert!(matches!(log.fault(), Fault::Revoked));
}

#[test]
fn a_lax_policy_in_the_log_does_not_get_a_debug_guest_past_the_auditor() {
    let lax = Policy::from_toml("allow_debug = true").unwrap();
    let audit = |is_debug, strictness| {
        let log = Log::complete();
        let guest = guest(&log.sandbox).with_debug(is_debug);
        let log = log.with_launch(|launch| {
            let evidence = PROCESSOR.attest(&guest, &launch.binding.report_data().0).unwrap();
            (launch.appraisal, launch.evidence) = (lax.clone(), evidence.into_iter().map(Blob).collect());
        });
        let bundle = log.bundle();
        let mut lines = bundle.split_inclusive(|byte| *byte == b'\n');
        let auditor = Auditor::new(lines.next().unwrap(), None, true).unwrap().demanding(strictness);
        let report = lines.try_fold(auditor, Auditor::line).and_then(Auditor::finish);
        report.map(|report| report.assumed.concat().contains("strict enough")).map_err(|found| found.fault.code())
    };
    assert_eq!(audit(true, Strictness::PrivateMemory), Err("lax_appraisal"));
    assert_eq!(audit(true, Strictness::Own(Box::default())), Err("lax_appraisal"));
    assert_eq!(audit(true, Strictness::Own(lax.clone().into())), Ok(false));
    assert_eq!([audit(true, Strictness::AsLogged), audit(false, Strictness::PrivateMemory)], [Ok(true); 2]);
}

#[test]
fn another_owners_log_from_the_pinned_verifier_is_refused() {
    let bundle = Log::launched().bundle();
    let report = audit(&bundle, None, true).unwrap();
    assert_eq!(report.unsealed(), 1);
    let trust = |owner: &str| Some(Trust { owner: Some(owner.into()), checkpoint: None, ..report.trust() });
    assert!(audit(&bundle, trust("acme"), true).is_ok());
    assert!(matches!(audit(&bundle, trust("other"), true), Err(Fault::OtherOwner(_))));
}
