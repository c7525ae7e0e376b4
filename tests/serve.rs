//! `cloister serve`, `deploy` and `logs`.

use std::sync::atomic::{AtomicBool, Ordering};

use rustix::process::{Signal, kill_process};

use crate::support::{App, RUNTIME, Scene, canary, eventually, finish, holds, interpreter_image};

/// It evaluates what it is sent, as a hijacked agent would. `/events` streams until `/tmp/go` exists.
const SERVER: &str = r#"
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
notes = []
class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        code = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        said = str(eval(code or "''"))
        self.send_response(200), self.end_headers(), self.wfile.write(said.encode())
        while self.path == "/events" and not os.path.exists("/tmp/go"): time.sleep(0.02)
        self.wfile.write(b"last" * (self.path == "/events"))
    def log_message(self, *_): pass
print("started")
ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()"#;
const GRANTS: &str = "allow.'task.input' = ['caller', 'subject', 'operator', 'insurer']\nallow.member = ['caller', 'subject', 'insurer']\n";

fn write_version(scene: &Scene, version: u32) {
    scene.script(&format!("VERSION = {version}{SERVER}"));
}

fn serve(scene: &Scene, options: &[&str]) -> App {
    write_version(scene, 1);
    App::start(scene.command_for(&["serve", "--secret=KEY"]).args(options).arg("agent.py"))
}

#[test]
fn each_conversation_has_a_compartment_and_a_reply_holds_only_its_subjects_data() {
    let scene = Scene::new();
    scene.parties(GRANTS, "", "");
    let (app, note) = (serve(&scene, &["--vault=member@member:1=record"]), canary());
    let remember = format!("notes.append('{note}') or open('/tmp/a', 'w').write('a')");
    assert_eq!(app.ask(1, "/", &remember).0, 200);
    let recall = "notes, os.listdir('/tmp'), agent.parameters()['subject'], self.headers['Cloister-Subject']";
    assert_eq!(app.ask(1, "/", recall).1, format!("(['{note}'], ['a'], 'member:1', 'member:1')"));
    assert_eq!(app.ask(2, "/", recall).1, "([], [], 'member:2', 'member:2')");
    assert_eq!(app.post("/", &[("cloister-subject", "member:1"), ("conversation-id", "other")], "notes").1, "[]");

    assert_eq!(app.ask(1, "/", "read()"), (200, scene.record.clone()));
    // The refusal does not wait for the server, whose timing could spell out the record.
    for caller in [("cloister-subject", "member:2"), ("conversation-id", "a stranger's")] {
        assert_eq!(app.post("/", &[caller], "1"), (200, "1".into()));
        let (status, body) = app.post("/", &[caller], "read(), time.sleep(10_000)");
        assert!(status == 403 && body.contains("withheld") && !holds(body, &scene.record));
    }
    let moved = "self.wfile.write(b'HTTP/1.0 201 Created\\r\\nLocation: /new\\r\\n\\r\\n')";
    assert_eq!(app.send("/", &[("cloister-subject", "member:1")], moved).headers()["location"], "/new");
    let tagged = [("cloister-subject", "member:3"), ("cloister-tags", "member")];
    assert_eq!(app.post("/", &tagged, "agent.label(), verdict(ANALYTICS, 'a')").1, "(['member@member:3'], 'no grant')");

    assert_eq!([app.post("/", &[], "1").0, app.post("/", &[("cloister-subject", "a b")], "1").0], [400, 400]);
    let stranger = reqwest::Client::builder().no_proxy().build().unwrap().post(app.url.rsplit_once('/').unwrap().0);
    assert_eq!(RUNTIME.block_on(stranger.header("cloister-subject", "member:1").send()).unwrap().status(), 401);
}

#[test]
fn a_first_start_leaves_its_files_to_conversations_but_no_pipe_for_them_to_meet_at() {
    let scene = Scene::new();
    scene.parties(GRANTS, "", "");
    let first = "if os.access('.', os.W_OK): os.mkdir('a'), os.mkfifo('a/pipe'), open('a/cache', 'w').close()";
    scene.script(&format!("{first}{SERVER}"));
    let app = App::start(scene.command_for(&["serve", "--secret=KEY"]).arg("agent.py"));
    assert_eq!(app.ask(1, "/", "os.listdir('a')").1, "['cache']");
}

#[test]
fn a_ceiling_about_the_subject_keeps_another_members_data_out_of_the_conversation() {
    let scene = Scene::new();
    scene.parties(&format!("ceiling = ['*@{{task.subject}}']\n{GRANTS}"), "", "");
    let app = serve(&scene, &["--vault=member@member:1=record"]);
    let read = "verdict('http://cloister/vault/record')";
    assert_eq!([app.ask(1, "/", read).1, app.ask(2, "/", read).1], ["200", "above the ceiling"]);
}

