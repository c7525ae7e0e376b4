use std::io;

use cloister_attestation::Rejection;
use cloister_identity::Did;
use cloister_identity::keyfile::KeyFileError;
use cloister_ledger::Breach;
use cloister_protocol::workload::BadClaim;

use crate::collateral::Problem;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("the sandbox's evidence was refused ({code}): {0}", code = .0.code())]
    Evidence(#[from] Rejection),
    #[error("the sandbox's evidence was refused ({code}): {0}. Also, {1}", code = .0.code())]
    Unendorsed(Rejection, Box<Problem>),
    #[error("the sandbox's claim was refused: {0}")]
    Claim(#[from] BadClaim),
    #[error("the sandbox's evidence does not bind this owner's claim for this verifier")]
    UnboundClaim,
    #[error("this sandbox's claim has been used; a new run needs a new sandbox")]
    ClaimUsed,
    #[error("the sandbox broke the rules of its log: {0}")]
    Record(#[from] Breach),
    #[error("the key {0} is not enrolled with this verifier; ask its administrator to enrol it")]
    NotEnrolled(Did),
    #[error("the key {0} is enrolled for another owner; use a key of your own")]
    KeyTaken(Did),
    #[error("the ledger has no run in the sandbox {0}; `cloister audit verify` lists the runs")]
    UnknownRun(Did),
    #[error("the ledger is empty; it gets its first entries from `cloister run`")]
    EmptyLedger,
    #[error("the verifier lost its connection to the sandbox: {0}")]
    Channel(#[from] io::Error),
    #[error(transparent)]
    Key(#[from] KeyFileError),
    #[error("the verifier's database failed: {0}; check its disk's free space and permissions")]
    Database(String),
    #[error("the verifier's database has format version {0}; upgrade Cloister to open it")]
    NewerDatabase(u32),
    #[error("the ledger is not as this verifier signed it; restore the database and its key from one backup")]
    Tampered,
    #[error("cannot write the bundle: {0}")]
    Export(io::Error),
}

impl Error {
    /// The code under which a sandbox that was turned away is logged.
    pub(crate) fn refusal_code(&self) -> Option<&'static str> {
        match self {
            Self::Evidence(rejection) | Self::Unendorsed(rejection, _) => Some(rejection.code()),
            Self::Claim(_) | Self::UnboundClaim => Some("bad_claim"),
            Self::ClaimUsed => Some("claim_used"),
            _ => None,
        }
    }
}

impl From<rusqlite::Error> for Error {
    fn from(cause: rusqlite::Error) -> Self {
        Self::Database(cause.to_string())
    }
}
