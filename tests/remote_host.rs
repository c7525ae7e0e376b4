//! Owner and host in separate homes. What the host is sent is counted and recorded.

use std::fs;
use std::path::Path;

use cloister_image::{Image, Part};

use crate::support::{Finished, RealHost, Scene, Tap, files_holding, finish, holds};

/// A handshake is far smaller than this, and the data here is not.
const LARGE: usize = 256 << 10;

const FILE_THE_CLAIM: &str = r#"print(call(INSURER, read(), {"Authorization": os.environ["KEY"]})[0], read())"#;

fn run_on(host: &RealHost, scene: &Scene) -> Finished {
    scene.write("large", vec![b'x'; LARGE]);
    let [url, root] = host.options();
    let mut command = scene.agent(&[&url, &root, "--vault=large", "--memory=256M"], FILE_THE_CLAIM);
    finish(command.env("CLOISTER_HOST_TOKEN", &host.token))
}

fn allowing(port: u16) -> String {
    format!("--allow=localhost:{port}")
}

fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let (mut bytes, permissions) = (fs::read(path).unwrap(), path.metadata().unwrap().permissions());
    change(&mut bytes);
    fs::remove_file(path).unwrap();
    fs::write(path, bytes).unwrap();
    fs::set_permissions(path, permissions).unwrap();
}

/// The run, on a host that has changed its copy of the image, which must have been sent nothing.
#[track_caller]
fn refused(backend: &'static str, change: impl FnOnce(&Image)) -> Finished {
    let scene = Scene::on(backend);
    let host = RealHost::with_own_image(&[&allowing(scene.insurer.port)], change);
    let run = run_on(&host, &scene);
    assert!(host.tap.sent().len() < 8 << 10 && scene.insurer.connections() == 0, "{run:#?}");
    run
}

#[test]
fn the_host_holds_and_relays_no_private_value() {
    let scene = Scene::on("qemu");
    let to_insurer = Tap::before(scene.insurer.port);
    let (real, tapped) = (format!(":{}", scene.insurer.port), format!(":{}", to_insurer.port));
    let mut scene = scene;
    scene.insurer.url = scene.insurer.url.replace(&real, &tapped);
    scene.grant(&["insurer", "caller"]);
    let host = RealHost::with_own_image(&[&allowing(to_insurer.port)], |_| {});

    assert_eq!(run_on(&host, &scene).ok(), format!("200 {}\n", scene.record));
    assert!(holds(scene.insurer.everything(), &scene.record) && holds(scene.insurer.everything(), &scene.key));
    assert!(host.tap.sent().len() > LARGE && !to_insurer.sent().is_empty());
    for value in [&scene.record, &scene.key] {
        assert!(!holds(host.tap.both_ways(), value) && !holds(to_insurer.both_ways(), value));
        assert!(files_holding(host.folder.path(), value).is_empty());
    }
}

#[test]
fn a_changed_kernel_initrd_or_command_line_gets_nothing() {
    // Each change leaves a guest that boots, so that it is the measurement that gives it away.
    for (part, addition) in [(Part::Kernel, &[0; 4][..]), (Part::Initrd, &[0; 4]), (Part::CommandLine, b" quiet")] {
        let run = refused("qemu", |image| edit(&image.path(part), |bytes| bytes.extend(addition)));
        run.fails(125, &["evidence was refused", "measurement"]);
    }
}

#[test]
fn a_changed_root_gets_nothing() {
    let change = |image: &Image| edit(&image.root(), |bytes| bytes[8] ^= 1);
    refused("qemu", change).fails(125, &["ended before its run did"]);
    refused("process", change).fails(125, &["evidence was refused", "measurement"]);
}

#[test]
fn a_changed_supervisor_gets_nothing() {
    let run = refused("process", |image| edit(&image.supervisor(), |bytes| bytes.push(0)));
    run.fails(125, &["evidence was refused", "measurement"]);
}

#[test]
fn the_relay_dials_loopback_only_where_its_operator_allows() {
    let scene = Scene::new();
    let output = run_on(&RealHost::start(&[&allowing(scene.analytics.port)]), &scene).ok();
    assert!(output.starts_with("502 ") && scene.insurer.connections() == 0, "{output}");
    assert!(run_on(&RealHost::start(&[&allowing(scene.insurer.port)]), &scene).ok().starts_with("200 "));
}

#[test]
fn a_host_needs_its_token_and_its_own_simulator_root() {
    let (scene, mut host) = (Scene::new(), RealHost::start(&[]));
    let token = std::mem::replace(&mut host.token, "another".into());
    run_on(&host, &scene).fails(125, &["token is missing or wrong", "CLOISTER_HOST_TOKEN"]);
    (host.token, host.simulator_root) = (token, RealHost::start(&[]).simulator_root.clone());
    run_on(&host, &scene).fails(125, &["evidence was refused", "root"]);
    assert!(host.tap.sent().len() < LARGE);
}
