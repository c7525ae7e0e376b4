//! Answers from the ledger, beside what the parties received.

use std::fs;

use cloister_verifier::api::{ErasePseudonyms, ExplainRun, Export, GetCapture, GetProof, Search};
use serde_json::{Value, json};

use crate::support::{Finished, Owner, Running, Scene, ServedVerifier, cloister, eventually, finish};

const PURPOSE: &str = "=SUM(1,\"a\");@b";

/// Ann's record goes to the insurer twice and is refused to analytics. Then Bob's note goes to analytics.
fn two_runs() -> Scene {
    let scene = Scene::new();
    let grants = "allow.'customer.record' = ['insurer']\nallow.note = ['analytics']";
    for (agent, tag, script) in [
        ("claims", "customer.record@customer:1", "[call(to, read()) for to in (INSURER, INSURER, ANALYTICS)]"),
        ("notes", "note@customer:02", "call(ANALYTICS, read())"),
    ] {
        scene.parties(&format!("purpose = '{PURPOSE}'\nagent.name = '{agent}'\n{grants}"), "", "");
        finish(scene.command().args(["--secret=KEY", &format!("--vault={tag}=record"), scene.script(script)]));
    }
    assert_eq!([scene.insurer.bodies().len(), scene.analytics.bodies().len()], [2, 1]);
    scene
}

fn audit(scene: &Scene, words: &str) -> Finished {
    finish(scene.cloister(&["audit"]).args(words.split_whitespace()).arg("--simulate"))
}

fn rows(scene: &Scene, filters: &str) -> Vec<Value> {
    audit(scene, &format!("query --format=json {filters}")).json()["rows"].as_array().unwrap().clone()
}

#[test]
fn each_filter_finds_what_left_and_nothing_else() {
    let scene = two_runs();
    let found = |filters: &str| {
        let mut to_parties = rows(&scene, filters);
        to_parties.retain(|row| row["party"] != "caller");
        let words = |row: &Value| format!("{} {} {}", row["verdict"], row["tags"][0], row["party"]).replace('"', "");
        to_parties.iter().map(words).collect::<Vec<_>>()
    };
    let [sent, refused, note] =
        ["sent customer.record insurer", "refused customer.record analytics", "sent note analytics"];
    let first = rows(&scene, "--party=insurer").remove(0);
    assert_eq!([&first["requests"], &first["exact"], &first["simulated"]], [&json!(2), &json!(true), &json!(true)]);
    let (time, run) = (first["time"].as_str().unwrap(), first["run"].as_str().unwrap());
    for (filters, expected) in [
        ("", &[sent, refused, note][..]),
        ("--tag=customer.* --verdict=sent", &[sent]),
        ("--party=analytics", &[refused, note]),
        ("--agent=notes", &[note]),
        ("--subject=customer:1", &[sent, refused]),
        ("--subject=customer:2", &[note]),
        ("--subject=customer:1 --tag=note", &[]),
        ("--subject=customer:3", &[]),
        (&format!("--run={run}"), &[sent, refused]),
        (&format!("--until={time}"), &[]),
        (&format!("--since={time} --until={time:.10} --party=insurer"), &[sent]),
        ("--since=2999-01-01", &[]),
    ] {
        assert_eq!(found(filters), expected, "{filters}");
    }

    let report = audit(&scene, "subject customer:1").ok();
    assert!(report.contains("sent     customer.record to insurer") && !report.contains("note to"), "{report}");
    finish(&mut scene.cloister(&["audit", "erase", run])).ok();
    assert_eq!(rows(&scene, "--subject=customer:3 --party=insurer")[0]["concerns"], "perhaps");
    assert_eq!(rows(&scene, "--subject=customer:2 --agent=notes")[0]["concerns"], "surely");
    audit(&scene, "query --tag=note@customer:2").fails(2, &["takes a category"]);
    assert!(audit(&scene, "query --since=31.01.2031").stderr.contains("write a day"));
}