#[test]
fn a_subject_that_opens_many_conversations_ends_its_own() {
    let scene = Scene::new();
    scene.parties(&format!("agent.conversations = 3\n{GRANTS}"), "", "");
    let app = serve(&scene, &[]);
    app.ask(1, "/", "notes.append(1)");
    let second = |id, code| app.post("/", &[("cloister-subject", "member:2"), ("conversation-id", id)], code);
    ["a", "b", "c", "d"].into_iter().for_each(|id| assert_eq!(second(id, "notes.append(2)").0, 200));
    assert_eq!([app.ask(1, "/", "notes").1, second("a", "notes").1], ["[1]", "[]"]);
}

#[test]
fn events_stream_and_logs_hold_only_what_the_operator_may_have() {
    let scene = Scene::new();
    scene.parties(GRANTS, "", "");
    let (app, harmless) = (serve(&scene, &["--name=desk", "--vault=member@member:1=record"]), canary());
    let mut events = app.send("/events", &[("cloister-subject", "member:1")], "'first'");
    assert_eq!(RUNTIME.block_on(events.chunk()).unwrap().unwrap(), "first");
    app.ask(1, "/", "open('/tmp/go', 'w')");
    assert_eq!(RUNTIME.block_on(events.text()).unwrap(), "last");

    app.ask(1, "/", "print(read())");
    assert_eq!(app.ask(2, "/", &format!("print('\\x1b[2J'), int('x{harmless}')")).0, 502);
    let logs = || finish(&mut scene.cloister(&["logs", "desk"])).ok();
    eventually("the traceback was logged", || logs().contains(&harmless));
    assert_eq!(app.process.stop().status, 0);
    assert!(logs().contains("Traceback") && !logs().contains('\x1b') && !holds(logs(), &scene.record));
    let run = &scene.audit()["runs"][0];
    assert!(run["sealed"] == true && run["refusals"].to_string().contains("operator"), "{run}");
}

#[test]
fn under_steady_load_no_update_fails_a_request_or_loses_what_was_stored() {
    let scene = Scene::new();
    scene.parties(GRANTS, "memory = 'none'", "");
    let (app, done) = (serve(&scene, &["--replicas=2", "--drain=1s"]), AtomicBool::new(false));
    let deploy = |options: &[&str]| finish(scene.cloister(&["deploy", "agent"]).args(options));
    let about = "VERSION, os.path.exists('/usr/bin/node')";
    let load = |member| {
        let mut answered = 0;
        while !done.load(Ordering::SeqCst) {
            let stored = app.ask(member, "/", &format!("verdict(INSURER, '{member} {answered}')"));
            assert_eq!(stored, (200, "200".to_owned()));
            answered += 1;
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
        answered
    };
    let image = interpreter_image();
    let answered: usize = std::thread::scope(|scope| {
        let callers = [1, 2, 3].map(|member| scope.spawn(move || load(member)));
        let updates = scope.spawn(|| {
            let becomes = |expected: &str| {
                eventually(expected, || (1..=3).all(|member| app.ask(member, "/", about).1 == expected))
            };
            write_version(&scene, 2);
            deploy(&[]).ok();
            assert_eq!(app.ask(9, "/", about).1, "(2, False)");
            becomes("(2, False)");
            deploy(&["--image", image]).ok();
            becomes("(2, True)");
            scene.script("raise SystemExit('broken')");
            assert!(deploy(&[]).stderr.contains("never listened"));
            scene.script(&format!("open('beside', 'w'){SERVER}"));
            assert!(deploy(&[]).stderr.contains("not in a conversation"));
            deploy(&["--back"]).ok();
            becomes("(2, False)");
            write_version(&scene, 3);
            deploy(&[]).ok();
            becomes("(3, False)");
        });
        let updated = updates.join();
        done.store(true, Ordering::SeqCst);
        updated.unwrap();
        callers.into_iter().map(|caller| caller.join().unwrap()).sum()
    });
    assert!(answered > 30 && scene.insurer.bodies().len() == answered);
}

#[test]
fn a_conversation_or_a_replica_that_dies_is_started_again_at_the_same_address() {
    let scene = Scene::new();
    scene.parties(GRANTS, "", "");
    let app = serve(&scene, &[]);
    assert_eq!(app.ask(1, "/", "os._exit(1)").0, 502);
    eventually("the conversation began again", || app.ask(1, "/", "VERSION") == (200, "1".into()));
    kill_process(app.process.descendants()[1], Signal::KILL).unwrap();
    eventually("its loss was noticed", || app.process.stderr().contains("a replica has ended"));
    assert_eq!(app.ask(1, "/", "VERSION"), (200, "1".into()));
    finish(scene.command_for(&["serve"]).arg("agent.py")).fails(2, &["being served already"]);
    let url = app.url.clone();
    app.process.stop();
    assert_eq!(serve(&scene, &[]).url, url);
}
