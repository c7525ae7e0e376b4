//! Mutual attestation, from either end. No byte of HTTP moves before both have accepted.

use std::io;
use std::time::{Duration, Instant};

use cloister_identity::channel::{self, Binder, Challenge, Channel, Offer};
use cloister_identity::{Blob, frame};
use cloister_policies::{Origin, PartyName};
use cloister_protocol::limits::Pace;
use cloister_protocol::peer::{self, Introduction, Meeting, Met, Rebuff};
use cloister_protocol::verifier::{Granted, Request};
use tokio_rustls::TlsStream;

use super::{Bond, Caller, Society};
use crate::host::Duplex;
use crate::step::Step;

/// The verifier keeps all evidence that it judges, so each peer's is paced: 20 a second, and far fewer that fail.
const APPRAISAL: Duration = Duration::from_millis(50);
const REFUSAL: Duration = Duration::from_secs(3);
const BURST: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Appraisals(Pace);

/// A caller that was given nothing, with the peer that it claimed to be.
pub type TurnedAway = (Option<PartyName>, Rebuff);

impl Society {
    /// A peer that is refused, or refuses us, is an error that holds a [`Rebuff`].
    pub async fn call(&self, name: &PartyName, origin: &Origin) -> io::Result<(impl Duplex + use<>, Bond)> {
        let transport = self.sandbox.host.dial(origin).await.step("connect")?;
        let rebuffed = |rebuff: Rebuff| {
            self.log_rebuff(Some(name), &rebuff.code);
            io::Error::other(rebuff)
        };
        let offer =
            channel::connect(transport, &self.sandbox.key).await.map_err(|_| rebuffed(Rebuff::not_attested()))?;
        // The verifier's words can quote the evidence, which nobody vouches for.
        let unquoted = |Rebuff { code, .. }| rebuffed(Rebuff::new(&code, "it was not accepted as this peer"));
        let claim = Some(self.papers.claim.digest());
        let evidence = self.sandbox.evidence(offer.reversed_binding(claim).report_data());
        let (met, evidence) = tokio::join!(self.judge(name, &offer), evidence);
        let met = met?.map_err(unquoted)?;
        let mut channel = self.introduce(self.accept_offer(offer, &met)?.reverse(claim), evidence?).await?;
        peer::await_welcome(&mut channel).await?.map_err(rebuffed)?;
        Ok((channel.into_stream(), Bond::new(met.names, &self.terms)))
    }

    pub async fn answer<S: Duplex>(
        &self,
        transport: S,
    ) -> io::Result<Result<(TlsStream<S>, Binder, Caller), TurnedAway>> {
        let challenge = channel::accept(transport, &self.sandbox.key, Some(self.papers.claim.digest())).await?;
        let evidence = self.sandbox.evidence(challenge.binding().report_data()).await?;
        let offer = self.introduce(challenge, evidence).await?.demand().await?;
        let binding = *offer.binding();
        let (name, met) = match self.identify(&offer) {
            Ok((name, true)) => (Some(name), self.judge(name, &offer).await?.map(Some)),
            Ok((name, false)) => (Some(name), self.check_ordinary(name).map(|()| None)),
            Err((name, rebuff)) => (name, Err(rebuff)),
        };
        let (name, met) = match (name, met) {
            (Some(name), Ok(met)) => (name.clone(), met),
            (name, met) => {
                let rebuff = met.err().unwrap_or_else(unknown);
                // Its code is all that a stranger is told.
                let _ = offer.refuse(&Err::<(), _>(Rebuff::new(&rebuff.code, ""))).await;
                return Ok(Err((name.cloned(), rebuff)));
            }
        };
        let did = binding.attester.to_string();
        let (mut stream, agent, names) = match met {
            Some(met) => (self.accept_offer(offer, &met)?.into_stream(), Some(met.agent), met.names),
            None => (offer.into_ordinary().ok_or(io::ErrorKind::InvalidData)?, None, vec![did.clone()]),
        };
        frame::write(&mut stream, &Ok::<(), Rebuff>(())).await?;
        Ok(Ok((stream, binding.binder, Caller { name, did, agent, bond: Bond::new(names, &self.terms) })))
    }

