//! Pausing, resuming and forking, and volumes. The `process` backend seals files as a confidential VM does.

use std::collections::BTreeSet;
use std::fs;

use serde_json::json;

use crate::support::{BACKENDS, Dev, Scene, ServedVerifier, canary, eventually, files_below, files_holding, finish};

const TREE: &str = "find /work /tmp /output /input /dev/shm -mindepth 1 -printf '%p %y %m %U %l' \
                    \\( -type f -printf ' %n %s %T@' -o -true \\) -printf '\\n' | sort | sha256sum; cat log deep/*/* | sha256sum";

const SMALL: [&str; 2] = ["--pool=0", "--memory=256M"];

pub fn change(dev: &Dev, what: &str, id: &str, how: &str) -> serde_json::Value {
    let mut fields = json!({ "id": id });
    if what == "pause" {
        fields["how"] = how.into();
    }
    dev.ask(json!({ what: fields })).unwrap()
}

#[test]
fn twenty_pauses_and_resumes_lose_no_byte() {
    for backend in BACKENDS {
        let scene = Scene::on(backend);
        let dev = Dev::start(&scene, &SMALL);
        let (id, word) = (dev.create("--env NOTE=kept"), canary());
        let awkward = r"mkdir -p deep/$'\xff' /tmp/empty; head -c 300000 /dev/urandom > deep/$'\xff'/bytes; ln deep/*/bytes hard
            ln -s /etc/passwd link; truncate -s 100G /output/sparse; echo end >> /output/sparse; chmod 500 deep; sleep 6000 &";
        dev.bash(&id, &format!("echo {word} > log; {awkward}"));
        let mut dids = BTreeSet::new();
        for round in 0..20 {
            let before = dev.bash(&id, &format!("echo {round} >> log; {TREE}"));
            // Under emulation a boot takes seconds, so a VM loses its processes only in the last round.
            let how = if round == 19 { "files" } else { "long" };
            assert_eq!(change(&dev, "pause", &id, how)["state"], "paused");
            assert!(dev.run(&id, &["true"]).unwrap_err().contains("resume it first"));
            assert_eq!(files_holding(&scene.path("home/kept"), &word), Vec::<std::path::PathBuf>::new());
            let (about, survives) = (change(&dev, "resume", &id, ""), backend == "qemu" && how == "long");
            assert_eq!(about["processes_survive"], survives, "{backend} {round}");
            dids.insert(about["did"].to_string());
            let after = dev.bash(&id, &format!("{TREE}; echo $NOTE; cat /proc/[0-9]*/comm | grep -c sleep"));
            assert_eq!(after, format!("{before}\nkept\n{}", u8::from(survives)), "{backend} {round}");
        }
        assert_eq!((dids.len(), dev.bash(&id, "wc -l < log; tail -c 4 /output/sparse")), (20, "21\nend".to_owned()));
        assert_eq!(files_below(&scene.path("home/kept")).len(), 0);
        dev.does(&format!("kill {id}")).ok();
        let runs = scene.audit()["runs"].as_array().unwrap().clone();
        assert!(runs.len() == 21 && runs.iter().all(|run| run["sealed"] == true));
        assert!(runs.windows(2).all(|pair| pair[1]["continues"] == json!([pair[0]["sandbox"]])));
    }
}

/// Leak case 17.
#[test]
fn no_pause_resume_or_fork_washes_a_label_out() {
    for backend in BACKENDS {
        let scene = Scene::on(backend);
        let dev = Dev::start(&scene, &SMALL);
        let (id, send) = (
            dev.create(""),
            "print(verdict(ANALYTICS, open('copy').read()), verdict(INSURER, 'a', {'Authorization': open('key').read()}))",
        );
        dev.bash(&id, "echo -n hello > copy; echo -n $KEY > key");
        let clean = dev.does(&format!("fork {id}")).ok();
        dev.python(&id, "open('copy', 'w').write(read())");
        let mut all = vec![id.clone()];
        all.extend(dev.does(&format!("fork {id} --count 2")).ok().lines().map(str::to_owned));
        for (id, how) in all.iter().zip(["short", "long", "files"]) {
            assert_eq!(dev.python(id, send), "no grant 200");
            change(&dev, "pause", id, how);
            change(&dev, "resume", id, "");
            assert_eq!(dev.python(id, send), "no grant 200", "{backend} {how}");
        }
        assert_eq!(dev.python(clean.trim(), send), "200 200");
        assert_eq!(scene.analytics.bodies(), ["hello"]);
        assert_eq!(scene.insurer.everything().matches(&scene.key).count(), 7);
    }
}

