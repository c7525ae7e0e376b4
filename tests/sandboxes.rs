//! Sandboxes that take orders: `cloister dev` and `cloister sandbox`.

use std::fs;
use std::process::Stdio;
use std::time::Duration;

use rustix::process::{Signal, kill_process};
use serde_json::json;

use crate::support::{BACKENDS, Dev, RUNTIME, Scene, canary, eventually, finish, holds};

const ALLOW: &str = "allow.'customer.record' = ['insurer', 'caller']\nallow.'task.input' = ['caller']\n";

fn scene(backend: &'static str, rest: &str) -> Scene {
    let scene = Scene::on(backend);
    scene.parties(&format!("{ALLOW}{rest}"), "", "");
    scene
}

#[test]
fn commands_and_files_go_in_and_out() {
    for backend in BACKENDS {
        let scene = scene(backend, "");
        let dev = Dev::start(&scene, &["--pool=0"]);
        let id = dev.create("--env GREETING=hello");
        let failed =
            finish(&mut scene.cloister(&["sandbox", "exec", &id, "bash", "-c", "echo $GREETING; echo oh >&2; exit 3"]));
        assert_eq!((failed.status, &*failed.stdout, &*failed.stderr), (3, "hello\n", "oh\n"));
        dev.does(&format!("exec {id} no-such-program")).fails(125, &["no-such-program", "No such file"]);

        let bytes: Vec<u8> = (0..700_000).map(|at| (at % 251) as u8).collect();
        scene.write("in/deep/bytes", &bytes);
        dev.does(&format!("cp in {id}:/tmp")).ok();
        assert_eq!(dev.bash(&id, "ln -s /etc/passwd /tmp/in/link; wc -c < /tmp/in/deep/bytes"), "700000");
        dev.does(&format!("cp {id}:/tmp/in out")).ok();
        dev.does(&format!("cp {id}:/tmp/in/deep/bytes one")).ok();
        assert!(["out/deep/bytes", "one"].iter().all(|name| fs::read(scene.path(name)).unwrap() == bytes));
        assert!(!scene.path("out/link").exists());
        dev.does(&format!("cp in/deep/.. {id}:")).ok();
        assert_eq!(dev.bash(&id, "wc -c < /work/deep/bytes"), "700000");

        let mut piped = scene.cloister(&["sandbox", "exec", "--input", &id, "wc", "-c"]);
        let piped = piped.stdin(fs::File::open(scene.path("one")).unwrap()).stderr(Stdio::inherit()).output().unwrap();
        assert_eq!(piped.stdout, b"700000\n");
        assert!(dev.does("list").ok().contains("SIMULATED"));
        dev.does(&format!("kill {id}")).ok();
        dev.does(&format!("exec {id} true")).fails(125, &["there is no sandbox"]);
        assert_eq!(scene.audit()["runs"][0]["sealed"], true);
    }
}

#[test]
fn a_shell_has_a_terminal_of_the_callers_size() {
    let scene = scene("process", "");
    let dev = Dev::start(&scene, &[]);
    let typist = r#"
import os, pty, sys, termios
child, terminal = pty.fork()
if child == 0:
    termios.tcsetwinsize(0, (31, 97))
    os.execv(sys.argv[1], sys.argv[1:])
seen = b""
for awaited, keys in (b"$ ", b"stty size; sh -c 'tty; exec sleep 600'\n"), (b"/dev/pts/", b"\x03"), (b"$ ", b"exit 4\n"):
    start = len(seen)
    while awaited not in seen[start:]:
        seen += os.read(terminal, 1)
    os.write(terminal, keys)
print(b"31 97" in seen, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))"#;
    let shell = scene.cloister(&["sandbox", "shell", &dev.create("")]);
    let mut python = std::process::Command::new("python3");
    python
        .args(["-c", typist])
        .arg(shell.get_program())
        .args(shell.get_args())
        .env("CLOISTER_HOME", scene.path("home"));
    assert_eq!(finish(&mut python).ok(), "True 4\n");
}

