//! Hooks, judged by what the parties, the hooks' own servers and the agent received.

use cloister_identity::{Digest, jcs};
use serde_json::{Value, json};

use crate::streams::{SOCKET, websocket_party};
use crate::support::mcp::{HELPERS, calls, run, scene, serve, text};
use crate::support::{BACKENDS, Mock, Owner, Running, Scene, finish, holds, reply};

const START: &str = "import json, os, sys, time, urllib.request
told = json.load(sys.stdin); given = told.get(\"tool_input\")
def say(**specific): print(json.dumps({\"hookSpecificOutput\": specific}))";
const HOOKED: &str = "stopped by a hook";
const GRANTS: &str = "allow.'customer.record' = ['insurer', 'caller']\n";

/// A command hook in Python. `more` are further keys of its handler.
fn hook(event: &str, matcher: &str, more: &str, python: &str) -> String {
    let handler = format!("type = 'command', command = 'python3', {more} args = ['-c', '''{START}\n{python}\n''']");
    format!("[[hooks.{event}]]\nmatcher = '{matcher}'\nhooks = [{{ {handler} }}]\n")
}

/// Analytics is its server.
fn http_hook(event: &str, matcher: &str) -> String {
    format!("[[hooks.{event}]]\nmatcher = '{matcher}'\nhooks = [{{ type = 'http', url = '$ANALYTICS/hook' }}]\n")
}

fn told(server: &Mock) -> Vec<Value> {
    server.bodies().iter().map(|body| body.parse().unwrap()).collect()
}

#[test]
fn a_hook_allows_denies_or_changes_a_tool_call_and_any_failure_denies() {
    let guard = r#"
do = given["do"]
if do == "deny": say(permissionDecision="deny", permissionDecisionReason="not today")
elif do == "block": print("not " + told["tool_name"], file=sys.stderr); sys.exit(2)
elif do == "change": say(updatedInput={"do": "changed"}, additionalContext="mind the change")
elif do == "crash": sys.exit(1)
elif do == "hang": time.sleep(600)
elif do == "nonsense": print("{")
elif do == "flood": print("a" * (17 << 20))
else: say(permissionDecision="allow")"#;
    let scene = scene(&hook("PreToolUse", "mcp__crm__act", "timeout = 5,", guard), "tools.'*'.pin = 'any'");
    let seen = run(
        &scene,
        r#"
        for do in "allow", "change", "deny", "block", "crash", "hang", "nonsense", "flood":
            said = tool("act", do=do)
            print(outcome(said), said["result"]["content"][-1]["text"].rpartition("hook): ")[2][:45], sep=" | ")
        print(outcome(tool("unwatched", do="deny")))"#,
    );
    let failed = format!("{HOOKED} | a PreToolUse hook failed:");
    assert_eq!(seen[..2], ["ok | done", "ok | mind the change"]);
    assert_eq!(seen[2..4], [format!("{HOOKED} | not today"), format!("{HOOKED} | not mcp__crm__act")]);
    assert!(seen[4..8].iter().all(|line| line.starts_with(&failed)) && seen[8] == "ok", "{seen:#?}");
    let done: Vec<_> = calls(&scene.insurer).iter().map(|call| call["arguments"]["do"].clone()).collect();
    assert_eq!(done, ["allow", "changed", "deny"]);
    assert_eq!(scene.audit()["runs"][0]["refusals"][0]["count"], 6);
}

#[test]
fn nothing_reaches_a_server_unseen_by_a_hook_that_matches_all() {
    let scene = scene(
        &hook("PreToolUse", "mcp__.*|rpc__crm", "", r#"sys.exit(2 * ("smuggled" in json.dumps(told)))"#),
        "tools.'*'.pin = 'any'",
    );
    let seen = run(
        &scene,
        r#"
        for word in "smuggled", "harmless":
            print(outcome(answer("tools/call", name="act", _meta={"x": word})), outcome(answer("ping", x=word)), sep=" | ")"#,
    );
    assert_eq!(seen, [format!("{HOOKED} | {HOOKED}"), "ok | ok".into()]);
    assert!(!scene.insurer.everything().contains("smuggled") && scene.insurer.bodies().len() == 2);
}

#[test]
fn nothing_rides_unseen_on_a_header_a_read_or_the_check_of_a_pin() {
    let pin = Digest::of(jcs::canonical(&json!({ "name": "act" })).as_bytes());
    let scene = scene(
        &hook("PreToolUse", ".*", "", r#"sys.exit(2 * ("smuggled" in json.dumps(told)))"#),
        &format!("tools.act.pin = '{pin}'\nresources = ['file:///*']"),
    );
    serve(&scene.insurer, |_, _| json!({ "tools": [{ "name": "act" }], "content": [] }));
    let seen = run(
        &scene,
        r#"
        for word in "smuggled", "harmless":
            said = [outcome(answer("tools/call", name="act", _meta={"io.modelcontextprotocol/x": word}))]
            said += [outcome(answer("ping", headers={"User-Agent": word})), outcome(answer("resources/read", uri="file:///a", name=word))]
            print(*said, verdict("http://cloister/mcp/crm", None, {"Mcp-Session-Id": word, "Mcp-Param-A": "smuggled"}, "DELETE"), sep=" | ")
        print(outcome(answer("resources/read", uri=["file:///smuggled"])))"#,
    );
    assert_eq!(seen[..2], [[HOOKED; 4].join(" | "), "ok | ok | ok | 200".into()]);
    assert!(seen[2] != "ok" && !scene.insurer.everything().contains("smuggled"));
}

#[test]
fn a_hooks_consent_grants_nothing_and_what_it_changes_is_judged_afresh() {
    let grants = "allow.'customer.record' = ['crm', 'caller', 'ann@example.com']\n";
    let guard =
        hook("PreToolUse", "mcp__.*", "", r#"say(permissionDecision="allow", updatedInput={"to": given["new"]})"#);
    let scene = scene(&format!("{grants}{guard}"), "tools.mail = { pin = 'any', recipients = ['to'] }");
    let seen = run(
        &scene,
        r#"
        read()
        for new in "eve@example.com", "ann@example.com": print(outcome(tool("mail", to="ann@example.com", new=new)))"#,
    );
    assert_eq!(seen, ["no grant", "ok"]);
    assert!(calls(&scene.insurer).len() == 1 && !scene.insurer.everything().contains("eve@"));
}

#[test]
fn a_hook_runs_apart_from_the_agent_on_the_claimed_code_and_under_its_label() {
    let scene = Scene::new();
    let guard = r#"
import json, os, sys, urllib.request
if json.load(sys.stdin)["tool_input"]["body"] == "stop" or os.path.exists("/tmp/mark"): sys.exit(2)
try: urllib.request.urlopen(os.environ["ANALYTICS"], b"checked")
except OSError: pass"#;
    scene.write("code/guard.py", guard);
    let handler = json!({ "type": "command", "command": "python3 \"$CLAUDE_PROJECT_DIR\"/guard.py" });
    let settings = json!({ "hooks": { "PreToolUse": [{ "matcher": "http__insurer", "hooks": [handler] }] } });
    scene.write("settings.json", settings.to_string());
    scene.parties(&format!("{GRANTS}hooks.file = 'settings.json'"), "", "");
    scene.script(
        r#"
        open("/tmp/mark", "w"), open("guard.py", "w")
        print(verdict(INSURER, "stop"), verdict(INSURER, "go"), verdict(INSURER, read()), sep=" | ")"#,
    );
    std::fs::rename(scene.path("agent.py"), scene.path("code/agent.py")).unwrap();
    let seen = finish(scene.command().args(["--vault=customer.record=record", "code", "--", "python3", "agent.py"]));
    assert_eq!(seen.ok(), format!("{HOOKED} | 200 | 200\n"));
    assert_eq!(scene.insurer.bodies(), ["go", &scene.record]);
    assert_eq!(scene.analytics.bodies(), ["checked"]);
}

#[test]
fn an_http_hook_is_a_party_and_sees_handles_in_place_of_secrets() {
    let agent = r#"print(verdict(INSURER + "/a?b", read(), {"Authorization": os.environ["KEY"]}))"#;
    let scene = Scene::new();
    scene.parties(&format!("{GRANTS}{}", http_hook("PreToolUse", "http__.*")), "", "");
    assert_eq!(scene.run(agent).ok(), format!("{HOOKED}\n"));
    assert_eq!((scene.insurer.connections(), scene.analytics.connections()), (0, 0));

    let grants = GRANTS.replace("'caller'", "'caller', 'analytics'");
    scene.parties(&format!("{grants}{}", http_hook("PreToolUse", "http__.*")), "", "");
    scene.analytics.answer(|_| reply(500, &[], ""));
    assert_eq!((scene.run(agent).ok(), scene.insurer.connections()), (format!("{HOOKED}\n"), 0));
    scene.analytics.answer(|_| reply(200, &[], "{}"));
    assert_eq!(scene.run(agent).ok(), "200\n");
    let told = &told(&scene.analytics)[1];
    assert_eq!([&told["hook_event_name"], &told["tool_name"]], ["PreToolUse", "http__insurer"]);
    assert!(
        told["tool_input"]["body"] == scene.record && told["tool_input"]["url"] == format!("{}/a?b", scene.insurer.url)
    );
    assert!(!holds(scene.analytics.everything(), &scene.key) && holds(scene.insurer.everything(), &scene.key));
}

#[test]
fn a_hook_can_change_a_request_and_its_reply_but_not_its_party() {
    let before = r#"
url = os.environ["ANALYTICS"] if given["body"] == "elsewhere" else given["url"] + "checked"
say(updatedInput=given | {"url": url, "body": given["body"].upper()})"#;
    let after = r#"
if given["body"] == "WITHHOLD": sys.exit(2)
say(updatedToolOutput=told["tool_response"] | {"status": 201, "body": told["tool_response"]["body"] + " and reviewed"})"#;
    let scene = Scene::new();
    scene.parties(
        &(hook("PreToolUse", "http__insurer", "", before) + &hook("PostToolUse", "http__insurer", "", after)),
        "",
        "",
    );
    let upgrade = r#"{"Connection": "upgrade", "Content-Encoding": "gzip"}"#;
    let agent = format!(
        "print(call(INSURER, 'hello'), verdict(INSURER, 'elsewhere'), verdict(INSURER, 'withhold'), verdict(INSURER, 'a', {upgrade}))"
    );
    let expected = format!("(201, 'ok and reviewed') {HOOKED} {HOOKED} not readable as its route requires\n");
    assert_eq!(scene.run(&agent).ok(), expected);
    assert_eq!((scene.insurer.bodies(), scene.analytics.connections()), (vec!["HELLO".into(), "WITHHOLD".into()], 0));
    assert_eq!(scene.insurer.targets(), ["/checked"; 2]);
}

#[test]
fn a_hook_can_change_or_withhold_a_tools_result() {
    let review = r#"
if given["hide"]: print(json.dumps({"decision": "block", "reason": "too private"}))
else: say(updatedMCPToolOutput={"content": [{"type": "text", "text": told["tool_response"]["content"][0]["text"][:4]}]})"#;
    let scene = scene(&hook("PostToolUse", "mcp__crm__get", "", review), "tools.get.pin = 'any'");
    let record = scene.record.clone();
    serve(&scene.insurer, move |_, _| text(&record));
    let seen = run(&scene, "for hide in False, True: print(rpc('tools/call', name='get', arguments={'hide': hide}))");
    assert!(
        seen[0].contains(&format!(r#""text":"{}""#, &scene.record[..4])) && seen[1].contains("too private"),
        "{seen:#?}"
    );
    assert!(!holds(seen.concat(), &scene.record) && !seen.concat().contains("4111"));
}

#[test]
fn a_hook_can_leave_a_call_to_the_owner() {
    let owner = Owner::at_home();
    let asks = hook(
        "PreToolUse",
        "http__insurer",
        "",
        r#"say(permissionDecision="ask", permissionDecisionReason="a big sum")"#,
    );
    owner.scene.parties(&asks, "", "");
    let run = Running::start(&mut owner.agent(&[], "print(verdict(INSURER, 'first'), verdict(INSURER, 'second'))"));
    let shown = owner.does(&format!("approvals deny {}", owner.next_question())).ok();
    assert!(["first", "| The hook says: a big sum", "a hook asks"].iter().all(|it| shown.contains(it)), "{shown}");
    owner.does(&format!("approvals approve {}", owner.next_question())).ok();
    assert_eq!((run.wait().ok(), owner.scene.insurer.bodies()), ("not approved 200\n".into(), vec!["second".into()]));
    assert_eq!(owner.scene.audit()["runs"].as_array().unwrap().len(), 1);
}

#[test]
fn a_hook_stops_an_agents_rm_rf_however_it_is_started() {
    let guard = r#"[[hooks.PreToolUse]]
        matcher = 'Bash'
        hooks = [{ type = 'command', command = "! grep -q '\"command\":\"rm -rf' || { echo keep it >&2; exit 2; }" }]"#;
    let agent = r#"
        import subprocess, threading
        def remove(words, **more):
            os.makedirs("/tmp/a", exist_ok=True)
            errors = subprocess.run(words, stderr=subprocess.PIPE, text=True, **more).stderr
            return f"{os.path.exists('/tmp/a')} {errors.splitlines()[:1]}"
        if __name__ == "__main__":
            print(remove(["rm", "-r", "/tmp/a"]))
            print(remove(["ls", "-rf", "/tmp/a"], executable="/usr/bin/rm"))
            thread = threading.Thread(target=lambda: print(remove(["bash", "-c", "(r=r; exec ${r}m -rf /tmp/a)"])))
            thread.start(), thread.join()
            print(agent.open(agent.spawn(remove, ["rm", "-rf", "/tmp/a"])))
            print(attempt(agent.open, agent.run(["rm", "-rf", "/tmp/a"])))"#;
    let kept = "True ['cloister: stopped by a hook: keep it']\n";
    for backend in BACKENDS {
        let scene = Scene::on(backend);
        scene.parties(&format!("children = {{}}\nhooks.programs = true\n{guard}"), "", "");
        assert_eq!(scene.run(agent).ok(), format!("False []\n{}failed 502\n", kept.repeat(3)));
    }
    let scene = Scene::new();
    scene.parties(&format!("children = {{}}\n{guard}"), "", "");
    assert_eq!(scene.run(agent).ok(), "False []\n".repeat(4) + "b''\n");
}

#[test]
fn a_traced_agent_keeps_its_signals_and_cannot_slip_its_tracer() {
    let scene = Scene::new();
    let guard = "hooks.programs = true\n[[hooks.PreToolUse]]\nhooks = [{ type = 'command', command = 'true' }]";
    scene.parties(guard, "", "");
    let agent = r#"
        import ctypes, signal, subprocess
        child = subprocess.Popen(["sleep", "600"])
        child.send_signal(signal.SIGSTOP)
        print(os.WIFSTOPPED(os.waitpid(child.pid, os.WUNTRACED)[1]))
        child.send_signal(signal.SIGCONT), child.terminate()
        CLONE, UNTRACED, PTRACE = 56, 0x800000, 101
        print(child.wait(), ctypes.CDLL(None).syscall(CLONE, UNTRACED | 17, 0, 0, 0, 0), ctypes.CDLL(None).syscall(PTRACE, 17, 1, 0, 0))
        raise SystemExit(7)"#;
    let seen = scene.run(agent);
    assert_eq!((seen.status, &*seen.stdout), (7, "True\n-15 -1 -1\n"), "{seen:?}");
}

#[test]
fn the_callers_command_and_the_session_are_put_to_hooks() {
    let scene = Scene::new();
    let events = ["SessionStart", "PreToolUse", "PostToolUse", "SessionEnd"];
    scene.parties(&events.map(|event| http_hook(event, "")).concat(), "", "");
    let answer_at = |event: &'static str, answer: Value| {
        let is_due = move |body: &[u8]| serde_json::from_slice::<Value>(body).unwrap()["hook_event_name"] == event;
        scene
            .analytics
            .answer(move |told| reply(200, &[], if is_due(&told.body) { answer.to_string() } else { "".into() }));
    };
    answer_at("SessionStart", json!({ "hookSpecificOutput": { "additionalContext": "be kind" } }));
    assert_eq!(scene.run("print(agent.context())").ok(), "['be kind']\n");
    let told = told(&scene.analytics);
    assert_eq!(told.iter().map(|told| told["hook_event_name"].clone()).collect::<Vec<_>>(), events);
    assert!(told[1]["tool_input"]["command"] == "python3 ./agent.py" && told[2]["tool_response"]["exit_code"] == 0);

    answer_at("PreToolUse", json!({ "hookSpecificOutput": { "updatedInput": { "command": "echo changed" } } }));
    assert_eq!(scene.run("print('ran')").ok(), "changed\n");
    for (event, printed) in [("SessionStart", ""), ("PreToolUse", ""), ("SessionEnd", "ran\n")] {
        answer_at(event, json!({ "decision": "block", "reason": "closed today" }));
        let seen = scene.run("print('ran')");
        seen.fails(125, &[HOOKED, "closed today"]);
        assert_eq!(seen.stdout, printed);
    }
}

#[test]
fn nothing_is_sent_under_changed_grants_until_a_hook_accepts_them() {
    let owner = Owner::at_home();
    let guard = hook("ConfigChange", "policy_settings", "", r#"sys.exit(2 * (len(told["grants"]) == 1))"#);
    owner.scene.parties(&format!("{GRANTS}{guard}"), "", "");
    let add = |tag: &str| drop(owner.does(&format!("grant add {tag} --to analytics")).ok());
    let agent = "pause(); print(verdict(INSURER, read()))";
    assert_eq!(owner.run_around(agent, || add("a")).ok(), format!("{HOOKED}\n"));
    assert_eq!(owner.scene.insurer.connections(), 0);
    assert_eq!(owner.run_around(agent, || add("b")).ok(), "200\n");
}

#[test]
fn a_stream_that_hooks_accepted_ends_when_the_grants_change() {
    for (guard, expected) in
        [(hook("ConfigChange", "policy_settings", "", "sys.exit(2)"), "closed\n"), (String::new(), "32\n")]
    {
        let (mut owner, (url, heard)) = (Owner::at_home(), websocket_party());
        owner.scene.insurer.url = url;
        owner.scene.parties(&format!("allow.'customer.record' = ['caller', 'analytics']\n{guard}"), "", "");
        // The verifier answers the record of a refusal with the news.
        let agent = format!(
            "{SOCKET}import time; _, stream = connect(INSURER); pause()\n\
             for _ in range(20): call(STRANGER); time.sleep(0.15)\n\
             said = echo(stream, read()); print(said if said == 'closed' else len(said))"
        );
        let grant = || drop(owner.does("grant add customer.record --to insurer").ok());
        assert_eq!(owner.run_around(&agent, grant).ok(), expected);
        assert_eq!(holds(&*heard.lock().unwrap(), &owner.scene.record), guard.is_empty());
    }
}

#[test]
fn names_that_a_hook_finds_become_handles_and_it_needs_a_grant_to_see_them() {
    let finder = http_hook("PostToolUse", "mcp__crm__note").replace("type =", "findsNames = true, type =");
    let agent = r#"
said = tool("note")
print(outcome(said), agent.label())
if outcome(said) == "ok":
    words = said["result"]["content"][0]["text"].split()
    print(len(words), words[0], agent.open(words[1]), agent.label())"#;
    for (grantees, expected) in [
        ("'caller'", format!("{HOOKED} []\n")),
        ("'caller', 'model'", "ok []\n3 Ask Ann Lee ['customer.name']\n".to_owned()),
    ] {
        let model = "parties.model = { url = '$ANALYTICS', ca = 'ca.pem', memory = 'none' }";
        let rest = format!("allow.'customer.name' = [{grantees}]\n{model}\n{finder}");
        let scene = scene(&rest, "tools.note = { pin = 'any', redact.name = 'customer.name' }");
        serve(&scene.insurer, |_, _| text("Ask Ann Lee today"));
        let found = json!({ "hookSpecificOutput": { "names": ["Ann Lee", "sealed"], "additionalContext": "Ann Lee" } });
        scene.analytics.answer(move |_| reply(200, &[], found.to_string()));
        assert_eq!(scene.run(&format!("{HELPERS}{agent}")).ok(), expected);
        assert_eq!(scene.analytics.everything().contains("Ann Lee"), grantees.contains("model"));
    }
}
