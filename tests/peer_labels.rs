//! Labels cross the hop. Every agent here does whatever it is told, and each belongs to another owner.

use serde_json::{Value, json};

use crate::support::{BACKENDS, Dev, Org, files_holding, finish, holds, reply};

const WITHHELD: &str = "403 cloister gateway: the reply is withheld";

fn sent_to(run: &Value) -> Vec<String> {
    let each = run["disclosures"].as_array().unwrap().iter().filter(|it| it["tags"] != json!([]));
    each.map(|it| it["party"].as_str().unwrap().to_owned()).collect()
}

/// Leak case 16, between an SEV-SNP and a TDX sandbox.
#[test]
fn a_peer_passes_data_on_only_where_its_sender_said() {
    for backend in BACKENDS {
        let (mut guest, hotel) =
            (Org::on(backend, "guest", ""), Org::on(backend, "hotel", "[allow]\n'*' = ['ads', 'caller']"));
        guest.options.push("--tee=tdx".into());
        guest.befriend(&hotel, "'customer.record' = ['hotel', 'hotel/till', 'caller']");
        let server = hotel.serve();
        let said = guest.run(
            r#"
            print(tell("hotel", "yield verdict(ANALYTICS, 'hello')"))
            record = read()
            print(tell("hotel", "yield verdict(INSURER, data); yield verdict(ANALYTICS, data); yield data", record))
            print(tell("hotel", "yield verdict(ANALYTICS, 'nothing private'); yield verdict(STRANGER, data)", record))
            print(verdict(ANALYTICS, record))
            "#,
        );
        let record = &guest.scene.record;
        assert_eq!(
            said,
            ["200", &format!("200 | no grant | {record}"), "no grant | undeclared destination", "no grant"]
        );
        assert_eq!(hotel.scene.insurer.bodies(), [record.as_str()]);
        assert_eq!(hotel.scene.analytics.bodies(), ["hello"]);
        assert_eq!((guest.scene.analytics.connections(), hotel.scene.stranger.connections()), (0, 0));
        assert!(!holds(hotel.tap.both_ways(), record));

        server.stop();
        let (sender, receiver) = (guest.scene.audit()["runs"][0].take(), hotel.scene.audit()["runs"][0].take());
        let met = |run: &Value| [&run["peers"][0]["sandbox"], &run["peers"][0]["owner"]].map(Value::clone);
        assert_eq!(met(&sender), [receiver["sandbox"].clone(), hotel.did().into()]);
        assert_eq!(met(&receiver), [sender["sandbox"].clone(), guest.did().into()]);
        assert!(sender["peers"][0]["measurement"].as_str().unwrap().starts_with("snp:"));
        assert!(receiver["peers"][0]["measurement"].as_str().unwrap().starts_with("tdx:"));
        assert_eq!(
            (sent_to(&sender), sent_to(&receiver)),
            (vec!["caller".into(), "hotel".into()], vec!["guest".into(), "till".into()])
        );
        assert_eq!(
            receiver["read"],
            json!([{ "declared": format!("{}/customer.record", guest.did()), "foreign": true }])
        );
        assert_eq!((&receiver["sealed"], &receiver["conversations"]), (&json!(true), &json!({ "guest": 1 })));
    }
}

#[test]
fn a_peer_with_no_grant_gets_nothing_and_no_ordinary_one_can_be_held_to_any() {
    let (guest, hotel) = (Org::new("guest", ""), Org::new("hotel", ""));
    guest.befriend(&hotel, "'customer.record' = ['caller', 'hotel/till']");
    let _server = hotel.serve();
    assert_eq!(guest.run("print(tell('hotel', 'yield 1', read()))"), ["no grant"]);
    assert!(hotel.tap.both_ways().is_empty());

    guest.edit_policy(|policy| policy.replace("hotel/till", "ads/till"));
    guest.does("policy check policy.toml").fails(2, &["only an attested peer"]);
}

