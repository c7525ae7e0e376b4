//! Why a credential or a presentation was refused.

use crate::{jcs, rfc3339};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Invalid {
    #[error("the credential or presentation is malformed: {0}")]
    Malformed(String),
    #[error("the credential or presentation uses what is not supported: {0}")]
    Unsupported(&'static str),
    #[error("the signature does not hold: {0}")]
    Forged(&'static str),
    #[error("the credential was not issued by {expected}")]
    WrongIssuer { expected: String },
    #[error("the credential is not about {expected}")]
    WrongSubject { expected: String },
    #[error("the credential is not a {expected}")]
    WrongType { expected: &'static str },
    #[error("the credential is valid from {}, and it is {}; check both clocks", time(.from), time(.now))]
    NotYetValid { from: u64, now: u64 },
    #[error("the credential or presentation expired at {}, and it is {}; ask for a new one", time(.until), time(.now))]
    Expired { until: u64, now: u64 },
    #[error("the credential's issuer has revoked it")]
    Revoked,
    #[error("the credential's issuer has suspended it")]
    Suspended,
    #[error("the credential can be revoked, and its status list {list:?} was not given")]
    StatusUnchecked { list: String },
    #[error("the status list {list:?} cannot be used: {cause}")]
    BadStatusList { list: String, cause: Box<Self> },
    #[error("a delegation can only narrow, and this one {0}")]
    Widened(&'static str),
    #[error("a delegation does not follow the credential that it was made from; give the whole chain, in order")]
    BrokenChain,
    #[error("a chain has 1 to {most} credentials, and this one has {0}", most = super::Agent::MAX_CHAIN)]
    ChainLength(usize),
    #[error("the presentation was not made by {expected}")]
    WrongHolder { expected: String },
    #[error("the presentation answers another challenge; ask for a new one")]
    WrongChallenge,
    #[error("the presentation was made for another domain")]
    WrongDomain,
}

impl Invalid {
    /// Stable, for scripts and the ledger.
    pub fn code(&self) -> &'static str {
        match self {
            Self::Malformed(_) => "credential_malformed",
            Self::Unsupported(_) => "credential_unsupported",
            Self::Forged(_) => "credential_forged",
            Self::WrongIssuer { .. } => "credential_wrong_issuer",
            Self::WrongSubject { .. } => "credential_wrong_subject",
            Self::WrongType { .. } => "credential_wrong_type",
            Self::NotYetValid { .. } => "credential_not_yet_valid",
            Self::Expired { .. } => "credential_expired",
            Self::Revoked => "credential_revoked",
            Self::Suspended => "credential_suspended",
            Self::StatusUnchecked { .. } => "credential_status_unchecked",
            Self::BadStatusList { .. } => "credential_bad_status_list",
            Self::Widened(_) => "credential_widened",
            Self::BrokenChain => "credential_broken_chain",
            Self::ChainLength(_) => "credential_chain_length",
            Self::WrongHolder { .. } => "presentation_wrong_holder",
            Self::WrongChallenge => "presentation_wrong_challenge",
            Self::WrongDomain => "presentation_wrong_domain",
        }
    }

    pub(super) fn malformed(fault: impl ToString) -> Self {
        Self::Malformed(fault.to_string())
    }
}

impl From<jcs::InvalidJson> for Invalid {
    fn from(fault: jcs::InvalidJson) -> Self {
        Self::malformed(fault)
    }
}

fn time(seconds: &u64) -> String {
    rfc3339::format(*seconds)
}
