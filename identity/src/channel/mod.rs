//! The attested channel: TLS 1.3 that ends inside the guest, then evidence bound to that very session.
//!
//! The relying party calls [`connect`] and gets an [`Offer`], which cannot be written to. Only a verifier's verdict over
//! the offer's own binding turns it into a [`Channel`]. The sandbox calls [`accept`], then [`Challenge::answer`].
//!
//! Between peers, the two then change places: [`Channel::reverse`] at one end, and [`Channel::demand`] at the other.

mod binding;
mod tls;

use std::io;

use rustls::ConnectionCommon;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

pub use binding::{Binder, Binding};
pub use tls::ALPN;

use crate::{Blob, Did, Digest, SigningKey, Verdict, Verified, frame};

const EXPORTER_LABEL: &[u8] = b"EXPORTER-cloister-attestation";
/// Above a TDX quote with its collateral and event log.
const MAX_ATTESTATION: usize = 1 << 20;

/// A connection whose sandbox end has been attested.
pub struct Channel<S> {
    stream: TlsStream<S>,
    binding: Binding,
}

/// A connection whose other end has sent evidence that nobody has judged yet.
pub struct Offer<S> {
    unjudged: Channel<S>,
    evidence: Vec<Blob>,
    introduction: Option<Box<RawValue>>,
}

/// A connection whose other end waits for our evidence.
pub struct Challenge<S>(Channel<S>);

#[derive(Debug, thiserror::Error)]
#[error("the verdict is about another connection")]
pub struct WrongVerdict;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Attestation {
    evidence: Vec<Blob>,
    claim: Option<Digest>,
    introduction: Option<Box<RawValue>>,
}

/// Shakes hands as `key`, and receives the sandbox's evidence.
pub async fn connect<S: AsyncRead + AsyncWrite + Unpin>(transport: S, key: &SigningKey) -> io::Result<Offer<S>> {
    let unused_name = std::net::Ipv4Addr::UNSPECIFIED.into();
    let stream = TlsConnector::from(tls::client(key)).connect(unused_name, transport).await?;
    let (attester, binder) = session(stream.get_ref().1)?;
    Offer::receive(stream.into(), Binding { binder, attester, audience: key.did(), claim: None }).await
}

/// Shakes hands as the sandbox `key`. `claim` is the digest of the claim on it, if there is one.
pub async fn accept<S: AsyncRead + AsyncWrite + Unpin>(
    transport: S,
    key: &SigningKey,
    claim: Option<Digest>,
) -> io::Result<Challenge<S>> {
    let stream = TlsAcceptor::from(tls::server(key)).accept(transport).await?;
    let (audience, binder) = session(stream.get_ref().1)?;
    let binding = Binding { binder, attester: key.did(), audience, claim };
    Ok(Challenge(Channel { stream: stream.into(), binding }))
}

impl<S> Offer<S> {
    pub fn evidence(&self) -> &[Blob] {
        &self.evidence
    }

    /// What the evidence has to commit to, as derived at this end.
    pub fn binding(&self) -> &Binding {
        &self.unjudged.binding
    }

    /// What our own evidence will have to commit to, so that it can be made while this is judged.
    pub fn reversed_binding(&self, claim: Option<Digest>) -> Binding {
        self.unjudged.reversed_binding(claim)
    }

    /// What it says of itself, which is no more to be believed than its evidence.
    pub fn introduction<T: DeserializeOwned>(&self) -> Option<T> {
        serde_json::from_str(self.introduction.as_ref()?.get()).ok()
    }

    /// For an other end that is trusted for its key alone, and claims to be no sandbox.
    pub fn into_ordinary(self) -> Option<TlsStream<S>> {
        (self.evidence.is_empty() && self.unjudged.binding.claim.is_none()).then_some(self.unjudged.stream)
    }

    pub fn accept(self, verdict: &Verified<'_, Verdict>) -> Result<Channel<S>, WrongVerdict> {
        if verdict.report_data == self.binding().report_data() { Ok(self.unjudged) } else { Err(WrongVerdict) }
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> Offer<S> {
    /// Tells the other end why not, and hangs up.
    pub async fn refuse(mut self, why: &impl Serialize) -> io::Result<()> {
        frame::write(&mut self.unjudged.stream, why).await
    }

    async fn receive(mut stream: TlsStream<S>, binding: Binding) -> io::Result<Self> {
        let Attestation { evidence, claim, introduction } = frame::read_at_most(&mut stream, MAX_ATTESTATION).await?;
        Ok(Self { unjudged: Channel { stream, binding: Binding { claim, ..binding } }, evidence, introduction })
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> Challenge<S> {
    pub fn binding(&self) -> &Binding {
        &self.0.binding
    }

    pub async fn answer(self, evidence: Vec<Blob>) -> io::Result<Channel<S>> {
        self.send(evidence, None).await
    }

    pub async fn introduce(self, evidence: Vec<Blob>, introduction: &impl Serialize) -> io::Result<Channel<S>> {
        self.send(evidence, Some(to_raw_value(introduction)?)).await
    }

    async fn send(mut self, evidence: Vec<Blob>, introduction: Option<Box<RawValue>>) -> io::Result<Channel<S>> {
        frame::write(&mut self.0.stream, &Attestation { evidence, claim: self.0.binding.claim, introduction }).await?;
        Ok(self.0)
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> Channel<S> {
    /// Having sent our evidence, receives the other end's.
    pub async fn demand(self) -> io::Result<Offer<S>> {
        let Challenge(Self { stream, binding }) = self.reverse(None);
        Offer::receive(stream, binding).await
    }
}

impl<S> Channel<S> {
    pub fn binding(&self) -> &Binding {
        &self.binding
    }

    /// Having accepted the other end's evidence, prepares to send our own.
    pub fn reverse(self, claim: Option<Digest>) -> Challenge<S> {
        Challenge(Self { binding: self.reversed_binding(claim), ..self })
    }

    fn reversed_binding(&self, claim: Option<Digest>) -> Binding {
        let Binding { binder, attester, audience, .. } = self.binding;
        Binding { binder, attester: audience, audience: attester, claim }
    }

    pub fn stream(&mut self) -> &mut TlsStream<S> {
        &mut self.stream
    }

    pub fn into_stream(self) -> TlsStream<S> {
        self.stream
    }
}

fn session<Data>(connection: &ConnectionCommon<Data>) -> io::Result<(Did, Binder)> {
    let peer = tls::peer(connection).map_err(io::Error::other)?;
    let binder = connection.export_keying_material([0; 32], EXPORTER_LABEL, None).map_err(io::Error::other)?;
    Ok((peer, Binder(binder)))
}

#[cfg(test)]
mod tests;
