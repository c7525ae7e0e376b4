//! Who may claim sandboxes, and which have been claimed.

use cloister_attestation::Timestamp;
use cloister_identity::Did;
use cloister_ledger::Event;
use cloister_protocol::record::PseudonymKey;
use rusqlite::{Connection, OptionalExtension, params};

use super::{Store, ledger};
use crate::Error;

impl Store {
    pub async fn enrol(&self, owner: String, key: Did, time: Timestamp) -> Result<(), Error> {
        let signer = self.key.clone();
        self.write(move |database| match owner_of(database, key)? {
            Some(enrolled_for) if enrolled_for == owner => Ok(()),
            Some(_) => Err(Error::KeyTaken(key)),
            None => {
                database.execute("INSERT INTO owner_keys VALUES (?, ?)", [&key.to_string(), &owner])?;
                ledger::append(database, &signer, &owner, vec![Event::Enrolled { key }], time)
            }
        })
        .await
    }

    pub async fn owner_of(&self, key: Did) -> Result<String, Error> {
        self.call(move |database| owner_of(database, key)?.ok_or(Error::NotEnrolled(key))).await
    }

    /// Spends the sandbox's one claim and logs `events`, both or neither.
    pub async fn begin_run(
        &self,
        owner: String,
        sandbox: Did,
        pseudonym_key: PseudonymKey,
        events: Vec<Event>,
        time: Timestamp,
    ) -> Result<(), Error> {
        let signer = self.key.clone();
        self.write(move |database| {
            let row = params![sandbox.to_string(), owner, pseudonym_key.0];
            if database.execute("INSERT INTO runs VALUES (?, ?, ?) ON CONFLICT DO NOTHING", row)? == 0 {
                return Err(Error::ClaimUsed);
            }
            ledger::append(database, &signer, &owner, events, time)
        })
        .await
    }

    pub async fn pseudonym_key(&self, owner: String, sandbox: Did) -> Result<Option<PseudonymKey>, Error> {
        self.call(move |database| {
            let select = "SELECT pseudonym_key FROM runs WHERE sandbox = ? AND owner = ?";
            let key = database.query_row(select, [sandbox.to_string(), owner], |row| row.get::<_, Option<[u8; 32]>>(0));
            Ok(key.optional()?.ok_or(Error::UnknownRun(sandbox))?.map(PseudonymKey))
        })
        .await
    }

    pub async fn erase_pseudonym_key(&self, owner: String, sandbox: Did) -> Result<(), Error> {
        self.call(move |database| {
            let update = "UPDATE runs SET pseudonym_key = NULL WHERE sandbox = ? AND owner = ?";
            if database.execute(update, [sandbox.to_string(), owner])? == 0 {
                return Err(Error::UnknownRun(sandbox));
            }
            // Older copies of the row stay in the write-ahead log until it is emptied.
            match database.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get(0))? {
                0 => Ok(()),
                _ => Err(Error::Database("an export still reads the old key; erase it again afterwards".into())),
            }
        })
        .await
    }
}

fn owner_of(database: &Connection, key: Did) -> Result<Option<String>, Error> {
    let mut select = database.prepare_cached("SELECT owner FROM owner_keys WHERE key = ?")?;
    Ok(select.query_row([key.to_string()], |row| row.get(0)).optional()?)
}
