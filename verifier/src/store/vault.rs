//! The owner's private data. Ids and values are sealed; the database shows only collections' names and sizes.

use cloister_identity::Blob;
use cloister_policies::Name;
use cloister_protocol::vault::{Collection, MAX_RECORD};

use super::sql::{self, Access, Database, Param, Value, params};
use super::{Mandate, Store, at_most};
use crate::Error;
use crate::api::{Shelf, StoredCollection};
use crate::master_key::{MasterKey, Sealed};

/// One owner's collection.
struct Place<'a> {
    database: &'a Database,
    key: &'a MasterKey,
    owner: &'a str,
    name: &'a Name,
}

impl Store {
    /// Adds or replaces records, all or none. Records that are there already keep their tags unless `retag`.
    pub async fn put_records(
        &self,
        owner: String,
        name: Name,
        shelf: Shelf,
        records: Vec<(String, Blob)>,
        retag: bool,
    ) -> Result<(), Error> {
        let key = self.master_key.clone();
        self.write(move |database| {
            let place = Place { database, key: &key, owner: &owner, name: &name };
            match place.shelf()? {
                Some(old) if old.tagging.subject.is_some() != shelf.tagging.subject.is_some() => {
                    return Err(Error::bad_request(format!(
                        "{name} cannot change between one item and a collection; remove it first"
                    )));
                }
                Some(old) if old != shelf && !retag => return Err(Error::OtherTags(name.clone())),
                _ => {}
            }
            let sealed = key.seal_json(&("collection", &owner, &name), &shelf);
            database.execute(
                "INSERT INTO collections VALUES (?1, ?2, ?3) ON CONFLICT (owner, name) DO UPDATE SET sealed = ?3",
                params![owner, name.as_str(), sealed.0],
            )?;
            at_most(
                database.select("SELECT 1 FROM collections WHERE owner = ?", [&owner], |_| Ok(()))?.len(),
                "collections",
            )?;
            let row = |(id, value): &(String, Blob)| {
                let code = place.code(id);
                let id = key.seal(&place.context("id", code), id.as_bytes());
                let blobs = [code.to_vec(), id.0, key.seal(&place.context("record", code), &value.0).0];
                [owner.value(), name.as_str().value()].into_iter().chain(blobs.map(|blob| Value::Blob(blob.into())))
            };
            let replace = "ON CONFLICT (owner, name, code) DO UPDATE SET sealed_id = excluded.sealed_id, sealed = excluded.sealed";
            database.insert("records", 5, &Vec::from_iter(records.iter().flat_map(row)), replace)
        })
        .await
    }

    /// One record, or with no id the whole collection.
    pub async fn remove_records(&self, owner: String, name: Name, id: Option<String>) -> Result<(), Error> {
        let key = self.master_key.clone();
        self.write(move |database| {
            let removed = match id.map(|id| Place { database, key: &key, owner: &owner, name: &name }.code(&id)) {
                Some(code) => database.execute(
                    "DELETE FROM records WHERE owner = ? AND name = ? AND code = ?",
                    params![owner, name.as_str(), code],
                )?,
                None => {
                    database.execute("DELETE FROM records WHERE owner = ? AND name = ?", [&owner, name.as_str()])?;
                    database.execute("DELETE FROM collections WHERE owner = ? AND name = ?", [&owner, name.as_str()])?
                }
            };
            if removed == 0 { Err(Error::NotInVault) } else { Ok(()) }
        })
        .await
    }

    pub async fn collections(&self, owner: String) -> Result<Vec<StoredCollection>, Error> {
        let key = self.master_key.clone();
        self.call(move |database| {
            let query = "SELECT name, sealed, (SELECT count(*) FROM records WHERE records.owner = ?1 AND records.name = collections.name)
                FROM collections WHERE owner = ?1 ORDER BY name";
            database.select(query, [&owner], |row| {
                let name: Name = row.get::<String>(0)?.parse().map_err(|_| Error::Damaged)?;
                let shelf = key.open_json(&("collection", &owner, &name), &Sealed(row.get(1)?))?;
                Ok(StoredCollection { name, shelf, records: row.get(2)? })
            })
        })
        .await
    }

    pub async fn shelf(&self, owner: String, name: Name) -> Result<Option<Shelf>, Error> {
        let key = self.master_key.clone();
        self.call(move |database| Place { database, key: &key, owner: &owner, name: &name }.shelf()).await
    }