#[test]
fn what_is_sent_with_a_tag_reaches_only_its_parties_and_answers_need_a_grant_for_the_caller() {
    let scene = scene("process", "allow.'customer.secret' = ['insurer']");
    let (dev, secret) = (Dev::start(&scene, &[]), canary());
    let id = dev.create("");
    assert_eq!(dev.python(&id, "print(verdict(ANALYTICS, 'hello'))"), "200");
    scene.write("secret", &secret);
    assert!(dev.does(&format!("cp --tag customer.secret secret {id}:")).stderr.contains("withheld"));
    let send = "import os, urllib.request as r\nfor to in 'INSURER', 'ANALYTICS': r.urlopen(os.environ[to], open('secret', 'rb').read())";
    for words in [&["cat", "secret"][..], &["bash", "-c", "exit 7"], &["no-such-program"], &["python3", "-c", send]] {
        assert!(dev.run(&id, words).unwrap_err().contains("withheld"), "{words:?}");
    }
    let orders = dev.proxy().orders(&id.parse().unwrap());
    // More than the refusals that an agent is allowed.
    (0..1001).for_each(|_| drop(RUNTIME.block_on(orders.write("more", b"", None)).unwrap_err()));
    dev.does(&format!("cp {id}:secret back")).fails(2, &["withheld"]);
    assert_eq!((scene.insurer.bodies(), scene.analytics.bodies()), (vec![secret], vec!["hello".to_owned()]));
    assert_eq!(dev.bash(&dev.create(""), "echo apart"), "apart");
}

#[test]
fn a_tag_above_the_ceiling_is_not_let_in() {
    let scene = scene("process", "ceiling = ['task.input']");
    let dev = Dev::start(&scene, &[]);
    let id = dev.create("");
    dev.does(&format!("cp --tag customer.record record {id}:a")).fails(2, &["above the policy's ceiling"]);
    dev.does(&format!("cp record {id}:b")).ok();
    assert_eq!(dev.bash(&id, "ls"), "b");
}

#[test]
fn each_sandbox_brings_its_own_parameters_and_keeps_them() {
    let scene = scene("process", "ceiling = ['customer.record@customer:{task.customer}']");
    let dev = Dev::start(&scene, &["--pool=0"]);
    dev.does("create").fails(2, &["task.customer"]);
    let id = dev.create("--param customer=7");
    ["pause", "resume"].into_iter().for_each(|step| drop(dev.does(&format!("{step} {id}")).ok()));
    dev.does(&format!("cp --tag customer.record@customer:8 record {id}:a")).fails(2, &["ceiling"]);
    dev.does(&format!("cp --tag customer.record@customer:7 record {id}:a")).ok();
}

#[test]
fn hooks_judge_the_callers_commands_and_the_programs_that_those_start() {
    let guard = r#"hooks.programs = true
        [[hooks.PreToolUse]]
        hooks = [{ type = 'command', command = "! grep -q '\"command\":\"rm ' || { echo keep it >&2; exit 2; }" }]"#;
    let scene = scene("process", guard);
    let dev = Dev::start(&scene, &[]);
    let id = dev.create("");
    assert_eq!(dev.bash(&id, "touch a; rm a 2>/dev/null; ls").lines().last(), Some("a"));
    assert!(dev.run(&id, &["rm", "a"]).unwrap_err().contains("keep it"));
    assert_eq!(
        dev.bash(&id, "for it in $$ $PPID; do readlink /proc/$it/exe || echo hidden; done"),
        "/usr/bin/bash\nhidden"
    );
    dev.does(&format!("pause {id}")).ok();
    dev.does(&format!("resume {id}")).ok();
    assert!(dev.run(&id, &["rm", "a"]).is_err() && dev.bash(&id, "ls") == "a");
}

#[test]
fn a_sandbox_survives_its_commands_and_ends_or_pauses_when_it_is_due() {
    let scene = scene("process", "");
    let dev = Dev::start(&scene, &["--memory=192M"]);
    let (killed, paused) = (dev.create(""), dev.create("--pause-when-due"));
    assert_eq!(
        dev.bash(&killed, "sleep 600 & yes >&2 2>/dev/null & kill -9 -1 1 2>/dev/null; echo left").lines().last(),
        Some("left")
    );
    assert_eq!(dev.bash(&killed, "mkfifo pipe; sleep 600 & echo back"), "back");
    dev.does(&format!("cp {killed}:pipe here")).fails(2, &["not a plain file"]);
    dev.bash(&killed, "truncate -s 1T holes");
    dev.does(&format!("cp {killed}:holes here")).fails(2, &["larger than the sandbox's memory"]);
    for id in [&killed, &paused] {
        dev.ask(json!({ "set_timeout": { "id": id, "seconds": 1 } })).unwrap();
    }
    eventually("it was killed", || dev.run(&killed, &["true"]).is_err_and(|why| why.contains("its time was up")));
    eventually("it was paused", || dev.about(&paused)["state"] == "paused");
}

