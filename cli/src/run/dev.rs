//! `cloister dev`: a verifier, a host and the proxy for sandboxes, in one command.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use cloister_client::Job;
use cloister_client::e2b::Proxy;
use cloister_client::sandboxes::{Profile, Sandboxes};
use cloister_identity::{keyfile, random};
use cloister_protocol::host_api::Launch;
use cloister_verifier::{Certificate, Service};
use serde::{Deserialize, Serialize};
use tokio::net::TcpListener;

use super::{Given, placement, profile};
use crate::evidence::Sources;
use crate::files::{Readers, replace};
use crate::interrupt::Interrupt;
use crate::owner::verifier_folder;
use crate::places;
use crate::values::print_json;

const ADDRESSES: &str = "addresses.json";
const LOCK: &str = "lock";

#[derive(clap::Args)]
pub struct Arguments {
    /// For every sandbox [default: they reach nobody, and show their caller what they were sent]
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Every sandbox starts with a copy of this folder, which has the code of hooks and servers
    #[arg(value_name = "DIR")]
    code: Option<PathBuf>,
    #[command(flatten)]
    given: Given,
    /// Keep this many sandboxes of each template booted
    #[arg(long, value_name = "N", default_value_t = 1, conflicts_with = "host")]
    pool: u32,
    #[arg(long, value_name = "N", default_value_t = 64, conflicts_with = "host")]
    max_sandboxes: u16,
    /// Where the proxy listens
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:0")]
    listen: SocketAddr,
    /// Start with one line of JSON, in place of variables for a shell
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    place: profile::Arguments,
    #[command(flatten)]
    sources: Sources,
}

#[derive(Serialize, Deserialize)]
pub struct Addresses {
    pub proxy: String,
    pub api_key: String,
    verifier: String,
    host: String,
    console: String,
}

impl Arguments {
    pub fn run(self) -> Result<ExitCode> {
        let (home, runtime) = (places::home()?, tokio::runtime::Runtime::new()?);
        let folder = home.join("dev");
        fs::create_dir_all(&folder)?;
        let lock = File::create(folder.join(LOCK))?;
        ensure!(
            lock.try_lock().is_ok(),
            "`cloister dev` is running in this home already; stop it, or set CLOISTER_HOME to another"
        );
        for stale in [ADDRESSES, "profile.json"] {
            let _ = fs::remove_file(folder.join(stale));
        }
        raise_open_files();
        runtime.block_on(self.serve(&home, &folder, Interrupt::watch_patiently(&runtime)?))
    }

    async fn serve(&self, home: &Path, folder: &Path, interrupt: Interrupt) -> Result<ExitCode> {
        let (place, options) = (&self.place, &self.place.sandbox);
        let job =
            self.given.add_to(Job::for_orders(self.policy.as_deref(), self.code.as_deref(), home, place.memory)?)?;
        let owner = place.verifier.owner(home, &self.sources).await?;
        owner.check(&job).await?;
        let listener = TcpListener::bind(self.listen).await;
        let listener =
            listener.with_context(|| format!("cannot listen on {}; choose another with --listen", self.listen))?;

        let (remote, planned) = (placement::remote_site(options)?, place.plan(home)?);
        let mut arguments = placement::host_options(options, &placement::origins(&job.policy));
        arguments.extend([
            "--state".into(),
            folder.join("host").into(),
            format!("--max-sandboxes={}", self.max_sandboxes).into(),
        ]);
        // A pool cannot name firmware or GPUs.
        let pooled = planned
            .values()
            .map(|(launch, _)| launch)
            .filter(|it| self.pool > 0 && it.firmware.is_none() && it.gpus.is_empty());
        arguments.extend(pooled.map(|Launch { image, backend, tee, vcpus, memory_mib, .. }| {
            format!("--pool={},backend={backend},image={image},memory={memory_mib},vcpus={vcpus},tee={tee}", self.pool)
                .into()
        }));
        let site = remote.map_or_else(|| placement::own_site(arguments, home), Ok)?;
        let templates = place.place(&site, planned)?;
        let mut profile = place.profile(home, &site, &templates)?;
        profile.host_token = Some(site.token.clone());

        let new_key = || Ok(format!("e2b_{}\n", hex::encode(random::<20>())).into_bytes());
        let api_key =
            String::from_utf8_lossy(&keyfile::read_or_make(&folder.join("api.key"), new_key)?).trim().to_owned();
        ensure!(api_key.len() >= 16, "{} holds no key; remove it to get a new one", folder.join("api.key").display());
        let sandboxes = Sandboxes::new(owner, job, templates, &Profile::shelf(home))?;
        let proxy = Proxy::new(sandboxes.clone(), &api_key, listener)?;
        let verifier = match &profile.verifier {
            Some(served) => served.url.clone(),
            None => self.serve_verifier(home).await?,
        };
        let console = format!("{}{}", verifier.trim_end_matches('/'), Service::CONSOLE);
        let addresses = Addresses { proxy: proxy.url(), api_key, console, verifier, host: site.url.clone() };
        publish(&folder.join("profile.json"), &profile).and(publish(&folder.join(ADDRESSES), &addresses))?;
        self.announce(&addresses)?;

        proxy.serve(interrupt.wait()).await;
        let failures = sandboxes.close().await;
        failures.iter().for_each(|(id, error)| eprintln!("cloister: {id}: {error}"));
        Ok(if failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    async fn serve_verifier(&self, home: &Path) -> Result<String> {
        let service = self.place.verifier.service(Some(&self.sources), self.place.sandbox.simulate)?;
        let certificate = Certificate::self_signed(&verifier_folder(home).join("tls.pem"))?;
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let (url, warn) = (format!("https://{}", listener.local_addr()?), |warning| eprintln!("cloister: {warning}"));
        tokio::spawn(async move { service.serve(listener, &certificate, warn, std::future::pending()).await });
        Ok(url)
    }

    fn announce(&self, addresses @ Addresses { proxy, api_key, .. }: &Addresses) -> Result<()> {
        if self.json {
            print_json(addresses)?;
        } else {
            println!("export E2B_API_URL={proxy} E2B_SANDBOX_URL={proxy} E2B_API_KEY={api_key} E2B_DOMAIN=localhost");
        }
        if self.place.sandbox.simulate {
            eprintln!("cloister: the hardware is SIMULATED, which confines the agent but not the host");
        }
        eprintln!(
            "cloister: ready for `cloister sandbox`, the Python SDK and E2B's SDKs; Ctrl-C ends every running sandbox"
        );
        Ok(())
    }
}

impl Addresses {
    /// Those of this home's `cloister dev`. Once it has ended, anyone could be listening there.
    pub fn find() -> Result<Self> {
        let folder = places::home()?.join("dev");
        let is_running = File::open(folder.join(LOCK)).is_ok_and(|lock| lock.try_lock_shared().is_err());
        let json = fs::read(folder.join(ADDRESSES)).ok().filter(|_| is_running);
        Ok(serde_json::from_slice(&json.context("no proxy is running in this home; start one with `cloister dev`")?)?)
    }
}

fn publish(path: &Path, value: &impl Serialize) -> Result<()> {
    replace(path, Readers::ThisUser, |file| Ok(serde_json::to_writer_pretty(file, value)?))
}

/// Each sandbox takes a connection, and each of its commands another.
fn raise_open_files() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}
