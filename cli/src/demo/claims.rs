//! `examples/claims`: one agent, a private record and a secret.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::ensure;
use cloister_image::Image;
use cloister_protocol::host_api::Backend;
use tokio::runtime::Runtime;

use super::party::{self, Party};
use super::steps::{EXAMPLE_URLS, audit, changed_copy, cloister, show};
use crate::host::ChildHost;
use crate::run;

const EXAMPLE: [(&str, &str); 3] = [
    ("agent.py", include_str!("../../../examples/claims/agent.py")),
    ("customer.json", include_str!("../../../examples/claims/customer.json")),
    ("policy.toml", include_str!("../../../examples/claims/policy.toml")),
];

struct Demo {
    folder: PathBuf,
    backend: Backend,
    insurer: Party,
    analytics: Party,
    key: String,
}

pub fn run(runtime: &Runtime, folder: &Path, backend: Backend, image: &Image) -> anyhow::Result<()> {
    let demo = runtime.block_on(Demo::prepare(folder, backend))?;
    demo.hijacked_agent()?;
    demo.changed_image(image)?;
    demo.audit()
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
        let cache = changed_copy(image, self.backend, &self.folder)?;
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
        audit(&self.folder, &[])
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

    fn cloister(&self, arguments: &[&str]) -> Command {
        cloister(&self.folder, arguments)
    }
}
