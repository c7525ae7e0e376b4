//! Grants that the verifier keeps.

use std::time::Duration;

use crate::streams::{SOCKET, websocket_party};
use crate::support::{Owner, ServedVerifier, eventually, holds};

const SEND: &str = "print(verdict(ANALYTICS, read()))";
const SEND_TWICE: &str = "print(verdict(ANALYTICS, read()), verdict(ANALYTICS, read()))";

fn add(owner: &Owner, options: &str) -> String {
    owner.does(&format!("grant add customer.record --to analytics {options}")).ok()
}

#[test]
fn a_grant_that_is_expired_revoked_or_for_another_purpose_lets_nothing_out() {
    let owner = Owner::at_home();
    add(&owner, "--expires 3s");
    add(&owner, "--purpose marketing");
    let revoked = add(&owner, "");
    owner.does(&format!("grant revoke {revoked}")).ok();
    eventually("the grant expired", || {
        std::thread::sleep(Duration::from_millis(500));
        owner.does("grant list").ok().contains("expired")
    });
    assert_eq!((owner.run(SEND).ok(), owner.scene.analytics.connections()), ("no grant\n".into(), 0));
    assert_eq!(owner.does("grant list").ok().lines().count(), 2);

    add(&owner, "--expires 1h --purpose claims");
    assert_eq!(owner.run(SEND).ok(), "200\n");
    assert_eq!(owner.scene.analytics.bodies(), [owner.scene.record.as_str()]);
    assert_eq!(owner.scene.audit()["runs"].as_array().unwrap().len(), 2);
}

#[test]
fn uses_and_scope_are_spent_across_runs() {
    let owner = Owner::at_home();
    add(&owner, "--uses 3");
    assert_eq!([owner.run(SEND_TWICE).ok(), owner.run(SEND_TWICE).ok()], ["200 200\n", "200 no grant\n"]);
    assert!(owner.does("grant list").ok().ends_with("uses limited to 3 (3 used)\n"));
    add(&owner, "--scope task");
    assert_eq!([owner.run(SEND_TWICE).ok(), owner.run(SEND).ok()], ["200 200\n", "no grant\n"]);
    add(&owner, "--scope once");
    assert_eq!(owner.run(SEND_TWICE).ok(), "200 no grant\n");
    assert_eq!(owner.scene.analytics.received().len(), 6);
}

#[test]
fn a_denial_added_during_a_run_holds_from_the_next_lease() {
    let (owner, agent) = (Owner::at_home(), "pause(); print(verdict(INSURER, read()))");
    let deny =
        |tag: &str| drop(owner.does(&format!("grant add {tag} --to {} --effect deny", owner.scene.insurer.url)).ok());
    assert_eq!(owner.run_around(agent, || deny("other.*")).ok(), "200\n");
    assert_eq!(owner.run_around(agent, || deny("customer.*")).ok(), "denied by a grant\n");
    assert_eq!(owner.scene.insurer.bodies(), [owner.scene.record.as_str()]);
    assert!(owner.does("policy explain").ok().contains("no allowance beats the stored grant"));
}

#[test]
fn a_denial_ends_an_open_websocket_once_the_run_has_heard_of_it() {
    // The opening of any lease brings the news.
    let agent = format!(
        "{SOCKET}record = read(); _, stream = connect(INSURER); pause(); call(STRANGER); print(len(echo(stream, record)))"
    );
    for (tag, is_sent) in [("other", true), ("customer.record", false)] {
        let (mut owner, (url, heard)) = (Owner::at_home(), websocket_party());
        owner.scene.insurer.url = url;
        let other = "[parties.other]\nurl = '$STRANGER'\nca = 'ca.pem'";
        owner.scene.parties("allow.'*' = ['caller', 'insurer', 'analytics', 'other']", "", other);
        owner.run_around(&agent, || drop(owner.does(&format!("grant add {tag} --to insurer --effect deny")).ok())).ok();
        assert_eq!(holds(&*heard.lock().unwrap(), &owner.scene.record), is_sent);
    }
}

#[test]
fn output_that_began_before_a_read_spends_a_use() {
    let owner = Owner::at_home();
    owner.scene.parties("", "", "");
    owner.does("grant add customer.record --to caller --uses 1").ok();
    let agent = "import time; print('begun', flush=True); time.sleep(1); os.write(1, read().encode())";
    assert_eq!([(); 2].map(|()| holds(owner.run(agent).stdout, &owner.scene.record)), [true, false]);
}

#[test]
fn only_an_owners_enrolled_key_grants_and_nonsense_is_refused() {
    let (verifier, add) = (ServedVerifier::start(&[]), "grant add a --to b");
    Owner::in_role(&verifier, "acme", "approver").does(add).fails(2, &["approver role may not"]);
    let owner = Owner::in_role(&verifier, "acme", "owner");
    owner.does(add).fails(2, &["not enrolled"]);
    let key = owner.does("key enrol").ok();
    for (options, message) in [
        ("--expires 2020-01-01", "in the past"),
        ("--uses 0", "at least 1"),
        ("--effect deny --uses 2", "only a grant that allows"),
        ("--effect ask --to caller", "cannot be shown"),
    ] {
        owner.does(&format!("{add} {options}")).fails(2, &[message]);
    }
    owner.does(add).ok();
    let grants = owner.does("grant list --json").json();
    assert!(grants.as_array().unwrap().len() == 1 && grants[0]["issuer"] == key.trim(), "{grants}");
}
