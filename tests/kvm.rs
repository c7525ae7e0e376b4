//! The `kvm` backend. The tests that need a real KVM are ignored here; docs/vmm.md says how they run in the lab.

use std::fs;
use std::os::unix::fs::MetadataExt;

use cloister_host::vm::Platform;

use crate::kept::{change, forks_are_their_own};
use crate::run::only_the_named_party_gets_the_record;
use crate::support::{Dev, Scene, finish};

#[test]
fn it_says_what_it_cannot_run_and_never_becomes_another_backend() {
    let scene = Scene::on("kvm");
    let run = finish(&mut scene.agent(&[], "print(call(INSURER, 'sent')[0])"));
    match Platform::this_machine().check_kvm() {
        Ok(()) => assert_eq!(run.ok(), "200\n"),
        Err(unmet) => {
            run.fails(125, &["the kvm backend cannot run here", &unmet.problem, "--backend qemu"]);
            assert_eq!(scene.insurer.connections(), 0);
        }
    }
}

#[test]
#[ignore = "needs KVM"]
fn the_record_reaches_only_the_party_that_the_policy_names() {
    only_the_named_party_gets_the_record("kvm", "snp");
}

#[test]
#[ignore = "needs KVM"]
fn a_vm_is_confined_and_forks_and_resumes() {
    let scene = Scene::on("auto");
    let dev = Dev::start(&scene, &["--pool=0", "--memory=256M", "--tee=tdx"]);
    let id = dev.create("");
    let [vmm] = &vmms(&scene)[..] else { panic!("auto did not choose the kvm backend") };
    for thread in fs::read_dir(vmm.join("task")).unwrap().flatten() {
        let status = fs::read_to_string(thread.path().join("status")).unwrap();
        let is_kernels = status.starts_with("Name:\tkvm-");
        assert!(
            is_kernels || status.contains("Seccomp:\t2") && status.contains("CapEff:\t0000000000000000"),
            "{status}"
        );
    }
    assert_ne!(vmm.metadata().unwrap().uid(), 0);

    let all = forks_are_their_own(&dev, id, 10);
    assert_eq!(vmms(&scene).len(), 11);
    for (how, processes) in [("short", 11), ("long", 10)] {
        change(&dev, "pause", &all[0], how);
        assert_eq!(vmms(&scene).len(), processes);
        assert_eq!(change(&dev, "resume", &all[0], "")["processes_survive"], true);
        assert_eq!(dev.bash(&all[0], "echo > ask; cat answer; sleep 0.1"), "remembered");
    }
}

#[test]
#[ignore = "needs KVM, and two CPUs"]
fn two_cpus_both_run_after_a_pause() {
    let scene = Scene::on("kvm");
    let dev = Dev::start(&scene, &["--pool=0", "--memory=256M", "--vcpus=2"]);
    let id = dev.create("");
    change(&dev, "pause", &id, "long");
    assert_eq!(change(&dev, "resume", &id, "")["processes_survive"], true);
    let on_each =
        "import os\nfor cpu in 0, 1: os.sched_setaffinity(0, [cpu]); print(open('/proc/self/stat').read().split()[38])";
    assert_eq!(dev.run(&id, &["python3", "-c", on_each]).unwrap(), "0\n1");
}

/// The folders in /proc of the VMMs that have a guest, and whose host has this scene's home.
fn vmms(scene: &Scene) -> Vec<std::path::PathBuf> {
    let read = |path: std::path::PathBuf| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
    let is_ours = |process: &std::path::PathBuf| {
        let status = read(process.join("status"));
        let parent = status.lines().find_map(|line| line.strip_prefix("PPid:\t")).unwrap_or_default();
        let mut files = fs::read_dir(process.join("fd")).into_iter().flatten().flatten();
        read(process.join("cmdline")).starts_with("cloister-vmm\0")
            && files.any(|file| fs::read_link(file.path()).is_ok_and(|target| target.ends_with("root")))
            && read(format!("/proc/{parent}/environ").into()).contains(scene.folder.path().to_str().unwrap())
    };
    fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path()).filter(is_ours).collect()
}
