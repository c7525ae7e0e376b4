//! What earlier releases stored must open in this one, and what later ones store must be refused clearly.
//!
//! Each folder under `tests/formats` was written once, by its release, and never changes. Its keys guard nothing.

use std::fs;
use std::path::{Path, PathBuf};

use cloister_identity::Digest;
use cloister_protocol::host_api::Backend;
use serde_json::{Value, json};

use crate::support::service::{ServedHost, done, small};
use crate::support::{Dev, Finished, Postgres, Scene, files_below, finish};

const NOTE: &str = "a note in the vault";
const SNAPSHOTS: &str = "home/host/state/snapshots";
const SECRET: &str = "a secret that guards nothing";

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/formats/1").join(name)
}

fn does(scene: &Scene, words: &str) -> Finished {
    finish(&mut scene.cloister(&Vec::from_iter(words.split(' '))))
}

pub fn copy(from: &Path, to: &Path) {
    for file in files_below(from) {
        let copy = to.join(file.strip_prefix(from).unwrap());
        fs::create_dir_all(copy.parent().unwrap()).and_then(|()| fs::copy(&file, copy)).unwrap();
    }
}

fn with_fixtures() -> Scene {
    let scene = Scene::new();
    copy(&fixture(""), scene.folder.path());
    scene
}

/// Publishes this build's image and this policy as that version, and starts it.
fn release<'a>(scene: &'a Scene, version: &str) -> Dev<'a> {
    scene.parties("allow.'customer.record' = ['caller']", "", "");
    let mut release = scene.command_for(&["release", "--series=desk", "--sandboxes", "--version", version]);
    scene.write("release.json", finish(&mut release).ok());
    does(scene, "series publish release.json").ok();
    Dev::start(scene, &["--pool=0"])
}

/// All that the stores hold, as their commands show it.
fn contents(scene: &Scene, variables: &[(&str, String)]) -> Value {
    let does = |words: &str| finish(scene.cloister(&Vec::from_iter(words.split(' '))).envs(variables.to_vec())).ok();
    does("audit export now.jsonl");
    let audit: Value = does("audit verify now.jsonl --simulate --trust trust.toml --json").parse().unwrap();
    json!({
        "note": does("vault get note"),
        "customer": does("vault get customers 7").contains("ann@example.com"),
        "grant": does("grant list").contains("customer.note"),
        "secret": does("secret list").contains("STORED"),
        "series": does("series list").contains("desk"),
        "runs": audit["runs"].as_array().unwrap().len(),
    })
}

fn expected_contents() -> Value {
    json!({ "note": NOTE, "customer": true, "grant": true, "secret": true, "series": true, "runs": 2 })
}

#[test]
fn a_bundle_of_format_1_verifies_and_tells_the_same() {
    let report = does(&with_fixtures(), "audit verify bundle.jsonl --simulate --trust trust.toml --json").json();
    let run = &report["runs"][0];
    assert_eq!((&report["anchored"], &run["sealed"], &run["secrets"]), (&json!(true), &json!(true), &json!(["KEY"])));
    let sent = run["disclosures"].as_array().unwrap().iter().find(|it| it["party"] == "insurer").unwrap();
    assert_eq!((&sent["tags"][0]["declared"], &sent["requests"]), (&json!("customer.record"), &json!(1)));
    assert_eq!(run["refusals"].as_array().unwrap().len(), 2);
    assert_eq!((&run["children"], &report["runs"][1]["times_kept"]), (&json!(1), &json!(1)));
}

#[test]
fn a_home_of_format_1_keeps_its_ledger_and_vault_and_resumes_its_sandbox() {
    let scene = with_fixtures();
    assert_eq!(contents(&scene, &[]), expected_contents());
    let (dev, id) = (release(&scene, "2"), fs::read_to_string(fixture("sandbox")).unwrap());
    dev.does(&format!("resume {id}")).ok();
    assert_eq!(dev.bash(&id, "cat link hard volumes/notes/a; stat -c %s holes"), "state\nstate\nvolume\n1000000");
    let seen =
        dev.python(&id, "print(agent.label(), agent.open(open('handle').read().strip()).decode(), agent.label())");
    assert_eq!(seen, format!("[] {NOTE} ['customer.record']"));
}

