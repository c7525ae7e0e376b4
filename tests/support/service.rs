//! `cloister host serve` with two tenants, which can be killed and started again in the same home.

use std::process::Command;

use cloister_client::{Error, Host};
use cloister_identity::SigningKey;
use cloister_identity::channel::{self, Offer};
use cloister_image::FileDigest;
use cloister_protocol::host_api::{Backend, Code, Launch, Pool, Sandbox};
use reqwest::Upgraded;
use rustix::process::{Pid, Signal};
use serde_json::Value;

use super::{PATIENCE, RUNTIME, Running, Scene, eventually, image};

/// Each one's token is its name. Both may have three sandboxes, 1 GiB and one snapshot.
const TENANTS: [&str; 2] = ["acme", "zenith"];

pub struct ServedHost {
    pub scene: Scene,
    pub url: String,
    /// The operator's.
    pub token: String,
    simulator_root: String,
    process: Option<Running>,
}

pub fn small(backend: Backend) -> Launch {
    let (image, tee) = (image().digest().to_string(), "snp".into());
    Launch { image, backend, tee, simulate: true, vcpus: 1, memory_mib: 256, firmware: None, gpus: Vec::new() }
}

#[track_caller]
pub fn done<T>(call: impl Future<Output = Result<T, Error>>) -> T {
    answer(call).unwrap()
}

/// The code of a refusal, and whether it says when to try again.
#[track_caller]
pub fn refused<T>(call: impl Future<Output = Result<T, Error>>) -> (Code, bool) {
    match answer(call).map(drop) {
        Err(Error::HostRefused { code, retry_after, .. }) => (code, retry_after.is_some()),
        other => panic!("it was not refused: {other:?}"),
    }
}

#[track_caller]
fn answer<T>(call: impl Future<Output = T>) -> T {
    RUNTIME.block_on(async { tokio::time::timeout(PATIENCE, call).await }).expect("the host never answered")
}

/// Shakes hands with a supervisor, and claims nothing. The channel stays open until the offer is dropped.
pub async fn visit(host: &Host, id: &str) -> Result<Offer<Upgraded>, Error> {
    Ok(channel::connect(host.connect(id).await?, &SigningKey::generate()).await?)
}

impl ServedHost {
    pub fn start(options: &[&str]) -> Self {
        Self::in_scene(Scene::new(), options)
    }

    pub fn in_scene(scene: Scene, options: &[&str]) -> Self {
        let entry = |name: &str| {
            let hash = FileDigest::of(name.as_bytes());
            format!("[{name}]\ntoken_sha256 = '{hash}'\nsandboxes = 3\nmemory_mib = 1024\nsnapshots = 1\n")
        };
        scene.write("tenants.toml", TENANTS.map(entry).concat());
        let (url, token, simulator_root) = Default::default();
        let mut host = Self { scene, url, token, simulator_root, process: None };
        host.restart(options);
        host
    }

    /// Kills it, with no warning.
    pub fn stop(&mut self) {
        self.process = None;
    }

    pub fn restart(&mut self, options: &[&str]) {
        self.stop();
        let mut process = Running::start(&mut self.command(options));
        let line: Value = serde_json::from_str(&process.await_output("\n")).unwrap();
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        self.token = std::fs::read_to_string(text(&line["token_file"])).unwrap().trim().to_owned();
        (self.url, self.simulator_root) = (text(&line["url"]), text(&line["simulator_roots"]["snp"]));
        self.process = Some(process);
    }

    pub fn command(&self, options: &[&str]) -> Command {
        let mut command = self.scene.cloister(&["host", "serve", "--simulate", "--listen=127.0.0.1:0"]);
        command
            .args(["--tenants=tenants.toml", &format!("--allow=localhost:{}", self.scene.insurer.port)])
            .args(options);
        command
    }

    pub fn process(&self) -> &Running {
        self.process.as_ref().unwrap()
    }

    pub fn operator(&self) -> Host {
        Host::new(&self.url, &self.token).unwrap()
    }

    pub fn tenants(&self) -> [Host; 2] {
        TENANTS.map(|name| Host::new(&self.url, name).unwrap())
    }

    /// `cloister run` on this host, as the first tenant.
    pub fn agent(&self, python: &str) -> Command {
        let place = [format!("--host={}", self.url), format!("--simulator-root={}", self.simulator_root)];
        let mut command = self.scene.agent(&[&place[0], &place[1], "--memory=256M"], python);
        command.env("CLOISTER_HOST_TOKEN", TENANTS[0]);
        command
    }

    /// The first tenant's only sandbox.
    pub fn only_sandbox(&self) -> Sandbox {
        let [sandbox] = done(self.tenants()[0].list()).try_into().unwrap();
        sandbox
    }

    /// Gives the status and the body. `line` is a method and a path.
    pub fn ask(&self, line: &str, token: &str, body: Value) -> (u16, String) {
        let (method, path) = line.split_once(' ').unwrap();
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        let request = client.request(method.parse().unwrap(), format!("{}{path}", self.url)).bearer_auth(token);
        let request = request.header("traceparent", "00-0123456789abcdef0123456789abcdef-0123456789abcdef-01");
        RUNTIME.block_on(async {
            let response = if body.is_null() { request } else { request.json(&body) }.send().await.unwrap();
            (response.status().as_u16(), response.text().await.unwrap())
        })
    }

    pub fn pools(&self) -> Vec<Pool> {
        serde_json::from_str(&self.ask("GET /v1/pools", &self.token, Value::Null).1).unwrap()
    }

    #[track_caller]
    pub fn await_full_pools(&self) {
        let is_full = |pool: &Pool| {
            assert_eq!(pool.problem, None);
            pool.ready == pool.size
        };
        eventually("the pools were full", || self.pools().iter().all(is_full));
    }

    /// All that it has started and that has not been reaped.
    pub fn descendants(&self) -> Vec<Pid> {
        self.process().descendants()
    }
}

impl Drop for ServedHost {
    fn drop(&mut self) {
        if let Some(process) = self.process.take().filter(|_| !std::thread::panicking()) {
            process.signal(Signal::TERM);
            process.wait().ok();
        }
    }
}
