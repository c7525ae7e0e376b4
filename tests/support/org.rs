//! An organisation with a home, a verifier and a host of its own, and one agent.

use std::cell::RefCell;
use std::process::Command;

use serde_json::Value;

use super::{Finished, Running, Scene, Tap, finish};

pub struct Org {
    pub scene: Scene,
    name: &'static str,
    /// At its agent's address. Only a server is behind it.
    pub tap: Tap,
    pub scheme: &'static str,
    /// Of each run, and of its export.
    pub options: Vec<String>,
    /// The script, or a folder and a command.
    pub program: Vec<String>,
    peers: RefCell<Vec<String>>,
}

/// A `cloister proxy`.
pub struct Proxied {
    pub url: String,
    _process: Running,
}

impl Org {
    /// Its agent is `puppet.py`. The policy has the parties `till` and `ads`, which are the scene's insurer and analytics.
    /// `rest` goes on from the `[agent]` table.
    pub fn new(name: &'static str, rest: &str) -> Self {
        Self::on("process", name, rest)
    }

    pub fn on(backend: &'static str, name: &'static str, rest: &str) -> Self {
        let scene = Scene::on(backend);
        let party = |name, url| format!("[parties.{name}]\nurl = '{url}'\nca = 'ca.pem'\nmemory = 'none'\n");
        scene.policy(&format!(
            "{}{}[agent]\nname = '{name}'\n{rest}\n",
            party("till", "$INSURER"),
            party("ads", "$ANALYTICS")
        ));
        let program = vec![scene.script(include_str!("puppet.py")).to_owned()];
        Self {
            scene,
            name,
            tap: Tap::before(0),
            scheme: "http",
            options: Vec::new(),
            program,
            peers: RefCell::default(),
        }
    }

    pub fn url(&self) -> String {
        format!("{}://localhost:{}", self.scheme, self.tap.port)
    }

    /// `words` are divided at spaces.
    pub fn does(&self, words: &str) -> Finished {
        finish(&mut self.scene.cloister(&Vec::from_iter(words.split_whitespace())))
    }

    pub fn did(&self) -> String {
        self.does("did show").ok().trim().to_owned()
    }

    pub fn edit_policy(&self, change: impl FnOnce(String) -> String) {
        self.scene.write("policy.toml", change(std::fs::read_to_string(self.scene.path("policy.toml")).unwrap()));
    }

    /// Adds to the end of the policy.
    pub fn declare(&self, text: &str) {
        self.edit_policy(|policy| format!("{policy}\n{text}\n"));
    }

    pub fn export(&self) -> String {
        finish(self.command(&["peer", "export"]).arg("--address").arg(self.url()).args(&self.program)).ok()
    }

    /// Approves the other's agent as it is now. `options` are those of `peer add`.
    pub fn approve(&self, other: &Self, options: &str) {
        self.scene.write("other.peer", other.export());
        self.does(&format!("peer add other.peer --policy=policy.toml --simulate {options}")).ok();
        self.knows(other.name, &other.url());
    }

    /// Gives its agent the variable with which `tell` finds a peer.
    pub fn knows(&self, name: &str, url: &str) {
        self.peers.borrow_mut().push(format!("--env={}={url}", name.to_uppercase()));
    }

    /// Each approves the other, with `allow` as this one's `[allow]` table.
    pub fn befriend(&self, server: &Self, allow: &str) {
        self.approve(server, "");
        self.declare(&format!("[allow]\n{allow}"));
        server.approve(self, "--caller");
    }

    /// Lets the other's proxy call.
    pub fn admit_proxy_of(&self, other: &Self) {
        self.declare(&format!("[peers.{}]\nowner = '{}'\nattested = false", other.name, other.did()));
    }

    pub fn serve(&self) -> Running {
        let mut command = self.command(&["agent", "serve"]);
        command.args(["--listen=127.0.0.1:0", "--address", &self.url()]).args(&self.program);
        let mut server = Running::start(&mut command);
        let line: Value = serde_json::from_str(&server.await_output("\n")).unwrap();
        self.tap.redirect(line["listen"].as_str().unwrap().rsplit(':').next().unwrap().parse().unwrap());
        server
    }

    pub fn start(&self, python: &str) -> Running {
        let lines: Vec<_> = python.lines().filter(|line| !line.trim().is_empty()).collect();
        let indent = lines[0].len() - lines[0].trim_start().len();
        let python = lines.iter().map(|line| &line[indent..]).collect::<Vec<_>>().join("\n");
        Running::start(self.command(&["run"]).args(&self.program).arg(python))
    }

    /// The lines that its agent printed.
    #[track_caller]
    pub fn run(&self, python: &str) -> Vec<String> {
        self.start(python).wait().ok().lines().map(str::to_owned).collect()
    }

    pub fn proxy(&self, server: &Self, options: &[&str]) -> Proxied {
        let mut process = Running::start(
            self.scene.cloister(&["proxy", server.name, "--policy=policy.toml", "--simulate"]).args(options),
        );
        let line: Value = serde_json::from_str(&process.await_output("\n")).unwrap();
        Proxied { url: line["url"].as_str().unwrap().to_owned(), _process: process }
    }

    /// With the record in the vault, about the customer 42, and still without a program.
    pub fn command(&self, words: &[&str]) -> Command {
        let mut command = self.scene.command_for(words);
        command.arg("--vault=customer.record@customer:42=record").args(&self.options).args(&*self.peers.borrow());
        command
    }
}
