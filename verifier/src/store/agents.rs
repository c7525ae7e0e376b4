//! The agents that each owner has cut off: their own, and other people's.

use std::collections::BTreeSet;

use cloister_attestation::{Measurement, Timestamp};
use cloister_ledger::Event;
use cloister_protocol::peer::Rebuff;
use rusqlite::Connection;

use super::{Store, at_most, execute, ledger, references, select};
use crate::Error;

impl Store {
    /// Doing it again changes nothing.
    pub async fn revoke_agent(&self, owner: String, name: String, time: Timestamp) -> Result<(), Error> {
        let signer = self.key.clone();
        self.write(move |database| {
            if execute(database, "INSERT INTO revoked_agents VALUES (?, ?) ON CONFLICT DO NOTHING", [&owner, &name])?
                == 0
            {
                return Ok(());
            }
            at_most(revoked(database, &owner)?.len(), "revoked agents")?;
            ledger::append(database, &signer, &owner, vec![Event::AgentRevoked(name)], time)
        })
        .await
    }

    pub async fn reinstate_agent(&self, owner: String, name: String, time: Timestamp) -> Result<(), Error> {
        let signer = self.key.clone();
        self.write(move |database| {
            if execute(database, "DELETE FROM revoked_agents WHERE owner = ? AND name = ?", [&owner, &name])? == 0 {
                return Err(Error::NotRevoked);
            }
            ledger::append(database, &signer, &owner, vec![Event::AgentReinstated(name)], time)
        })
        .await
    }

    /// With those of `images` that have been revoked.
    pub async fn revoked_agents(
        &self,
        owner: String,
        images: BTreeSet<Measurement>,
    ) -> Result<BTreeSet<String>, Error> {
        self.call(move |database| {
            let mut names = revoked(database, &owner)?;
            for image in images {
                names.extend(references::revoked(database, &owner, &image)?.map(|_| image.to_string()));
            }
            Ok(names)
        })
        .await
    }

    /// Logs a peer, unless it has been revoked. In one transaction, so that the log never shows the other order.
    pub async fn log_meeting(
        &self,
        owner: &str,
        names: Vec<String>,
        reported: Measurement,
        event: Event,
        time: Timestamp,
    ) -> Result<(), Error> {
        let (signer, owner) = (self.key.clone(), owner.to_owned());
        self.write(move |database| {
            if any_revoked(database, &owner, &names)? || references::revoked(database, &owner, &reported)?.is_some() {
                return Err(Rebuff::revoked().into());
            }
            ledger::append(database, &signer, &owner, vec![event], time)
        })
        .await
    }
}

pub fn any_revoked(database: &Connection, owner: &str, names: &[String]) -> Result<bool, Error> {
    let mut query = database.prepare_cached("SELECT 1 FROM revoked_agents WHERE owner = ? AND name = ?")?;
    names.iter().try_fold(false, |found, name| Ok(found || query.exists([owner, name])?))
}

fn revoked(database: &Connection, owner: &str) -> Result<BTreeSet<String>, Error> {
    let names = select(database, "SELECT name FROM revoked_agents WHERE owner = ?", [owner], |row| Ok(row.get(0)?))?;
    Ok(names.into_iter().collect())
}
