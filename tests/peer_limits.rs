//! What ends a channel, a conversation or a chain of calls.

use serde_json::json;

use crate::support::{Org, RUNTIME, eventually};

const FOREVER: &str = "stream('hotel', 'while True: yield 1; sleep(0.1)')";

fn pair(guest: &str, hotel: &str) -> (Org, Org) {
    let (guest, hotel) = (Org::new("guest", guest), Org::new("hotel", hotel));
    guest.befriend(&hotel, "");
    (guest, hotel)
}

#[test]
fn either_end_closes_a_channel_at_its_age_and_the_next_has_fresh_evidence() {
    for (own, theirs) in [("channel_seconds = 4", ""), ("", "channel_seconds = 4")] {
        let (guest, hotel) = pair(own, theirs);
        let _server = hotel.serve();
        let said = guest.run(&format!("{FOREVER}\nprint(tell('hotel', 'yield 2'), tell('hotel', 'yield 3'))"));
        assert_eq!(said[said.len() - 3..], ["1", "cut off", "2 3"]);
        guest.scene.audit();
        assert!(std::fs::read_to_string(guest.scene.path("bundle")).unwrap().matches("{\"met\":").count() >= 2);
    }
}

#[test]
fn revoking_a_peer_closes_its_channels_and_keeps_it_out() {
    let (guest, hotel) = pair("", "");
    let _server = hotel.serve();
    let image = serde_json::from_str::<serde_json::Value>(&hotel.export()).unwrap()["images"][0].take();
    for (revoker, name, refusal) in [
        (&guest, format!("{}/hotel", hotel.did()), "credential_revoked"),
        (&hotel, guest.did(), "it turned us away: credential_revoked"),
    ] {
        let mut run = guest.start(&format!("{FOREVER}\nprint(tell('hotel', 'yield 2'))"));
        run.await_output("1\n");
        revoker.does(&format!("agent revoke {name}")).ok();
        let said = run.wait().ok();
        assert!(said.contains("cut off") && said.contains(refusal), "{said}");
        assert_eq!(revoker.does("agent revoked").ok().trim(), name);
        revoker.does(&format!("agent reinstate {name}")).ok();
        assert_eq!(guest.run("print(tell('hotel', 'yield 2'))"), ["2"]);
    }
    assert_eq!(guest.scene.audit()["runs"].as_array().unwrap().len(), 4);

    let mut guest = guest;
    guest.options.push("--tee=tdx".into());
    hotel.approve(&guest, "--caller");
    let _server = hotel.serve();
    let mut run = guest.start(&format!("{FOREVER}\nprint(tell('hotel', 'yield 2'))"));
    run.await_output("1\n");
    guest.does(&format!("reference revoke --measurement {}", image.as_str().unwrap())).ok();
    let said = run.wait().ok();
    assert!(said.contains("cut off") && said.contains("reference_revoked"), "{said}");
}

#[test]
fn revoking_ones_own_agent_ends_it_for_everyone() {
    let (guest, hotel) = pair("", "");
    let (server, mut run) = (hotel.serve(), guest.start(FOREVER));
    run.await_output("1\n");
    hotel.does("agent revoke hotel").ok();
    assert!(run.wait().ok().ends_with("cut off\n"));
    server.wait().fails(125, &["the agent hotel has been revoked"]);
    hotel.start("print(1)").wait().fails(125, &["the agent hotel has been revoked"]);
    assert_eq!(hotel.scene.audit()["runs"][0]["sealed"], true);
    hotel.does("agent reinstate hotel").ok();
    assert_eq!(hotel.run("print(1)"), ["1"]);
    hotel.does("agent reinstate hotel").fails(2, &["no agent of that name is revoked"]);
    hotel.does("agent revoke did:nonsense").fails(2, &["OWNER/NAME"]);
}

#[test]
fn a_loop_of_agents_stops_at_the_hops_that_its_first_caller_allowed() {
    let [guest, ping, pong] =
        [("guest", "hops = 3"), ("ping", "hops = 16"), ("pong", "hops = 16")].map(|(name, rest)| Org::new(name, rest));
    pong.declare(&format!("[peers.ping]\nowner = '{}'\nurl = '{}'\nassurance = 'simulated'", ping.did(), ping.url()));
    ping.approve(&pong, "");
    pong.approve(&ping, "");
    guest.befriend(&ping, "");
    let _servers = [ping.serve(), pong.serve()];
    let bounce = "call(INSURER); yield tell('pong' if 'PONG' in os.environ else 'ping', data, data)";
    assert_eq!(guest.run(&format!("print(tell('ping', {bounce:?}, {bounce:?}))")), ["too many hops"]);
    assert_eq!([ping, pong].map(|org| org.scene.insurer.received().len()), [2, 1]);
}

