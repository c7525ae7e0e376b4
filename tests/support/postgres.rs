//! Debian's PostgreSQL on a free loopback port, with TLS and SCRAM. It logs all that reaches it.
//!
//! The verifier's own tests include this file, so it uses nothing else of this folder.

use std::fs::{self, Permissions};
use std::net::TcpListener;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustix::process::{Pid, Signal, geteuid, kill_process};
use tempfile::TempDir;

/// PostgreSQL will not run as root.
const NOBODY: u32 = 65534;
const SETTINGS: [&str; 8] = [
    "listen_addresses=127.0.0.1",
    "ssl=on",
    "fsync=off",
    "shared_buffers=8MB",
    "dynamic_shared_memory_type=mmap",
    "log_connections=on",
    "log_statement=all",
    "log_line_prefix=%u@%d ",
];
/// The role `cleartext` is asked for its password itself.
const ACCESS: &str = "local all postgres trust
hostssl all cleartext 127.0.0.1/32 password
hostssl all all 127.0.0.1/32 scram-sha-256
";

/// It is stopped when dropped.
pub struct Postgres {
    pub port: u16,
    /// The certificate of its CA, in PEM. Its own is for `localhost`.
    pub ca: String,
    server: Child,
    settings: Vec<String>,
    folder: TempDir,
}

impl Postgres {
    /// With an empty database, `app`.
    pub fn start() -> Self {
        Self::with(&[])
    }

    /// With a role that owns `app`, and without the log of statements. Unless a session asks for more, a commit stays in
    /// memory for up to ten seconds.
    pub fn for_verifiers() -> Self {
        let postgres = Self::with(&["log_statement=none", "synchronous_commit=off", "wal_writer_delay=10s"]);
        postgres.sql("CREATE ROLE verifier LOGIN PASSWORD 'its-password'; ALTER DATABASE app OWNER TO verifier");
        postgres
    }

    pub fn verifiers_url(&self) -> String {
        self.url().replace("//", "//verifier:its-password@")
    }

    /// Ends the server and all its processes with SIGKILL, and starts it again after `meanwhile`.
    pub fn crash(&mut self, meanwhile: impl FnOnce()) {
        let id = Pid::from_child(&self.server);
        // Stopped first, so that it starts no process that is not in the list.
        kill_process(id, Signal::STOP).unwrap();
        let children = fs::read_to_string(format!("/proc/{id}/task/{id}/children")).unwrap();
        for child in children.split_whitespace().filter_map(|child| Pid::from_raw(child.parse().ok()?)) {
            let _ = kill_process(child, Signal::KILL);
        }
        self.server.kill().unwrap();
        self.server.wait().unwrap();
        meanwhile();
        // Its last processes may still be letting go of the shared memory.
        let restart = |_| listen(self.folder.path(), self.port, &self.settings);
        self.server = (0..100).find_map(restart).unwrap_or_else(|| panic!("it did not restart: {}", self.log()));
    }

    fn with(more: &[&str]) -> Self {
        let folder = TempDir::new().unwrap();
        hand_over(folder.path());
        let options = ["--pgdata=data", "--username=postgres", "--no-sync", "--no-locale", "--encoding=UTF8"];
        output(program("initdb", folder.path()).args(options));
        let (ca, certificate, key) = certificates();
        for (name, text) in [("server.crt", &*certificate), ("server.key", &key), ("pg_hba.conf", ACCESS)] {
            let path = folder.path().join("data").join(name);
            fs::write(&path, text).unwrap();
            fs::set_permissions(&path, Permissions::from_mode(0o600)).unwrap();
            hand_over(&path);
        }
        // Another test can take the port before the server does.
        let settings: Vec<_> = SETTINGS.iter().chain(more).map(|setting| format!("--{setting}")).collect();
        let started = (0..5).find_map(|_| {
            let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
            Some((port, listen(folder.path(), port, &settings)?))
        });
        let (port, server) = started.unwrap_or_else(|| panic!("PostgreSQL did not start: {}", log(folder.path())));
        let postgres = Self { port, ca, server, settings, folder };
        postgres.sql_in("postgres", "CREATE DATABASE app");
        postgres
    }

