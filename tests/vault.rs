//! The lasting vault, and the history of what each party was told.

use serde_json::{Value, json};

use crate::support::{Owner, RealHost, ServedVerifier, canary, files_holding, finish, holds};

const IMPORT: &str = "vault import people file --tag person.notes --subject person";

fn import(owner: &Owner, file: impl AsRef<[u8]>, options: &str) -> crate::support::Finished {
    owner.scene.write("file", file);
    owner.does(&format!("{IMPORT} {options}"))
}

#[test]
fn a_file_gives_the_same_records_however_it_was_saved() {
    let owner = Owner::at_home();
    let clean = "id,name,note\n007,Zoë €,\"a, \"\"b\"\"\nc\"\n8,Al,\n";
    let object = r#"{"id":"007","name":"Zoë €","note":"a, \"b\"\nc"}"#;
    let utf16: Vec<_> = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [
        clean.to_owned(),
        format!("\u{feff}{}", clean.replace('\n', "\r\n")),
        "sep=;\n\nid;name;note;\n;;;\n007; Zoë €;\"a, \"\"b\"\"\nc\";\n8;Al;;".to_owned(),
        "name\tid\tnote\nZoë €\t007\t\"a, \"\"b\"\"\nc\"\nAl\t8\t\n\n".to_owned(),
        format!("[{object},\n{{\"id\": 8}}]"),
        format!("{object}\r\n\r\n{{\"id\": 8}}\r\n"),
        format!(r#"{{"people": [{object}, {{"id": "8"}}]}}"#),
    ];
    let windows = b"id;name;note\r\n007;Zo\xeb \x80;\"a, \"\"b\"\"\r\nc\"\r\n8;Al;\r\n".to_vec();
    for file in texts.map(String::into_bytes).into_iter().chain([utf16, windows]) {
        import(&owner, &file, "").ok();
        assert_eq!(owner.does("vault get people 007").json(), object.parse::<Value>().unwrap(), "{file:?}");
        assert_eq!(owner.does("vault get people").json(), json!(["007", "8"]));
        owner.does("vault remove people --all").ok();
    }
}

#[test]
fn one_fault_stores_nothing_and_is_named_with_its_line() {
    let owner = Owner::at_home();
    for (file, options, message) in [
        ("id,a\n1,\"x\ny\"\n\n1,z\n", "", "line 5: this id is on line 2 too"),
        ("id,a\n1,x\n2\n", "", "line 3: the row has 1 fields and the header 2"),
        ("id,a\n1,x\n2,y,z\n", "", "line 3: the row has 3 fields"),
        ("id,a\n1,\"x\n2,y\n", "", "line 2: a quote is never closed"),
        ("id,a\n1,\"x\n2,\"y\"\n", "", "line 3: text follows a closing quote"),
        ("id,a\n1,x\n,y\n", "", "line 3: the id is empty"),
        ("id,a\n1.2E+11,x\n", "", "line 2: a spreadsheet has rounded"),
        ("id,a\n1,x\na/b,y\n", "", "line 3: an id is letters"),
        ("id,a,a\n1,x,y\n", "", "line 1: two columns"),
        ("People\nid,a\n1,x\n", "", "line 1: the header has no column \"id\""),
        ("id,card\n1,x\n", "--sealed crad=person.card", "no record has the field \"crad\""),
        ("id,Card\n1,x\n", "--sealed card=person.card", "line 2: the sealed field card is spelled otherwise"),
        ("[{\"id\":1},\n{\"id\":\"1\"}]", "", "line 2: this id is on line 1 too"),
        ("{\"id\":1}\n{\"id\":2,\"a\":1,\"a\":2}", "", "line 2: a record must be a JSON object with no key twice"),
        ("{\"id\":1}\n{\"id\":", "", "line 2: this is not valid JSON"),
        ("PK\x03\x04", "", "save the sheet as CSV"),
        ("```json\n[]\n```", "", "code fence"),
        ("id,a\n", "", "no records"),
    ] {
        import(&owner, file, options).fails(2, &["nothing of file was stored", message]);
    }
    assert_eq!(owner.does("vault list").ok(), "");
}

#[test]
fn a_file_larger_than_one_request_is_stored_whole() {
    let owner = Owner::at_home();
    let rows: String = (0..9).map(|id| format!("{id},{}\n", "x".repeat(1 << 20))).collect();
    import(&owner, format!("id,note\n{rows}"), "").ok();
    assert_eq!(owner.does("vault list --json").json()[0]["records"], 9);
}

#[test]
fn tags_change_and_a_collection_goes_only_when_that_is_asked_for() {
    let owner = Owner::at_home();
    import(&owner, "id,card\n1,x\n2,y", "--sealed card=person.card").ok();
    import(&owner, "id,card\n3,z", "").fails(2, &["0 of 1 records", "--retag"]);
    assert!(
        owner.does("vault list").ok().contains("2 by person, tagged person.notes, for real hardware\n  sealed card")
    );
    import(&owner, "ID,card\n3,z", "--retag").ok();
    owner.does("vault remove people").fails(2, &["--all"]);
    owner.does("vault remove people 1").ok();
    owner.does("vault get people 1").fails(2, &["holds nothing"]);
    assert_eq!(owner.does("vault list").ok(), "people  2 by person, tagged person.notes, for real hardware\n");
}

#[test]
fn data_goes_only_to_the_hardware_and_the_workloads_that_it_is_kept_for() {
    let (owner, agent) = (Owner::at_home(), "print(verdict(INSURER, read('item')))");
    owner.scene.parties("vault = ['item']\nallow.a = ['insurer', 'caller']", "", "");
    let put = |options: &str| owner.does(&format!("vault put item record --tag a --retag {options}")).ok();
    put("");
    owner.run(agent).fails(125, &["item was not released", "hardware"]);
    put(&format!("--simulate --workload {}", cloister_identity::Digest::of(b"another")));
    owner.run(agent).fails(125, &["kept for other workloads"]);
    assert_eq!(owner.scene.insurer.connections(), 0);

    put(&format!("--simulate --workload {}", finish(&mut owner.agent(&["--print-workload"], agent)).ok()));
    assert_eq!(
        (owner.run(agent).ok(), owner.scene.insurer.bodies()),
        ("200\n".into(), vec![owner.scene.record.clone()])
    );
}

#[test]
fn not_found_raises_the_label_and_a_handle_hides_it() {
    let owner = Owner::at_home();
    import(&owner, "id,note\n1,x", "--simulate").ok();
    owner.scene.parties("vault = ['people']\nallow.'person.notes' = ['caller']", "", "");
    let agent = r#"
        absent = agent.seal("people/2/note")
        print(verdict(ANALYTICS, "before"), attempt(agent.read, "people/2"), agent.label(), verdict(ANALYTICS, "after"))"#;
    assert_eq!(owner.run(agent).ok(), "200 failed 404 ['person.notes@person:2'] no grant\n");
    assert_eq!(owner.scene.analytics.bodies(), ["before"]);
}

#[test]
fn the_verifiers_files_hold_no_value_and_no_subject() {
    let (owner, [id, note, card]) = (Owner::at_home(), [(); 3].map(|()| canary()));
    import(&owner, format!("id,note,card\n{id},{note},{card}"), "--simulate --sealed card=person.card").ok();
    owner.does(&format!("grant add person.notes@person:{id} --to insurer,caller")).ok();
    owner.scene.parties("vault = ['people']", "", "");
    assert_eq!(owner.run(&format!("print(verdict(INSURER, agent.read('people/{id}')))")).ok(), "200\n");
    assert!(holds(owner.scene.insurer.everything(), &note) && !holds(owner.scene.insurer.everything(), &card));

    assert!(!files_holding(&owner.scene.path("home"), "people").is_empty(), "a collection's name is in the clear");
    for private in [id, note, card] {
        assert_eq!(files_holding(&owner.scene.path("home"), &private), [""; 0].map(std::path::PathBuf::from));
    }
}

#[test]
fn history_follows_its_owner_to_another_host_and_nothing_reaches_another_owner() {
    let verifier = ServedVerifier::start(&["--simulate"]);
    let (acme, other) = (Owner::at(&verifier, "acme"), Owner::at(&verifier, "other"));
    import(&acme, "id,note\n1,x", "--simulate").ok();
    let grant = acme.does("grant add customer.record --to analytics").ok();
    assert_eq!(acme.run("print(verdict(INSURER, read()))").ok(), "200\n");

    // The same parties, at the same addresses.
    other.scene.write("policy.toml", std::fs::read(acme.scene.path("policy.toml")).unwrap());
    let (insurer, analytics) = (&acme.scene.insurer.url, &acme.scene.analytics.url);
    let agent = format!("call('{insurer}'); print(agent.label()); print(verdict('{analytics}', read()))");
    assert_eq!(other.run(&agent).ok(), "[]\nno grant\n");
    assert_eq!(acme.scene.analytics.connections(), 0);
    let host = RealHost::start(&["--allow=127.0.0.0/8"]);
    let mut elsewhere = acme.agent(&host.options().each_ref().map(String::as_str), &agent);
    assert_eq!(finish(elsewhere.env("CLOISTER_HOST_TOKEN", &host.token)).ok(), "['customer.record']\n200\n");
    assert_eq!(acme.scene.analytics.bodies(), [acme.scene.record.as_str()]);

    assert_eq!([other.does("vault list").ok(), other.does("grant list").ok()], ["", ""]);
    other.does("vault get people 1").fails(2, &["holds nothing"]);
    other.does("vault remove people --all").fails(2, &["holds nothing"]);
    other.does(&format!("grant revoke {grant}")).fails(2, &["no such grant"]);
    other.scene.parties("vault = ['people']", "", "");
    other.run("pass").fails(125, &["people was not released"]);
    Owner::in_role(&verifier, "acme", "auditor").does("vault get people 1").fails(2, &["auditor role may not"]);
    assert_eq!(acme.does("vault get people 1").json()["note"], "x");
}

#[test]
fn with_the_verifier_gone_nothing_new_is_disclosed_and_no_opaque_reply_is_read() {
    // The second call to the insurer is under an open lease, and the third needs a new one.
    let agent = "call(INSURER + '/first'); pause()\n\
        try: print(call(INSURER + '/second'), flush=True)\n\
        finally: call(INSURER + '/third', read())";
    for is_gone in [false, true] {
        let (mut verifier, stored) = (Some(ServedVerifier::start(&["--simulate"])), canary());
        let (owner, reply) = (Owner::at(verifier.as_ref().unwrap(), "acme"), stored.clone());
        owner.scene.parties("allow.'customer.record' = ['insurer', 'caller']", "", "memory = 'none'");
        owner.scene.insurer.answer(move |_| crate::support::reply(200, &[], reply.clone()));
        let run = owner.run_around(agent, || drop(verifier.take_if(|_| is_gone)));
        assert_eq!(run.status, if is_gone { 125 } else { 0 }, "{run:?}");
        assert_eq!(holds(&run.stdout, &stored), !is_gone);
        assert_eq!(holds(owner.scene.insurer.everything(), &owner.scene.record), !is_gone);
    }
}
