//! A channel to an attested agent, from an owner who shows only their key.

use std::time::Duration;

use cloister_attestation::Policy;
use cloister_identity::Signed;
use cloister_identity::channel::{self, Binding};
use cloister_policies::{Origin, PartyName, Peer};
use cloister_protocol::peer::{self, Introduction, Meeting, Rebuff};
use cloister_protocol::workload::Claim;
use cloister_verifier::api::{MeetPeer, MetPeer};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsStream;

use crate::error::printable;
use crate::{Error, Owner};

const PATIENCE: Duration = Duration::from_secs(90);

/// Both ends have accepted, and HTTP/1.1 may start.
#[non_exhaustive]
pub struct Line {
    pub stream: TlsStream<TcpStream>,
    pub binding: Binding,
    pub claim: Signed<Claim>,
    pub met: MetPeer,
}

impl Owner {
    /// `simulate` trusts the simulator roots that the peer's table names.
    pub async fn call_peer(
        &self,
        (name, peer, origin): (&PartyName, &Peer, &Origin),
        appraisal: &Policy,
        simulate: bool,
    ) -> Result<Line, Error> {
        let unreachable =
            |cause: std::io::Error| Error::PeerUnreachable(origin.to_string(), printable(&cause.to_string()));
        let handshake = async {
            let transport = TcpStream::connect((origin.host(), origin.port())).await.map_err(unreachable)?;
            transport.set_nodelay(true).map_err(unreachable)?;
            let offer = channel::connect(transport, &self.key).await.map_err(|_| Rebuff::not_attested())?;
            let introduction: Introduction = offer.introduction().ok_or_else(Rebuff::not_attested)?;
            let (binding, claim) = (*offer.binding(), introduction.claim.clone());
            let meeting = Meeting { name: name.clone(), binding, evidence: offer.evidence().to_vec(), introduction };
            let call = MeetPeer { peer: peer.clone(), meeting, appraisal: appraisal.clone(), simulate };
            let met = self.verifier.call(&call).await?;
            let verdict = met.met.verdict.verify(&self.verifier_did).map_err(|_| Error::Verdict)?;
            let channel = offer.accept(&verdict).map_err(|_| Error::Verdict)?;
            let mut channel = channel.reverse(None).answer(Vec::new()).await.map_err(unreachable)?;
            peer::await_welcome(&mut channel).await.map_err(unreachable)??;
            Ok(Line { stream: channel.into_stream(), binding, claim, met })
        };
        timeout(PATIENCE, handshake).await.map_err(|late| unreachable(late.into()))?
    }
}
