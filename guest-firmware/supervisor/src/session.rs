//! One owner's visit: claim, release, run.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use cloister_identity::channel::Channel;
use cloister_identity::{Hashed, Verdict, frame};
use cloister_protocol::Failure;
use cloister_protocol::kept::{Kept, Key, Wanted};
use cloister_protocol::mux::{self, End, Incoming, Opener, Stream};
use cloister_protocol::owner::{Event, Limits, MAX_STREAMS, Pulse, Request};
use cloister_protocol::verifier::Provisions;
use cloister_protocol::workload::{Claimed, Code, Entry};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::broker::Broker;
use crate::clock::Clock;
use crate::compartment::Scratch;
use crate::flow::Journal;
use crate::kept::{self, Heritage};
use crate::output::ToOwner;
use crate::run::{self, Run, Sleeper};
use crate::sandbox::{Sandbox, Tenancy};
use crate::tasks::{AbortOnDrop, lock};
use crate::vm;

pub async fn serve(sandbox: Arc<Sandbox>, channel: Channel<Stream>) -> io::Result<()> {
    let connection = *channel.binding();
    let (opener, mut incoming) = mux::start_for(MAX_STREAMS, channel.into_stream(), End::Guest);
    let _stop_pulse = AbortOnDrop::spawn(pulse(opener));

    let (Request::Claim { claimed, code, limits }, mut stream) = next(&mut incoming).await? else {
        return Err(out_of_order());
    };
    let tenancy = sandbox.claim(&claimed, &connection);
    let tenancy = answer(&mut stream, tenancy).await;
    let outcome = match &tenancy {
        Ok(tenancy) => host_owner(&sandbox, tenancy, &claimed, code, limits, stream, &mut incoming).await,
        Err(_) => Ok(()),
    };
    // Leaving first could cut off the last answer, so the owner hangs up.
    while incoming.next().await.is_ok() {}
    outcome
}

async fn host_owner(
    sandbox: &Arc<Sandbox>,
    tenancy: &Tenancy,
    claimed: &Claimed,
    code: Hashed<Code>,
    limits: Limits,
    mut code_stream: Stream,
    incoming: &mut Incoming,
) -> io::Result<()> {
    let mut sleeper = lock(&sandbox.sleeper).take();
    let scratch = receive_code(claimed, &code, limits, sleeper.as_ref(), &mut code_stream).await;
    let scratch = answer(&mut code_stream, scratch).await?;

    let (Request::Verifier, stream) = next(incoming).await? else { return Err(out_of_order()) };
    let channel = sandbox.attest(stream).await?;
    let binding = *channel.binding();
    if binding.audience != tenancy.claim.verifier {
        return Err(io::Error::other("this is not the verifier that the claim names"));
    }
    let mut verifier = channel.into_stream();
    frame::write(&mut verifier, claimed).await?;
    let provisions = frame::read::<Result<Provisions, Failure>>(&mut verifier).await?.map_err(io::Error::other)?;
    let Verdict { issued: now, assurance, .. } =
        Verdict::clone(&*provisions.verdict.verify(&binding.audience).map_err(io::Error::other)?);
    if sandbox.is_vm() {
        vm::set_clock(now)?;
    }
    let clock = Arc::new(Clock::new(now));
    let Provisions {
        secrets, pseudonym_key: pseudonyms, standing, collections, credential: attestation, opened, ..
    } = provisions;
    let heritage = inherit((claimed, &code), &opened, sleeper.as_ref(), &scratch, incoming).await;
    let none = Heritage::default();
    let broker = Broker::new(secrets, &heritage.as_ref().unwrap_or(&none).setting.secret_handles);
    let rotated = Box::new({
        let broker = broker.clone();
        move |secrets| broker.rotate(secrets)
    });
    let journal = Journal::new(verifier, sandbox.key.clone(), claimed.claim.digest(), standing, clock.clone(), rotated);

    let begun = async { io::Result::Ok((heritage?, next(incoming).await?)) };
    let Ok((heritage, (Request::Run(task), stream))) = begun.await else {
        journal.seal().await.map_err(io::Error::other)?;
        return Err(out_of_order());
    };
    let (from_owner, to_owner) = tokio::io::split(stream);
    let to_owner = ToOwner::start(to_owner);
    let run = Run {
        sandbox,
        claimed,
        verifier: binding.audience,
        command: &code.command,
        limits,
        scratch,
        journal: journal.clone(),
        clock,
        pseudonyms,
        broker,
        collections,
        assurance,
        attestation,
        to_owner: to_owner.clone(),
    };
    let outcome = run.execute((*task, heritage), &mut sleeper, from_owner, incoming).await;
    let sealed = journal.seal().await;
    *lock(&sandbox.sleeper) = sleeper.filter(|_| sealed.is_ok());
    to_owner.send(&Event::End(outcome.and_then(|outcome| sealed.map(|()| outcome))), &[]).await
}