#[test]
fn the_proxy_wants_its_key_and_each_sandbox_its_own_token() {
    let scene = scene("process", "");
    let dev = Dev::start(&scene, &[]);
    let (url, key) = (dev.addresses["proxy"].as_str().unwrap(), dev.addresses["api_key"].as_str().unwrap());
    let get = |path: &str, headers: &[(&str, &str)]| {
        let request = reqwest::Client::builder().no_proxy().build().unwrap().get(format!("{url}{path}"));
        let response = RUNTIME
            .block_on(headers.iter().fold(request, |it, (name, value)| it.header(*name, *value)).send())
            .unwrap();
        (response.status().as_u16(), RUNTIME.block_on(response.json::<serde_json::Value>()).unwrap_or_default())
    };
    let (one, other) = (dev.create(""), dev.create(""));
    for path in ["/v2/sandboxes".to_owned(), format!("/sandboxes/{one}"), format!("/cloister/v1/{one}")] {
        assert_eq!((get(&path, &[]).0, get(&path, &[("x-api-key", "e2b_wrong")]).0), (401, 401), "{path}");
    }
    let token =
        get(&format!("/sandboxes/{one}"), &[("x-api-key", key)]).1["envdAccessToken"].as_str().unwrap().to_owned();
    let health = |id: &str, token: &str| get("/health", &[("e2b-sandbox-id", id), ("x-access-token", token)]).0;
    assert_eq!([health(&one, &token), health(&other, &token), health(&one, "")], [204, 401, 401]);
    finish(&mut scene.command_for(&["dev"])).fails(2, &["running in this home already"]);
    drop(dev);
    finish(&mut scene.cloister(&["sandbox", "list"])).fails(2, &["no proxy is running"]);
}

#[test]
fn an_idle_sandbox_accrues_almost_no_active_cpu() {
    let scene = scene("process", "");
    let dev = Dev::start(&scene, &["--pool=0"]);
    let id = dev.create("");
    let profile: serde_json::Value = fs::read_to_string(scene.path("home/dev/profile.json")).unwrap().parse().unwrap();
    let host =
        cloister_client::Host::new(profile["host"].as_str().unwrap(), profile["host_token"].as_str().unwrap()).unwrap();
    let used = || RUNTIME.block_on(async { host.inspect(&host.list().await?[0].id).await }).unwrap().usage.cpu_ms;
    let started = used();
    std::thread::sleep(Duration::from_secs(3));
    let idled = used();
    dev.python(&id, "import time\nwhile time.process_time() < 1: pass");
    assert!(20 * (idled - started) < used() - idled, "{started} {idled} {}", used());
}

#[test]
fn killing_the_client_its_host_or_a_vmm_leaves_nothing_running_and_loses_no_pause() {
    let scene = scene("process", "");
    for victim in ["client", "host", "vmm"] {
        let dev = Dev::start(&scene, &["--pool=0"]);
        let (kept, lost, word) = (dev.create(&format!("--volume {victim}")), dev.create(""), canary());
        dev.bash(&kept, &format!("echo {word} | tee kept > volumes/{victim}/kept"));
        dev.does(&format!("pause {kept}")).ok();
        dev.bash(&lost, "sleep 600 &");
        let family = dev.process.descendants();
        kill_process(
            [dev.process.id(), family[0], family[1]]
                [["client", "host", "vmm"].iter().position(|it| *it == victim).unwrap()],
            Signal::KILL,
        )
        .unwrap();
        let is_alive =
            |pid: &_| fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "));
        eventually("the sandbox's processes ended", || !family[1..].iter().any(is_alive));
        if victim != "client" {
            eventually("its loss was noticed", || dev.run(&lost, &["true"]).is_err_and(|why| why.contains("any more")));
        }
        drop(dev);
        eventually("the host ended", || !is_alive(&family[0]));

        let dev = Dev::start(&scene, &["--pool=0"]);
        dev.does(&format!("resume {kept}")).ok();
        assert_eq!(dev.bash(&kept, "cat kept volumes/*/kept"), format!("{word}\n{word}"));
        assert!(dev.process.stop().status == 0 && !holds(scene.audit().to_string(), &word));
    }
}
