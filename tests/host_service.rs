//! The host service as its tenants and its operator see it.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use cloister_attestation::{Measurement, Tee};
use cloister_client::Host;
use cloister_image::{LaunchPlan, Shape};
use cloister_protocol::host_api::Backend::{Process, Qemu};
use cloister_protocol::host_api::{Code, Launch, Start, State, Usage};
use rustix::process::{Pid, Signal, geteuid, kill_process};
use serde_json::{Value, json};

use crate::support::service::{ServedHost, done, refused, small, visit};
use crate::support::{Mock, RUNTIME, Running, Scene, canary, eventually, files_below, finish, holds, image};

const LATER: bool = true;
const NEVER: bool = false;

const WAITS: &str = "import time; print('ready', flush=True); time.sleep(600)";

fn status(process: Pid, field: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    status.lines().find_map(|line| Some(line.strip_prefix(field)?.strip_prefix(':')?.trim().to_owned()))
}

fn is_gone(process: &Pid) -> bool {
    status(*process, "State").is_none_or(|state| state.starts_with('Z'))
}

fn open_files(host: &ServedHost) -> usize {
    fs::read_dir(format!("/proc/{}/fd", host.process().id())).unwrap().count()
}

fn state(tenant: &Host, id: &str) -> State {
    done(tenant.inspect(id)).state
}

#[track_caller]
fn await_end(tenant: &Host, id: &str) -> String {
    eventually("the sandbox ended", || state(tenant, id) == State::Ended);
    done(tenant.destroy(id))
}

/// The sandbox's key, once its evidence has shown the measurement of a VM that booted.
fn key_of_vm(tenant: &Host, id: &str) -> String {
    let plan = LaunchPlan::new(image().clone(), Shape { vcpus: 1, memory_mib: 256 }, Tee::Snp);
    let Measurement::Snp(expected) = plan.measurement().unwrap() else { unreachable!() };
    let offer = done(visit(tenant, id));
    assert!(offer.evidence().iter().any(|part| memchr::memmem::find(&part.0, &expected).is_some()));
    offer.binding().attester.to_string()
}

fn set_pool(host: &ServedHost, token: &str, launch: &Launch, size: u32) -> u16 {
    host.ask("PUT /v1/pools", token, json!({ "launch": launch, "size": size })).0
}

#[test]
fn the_openapi_document_names_every_operation_and_each_needs_a_token() {
    let host = ServedHost::start(&[]);
    let document: Value = serde_json::from_str(&host.ask("GET /v1/openapi.json", "", Value::Null).1).unwrap();
    let mut for_operator = Vec::new();
    for (path, operations) in document["paths"].as_object().unwrap().iter().filter(|it| it.0 != "/v1/openapi.json") {
        for method in ["GET", "POST", "PUT", "DELETE"] {
            let line = format!("{method} {path}");
            let ask = |token| host.ask(&line, token, Value::Null);
            if operations[method.to_lowercase()].is_null() {
                assert!(ask(&host.token).1.contains("no such operation"), "{line}");
                continue;
            }
            assert_eq!((ask("").0, ask("another").0), (401, 401), "{line}");
            let (status, body) = ask(&host.token);
            assert!([200, 400, 404].contains(&status) && !body.contains("no such operation"), "{line}: {body}");
            for_operator.extend((ask("acme").0 == 403).then(|| line.clone()));
        }
    }
    for_operator.sort();
    assert_eq!(for_operator, ["GET /metrics", "GET /v1/pools", "PUT /v1/pools"]);
    for reference in document.to_string().split("\"$ref\":\"#").skip(1) {
        assert!(document.pointer(reference.split('"').next().unwrap()).is_some(), "{reference:.60}");
    }
}

