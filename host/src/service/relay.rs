//! Answers what a guest asks of its host: connections, and simulated evidence.

use std::io;
use std::sync::Arc;

use cloister_attestation::Measurement;
use cloister_attestation::simulate::Launch;
use cloister_identity::{Blob, ReportData, frame};
use cloister_protocol::Failure;
use cloister_protocol::link::{MAX_PURPOSE, ToHost};
use cloister_protocol::mux::{Incoming, Stream};
use tokio::io::{AsyncRead, AsyncWrite, BufReader};
use tokio::task::JoinSet;

use super::Service;

const BUFFER: usize = 64 << 10;
/// Above what a supervisor's own limits allow, so only a broken guest meets it.
const MAX_REQUESTS: usize = 384;

/// Returns when the link has closed. Dropping it closes every connection that the guest had.
pub async fn serve(mut guest: Incoming, service: Arc<Service>, simulated: Option<Measurement>) {
    let mut requests = JoinSet::new();
    while let Ok(stream) = guest.next().await {
        while requests.try_join_next().is_some() {}
        if requests.len() < MAX_REQUESTS {
            requests.spawn(answer(stream, service.clone(), simulated));
        }
    }
}

pub async fn copy(from: &mut (impl AsyncRead + Unpin), to: &mut (impl AsyncWrite + Unpin)) -> io::Result<u64> {
    tokio::io::copy_buf(&mut BufReader::with_capacity(BUFFER, from), to).await
}

async fn answer(mut guest: Stream, service: Arc<Service>, simulated: Option<Measurement>) -> io::Result<()> {
    match frame::read_at_most(&mut guest, MAX_PURPOSE).await? {
        ToHost::Simulate(report_data) => frame::write(&mut guest, &evidence(&service, simulated, report_data)).await,
        ToHost::Dial { host, port } => {
            let dialled = service.egress.dial(&host, port).await;
            frame::write(&mut guest, &dialled.as_ref().map(|_| ())).await?;
            let ((mut from_party, mut to_party), (mut from_guest, mut to_guest)) =
                (dialled.map_err(io::Error::other)?.into_split(), tokio::io::split(guest));
            let upload = async {
                // A party may answer and close before it has read all; its answer must still get through.
                if copy(&mut from_guest, &mut to_party).await.is_err() {
                    std::future::pending().await
                }
            };
            tokio::select! {
                () = upload => Ok(()),
                result = copy(&mut from_party, &mut to_guest) => result.map(drop),
            }
        }
    }
}

fn evidence(service: &Service, simulated: Option<Measurement>, report_data: ReportData) -> Result<Vec<Blob>, Failure> {
    let (processor, measurement) = service
        .config
        .simulator
        .as_ref()
        .zip(simulated)
        .ok_or_else(|| Failure::new("this sandbox is not simulated"))?;
    let parts = processor.attest(&Launch::new(measurement), &report_data.0).map_err(Failure::new)?;
    Ok(parts.into_iter().map(Blob).collect())
}
