//! A peer in the log is attested again, and held to the policy of the run that met it.

use cloister_identity::Did;

use super::*;
use crate::Acquaintance;

/// A run's log, in which it has met a peer. Its policy's table for that peer is changed by `spoil`.
fn having_met(spoil: impl FnOnce(String) -> String) -> (Log, Did) {
    let theirs = Log::launched();
    let Event::Claim { claimed, sandbox: attester } = &theirs.events[2] else { unreachable!() };
    let (owner, workload) = (claimed.claim.alleged_signer(), Outline::of(&claimed.workload).digest());
    let table = format!(
        "[peers.inn]\nowner = '{owner}'\nimages = ['{MEASUREMENT}']\nworkloads = ['{workload}']\nassurance = 'simulated'"
    );
    let policy =
        cloister_policies::source::parse(format!("{POLICY}\n{}", spoil(table)).as_bytes(), &|_| unreachable!());
    let mut log = Log::launched_under(policy.unwrap(), |_| {}, |_| {});

    let Event::Launch(launch) = &theirs.events[1] else { unreachable!() };
    let binding = Binding { audience: log.sandbox.did(), attester: *attester, ..launch.binding };
    let evidence = PROCESSOR.attest(&simulate::Launch::new(MEASUREMENT), &binding.report_data().0).unwrap();
    let launch = Launch { binding, evidence: evidence.into_iter().map(Blob).collect(), ..Launch::clone(launch) };
    log.events
        .push(Event::Met(Acquaintance { name: "inn".parse().unwrap(), launch, claim: claimed.claim.clone() }.into()));
    (log, owner)
}

fn with_meeting(edit: impl FnOnce(&mut Acquaintance)) -> Log {
    having_met(|table| table).0.edited(|events| {
        let Some(Event::Met(met)) = events.last_mut() else { unreachable!() };
        edit(met);
    })
}

#[test]
fn a_peer_must_be_one_that_the_policy_names() {
    let (log, owner) = having_met(|table| table);
    assert_eq!(audit(&log.bundle(), None, true).unwrap().runs[0].peers[0].owner, owner);

    let stranger = format!("owner = '{}' #", SigningKey::generate().did());
    let (other_image, other_workload) =
        (format!("snp:{}'] #", "0".repeat(96)), format!("workloads = ['{}'] #", "0".repeat(64)));
    for (from, to) in [
        ("owner =", &*stranger),
        ("snp:", &other_image),
        ("workloads =", &other_workload),
        ("simulated", "hardware"),
        ("inn", "pub"),
    ] {
        let fault = having_met(|table| table.replace(from, to)).0.fault();
        assert_eq!(fault.to_string(), "a run met a peer that its policy does not name", "{from}");
    }
}

#[test]
fn a_peers_evidence_and_claim_are_checked_again() {
    assert_eq!(with_meeting(|met| met.launch.binding.binder = Binder([9; 32])).fault().code(), "bad_evidence");
    let Event::Claim { claimed, .. } = Log::launched().events.remove(2) else { unreachable!() };
    assert_eq!(
        with_meeting(|met| met.claim = claimed.claim).fault().to_string(),
        "a peer's evidence does not bind its claim"
    );
}

#[test]
fn nothing_follows_a_revocation_until_it_is_taken_back() {
    let code = |log: Log| audit(&log.bundle(), None, true).map(drop).map_err(|fault| fault.code());
    let (log, owner) = having_met(|table| table);
    let revoked = log.edited(|events| events.insert(4, Event::AgentRevoked(owner.to_string())));
    assert_eq!(revoked.fault().code(), "used_after_revocation");
    assert_eq!(code(revoked.edited(|events| events.insert(5, Event::AgentReinstated(owner.to_string())))), Ok(()));

    let after = |name: &str| Log::launched().edited(|events| events.push(Event::AgentRevoked(name.into())));
    assert_eq!(code(after("agent").with(lease(0, "customer.*", "insurer"))), Err("used_after_revocation"));
    assert_eq!(code(after("another").with(lease(0, "customer.*", "insurer"))), Ok(()));
}

#[test]
fn a_handover_needs_a_meeting_and_an_own_tag_cannot_pass_for_anothers() {
    let [key, sandbox] = [(); 2].map(|()| SigningKey::generate().did());
    let handed = Log::launched().edited(|events| events.push(Event::HandedOver { key, sandbox, tags: Vec::new() }));
    assert_eq!(handed.fault().code(), "out_of_order");

    let tags = vec![LoggedTag { foreign: true, ..tag("customer.*") }];
    let posing =
        Log::launched().with(record::Event::LeaseOpened(Lease { tags, ..terms(0, "customer.*", "analytics") }));
    assert!(matches!(posing.fault(), Fault::Record(Breach::Undeclared)));
}
