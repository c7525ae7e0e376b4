//! Who may call. Only a token's digest is kept.

use cloister_identity::Digest;
use rusqlite::{Connection, params};

use super::{Store, at_most, execute, json, json_at, select, select_json};
use crate::Error;
use crate::api::Token;

impl Store {
    pub async fn add_token(&self, owner: String, digest: Digest, token: Token) -> Result<(), Error> {
        self.write(move |database| {
            execute(database, "INSERT INTO tokens VALUES (?, ?, ?)", params![digest.0, owner, json(&token)])?;
            at_most(all(database, &owner)?.len(), "tokens")
        })
        .await
    }

    /// With its owner.
    pub async fn token(&self, digest: Digest) -> Result<Option<(String, Token)>, Error> {
        let query = "SELECT owner, json FROM tokens WHERE digest = ?";
        self.call(move |database| {
            Ok(select(database, query, [digest.0], |row| Ok((row.get(0)?, json_at(row, 1)?)))?.pop())
        })
        .await
    }

    pub async fn tokens(&self, owner: String) -> Result<Vec<Token>, Error> {
        self.call(move |database| all(database, &owner)).await
    }

    pub async fn remove_token(&self, owner: String, id: String) -> Result<(), Error> {
        let delete = "DELETE FROM tokens WHERE owner = ? AND json ->> 'id' = ?";
        let removed = self.write(move |database| execute(database, delete, [owner, id])).await?;
        if removed == 0 { Err(Error::Unknown("token")) } else { Ok(()) }
    }
}

fn all(database: &Connection, owner: &str) -> Result<Vec<Token>, Error> {
    select_json(database, "SELECT json FROM tokens WHERE owner = ? ORDER BY rowid", [owner])
}
