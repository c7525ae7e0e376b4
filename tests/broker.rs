//! The kinds of secrets, and replies that hold one.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::json;

use crate::support::{Running, Scene, finish, holds, reply};

fn with_secret(placed: &str) -> Scene {
    let scene = Scene::new();
    scene.policy(&format!("[parties.insurer]\nurl = '$INSURER'\nca = 'ca.pem'\nsecrets.KEY = {placed}\n[parties.analytics]\nurl = '$ANALYTICS'\nca = 'ca.pem'"));
    scene
}

/// Stores the key with the verifier, for the agent that was last written, and gives a run that uses the stored one.
fn stored(scene: &Scene, agent: &str, urls: &[&str]) -> impl Fn(&Scene, &str) + use<> {
    let workload = finish(&mut scene.agent(&["--print-workload"], agent)).ok();
    let options: Vec<_> =
        urls.iter().map(|url| format!("--url={url}")).chain([format!("--workload={}", workload.trim())]).collect();
    let measured = crate::support::image().predict_process(cloister_attestation::Tee::Snp).unwrap();
    move |scene, value| {
        let mut add = scene.cloister(&[
            "secret",
            "add",
            "KEY",
            "--simulate",
            "--ca=ca.pem",
            &format!("--measurement={measured}"),
        ]);
        finish(add.args(&options).env("KEY", value)).ok();
    }
}

#[test]
fn basic_authentication_keeps_the_policys_user() {
    let scene = with_secret("{ basic = 'claims' }");
    scene.write(
        "agent.sh",
        "curl -s -u theirs:$KEY $INSURER; curl -s -u theirs:own $INSURER; curl -s -u a:$KEY $ANALYTICS",
    );
    let output = finish(scene.command().args(["--secret=KEY", "agent.sh"])).ok();
    let sent: Vec<_> =
        scene.insurer.received().iter().map(|request| request.header("authorization").map(str::to_owned)).collect();
    assert_eq!(sent, [Some(format!("Basic {}", STANDARD.encode(format!("claims:{}", scene.key)))), None]);
    assert!(output.contains("a secret is not for this party") && scene.analytics.connections() == 0);
}

