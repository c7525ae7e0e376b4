//! `cloister proxy`.

use std::fs::{self, File, OpenOptions};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use cloister_client::peer::{Envoy, Errand};
use cloister_client::proxy::Proxy;
use cloister_identity::keyfile;
use cloister_policies::{PartyName, Tag};
use serde_json::json;
use tokio::net::TcpListener;

use crate::evidence::Sources;
use crate::interrupt::{Interrupt, runtime_for_one_run};
use crate::owner::{VerifierOptions, key_file};
use crate::places;
use crate::run::{appraisal_policy, read_policy};
use crate::values::print_json;

#[derive(clap::Args)]
pub struct Arguments {
    /// The agent to call, as the policy's [peers] name it
    peer: PartyName,
    /// Names the peer, which of your tags it may have, and to whom it may pass them on
    #[arg(long, value_name = "FILE")]
    policy: PathBuf,
    /// Of each request that has no Cloister-Tags header [default: task.input]
    #[arg(long, value_name = "TAG", value_delimiter = ',')]
    tag: Vec<Tag>,
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:0")]
    listen: SocketAddr,
    /// Add the agent's signed receipts to this file [default: receipts/PEER.jsonl in the home]
    #[arg(long, value_name = "FILE")]
    receipts: Option<PathBuf>,
    /// Accept a peer on simulated hardware, if its table does. Its host could then read everything
    #[arg(long)]
    simulate: bool,
    /// What to require of its hardware, in place of the default appraisal policy
    #[arg(long, value_name = "FILE")]
    appraisal: Option<PathBuf>,
    #[command(flatten)]
    verifier: VerifierOptions,
    #[command(flatten)]
    sources: Sources,
}

impl Arguments {
    pub fn run(self) -> Result<ExitCode> {
        let runtime = runtime_for_one_run()?;
        let interrupt = Interrupt::watch(&runtime)?;
        runtime.block_on(self.serve(interrupt)).map(|()| ExitCode::SUCCESS)
    }

    async fn serve(self, interrupt: Interrupt) -> Result<()> {
        let (home, policy) = (places::home()?, read_policy(&self.policy)?.policy);
        let receipts = self.receipts.unwrap_or_else(|| home.join("receipts").join(format!("{}.jsonl", self.peer)));
        let file = append_to(&receipts).with_context(|| format!("cannot keep receipts in {}", receipts.display()))?;
        let mut errand = Errand::new(policy, self.peer, file);
        errand.appraisal = self.appraisal.as_deref().map(appraisal_policy).transpose()?.unwrap_or_default();
        errand.simulate = self.simulate;
        if !self.tag.is_empty() {
            errand.tags = self.tag;
        }
        let listener = TcpListener::bind(self.listen).await;
        let listener =
            listener.with_context(|| format!("cannot listen on {}; choose another with --listen", self.listen))?;
        let (envoy, peer) = Envoy::start(self.verifier.owner(&home, &self.sources).await?, errand).await?;
        let proxy = Proxy::new(envoy, keyfile::signing_key(&key_file(&home))?, listener)?;

        let verdict = peer.met.verdict.verify(&peer.met.verdict.alleged_signer())?;
        let caveat = if verdict.assurance == "hardware" {
            "hardware"
        } else {
            "SIMULATED hardware, whose host can read everything"
        };
        eprintln!("cloister: attested {:.20}… on {caveat}", verdict.measurement);
        let (url, token) = (proxy.url(), proxy.token());
        print_json(&json!({ "url": url, "token": token, "assurance": verdict.assurance, "receipts": receipts }))?;
        proxy.serve(interrupt.wait()).await;
        Ok(())
    }
}

/// Receipts name whom the data was about.
fn append_to(path: &Path) -> std::io::Result<File> {
    path.parent().map(fs::create_dir_all).transpose()?;
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.append(true).create(true).open(path)
}
