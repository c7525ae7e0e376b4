//! One owner, with a private record, a key, two declared parties and a stranger.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;
use std::time::SystemTime;

use cloister_attestation::simulate::Processor;
use tempfile::TempDir;

use super::{Finished, Mock, canary, cloister, finish, image};

/// Making one takes seconds, so the scenes share theirs.
static SIMULATOR: LazyLock<Vec<u8>> =
    LazyLock::new(|| Processor::generate(SystemTime::now().into()).unwrap().to_bytes());

pub struct Scene {
    pub record: String,
    pub key: String,
    pub insurer: Mock,
    pub analytics: Mock,
    pub stranger: Mock,
    pub backend: &'static str,
    pub folder: TempDir,
}

impl Scene {
    /// The record may go to the insurer and the caller.
    pub fn new() -> Self {
        Self::on("process")
    }

    pub fn on(backend: &'static str) -> Self {
        image();
        let (insurer, analytics, stranger) = (Mock::start(), Mock::start(), Mock::start());
        let folder = TempDir::new().unwrap();
        let scene = Self { record: canary(), key: canary(), insurer, analytics, stranger, backend, folder };
        fs::create_dir(scene.path("tmp")).unwrap();
        scene.write("home/host/simulator.key", &*SIMULATOR);
        scene.write("record", &scene.record);
        scene.write("ca.pem", Mock::ca());
        scene.grant(&["insurer", "caller"]);
        scene
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    /// Writes the usual policy, in which the record may go to `parties`.
    pub fn grant(&self, parties: &[&str]) {
        self.policy(&format!(
            r#"purpose = "claims"
            [parties.insurer]
            url = "$INSURER"
            ca = "ca.pem"
            secrets = {{ KEY = "Authorization" }}
            [parties.analytics]
            url = "$ANALYTICS"
            ca = "ca.pem"
            [allow]
            "customer.record" = {parties:?}"#
        ));
    }

    /// Declares the insurer and analytics. Each text goes in that party's table, and `rest` comes before both.
    pub fn parties(&self, rest: &str, insurer: &str, analytics: &str) {
        self.policy(&format!(
            "{rest}\n[parties.insurer]\nurl = '$INSURER'\nca = 'ca.pem'\nsecrets = {{ KEY = 'Authorization' }}\n{insurer}\n\
             [parties.analytics]\nurl = '$ANALYTICS'\nca = 'ca.pem'\n{analytics}"
        ));
    }

    /// `$INSURER`, `$ANALYTICS` and `$STRANGER` stand for the mocks' URLs.
    pub fn policy(&self, text: &str) {
        let filled =
            self.urls().iter().fold(text.to_owned(), |text, (name, url)| text.replace(&format!("${name}"), url));
        self.write("policy.toml", filled);
    }

    /// Any command, as this owner.
    pub fn cloister(&self, arguments: &[&str]) -> Command {
        let mut command = cloister(&self.path("home"));
        command.args(arguments).current_dir(self.folder.path()).env("KEY", &self.key).env("TMPDIR", self.path("tmp"));
        command
    }

    /// `cloister run` under the policy, still without data, secrets or a script.
    pub fn command(&self) -> Command {
        self.command_for(&["run"])
    }

    /// The same, for another command that takes the options of a run.
    pub fn command_for(&self, words: &[&str]) -> Command {
        let mut command = self.cloister(words);
        command.args(["--simulate", "--backend", self.backend, "--policy=policy.toml"]);
        command.args(self.urls().map(|(name, url)| format!("--env={name}={url}")));
        command
    }

    /// Writes an agent that has the names of `prelude.py`, and gives its file's name.
    pub fn script(&self, python: &str) -> &'static str {
        let indent =
            python.lines().find(|line| !line.trim().is_empty()).map_or(0, |line| line.len() - line.trim_start().len());
        let lines: String = python.lines().flat_map(|line| [line.get(indent..).unwrap_or_default(), "\n"]).collect();
        self.write("agent.py", format!("{}\n{lines}", include_str!("prelude.py")));
        "agent.py"
    }

    /// The agent, with the record in the vault and the key as a secret.
    pub fn agent(&self, options: &[&str], python: &str) -> Command {
        let mut command = self.command();
        command.args(["--vault=customer.record=record", "--secret=KEY"]).args(options).arg(self.script(python));
        command
    }

    pub fn run(&self, python: &str) -> Finished {
        finish(&mut self.agent(&[], python))
    }

    /// Exports the ledger, and gives the report of an auditor with another home.
    pub fn audit(&self) -> serde_json::Value {
        finish(&mut self.cloister(&["audit", "export", "bundle"])).ok();
        let mut verify = cloister(&self.path("auditor"));
        finish(verify.args(["audit", "verify", "--simulate", "--json"]).arg(self.path("bundle"))).json()
    }

    fn urls(&self) -> [(&'static str, &str); 3] {
        [("INSURER", &self.insurer.url), ("ANALYTICS", &self.analytics.url), ("STRANGER", &self.stranger.url)]
    }
}
