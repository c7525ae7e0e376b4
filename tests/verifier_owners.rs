//! Every call in the verifier's OpenAPI document, made by a stranger with the names and ids of an owner's things.

use serde_json::{Map, Value, json};

use crate::formats::{copy, fixture};
use crate::support::{Caller, Mock, Owner, ServedVerifier, finish};
use crate::verifier_api::{document, exchange};

/// What they take cannot be made from a schema, so the stranger makes them with commands.
const BY_COMMAND: [&str; 9] = [
    "POST /v1/approvals/webhook",
    "POST /v1/grants",
    "POST /v1/keys",
    "POST /v1/releases",
    "GET /v1/runs/admit",
    "POST /v1/runs/attest",
    "POST /v1/secrets",
    "POST /v1/tokens",
    "POST /v1/vault",
];
/// They take evidence or a waiting question, which only other tests can give them. Or they end the token.
const NOT_HERE: [&str; 6] = [
    "POST /v1/appraisals",
    "POST /v1/approvals/answer",
    "POST /v1/evidence",
    "POST /v1/peers/hand-over",
    "POST /v1/peers/meet",
    "POST /v1/sign-out",
];

fn call(verifier: &ServedVerifier, caller: &Caller, line: &str, arguments: &Map<String, Value>) -> (u16, Value) {
    let text = |(name, value): (&String, &Value)| format!("{name}={}", value.as_str().unwrap());
    let (line, body) = match line.starts_with("GET") {
        true => (format!("{line}?{}", Vec::from_iter(arguments.iter().map(text)).join("&")), String::new()),
        false => (line.to_owned(), json!(arguments).to_string()),
    };
    let headers = format!("Authorization: Bearer {}\r\nContent-Length: {}\r\n", caller.token, body.len());
    let (status, _, answer) = exchange(verifier, &line, &headers, &body).unwrap();
    (status, answer)
}

/// Each call that needs a token, with the names of the arguments that it requires.
fn calls(document: &Value) -> Vec<(String, Vec<String>)> {
    let mut calls = Vec::new();
    for (path, methods) in document["paths"].as_object().unwrap() {
        for (method, call) in methods.as_object().unwrap().iter().filter(|(_, call)| call["security"] != json!([])) {
            let body = &call["requestBody"]["content"]["application/json"]["schema"];
            let body = body["$ref"].as_str().and_then(|to| document.pointer(&to[1..])).unwrap_or(body);
            let in_query = call["parameters"].as_array().into_iter().flatten().filter(|it| it["required"] == true);
            let names = in_query.map(|it| &it["name"]).chain(body["required"].as_array().into_iter().flatten());
            calls.push((
                format!("{} {path}", method.to_uppercase()),
                names.map(|it| it.as_str().unwrap().into()).collect(),
            ));
        }
    }
    calls.retain(|(line, _)| !BY_COMMAND.iter().chain(&NOT_HERE).any(|it| it == line));
    calls
}

/// Under the names that the owner's things have.
fn fill_every_store(stranger: &Owner, webhook: &str) {
    let scene = &stranger.scene;
    let mut release = scene.command_for(&["release", "--series=desk", "--sandboxes", "--version=9", "--minimum=9"]);
    scene.write("release.json", finish(&mut release).ok());
    let mut secret = scene.cloister(&["secret", "add", "STORED", "--url=https://a.test", "--simulate"]);
    finish(secret.env("STORED", "another").envs(stranger.variables.clone())).ok();
    for words in [
        &format!("approvals webhook set {webhook}"),
        "grant add customer.note --to insurer",
        "series publish release.json",
        "token create --role auditor",
        "vault put note record --tag note --simulate",
    ] {
        stranger.does(words).ok();
    }
    stranger.run("call(INSURER, read())").ok();
}

#[test]
fn no_call_shows_or_changes_what_is_another_owners() {
    let mut verifier = ServedVerifier::start(&[]);
    verifier.take_process().stop();
    std::fs::remove_dir_all(verifier.path("home")).unwrap();
    copy(&fixture("home"), &verifier.path("home"));
    let webhook = Mock::without_tls();
    verifier.restart(&["--simulate", &format!("--allow-webhook=localhost:{}", webhook.port)]);
    let [owner, stranger] = ["local", "stranger"].map(|name| verifier.caller(name, "owner"));
    let own = |line: &str, arguments: Value| call(&verifier, &owner, line, arguments.as_object().unwrap()).1;
    own("POST /v1/agents/revoke", json!({ "name": "retired-agent" }));
    let first = |path: &str| own(&format!("GET /v1/{path}"), json!({}))[0].take();
    let run = own("POST /v1/ledger/search", json!({}))["runs"][0].take();
    let things = json!({
        "sandbox": run["sandbox"], "sandboxes": [run["sandbox"]], "measurement": run["measurement"],
        "workload": run["workload"], "digest": run["workload"], "key": first("keys")["key"], "kept": first("kept")["kept"],
        "subject": "customer:7", "guess": "https://a.test", "allowed": true,
    });
    let ids = [("grants", first("grants")), ("tokens", first("tokens")), ("verdicts", first("verdicts"))];
    let argument = |line: &str, name: &str| match name {
        "name" if line.contains("secrets") => json!("STORED"),
        "name" if line.contains("agents") => json!("retired-agent"),
        "name" => json!("note"),
        "id" => ids.iter().find(|(kind, _)| line.contains(kind)).map_or(&run["workload"], |(_, it)| &it["id"]).clone(),
        _ => things.get(name).unwrap_or_else(|| panic!("give this test a {name} for {line}")).clone(),
    };
    let all: Vec<(_, Map<_, _>)> = calls(&document(&verifier))
        .into_iter()
        .map(|(line, names)| (line.clone(), names.iter().map(|name| (name.clone(), argument(&line, name))).collect()))
        .collect();
    let only_reads = |line: &str| {
        line.starts_with("GET") || ["/get", "/search", "/pseudonym", "/subject"].iter().any(|it| line.ends_with(it))
    };
    let seen_by = |caller: &Caller| {
        let reads = all.iter().filter(|(line, _)| only_reads(line));
        Vec::from_iter(reads.map(|(line, arguments)| (line, call(&verifier, caller, line, arguments))))
    };

    let before = seen_by(&owner);
    // The owner has none of these to hide.
    let empty = [
        "GET /v1/ledger/capture",
        "GET /v1/policy",
        "GET /v1/approvals",
        "GET /v1/approvals/webhook",
        "GET /v1/references",
    ];
    for ((line, owners), (_, strangers)) in before.iter().zip(seen_by(&stranger)) {
        let is_absent = *line == "GET /v1/approvals/question";
        assert_eq!(owners.0, if is_absent { 404 } else { 200 }, "{line}: {owners:?}");
        assert!(is_absent || empty.contains(&line.as_str()) || *owners != strangers, "{line}: {strangers:?}");
        let shown = strangers.1.to_string();
        for private in ["STORED", "customer.", "retired-agent", "desk", "notes", things["key"].as_str().unwrap()] {
            assert!(!shown.contains(private), "{line}: {shown}");
        }
    }
    fill_every_store(&Owner::at(&verifier, "stranger"), &webhook.url);
    for (line, arguments) in all.iter().filter(|(line, _)| !only_reads(line)) {
        let (status, answer) = call(&verifier, &stranger, line, arguments);
        assert!([200, 404].contains(&status), "{line}: {answer}");
    }
    assert_eq!(seen_by(&owner), before);
}
