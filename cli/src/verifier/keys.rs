//! `cloister key`.

use std::fs;

use anyhow::{Context, Result};
use cloister_identity::{Did, keyfile};
use cloister_verifier::api::{ListKeys, RevokeKey};

use super::Desk;
use crate::{owner, places};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Let this home's key claim sandboxes
    Enrol,
    /// Show every key that has been enrolled
    List,
    /// Replace this home's key with a new one. Runs under way go on
    Rotate,
    /// End a key for good. Its runs get no further lease
    Revoke { key: Did },
}

impl Command {
    pub(super) async fn run(self, desk: &Desk) -> Result<()> {
        let path = owner::key_file(&places::home()?);
        match self {
            Self::Enrol => {
                let key = keyfile::signing_key(&path)?;
                desk.client.enrol(&key, None).await?;
                desk.print(&key.did(), [key.did().to_string()])
            }
            Self::List => {
                desk.list(&ListKeys {}, |it| match (it.revoked, it.retired) {
                    (Some(time), _) => format!("{}  revoked {time}", it.key),
                    (None, Some(time)) => format!("{}  retired {time}", it.key),
                    (None, None) => format!("{}  enrolled {}", it.key, it.enrolled),
                })
                .await
            }
            Self::Rotate => {
                // The new key is on disk before the verifier hears of it, so a rotation that is cut short can be redone.
                let next = path.with_added_extension("next");
                let (old, new) = (keyfile::signing_key(&path)?.did(), keyfile::signing_key(&next)?);
                desk.client.enrol(&new, Some(old)).await?;
                let kept = path.with_added_extension(hex::encode(&old.public_key()[..6]));
                let replaced = fs::copy(&path, &kept).and_then(|_| fs::rename(&next, &path));
                replaced.with_context(|| format!("cannot replace {}; mend that, and rotate again", path.display()))?;
                eprintln!("The old key is in {}. Enrol the new one with any other verifier you use.", kept.display());
                desk.print(&new.did(), [new.did().to_string()])
            }
            Self::Revoke { key } => desk.tell(&RevokeKey { key }, "Revoked the key.").await,
        }
    }
}