#[test]
fn an_answer_comes_in_each_format_and_only_from_a_bundle_that_verifies() {
    let scene = two_runs();
    scene.audit();
    let query = |format: &str| {
        let mut query = cloister(&scene.path("auditor"));
        query.args(["audit", "query", "--simulate", "--party=insurer", "--format", format, "--bundle"]);
        finish(query.arg(scene.path("bundle")))
    };
    let (bundle, row) = (fs::read_to_string(scene.path("bundle")).unwrap(), query("json").json()["rows"][0].take());
    let entry = bundle.lines().nth(row["entry"].as_u64().unwrap() as usize + 1).unwrap();
    assert!(entry.contains("lease_opened") && entry.contains("insurer") && row["purpose"] == PURPOSE);
    assert!(query("csv").ok().contains(r#",claims,"'=SUM(1,""a"");'@b",true,"#));
    assert!(query("table").ok().starts_with("ENTRY  TIME") && query("table").stderr.contains("SIMULATED"));
    let event = query("ocsf").json();
    assert_eq!([&event["type_uid"], &event["dst_endpoint"]["name"]], [&json!(600399), &json!("insurer")]);
    let record = query("otlp").json()["resourceLogs"][0]["scopeLogs"][0]["logRecords"][0].take();
    assert_eq!(record["body"]["stringValue"], "SIMULATED: sent customer.record to insurer");

    scene.write("bundle", &bundle[..bundle.trim_end().rfind('\n').unwrap() + 1]);
    let cut = query("csv");
    assert!(cut.status == 1 && cut.stdout.is_empty() && cut.stderr.contains("no answer"), "{cut:#?}");
}

#[test]
fn a_part_of_the_ledger_answers_alike_and_says_what_it_is() {
    let scene = two_runs();
    let runs = scene.audit()["runs"].take();
    let first = runs[0]["sandbox"].as_str().unwrap();
    for filters in ["--subject=customer:1", "--subject=customer:2", "--since=2000-01-01", &format!("--run={first}")] {
        assert_eq!(rows(&scene, &format!("--indexed {filters}")), rows(&scene, filters), "{filters}");
    }
    let basis = audit(&scene, "query --indexed --subject=customer:2").stderr;
    assert!(basis.contains("1 run, 1 on") && basis.contains("none belongs to a run that was asked for"), "{basis}");

    audit(&scene, "verify bundle --save-trust=trust.toml").ok();
    scene.run("").ok();
    let export = |more: &str| {
        finish(scene.cloister(&["audit", "export", "part", "--run", first]).args(more.split_whitespace())).ok()
    };
    export("");
    assert_eq!(audit(&scene, "verify part --json").json()["runs"], json!([runs[0]]));
    assert!(audit(&scene, "verify part --trust=trust.toml").stdout.contains("export it with the same --trust"));
    export("--trust=trust.toml");
    assert_eq!(audit(&scene, "verify part --trust=trust.toml --json").json()["anchored"], true);
}

#[test]
fn a_raw_report_is_traced_to_its_run_and_a_page_holds_text_as_text() {
    let scene = Scene::new();
    scene.parties("purpose = '<script>&'\nallow.'customer.record' = ['insurer', 'caller']", "", "");
    (0..2).for_each(|_| drop(scene.run("call(INSURER, read()), call(ANALYTICS)").ok()));
    let (runs, bundle) = (scene.audit()["runs"].take(), fs::read_to_string(scene.path("bundle")).unwrap());
    let launch: Value =
        serde_json::from_str(bundle.lines().rfind(|line| line.contains(r#"{"launch":"#)).unwrap()).unwrap();
    scene.write("report.txt", launch["event"]["launch"]["evidence"][0].as_str().unwrap());
    let said = audit(&scene, "verify bundle --report=report.txt --html=page.html").ok();
    assert!(
        said.contains(&format!("evidence of run 2, in the sandbox {}", runs[1]["sandbox"].as_str().unwrap())),
        "{said}"
    );
    let page = fs::read_to_string(scene.path("page.html")).unwrap();
    assert!(
        page.contains("&lt;script&gt;&amp;") && !page.contains("<script") && page.contains("2 runs were on SIMULATED")
    );
    assert!(
        page.contains("<td>customer.record<td>insurer<td>2") && page.contains("<td>analytics (no grant)<td>2"),
        "{page}"
    );

    finish(&mut scene.cloister(&["audit", "export", "part", "--run", runs[0]["sandbox"].as_str().unwrap()])).ok();
    let unknown = audit(&scene, "verify part --report=report.txt");
    assert!(unknown.status == 1 && unknown.stdout.contains("not from any sandbox"), "{unknown:#?}");
    audit(&scene, "verify part --report=ca.pem").fails(2, &["holds no SEV-SNP report"]);
}

#[test]
fn a_tail_prints_each_new_row_once() {
    let scene = Scene::new();
    scene.run("call(INSURER, read())").ok();
    let mut tail = Running::start(&mut scene.cloister(&["audit", "tail", "--simulate", "--verdict=refused"]));
    eventually("it followed", || tail.stderr().contains("following"));
    scene.run("call(ANALYTICS, read())").ok();
    tail.await_output("SIMULATED: refused customer.record to analytics (no grant)");
    scene.run("call(STRANGER)").ok();
    assert_eq!(tail.await_output("undeclared destination").lines().count(), 2);
    let mut again = Running::start(&mut scene.cloister(&["audit", "tail", "--simulate", "--from=0", "--format=csv"]));
    assert!(again.await_output(",insurer,").starts_with("entry,time,"));
}

#[test]
fn the_ledgers_calls_give_another_owner_nothing_and_an_auditor_no_subject() {
    let verifier = ServedVerifier::start(&["--simulate"]);
    let (acme, _) = (Owner::at(&verifier, "acme"), Owner::at(&verifier, "other"));
    let key = acme.does("audit key auditor.key").ok();
    acme.scene.parties(
        &format!("allow.'customer.*' = ['insurer', 'caller', 'auditor']\ncapture.key = '{}'", key.trim()),
        "",
        "",
    );
    let data = "--vault=customer.record@customer:1=record";
    finish(acme.scene.command().envs(acme.variables.clone()).args([
        data,
        "--secret=KEY",
        acme.scene.script("call(INSURER, read())"),
    ]))
    .ok();
    let [owner, auditor, other] =
        [("acme", "owner"), ("acme", "auditor"), ("other", "owner")].map(|it| verifier.caller(it.0, it.1));
    let search = |terms: Value| serde_json::from_value::<Search>(terms).unwrap();
    let captured = auditor.ok(&search(json!({ "verdict": "captured" }))).rows.remove(0);
    let (sandbox, digest) = (
        serde_json::from_value(captured["run"].clone()).unwrap(),
        serde_json::from_value(captured["capture"].clone()).unwrap(),
    );

    let by_subject = search(json!({ "subject": "customer:1", "party": "insurer" }));
    assert_eq!([&owner, &other].map(|it| it.ok(&by_subject).total_rows), [1, 0]);
    assert_eq!([&auditor, &other].map(|it| it.ok(&Search::default()).total_runs), [1, 0]);
    assert_eq!([&auditor, &other].map(|it| it.ok(&GetCapture { digest }).content.is_some()), [true, false]);
    assert!(auditor.ok(&ExplainRun { sandbox }).outcome.accepted && other.ok(&GetProof::default()).size == 1);
    let export = |terms: Value| serde_json::from_value::<Export>(terms).unwrap();
    assert_eq!(
        [auditor.refusal(&by_subject), auditor.refusal(&export(json!({ "subject": "customer:1" })))],
        ["forbidden"; 2]
    );
    let refusals = [
        other.refusal(&ExplainRun { sandbox }),
        other.refusal(&search(json!({ "run": sandbox }))),
        other.refusal(&export(json!({ "run": sandbox }))),
        other.refusal(&ErasePseudonyms { sandbox }),
    ];
    assert_eq!(
        (refusals, other.refusal(&GetProof { entry: Some(1), extends: None })),
        (["not_found"; 4].map(String::from), "bad_request".into())
    );
}

#[test]
fn a_part_of_a_log_answers_only_what_it_must_hold() {
    let scene = two_runs();
    let runs = scene.audit()["runs"].take();
    let [first, second] = [0, 1].map(|index| runs[index]["sandbox"].as_str().unwrap().to_owned());
    let export = |words: &str| finish(scene.cloister(&["audit", "export", "part"]).args(words.split(' '))).ok();
    let refuses =
        |question: &str| audit(&scene, &format!("query --bundle=part {question}")).fails(2, &["need not hold"]);
    export(&format!("--run {first}"));
    assert!(!rows(&scene, &format!("--bundle=part --run {first}")).is_empty());
    refuses(&format!("--run {second}"));
    refuses("");
    export("--since 2020-01-01 --until 2020-12-31");
    assert!(rows(&scene, "--bundle=part --since 2020-01-01 --until 2020-12-31").is_empty());
    for wider in
        ["--since 2019-12-31 --until 2020-12-31", "--since 2020-01-01 --until 2021-01-01", "--since 2020-01-01"]
    {
        refuses(wider);
    }
}