#[test]
fn one_request_causes_only_so_many_calls() {
    let [guest, hotel, bank] =
        [("guest", ""), ("hotel", "fan_out = 2"), ("bank", "")].map(|(name, rest)| Org::new(name, rest));
    hotel.befriend(&bank, "");
    guest.befriend(&hotel, "");
    let _servers = [bank.serve(), hotel.serve()];
    let said = guest.run("for _ in range(2): print(tell('hotel', '''for _ in range(3): yield tell('bank', 'yield verdict(INSURER)')'''))");
    assert_eq!(said, ["200 | 200 | too many calls for one request"; 2]);
    assert_eq!(bank.scene.insurer.received().len(), 4);
}

#[test]
fn both_ends_hold_a_caller_to_its_rate() {
    for (own, theirs, refusal) in [("per_minute = 1", "", "too many requests a minute"), ("", "per_minute = 1", "429")]
    {
        let (guest, hotel) = pair(own, theirs);
        let _server = hotel.serve();
        let said = guest.run("for _ in range(2): print(tell('hotel', 'yield verdict(INSURER)'))");
        assert!(said[0] == "200" && said[1].starts_with(refusal), "{said:?}");
        assert_eq!(hotel.scene.insurer.received().len(), 1);
    }
}

#[test]
fn the_longest_idle_conversation_makes_room_and_a_busy_one_is_kept() {
    let (guest, hotel) = pair("", "conversations = 2");
    let _server = hotel.serve();
    let said = guest.run(
        r#"
        count = lambda context: tell("hotel", "memory['n'] = memory.get('n', 0) + 1; yield memory['n']", context=context)
        print(*map(count, "abacab"))
        held = [urllib.request.urlopen(urllib.request.Request(url("hotel"), order("yield 1; sleep(600)").encode(), {"Conversation-Id": it})) for it in "ab"]
        print(count("c")[:3], count("a"))
        "#,
    );
    assert_eq!(said, ["1 1 2 1 3 1", "503 4"]);
}

#[test]
fn a_conversation_that_idles_or_crashes_ends_alone() {
    let (guest, hotel) = pair("", "idle_seconds = 1");
    let server = hotel.serve();
    let said = guest.run(
        r#"
        count = lambda: tell("hotel", "memory['n'] = memory.get('n', 0) + 1; yield memory['n']")
        count()
        time.sleep(4)
        print(count(), tell("hotel", "os._exit(1); yield", context="crash")[:3], tell("hotel", "yield 'alive'", context="other"))
        "#,
    );
    assert_eq!(said, ["1 502 alive"]);
    let is_agent =
        |process: &_| std::fs::read(format!("/proc/{process}/cmdline")).is_ok_and(|it| it.starts_with(b"python3"));
    eventually("only the spare was left", || {
        server.descendants().iter().filter(|it: &&rustix::process::Pid| is_agent(*it)).count() == 1
    });
    server.stop();
    assert_eq!(hotel.scene.audit()["runs"][0]["conversations"], json!({ "guest": 4 }));
}

#[test]
fn a_strangers_body_is_read_only_up_to_its_limit() {
    let hotel = Org::new("hotel", "");
    let _server = hotel.serve();
    let status = |length: usize| {
        let request = reqwest::Client::builder().no_proxy().build().unwrap().post(hotel.url());
        // One that is too long is refused by its length alone.
        let request = request.header("content-length", length).body(vec![0; if length > 1 << 20 { 0 } else { length }]);
        RUNTIME.block_on(request.send()).unwrap().status().as_u16()
    };
    assert_eq!([status(1 << 20), status((1 << 20) + 1)], [401, 413]);
}

#[test]
fn strangers_who_stall_or_flood_do_not_end_the_server() {
    let (guest, hotel) = pair("", "");
    let _server = hotel.serve();
    let knock = || {
        let mut stream = std::net::TcpStream::connect(("127.0.0.1", hotel.tap.server())).unwrap();
        // The start of a ClientHello that is never finished.
        let _ = std::io::Write::write_all(&mut stream, b"\x16\x03\x01\x00\x0e\x01\x00\x10\x00cloister/1");
        stream
    };
    let stalled: Vec<_> = (0..200).map(|_| knock()).collect();
    (0..3000).for_each(|_| drop(knock()));
    drop(stalled);
    eventually("it served again", || guest.run("print(tell('hotel', 'yield 1'))") == ["1"]);
}
