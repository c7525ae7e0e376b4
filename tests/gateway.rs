//! The gateway's decisions, and what it passes on.

use crate::support::{Mock, Scene, eventually, finish, holds, reply};

#[test]
fn an_undeclared_destination_is_refused_and_never_dialled() {
    let scene = Scene::new();
    let output = scene.run("print(*call(STRANGER + '/a', 'b'))").ok();
    assert!(output.starts_with("403 ") && output.contains("undeclared destination"), "{output}");
    assert_eq!(scene.stranger.connections(), 0);
}

#[test]
fn a_handle_is_filled_in_for_its_own_party_and_header_only() {
    let scene = Scene::new();
    let agent = r#"
        key = os.environ["KEY"]
        print(call(ANALYTICS, headers={"Authorization": key})[0], call(INSURER, headers={"X-Echo": key})[0])
        print(call(INSURER, headers={"Authorization": key}, method="TRACE")[0])
        print(call(INSURER + "/" + key, key)[0], call(INSURER + "/last", headers={"Authorization": key})[0])"#;
    assert_eq!(scene.run(agent).ok(), "403 403\n403\n200 200\n");
    let [in_path_and_body, in_header] = &scene.insurer.received()[..] else { panic!() };
    assert!(!holds(format!("{in_path_and_body:?}"), &scene.key) && in_path_and_body.body.starts_with(b"cloister-"));
    assert_eq!((in_header.header("authorization"), scene.analytics.connections()), (Some(&*scene.key), 0));
}

#[test]
fn a_request_goes_where_it_was_judged_to_go() {
    let scene = Scene::new();
    let agent = r#"call(INSURER, read(), {"Host": ANALYTICS.removeprefix("https://"), "X-Forwarded-Host": "a.test"})"#;
    scene.run(agent).ok();
    let [request] = &scene.insurer.received()[..] else { panic!() };
    assert_eq!(request.header("host"), scene.insurer.url.strip_prefix("https://"));
    assert_eq!((request.header("x-forwarded-host"), scene.analytics.connections()), (None, 0));
}

#[test]
fn a_redirect_is_a_new_request() {
    let scene = Scene::new();
    let onward = scene.analytics.url.clone();
    scene.insurer.answer(move |_| reply(307, &[("location", &onward)], ""));
    let follow = "curl -sS http://cloister/vault/record | curl -sSL -H \"Authorization: $KEY\" -d @- $INSURER";
    scene.write("agent.sh", follow);
    let run = || finish(scene.command().args(["--vault=customer.record=record", "--secret=KEY", "agent.sh"])).ok();
    let output = run();
    assert!(output.contains(r#""party":"analytics""#), "{output}");
    assert_eq!((scene.insurer.bodies(), scene.analytics.connections()), (vec![scene.record.clone()], 0));

    scene.grant(&["insurer", "analytics", "caller"]);
    assert_eq!((&*run(), scene.analytics.bodies()), ("ok", vec![scene.record.clone()]));
    assert!(holds(scene.insurer.everything(), &scene.key) && !holds(scene.analytics.everything(), &scene.key));
}

#[test]
fn an_upload_that_began_before_a_read_ends_with_it() {
    let agent = r#"
        import contextlib
        def pieces():
            yield b"before "
            call(INSURER + "/once-analytics-has-it")
            yield read().encode()
        with contextlib.suppress(OSError): call(ANALYTICS, pieces())"#;
    for granted in [false, true] {
        let scene = std::sync::Arc::new(Scene::new());
        scene.grant(if granted { &["analytics", "caller"] } else { &["caller"] });
        let watcher = std::sync::Arc::downgrade(&scene);
        scene.insurer.answer(move |_| {
            eventually("the upload began", || watcher.upgrade().unwrap().analytics.bodies() == ["before "]);
            reply(200, &[], "")
        });
        scene.run(agent).ok();
        let [upload] = &scene.analytics.received()[..] else { panic!() };
        assert_eq!((holds(&upload.body, &scene.record), upload.whole), (granted, granted));
        let logged = scene.audit()["runs"][0]["disclosures"].as_array().unwrap().clone();
        let is_record =
            |it: &serde_json::Value| it["party"] == "analytics" && it["tags"][0]["declared"] == "customer.record";
        assert_eq!(logged.iter().any(is_record), granted);
    }
}

#[test]
fn a_party_must_prove_its_name_under_its_own_ca() {
    let mut scene = Scene::new();
    scene.insurer = Mock::under_another_ca();
    scene.grant(&["insurer", "caller"]);
    let output = scene.run("print(*call(INSURER, read()))").ok();
    assert!(output.starts_with("502 ") && output.contains("certificate"), "{output}");
    assert_eq!((scene.insurer.connections(), scene.insurer.received().len()), (1, 0));
}

#[test]
fn plain_http_works_once_the_policy_accepts_that_the_host_reads_it() {
    let mut scene = Scene::new();
    scene.insurer = Mock::without_tls();
    scene.policy("[parties.insurer]\nurl = '$INSURER/v1'\nhost_may_read = true");
    let script = scene
        .script("print(call(INSURER + '/v1/a', 'b')[0], call(INSURER + '/v2')[0], call(INSURER + '/v1/../v2')[0])");
    assert_eq!(finish(scene.command().arg(script)).ok(), "200 403 403\n");
    assert_eq!(scene.insurer.targets(), ["/v1/a"]);
}

#[test]
fn large_bodies_cross_whole_in_both_directions_and_over_several_leases() {
    let scene = Scene::new();
    scene.insurer.answer(|request| reply(200, &[], request.body.clone()));
    let agent = "body = os.urandom(1 << 19).hex() * 70\nprint(call(INSURER, body) == (200, body))";
    assert_eq!(scene.run(agent).ok(), "True\n");
    assert!(scene.audit()["runs"][0]["disclosures"][1]["bytes"].as_u64().unwrap() > 70 << 20);
}

#[test]
fn an_agent_that_is_refused_without_end_is_stopped() {
    let scene = Scene::new();
    let agent = r#"
        import http.client
        door = http.client.HTTPConnection(os.environ["HTTP_PROXY"].removeprefix("http://"))
        while True:
            door.request("GET", "http://a.test/")
            door.getresponse().read()"#;
    let run = scene.run(agent);
    assert!(run.status == 125 && run.stderr.contains("too many refused requests"), "{run:#?}");
}

#[test]
fn a_request_past_a_limit_or_with_a_method_that_cannot_be_judged_reaches_nobody() {
    let scene = Scene::new();
    scene.parties(
        "allow.'customer.record' = ['insurer', '*@a.test']",
        "routes = [{ path = '/send', recipients = ['to'] }, { path = '/' }]",
        "",
    );
    let seen = scene.run(
        r#"
        for count in 100, 101: print(verdict(INSURER + "/send", {"to": [f"{n}@a.test" for n in range(count)]}))
        for size in 15_000, 16_000: print(verdict(ANALYTICS + "/" + "a" * size))
        print(verdict(INSURER + "/send", {"text": "a" * (16 << 20)}))
        for method in "OPTIONS", "TRACE", "track": print(verdict(ANALYTICS, method=method))"#,
    );
    let seen: Vec<_> = seen
        .ok()
        .lines()
        .map(|line| if line.parse::<u16>().is_ok() { line.to_owned() } else { "refused".into() })
        .collect();
    assert_eq!(seen, ["200", "refused", "200", "414", "413", "200", "refused", "refused"]);
    assert_eq!([scene.insurer.received().len(), scene.analytics.received().len()], [1, 2]);
}