/// Opens whatever the verifier gave keys for. A VM that has slept goes on only for the one that it slept for.
async fn inherit(
    (claimed, code): (&Claimed, &Code),
    opened: &[(Kept, Option<Key>)],
    sleeper: Option<&Sleeper>,
    scratch: &Scratch,
    incoming: &mut Incoming,
) -> io::Result<Heritage> {
    if opened.is_empty() {
        return sleeper.map_or_else(|| Ok(Heritage::default()), |_| Err(not_its_sleeper()));
    }
    let (Request::Shelf, mut shelf) = next(incoming).await? else { return Err(out_of_order()) };
    let open = async {
        if !code.command.is_empty() {
            return Err(io::Error::other("only a sandbox that takes orders can open what was kept"));
        } else if sleeper.is_some_and(|sleeper| !sleeper.wakes_for(claimed.workload.digest(), opened)) {
            return Err(not_its_sleeper());
        }
        run::copy_code(&claimed.workload.policy, false)?;
        kept::open(opened, sleeper.is_some(), scratch, &mut shelf).await
    };
    let heritage = open.await;
    frame::write(&mut shelf, &Wanted::Done(heritage.as_ref().map(drop).map_err(Failure::new))).await?;
    heritage
}

async fn receive_code(
    claimed: &Claimed,
    code: &Hashed<Code>,
    limits: Limits,
    sleeper: Option<&Sleeper>,
    bytes: &mut Stream,
) -> io::Result<Scratch> {
    if code.digest() != claimed.workload.code {
        return Err(io::Error::other("the code is not the workload's"));
    }
    if let Some(sleeper) = sleeper {
        let sizes = code.entries.iter().map(|entry| if let Entry::File { size, .. } = entry { *size } else { 0 });
        tokio::io::copy(&mut bytes.take(sizes.fold(0, u64::saturating_add)), &mut tokio::io::sink()).await?;
        return Ok(sleeper.scratch.clone());
    }
    let scratch = Scratch::create(limits.disk_mib)?;
    scratch.receive_code(code, bytes).await?;
    Ok(scratch)
}

async fn next(incoming: &mut Incoming) -> io::Result<(Request, Stream)> {
    let mut stream = incoming.next().await?;
    Ok((frame::read(&mut stream).await?, stream))
}

/// Tells the owner whether a step worked, and passes its result on.
async fn answer<T>(stream: &mut Stream, result: io::Result<T>) -> io::Result<T> {
    frame::write(stream, &result.as_ref().map(|_| ()).map_err(Failure::new)).await?;
    result
}

async fn pulse(opener: Opener) -> io::Result<()> {
    let mut stream = opener.open(&Pulse).await?;
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        stream.write_u8(0).await?;
    }
}

fn not_its_sleeper() -> io::Error {
    io::Error::other("the host started a copy of another sandbox")
}

fn out_of_order() -> io::Error {
    io::Error::other("a request came out of order")
}
