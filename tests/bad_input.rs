//! Each fault gives one message, with its cause and the next step, and leaves no process or file behind.

use std::fs;

use rustix::process::{Pid, Signal, kill_process};

use crate::support::{BACKENDS, Running, Scene, eventually, files_below, finish};

const WAIT: &str = "import time; read(); print('waiting'); time.sleep(600)";

fn is_alive(process: &Pid) -> bool {
    fs::read_to_string(format!("/proc/{process}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

/// A run that waits, and every process that it has started. The first is its host, and the second its guest.
fn waiting(scene: &Scene, options: &[&str]) -> (Running, Vec<Pid>) {
    let mut run = Running::start(&mut scene.agent(options, WAIT));
    run.await_output("waiting");
    let processes = run.descendants();
    assert!(processes.len() >= 2);
    (run, processes)
}

#[track_caller]
fn nothing_is_left(scene: &Scene, processes: &[Pid]) {
    eventually("every process ended", || !processes.iter().any(is_alive));
    assert_eq!(files_below(&scene.path("tmp")).first(), None);
}

#[test]
fn a_mistake_in_the_policy_is_named_with_its_line() {
    let scene = Scene::new();
    for (policy, words) in [
        ("purpose = 'a'\n\n[parties.a]\nurl = 'https://a.test'\nsecret = {}", ["line 5", "unknown key \"secret\""]),
        ("[allow]\n\"a.b\" = ['nobody']", ["line 2", "declare it as [parties.nobody]"]),
        ("[parties.a]\nurl = 'http://a.test'", ["line 2", "host_may_read = true"]),
        ("[parties.a]\nurl = 'https://a.test'\nca = 'lost.pem'", ["line 3", "lost.pem"]),
        ("purpose = “a”", ["line 1", "curly quotes"]),
    ] {
        scene.policy(policy);
        scene.run("").fails(125, &[&["policy.toml"], &words[..]].concat());
    }
}

#[test]
fn a_mistake_in_the_command_is_named_before_anything_starts() {
    let scene = Scene::new();
    scene.write("app/.env", format!("KEY={}", scene.key));
    let script = scene.script("");
    for (arguments, words) in [
        (&["lost.py"][..], ["cannot read", "lost.py"]),
        (&["--vault=lost.json", script], ["cannot read", "lost.json"]),
        (&["--input=a b=record", script], ["is not a tag", "customer.record"]),
        (&["--secret=UNSET_HERE", script], ["UNSET_HERE", "export it"]),
        (&["--secret=PATH", script], ["PATH", "add it to a party's secrets"]),
        (&["--secret=KEY", "app", "--", "true"], ["also in the file .env", "take it out"]),
        (&["--memory=64M", script], ["192", "not 64"]),
        (&["app"], ["is a folder", "-- COMMAND"]),
    ] {
        finish(scene.command().args(arguments)).fails(125, &words);
    }
    let pasted = finish(scene.command().args([&format!("--secret=KEY={}", scene.key), script]));
    assert!(pasted.status == 125 && !pasted.stderr.contains(&scene.key), "{pasted:#?}");
}

#[test]
fn missing_qemu_names_its_package() {
    let scene = Scene::on("qemu");
    finish(scene.agent(&[], "").env("PATH", scene.path("tmp")).env_remove("CLOISTER_QEMU"))
        .fails(125, &["QEMU is not installed", "apt-get install"]);
}

#[test]
fn nothing_falls_back_to_simulation() {
    let scene = Scene::new();
    let mut command = scene.cloister(&["run", "--backend=process", "--policy=policy.toml", scene.script("print(1)")]);
    finish(&mut command).fails(125, &["only simulated evidence", "--simulate"]);
}

#[test]
fn a_guest_that_dies_is_reported() {
    for backend in BACKENDS {
        let scene = Scene::on(backend);
        let (run, processes) = waiting(&scene, &[]);
        kill_process(processes[1], Signal::KILL).unwrap();
        run.wait().fails(125, &["ended before its run did", "cloister doctor"]);
        nothing_is_left(&scene, &processes);
        assert_eq!(scene.audit()["runs"][0]["sealed"], false);
    }
}

#[test]
fn a_guest_that_hangs_is_given_up_on() {
    let scene = Scene::new();
    let (run, processes) = waiting(&scene, &["--patience=10s"]);
    processes[1..].iter().for_each(|process| kill_process(*process, Signal::STOP).unwrap());
    run.wait().fails(125, &["has not answered for 10 seconds", "--patience"]);
    nothing_is_left(&scene, &processes);
}

#[test]
fn a_guest_that_never_boots_is_given_up_on() {
    let scene = Scene::on("qemu");
    scene.write("frozen", "#!/bin/sh\nexec qemu-system-x86_64 -S \"$@\"\n");
    fs::set_permissions(scene.path("frozen"), std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    let run = Running::start(scene.agent(&["--patience=5s"], "").env("CLOISTER_QEMU", scene.path("frozen")));
    let mut processes = Vec::new();
    eventually("QEMU started", || {
        processes = run.descendants();
        processes.len() >= 2
    });
    run.wait().fails(125, &["has not answered for 5 seconds", "--patience"]);
    nothing_is_left(&scene, &processes);
}

#[test]
fn ctrl_c_stops_the_sandbox_and_seals_its_log() {
    for backend in BACKENDS {
        let scene = Scene::on(backend);
        let (run, processes) = waiting(&scene, &[]);
        run.signal(Signal::INT);
        run.wait().fails(130, &["interrupted"]);
        assert!(!is_alive(&processes[0]) && !is_alive(&processes[1]));
        nothing_is_left(&scene, &processes);
        assert_eq!(scene.audit()["runs"][0]["sealed"], true);
    }
}

#[test]
fn a_run_that_is_killed_takes_its_host_and_guest_along() {
    let scene = Scene::on("qemu");
    let (run, processes) = waiting(&scene, &[]);
    run.signal(Signal::KILL);
    nothing_is_left(&scene, &processes);
}

#[test]
fn completions_and_manual_pages_cover_the_commands_and_a_reader_may_leave_early() {
    let scene = Scene::new();
    assert!(finish(&mut scene.cloister(&["completions", "bash"])).ok().contains("--print-workload"));
    finish(&mut scene.cloister(&["man-pages", "man"])).ok();
    assert!(std::fs::read_to_string(scene.path("man/cloister-audit-verify.1")).unwrap().contains("trust"));

    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let unread = scene.cloister(&["image", "inspect"]).stdout(writer).output().unwrap();
    assert!(!String::from_utf8_lossy(&unread.stderr).contains("panicked"), "{unread:?}");
}
