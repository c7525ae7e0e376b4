//! `cloister token`.

use anyhow::Result;
use cloister_attestation::Timestamp;
use cloister_verifier::api::{CreateToken, ListTokens, RevokeToken, Role};

use super::Desk;
use crate::values::{expiry, when};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a token and print it, this once. An owner's first is made on the verifier's machine, with --owner
    Create {
        /// owner, approver or auditor
        #[arg(long, default_value = "owner")]
        role: Role,
        /// Whom or what it is for
        #[arg(long, value_name = "TEXT")]
        note: Option<String>,
        /// Such as 90d or 2027-01-31
        #[arg(long, value_name = "WHEN", value_parser = when)]
        expires: Option<Timestamp>,
    },
    /// Show each token's id, role and note
    List,
    /// End a token at once
    Revoke { id: String },
}

impl Command {
    pub(super) async fn run(self, desk: &Desk) -> Result<()> {
        match self {
            Self::Create { role, note, expires } => {
                let call = CreateToken { role, note: note.unwrap_or_default(), expires };
                desk.ask(&call, |new| [new.token.clone()]).await.map(drop)
            }
            Self::List => {
                desk.list(&ListTokens {}, |it| format!("{}  {:8}  {}  {}", it.id, it.role, expiry(it.expires), it.note))
                    .await
            }
            Self::Revoke { id } => desk.tell(&RevokeToken { id }, "Revoked the token.").await,
        }
    }
}