#[test]
fn forks_of_a_vm_have_its_processes_and_keys_randomness_time_and_files_of_their_own() {
    let scene = Scene::on("qemu");
    let dev = Dev::start(&scene, &SMALL);
    let all = forks_are_their_own(&dev, dev.create(""), 3);
    for how in ["short", "long"] {
        change(&dev, "pause", &all[0], how);
        std::thread::sleep(std::time::Duration::from_secs(3));
        let resumed = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
        change(&dev, "resume", &all[0], "");
        assert!(dev.bash(&all[0], "date +%s").parse::<u64>().unwrap() >= resumed, "{how}");
    }
}

/// Gives the forks, and then `id`. Each has a process that answers `echo > ask; cat answer`.
pub fn forks_are_their_own(dev: &Dev, id: String, count: usize) -> Vec<String> {
    dev.bash(&id, "mkfifo ask answer; (secret=remembered; while read < ask; do echo $secret > answer; done) &");
    let mut all: Vec<_> = dev.does(&format!("fork {id} --count {count}")).ok().lines().map(str::to_owned).collect();
    all.push(id);
    let seen: Vec<_> = all
        .iter()
        .map(|id| {
            dev.bash(id, &format!("echo > ask; cat answer; touch own-{id}; ls own-*; head -c 16 /dev/urandom | base64"))
        })
        .collect();
    assert!(
        seen.iter()
            .zip(&all)
            .all(|(seen, id)| seen.starts_with(&format!("remembered\nown-{id}\n")) && seen.lines().count() == 3),
        "{seen:?}"
    );
    assert_eq!(seen.iter().map(|seen| seen.lines().last()).collect::<BTreeSet<_>>().len(), count + 1);
    assert_eq!(all.iter().map(|id| dev.about(id)["did"].to_string()).collect::<BTreeSet<_>>().len(), count + 1);

    all
}

#[test]
fn handles_and_the_vault_outlive_a_pause_and_stay_sealed() {
    let scene = Scene::new();
    scene.write("own", "a note");
    let dev = Dev::start(&scene, &[]);
    let id = dev.create("--vault customer.record=own");
    let handle = dev.python(&id, "print(agent.seal('record'))");
    dev.does(&format!("pause {id}")).ok();
    assert!(files_holding(&scene.path("home"), &scene.record).is_empty());
    assert!(dev.does(&format!("resume {id}")).stderr.contains("did not survive"));
    let seen =
        dev.python(&id, &format!("print(agent.label(), agent.open({handle:?}).decode(), agent.label(), read('own'))"));
    assert_eq!(seen, format!("[] {} ['customer.record'] a note", scene.record));
}

#[test]
fn a_state_opens_once_whole_and_only_for_its_workload() {
    let scene = Scene::new();
    let dev = Dev::start(&scene, &[]);
    let (id, word) = (dev.create(""), canary());
    dev.bash(&id, &format!("echo {word} > word"));
    dev.does(&format!("pause {id}")).ok();
    let backup: Vec<_> =
        files_below(&scene.path("home/kept")).into_iter().map(|path| (fs::read(&path).unwrap(), path)).collect();
    let restore = || backup.iter().for_each(|(bytes, path)| fs::write(path, bytes).unwrap());

    for (bytes, path) in backup.iter().filter(|(_, path)| path.extension().unwrap() != "json") {
        for spoilt in [bytes[..bytes.len() - 1].to_vec(), [&bytes[..30], &[!bytes[30]], &bytes[31..]].concat()] {
            fs::write(path, spoilt).unwrap();
            dev.does(&format!("resume {id}")).fails(2, &["damaged"]);
        }
        restore();
    }
    drop(dev.process.stop());
    scene.grant(&["insurer", "caller", "analytics"]);
    let wider = Dev::start(&scene, &[]);
    wider.does(&format!("resume {id}")).fails(2, &["another policy"]);
    drop(wider.process.stop());

    scene.grant(&["insurer", "caller"]);
    let dev = Dev::start(&scene, &[]);
    let agent = |verb| finish(&mut scene.cloister(&["agent", verb, dev.about(&id)["did"].as_str().unwrap()])).ok();
    agent("revoke");
    dev.does(&format!("resume {id}")).fails(2, &["has been revoked"]);
    agent("reinstate");
    dev.does(&format!("resume {id}")).ok();
    assert_eq!(dev.bash(&id, "cat word"), word);
    dev.does(&format!("kill {id}")).ok();
    restore();
    dev.does(&format!("resume {id}")).fails(2, &["has been resumed or removed"]);
}

