//! Gives a benchmark a long history without the hours of runs that would make one. No release has this.

use cloister_identity::Signed;
use cloister_ledger::Event;
use cloister_policies::{Label, Party};
use cloister_protocol::record::Record;

use super::{history, ledger};
use crate::verifier::now;
use crate::{Error, Verifier};

impl Verifier {
    /// Logs leases that no admitted sandbox opened, and has `party` remember their labels, in one transaction.
    #[doc(hidden)]
    pub async fn backfill(&self, owner: &str, party: Party, leases: Vec<(Signed<Record>, Label)>) -> Result<(), Error> {
        let (signer, key, owner) = (self.key.clone(), self.master_key.clone(), owner.to_owned());
        let written = self.store.write(move |database| {
            leases.iter().try_for_each(|(_, label)| history::tell(database, &key, &owner, &party, label))?;
            let events = leases.into_iter().map(|(record, _)| Event::Record(record)).collect();
            ledger::append(database, &signer, &owner, events, now())
        });
        written.await
    }
}
