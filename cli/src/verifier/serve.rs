//! `cloister verifier serve`.

use std::net::SocketAddr;
use std::num::{NonZeroU16, NonZeroU32};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use cloister_host::service::{Allowance, Egress};
use cloister_verifier::collateral::Collateral;
use cloister_verifier::{Certificate, Limits, Provider, Service, Verifier};
use serde_json::json;
use tokio::net::TcpListener;

use crate::evidence::Sources;
use crate::interrupt::Interrupt;
use crate::owner::{VerifierFiles, read_pem, verifier_folder};
use crate::places;

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:7420")]
    listen: SocketAddr,
    /// A PEM chain to show [default: one that it makes and signs itself, for clients to pin]
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_certificate: Option<PathBuf>,
    /// That certificate's PEM private key
    #[arg(long, value_name = "FILE", requires = "tls_certificate")]
    tls_key: Option<PathBuf>,
    /// Let owners name roots of simulated hardware. Verdicts on it are marked as simulated
    #[arg(long)]
    simulate: bool,
    /// Fetch no collateral, and use what `cloister collateral import` has put in the cache
    #[arg(long)]
    offline: bool,
    /// Let owners' webhooks go to this private HOST:PORT, or range such as 10.1.0.0/16
    #[arg(long, value_name = "DESTINATION")]
    allow_webhook: Vec<Allowance>,
    /// The most requests a second from one owner, and from one address
    #[arg(long, value_name = "N", default_value_t = Limits::default().requests_per_second)]
    rate: NonZeroU32,
    /// The most connections at once. Each run under way holds one
    #[arg(long, value_name = "N", default_value_t = Limits::default().connections)]
    max_connections: NonZeroU16,
    /// Answer /healthz, /readyz and /metrics here, over plain HTTP and with no token
    #[arg(long, value_name = "ADDRESS")]
    monitor: Option<SocketAddr>,
    /// On SIGTERM or Ctrl-C, take no more runs, and wait this long for the others to end [default: no wait]
    #[arg(long, value_name = "TIME", value_parser = crate::values::seconds)]
    drain: Option<u64>,
    /// Let people sign in to the console with OpenID Connect, by these settings
    #[arg(long, value_name = "FILE", env = "CLOISTER_OIDC_FILE")]
    oidc: Option<PathBuf>,
    #[command(flatten)]
    files: VerifierFiles,
    #[command(flatten)]
    sources: Sources,
}

impl Arguments {
    pub fn run(self) -> Result<()> {
        let runtime = tokio::runtime::Runtime::new()?;
        let drain = Duration::from_secs(self.drain.unwrap_or_default());
        let served = runtime.block_on(self.serve(Interrupt::watch_draining(&runtime, drain)?, drain));
        runtime.shutdown_background();
        served
    }

    async fn serve(self, interrupt: Interrupt, drain: Duration) -> Result<()> {
        let mut settings = self.sources.settings()?;
        settings.offline = self.offline;
        let verifier = self.files.open()?.with_collateral(Collateral::new(settings)).with_simulation(self.simulate);
        let egress = Egress::new(&self.allow_webhook, None);
        let verifier = verifier.with_webhook_reach(move |host, address| egress.permits(host, address));
        let verifier =
            self.oidc.as_deref().map(Provider::load).transpose()?.into_iter().fold(verifier, Verifier::with_sign_in);
        verifier.check_master_key().await?;
        let certificate = match self.tls_certificate.zip(self.tls_key) {
            Some((chain, key)) => Certificate::from_pem(&read_pem(&chain)?, &read_pem(&key)?)?,
            None => Certificate::self_signed(&verifier_folder(&places::home()?).join("tls.pem"))?,
        };
        let listener = listen(self.listen, "--listen").await?;
        let monitor = match self.monitor {
            Some(address) => Some(listen(address, "--monitor").await?),
            None => None,
        };
        let url = format!("https://{}", listener.local_addr()?);
        crate::values::print_json(&json!({
            "url": url,
            "verifier": verifier.did(),
            "pin": certificate.fingerprint(),
            "console": format!("{url}{}", Service::CONSOLE),
            "monitor": monitor.as_ref().map(TcpListener::local_addr).transpose()?.map(|it| format!("http://{it}")),
        }))?;
        eprintln!("cloister: to let an owner in, run `cloister token create --owner NAME` on this machine");

        let mut limits = Limits::default();
        (limits.requests_per_second, limits.connections) = (self.rate, self.max_connections);
        let warn = |warning| eprintln!("cloister: {warning}");
        let service = Service::new(verifier, limits);
        if let Some((service, monitor)) = Some(service.clone()).zip(monitor) {
            tokio::spawn(async move { service.monitor(monitor).await });
        }
        service.serve(listener, &certificate, warn, interrupt.wait_and_drain(drain, service.drain())).await;
        Ok(())
    }
}

async fn listen(address: SocketAddr, option: &str) -> Result<TcpListener> {
    TcpListener::bind(address)
        .await
        .with_context(|| format!("cannot listen on {address}; choose another with {option}"))
}