#[test]
fn a_volume_is_encrypted_labelled_and_cannot_be_rolled_back() {
    let scene = Scene::new();
    let dev = Dev::start(&scene, &[]);
    let first = dev.create("--volume notes");
    dev.bash(&first, "echo -n harmless > volumes/notes/a");
    dev.does(&format!("save {first}")).ok();
    let older: Vec<_> = files_below(&scene.path("home/kept")).iter().map(|path| fs::read(path).unwrap()).collect();
    dev.does("create --volume notes").fails(2, &["has the volume notes"]);
    dev.does(&format!("fork {first}")).fails(2, &["cannot be forked"]);
    dev.python(&first, "open('volumes/notes/a', 'w').write(read())");
    dev.does(&format!("kill {first}")).ok();
    assert!(files_holding(&scene.path("home"), &scene.record).is_empty());

    let newest: Vec<_> =
        files_below(&scene.path("home/kept")).into_iter().map(|path| (fs::read(&path).unwrap(), path)).collect();
    assert_eq!((older.len(), newest.len()), (2, 2));
    newest.iter().zip(&older).for_each(|((_, path), older)| fs::write(path, older).unwrap());
    dev.does("create --volume notes").fails(2, &["not the newest version"]);
    newest.iter().for_each(|(bytes, path)| fs::write(path, bytes).unwrap());
    let second = dev.create("--volume notes");
    let send = "print(*(verdict(to, open('volumes/notes/a').read()) for to in (ANALYTICS, INSURER)))";
    assert_eq!(dev.python(&second, send), "no grant 200");
    assert_eq!((scene.insurer.bodies(), scene.analytics.connections()), (vec![scene.record.clone()], 0));

    dev.does(&format!("kill {second}")).ok();
    assert!(dev.does("volumes").ok().starts_with("notes "));
    dev.does("volumes --remove notes").ok();
    assert_eq!(dev.bash(&dev.create("--volume notes"), "ls volumes/notes"), "");
}

#[test]
fn a_sandbox_is_not_paused_if_its_hard_links_into_a_volume_would_keep_it_from_resuming() {
    let scene = Scene::new();
    let dev = Dev::start(&scene, &["--memory=192M"]);
    let id = dev.create("--volume notes");
    dev.bash(&id, "head -c 50M /dev/zero > big; ln big volumes/notes/big");
    dev.does(&format!("pause {id}")).fails(2, &["hard links into a volume"]);
    dev.bash(&id, "truncate -s 1M big");
    ["pause", "resume"].into_iter().for_each(|step| drop(dev.does(&format!("{step} {id}")).ok()));
    assert_eq!(dev.bash(&id, "cat big volumes/notes/big | wc -c"), "2097152");
}

