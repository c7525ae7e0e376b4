//! One owner's visit: claim, release, run.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use cloister_identity::channel::Channel;
use cloister_identity::{Hashed, Verdict, frame};
use cloister_protocol::Failure;
use cloister_protocol::mux::{self, End, Incoming, Opener, Stream};
use cloister_protocol::owner::{Event, Limits, MAX_STREAMS, Pulse, Request};
use cloister_protocol::verifier::Release;
use cloister_protocol::workload::{Claimed, Code};
use tokio::io::AsyncWriteExt;

use crate::broker::Broker;
use crate::clock::Clock;
use crate::compartment::Scratch;
use crate::flow::Journal;
use crate::output::ToOwner;
use crate::run::Run;
use crate::sandbox::{Sandbox, Tenancy};
use crate::tasks::AbortOnDrop;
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
    let scratch = receive_code(claimed, &code, limits, &mut code_stream).await;
    let scratch = answer(&mut code_stream, scratch).await?;

    let (Request::Verifier, stream) = next(incoming).await? else { return Err(out_of_order()) };
    let channel = sandbox.attest(stream).await?;
    let binding = *channel.binding();
    if binding.audience != tenancy.claim.verifier {
        return Err(io::Error::other("this is not the verifier that the claim names"));
    }
    let mut verifier = channel.into_stream();
    frame::write(&mut verifier, claimed).await?;
    let release = frame::read::<Result<Release, Failure>>(&mut verifier).await?.map_err(io::Error::other)?;
    let Verdict { issued: now, assurance, .. } =
        Verdict::clone(&*release.verdict.verify(&binding.audience).map_err(io::Error::other)?);
    if sandbox.is_vm() {
        vm::set_clock(now)?;
    }
    let clock = Arc::new(Clock::new(now));
    let Release { secrets, pseudonym_key: pseudonyms, standing, collections, credential: attestation, .. } = release;
    let broker = Broker::new(secrets);
    let rotated = Box::new({
        let broker = broker.clone();
        move |secrets| broker.rotate(secrets)
    });
    let journal = Journal::new(verifier, sandbox.key.clone(), claimed.claim.digest(), standing, clock.clone(), rotated);

    let Ok((Request::Run(task), stream)) = next(incoming).await else {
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
    let outcome = run.execute(*task, from_owner, incoming).await;
    let sealed = journal.seal().await;
    to_owner.send(&Event::End(outcome.and_then(|outcome| sealed.map(|()| outcome))), &[]).await
}

async fn receive_code(
    claimed: &Claimed,
    code: &Hashed<Code>,
    limits: Limits,
    bytes: &mut Stream,
) -> io::Result<Scratch> {
    if code.digest() != claimed.workload.code {
        return Err(io::Error::other("the code is not the workload's"));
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

fn out_of_order() -> io::Error {
    io::Error::other("a request came out of order")
}
