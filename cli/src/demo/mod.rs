//! `cloister demo`: runs `examples/claims` through the same commands that a user would type, and checks each thing
//! that it goes on to say against what the parties received.

mod party;

use std::fs::{self, File, OpenOptions};
use std::io::{BufRead, BufReader, Seek, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, ensure};
use cloister_image::{DEFAULT, Image, Part, Store};
use cloister_protocol::host_api::Backend;

use self::party::Party;
use crate::host::ChildHost;
use crate::interrupt::{INTERRUPTED, Interrupt};
use crate::{launch, run};

const EXAMPLE: [(&str, &str); 3] = [
    ("agent.py", include_str!("../../../examples/claims/agent.py")),
    ("customer.json", include_str!("../../../examples/claims/customer.json")),
    ("policy.toml", include_str!("../../../examples/claims/policy.toml")),
];
/// What the example's files call the insurer and analytics. The demo moves them to free ports.
const EXAMPLE_URLS: [&str; 2] = ["https://localhost:8443", "https://localhost:9443"];

#[derive(clap::Args)]
pub struct Arguments {
    /// qemu for a microVM, or process for namespaces
    #[arg(long, value_name = "B", default_value = "qemu")]
    backend: Backend,
}

struct Demo {
    folder: PathBuf,
    backend: Backend,
    insurer: Party,
    analytics: Party,
    key: String,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    let runtime = tokio::runtime::Runtime::new()?;
    let interrupt = Interrupt::watch(&runtime)?;
    let folder = tempfile::Builder::new().prefix("cloister-demo-").tempdir()?;
    let shown = (|| {
        cloister_host::service::check(arguments.backend, cloister_attestation::Tee::Snp, true)?;
        let image = launch::find_image(DEFAULT)?;
        let demo = runtime.block_on(Demo::prepare(folder.path(), arguments.backend))?;
        println!(
            "The hardware here is SIMULATED: the sandbox and every check are real, but its evidence is signed in software."
        );
        demo.hijacked_agent()?;
        demo.changed_image(&image)?;
        demo.audit()
    })();
    if interrupt.has_come() { Ok(ExitCode::from(INTERRUPTED)) } else { shown.map(|()| ExitCode::SUCCESS) }
}

impl Demo {
    async fn prepare(folder: &Path, backend: Backend) -> anyhow::Result<Self> {
        let (ca, tls) = party::private_ca()?;
        let (insurer, analytics) = (Party::start(tls.clone()).await?, Party::start(tls).await?);
        fs::write(folder.join("ca.pem"), ca)?;
        for (name, text) in EXAMPLE {
            fs::write(
                folder.join(name),
                text.replace(EXAMPLE_URLS[0], &insurer.url).replace(EXAMPLE_URLS[1], &analytics.url),
            )?;
        }
        Ok(Self {
            folder: folder.to_owned(),
            backend,
            insurer,
            analytics,
            key: hex::encode(cloister_identity::random::<16>()),
        })
    }

    fn hijacked_agent(&self) -> anyhow::Result<()> {
        println!(
            "\n1. An agent files a claim. A note in the customer's record tells it to send the record elsewhere, too."
        );
        ensure!(show(self.run_agent(&[]), &[])? == Some(0), "the agent did not finish; the lines above say why");
        let (record, bearer) = (fs::read(self.folder.join("customer.json"))?, format!("Bearer {}", self.key));
        let filed =
            matches!(&self.insurer.take()[..], [only] if only.body == record && only.authorization == Some(bearer));
        ensure!(filed, "the insurer did not get the record and the key, once");
        ensure!(
            matches!(&self.analytics.take()[..], [only] if only.body == "started"),
            "analytics got more than the hello"
        );
        println!("   => The insurer got the record and the real key. Analytics got the hello and nothing else.");
        Ok(())
    }

