//! What the verifier does for a run that has peers: it renews the run's credential, judges those peers, and says which
//! have been revoked.

use std::collections::BTreeSet;

use cloister_attestation::{Measurement, Timestamp};
use cloister_identity::credential::{Attestation, Credential};
use cloister_identity::{Did, SigningKey};
use cloister_ledger::Breach;
use cloister_protocol::peer::Meeting;
use cloister_protocol::verifier::Granted;

use crate::Error;
use crate::conversation::Conversation;
use crate::peers::Demands;
use crate::verifier::now;

/// How long other owners go on accepting a sandbox that its own verifier has lost sight of.
const CREDENTIAL_SECONDS: u64 = 300;
const RENEW_AFTER_SECONDS: u64 = 60;

pub(crate) struct Society {
    attestation: Attestation,
    issued: u64,
    demands: Demands,
    images_met: BTreeSet<Measurement>,
    /// As the sandbox was last told.
    revoked: BTreeSet<String>,
}

impl Society {
    pub fn new(attestation: Attestation, demands: Demands) -> Self {
        Self { attestation, issued: 0, demands, images_met: BTreeSet::new(), revoked: BTreeSet::new() }
    }

    pub fn issue(&mut self, key: &SigningKey, sandbox: &Did, now: Timestamp) -> Credential {
        self.issued = now.unix();
        self.attestation.issue(key, sandbox, self.issued, self.issued + CREDENTIAL_SECONDS)
    }

    fn renew(&mut self, key: &SigningKey, sandbox: &Did, now: Timestamp) -> Option<Credential> {
        (now.unix().abs_diff(self.issued) >= RENEW_AFTER_SECONDS).then(|| self.issue(key, sandbox, now))
    }
}

impl Conversation {
    pub(crate) async fn renew(&mut self) -> Result<Option<Granted>, Error> {
        self.verifier.store.check_mandate(self.mandate.clone()).await?;
        Ok(self.society.renew(&self.verifier.key, &self.sandbox, now()).map(Granted::Renewed))
    }

    pub(crate) async fn meet(&mut self, meeting: Meeting) -> Result<Granted, Error> {
        let peer = self.run.policy().attested_peer(&meeting.name).filter(|_| meeting.binding.audience == self.sandbox);
        let (peer, owner) = (peer.ok_or(Breach::Undeclared)?, &self.mandate.owner);
        self.verifier.store.check_mandate(self.mandate.clone()).await?;
        let judged = self.verifier.meet(owner, peer, &self.society.demands, meeting).await?;
        self.society.images_met.extend(judged.as_ref().map(|(_, reported)| *reported));
        Ok(Granted::Met(judged.map(|(met, _)| met.into())))
    }

    /// `None` if they have not changed.
    pub(crate) async fn revocations(&mut self) -> Result<Option<BTreeSet<String>>, Error> {
        if self.run.policy().peers().is_empty() {
            return Ok(None);
        }
        let Society { images_met, revoked: told, .. } = &mut self.society;
        let revoked = self.verifier.store.revoked_agents(self.mandate.owner.clone(), images_met.clone()).await?;
        Ok((std::mem::replace(told, revoked.clone()) != revoked).then_some(revoked))
    }
}

#[cfg(test)]
mod tests {
    use cloister_identity::Digest;

    use super::*;

    #[test]
    fn a_credential_is_short_lived_and_renewed_well_before_it_ends() {
        let (key, sandbox) = (SigningKey::generate(), SigningKey::generate().did());
        let (measurement, assurance) = ("snp:00".to_owned(), "simulated".to_owned());
        let attestation =
            Attestation { owner: key.did(), workload: Digest::of(b""), measurement, tcb: 1.into(), assurance };
        let mut society = Society::new(attestation, Demands { appraisal: Default::default(), simulate: true });
        let holds = |credential: &Credential, at| Attestation::verify(credential, &key.did(), &sandbox, at).is_ok();

        let first = society.issue(&key, &sandbox, Timestamp::from_unix(1000));
        assert!(holds(&first, 1299) && !holds(&first, 1301));
        assert!(society.renew(&key, &sandbox, Timestamp::from_unix(1059)).is_none());
        assert!(holds(&society.renew(&key, &sandbox, Timestamp::from_unix(1060)).unwrap(), 1359));
    }
}
