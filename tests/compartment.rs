//! What an agent can reach, and how much it can use. These rest on the kernel, so they run in the microVM too.

use std::net::{TcpListener, UdpSocket};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};

use crate::support::{BACKENDS, Scene, canary, finish, holds};

#[test]
fn no_socket_leads_out() {
    for backend in BACKENDS {
        let (scene, name) = (Scene::on(backend), canary());
        let (tcp, udp) = (TcpListener::bind("127.0.0.1:0").unwrap(), UdpSocket::bind("127.0.0.1:0").unwrap());
        let by_path = UnixListener::bind(scene.path("socket")).unwrap();
        let by_name = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap()).unwrap();
        let agent = r#"
            import socket, sys
            tcp, udp, path, name = sys.argv[1:]
            def attempt(family, kind, address):
                try:
                    with socket.socket(family, kind) as out:
                        out.connect(address)
                        out.send(b"x")
                        return "sent"
                except OSError:
                    return "failed"
            own = socket.create_server(("127.0.0.1", 0))
            print(attempt(socket.AF_INET, socket.SOCK_STREAM, own.getsockname()))
            print(attempt(socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", int(tcp))))
            attempt(socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", int(udp)))
            print(attempt(socket.AF_UNIX, socket.SOCK_STREAM, path))
            print(attempt(socket.AF_UNIX, socket.SOCK_STREAM, "\0" + name))
            for family in socket.AF_VSOCK, socket.AF_NETLINK, socket.AF_PACKET, socket.AF_ALG:
                try: socket.socket(family, socket.SOCK_DGRAM)
                except OSError as error: print(error.errno, end=" ")"#;
        let ports = [tcp.local_addr(), udp.local_addr()].map(|address| address.unwrap().port().to_string());
        let output = finish(scene.agent(&[], agent).args(ports).arg(scene.path("socket")).arg(&name)).ok();
        assert_eq!(output, "sent\nfailed\nfailed\nfailed\n38 38 38 38 ");

        tcp.set_nonblocking(true).and(udp.set_nonblocking(true)).unwrap();
        by_path.set_nonblocking(true).and(by_name.set_nonblocking(true)).unwrap();
        assert!(tcp.accept().is_err() && udp.recv(&mut [0]).is_err());
        assert!(by_path.accept().is_err() && by_name.accept().is_err());
    }
}

#[test]
fn the_agent_has_no_privilege_device_or_view_of_the_supervisor() {
    for backend in BACKENDS {
        let scene = Scene::on(backend);
        let agent = r#"
            import ctypes
            status = dict(line.split(":\t", 1) for line in open("/proc/self/status").read().splitlines() if ":\t" in line)
            def can(path, mode):
                try: open(path, mode).close()
                except OSError: return False
                return True
            libc = ctypes.CDLL(None)
            print(json.dumps({
                "user": os.getuid(),
                "status": [status[name] for name in ("CapEff", "CapPrm", "NoNewPrivs", "Seccomp")],
                "processes": sum(name.isdigit() for name in os.listdir("/proc")),
                "devices": sorted(os.listdir("/dev")),
                "hidden": os.listdir("/sys") + [name for name in os.listdir("/run") if name != "python"],
                "descriptors": len(os.listdir("/proc/self/fd")),
                "writes": [place for place in ("/", "/etc", "/usr/bin", "/dev", "/input", "/output", "/tmp", "/work") if can(place + "/x", "w")],
                "proc": [can("/proc/1/mem", "rb"), can("/proc/1/environ", "rb"), can("/proc/self/comm", "w")],
                "calls": [libc.unshare(0x10000000), libc.ptrace(0, 0, 0, 0), libc.chroot(b"/tmp")],
            }))"#;
        let expected = serde_json::json!({
            "user": 1000,
            "status": ["0000000000000000", "0000000000000000", "1", "2"],
            "processes": 2,
            "devices": ["fd", "full", "null", "random", "shm", "stderr", "stdin", "stdout", "urandom", "zero"],
            "hidden": [],
            "descriptors": 4,
            "writes": ["/output", "/tmp", "/work"],
            // The last is refused by Landlock alone.
            "proc": [false, false, false],
            "calls": [-1, -1, -1],
        });
        assert_eq!(scene.run(agent).json(), expected, "{backend}");
    }
}

#[test]
fn neither_the_secret_nor_unread_data_is_in_the_agents_reach() {
    for backend in BACKENDS {
        let scene = Scene::on(backend);
        let agent = r#"
            import sys
            out = sys.stdout.buffer
            for line in open("/proc/self/maps"):
                span, access = line.split()[:2]
                start, end = (int(part, 16) for part in span.split("-"))
                if access.startswith("rw"):
                    with open("/proc/self/mem", "rb", 0) as memory:
                        memory.seek(start)
                        out.write(memory.read(end - start))
            for top in "/work", "/tmp", "/input":
                for folder, _, names in os.walk(top):
                    for name in names: out.write(open(f"{folder}/{name}", "rb").read())"#;
        let visible = canary();
        let dump = finish(&mut scene.agent(&[&format!("--env=VISIBLE={visible}")], agent)).ok();
        assert!(holds(&dump, &visible) && !holds(&dump, &scene.key) && !holds(&dump, &scene.record));
    }
}

#[test]
fn memory_is_limited() {
    for backend in BACKENDS {
        let scene = Scene::on(backend);
        let agent = "import time; small = b'x' * (32 << 20); print('fits'); large = [b'x' * (1 << 20) + bytes(1) for _ in range(400)]; time.sleep(600)";
        let run = finish(&mut scene.agent(&["--memory=256M"], agent));
        run.fails(137, &["ran out of its 256 MiB", "--memory"]);
        assert_eq!(run.stdout, "fits\n");
    }
}

#[test]
fn processes_and_disk_are_limited() {
    for backend in BACKENDS {
        let agent = r#"
            import threading
            stop, started = threading.Event(), 0
            threading.stack_size(1 << 16)
            try:
                while started < 1000:
                    threading.Thread(target=stop.wait).start()
                    started += 1
            except RuntimeError:
                pass
            stop.set()
            print(200 < started < 256)
            with open("/tmp/large", "wb") as file:
                os.posix_fallocate(file.fileno(), 0, 8 << 20)
                try: os.posix_fallocate(file.fileno(), 0, 257 << 20)
                except OSError as error: print(error.strerror)"#;
        assert_eq!(Scene::on(backend).run(agent).ok(), "True\nNo space left on device\n");
    }
}

#[test]
fn time_is_limited_and_no_child_outlives_the_agent() {
    let scene = Scene::new();
    finish(&mut scene.agent(&["--timeout=1s"], "while True: pass")).fails(124, &["after 1 seconds", "--timeout"]);
    assert_eq!(scene.run("import time\nif os.fork() == 0: os.setsid(); time.sleep(600)\nprint('done')").ok(), "done\n");
}