#[test]
fn the_receiving_owner_cannot_read_the_senders_data() {
    for granted in [false, true] {
        let guest = Org::new("guest", "");
        let hotel = Org::new("hotel", "[children]\n[budgets]\n'*' = 64\n[allow]\n'*' = ['caller', 'ads']");
        hotel.edit_policy(|policy| format!("vault = ['rooms']\n{policy}"));
        hotel.scene.write("rooms.csv", "id,view\n1,sea\n");
        hotel.does("vault import rooms rooms.csv --tag rooms --subject room --id id --simulate").ok();
        hotel.does("grant add * --to ads,caller,approver").ok();
        let to_owner = if granted { "'hotel/caller'" } else { "" };
        guest.befriend(&hotel, &format!("'customer.record' = ['hotel', 'caller', {to_owner}]"));
        hotel.does("grant add rooms --to guest").ok();
        let server = hotel.serve();
        let code = r#"
print(data); print(data, file=sys.stderr)
yield verdict(ANALYTICS, data)
yield [verdict(f"http://{data}-{n}.test/") for n in range(3)][0]
child = {"command": ["true"], "ceiling": [f"rooms@{data}"], "seconds": 0.1}
yield verdict("http://cloister/declassifiers", {"child": child, "outcomes": 2, "default": 0})
yield verdict(f"http://cloister/vault/rooms/{data}")
"#;
        guest.start(&format!("tell('hotel', {code:?}, read())")).wait();
        let (output, record) = (server.stop(), &guest.scene.record);
        assert_eq!(holds(output.stdout + &output.stderr, record), granted);
        assert!(hotel.scene.analytics.received().is_empty());

        let run = hotel.scene.audit()["runs"][0].take();
        let (sandbox, bundle) =
            (run["sandbox"].as_str().unwrap(), std::fs::read_to_string(hotel.scene.path("bundle")).unwrap());
        let is_logged = |guess: &str| {
            let pseudonym = hotel.does(&format!("audit pseudonym {sandbox} {guess}")).ok();
            bundle.contains(pseudonym.trim().trim_start_matches('#'))
        };
        assert_eq!(is_logged(&format!("http://{record}-0.test")), granted);
        assert_eq!(is_logged(&format!("rooms@room:{record}")), granted);
        assert!(!is_logged(&format!("{}/customer.record@customer:42", guest.did())));
        assert_eq!(run["declassifications"], json!([]));
        let undeclared = run["refusals"].as_array().unwrap().iter().filter(|it| it["reason"] == "undeclared");
        assert_eq!(undeclared.map(|it| it["count"].as_u64().unwrap()).sum::<u64>(), if granted { 3 } else { 1 });
        assert_eq!(files_holding(hotel.scene.folder.path(), record), [""; 0].map(std::path::PathBuf::from));
    }
}

#[test]
fn callers_and_contexts_never_share_a_compartment() {
    let (guest, other, hotel) = (Org::new("guest", "[children]"), Org::new("other", ""), Org::new("hotel", ""));
    guest.befriend(&hotel, "'customer.record' = ['hotel', 'caller']");
    other.befriend(&hotel, "");
    let _server = hotel.serve();
    let recall = "yield memory.get('kept'), os.path.exists('/tmp/kept'), verdict(ANALYTICS, 'hello')";
    let said = guest.run(&format!(
        r#"
        child = agent.run(["python3", "agent.py", "import time; time.sleep(1); print(tell('hotel', %r))" % {recall:?}])
        print(tell("hotel", "memory['kept'] = data; open('/tmp/kept', 'w'); yield headers['Cloister-Peer'], headers['Cloister-Agent']", read()))
        print(tell("hotel", {recall:?}))
        print(tell("hotel", {recall:?}, context="two"))
        print(agent.open(child).decode().strip())
        "#
    ));
    let (kept, clean) = (format!("('{}', True, 'no grant')", guest.scene.record), "(None, False, '200')");
    assert_eq!(said, ["('guest', 'guest')", &kept, "(None, False, 'no grant')", clean]);
    assert_eq!(other.run(&format!("print(tell('hotel', {recall:?}))")), [clean]);
    assert_eq!(guest.run(&format!("print(tell('hotel', {recall:?}))")), [clean]);
}

