//! What each origin has been told, in any run and on any host.
//!
//! It is one label for each, joined as leases open. So a reply costs one lookup, however long the ledger is.

use std::sync::PoisonError;

use cloister_policies::{Label, Party};
use rusqlite::{Connection, params};

use super::{Store, execute, select};
use crate::Error;
use crate::master_key::{MasterKey, Sealed};

type Place = [u8; 32];

/// A party's rows, still sealed. They change only when its label rises.
#[derive(PartialEq, Eq)]
pub struct Told(Vec<(Place, Vec<u8>)>);

impl Store {
    pub fn told(&self, owner: &str, party: &Party) -> Result<Told, Error> {
        let (database, mut rows) = (self.reader.lock().unwrap_or_else(PoisonError::into_inner), Vec::new());
        for place in places(&self.master_key, owner, party) {
            rows.extend(row(&database, owner, place)?.map(|sealed| (place, sealed)));
        }
        Ok(Told(rows))
    }

    pub fn open_told(&self, owner: &str, told: &Told) -> Result<Label, Error> {
        let mut label = Label::default();
        for (place, sealed) in &told.0 {
            label.join(&open(&self.master_key, owner, *place, sealed.clone())?);
        }
        Ok(label)
    }
}

/// Whatever this policy says of the party's memory, another may say otherwise, so it is always kept.
pub fn tell(database: &Connection, key: &MasterKey, owner: &str, party: &Party, label: &Label) -> Result<(), Error> {
    for place in places(key, owner, party) {
        let mut told =
            row(database, owner, place)?.map(|sealed| open(key, owner, place, sealed)).transpose()?.unwrap_or_default();
        if !told.includes(label) {
            told.join(label);
            let sealed = key.seal_json(&("told", owner, place), &told);
            execute(database, "INSERT OR REPLACE INTO told VALUES (?, ?, ?)", params![owner, place, sealed.0])?;
        }
    }
    Ok(())
}

fn places(key: &MasterKey, owner: &str, party: &Party) -> Vec<Place> {
    party.memories().iter().map(|origin| key.code("origin", format!("{origin} {owner}").as_bytes())).collect()
}

fn row(database: &Connection, owner: &str, place: Place) -> Result<Option<Vec<u8>>, Error> {
    Ok(select(database, "SELECT sealed FROM told WHERE owner = ? AND place = ?", params![owner, place], |row| {
        Ok(row.get(0)?)
    })?
    .pop())
}

fn open(key: &MasterKey, owner: &str, place: Place, sealed: Vec<u8>) -> Result<Label, Error> {
    key.open_json(&("told", owner, place), &Sealed(sealed))
}
