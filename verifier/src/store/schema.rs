//! The tables. The database's `user_version` is the number of steps that have been applied.

use rusqlite::{Connection, TransactionBehavior};

use crate::Error;

const STEPS: [&str; 1] = ["
    CREATE TABLE logs (owner TEXT PRIMARY KEY, tree TEXT NOT NULL, checkpoint TEXT NOT NULL) STRICT;
    CREATE TABLE entries (
        owner TEXT NOT NULL, position INTEGER NOT NULL, line TEXT NOT NULL, PRIMARY KEY (owner, position)
    ) STRICT;
    CREATE TABLE owner_keys (key TEXT PRIMARY KEY, owner TEXT NOT NULL) STRICT;
    CREATE TABLE runs (sandbox TEXT PRIMARY KEY, owner TEXT NOT NULL, pseudonym_key BLOB) STRICT;
"];

pub fn migrate(connection: &mut Connection) -> Result<(), Error> {
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    let version: u32 = transaction.pragma_query_value(None, "user_version", |row| row.get(0))?;
    let pending = STEPS.get(version as usize..).ok_or(Error::NewerDatabase(version))?;
    if !pending.is_empty() {
        pending.iter().try_for_each(|step| transaction.execute_batch(step))?;
        transaction.pragma_update(None, "user_version", STEPS.len() as u32)?;
    }
    Ok(transaction.commit()?)
}
