//! `cloister host`.

mod child;
mod pool;

use std::io::Write;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use cloister_attestation::{Fingerprint, Tee};
use cloister_host::service::{self, Allowance, Cgroups, Collector, Config, Host, Proxy, Quota, State, Tenants};
use cloister_image::{PciAddress, Store};
use serde::{Deserialize, Serialize};

pub use self::child::ChildHost;
use self::pool::Pool;
use crate::interrupt::Interrupt;
use crate::places;
use crate::values::{mebibytes, seconds};

const USUAL_MAX_LIFE: u64 = 24 * 3600;
/// In each pair, the first that is set counts.
const PROXY_VARIABLES: [&str; 2] = ["https_proxy", "HTTPS_PROXY"];
const NO_PROXY_VARIABLES: [&str; 2] = ["no_proxy", "NO_PROXY"];

#[derive(clap::Subcommand)]
pub enum Command {
    /// Start sandboxes on request and relay their traffic. Prints one line of JSON when it is listening
    Serve(Serve),
}

#[derive(clap::Args)]
pub struct Serve {
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:7410")]
    listen: SocketAddr,
    /// Offer simulated hardware too, which protects nothing from this machine's operator
    #[arg(long)]
    simulate: bool,
    /// Let sandboxes reach this private, loopback or link-local destination
    #[arg(long, value_name = "HOST:PORT|RANGE")]
    allow: Vec<Allowance>,
    /// Reach parties through this HTTP proxy, or through none if it is empty [default: HTTPS_PROXY]
    #[arg(long, value_name = "URL")]
    proxy: Option<String>,
    /// Domains, addresses and ranges to reach directly, as loopback is [default: NO_PROXY]
    #[arg(long, value_name = "LIST")]
    no_proxy: Option<String>,
    /// Offer this firmware in place of an image's own
    #[arg(long, value_name = "FILE")]
    firmware: Vec<PathBuf>,
    /// Offer this GPU for passing through
    #[arg(long, value_name = "PCI_ADDRESS")]
    gpu: Vec<PciAddress>,
    /// Tenants, with their tokens' hashes and their quotas. The host's own token always works
    #[arg(long, value_name = "FILE")]
    tenants: Option<PathBuf>,
    /// Keep N sandboxes booted. Keys: backend, image, memory, vcpus and tee, with the defaults of `cloister run`
    #[arg(long, value_name = "N[,KEY=VALUE...]")]
    pool: Vec<Pool>,
    /// Where snapshots are kept [default: host/state in CLOISTER_HOME]
    #[arg(long, value_name = "DIR")]
    state: Option<PathBuf>,
    /// Limit each sandbox's CPU, memory and tasks in a cgroup below this one, which must be the host's alone
    #[arg(long, value_name = "DIR")]
    cgroup: Option<PathBuf>,
    /// Send traces to this OTLP/HTTP collector
    #[arg(long, value_name = "URL")]
    otlp: Option<Collector>,
    /// For all tenants together
    #[arg(long, value_name = "N", default_value_t = 16)]
    max_sandboxes: u16,
    /// The memory of all sandboxes together, such as 64G [default: no limit]
    #[arg(long, value_name = "SIZE", value_parser = mebibytes)]
    max_memory: Option<u32>,
    /// For all tenants together
    #[arg(long, value_name = "N", default_value_t = 64)]
    max_snapshots: u16,
    /// End a sandbox that no owner has been connected to for this long
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = seconds)]
    unattended: u64,
    /// End a sandbox this long after it was given out [default: 24h]
    #[arg(long, value_name = "TIME", value_parser = seconds)]
    max_life: Option<u64>,
    /// On SIGTERM or Ctrl-C, give out no more sandboxes, and wait this long for the others to end [default: no wait]
    #[arg(long, value_name = "TIME", value_parser = seconds)]
    drain: Option<u64>,
    /// Serve the process that started this one: print a new token, and end when standard input does. Unless they are
    /// named, there is no longest life and no lasting state
    #[arg(long, hide = true)]
    for_parent: bool,
}

/// The line that a host prints once it is listening.
#[derive(Serialize, Deserialize)]
pub struct Listening {
    pub url: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token_file: Option<PathBuf>,
    /// For the owner's `--simulator-root`.
    pub simulator_roots: std::collections::BTreeMap<Tee, Fingerprint>,
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let Self::Serve(serve) = self;
        let runtime =
            if serve.for_parent { crate::interrupt::runtime_for_one_run() } else { tokio::runtime::Runtime::new() }?;
        let interrupt = Interrupt::watch_draining(&runtime, serve.drain())?;
        let served = runtime.block_on(serve.until(interrupt));
        runtime.shutdown_background();
        served.map(|()| ExitCode::SUCCESS)
    }
}