#[test]
fn a_query_key_is_filled_in_under_its_own_name_only() {
    let mut scene = with_secret("{ query = 'key' }");
    scene.key = format!("a&b={}", scene.key);
    scene
        .run(r#"key = os.environ["KEY"]; call(f"{INSURER}/?%6bey=theirs&key={key}&q=1"); call(f"{INSURER}/?q={key}")"#)
        .ok();
    let targets = scene.insurer.targets();
    assert_eq!(targets[0], format!("/?key=a%26b%3D{}&q=1", &scene.key[4..]));
    assert!(targets[1].starts_with("/?q=cloister-handle-"));
}

#[test]
fn a_handle_leaves_no_room_for_a_second_key() {
    let scene = Scene::new();
    let agent = r#"
        for value in "Bearer theirs0123456789,$", "$, theirs", "Token token=$":
            print(call(INSURER, headers={"Authorization": value.replace("$", os.environ["KEY"]), "X-Api-Key": "theirs"})[0])"#;
    assert_eq!(scene.run(agent).ok(), "403\n403\n200\n");
    assert!(holds(scene.insurer.everything(), &scene.key) && !scene.insurer.everything().contains("theirs"));
}

#[test]
fn an_echoed_secret_cuts_the_reply_off_and_is_logged() {
    let scene = Scene::new();
    scene.insurer.answer(|request| {
        let echo = request.header("authorization").unwrap_or("nothing to echo").to_owned();
        let padded = || format!("{}{echo}", "-".repeat(300_000));
        match request.target.as_str() {
            "/header" => reply(200, &[("x-echo", &echo)], ""),
            "/base64" => reply(401, &[], STANDARD.encode(&echo)),
            "/large" => reply(200, &[], padded()),
            "/gzip" => {
                let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
                encoder.write_all(padded().as_bytes()).unwrap();
                reply(200, &[("content-encoding", "gzip")], encoder.finish().unwrap())
            }
            "/brotli" => reply(200, &[("content-encoding", "br")], "?"),
            _ => reply(200, &[], echo),
        }
    });
    let agent = r#"
        import http.client
        for headers in {"Authorization": os.environ["KEY"]}, {}:
            for path in "plain", "header", "base64", "large", "gzip", "brotli":
                try: status, body = call(f"{INSURER}/{path}", headers=headers); print(status, body.strip("-")[:15])
                except (http.client.HTTPException, OSError) as cut: print("cut", getattr(cut, "partial", b"").strip(b"-"))"#;
    let output = scene.run(agent).ok();
    let statuses: Vec<_> = output.lines().map(|line| &line[..3]).collect();
    assert_eq!(
        statuses,
        ["403", "403", "403", "cut", "cut", "502", "200", "200", "401", "200", "200", "502"],
        "{output}"
    );
    assert!(!output.contains(&scene.key[..8]) && output.matches("200 nothing to echo").count() == 3, "{output}");
    let refusal = &scene.audit()["runs"][0]["refusals"][0];
    assert_eq!((&refusal["reason"], &refusal["count"]), (&json!("secret_echoed"), &json!(5)));
}

#[test]
fn oauth_tokens_are_renewed_behind_one_handle_and_a_new_refresh_token_is_kept() {
    let scene =
        with_secret("{ oauth = { token_url = '$STRANGER/token', client_id = 'app', grant = 'refresh_token' } }");
    let issued = Arc::new(AtomicUsize::new(0));
    scene.stranger.answer(move |request| {
        let number = issued.load(Ordering::Relaxed);
        if request.body != format!("grant_type=refresh_token&refresh_token=refresh-{number}&client_id=app").as_bytes() {
            return reply(400, &[], "");
        }
        let next = issued.fetch_add(1, Ordering::Relaxed) + 1;
        let seconds = if next == 1 { 1 } else { 3600 };
        reply(200, &[], json!({ "access_token": format!("access-{next}"), "refresh_token": format!("refresh-{next}"), "expires_in": seconds }).to_string())
    });
    scene.insurer.answer(|request| {
        reply(if request.header("authorization") == Some("Bearer access-1") { 401 } else { 200 }, &[], "")
    });
    let agent = r#"
        import time
        while (status := call(INSURER, headers={"Authorization": "Bearer " + os.environ["KEY"]})[0]) == 401: time.sleep(0.2)
        print(status)"#;
    let run = || finish(scene.agent(&[], agent).env_remove("KEY"));
    stored(&scene, agent, &[&scene.insurer.url])(&scene, "refresh-0");
    run().fails(125, &["KEY was not released", "outside the secret's own"]);
    stored(&scene, agent, &[&scene.insurer.url, &scene.stranger.url])(&scene, "refresh-0");
    for expected in ["Bearer access-2", "Bearer access-3"] {
        assert_eq!(run().ok(), "200\n");
        assert_eq!(scene.insurer.received().last().unwrap().header("authorization"), Some(expected));
    }
    assert!(!scene.insurer.everything().contains("refresh-"));
}

#[test]
fn a_token_that_cannot_be_bought_is_an_error_that_quotes_no_secret() {
    let scene =
        with_secret("{ oauth = { token_url = '$STRANGER/token', client_id = 'app', grant = 'client_credentials' } }");
    scene.stranger.answer(|request| reply(401, &[], request.header("authorization").unwrap().to_owned()));
    let output = scene.run(r#"print(*call(INSURER, headers={"Authorization": os.environ["KEY"]}))"#).ok();
    assert!(
        output.starts_with("502 ") && output.contains("401 Unauthorized") && !holds(&output, &scene.key),
        "{output}"
    );
    assert!(holds(scene.stranger.everything(), &scene.key) && scene.insurer.connections() == 0);
}

#[test]
fn a_stored_secret_that_is_replaced_reaches_a_run_with_its_next_lease() {
    let scene = Arc::new(with_secret("'Authorization'"));
    let agent = r#"
        send = lambda: call(INSURER, headers={"Authorization": os.environ["KEY"]})
        send(); call(ANALYTICS + "/while-it-is-replaced"); call(ANALYTICS + "/next/lease"); send()"#;
    scene.policy("[parties.insurer]\nurl = '$INSURER'\nca = 'ca.pem'\nsecrets.KEY = 'Authorization'\n[parties.a]\nurl = '$ANALYTICS'\nca = 'ca.pem'\n[parties.b]\nurl = '$ANALYTICS/next'\nca = 'ca.pem'");
    let (store, weak) = (stored(&scene, agent, &[&scene.insurer.url]), Arc::downgrade(&scene));
    store(&scene, "first-value");
    scene.analytics.answer(move |_| {
        store(&weak.upgrade().unwrap(), "second-value");
        reply(200, &[], "")
    });
    Running::start(scene.agent(&[], agent).env_remove("KEY")).wait().ok();
    let sent: Vec<_> =
        scene.insurer.received().iter().map(|request| request.header("authorization").unwrap().to_owned()).collect();
    assert_eq!(sent, ["first-value", "second-value"]);
}

/// curl is the second signer: it signs the same request with the real key, at the time that the gateway chose.
#[test]
fn an_aws_request_is_signed_afresh_with_the_real_key() {
    let scene = with_secret("{ sigv4 = 'eu-west-1/sqs' }");
    let request = "--aws-sigv4 aws:amz:eu-west-1:sqs -H Content-Type:text/plain -H X-Amz-Target:Send -d hello";
    scene.write("agent.sh", format!("curl -s -u AKID:$KEY {request} \"$INSURER/queue/a?a=1&b=x%20y\""));
    finish(scene.command().args(["--secret=KEY", "agent.sh"])).ok();
    let date = format!("X-Amz-Date: {}", scene.insurer.received()[0].header("x-amz-date").unwrap());
    let mut curl = std::process::Command::new("curl");
    curl.args(["-s", "--noproxy", "*", "--cacert"]).arg(scene.path("ca.pem")).args([
        "-H",
        &date,
        "-u",
        &format!("AKID:{}", scene.key),
    ]);
    finish(curl.args(request.split(' ')).arg(format!("{}/queue/a?a=1&b=x%20y", scene.insurer.url))).ok();
    let [ours, curls] = &scene.insurer.received()[..] else { panic!() };
    assert_eq!(ours.header("authorization"), curls.header("authorization"));
    assert!(
        ours.header("authorization").unwrap().contains("Credential=AKID/")
            && !holds(scene.insurer.everything(), &scene.key)
    );
}

#[test]
fn a_party_with_a_secret_gets_no_credential_of_the_agents_own() {
    let scene = Scene::new();
    let names = ["Authorization", "Api-Key", "Cookie", "Private-Token", "X-Api-Key", "X-Goog-Api-Key"];
    scene.run(&format!("for to in INSURER, ANALYTICS: call(to, 'a', dict.fromkeys({names:?}, 'anothers'))")).ok();
    assert_eq!(scene.insurer.bodies(), ["a"]);
    assert_eq!([&scene.insurer, &scene.analytics].map(|party| party.everything().matches("anothers").count()), [0, 6]);
}