#[test]
fn a_backup_and_a_postgresql_database_of_format_1_open() {
    let scene = with_fixtures();
    fs::remove_file(scene.path("home/verifier/verifier.sqlite")).unwrap();
    does(&scene, "verifier restore backup.jsonl").ok();
    assert_eq!(contents(&scene, &[]), expected_contents());

    fs::remove_file(scene.path("home/verifier/verifier.sqlite")).unwrap();
    let postgres = Postgres::for_verifiers();
    postgres.load(&fs::read_to_string(fixture("postgres.sql")).unwrap());
    assert_eq!(contents(&scene, &database(&scene, &postgres)), expected_contents());
}

fn database(scene: &Scene, postgres: &Postgres) -> [(&'static str, String); 2] {
    scene.write("postgres.pem", &postgres.ca);
    [("CLOISTER_DATABASE_URL", postgres.verifiers_url()), ("CLOISTER_DATABASE_CA", "postgres.pem".into())]
}

/// Secrets, volumes and peers are bound to such digests.
#[test]
fn a_policy_of_format_1_keeps_its_workloads_digest() {
    let scene = with_fixtures();
    scene.write("agent.py", "pass");
    let digest = does(&scene, "run --print-workload --policy policy.toml --param customer=1 agent.py").ok();
    assert_eq!(digest, fs::read_to_string(fixture("workload")).unwrap());
}

#[test]
fn an_image_lock_of_format_1_is_read_whole() {
    let lock = cloister_image::Lock::read(&fixture("lock.json")).unwrap();
    assert_eq!(json!(lock), serde_json::from_slice::<Value>(&fs::read(fixture("lock.json")).unwrap()).unwrap());
}

/// The VMM's own tests read the rest of it.
#[test]
fn a_snapshots_description_of_format_1_is_listed_and_a_newer_one_is_left_alone() {
    let (scene, description) = (Scene::new(), fs::read_to_string(fixture("snapshot.json")).unwrap());
    let file = |extension: &str| format!("{SNAPSHOTS}/old.{extension}");
    scene.write(&file("json"), &description);
    scene.write(&file("vm"), "");
    let mut host = ServedHost::in_scene(scene, &[]);
    let [saved] = &done(host.tenants()[0].snapshots())[..] else { panic!("it is not listed") };
    assert_eq!((&*saved.id, saved.launch.backend, saved.launch.memory_mib), ("old", Backend::Kvm, 256));

    host.stop();
    host.scene.write(&file("json"), description.replace(r#""version": 1"#, r#""version": 2"#));
    fs::remove_file(host.scene.path(&file("vm"))).unwrap();
    finish(&mut host.command(&[])).fails(2, &["newer Cloister", "upgrade"]);
    assert!(host.scene.path(&file("json")).exists());
}

#[test]
fn a_newer_version_of_each_file_is_named_as_such() {
    let scene = with_fixtures();
    let refused = |words: &str| {
        let said = does(&scene, words);
        assert!(said.status != 0 && said.stderr.contains("upgrade"), "{words}: {said:#?}");
    };
    scene.write("agent.py", "pass");
    ["new.toml", "app/cloister.toml"].into_iter().for_each(|name| scene.write(name, "a_new_key = 1\nversion = 2\n"));
    scene.write("new.json", r#"{"a_new_key": 1, "version": 2}"#);
    scene.write("new.jsonl", "{\"cloister_bundle\":2}\n");
    for words in [
        "policy check new.toml",
        "audit verify new.jsonl",
        "audit verify bundle.jsonl --trust new.toml",
        "audit verify bundle.jsonl --appraisal new.toml",
        "run --print-workload app",
        "image build new.toml",
        "image build --lock new.json",
        "host serve --tenants new.toml",
        "verifier serve --oidc new.toml",
    ] {
        refused(words);
    }

    let (dev, id) = (release(&scene, "2"), fs::read_to_string(fixture("sandbox")).unwrap());
    for file in files_below(&scene.path("home/kept")) {
        let bytes = fs::read(&file).unwrap();
        if let Some(rest) = bytes.strip_prefix(b"cloister-sealed-1") {
            fs::write(file, [b"cloister-sealed-2", rest].concat()).unwrap();
        }
    }
    dev.does(&format!("resume {id}")).fails(2, &["newer format", "upgrade"]);
    dev.process.stop();
    let database = rusqlite::Connection::open(scene.path("home/verifier/verifier.sqlite")).unwrap();
    database.execute("UPDATE format SET version = 1000", []).unwrap();
    ["vault get note", "audit export now.jsonl"].into_iter().for_each(refused);
}

#[test]
fn no_fixture_has_changed() {
    for line in fs::read_to_string(fixture("SHA256SUMS")).unwrap().lines() {
        let (digest, name) = line.split_once("  ").unwrap();
        assert_eq!(Digest::of(&fs::read(fixture(name)).unwrap()).to_string(), digest, "{name}");
    }
}

/// docs/formats.md says when.
#[test]
#[ignore = "writes the fixtures of a new release into CLOISTER_FIXTURES"]
fn write_fixtures() {
    let (scene, to) = (Scene::new(), PathBuf::from(std::env::var("CLOISTER_FIXTURES").unwrap()));
    scene.write("record", NOTE);
    scene.write("customers.csv", "id,email\n7,ann@example.com\n");
    for words in [
        "key enrol",
        "vault put note record --tag note --simulate",
        "vault import customers customers.csv --tag customer.record --subject customer --simulate",
        "grant add customer.note --to insurer",
    ] {
        does(&scene, words).ok();
    }
    let secret = ["secret", "add", "STORED", "--url=https://insurer.example", "--series=desk", "--simulate"];
    finish(scene.cloister(&secret).env("STORED", SECRET)).ok();
    scene.parties("children = {}\nallow.'customer.record' = ['insurer', 'caller']", "", "");
    scene.run("agent.open(agent.spawn(os.getcwd)); [call(to, read()) for to in (INSURER, ANALYTICS, STRANGER)]").ok();

    let dev = release(&scene, "1");
    let id = dev.create("--volume notes");
    dev.bash(&id, "echo state > a; ln -s a link; ln a hard; truncate -s 1000000 holes; echo volume > volumes/notes/a");
    dev.python(&id, "open('handle', 'w').write(agent.seal('record'))");
    dev.does(&format!("pause {id}")).ok();
    dev.process.stop();
    scene.write("sandbox", id);
    for words in [
        "audit export bundle.jsonl",
        "audit verify bundle.jsonl --simulate --save-trust trust.toml",
        "verifier backup backup.jsonl",
    ] {
        does(&scene, words).ok();
    }

    let postgres = Postgres::for_verifiers();
    finish(scene.cloister(&["verifier", "restore", "backup.jsonl"]).envs(database(&scene, &postgres))).ok();
    scene.write("postgres.sql", postgres.dump());
    let sqlite = rusqlite::Connection::open(scene.path("home/verifier/verifier.sqlite")).unwrap();
    sqlite.execute_batch("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)").unwrap();
    copy(&scene.path("home/kept"), &to.join("home/kept"));
    fs::create_dir_all(to.join("home/verifier")).unwrap();
    let in_home = ["home/master.key", "home/owner.key", "home/verifier/identity.key", "home/verifier/verifier.sqlite"];
    for name in in_home.into_iter().chain(["bundle.jsonl", "trust.toml", "backup.jsonl", "postgres.sql", "sandbox"]) {
        fs::copy(scene.path(name), to.join(name)).unwrap();
    }
}

/// No file outlasts the lab, so each is printed, as its name and its bytes in hexadecimal.
#[test]
#[ignore = "needs KVM; prints the snapshot fixtures of a new release"]
fn print_snapshot() {
    let (host, launch) = (ServedHost::start(&["--unattended=1h"]), small(Backend::Kvm));
    let [tenant, _] = host.tenants();
    let id = done(tenant.snapshot(&done(tenant.launch(&launch)))).id;
    for (extension, name, ram) in [("json", "snapshot.json", 0), ("vm", "snapshot.after-ram", launch.memory_mib)] {
        let bytes = fs::read(host.scene.path(&format!("{SNAPSHOTS}/{id}.{extension}"))).unwrap();
        println!("\n{name} {}", String::from_iter(bytes[(ram as usize) << 20..].iter().map(|it| format!("{it:02X}"))));
    }
}