#[test]
fn a_tenant_sees_and_touches_only_its_own() {
    let host = ServedHost::start(&[]);
    let [acme, zenith] = host.tenants();
    let id = done(acme.launch(&small(Process)));
    let _channel = done(visit(&acme, &id));
    for other in [zenith, host.operator()] {
        assert!(done(other.list()).is_empty());
        let refusals = [
            refused(other.inspect(&id)),
            refused(other.connect(&id)),
            refused(other.pause(&id)),
            refused(other.resume(&id)),
            refused(other.snapshot(&id)),
            refused(other.destroy(&id)),
        ];
        assert_eq!(refusals, [(Code::NotFound, NEVER); 6]);
    }
    let usage = |token| serde_json::from_str::<Usage>(&host.ask("GET /v1/usage", token, Value::Null).1).unwrap();
    assert!(usage("zenith") == Usage::default() && usage("acme").bytes_to_owner > 0);
    assert_eq!((host.only_sandbox().id, state(&acme, &id)), (id.clone(), State::Running));
    done(acme.destroy(&id));
    assert_eq!(refused(acme.inspect(&id)), (Code::NotFound, NEVER));
}

#[test]
fn quotas_and_the_hosts_limits_refuse_until_there_is_room() {
    let host = ServedHost::start(&["--max-sandboxes=4", "--max-memory=2G", "--unattended=1h"]);
    let ([acme, zenith], operator) = (host.tenants(), host.operator());
    let with = |memory_mib| Launch { memory_mib, ..small(Process) };
    assert_eq!(refused(acme.launch(&with(1025))), (Code::Forbidden, NEVER));
    assert_eq!(refused(acme.launch(&with(1))), (Code::BadRequest, NEVER));
    let large = done(acme.launch(&with(1024)));
    assert_eq!(refused(acme.launch(&with(256))), (Code::OverQuota, LATER));
    assert_eq!(refused(operator.launch(&with(1025))), (Code::Full, LATER));
    done(acme.destroy(&large));

    let ids = [(); 3].map(|()| done(acme.launch(&with(256))));
    assert_eq!(refused(acme.launch(&with(256))), (Code::OverQuota, LATER));
    done(zenith.launch(&with(256)));
    assert_eq!(refused(zenith.launch(&with(256))), (Code::Full, LATER));
    done(acme.destroy(&ids[0]));
    done(zenith.launch(&with(768)));

    let mut channels = Vec::from([(); 16].map(|()| done(acme.connect(&ids[1]))));
    assert_eq!(refused(acme.connect(&ids[1])), (Code::OverQuota, LATER));
    channels.pop();
    eventually("there was room for a channel", || RUNTIME.block_on(acme.connect(&ids[1])).is_ok());
}

/// The cgroup is made up of plain files, so this shows what the kernel is told, and not what it then does.
#[test]
fn each_sandbox_joins_a_cgroup_of_its_shape_and_leftovers_are_killed() {
    let scene = Scene::new();
    scene.write("cgroup/cgroup.controllers", "cpuset cpu io memory pids\n");
    scene.write("cgroup/cgroup.procs", "");
    for group in ["sandbox-left", "anothers"] {
        scene.write(&format!("cgroup/{group}/cgroup.kill"), "");
    }
    let host = ServedHost::in_scene(scene, &["--cgroup=cgroup"]);
    let (folder, operator) = (host.scene.path("cgroup"), host.operator());
    let read = |path: &Path| fs::read_to_string(folder.join(path)).unwrap();
    let files = ["cgroup.subtree_control", "sandbox-left/cgroup.kill", "anothers/cgroup.kill"];
    assert_eq!(files.map(|file| read(file.as_ref())), ["+cpu +memory +pids", "1", ""]);
    assert!(!host.process().stderr().contains("cgroup"));

    let id = done(operator.launch(&Launch { vcpus: 2, ..small(Process) }));
    let limit = files_below(&folder).into_iter().find(|file| file.ends_with("memory.max")).unwrap();
    let controls = ["memory.max", "cpu.max", "pids.max", "cgroup.procs"].map(|name| read(&limit.with_file_name(name)));
    assert_eq!(controls, [&(768 << 20).to_string(), "250000 100000", "4096", "0"]);
    done(operator.destroy(&id));
    assert_eq!(read(&limit.with_file_name("cgroup.kill")), "1");

    let second = || finish(&mut host.command(&["--state=other", "--cgroup=cgroup"]));
    second().fails(2, &["cgroup", "another host is using it"]);
    host.scene.write("cgroup/cgroup.controllers", "cpuset memory pids\n");
    second().fails(2, &["no cpu controller"]);
}

