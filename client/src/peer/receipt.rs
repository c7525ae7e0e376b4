//! Proof that an agent took some data, and under which grants.

use cloister_identity::{Did, Digest, Signed};
use cloister_protocol::peer::Receipt;
use cloister_protocol::workload::Claim;
use serde::{Deserialize, Serialize};

/// One line of a file of receipts.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct KeptReceipt {
    pub receipt: Signed<Receipt>,
    /// Ties the sandbox that signed the receipt to its owner and workload.
    pub claim: Signed<Claim>,
    /// As it was sent, with the signed grants.
    pub envelope: String,
}

impl KeptReceipt {
    /// The receipt, the owner whose sandbox signed it, and that sandbox's claim. `None` if any part has been changed.
    pub fn verify(&self) -> Option<(Receipt, Did, Claim)> {
        let owner = self.claim.alleged_signer();
        let claim = self.claim.verify(&owner).ok()?;
        let receipt = self.receipt.verify(&claim.sandbox).ok()?;
        (receipt.envelope == Digest::of(self.envelope.as_bytes()))
            .then(|| (Receipt::clone(&receipt), owner, Claim::clone(&claim)))
    }
}
