//! Challenge and response with a served verifier, and what becomes of its verdicts.

use std::fs;
use std::time::SystemTime;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use cloister_attestation::simulate::Launch;
use cloister_attestation::{Assurance, Measurement, Policy, Timestamp};
use cloister_identity::{Blob, Digest};
use cloister_verifier::api::*;
use serde_json::Value;

use crate::impostors::PROCESSOR;
use crate::support::{Caller, RUNTIME, ServedVerifier, cloister, eventually, finish, reply};

const IMAGE: Measurement = Measurement::Snp([1; 48]);

fn trusting(measurement: Measurement) -> AddReference {
    AddReference { measurement, note: String::new(), expires: None }
}

fn start() -> (ServedVerifier, Caller) {
    let verifier = ServedVerifier::start(&["--simulate"]);
    let owner = verifier.caller("acme", "owner");
    owner.ok(&trusting(IMAGE));
    (verifier, owner)
}

fn answer(challenge: &Challenge, launch: Launch) -> Appraise {
    let bound = Some(Digest::of(b"a public key"));
    let evidence = PROCESSOR.attest(&launch, &challenge.report_data(bound)).unwrap().into_iter().map(Blob).collect();
    Appraise {
        nonce: challenge.nonce,
        bound,
        evidence,
        simulator_roots: vec![PROCESSOR.root(launch.measurement.tee())],
    }
}

fn fresh(owner: &Caller, launch: Launch) -> Appraise {
    answer(&owner.ok(&NewChallenge { seconds: None }), launch)
}

/// `accepted` or the refusal's code. The token must say the same, and so must a repeat.
#[track_caller]
fn verdict(owner: &Caller, call: &Appraise) -> String {
    let Appraised { verdict, jwt, .. } = owner.ok(call);
    let claims = BASE64_URL_SAFE_NO_PAD.decode(jwt.split('.').nth(1).unwrap()).unwrap();
    let cpu = serde_json::from_slice::<Value>(&claims).unwrap()["submods"]["cpu0"].take();
    assert_eq!(cpu["ear_status"], if verdict.outcome.accepted { "warning" } else { "contraindicated" });
    assert!(owner.ok(&Repeat { id: verdict.id }).same);
    verdict.outcome.reason.map_or("accepted".into(), |reason| reason.code)
}

#[test]
fn a_challenge_is_good_once_and_only_until_it_expires() {
    let (mut verifier, owner) = start();
    let call = fresh(&owner, Launch::new(IMAGE));
    for position in [7, 8, 31] {
        let mut altered = call.clone();
        altered.nonce.0[position] ^= 1;
        assert_eq!(owner.refusal(&altered), "unknown_challenge");
    }
    let racers = (0..16).map(|_| (owner.client.clone(), call.clone()));
    let racers: Vec<_> = racers.map(|(client, call)| RUNTIME.spawn(async move { client.call(&call).await })).collect();
    assert_eq!(racers.into_iter().filter_map(|racer| RUNTIME.block_on(racer).unwrap().ok()).count(), 1);
    verifier.restart(&["--simulate"]);
    let owner = verifier.holder(&owner.token);
    assert_eq!(owner.refusal(&call), "challenge_used");

    let brief = owner.ok(&NewChallenge { seconds: Some(1) });
    eventually("it expired", || Timestamp::from(SystemTime::now()) >= brief.expires);
    assert_eq!(owner.refusal(&answer(&brief, Launch::new(IMAGE))), "challenge_expired");
    assert_eq!(owner.refusal(&NewChallenge { seconds: Some(301) }), "bad_request");
    assert_eq!(owner.ok(&ListVerdicts { before: None, limit: None }).len(), 1);
}

#[test]
fn each_flaw_in_an_answer_gets_its_own_refusal() {
    let (mut verifier, owner) = start();
    let spoiled = |spoil: &dyn Fn(&mut Appraise)| {
        let mut call = fresh(&owner, Launch::new(IMAGE));
        spoil(&mut call);
        call
    };
    assert_eq!(verdict(&owner, &spoiled(&|_| {})), "accepted");
    assert_eq!(verdict(&owner, &spoiled(&|call| call.bound = None)), "report_data_mismatch");
    assert_eq!(verdict(&owner, &spoiled(&|call| call.evidence = spoiled(&|_| {}).evidence)), "report_data_mismatch");
    assert_eq!(verdict(&owner, &spoiled(&|call| call.evidence[0].0[0x90] ^= 1)), "bad_report_signature");
    assert_eq!(verdict(&owner, &spoiled(&|call| call.simulator_roots.clear())), "untrusted_root");
    assert_eq!(verdict(&owner, &fresh(&owner, Launch::new(IMAGE).with_debug(true))), "debug_enabled");
    assert_eq!(verdict(&owner, &fresh(&owner, Launch::new(Measurement::Snp([2; 48])))), "unknown_measurement");
    assert_eq!(owner.refusal(&spoiled(&|call| call.simulator_roots = call.simulator_roots.repeat(17))), "bad_request");
    assert_eq!(owner.refusal(&spoiled(&|call| call.evidence.resize(129, Blob(Vec::new())))), "bad_request");

    let call = spoiled(&|_| {});
    verifier.restart(&[]);
    assert_eq!(verifier.holder(&owner.token).refusal(&call), "simulation_not_allowed");
}