#[test]
fn another_verifier_neither_resumes_a_sandbox_nor_costs_it_or_its_copies_their_files() {
    let (scene, other) = (Scene::new(), ServedVerifier::start(&["--simulate"]));
    let dev = Dev::start(&scene, &["--pool=0"]);
    let id = dev.create("");
    dev.bash(&id, "echo mine > word");
    dev.does(&format!("pause {id}")).ok();
    dev.process.stop();
    let [record, copy] = [id.as_str(), "copy"].map(|id| scene.path(&format!("home/kept/{id}.json")));
    fs::write(&copy, fs::read_to_string(&record).unwrap().replace(&id, "copy")).unwrap();
    for path in [record, copy] {
        fs::File::open(path).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    }

    let caller = other.caller("acme", "owner");
    finish(scene.cloister(&["key", "enrol"]).envs(other.variables(&caller))).ok();
    let dev = Dev::with(&scene, scene.command_for(&["dev", "--json", "--pool=0"]).envs(other.variables(&caller)));
    dev.does(&format!("resume {id}")).fails(2, &["the verifier that paused it"]);
    dev.does("kill copy").ok();
    dev.process.stop();

    let dev = Dev::start(&scene, &["--pool=0"]);
    dev.does(&format!("resume {id}")).ok();
    assert_eq!((dev.bash(&id, "cat word"), files_below(&scene.path("home/kept")).len()), ("mine".into(), 0));
}

#[test]
fn a_short_pause_that_cannot_become_a_long_one_is_tried_again() {
    let scene = Scene::new();
    let dev = Dev::start(&scene, &["--pool=0"]);
    let id = dev.create("--volume notes");
    dev.bash(&id, "echo mine > word; rmdir volumes/notes; touch volumes/notes");
    let fall_due = || dev.ask(json!({ "set_timeout": { "id": id, "seconds": 4 } })).unwrap();
    fall_due();
    change(&dev, "pause", &id, "short");
    eventually("its pause failed", || dev.about(&id)["state"] == "running");
    dev.bash(&id, "rm volumes/notes; mkdir volumes/notes");
    fall_due();
    eventually("it was paused", || dev.about(&id)["state"] == "paused");
    assert_eq!(change(&dev, "resume", &id, "")["pauses_when_due"], false);
    assert_eq!(dev.bash(&id, "cat word"), "mine");
}

#[test]
fn a_link_in_a_volumes_place_leads_the_supervisor_nowhere() {
    let scene = Scene::new();
    let dev = Dev::start(&scene, &[]);
    let id = dev.create("--volume notes");
    dev.bash(&id, "rmdir volumes/notes; ln -s /run/shared volumes/notes");
    dev.does(&format!("pause {id}")).fails(2, &["a volume's folder"]);
    dev.bash(&id, "rm volumes/notes");
    dev.does(&format!("pause {id}")).ok();
}

#[test]
fn a_vm_whose_snapshot_is_lost_resumes_from_its_files_and_another_ones_snapshot_is_refused() {
    let scene = Scene::on("qemu");
    let dev = Dev::start(&scene, &SMALL);
    let id = dev.create("");
    let other = dev.does(&format!("fork {id}")).ok().trim().to_owned();
    dev.bash(&id, "echo mine > word");
    let record = |id: &str| scene.path(&format!("home/kept/{id}.json"));
    let [mut own, others] = [&id, &other].map(|id| {
        dev.does(&format!("pause {id}")).ok();
        fs::read_to_string(record(id)).unwrap().parse::<serde_json::Value>().unwrap()
    });
    own["snapshot"] = others["snapshot"].clone();
    fs::write(record(&id), own.to_string()).unwrap();
    dev.does(&format!("resume {id}")).fails(2, &["a copy of another sandbox"]);
    dev.does(&format!("kill {other}")).ok();
    assert!(dev.does(&format!("resume {id}")).stderr.contains("did not survive"));
    assert_eq!(dev.bash(&id, "cat word"), "mine");

    // As after an upgrade of QEMU.
    dev.does(&format!("pause {id}")).ok();
    dev.process.stop();
    let is_description = |file: &std::path::PathBuf| file.extension().is_some_and(|it| it == "json");
    for file in files_below(&scene.path("home/dev/host/snapshots")).into_iter().filter(is_description) {
        fs::write(&file, fs::read_to_string(&file).unwrap().replace("QEMU ", "QEMU 0.")).unwrap();
    }
    let dev = Dev::start(&scene, &SMALL);
    assert!(dev.does(&format!("resume {id}")).stderr.contains("did not survive"));
    assert_eq!(dev.bash(&id, "cat word"), "mine");
}