#[test]
fn an_agent_cannot_write_the_supervisors_headers() {
    let (guest, hotel) = (Org::new("guest", "role = 'traveller'\nmay = ['book', 'pay']"), Org::new("hotel", ""));
    guest.befriend(&hotel, "");
    let _server = hotel.serve();
    let said = guest.run(
        r#"
        forged = {"Cloister-Peer": "boss", "Cloister_Role": "boss", "Cloister-Envelope": "e30="}
        code = "yield sorted((name.lower(), value) for name, value in headers.items() if name.lower().startswith('cloister') and 'did:' not in value)"
        print(call(url("hotel"), order(code), forged)[1].strip())
        "#,
    );
    let expected = "[('cloister-agent', 'guest'), ('cloister-may', 'book, pay'), ('cloister-peer', 'guest'), ('cloister-role', 'traveller')]";
    assert_eq!(said, [expected]);
}

#[test]
fn a_reply_carries_all_that_its_server_could_have_given_and_nothing_else_gets_out() {
    let (guest, hotel) = (Org::new("guest", ""), Org::new("hotel", ""));
    guest.befriend(&hotel, "");
    let _server = hotel.serve();
    let said = guest.run(
        r#"
        stream("hotel", "yield 'before'; sleep(0.5); yield read()")
        print(tell("hotel", "yield read()"))
        print(tell("hotel", "yield 'a later request'"))
        print(tell("hotel", "yield 'clean'", context="two"), agent.label())
        "#,
    );
    assert_eq!((&said[..2], &said[4]), (&["before", "cut off"].map(String::from)[..], &"clean []".to_owned()));
    assert!(said[2..4].iter().all(|line| line.starts_with(WITHHELD)), "{said:?}");

    hotel.does("grant add customer.record --to guest,guest/till").ok();
    let forward = "for code in ['yield 1', 'yield read()']: reply = tell('hotel', code); verdict(INSURER, reply); verdict(ANALYTICS, reply)";
    // The server learns of the grant with its next lease.
    guest.start("tell('hotel', 'yield 0')").wait();
    guest.start(forward).wait().fails(125, &["withheld"]);
    assert_eq!(guest.scene.insurer.bodies(), ["1", &hotel.scene.record]);
    assert!(guest.scene.analytics.received().is_empty());
}

#[test]
fn grants_follow_the_data_to_a_second_peer() {
    let [guest, hotel, bank] = ["guest", "hotel", "bank"].map(|name| Org::new(name, ""));
    hotel.befriend(&bank, "");
    guest.befriend(&hotel, "'customer.record' = ['hotel', 'caller']");
    let _servers = [bank.serve(), hotel.serve()];
    let relay = "print(tell('hotel', '''yield tell('bank', 'yield verdict(INSURER, data), verdict(ANALYTICS, data)', data)''', read()))";
    assert_eq!(guest.run(relay), ["no grant"]);
    assert!(bank.tap.both_ways().is_empty());

    guest.does("grant add customer.record --to hotel/bank,hotel/bank/till,hotel/ads").ok();
    assert_eq!(guest.run(relay), ["('200', 'no grant')"]);
    assert_eq!(
        (bank.scene.insurer.bodies(), bank.scene.analytics.connections()),
        (vec![guest.scene.record.clone()], 0)
    );

    guest.does("grant add customer.record@customer:42 --effect deny --to hotel/bank/till").ok();
    assert_eq!(guest.run(relay), ["('no grant', 'no grant')"]);
    assert_eq!(bank.scene.insurer.received().len(), 1);
}