#[test]
fn a_reference_value_can_expire_and_come_back_but_a_revoked_one_outweighs_all() {
    let (_verifier, owner) = start();
    let judged = |measurement| verdict(&owner, &fresh(&owner, Launch::new(measurement)));
    owner.ok(&ExpireReference { measurement: IMAGE, at: Some(Timestamp::from(SystemTime::now()).plus(3600)) });
    assert_eq!(judged(IMAGE), "accepted");
    owner.ok(&ExpireReference { measurement: IMAGE, at: None });
    assert_eq!(judged(IMAGE), "reference_expired");
    owner.ok(&trusting(IMAGE));
    assert_eq!(judged(IMAGE), "accepted");
    owner.ok(&RevokeReference { measurement: IMAGE });
    assert_eq!([judged(IMAGE), owner.refusal(&trusting(IMAGE))], ["reference_revoked"; 2]);

    let td =
        |kernel: Option<u8>| Measurement::Tdx { mrtd: [1; 48], rtmrs: [None, kernel.map(|it| [it; 48]), None, None] };
    owner.ok(&trusting(td(None)));
    owner.ok(&RevokeReference { measurement: td(Some(2)) });
    assert_eq!([judged(td(Some(2))), judged(td(Some(3)))], ["reference_revoked", "accepted"]);
}

#[test]
fn a_verdict_repeats_after_its_policy_and_reference_have_changed_but_not_after_an_edit() {
    let (verifier, owner) = start();
    let command =
        |arguments: &[&str]| finish(cloister(&verifier.path("owner")).args(arguments).envs(verifier.variables(&owner)));
    owner.ok(&SetPolicy { policy: Some(Policy::from_toml("allow_debug = true").unwrap()) });
    let call = fresh(&owner, Launch::new(IMAGE).with_debug(true));
    assert_eq!(verdict(&owner, &call), "accepted");
    command(&["verifier", "policy", "reset"]).ok();
    assert_eq!(verdict(&owner, &fresh(&owner, Launch::new(IMAGE).with_debug(true))), "debug_enabled");
    command(&["reference", "revoke", "--measurement", &IMAGE.to_string()]).ok();

    let (id, newest) = (call.nonce.to_string(), owner.ok(&ListVerdicts { before: None, limit: Some(1) }));
    let older = command(&["verdict", "list", "--before", &newest[0].id.to_string()]).ok();
    assert!(
        older.starts_with(&id) && older.ends_with("accepted, simulated\n") && older.lines().count() == 1,
        "{older}"
    );
    assert!(command(&["verdict", "repeat", &id]).ok().contains("The same as"));
    let record = owner.ok(&GetVerdict { id: call.nonce });
    assert_eq!((record.evidence, record.policies[0].to_toml().contains("allow_debug = true")), (call.evidence, true));

    verifier
        .database()
        .execute("UPDATE verdicts SET summary = json_set(summary, '$.assurance', 'hardware')", [])
        .unwrap();
    assert_eq!(command(&["verdict", "repeat", &id]).status, 1);
    verifier.database().execute("UPDATE blobs SET bytes = x'00' WHERE length(bytes) = 1184", []).unwrap();
    command(&["verdict", "repeat", &id]).fails(2, &["changed by something else"]);
}

