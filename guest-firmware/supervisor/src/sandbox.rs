//! The sandbox as a whole: its key, its evidence, and the one claim that it will ever accept.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};

use cloister_identity::channel::{self, Binding, Channel};
use cloister_identity::{Blob, Digest, ReportData, SigningKey, frame};
use cloister_protocol::link::{MAX_PURPOSE, ToGuest};
use cloister_protocol::mux::Stream;
use cloister_protocol::outline::Outline;
use cloister_protocol::workload::{Claim, Claimed};
use tokio::sync::Notify;

use crate::host::Host;
use crate::{session, vm};

pub enum Platform {
    /// `reports` is present exactly when the VM is a confidential one.
    Vm {
        reports: Option<Arc<vm::Tsm>>,
    },
    Namespaces,
}

pub struct Sandbox {
    pub key: SigningKey,
    pub host: Host,
    platform: Platform,
    claim: OnceLock<Digest>,
    finished: Notify,
}

/// Shows that a connection holds the claim. When it drops, the sandbox ends: it never serves a second owner.
pub struct Tenancy {
    sandbox: Arc<Sandbox>,
    pub claim: Claim,
}

/// Runs until the owner who claimed the sandbox has left, or the host has.
pub async fn serve(link: OwnedFd, platform: Platform) -> io::Result<()> {
    let (host, mut incoming) = Host::connect(link)?;
    let sandbox = Arc::new(Sandbox {
        key: SigningKey::generate(),
        host,
        platform,
        claim: OnceLock::new(),
        finished: Notify::new(),
    });
    loop {
        let mut stream = tokio::select! {
            stream = incoming.next() => stream?,
            () = sandbox.finished.notified() => return Ok(()),
        };
        let sandbox = sandbox.clone();
        tokio::spawn(async move {
            let ToGuest::Channel = frame::read_at_most(&mut stream, MAX_PURPOSE).await?;
            let channel = sandbox.attest(stream).await?;
            // A latecomer has seen from the evidence that the sandbox is taken. Nothing that it sends is parsed.
            if channel.binding().claim.is_some() {
                return Ok(());
            }
            session::serve(sandbox, channel).await
        });
    }
}

impl Sandbox {
    /// Ends TLS on `stream` and sends evidence bound to that session and to the claim.
    pub async fn attest(self: &Arc<Self>, stream: Stream) -> io::Result<Channel<Stream>> {
        let challenge = channel::accept(stream, &self.key, self.claim.get().copied()).await?;
        let evidence = self.evidence(challenge.binding().report_data()).await?;
        challenge.answer(evidence).await
    }

    /// Accepts a claim that the other end of this very connection signed, if it is the first.
    pub fn claim(self: &Arc<Self>, claimed: &Claimed, connection: &Binding) -> io::Result<Tenancy> {
        let claim = claimed.verify(&connection.audience, &self.key.did()).map_err(io::Error::other)?;
        if claim.binder != connection.binder {
            return Err(io::Error::other("the claim was made on another connection"));
        }
        if claim.as_peer != Outline::of(&claimed.workload).digest() {
            return Err(io::Error::other("the claim would show peers another workload"));
        }
        claimed.workload.policy.check().map_err(io::Error::other)?;
        self.claim.set(claimed.claim.digest()).map_err(|_| io::Error::other("the sandbox is already claimed"))?;
        Ok(Tenancy { sandbox: self.clone(), claim })
    }

    pub fn is_vm(&self) -> bool {
        matches!(self.platform, Platform::Vm { .. })
    }

    /// The guest cannot make simulated evidence pass for real: assurance comes from the root that verifies it.
    pub async fn evidence(self: &Arc<Self>, report_data: ReportData) -> io::Result<Vec<Blob>> {
        let Platform::Vm { reports: Some(reports) } = &self.platform else {
            return self.host.simulated_evidence(report_data).await;
        };
        let reports = reports.clone();
        let collect = move || (reports.report(&report_data.0), vm::gpu_evidence(&report_data.0));
        let (cpu, gpus) = tokio::task::spawn_blocking(collect).await?;
        Ok(cpu?.into_iter().chain(gpus).map(Blob).collect())
    }
}

impl Drop for Tenancy {
    fn drop(&mut self) {
        self.sandbox.finished.notify_one();
    }
}