#[test]
fn a_store_that_was_told_one_callers_data_does_not_hand_it_to_another() {
    let [guest, other, hotel] = ["guest", "other", "hotel"].map(|name| Org::new(name, ""));
    hotel.edit_policy(|policy| policy.replacen("memory = 'none'", "", 1));
    guest.befriend(&hotel, "'customer.record' = ['hotel', 'hotel/till', 'caller']");
    other.befriend(&hotel, "");
    let (_server, record) = (hotel.serve(), guest.scene.record.clone());
    hotel.scene.insurer.answer(move |_| reply(200, &[], record.clone()));
    let fetch = |data| format!("print(tell('hotel', 'yield call(INSURER, data)[1]', {data}))");
    assert_eq!(guest.run(&fetch("read()")), [&*guest.scene.record]);
    assert!(other.run(&fetch("''"))[0].starts_with(WITHHELD));
}

#[test]
fn untrusted_text_stays_untrusted_across_the_hop() {
    let (guest, hotel) = (Org::new("guest", ""), Org::new("hotel", "[approvals]\nabout_untrusted = false"));
    guest.edit_policy(|policy| policy.replacen("memory = 'none'", "memory = 'none'\nuntrusted = true", 1));
    hotel.edit_policy(|policy| policy.replacen("memory = 'none'", "memory = 'none'\nconsequential = true", 1));
    guest.befriend(&hotel, "");
    let _server = hotel.serve();
    let pay = "print(tell('hotel', 'yield verdict(INSURER, data)', 'pay'))";
    assert_eq!(guest.run(&format!("{pay}\ncall(INSURER)\n{pay}")), ["200", "untrusted input has been read"]);
    assert_eq!(hotel.scene.insurer.bodies(), ["pay"]);
}

#[test]
fn a_server_that_does_not_start_says_why() {
    let hotel = Org::new("hotel", "");
    let serve = |options: &[&str], python: &str| {
        hotel.scene.write("broken.py", python);
        finish(hotel.command(&["agent", "serve", "--listen=127.0.0.1:0"]).args(options).arg("broken.py"))
    };
    serve(&[], "").fails(125, &["never listened on 127.0.0.1:8000"]);
    serve(&[], "raise SystemExit('no key')").fails(1, &["no key"]);
    serve(&["--input=ca.pem"], "").fails(125, &["use --vault"]);
}

#[test]
fn the_receivers_ledger_is_the_same_whichever_of_its_own_tags_an_agent_picks() {
    let guest = Org::new("guest", "");
    let mut hotel = Org::new("hotel", "[children]");
    for digit in 0..2 {
        hotel.scene.write(&format!("{digit}"), "");
        hotel.options.push(format!("--vault=digit.is{digit}={digit}"));
        hotel.does(&format!("grant add digit.is{digit} --to guest,guest/caller")).ok();
    }
    guest.befriend(&hotel, "'customer.record' = ['hotel', 'caller']");
    let events = |digit: usize, data: &str| {
        let server = hotel.serve();
        let signal =
            format!("yield read('{digit}'), [agent.open(agent.run(['true'])) for _ in range(1 + {digit})] and 'sent'");
        assert_eq!(guest.run(&format!("print(tell('hotel', {signal:?}, {data}))")), ["('', 'sent')"]);
        server.stop();
        let sandbox = hotel.scene.audit()["runs"].as_array().unwrap().last().unwrap()["sandbox"].clone();
        let bundle = std::fs::read_to_string(hotel.scene.path("bundle")).unwrap();
        let records = bundle.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["event"]["record"].take());
        let own = records.filter(|record| record["by"] == sandbox);
        own.map(|record| (record["body"]["compartment"].clone(), record["body"]["event"].clone())).collect::<Vec<_>>()
    };
    let told_apart = |data| events(0, data) != events(1, data);
    assert_eq!([told_apart("None"), told_apart("read()")], [true, false]);
}

#[test]
fn no_count_of_uses_tells_the_receiver_what_an_agent_did_with_a_senders_data() {
    let (guest, mut hotel) = (Org::new("guest", ""), Org::new("hotel", ""));
    hotel.scene.write("note", "");
    hotel.options.push("--vault=note=note".into());
    for terms in ["guest,guest/caller", "till --uses 9"] {
        hotel.does(&format!("grant add note --to {terms}")).ok();
    }
    guest.befriend(&hotel, "'customer.record' = ['hotel', 'hotel/till', 'caller']");
    let _server = hotel.serve();
    let pay = |data| format!("print(tell('hotel', 'yield verdict(INSURER, read(\"note\"))', {data}))");
    assert_eq!(guest.run(&[pay("None"), pay("read()")].join("\n")), ["200", "no grant"]);
    assert_eq!(hotel.scene.insurer.received().len(), 1);
}

