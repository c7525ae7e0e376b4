//! The host service: it starts sandboxes for whoever holds its token, and moves their ciphertext.

mod api;
mod egress;
mod machine;
mod proxy;
mod relay;
mod sandbox;

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use cloister_attestation::Timestamp;
use cloister_attestation::simulate::Processor;
use cloister_identity::keyfile::{self, KeyFileError};
use cloister_identity::random;
use cloister_image::{PciAddress, Store};
use cloister_protocol::host_api::{Backend, Launch};
use tokio::net::TcpListener;

pub use self::egress::{Allowance, Egress, InvalidAllowance};
pub use self::machine::check;
pub use self::proxy::{InvalidProxy, Proxy};
use self::sandbox::Sandbox;
use crate::qemu::QemuError;

/// What the operator decides.
#[non_exhaustive]
pub struct Config {
    pub images: Store,
    /// The bearer token of every request.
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
    pub max_sandboxes: usize,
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
    #[error("this host is running its limit of {0} sandboxes; try again when one has ended")]
    Full(usize),
    #[error(transparent)]
    Image(#[from] cloister_image::Error),
    #[error(transparent)]
    Qemu(#[from] QemuError),
}

struct Service {
    config: Config,
    egress: Egress,
    sandboxes: Mutex<HashMap<String, Arc<Sandbox>>>,
    running: Arc<tokio::sync::Semaphore>,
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
            max_sandboxes: 16,
        }
    }
}

/// Serves until `stop`, then ends every sandbox.
pub async fn serve(listener: TcpListener, config: Config, stop: impl Future<Output = ()>) -> io::Result<()> {
    let running = Arc::new(tokio::sync::Semaphore::new(config.max_sandboxes));
    let service = Arc::new(Service {
        egress: Egress::new(&config.allow, config.proxy.clone()),
        config,
        sandboxes: Mutex::default(),
        running,
    });
    let listener = axum::serve::ListenerExt::tap_io(listener, |connection| drop(connection.set_nodelay(true)));
    let outcome = tokio::select! {
        outcome = axum::serve(listener, api::router(service.clone())) => outcome,
        () = stop => Ok(()),
    };
    let sandboxes: Vec<_> = service.sandboxes().values().cloned().collect();
    for sandbox in sandboxes {
        sandbox.end().await;
    }
    outcome
}

/// The simulated secure processor of the installation in `home`. Its roots are made on first use.
pub fn simulator(home: &Path) -> io::Result<Processor> {
    let now = Timestamp::from_unix(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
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

impl Service {
    async fn launch(self: &Arc<Self>, request: Launch) -> Result<String, LaunchError> {
        let slot =
            self.running.clone().try_acquire_owned().map_err(|_| LaunchError::Full(self.config.max_sandboxes))?;
        let service = self.clone();
        // In a task of its own, so that a client that hangs up cannot leave a machine that nobody watches.
        let started = tokio::task::spawn_blocking(move || {
            let machine = machine::start(&service.config, &request)?;
            let id = hex::encode(random::<16>());
            let sandbox = Sandbox::watch(machine, service.clone(), id.clone(), slot);
            service.sandboxes().insert(id.clone(), sandbox);
            Ok(id)
        });
        started.await.unwrap_or_else(|panic| std::panic::resume_unwind(panic.into_panic()))
    }

    fn sandboxes(&self) -> MutexGuard<'_, HashMap<String, Arc<Sandbox>>> {
        self.sandboxes.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
