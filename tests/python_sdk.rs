//! The Python SDK, laid out as in its wheel, with the library that the workspace's build has left.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::support::{Dev, Scene, files_below, finish, holds};

fn python(scene: &Scene, script: &str) -> Command {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../sdk/python/owner/cloister");
    for file in files_below(&source).iter().filter(|file| file.extension().is_some_and(|it| it == "py")) {
        scene.write(&format!("cloister/{}", file.file_name().unwrap().display()), fs::read(file).unwrap());
    }
    let library = Path::new(env!("CARGO_BIN_EXE_cloister")).with_file_name("libcloister_native.so");
    assert!(library.exists(), "build {} with `cargo build --workspace --all-targets`", library.display());
    let _ = std::os::unix::fs::symlink(library, scene.path("cloister/_native.abi3.so"));
    let mut python = Command::new("python3");
    python
        .args(["-c", script])
        .current_dir(scene.folder.path())
        .env("CLOISTER_HOME", scene.path("home"))
        .env("KEY", &scene.key);
    python.envs([("INSURER", &scene.insurer.url), ("ANALYTICS", &scene.analytics.url)]);
    python
}

#[test]
fn the_manuals_five_lines_send_tagged_data_and_run_code() {
    let scene = Scene::new();
    let _dev = Dev::start(&scene, &[]);
    let lines = include_str!("../docs/python.md").split("```python\n").nth(1).unwrap().split("```").next().unwrap();
    assert_eq!(
        (lines.lines().filter(|line| !line.is_empty()).count(), finish(&mut python(&scene, lines)).ok()),
        (5, "'Ann'\n".into())
    );
    assert!(scene.audit()["runs"][0]["read"].to_string().contains("customer.record"));
}

#[test]
fn it_blocks_or_awaits_and_holds_data_to_its_grants() {
    let scene = Scene::new();
    let _dev = Dev::start(&scene, &[]);
    assert_eq!(finish(&mut python(&scene, include_str!("clients/python_sdk.py"))).ok(), "passed\n");
    assert_eq!((scene.insurer.bodies(), scene.analytics.connections()), (vec![scene.record.clone()], 0));
    assert!(holds(scene.insurer.everything(), &scene.key));
}

#[test]
fn python_waits_at_its_exit_for_an_answer_that_is_being_delivered() {
    let script = "import concurrent.futures, threading, time, cloister
future, began = concurrent.futures.Future(), threading.Event()
future.add_done_callback(lambda _: [began.set(), time.sleep(0.5), print('delivered')])
cloister._native.connect(future, 'absent', None, None, [], True)
began.wait()";
    assert_eq!(finish(&mut python(&Scene::new(), script)).ok(), "delivered\n");
}

#[test]
fn it_checks_the_evidence_for_itself() {
    let scene = Scene::new();
    let _dev = Dev::start(&scene, &[]);
    let script = "import cloister, sys
try: cloister.Client(simulate=len(sys.argv) > 1, profile='profile').create(), print('made')
except cloister.CloisterError as error: print(type(error).__name__, error)";
    let genuine: serde_json::Value = fs::read_to_string(scene.path("home/dev/profile.json")).unwrap().parse().unwrap();
    let said = |change: (&str, String), arguments: &[&str]| {
        let mut profile = genuine.clone();
        profile
            .pointer_mut(&format!("/templates/base/expectation/{}", change.0))
            .into_iter()
            .for_each(|it| *it = change.1.clone().into());
        scene.write("profile", profile.to_string());
        finish(python(&scene, script).args(arguments)).ok()
    };
    assert_eq!(said(("none", String::new()), &["simulate"]), "made\n");
    assert!(said(("none", String::new()), &[]).contains("simulated hardware"));
    assert!(
        said(("measurement", format!("snp:{}", "0".repeat(96))), &["simulate"])
            .contains("Refused the sandbox's evidence was refused (measurement_mismatch)")
    );
    assert!(said(("simulator_roots/0", "0".repeat(64)), &["simulate"]).starts_with("Refused"));
}