#[test]
fn a_host_does_not_start_on_settings_that_it_cannot_keep() {
    let host = ServedHost::start(&[]);
    let fails = |option, words| finish(&mut host.command(&["--state=other", option])).fails(2, words);
    finish(&mut host.command(&[])).fails(2, &["another host is using it", "--state"]);
    fails("--cgroup=tmp", &["cannot use the cgroup tmp", "version 2"]);
    fails("--pool=17,backend=process", &["pool", "--max-sandboxes"]);
    fails("--pool=1,backend=process,memory=1M", &["pool", "MiB of memory"]);
    host.scene.write("other/snapshots/a.vm", "");
    host.scene.write("other/snapshots/a.json", r#"{"version": 2}"#);
    fails("--unattended=1h", &["a.json is damaged, or from a newer Cloister"]);
    host.scene.write("tenants.toml", "[acme]\nsandboxes = 1");
    fails("--unattended=1h", &["tenants.toml", "token_sha256"]);
    assert!(host.process().stderr().contains("no cgroup limits"));
}

#[test]
fn a_sandbox_ends_without_an_owner_or_at_its_longest_life() {
    let mut host = ServedHost::start(&["--unattended=3s"]);
    let [acme, _] = host.tenants();
    let kept = done(acme.launch(&small(Process)));
    let channel = done(visit(&acme, &kept));
    let never_visited = done(acme.launch(&small(Process)));
    assert!(await_end(&acme, &never_visited).contains("no owner was connected"));
    assert_eq!(state(&acme, &kept), State::Running);
    done(acme.pause(&kept));
    drop(channel);
    assert!(await_end(&acme, &kept).contains("no owner was connected"));

    host.restart(&["--max-life=2s"]);
    let [acme, _] = host.tenants();
    let id = done(acme.launch(&small(Process)));
    let _channel = done(acme.connect(&id));
    assert!(await_end(&acme, &id).contains("longest allowed life"));
    assert!(host.descendants().is_empty());
}

#[test]
fn twenty_pauses_stop_every_process_and_lose_no_byte() {
    let host = ServedHost::start(&[]);
    let agent = r#"
        import itertools, signal, subprocess
        asleep, busy = subprocess.Popen(["sleep", "600"]), subprocess.Popen(["sh", "-c", "while :; do sleep 0.01; done"])
        asleep.send_signal(signal.SIGSTOP)
        os.waitpid(asleep.pid, os.WUNTRACED)
        print("ready", flush=True)
        for count in itertools.count():
            if call(INSURER, f"{count:>9999}")[1] == "enough":
                break
        print(count + 1, os.waitpid(asleep.pid, os.WCONTINUED | os.WNOHANG))
    "#;
    let mut run = Running::start(&mut host.agent(agent));
    run.await_output("ready");
    let ([acme, _], id, insurer) = (host.tenants(), host.only_sandbox().id, &host.scene.insurer);
    for _ in 0..20 {
        done(acme.pause(&id));
        let states: Vec<_> = host.descendants().into_iter().filter_map(|it| status(it, "State")).collect();
        assert!(states.len() >= 6 && states.iter().all(|it| !it.starts_with(['R', 'S'])), "{states:?}");
        assert_eq!(state(&acme, &id), State::Paused);
        let before = insurer.received().len();
        done(acme.resume(&id));
        eventually("the agent went on", || insurer.received().len() > before + 1);
    }
    insurer.answer(|_| crate::support::reply(200, &[], "enough"));
    let (output, bodies) = (run.wait().ok(), insurer.bodies());
    assert_eq!(output, format!("ready\n{} (0, 0)\n", bodies.len()));
    assert!(bodies.iter().enumerate().all(|(count, body)| *body == format!("{count:>9999}")));
}

#[test]
fn a_pool_gives_each_sandbox_out_once_and_fills_again() {
    let host = ServedHost::start(&["--pool=2,backend=process,memory=256M", "--unattended=1h"]);
    let (operator, launch, mut keys) = (host.operator(), small(Process), HashSet::new());
    for _ in 0..2 {
        host.await_full_pools();
        for created in [(); 2].map(|()| done(operator.create(&launch, Start::Quickest))) {
            assert!(created.pooled && keys.insert(done(visit(&operator, &created.id)).binding().attester.to_string()));
            done(operator.destroy(&created.id));
        }
    }
    host.await_full_pools();
    for (launch, start) in [(&launch, Start::Cold), (&Launch { vcpus: 2, ..launch.clone() }, Start::Quickest)] {
        let created = done(operator.create(launch, start));
        assert!(!created.pooled);
        done(operator.destroy(&created.id));
    }

    let dead = host.descendants()[0];
    kill_process(dead, Signal::KILL).unwrap();
    eventually("the dead one was replaced", || !host.descendants().contains(&dead) && host.descendants().len() == 4);
    host.await_full_pools();

    assert_eq!([set_pool(&host, "acme", &launch, 1), set_pool(&host, &host.token, &launch, 17)], [403; 2]);
    assert_eq!(set_pool(&host, &host.token, &Launch { image: "0".repeat(64), ..launch.clone() }, 1), 422);
    assert_eq!(set_pool(&host, &host.token, &Launch { gpus: vec!["41:00.0".into()], ..launch.clone() }, 1), 422);
    assert_eq!((set_pool(&host, &host.token, &launch, 1), host.pools()[0].ready), (204, 1));
    assert_eq!(set_pool(&host, &host.token, &launch, 0), 204);
    assert!(host.pools().is_empty() && host.descendants().is_empty());
}

#[test]
fn a_pooled_vm_is_a_confined_copy_that_passes_attestation() {
    let host = ServedHost::in_scene(Scene::on("qemu"), &["--pool=2,memory=256M"]);
    host.await_full_pools();
    let users = HashSet::<_>::from_iter(host.descendants().into_iter().map(|vmm| {
        assert_eq!([status(vmm, "Seccomp").unwrap(), status(vmm, "NoNewPrivs").unwrap()], ["2", "1"]);
        assert_eq!(status(vmm, "CapEff").unwrap().trim_matches('0'), "");
        status(vmm, "Uid").unwrap()
    }));
    let has_users = geteuid().is_root() && !host.process().stderr().contains("each VMM runs as");
    assert_eq!(users.len(), if has_users { 2 } else { 1 }, "{users:?}");

    let mut run = Running::start(&mut host.agent(&format!("print(call(INSURER, read())[0])\n{WAITS}")));
    assert_eq!(run.await_output("ready"), "200\nready\n");
    assert_eq!(host.scene.insurer.bodies(), [host.scene.record.as_str()]);
    let sandbox = host.only_sandbox();
    assert!(sandbox.pooled);

    // The host cannot put a claimed guest to sleep, and asking does it no harm.
    let (status, body) = host.ask("POST /v1/snapshots", "acme", json!({ "sandbox": sandbox.id, "wait_seconds": 2 }));
    assert!(status == 409 && body.contains("only its owner"), "{body}");
    assert!(done(visit(&host.tenants()[0], &sandbox.id)).binding().claim.is_some());
    assert!(files_below(&host.scene.path("home/host/state")).is_empty());

    let operator = host.operator();
    let copy = done(operator.create(&small(Qemu), Start::Blank));
    let pooled = done(operator.create(&small(Qemu), Start::Quickest));
    assert!(!copy.pooled && key_of_vm(&operator, &copy.id) != key_of_vm(&operator, &pooled.id));
}

#[test]
fn a_snapshot_is_its_tenants_outlives_the_host_and_gives_copies_that_differ() {
    let mut host = ServedHost::start(&["--unattended=1h"]);
    let [acme, zenith] = host.tenants();
    let original = done(acme.launch(&small(Qemu)));
    let mut keys = vec![key_of_vm(&acme, &original)];
    let snapshot = done(acme.snapshot(&original)).id;
    assert!(done(acme.destroy(&original)).contains("saved it") && host.descendants().is_empty());
    assert!(done(zenith.snapshots()).is_empty());
    assert_eq!(
        [refused(zenith.restore(&snapshot)), refused(zenith.remove_snapshot(&snapshot))],
        [(Code::NotFound, NEVER); 2]
    );

    let folder = host.scene.path("home/host/state/snapshots");
    assert_eq!(folder.metadata().unwrap().mode() & 0o777, 0o700);
    let (kept, description) = (files_below(&folder), folder.join(format!("{snapshot}.json")));
    fs::write(folder.join("unfinished.vm"), "").unwrap();
    let written = fs::read_to_string(&description).unwrap();
    fs::write(&description, written.replace("QEMU ", "QEMU 1")).unwrap();
    host.restart(&[]);
    assert_eq!((refused(host.tenants()[0].restore(&snapshot)).0, files_below(&folder)), (Code::Unsupported, kept));
    fs::write(&description, written).unwrap();
    host.restart(&["--unattended=1h"]);

    let [acme, _] = host.tenants();
    assert_eq!(done(acme.snapshots()).len(), 1);
    let copies = [(); 3].map(|()| done(acme.restore(&snapshot)));
    assert_eq!(refused(acme.restore(&snapshot)), (Code::OverQuota, LATER));
    assert_eq!(refused(acme.snapshot(&copies[0])), (Code::OverQuota, LATER));
    done(acme.remove_snapshot(&snapshot));
    assert!(files_below(&folder).is_empty() && refused(acme.restore(&snapshot)).0 == Code::NotFound);
    keys.extend(copies.iter().map(|id| key_of_vm(&acme, id)));

    // A paused copy hears nothing for as long as another takes to be saved and restored, and then answers.
    done(acme.pause(&copies[1]));
    assert_eq!(refused(acme.snapshot(&copies[1])), (Code::WrongState, NEVER));
    let (tenant, id) = (acme.clone(), copies[1].clone());
    let waiting = RUNTIME.spawn(async move { visit(&tenant, &id).await.map(drop) });
    let second = done(acme.snapshot(&copies[0])).id;
    keys.push(key_of_vm(&acme, &done(acme.restore(&second))));
    assert!(!waiting.is_finished());
    done(acme.resume(&copies[1]));
    RUNTIME.block_on(waiting).unwrap().unwrap();
    assert_eq!(HashSet::<_>::from_iter(&keys).len(), 5, "{keys:?}");
}

#[test]
fn a_vm_that_cannot_be_saved_is_kept_and_can_be_woken() {
    let host = ServedHost::start(&["--unattended=1h"]);
    let [acme, _] = host.tenants();
    let id = done(acme.launch(&small(Qemu)));
    let before = key_of_vm(&acme, &id);
    fs::remove_dir(host.scene.path("home/host/state/snapshots")).unwrap();
    assert_eq!((refused(acme.snapshot(&id)).0, state(&acme, &id)), (Code::Failed, State::Dormant));
    assert_eq!([refused(acme.connect(&id)), refused(acme.pause(&id))], [(Code::WrongState, NEVER); 2]);
    done(acme.resume(&id));
    assert_ne!(key_of_vm(&acme, &id), before);

    let [vmm] = host.descendants().try_into().unwrap();
    kill_process(vmm, Signal::KILL).unwrap();
    assert!(await_end(&acme, &id).contains("QEMU ended with signal: 9") && host.descendants().is_empty());
}

#[test]
fn only_an_ordinary_vm_has_snapshots() {
    let host = ServedHost::start(&[]);
    let [acme, _] = host.tenants();
    assert_eq!(refused(acme.snapshot(&done(acme.launch(&small(Process))))), (Code::NoSnapshots, NEVER));
    let (confidential, with_gpu) =
        (Launch { simulate: false, ..small(Qemu) }, Launch { gpus: vec!["41:00.0".into()], ..small(Qemu) });
    for launch in [small(Process), confidential, with_gpu] {
        assert_eq!(refused(acme.create(&launch, Start::Blank)), (Code::NoSnapshots, NEVER));
    }
}

#[test]
fn a_killed_host_leaves_nothing_running() {
    let mut host = ServedHost::start(&["--pool=1,backend=process"]);
    let mut run = Running::start(&mut host.agent(WAITS));
    run.await_output("ready");
    done(host.tenants()[0].pause(&host.only_sandbox().id));
    done(host.operator().launch(&small(Qemu)));
    host.await_full_pools();
    let processes = host.descendants();
    assert!(processes.len() >= 7, "{processes:?}");
    host.restart(&[]);
    eventually("all of them ended", || processes.iter().all(is_gone));
    assert_eq!(run.wait().status, 125);
}

#[test]
fn a_killed_owner_leaves_nothing_running() {
    let host = ServedHost::start(&["--unattended=1h"]);
    let mut run = Running::start(&mut host.agent(WAITS));
    run.await_output("ready");
    let (processes, id) = (host.descendants(), host.only_sandbox().id);
    drop(run);
    assert!(await_end(&host.tenants()[0], &id).contains("the supervisor ended"));
    eventually("all of them ended", || processes.iter().all(is_gone));
}

#[test]
fn use_is_metered_and_reported_without_a_word_of_the_agents() {
    let (collector, scene, chosen) = (Mock::without_tls(), Scene::new(), canary());
    let host = ServedHost::in_scene(scene, &[&format!("--otlp={}", collector.url)]);
    let [acme, zenith] = host.tenants();
    let idle = done(zenith.launch(&small(Process)));
    let _channel = done(visit(&zenith, &idle));
    let agent = format!(
        r#"
        import subprocess, sys
        call(INSURER + "/{chosen}", read() + " " * 500_000)
        os.symlink(sys.executable, "/tmp/{chosen}")
        subprocess.run(["/tmp/{chosen}", "-Sc", "import time\nwhile time.process_time() < 1: pass"])
        {WAITS}
        "#
    );
    let mut run = Running::start(&mut host.agent(&agent));
    run.await_output("ready");
    let busy = done(acme.inspect(&host.only_sandbox().id));
    let Usage { cpu_ms, memory_mib_ms, bytes_from_owner, bytes_to_owner, bytes_from_parties, bytes_to_parties } =
        busy.usage;
    assert!(cpu_ms >= 1000 && memory_mib_ms > 0 && busy.resident_bytes > 4 << 20, "{busy:?}");
    assert!(bytes_from_owner > 0 && bytes_to_owner > 0 && (1..100_000).contains(&bytes_from_parties), "{busy:?}");
    assert!((500_000..600_000).contains(&bytes_to_parties), "{busy:?}");
    thread::sleep(Duration::from_secs(3));
    let waiting = done(acme.inspect(&busy.id)).usage;
    println!("three idle seconds took {} ms of CPU", waiting.cpu_ms - cpu_ms);
    assert!(waiting.cpu_ms < cpu_ms + 300 && waiting.memory_mib_ms > memory_mib_ms, "{waiting:?}");
    assert!(done(zenith.inspect(&idle)).usage.cpu_ms < 100);
    run.stop();

    host.ask(&format!("GET /v1/sandboxes/{chosen}"), "acme", Value::Null);
    host.ask(&format!("GET /{chosen}"), "acme", Value::Null);
    let spans = || {
        let batches = collector.received().into_iter().filter(|batch| batch.whole).map(|batch| {
            assert_eq!((&*batch.method, &*batch.target), ("POST", "/v1/traces"));
            serde_json::from_slice::<Value>(&batch.body).unwrap()["resourceSpans"][0]["scopeSpans"][0]["spans"].clone()
        });
        batches.flat_map(|spans| spans.as_array().unwrap().clone()).collect::<Vec<_>>()
    };
    let life = |span: &Value| span["name"] == "Sandbox" && span.to_string().contains(&busy.id);
    let traced = |span: &Value| span["name"] == "InspectSandbox" && span["parentSpanId"] == "0123456789abcdef";
    eventually("the spans arrived", || spans().iter().any(life) && spans().iter().any(traced));

    let (_, metrics) = host.ask("GET /metrics", &host.token, Value::Null);
    let figure =
        |name: &str| metrics.lines().find_map(|line| line.strip_prefix(name)?.trim().parse::<f64>().ok()).unwrap();
    assert!(figure(r#"cloister_host_cpu_seconds_total{tenant="acme"}"#) >= 1.0, "{metrics}");
    assert!(figure(r#"cloister_host_relayed_bytes_total{direction="to_parties",tenant="acme"}"#) >= 500_000.0);
    assert_eq!(
        ["acme", "zenith"].map(|name| figure(&format!("cloister_host_sandboxes{{tenant=\"{name}\"}}"))),
        [0.0, 1.0]
    );
    for told in [metrics.clone(), collector.bodies().concat()] {
        assert!(![&chosen, &host.scene.record, &host.scene.key].iter().any(|value| holds(&told, value)));
        assert!(!told.contains("localhost"));
    }

    host.scene.write("metrics", metrics);
    let mut promtool = Command::new(Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("promtool"));
    promtool.args(["check", "metrics"]).stdin(fs::File::open(host.scene.path("metrics")).unwrap());
    let checked = promtool.output().expect("scripts/fetch-promtool has been run");
    assert!(checked.status.success(), "{checked:?}");
}

/// Starts that many, has each shake hands, and then ends them all.
fn hold_at_once(host: &ServedHost, launch: &Launch, start: Start, count: usize) {
    let operator = host.operator();
    let hold = |_| {
        let id = done(operator.create(launch, start)).id;
        (done(visit(&operator, &id)), id)
    };
    let held: Vec<_> = thread::scope(|scope| {
        let halves = [0..count / 2, count / 2..count].map(|half| scope.spawn(|| half.map(hold).collect::<Vec<_>>()));
        halves.into_iter().flat_map(|half| half.join().unwrap()).collect()
    });
    assert_eq!(
        HashSet::<_>::from_iter(held.iter().map(|(offer, _)| offer.binding().attester.to_string())).len(),
        count
    );
    assert_eq!(done(operator.list()).iter().filter(|sandbox| sandbox.state == State::Running).count(), count);
    held.iter().for_each(|(_, id)| drop(done(operator.destroy(id))));
}

/// Starts and ends twenty sandboxes in each round, and waits until the host has closed all that it opened for them.
fn churn(host: &ServedHost, rounds: usize) {
    let idle = open_files(host);
    (0..rounds).for_each(|_| hold_at_once(host, &small(Process), Start::Cold, 20));
    eventually("the descriptors were closed", || open_files(host) <= idle);
    assert!(host.descendants().is_empty());
}

#[test]
fn sandboxes_that_have_ended_leave_nothing_open() {
    churn(&ServedHost::start(&["--max-sandboxes=20"]), 2);
}

/// The supervisor forks as it starts, and the host kills only the parent.
#[test]
fn a_sandbox_that_is_ended_while_it_starts_leaves_nothing_running() {
    let host = ServedHost::start(&[]);
    let operator = host.operator();
    let start_and_end = |step: u64| {
        let id = done(operator.launch(&small(Process)));
        thread::sleep(Duration::from_micros(step * 50));
        // It answers once every process has closed its output.
        assert!(done(operator.destroy(&id)).contains("the host stopped it"));
    };
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| (0..100).for_each(start_and_end));
        }
    });
}