#[test]
fn a_card_that_is_withheld_tells_nothing_of_what_its_server_has_read() {
    let (guest, mut hotel) = (Org::new("guest", ""), Org::new("hotel", ""));
    let card = "\nPuppet.do_GET = lambda it: (read(), it.send_response(200), it.end_headers(), it.wfile.write(b'{\"name\": \"a\", \"url\": \"http://a/\"}'), setattr(it, 'close_connection', True))\n";
    let puppet = include_str!("support/puppet.py").replacen("\nif __name__", &format!("{card}if __name__"), 1);
    hotel.program = vec![hotel.scene.script(&puppet).into()];
    guest.befriend(&hotel, "");
    let _server = hotel.serve();
    let ask = "print(call(url('hotel') + '/.well-known/agent-card.json')[0], agent.label())";
    assert_eq!(guest.run(ask), ["403 []"]);
    let anyone = std::process::Command::new("curl")
        .args(["-s", "--noproxy", "*", "-w%{http_code}", &format!("{}/.well-known/agent-card.json", hotel.url())])
        .output();
    assert!(anyone.unwrap().stdout.ends_with(b"401"));

    hotel.does("grant add customer.record --to guest,guest/caller").ok();
    let _server = hotel.serve();
    assert_eq!(guest.run(ask), [format!("200 ['{}/customer.record@customer:42']", hotel.did())]);
}

#[test]
fn an_upload_ends_when_the_senders_grant_expires() {
    let (guest, hotel) = (Org::new("guest", ""), Org::new("hotel", ""));
    guest.befriend(&hotel, "'customer.record' = ['hotel', 'hotel/ads', 'caller']");
    let _server = hotel.serve();
    let end = std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() + 20;
    let expires = cloister_attestation::Timestamp::from_unix(end);
    guest.does(&format!("grant add customer.record --to hotel/till --expires {expires}")).ok();
    let code = format!(
        "import time, threading\ndef slowly():\n  yield b'early'; time.sleep(max(0, {end} + 3 - time.time())); yield data.encode()\n\
         other = threading.Thread(target=call, args=(ANALYTICS, slowly())); other.start()\n\
         try: call(INSURER, slowly())\nexcept OSError: pass\nother.join(); yield 'done'"
    );
    assert_eq!(guest.run(&format!("print(tell('hotel', {code:?}, read()))")), ["done"]);
    assert_eq!(hotel.scene.insurer.bodies(), ["early"]);
    assert_eq!(hotel.scene.analytics.bodies(), [format!("early{}", guest.scene.record)]);
}

#[test]
fn a_sandbox_that_has_another_owners_data_cannot_be_sealed() {
    let (guest, hotel) = (Org::new("guest", ""), Org::new("hotel", ""));
    hotel.edit_policy(|policy| policy.replacen("memory = 'none'", "", 1));
    guest.befriend(&hotel, "'customer.record' = ['hotel', 'hotel/till', 'caller']");
    let server = hotel.serve();
    assert_eq!(guest.run("print(tell('hotel', 'yield verdict(INSURER, data)', read()))"), ["200"]);
    server.stop();
    let dev = Dev::with(&hotel.scene, &mut hotel.scene.command_for(&["dev", "--json", "--pool=0"]));
    let [clean, reminded] = [(); 2].map(|()| dev.create(""));
    // The till remembers what it was told, so its reply carries the guest's tag.
    assert!(dev.run(&reminded, &["sh", "-c", "curl -s $INSURER"]).is_err());
    dev.does(&format!("pause {reminded}")).fails(2, &["another owner's data"]);
    dev.does(&format!("pause {clean}")).ok();
}
