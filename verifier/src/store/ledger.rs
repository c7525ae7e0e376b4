//! Each owner's log. Its head is checked against its signature before use, so that the verifier never signs over
//! what someone has edited in the database.

use cloister_attestation::Timestamp;
use cloister_identity::SigningKey;
use cloister_ledger::{Checkpoint, Entry, Event, Tree, bundle};
use rusqlite::{Connection, OptionalExtension, params};

use super::Store;
use crate::Error;

impl Store {
    pub async fn append(&self, owner: &str, events: Vec<Event>, time: Timestamp) -> Result<(), Error> {
        let (key, owner) = (self.key.clone(), owner.to_owned());
        self.write(move |database| append(database, &key, &owner, events, time)).await
    }

    /// Reads on a connection of its own, so that a long export holds up no run.
    pub fn export(&self, owner: &str, mut write: impl FnMut(&str) -> Result<(), Error>) -> Result<u64, Error> {
        let mut connection = super::connect(&self.path)?;
        let snapshot = connection.transaction()?;
        let (signed, checkpoint) = head(&snapshot, &self.key, owner)?.ok_or(Error::EmptyLedger)?;
        let ((mut writer, header), mut tree) = (bundle::Writer::start(self.key.did(), owner), Tree::default());
        write(&header)?;
        let mut statement = snapshot.prepare("SELECT line FROM entries WHERE owner = ? ORDER BY position")?;
        for line in statement.query_map([owner], |row| row.get::<_, String>(0))? {
            let line = line?;
            tree.push(line.as_bytes());
            write(&writer.entry(&line))?;
        }
        if tree.root() != signed.root() {
            return Err(Error::Tampered);
        }
        write(&writer.finish(checkpoint, &self.key))?;
        Ok(tree.size())
    }
}

pub fn append(
    database: &Connection,
    key: &SigningKey,
    owner: &str,
    events: Vec<Event>,
    time: Timestamp,
) -> Result<(), Error> {
    let mut tree = head(database, key, owner)?.map(|(tree, _)| tree).unwrap_or_default();
    let mut insert = database.prepare_cached("INSERT INTO entries VALUES (?, ?, ?)")?;
    for event in events {
        let line = Entry { time, event }.to_line();
        insert.execute(params![owner, tree.size().cast_signed(), line])?;
        tree.push(line.as_bytes());
    }
    let stored = serde_json::to_string(&tree).expect("a tree is numbers and digests");
    let mut update = database.prepare_cached("INSERT OR REPLACE INTO logs VALUES (?, ?, ?)")?;
    update.execute([owner, &stored, &Checkpoint::sign(&tree, owner, key)])?;
    Ok(())
}

fn head(database: &Connection, key: &SigningKey, owner: &str) -> Result<Option<(Tree, String)>, Error> {
    let mut select = database.prepare_cached("SELECT tree, checkpoint FROM logs WHERE owner = ?")?;
    let Some((tree, note)) = select.query_row([owner], |row| <(String, String)>::try_from(row)).optional()? else {
        return Ok(None);
    };
    let tree: Tree = serde_json::from_str(&tree).map_err(|_| Error::Tampered)?;
    match Checkpoint::verify(&note, owner, &key.did()) {
        Ok(checkpoint) if checkpoint.describes(&tree) => Ok(Some((tree, note))),
        _ => Err(Error::Tampered),
    }
}
