//! `cloister peer export` and `add`, and credentials from a third party.

use std::fs;

use serde_json::Value;

use crate::support::Org;

fn outline(org: &Org) -> Value {
    serde_json::from_str::<Value>(&org.export()).unwrap()["workload"].take()
}

#[test]
fn a_file_however_it_was_saved_adds_the_same_table_and_keeps_the_rest() {
    let (guest, hotel) =
        (Org::new("guest", "# a remark\n[allow]\ncard = ['hotel', 'hotel/till']"), Org::new("hotel", ""));
    let (clean, before) = (hotel.export(), fs::read_to_string(guest.scene.path("policy.toml")).unwrap());
    let add = |file: &[u8]| {
        guest.scene.write("policy.toml", &before);
        guest.scene.write("hotel.peer", file);
        let added = guest.does("peer add hotel.peer --policy policy.toml --simulate");
        (added, fs::read_to_string(guest.scene.path("policy.toml")).unwrap())
    };
    let (added, expected) = add(clean.as_bytes());
    assert!(added.stderr.contains(&format!("party     till at {}", hotel.scene.insurer.url)), "{added:?}");
    assert!(expected.starts_with(&before) && expected.contains(&format!("url = \"{}\"", hotel.url())));
    let utf16: Vec<_> = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let one_line = serde_json::from_str::<Value>(&clean).unwrap().to_string();
    for variant in [clean.replace('\n', "\r\n").into_bytes(), format!("\u{feff}{clean}").into(), utf16, one_line.into()]
    {
        assert_eq!(add(&variant).1, expected);
    }

    for (spoiled, why) in [
        (clean.replace("localhost", "localhost.evil.test"), "not as its owner signed"),
        (clean.replace("\"simulated\",", "\"hardware\","), "not as its owner signed"),
        (clean.replacen(&hotel.did(), &guest.did(), 1), "not as its owner signed"),
        (clean.replace("\"cloister_peer\": 1", "\"cloister_peer\": 2"), "format version 2"),
        (clean[..clean.len() / 2].to_owned(), "not a file from `cloister peer export`"),
    ] {
        let (refused, policy) = add(spoiled.as_bytes());
        refused.fails(2, &[why]);
        assert_eq!(policy, before);
    }
}

#[test]
fn adding_needs_the_right_owner_and_a_word_for_simulation() {
    let [guest, hotel, namesake] = ["guest", "hotel", "hotel"].map(|name| Org::new(name, ""));
    guest.scene.write("hotel.peer", hotel.export());
    guest.scene.write("namesake.peer", namesake.export());
    let add = |words: &str| guest.does(&format!("peer add --policy policy.toml {words}"));
    add("hotel.peer").fails(2, &["simulated hardware", "--simulate"]);
    add(&format!("namesake.peer --simulate --owner {}", hotel.did())).fails(2, &["not from --owner"]);
    add(&format!("hotel.peer --simulate --owner {}", hotel.did())).ok();
    add("namesake.peer --simulate").fails(2, &["another owner"]);
    add("namesake.peer --simulate --name till").fails(2, &["more than one of party, peer and server"]);

    let workloads = || {
        let policy: toml::Table = fs::read_to_string(guest.scene.path("policy.toml")).unwrap().parse().unwrap();
        policy["peers"]["hotel"]["workloads"].as_array().unwrap().len()
    };
    hotel.declare("[children]");
    guest.scene.write("hotel.peer", hotel.export());
    add("hotel.peer --simulate --keep").ok();
    assert_eq!(workloads(), 2);
    add("hotel.peer --simulate").ok();
    assert_eq!(workloads(), 1);
}

#[test]
fn a_new_caller_leaves_a_workload_approved_and_a_new_destination_does_not() {
    let [mut hotel, guest, bank] = ["hotel", "guest", "bank"].map(|name| Org::new(name, ""));
    // The policy and the peers' files lie among the code.
    hotel.program = [".", "--", "python3", "agent.py"].map(String::from).into();
    let approved = outline(&hotel);
    hotel.approve(&guest, "--caller");
    assert_eq!(outline(&hotel), approved);
    hotel.approve(&bank, "");
    assert_ne!(outline(&hotel), approved);
}

#[test]
fn a_peer_can_be_required_to_hold_a_third_partys_credential() {
    let (mut guest, hotel, guild) =
        (Org::new("guest", "role = 'traveller'\nmay = ['book']"), Org::new("hotel", ""), Org::new("guild", ""));
    guest.befriend(&hotel, "");
    hotel.declare(&format!("issuer = '{}'\nrole = 'traveller'\nmay = ['book']", guild.did()));
    let (_server, ask) = (hotel.serve(), "print(tell('hotel', 'yield 1'))");
    assert!(guest.run(ask)[0].contains("credential_wrong_issuer"));

    guest.options.push("--credential=credential.json".into());
    let issue = |may| {
        guild.does(&format!("credential issue --to {} --name guest --role traveller --may {may}", guest.did())).ok()
    };
    guest.scene.write("credential.json", issue("book,pay"));
    assert_eq!(guest.run(ask), ["1"]);
    guest.scene.write("credential.json", issue("pay"));
    guest.start(ask).wait().fails(125, &["credential cannot be issued"]);
}

#[test]
fn a_second_hop_that_may_be_simulated_is_shown_as_such() {
    let (hotel, bank) = (Org::new("hotel", ""), Org::new("bank", ""));
    hotel.approve(&bank, "");
    let shown = || {
        hotel.scene.write("own.peer", hotel.export());
        hotel.does("peer show own.peer").ok()
    };
    assert!(shown().contains("which may be on SIMULATED hardware"));
    hotel.edit_policy(|policy| policy.replace("\"simulated\"", "\"hardware\""));
    assert!(!shown().contains("may be on SIMULATED"));
}