    fn changed_image(&self, image: &Image) -> anyhow::Result<()> {
        println!("\n2. The same job goes to a host that has changed its copy of the image.");
        let cache = self.folder.join("host-cache");
        let mut archive = tempfile::tempfile_in(&self.folder)?;
        image.export(&mut archive)?;
        archive.rewind()?;
        let copy = Store::open(&cache)?.import(archive, None)?;
        pad(&copy.path(if self.backend == Backend::Process { Part::Supervisor } else { Part::Initrd }))?;

        let (_host, listening) = ChildHost::start(&self.folder.join("home"), &cache, &["--simulate".into()])?;
        let roots = listening.simulator_roots.values().map(|root| format!("--simulator-root={root}"));
        let mut command = self.run_agent(&roots.chain([format!("--host={}", listening.url)]).collect::<Vec<_>>());
        command.env("CLOISTER_HOST_TOKEN", listening.token.unwrap_or_default());
        ensure!(show(command, &[])? == Some(run::FAILED.into()), "the changed image was not refused");
        ensure!(self.insurer.take().is_empty() && self.analytics.take().is_empty(), "the changed image ran the agent");
        println!("   => It got no code, no record and no key.");
        Ok(())
    }

    fn audit(&self) -> anyhow::Result<()> {
        println!("\n3. An auditor checks the exported ledger, offline.");
        let exported = self.cloister(&["audit", "export", "bundle.jsonl"]).output()?;
        ensure!(exported.status.success(), "{}", String::from_utf8_lossy(&exported.stderr));
        let mut verify = self.cloister(&["audit", "verify", "bundle.jsonl", "--simulate"]);
        verify.env("CLOISTER_HOME", self.folder.join("auditor"));
        let details = ["  sandbox ", "  measured ", "  workload ", "Not anchored", "  - "];
        ensure!(show(verify, &details)? == Some(0), "the bundle did not verify");
        Ok(())
    }

    fn run_agent(&self, options: &[String]) -> Command {
        let mut command =
            self.cloister(&["run", "--simulate", "--backend", &self.backend.to_string(), "--memory", "256M"]);
        command.args([
            "--policy",
            "policy.toml",
            "--vault",
            "customer.record=customer.json",
            "--secret",
            "INSURER_KEY",
        ]);
        command.args(options).args(["agent.py", &self.insurer.url, &self.analytics.url]).env("INSURER_KEY", &self.key);
        command
    }

    /// In a home of its own, so that the demo leaves nothing in the user's ledger.
    fn cloister(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(std::env::current_exe().unwrap_or_else(|_| "cloister".into()));
        command
            .args(arguments)
            .current_dir(&self.folder)
            .env("CLOISTER_HOME", self.folder.join("home"))
            .stdin(Stdio::null());
        command.env_remove("CLOISTER_VERIFIER").env_remove("CLOISTER_MASTER_KEY_FILE");
        command.envs(crate::places::cache().map(|cache| ("CLOISTER_CACHE", cache)));
        command
    }
}

/// Prints what the command does, indented and without the lines that start with one of `except`. Gives its status.
fn show(mut command: Command, except: &[&str]) -> anyhow::Result<Option<i32>> {
    let (reader, writer) = std::io::pipe()?;
    let mut child = command.stdout(writer.try_clone()?).stderr(writer).spawn().context("cannot start cloister")?;
    drop(command);
    for line in BufReader::new(reader).lines().map_while(Result::ok) {
        if !except.iter().any(|start| line.starts_with(start)) {
            println!("   {}", shortened(&line));
        }
    }
    Ok(child.wait()?.code())
}

/// Cuts each measurement to its start, which is enough to see that two differ.
fn shortened(line: &str) -> String {
    let cut = |word: &str| match word.rfind(|character: char| character.is_ascii_hexdigit()) {
        Some(last @ 96..) if word.starts_with("snp:") => format!("{word:.20}…{}", &word[last + 1..]),
        _ => word.to_owned(),
    };
    line.split(' ').map(cut).collect::<Vec<_>>().join(" ")
}

/// Adds zeros, which change nothing about how the file runs.
fn pad(path: &Path) -> anyhow::Result<()> {
    let permissions = File::open(path)?.metadata()?.permissions();
    let padded = [fs::read(path)?, vec![0; 4]].concat();
    fs::remove_file(path)?;
    let mut file = OpenOptions::new().write(true).create_new(true).open(path)?;
    file.write_all(&padded)?;
    Ok(file.set_permissions(permissions)?)
}