    /// That of `app`, with no user.
    pub fn url(&self) -> String {
        format!("postgres://localhost:{}/app", self.port)
    }

    /// Runs statements in `app` as the superuser. Gives a line for each row, with `|` between its values.
    #[track_caller]
    pub fn sql(&self, statements: &str) -> String {
        self.sql_in("app", statements)
    }

    /// The tables of `app` and their rows, as statements.
    pub fn dump(&self) -> String {
        let dump = output(self.client("pg_dump").args(["--no-owner", "--no-privileges", "app"]));
        let is_kept = |line: &&str| !["--", "SET ", "\\restrict", "\\unrestrict"].iter().any(|it| line.starts_with(it));
        dump.lines().filter(is_kept).filter(|line| !line.is_empty()).flat_map(|line| [line, "\n"]).collect()
    }

    /// Runs a dump as the role of [`Self::for_verifiers`].
    pub fn load(&self, dump: &str) {
        fs::write(self.folder.path().join("dump"), format!("SET ROLE verifier;\n{dump}")).unwrap();
        output(self.client("psql").args(["--no-psqlrc", "--quiet", "--set=ON_ERROR_STOP=1", "--file=dump", "app"]));
    }

    /// Every connection, statement and parameter so far, each after `USER@DATABASE`.
    pub fn log(&self) -> String {
        log(self.folder.path())
    }

    #[track_caller]
    fn sql_in(&self, database: &str, statements: &str) -> String {
        let options = ["--no-psqlrc", "--quiet", "--no-align", "--tuples-only", "--command", statements, database];
        output(self.client("psql").args(options))
    }

    fn client(&self, name: &str) -> Command {
        let mut client = program(name, self.folder.path());
        client.args(["--username=postgres", "--port", &self.port.to_string(), "--host"]).arg(self.folder.path());
        client
    }
}

impl Drop for Postgres {
    /// Killed outright, it would leave its children behind.
    fn drop(&mut self) {
        if let Ok(None) = self.server.try_wait() {
            let _ = kill_process(Pid::from_child(&self.server), Signal::QUIT);
            let _ = self.server.wait();
        }
    }
}

/// `None` if it ended, as it does when the port is taken.
fn listen(folder: &Path, port: u16, settings: &[String]) -> Option<Child> {
    let (mut command, started) = (program("postgres", folder), Instant::now());
    command.args(["-D", "data", "-p", &port.to_string(), "-k"]).arg(folder).args(settings);
    let _ = fs::remove_file(folder.join("log"));
    let stderr = fs::File::create(folder.join("log")).unwrap();
    let mut server = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(stderr).spawn().unwrap();
    while !log(folder).contains("ready to accept connections") {
        std::thread::sleep(Duration::from_millis(20));
        if started.elapsed() > Duration::from_secs(180) {
            server.kill().unwrap();
        }
        if server.try_wait().unwrap().is_some() {
            return None;
        }
    }
    Some(server)
}

fn log(folder: &Path) -> String {
    String::from_utf8_lossy(&fs::read(folder.join("log")).unwrap()).into_owned()
}

#[track_caller]
fn output(command: &mut Command) -> String {
    let output = command.stdin(Stdio::null()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn program(name: &str, folder: &Path) -> Command {
    let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let newest: Option<PathBuf> =
        versions.map(|it| it.path().join("bin")).filter(|it| it.join("initdb").exists()).max();
    let mut command = Command::new(newest.expect("PostgreSQL is missing; scripts/test installs it").join(name));
    command.env_clear().current_dir(folder);
    if geteuid().is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
    command
}

fn hand_over(path: &Path) {
    if geteuid().is_root() {
        chown(path, Some(NOBODY), Some(NOBODY)).unwrap();
    }
}

/// The CA's certificate, the server's, and the server's key.
fn certificates() -> (String, String, String) {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "Database CA");
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let ca = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let leaf = CertificateParams::new(["localhost".to_owned()]).unwrap().signed_by(&key, &ca).unwrap();
    (ca.pem(), leaf.pem(), key.serialize_pem())
}
