//! The owner's end of an attested channel.

use std::collections::BTreeSet;
use std::pin::{Pin, pin};
use std::time::Duration;

use cloister_identity::channel::{self, Binding};
use cloister_identity::{Hashed, Signed, frame};
use cloister_protocol::Failure;
use cloister_protocol::kept::Kept;
use cloister_protocol::mux::{self, End, Incoming, Opener, Stream};
use cloister_protocol::outline::Outline;
use cloister_protocol::owner::{Event, MAX_STREAMS, Outcome, Pulse, Request};
use cloister_protocol::workload::{Claim, Claimed};
use cloister_verifier::api::{Admission, AttestChannel};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::{oneshot, watch};

use crate::sandboxes::Shelf;
use crate::verifier::Log;
use crate::{Error, Job, Observer, Owner, Placement};

/// How long a stopped sandbox gets to seal its log.
const SEAL_PATIENCE: Duration = Duration::from_secs(2);
const MAX_CHUNK: u32 = 1 << 20;

/// A connection to an unclaimed sandbox whose evidence the verifier has accepted.
pub struct Session<'a> {
    requests: Requests<'a>,
    incoming: Incoming,
}

/// What a sandbox that takes orders or calls needs beyond a job.
pub struct Tether<'a> {
    pub opens: BTreeSet<Kept>,
    pub shelf: Option<&'a Shelf>,
    /// Whether its CPUs are meant to be stopped, so that silence is no fault.
    pub halted: watch::Receiver<bool>,
    pub ready: oneshot::Sender<Ready>,
}

pub struct Ready {
    pub requests: Opener,
    pub woke: bool,
    pub can_sleep: bool,
}

struct Requests<'a> {
    owner: &'a Owner,
    placement: &'a Placement,
    binding: Binding,
    opener: Opener,
}

impl<'a> Session<'a> {
    pub async fn attest(
        owner: &'a Owner,
        transport: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        placement: &'a Placement,
        observer: &mut impl Observer,
    ) -> Result<Self, Error> {
        let offer = channel::connect(transport, &owner.key).await?;
        let binding = *offer.binding();
        let call =
            AttestChannel { binding, evidence: offer.evidence().to_vec(), expectation: placement.expectation.clone() };
        let verdict = owner.verifier.call(&call).await?.verdict;
        let verdict = verdict.verify(&owner.verifier_did).map_err(|_| Error::Verdict)?;
        let channel = offer.accept(&verdict).map_err(|_| Error::Verdict)?;
        if binding.claim.is_some() {
            return Err(Error::AlreadyClaimed);
        }
        observer.attested(&verdict);
        let (opener, incoming) = mux::start_for(MAX_STREAMS, channel.into_stream(), End::Outside);
        Ok(Self { requests: Requests { owner, placement, binding, opener }, incoming })
    }

    pub async fn run(
        self,
        job: &Job,
        observer: &mut impl Observer,
        mut stop: Pin<&mut impl Future<Output = ()>>,
        tether: Option<Tether<'_>>,
    ) -> Result<Outcome, Error> {
        let Self { requests, incoming } = self;
        let halted = tether.as_ref().map(|tether| tether.halted.clone());
        let work = async {
            let (events, log) = tokio::select! {
                started = requests.start(job, tether.as_ref()) => started?,
                () = &mut stop => return Err(Error::Interrupted),
            };
            let (events, mut running) = tokio::io::split(events);
            let stopped = async {
                let pass_input = async {
                    let mut input = job.input.as_ref()?.lock().await;
                    while let Some(message) = input.recv().await {
                        running.write_all(&message).await.ok()?;
                    }
                    Some(())
                };
                tokio::select! {
                    () = stop => {}
                    Some(()) = pass_input => {}
                }
                let _ = running.shutdown().await;
                tokio::time::sleep(SEAL_PATIENCE).await;
            };
            let visits = async { job.door.as_ref()?.serve(&requests.opener).await };
            let outcome = tokio::select! {
                Some(()) = visits => return Err(Error::Interrupted),
                outcome = receive(events, observer, tether.map(|it| (it.ready, &requests.opener))) => outcome?,
                () = stopped => return Err(Error::Interrupted),
            };
            // The sandbox says that its log is sealed; the verifier must agree.
            log.sealed().await?;
            Ok(outcome)
        };
        let is_shared = halted.is_some();
        let outcome = tokio::select! {
            biased;
            outcome = work => outcome,
            Err(error) = watch_pulse(incoming, requests.placement, halted) => Err(error),
        };
        if is_shared {
            // Whoever gives it orders holds the connection too, and a guest sleeps only once its owner has hung up.
            let _ = tokio::time::timeout(SEAL_PATIENCE, requests.opener.close()).await;
        }
        outcome
    }
}