impl Serve {
    fn drain(&self) -> Duration {
        Duration::from_secs(self.drain.unwrap_or_default())
    }

    fn proxy(&self) -> anyhow::Result<Option<Proxy>> {
        let setting = |option: &Option<String>, variables: [&'static str; 2]| {
            let inherited = variables.into_iter().filter_map(|name| Some((name, std::env::var(name).ok()?)));
            let mut inherited = inherited.filter(|(_, value)| !value.is_empty());
            option.clone().map(|value| ("--proxy", value)).or_else(|| inherited.next()).unwrap_or_default()
        };
        let ((source, url), (_, exceptions)) =
            (setting(&self.proxy, PROXY_VARIABLES), setting(&self.no_proxy, NO_PROXY_VARIABLES));
        let proxy = (!url.trim().is_empty()).then(|| Proxy::new(&url, &exceptions));
        proxy.transpose().with_context(|| format!("cannot use the proxy in {source}"))
    }

    async fn until(self, interrupt: Interrupt) -> anyhow::Result<()> {
        let (home, proxy, drain) = (places::home()?, self.proxy()?, self.drain());
        let listener = tokio::net::TcpListener::bind(self.listen).await;
        let listener =
            listener.with_context(|| format!("cannot listen on {}; choose another with --listen", self.listen))?;
        let lasting = (!self.for_parent).then(|| service::token(&home)).transpose()?;
        let (token, token_file) =
            lasting.map_or_else(|| (service::new_token(), None), |(token, file)| (token, Some(file)));

        let mut config = Config::new(Store::open(places::cache()?)?, token.clone());
        config.simulator = self.simulate.then(|| service::simulator(&home)).transpose()?;
        (config.allow, config.firmware, config.gpus) = (self.allow, self.firmware, self.gpu);
        (config.proxy, config.collector) = (proxy, self.otlp);
        config.tenants = self.tenants.as_deref().map(tenants).transpose()?.unwrap_or_default();
        config.limit = Quota {
            sandboxes: self.max_sandboxes.into(),
            memory_mib: self.max_memory.map_or(u64::MAX, Into::into),
            snapshots: self.max_snapshots.into(),
        };
        config.unattended = Duration::from_secs(self.unattended);
        config.max_life = self.max_life.or((!self.for_parent).then_some(USUAL_MAX_LIFE)).map(Duration::from_secs);
        config.pools = self.pool.into_iter().map(|pool| pool.resolve(self.simulate)).collect::<Result<_, _>>()?;
        let state = self.state.or_else(|| (!self.for_parent).then(|| home.join("host").join("state")));
        config.state = state.as_deref().map(State::open).transpose()?.unwrap_or_default();
        if let Some(folder) = &self.cgroup {
            config.cgroups = Some(Cgroups::open(folder).await?);
        }

        let roots =
            config.simulator.iter().flat_map(|simulator| [Tee::Snp, Tee::Tdx].map(|tee| (tee, simulator.root(tee))));
        let listening = Listening {
            url: format!("http://{}", listener.local_addr()?),
            token: self.for_parent.then_some(token),
            token_file,
            simulator_roots: roots.collect(),
        };
        let host = Host::start(config).await?;
        if !self.for_parent {
            host.shortcomings().iter().for_each(|words| eprintln!("cloister: {words}"));
        }
        writeln!(std::io::stdout(), "{}", serde_json::to_string(&listening)?)?;

        let parent_gone = || tokio::task::spawn_blocking(|| std::io::copy(&mut std::io::stdin(), &mut std::io::sink()));
        let stop = async {
            tokio::select! {
                () = interrupt.wait_and_drain(drain, host.drain()) => {}
                _ = async { parent_gone().await }, if self.for_parent => {}
            }
        };
        Ok(host.serve(listener, stop).await?)
    }
}

fn tenants(path: &Path) -> anyhow::Result<Tenants> {
    let read = || anyhow::Ok(Tenants::from_toml(std::fs::read(path)?)?);
    read().with_context(|| format!("cannot use the tenants in {}", path.display()))
}