    /// Which peer a caller says that it is, and whether that one is attested. It gets no second try as another.
    fn identify<S>(&self, offer: &Offer<S>) -> Result<(&PartyName, bool), (Option<&PartyName>, Rebuff)> {
        let (peers, binding) = (self.terms.policy.peers(), offer.binding());
        let Some(introduction) = offer.introduction::<Introduction>() else {
            let key = binding.attester.to_string();
            let found = peers.iter().filter(|(_, peer)| peer.owner == key).min_by_key(|(_, peer)| peer.attested);
            return match found.ok_or_else(|| (None, unknown()))? {
                (name, peer) if peer.attested => Err((Some(name), Rebuff::not_attested())),
                (name, _) => Ok((name, false)),
            };
        };
        introduction.check_channel(binding).map_err(|rebuff| (None, rebuff))?;
        let owner = introduction.claim.alleged_signer().to_string();
        let theirs = peers.iter().filter(|(_, peer)| peer.attested && peer.owner == owner);
        // The comparison checks a signature, so it is made only where one owner has several peers.
        let fits = |peer| introduction.check(binding, peer).is_ok();
        let found = theirs.reduce(|best, next| if !fits(best.1) && fits(next.1) { next } else { best });
        let no_owner = || (None, Rebuff::new("wrong_owner", "no attested peer has its owner"));
        Ok((found.ok_or_else(no_owner)?.0, true))
    }

    async fn judge<S>(&self, name: &PartyName, offer: &Offer<S>) -> io::Result<Result<Box<Met>, Rebuff>> {
        let (binding, peer) = (*offer.binding(), self.terms.policy.attested_peer(name));
        let Some((peer, introduction)) = peer.zip(offer.introduction::<Introduction>()) else {
            return Ok(Err(Rebuff::not_attested()));
        };
        if let Err(rebuff) = introduction.check(&binding, peer) {
            return Ok(Err(rebuff));
        }
        let meeting = Meeting { name: name.clone(), binding, evidence: offer.evidence().to_vec(), introduction };
        let (mut turn, journal) = (self.appraisals[name].clone().lock_owned().await, self.terms.journal.clone());
        if !turn.0.charge(APPRAISAL, BURST, Instant::now()) {
            return Ok(Err(Rebuff::new("too_many_handshakes", "it has been judged too often; wait a minute")));
        }
        // Its turn lasts until the verifier has answered, even if the caller has gone by then.
        let judged = tokio::spawn(async move {
            let answer = journal.call(Request::Meet(meeting.into())).await;
            if matches!(answer, Ok(Granted::Met(Err(_)))) {
                turn.0.charge(REFUSAL, 2 * BURST, Instant::now());
            }
            answer
        });
        match judged.await?.map_err(io::Error::other)? {
            Granted::Met(judged) => Ok(judged),
            _ => Err(io::Error::other("the verifier gave no verdict")),
        }
    }

    fn accept_offer<S>(&self, offer: Offer<S>, met: &Met) -> io::Result<Channel<S>> {
        offer.accept(&met.verdict.verify(&self.papers.verifier).map_err(io::Error::other)?).map_err(io::Error::other)
    }

    async fn introduce<S: Duplex>(&self, challenge: Challenge<S>, evidence: Vec<Blob>) -> io::Result<Channel<S>> {
        let said = *challenge.binding();
        let (claim, credentials) = (self.papers.claim.clone(), self.papers.credentials.clone());
        challenge.introduce(evidence, &Introduction { said, claim, attestation: self.attestation(), credentials }).await
    }
}

fn unknown() -> Rebuff {
    Rebuff::new("unknown_peer", "no peer has its key")
}