    /// For the owner. See [`Request::Fetch`](cloister_protocol::verifier::Request::Fetch).
    pub async fn record(&self, owner: String, name: Name, id: Option<String>) -> Result<Option<Vec<u8>>, Error> {
        let key = self.master_key.clone();
        self.read_vault(id.is_none().then(|| owner.clone()), move |database| {
            let place = Place { database, key: &key, owner: &owner, name: &name };
            let Some(Shelf { tagging, .. }) = place.shelf()? else { return Ok(None) };
            let lists_ids = tagging.subject.is_some() && id.is_none();
            match place.read(&tagging, id)? {
                None if lists_ids => Err(Error::bad_request(format!("{name} has too many ids to list; name one"))),
                found => Ok(found),
            }
        })
        .await
    }

    /// For a sandbox, which has raised its label by `tagging`. If that has changed since, it gets nothing.
    pub async fn fetch(
        &self,
        mandate: Mandate,
        name: Name,
        tagging: Collection,
        id: Option<String>,
    ) -> Result<Option<Vec<u8>>, Error> {
        // The minimum may have risen since the run began.
        let series = self.series_of(&mandate.owner, mandate.workload, &mandate.reported).await?;
        let key = self.master_key.clone();
        let lister = (tagging.subject.is_some() && id.is_none()).then(|| mandate.owner.clone());
        self.read_vault(lister, move |database| {
            mandate.check(database)?;
            let place = Place { database, key: &key, owner: &mandate.owner, name: &name };
            match place.shelf()? {
                Some(shelf)
                    if shelf.tagging == tagging
                        && shelf.withholds(mandate.assurance, mandate.workload, &series).is_none() =>
                {
                    place.read(&tagging, id)
                }
                Some(_) => Err(Error::Retagged(name.clone())),
                None => Ok(None),
            }
        })
        .await
    }

    /// In one transaction, since another process can retag a collection and add to it. A list of ids can take seconds,
    /// so it is made in its owner's turn, and holds up no run.
    async fn read_vault<T: Send + 'static>(
        &self,
        lister: Option<String>,
        work: impl FnOnce(&Database) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let Some(owner) = lister else {
            return self.call(move |database| database.transaction(Access::Read, || work(database))).await;
        };
        let _turn = self.turn(&owner).await?;
        self.snapshot(work).await
    }
}

impl Place<'_> {
    fn shelf(&self) -> Result<Option<Shelf>, Error> {
        let query = "SELECT sealed FROM collections WHERE owner = ? AND name = ?";
        let open = |row: &sql::Row| self.key.open_json(&("collection", self.owner, self.name), &Sealed(row.get(0)?));
        Ok(self.database.select(query, [self.owner, self.name.as_str()], open)?.pop())
    }

    fn read(&self, tagging: &Collection, id: Option<String>) -> Result<Option<Vec<u8>>, Error> {
        if tagging.subject.is_some() && id.is_none() {
            return self.ids();
        }
        let code = self.code(&id.unwrap_or_default());
        let query = "SELECT sealed FROM records WHERE owner = ? AND name = ? AND code = ?";
        let open = |row: &sql::Row| Ok(self.key.open(&self.context("record", code), &Sealed(row.get(0)?))?.to_vec());
        Ok(self.database.select(query, params![self.owner, self.name.as_str(), code], open)?.pop())
    }

    /// `None` if the list would be over the limit of a record.
    fn ids(&self) -> Result<Option<Vec<u8>>, Error> {
        let query = "SELECT code, sealed_id FROM records WHERE owner = ? AND name = ? LIMIT ?";
        let open = |row: &sql::Row| {
            let id = self.key.open(&self.context("id", row.get(0)?), &Sealed(row.get(1)?))?;
            Ok(String::from_utf8_lossy(&id).into_owned())
        };
        // No id takes fewer than four bytes in the list.
        let mut ids =
            self.database.select(query, params![self.owner, self.name.as_str(), (MAX_RECORD / 4) as u32], open)?;
        ids.sort();
        Ok(Some(super::json(&ids).into_bytes()).filter(|list| list.len() <= MAX_RECORD))
    }

    fn code(&self, id: &str) -> [u8; 16] {
        self.key.code("record", super::json(&(self.owner, self.name, id)).as_bytes())
    }

    fn context(&self, part: &'static str, code: [u8; 16]) -> (&'static str, &str, &Name, [u8; 16]) {
        (part, self.owner, self.name, code)
    }
}
