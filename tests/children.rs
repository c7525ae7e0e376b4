//! Child compartments and declassifiers.

use crate::support::{BACKENDS, Running, Scene, eventually, finish, holds, reply};

fn scene(backend: &'static str, more: &str) -> Scene {
    let scene = Scene::on(backend);
    let slots = "[[parties.insurer.routes]]\npath = '/slot'\nhandles = ['text']\n[[parties.insurer.routes]]";
    scene.parties(&format!("children = {{}}\nallow.'customer.record' = ['insurer', 'caller']\n{more}"), slots, "");
    scene
}

#[test]
fn a_clean_parent_routes_handles_and_stays_clean() {
    for backend in BACKENDS {
        let scene = scene(backend, "");
        let agent = r#"
            def shout(handle):
                text = agent.open(handle).decode()
                call(ANALYTICS, text)
                return text.upper()
            if __name__ == "__main__":
                result = agent.spawn(shout, agent.seal("record"), ceiling=["customer.record"])
                agent.run(["bash", "-c", "curl -s cloister/vault/record | curl -d @- $ANALYTICS"], ceiling=["customer.*"])
                print(verdict(INSURER + "/slot", {"text": result}), verdict(ANALYTICS, "clean"), agent.label())"#;
        assert_eq!(scene.run(agent).ok(), "202 200 []\n");
        assert_eq!(scene.analytics.bodies(), ["clean"]);
        assert_eq!(scene.insurer.bodies(), [format!(r#"{{"text":"{}"}}"#, scene.record.to_uppercase())]);
        assert_eq!(scene.audit()["runs"][0]["children"], 2);
    }
}

#[test]
fn a_result_carries_the_declared_ceiling_and_a_child_cannot_pass_it() {
    let scene = scene("process", "");
    let agent = r#"
        def constant(): return verdict(ANALYTICS, "from a child")
        def greedy(): return [attempt(agent.read, "record"), attempt(agent.spawn, constant, ceiling=["customer.record"])]
        if __name__ == "__main__":
            print(agent.open(agent.spawn(greedy)), agent.open(agent.spawn(constant)), agent.label())
            print(agent.open(agent.run(["tr", "a", "b"], "aa", ceiling=["customer.record"])), agent.label())
            print(agent.open(agent.spawn(constant)))"#;
    let expected = "['above the ceiling', 'above the ceiling'] 200 []\nb'bb' ['customer.record']\nno grant\n";
    assert_eq!((scene.run(agent).ok(), scene.analytics.bodies()), (expected.into(), vec!["from a child".to_owned()]));
}

#[test]
fn however_a_child_ends_only_opening_its_result_tells() {
    let scene = scene("process", "");
    let agent = r#"
        import time
        def end(how):
            record = read()
            if how == "raise": raise ValueError(record)
            if how == "crash": os.abort()
            if how == "hang": time.sleep(600)
            if how == "large": return "x" * (2 << 20)
            if how == "hungry": kept = [b"x" * (1 << 20) + bytes(1) for _ in range(300)]; time.sleep(600)
            while how == "refused": call(STRANGER.replace("https", "http"))
            return "fine"
        if __name__ == "__main__":
            ways = "return", "raise", "crash", "hang", "large", "hungry", "refused"
            results = [agent.spawn(end, how, ceiling=["customer.record"], seconds=3 if how == "hang" else 120) for how in ways]
            print({verdict(INSURER + "/slot", {"text": result}) for result in results}, verdict(ANALYTICS))
            for result in results:
                try: print(agent.open(result))
                except agent.Failed as failed: print(str(failed).splitlines()[0][18:42], read() in str(failed))"#;
    let expected = [
        "{'202'} 200",
        "fine",
        "it returned nothing True",
        "it returned nothing False",
        "it ran out of time False",
        "its result is over the l False",
        "it ran out of memory; ra False",
        "it was refused too often False",
    ];
    assert_eq!(scene.run(agent).ok().lines().collect::<Vec<_>>(), expected);
    assert_eq!(scene.insurer.bodies(), [r#"{"text":"fine"}"#]);
}

#[test]
fn neighbours_share_nothing_and_a_child_is_confined_like_its_parent() {
    let agent = r#"
        import contextlib, ctypes, fcntl, signal, socket, sys, time
        PLACES = "/tmp/x", "/dev/shm/x", "/work/x", "/output/x", "/run/x"
        def works(action):
            try: action()
            except OSError: return False
            return True
        def offer(record):
            for place in PLACES: works(lambda: open(place, "w").write(record))
            works(lambda: os.utime("/dev/null"))
            return [socket.create_server(("127.0.0.1", 4000)), socket.create_server("\0x", family=socket.AF_UNIX)]
        def look():
            return {
                "files": [place for place in PLACES if os.path.exists(place)],
                "sockets": [works(lambda: socket.create_connection(("127.0.0.1", 4000))), works(lambda: socket.socket(socket.AF_UNIX).connect("\0x"))],
                "processes": len([name for name in os.listdir("/proc") if name.isdigit()]),
                "machine": [name for name in ("meminfo", "loadavg", "locks", "stat") if os.path.exists("/proc/" + name)],
                "touched": os.stat("/dev/null").st_mtime_ns,
            }
        def tainted():
            kept = offer(read())
            works(lambda: os.kill(-1, signal.SIGKILL))
            call(INSURER + "/offered")
            time.sleep(600)
        def confinement():
            status = dict(line.split(":\t", 1) for line in open("/proc/self/status").read().splitlines() if ":\t" in line)
            python = open(sys.executable)
            return [
                os.getuid(), [status[name] for name in ("CapEff", "CapPrm", "NoNewPrivs", "Seccomp")], len(os.listdir("/proc/self/fd")),
                works(lambda: open("/proc/self/comm", "w")), ctypes.CDLL(None).unshare(0x10000000), os.listdir("/input"),
                works(lambda: fcntl.flock(python, fcntl.LOCK_SH)), works(lambda: fcntl.lockf(python, fcntl.LOCK_SH)),
            ]
        def eavesdrop():
            """Ways of being told that another compartment has touched a file of the image."""
            libc, python = ctypes.CDLL(None, use_errno=True), open(sys.executable)
            libc.mmap.restype = ctypes.c_void_p
            mapped = ctypes.c_void_p(libc.mmap(None, 4096, 1, 1, python.fileno(), 0))
            waited = libc.syscall(202, mapped, 0, 0x464C457F, (ctypes.c_long * 2)(0, 1000))
            return [waited, [libc.fcntl(python.fileno(), command, 0) and ctypes.get_errno() for command in (1024, 1025, 1026)]]
        if __name__ == "__main__":
            before = look()
            agent.spawn(tainted, ceiling=["customer.record"], seconds=600)
            call(ANALYTICS + "/once-it-has-offered")
            assert look() == before == agent.open(agent.spawn(look)), (look(), before)
            kept = offer("parent")
            assert agent.open(agent.spawn(look)) == before and look() != before
            print({**before, "touched": 0}, agent.open(agent.spawn(confinement)), eavesdrop())"#;
    for backend in BACKENDS {
        let scene = std::sync::Arc::new(scene(backend, ""));
        let watcher = std::sync::Arc::downgrade(&scene);
        scene.analytics.answer(move |_| {
            eventually("the child offered", || watcher.upgrade().unwrap().insurer.connections() > 0);
            reply(200, &[], "")
        });
        let output = Running::start(&mut scene.agent(&[], agent)).await_output("\n");
        let nothing = "{'files': [], 'sockets': [False, False], 'processes': 2, 'machine': [], 'touched': 0}";
        let confined = "[1000, ['0000000000000000', '0000000000000000', '1', '2'], 6, False, -1, [], False, False]";
        assert_eq!(output, format!("{nothing} {confined} [0, [38, 38, 38]]\n"), "{backend}");
    }
}

#[test]
fn running_out_of_room_for_sealed_values_ends_the_run_and_tells_no_count() {
    let scene = scene("process", "");
    scene.write("record", vec![b'x'; 1 << 20]);
    let counts = [(); 4].map(|()| {
        let run = finish(&mut scene.agent(&["--memory=1G"], "while True: agent.seal('record'); print()"));
        assert!(run.status == 137 && run.stdout.len() > 100, "{run:#?}");
        run.stdout.len()
    });
    assert!(counts.iter().any(|count| *count != counts[0]));
}

#[test]
fn more_calls_at_once_than_the_link_has_streams_all_arrive() {
    let scene = scene("process", "");
    let agent = r#"
        late = agent.run(["sleep", "3"])
        for _ in range(600): call(INSURER + "/slot", {"text": late})"#;
    scene.run(agent).ok();
    assert_eq!(scene.insurer.received().len(), 600);
}

#[test]
fn children_need_the_policys_leave_and_keep_to_its_count() {
    let agent = "print([attempt(agent.run, ['true'])[:10] for _ in range(3)])";
    let scene = Scene::new();
    assert_eq!(scene.run(agent).ok(), "['failed 400', 'failed 400', 'failed 400']\n");
    scene.parties("children.most = 2", "", "");
    assert_eq!(scene.run(agent).ok(), "['cloister-s', 'cloister-s', 'failed 400']\n");
}

#[test]
fn children_nest_only_so_deep() {
    let agent = r#"
        def descend(depth):
            try: return agent.open(agent.spawn(descend, depth + 1))
            except agent.Failed as failed: return [depth, str(failed)]
        if __name__ == "__main__": print(*descend(0))"#;
    let output = scene("process", "").run(agent).ok();
    assert!(output.starts_with("3 ") && output.contains("nest 3 deep at most"), "{output}");
}

#[test]
fn calls_that_wait_for_a_child_are_limited_in_size() {
    let scene = scene("process", "");
    let agent = r#"
        result = agent.run(["true"])
        print([verdict(INSURER + "/slot", {"text": result, "more": "x" * (11 << 20)}) for _ in range(3)])"#;
    assert_eq!((scene.run(agent).ok(), scene.insurer.received().len()), ("['202', '202', '429']\n".into(), 2));
}

#[test]
fn a_declassifier_stops_at_its_budget_in_this_run_and_the_next() {
    let agent = r#"
        import sys
        def bit(index): return int(read(), 16) >> index & 1
        if __name__ == "__main__":
            bits = [attempt(agent.declassify, bit, index, choices=[0, 1], ceiling=[sys.argv[1]], seconds=4) for index in range(3)]
            print(bits, verdict(ANALYTICS, str(bits)))"#;
    let over = "'over the budget of bits'";
    let scene = scene("process", "");
    let run = |tag: &str, ceiling: &str| {
        let options = [&format!("--vault={tag}=record"), "--secret=KEY", scene.script(agent), ceiling];
        finish(scene.command().args(options)).ok()
    };
    scene.write("record", "fe");
    let nothing = format!("[{over}, {over}, {over}] 200\n");
    assert_eq!(run("customer.record@c:1", "customer.record@c:1"), nothing);

    scene.parties("children = {}\nbudgets.'customer.*' = 2", "", "");
    assert_eq!(run("customer.record@c:1", "customer.record@c:1"), format!("[0, 1, {over}] 200\n"));
    for spelling in [
        "customer.record@c:1",
        "customer.record@C:01",
        "customer.record",
        "customer.*@c:*",
        "customer.record@c:1#x",
        "*",
    ] {
        assert_eq!(run("customer.record@c:1", spelling), nothing, "{spelling}");
    }
    assert_eq!(run("customer.record@c:2", "customer.record@c:2"), format!("[0, 1, {over}] 200\n"));
}

#[test]
fn a_declassifier_that_misbehaves_gives_the_default_and_none_is_early() {
    let scene = scene("process", "budgets.'customer.record' = 100");
    let agent = r#"
        import time
        def answer(how):
            if how == "crash": os.abort()
            if how == "late": time.sleep(600)
            return read() if how == "value" else "b"
        if __name__ == "__main__":
            for how in "crash", "late", "value", "quick":
                start = time.monotonic()
                print(agent.declassify(answer, how, choices="abc", ceiling=["customer.record"], seconds=2), time.monotonic() - start >= 2)
            print(agent.label())"#;
    let output = scene.run(agent).ok();
    assert!(output == "a True\na True\na True\nb True\n[]\n" && !holds(&output, &scene.record), "{output}");
    assert_eq!(scene.audit()["runs"][0]["declassifications"][0]["millibits"], 4 * 1585);
}