impl Requests<'_> {
    async fn start(&self, job: &Job, tether: Option<&Tether<'_>>) -> Result<(Stream, Log), Error> {
        self.claim(job).await?;
        let Self { owner, placement, binding, opener } = self;
        let admission = Admission {
            key: owner.key.did(),
            sandbox: binding.attester,
            expectation: placement.expectation.clone(),
            secrets: job.secrets.clone(),
            stored_secrets: job.stored_secrets.clone(),
            reads_vault: !job.policy.vault().is_empty(),
            opens: tether.map(|tether| tether.opens.clone()).unwrap_or_default(),
        };
        let log = owner.verifier.admit(opener.open(&Request::Verifier).await?, &admission).await?;
        if let Some(shelf) = tether.filter(|tether| !tether.opens.is_empty()).and_then(|tether| tether.shelf) {
            shelf.supply(opener.open(&Request::Shelf).await?).await?;
        }
        let mut stream = opener.open(&Request::Run(job.task(&owner.key, &binding.attester)?.into())).await?;
        send_all(&mut stream, job.data.iter().map(|item| &item.bytes[..])).await;
        Ok((stream, log))
    }

    async fn claim(&self, job: &Job) -> Result<(), Error> {
        let (code, workload) = (Hashed::new(job.program.code()), job.workload());
        let claim = Claim {
            workload: workload.digest(),
            as_peer: Outline::of(&workload).digest(),
            edition: if job.policy.peers().is_empty() { None } else { self.owner.edition_of(&workload).await? },
            simulated: !self.placement.expectation.simulator_roots.is_empty(),
            verifier: self.owner.verifier_did,
            sandbox: self.binding.attester,
            binder: self.binding.binder,
        };
        let claimed = Box::new(Claimed { claim: Signed::new(claim, &self.owner.key), workload });
        let mut stream = self.opener.open(&Request::Claim { claimed, code, limits: job.limits }).await?;
        frame::read::<Result<(), Failure>>(&mut stream).await??;
        send_all(&mut stream, job.program.contents().map(|(_, bytes)| bytes)).await;
        Ok(frame::read::<Result<(), Failure>>(&mut stream).await??)
    }
}

/// Returns only when the sandbox has died or hung.
async fn watch_pulse(
    mut incoming: Incoming,
    placement: &Placement,
    mut halted: Option<watch::Receiver<bool>>,
) -> Result<std::convert::Infallible, Error> {
    let opened = async {
        let mut pulse = incoming.next().await?;
        frame::read::<Pulse>(&mut pulse).await?;
        Ok(pulse)
    };
    let mut pulse = placement.within_patience(opened).await?;
    loop {
        let beat = placement.within_patience(async { Ok(pulse.read_u8().await?) }).await;
        let was_halted = halted.as_mut().map(|it| it.borrow_and_update()).is_some_and(|it| *it || it.has_changed());
        if !(was_halted && matches!(beat, Err(Error::Silent { .. }))) {
            beat?;
        }
    }
}

/// A failure is left for the next read to find: if the sandbox stopped reading, its answer says why.
async fn send_all(stream: &mut Stream, contents: impl Iterator<Item = &[u8]>) {
    for bytes in contents {
        if stream.write_all(bytes).await.is_err() {
            return;
        }
    }
}

async fn receive(
    events: impl AsyncRead,
    observer: &mut impl Observer,
    mut awaits: Option<(oneshot::Sender<Ready>, &Opener)>,
) -> Result<Outcome, Error> {
    let (mut events, mut buffer) = (pin!(events), Vec::new());
    let mut announce = |woke, can_sleep| {
        if let Some((ready, requests)) = awaits.take() {
            let _ = ready.send(Ready { requests: requests.clone(), woke, can_sleep });
        }
    };
    loop {
        match frame::read(&mut events).await? {
            Event::File(path) => observer.file(&path).map_err(Error::Output)?,
            Event::Chunk { sink, size: size @ ..=MAX_CHUNK } => {
                buffer.resize(size as usize, 0);
                events.read_exact(&mut buffer).await?;
                observer.write(sink, &buffer).map_err(Error::Output)?;
            }
            Event::Chunk { .. } => return Err(Failure::new("it sent more at once than the limit").into()),
            Event::Serving => {
                observer.serving();
                announce(false, false);
            }
            Event::Ready { woke, can_sleep } => announce(woke, can_sleep),
            Event::TurnedAway { peer, code } => observer.turned_away(peer.as_ref(), &code),
            Event::Used { server, what } => observer.used(server, what),
            Event::End(outcome) => return Ok(outcome?),
        }
    }
}