#[test]
fn a_bare_report_gets_its_certificates_and_its_verdict_repeats_without_them() {
    let (mut verifier, owner) = start();
    let milan = cloister_samples::milan();
    let bare = |owner: &Caller| Appraise {
        nonce: owner.ok(&NewChallenge { seconds: None }).nonce,
        bound: None,
        evidence: vec![Blob(milan.files["report.bin"].clone())],
        simulator_roots: Vec::new(),
    };
    let reason = owner.ok(&bare(&owner)).verdict.outcome.reason.unwrap();
    assert!(reason.code == "missing_certificate" && reason.message.contains("status 404"), "{reason:?}");

    let files = milan.files.clone();
    verifier.vendors.answer(move |asked| match asked.target.strip_prefix("/vcek/v1/Milan/") {
        Some("cert_chain") => reply(200, &[], files["chain.pem"].clone()),
        Some(chip) if chip.contains("blSPL") => reply(200, &[], files["vek.der"].clone()),
        _ => reply(404, &[], ""),
    });
    verifier.restart(&[]);
    let owner = verifier.holder(&owner.token);
    // A recorded report is genuine, and cannot answer a new challenge.
    owner.ok(&trusting(owner.ok(&bare(&owner)).verdict.outcome.measurement.unwrap()));
    let verdict = owner.ok(&bare(&owner)).verdict;
    assert_eq!(
        (verdict.outcome.assurance, &verdict.outcome.reason.unwrap().code[..]),
        (Some(Assurance::Hardware), "report_data_mismatch")
    );

    fs::remove_dir_all(verifier.path("cache")).unwrap();
    verifier.restart(&["--offline"]);
    let (owner, asked) = (verifier.holder(&owner.token), verifier.vendors.connections());
    assert!(owner.ok(&Repeat { id: verdict.id }).same);
    assert_eq!(owner.ok(&bare(&owner)).verdict.outcome.assurance, None);
    assert_eq!(verifier.vendors.connections(), asked);
}

#[test]
fn a_dry_run_names_the_hosts_that_a_new_floor_would_refuse_and_changes_nothing() {
    let (verifier, owner) = start();
    let td = Measurement::Tdx { mrtd: [1; 48], rtmrs: [None; 4] };
    owner.ok(&trusting(td));
    let [amd, intel] = [IMAGE, td].map(|it| owner.ok(&fresh(&owner, Launch::new(it))).verdict.outcome.host.unwrap());
    let floor = "[[snp.floors]]\nname = 'Genoa'\ncpuid = { family = 0x19, model = 0x11, stepping = 1 }\n\
        tcb = { bootloader = 11 }\nmitigations = 0\nas_of = '2027-01'\nsource = 'a new bulletin'";
    fs::write(verifier.path("floor.toml"), floor).unwrap();
    let policy = |arguments: &[&str]| {
        finish(verifier.operator(&["verifier", "policy"]).args(arguments).envs(verifier.variables(&owner)))
    };

    assert_eq!(policy(&["dry-run"]).ok(), format!("accepted  {amd}\naccepted  {intel}\n"));
    let tried = policy(&["dry-run", "floor.toml"]);
    tried.fails(1, &["1 of 2 known hosts"]);
    assert!(tried.stdout.starts_with(&format!("refused   {amd}  tcb_below_floor")), "{tried:#?}");
    assert_eq!(owner.ok(&ListVerdicts { before: None, limit: None }).len(), 2);
    assert!(verifier.caller("other", "owner").ok(&DryRun { policy: None }).is_empty());
    assert_eq!(verdict(&owner, &fresh(&owner, Launch::new(IMAGE))), "accepted");
    policy(&["set", "floor.toml"]).ok();
    assert_eq!(verdict(&owner, &fresh(&owner, Launch::new(IMAGE))), "tcb_below_floor");
    assert_eq!(Policy::from_toml(policy(&["show"]).ok()).unwrap(), Policy::from_toml(floor).unwrap());
}

#[test]
fn a_copy_of_the_database_is_not_served_without_its_master_key() {
    let (mut verifier, owner) = start();
    let published = |owner: &Caller| owner.ok(&GetResultKeys { owner: "acme".into() }).keys.len();
    assert_eq!(verdict(&owner, &fresh(&owner, Launch::new(IMAGE))), "accepted");
    owner.ok(&RotateResultKey { withdraw: false });
    assert_eq!(published(&owner), 2);
    owner.ok(&RotateResultKey { withdraw: true });
    assert_eq!(published(&owner), 1);

    fs::rename(verifier.path("home/master.key"), verifier.path("kept.key")).unwrap();
    finish(&mut verifier.operator(&["verifier", "serve", "--listen=127.0.0.1:0"])).fails(2, &["another master key"]);
    verifier.restart(&["--simulate", "--master-key=kept.key"]);
    let owner = verifier.holder(&owner.token);
    assert_eq!(verdict(&owner, &fresh(&owner, Launch::new(IMAGE))), "accepted");
}
