//! Answers what a guest asks of its host: connections, and simulated evidence.

use std::io;
use std::pin::pin;
use std::sync::Arc;

use cloister_attestation::Measurement;
use cloister_attestation::simulate::Launch;
use cloister_identity::{Blob, ReportData, frame};
use cloister_protocol::Failure;
use cloister_protocol::link::{MAX_PURPOSE, ToHost};
use cloister_protocol::mux::{Incoming, Stream};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::task::JoinSet;

use super::meter::{Direction, Meter};
use super::{Config, Egress};

const BUFFER: usize = 64 << 10;
/// Above what a supervisor's own limits allow, so only a broken guest meets it.
const MAX_REQUESTS: usize = 384;

/// What one guest's requests are answered from.
pub struct Relay {
    pub config: Arc<Config>,
    pub egress: Egress,
    pub simulated: Option<Measurement>,
    pub meter: Meter,
}

impl Relay {
    /// Returns when the link has closed. Dropping it closes every connection that the guest had.
    pub async fn serve(self: &Arc<Self>, mut guest: Incoming) {
        let mut requests = JoinSet::new();
        while let Ok(stream) = guest.next().await {
            while requests.try_join_next().is_some() {}
            if requests.len() < MAX_REQUESTS {
                requests.spawn(self.clone().answer(stream));
            }
        }
    }

    /// Copies both ways until one side has no more to say.
    pub async fn join(&self, guest: Stream, other: impl AsyncRead + AsyncWrite, [inward, outward]: [Direction; 2]) {
        let ((from_other, to_other), (from_guest, to_guest)) = (tokio::io::split(other), tokio::io::split(guest));
        // Neither end half-closes, so the first to leave ends it, even if the other has hung.
        let mut inward = pin!(self.copy(from_other, to_guest, inward));
        let mut outward = pin!(self.copy(from_guest, to_other, outward));
        // One may answer and close before it has read all, so a failed write lets the other direction finish.
        let _ = tokio::select! {
            written = &mut inward => if written.is_err() { outward.await } else { written },
            written = &mut outward => if written.is_err() { inward.await } else { written },
        };
    }

    /// Fails only if a write does.
    async fn copy(
        &self,
        mut from: impl AsyncRead + Unpin,
        mut to: impl AsyncWrite + Unpin,
        direction: Direction,
    ) -> io::Result<()> {
        let mut buffer = Vec::with_capacity(BUFFER);
        while let Ok(count @ 1..) = from.read_buf(&mut buffer).await {
            self.meter.count(direction, count);
            to.write_all(&buffer).await?;
            to.flush().await?;
            buffer.clear();
        }
        Ok(())
    }

    async fn answer(self: Arc<Self>, mut guest: Stream) -> io::Result<()> {
        match frame::read_at_most(&mut guest, MAX_PURPOSE).await? {
            ToHost::Simulate(report_data) => frame::write(&mut guest, &self.evidence(report_data)).await,
            ToHost::Dial { host, port } => {
                let dialled = self.egress.dial(&host, port).await;
                frame::write(&mut guest, &dialled.as_ref().map(|_| ())).await?;
                let party = dialled.map_err(io::Error::other)?;
                self.join(guest, party, [|it| &mut it.bytes_from_parties, |it| &mut it.bytes_to_parties]).await;
                Ok(())
            }
        }
    }

    fn evidence(&self, report_data: ReportData) -> Result<Vec<Blob>, Failure> {
        let simulated = self.config.simulator.as_ref().zip(self.simulated);
        let (processor, measurement) = simulated.ok_or_else(|| Failure::new("this sandbox is not simulated"))?;
        let parts = processor.attest(&Launch::new(measurement), &report_data.0).map_err(Failure::new)?;
        Ok(parts.into_iter().map(Blob).collect())
    }
}
