//! What the pipeline adds for a party that is a peer: an envelope or a signature on the way out, and the envelope's label
//! on the way back.

use cloister_protocol::envelope::{self, Envelope};
use cloister_protocol::record::Source;
use http::request::Parts;
use http::{HeaderMap, HeaderValue, StatusCode};

use super::answers::Stopped;
use super::pipeline::Routed;
use super::{Gateway, headers};
use crate::flow::Permit;

impl Gateway {
    pub(super) fn address_peer(
        &self,
        routed: &Routed<'_>,
        permit: &Permit,
        head: &mut Parts,
        body: &[u8],
    ) -> Result<(), Stopped> {
        let (Some(peer), society) = (routed.peer, &self.services.society) else { return Ok(()) };
        headers::strip_own(&mut head.headers);
        if !peer.attested {
            return society.sign(head, routed.party.url.origin(), body).map_err(Stopped::bad_gateway);
        }
        let mut envelope = society.envelope(permit.label(), routed.name);
        (envelope.caller, envelope.hops) = self.flow.caller_and_hops();
        let text =
            envelope.to_header().map_err(|why| Stopped::Failed(StatusCode::PAYLOAD_TOO_LARGE, why.to_string()))?;
        headers::set(&mut head.headers, envelope::HEADER, text);
        Ok(())
    }

    pub(super) fn open_envelope(&self, routed: &Routed<'_>, reply: &mut HeaderMap) -> Result<(), Stopped> {
        let Some(peer) = routed.peer.filter(|peer| peer.attested) else { return Ok(()) };
        let envelope = Envelope::from_header(reply.get(envelope::HEADER).map_or(&[][..], HeaderValue::as_bytes));
        headers::strip_own(reply);
        let label = envelope.and_then(|envelope| self.services.society.open(&envelope, routed.name, peer));
        let label = label.map_err(|why| Stopped::bad_gateway(format_args!("{}: {why}", routed.name)))?;
        Ok(self.flow.receive(&label, Source::Peer(routed.name.clone()))?)
    }
}
