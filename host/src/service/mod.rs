//! The host service: it starts sandboxes for its tenants, moves their ciphertext, and meters them.

mod account;
mod api;
mod blanks;
mod cgroup;
mod egress;
mod link;
mod machine;
mod meter;
mod metrics;
mod monitor;
mod pools;
mod proxy;
mod refusal;
mod relay;
mod routes;
mod sandbox;
mod snapshots;
mod spare;
mod state;
mod tenants;
mod tenure;
mod traces;
mod tree;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};
use std::{io, mem};

use cloister_attestation::Timestamp;
use cloister_attestation::simulate::Processor;
use cloister_identity::keyfile::{self, KeyFileError};
use cloister_identity::random;
use cloister_image::{PciAddress, Store};
use cloister_protocol::host_api::{Backend, Code, PoolSize};
use rustix::net::sockopt;
use rustix::process::{Resource, Rlimit, geteuid, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

use self::account::Account;
pub use self::account::Quota;
use self::blanks::Blanks;
pub use self::cgroup::{Cgroups, UnusableCgroup};
pub use self::egress::{Allowance, Egress, InvalidAllowance};
use self::machine::Launcher;
pub use self::machine::check;
use self::metrics::Metrics;
use self::pools::Pools;
pub use self::proxy::{InvalidProxy, Proxy};
use self::refusal::Refusal;
use self::sandbox::Ending;
use self::snapshots::Snapshots;
pub use self::state::{State, UnusableState};
pub use self::tenants::{InvalidTenants, Tenants};
use self::tenants::{OPERATOR, Tenant, TokenHash};
use self::tenure::Tenures;
use self::traces::Traces;
pub use self::traces::{Collector, InvalidCollector};
use crate::qemu::QemuError;
use crate::vm;

/// A start competes for CPUs with the first steps of the sandbox that was just given out, so it waits this long.
const HEAD_START: Duration = Duration::from_millis(500);
/// Its link, monitor, two pipes, two process descriptors and its owner's channel, and one party.
const DESCRIPTORS_PER_SANDBOX: u64 = 8;

/// What the operator decides.
#[non_exhaustive]
pub struct Config {
    pub images: Store,
    /// The operator's own token, which has no quota and may also set pools and read metrics.
    pub token: String,
    /// Without one, nothing is simulated.
    pub simulator: Option<Processor>,
    /// Private, loopback and link-local destinations that sandboxes may reach.
    pub allow: Vec<Allowance>,
    /// Without one, every party is dialled directly.
    pub proxy: Option<Proxy>,
    /// Firmware that an owner may ask for, by its hash, in place of an image's own.
    pub firmware: Vec<PathBuf>,
    /// GPUs that an owner may ask for.
    pub gpus: Vec<PciAddress>,
    pub tenants: Tenants,
    /// For all tenants together. The pools may hold as much again.
    pub limit: Quota,
    /// A sandbox that has had no channel for this long has lost its owner, and is ended.
    pub unattended: Duration,
    pub max_life: Option<Duration>,
    pub pools: Vec<PoolSize>,
    pub state: State,
    /// Without them, only its shape limits what a sandbox takes of the machine.
    pub cgroups: Option<Cgroups>,
    pub collector: Option<Collector>,
}

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LaunchError {
    #[error("this host does not simulate hardware; its operator can start it with --simulate")]
    NoSimulator,
    #[error(
        "the process backend has only simulated evidence; add --simulate, or use --backend qemu on SEV-SNP or TDX hardware"
    )]
    ProcessIsSimulated,
    #[error("this host has no {0} backend; upgrade it")]
    UnknownBackend(Backend),
    #[error("this host has no image {0}; move yours there with `cloister image export` and `cloister image import`")]
    NoImage(String),
    #[error("this host does not offer {0}; its operator can add it with --{1}")]
    NotOffered(String, &'static str),
    #[error("{0}")]
    Malformed(String),
    #[error("the snapshot was made by {then}, and this host now has {now}; start a new sandbox instead")]
    OtherVmm { then: String, now: String },
    #[error("the host cannot make the sandbox's cgroup: {0}; tell its operator")]
    Cgroup(io::Error),
    #[error(transparent)]
    Image(#[from] cloister_image::Error),
    #[error(transparent)]
    Qemu(#[from] QemuError),
    #[error(transparent)]
    Kvm(#[from] crate::kvm::KvmError),
    #[error("cannot start the supervisor: {0}")]
    Process(io::Error),
}

/// A host that has taken its configuration, and whose pools are filling.
pub struct Host(Arc<Service>);

struct Service {
    config: Arc<Config>,
    host: Arc<Account>,
    tenants: HashMap<TokenHash, Arc<Account>>,
    launcher: Arc<Launcher>,
    pools: Arc<Pools>,
    tenures: Tenures,
    snapshots: Snapshots,
    metrics: Metrics,
    traces: Traces,
    draining: AtomicBool,
    /// Each request that is starting a sandbox holds a receiver.
    starting: watch::Sender<()>,
}

impl Config {
    pub fn new(images: Store, token: String) -> Self {
        Self {
            images,
            token,
            simulator: None,
            allow: Vec::new(),
            proxy: None,
            firmware: Vec::new(),
            gpus: Vec::new(),
            tenants: Tenants::default(),
            limit: Quota { sandboxes: 16, snapshots: 64, ..Quota::UNLIMITED },
            unattended: Duration::from_secs(30),
            max_life: None,
            pools: Vec::new(),
            state: State::default(),
            cgroups: None,
            collector: None,
        }
    }
}

impl Service {
    /// A drain waits for as long as the result is held.
    fn require_open(&self) -> Result<watch::Receiver<()>, Refusal> {
        let counted = self.starting.subscribe();
        let draining = || Refusal::new(Code::Full, "this host is shutting down; use another, or try later");
        if self.draining.load(Ordering::SeqCst) { Err(draining()) } else { Ok(counted) }
    }
}

impl Host {
    /// Raises this process's limit of open files as far as it goes.
    pub async fn start(mut config: Config) -> io::Result<Self> {
        let most = getrlimit(Resource::Nofile).maximum;
        // If it cannot be raised, `shortcomings` says so.
        let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });

        let token = tenants::hash(config.token.as_bytes());
        let operator = Tenant { name: OPERATOR.to_owned(), token, quota: Quota::UNLIMITED };
        let mut tenants = HashMap::new();
        for Tenant { name, token, quota } in [operator].into_iter().chain(mem::take(&mut config.tenants).0) {
            if tenants.insert(token, Account::new(Some(name.clone()), quota)).is_some() {
                return Err(io::Error::other(InvalidTenants::Token(name)));
            }
        }
        let (state, host) = (Arc::new(mem::take(&mut config.state)), Account::new(None, config.limit));
        let config = Arc::new(config);
        let launcher = Arc::new(Launcher::new(config.clone()));
        let service = Service {
            snapshots: Snapshots::load(state.clone(), host.clone(), &Vec::from_iter(tenants.values().cloned()))?,
            pools: Pools::new(launcher.clone(), Blanks::new(launcher.clone(), state)),
            traces: config
                .collector
                .as_ref()
                .map(Traces::start)
                .transpose()
                .map_err(io::Error::other)?
                .unwrap_or_default(),
            metrics: Metrics::new().map_err(io::Error::other)?,
            tenures: Tenures::default(),
            draining: AtomicBool::new(false),
            starting: watch::Sender::new(()),
            config,
            host,
            tenants,
            launcher,
        };
        for pool in &service.config.pools {
            let refused = |refusal: Refusal| io::Error::other(format!("cannot keep the pool: {}", refusal.message));
            service.pools.resize(pool.clone()).await.map_err(refused)?;
        }
        Ok(Self(Arc::new(service)))
    }

    /// What this host cannot do for its operator, each with its remedy.
    pub fn shortcomings(&self) -> Vec<String> {
        let (config, open_files) = (&self.0.config, getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX));
        let pooled: u64 = config.pools.iter().map(|pool| u64::from(pool.size)).sum();
        let needed = config.limit.sandboxes.saturating_add(pooled).saturating_mul(DESCRIPTORS_PER_SANDBOX);
        let no_users = match geteuid().is_root() {
            true => "each VMM runs as this namespace's root, which has too few user ids; run the host as another user",
            false => "each VMM runs as this user; start the host as root to give each a user of its own",
        };
        let no_cgroups = "no cgroup limits the CPU and memory of sandboxes; name one with --cgroup";
        let few_files =
            format!("{open_files} open files are too few for --max-sandboxes; raise `ulimit -Hn` to {needed}");
        let all =
            [(config.cgroups.is_none(), no_cgroups), (!vm::has_users(), no_users), (open_files < needed, &few_files)];
        all.into_iter().filter(|(applies, _)| *applies).map(|(_, words)| words.to_owned()).collect()
    }

    /// Gives out no more sandboxes, and returns once those that were given out have ended.
    pub async fn drain(&self) {
        self.0.draining.store(true, Ordering::SeqCst);
        self.0.starting.closed().await;
        while !self.0.tenures.living().is_empty() {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    /// Serves until `stop`, then ends every sandbox.
    pub async fn serve(&self, listener: TcpListener, stop: impl Future<Output = ()>) -> io::Result<()> {
        let listener = axum::serve::ListenerExt::tap_io(listener, |connection| drop(tune(connection)));
        let outcome = tokio::select! {
            outcome = axum::serve(listener, api::router(self.0.clone())) => outcome,
            () = stop => Ok(()),
        };
        let given_out = self.0.tenures.living().into_iter().map(|tenure| tenure.sandbox.clone());
        let all = given_out.chain(self.0.pools.drain());
        self.0.launcher.stop().await;
        JoinSet::from_iter(all.map(|sandbox| async move { sandbox.end(Ending::Stopped).await })).join_all().await;
        self.0.traces.flush().await;
        outcome
    }
}

/// The simulated secure processor of the installation in `home`. Its roots are made on first use.
pub fn simulator(home: &Path) -> io::Result<Processor> {
    let now = Timestamp::from_unix(unix_time());
    let path = home.join("host").join("simulator.key");
    let make = || Processor::generate(now).map(|processor| processor.to_bytes()).map_err(io::Error::other);
    let bytes = keyfile::read_or_make(&path, make).map_err(io::Error::other)?;
    Processor::from_bytes(&bytes).map_err(|error| io::Error::other(format!("cannot use {}: {error}", path.display())))
}

/// The lasting token of the host in `home`, and the file that holds it. It is made on first use.
pub fn token(home: &Path) -> Result<(String, PathBuf), KeyFileError> {
    let path = home.join("host").join("token");
    let bytes = keyfile::read_or_make(&path, || Ok(format!("{}\n", new_token()).into_bytes()))?;
    Ok((String::from_utf8_lossy(&bytes).trim().to_owned(), path))
}

pub fn new_token() -> String {
    hex::encode(random::<24>())
}

/// An owner whose machine has vanished is noticed within two minutes.
fn tune(connection: &TcpStream) -> io::Result<()> {
    connection.set_nodelay(true)?;
    sockopt::set_tcp_keepidle(connection, Duration::from_secs(60))?;
    sockopt::set_tcp_keepintvl(connection, Duration::from_secs(10))?;
    sockopt::set_tcp_keepcnt(connection, 6)?;
    Ok(sockopt::set_socket_keepalive(connection, true)?)
}

fn new_id() -> String {
    hex::encode(random::<16>())
}

fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(done) => done,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The runtime is shutting down, and takes the caller with it.
        Err(_) => std::future::pending().await,
    }
}
