//! Data that the agent gets only by asking: the run's own files, and the owner's lasting collections.
//!
//! A key is `file`, `item`, `collection`, `collection/id` or `collection/id/field`.

use std::collections::{BTreeMap, HashMap};

use bytes::Bytes;
use cloister_policies::{Label, Name, Sealed, Tag};
use cloister_protocol::record::Source;
use cloister_protocol::vault::{Collection, MAX_RECORD};
use cloister_protocol::verifier::{Granted, Request};
use http::StatusCode;

use super::not_found;
use crate::flow::Denied;
use crate::gateway::answers::Stopped;
use crate::gateway::{Gateway, sealing};
use crate::handles::{Content, Kind};
use cloister_protocol::json::Json;

/// Shorter values turn up by chance.
const LEAST_REDACTED: usize = 6;

#[derive(Default)]
pub struct Vault {
    pub files: HashMap<String, (Tag, Bytes)>,
    pub collections: BTreeMap<Name, Collection>,
}

/// What a key means. It follows from the key alone, before anything is looked up.
enum Meaning<'a> {
    File(&'a Bytes),
    Stored { name: &'a Name, collection: &'a Collection, id: Option<&'a str>, field: Option<&'a str> },
}

impl Gateway {
    pub(super) async fn read_vault(&self, key: &[&str]) -> Result<Content, Stopped> {
        let (meaning, label, _) = self.interpret(key)?;
        self.flow.raise(&label, Source::Vault)?;
        // A file's bytes are shared, and take no more memory however many wait to read them.
        let is_copy = matches!(meaning, Meaning::Stored { .. });
        let content = self.fetch(meaning).await?;
        Ok(if is_copy { Content { body: self.buffers.hold(content.body)?, ..content } } else { content })
    }

    /// Whether it exists is inside the handle too.
    pub(super) async fn seal_from_vault(&self, key: &[&str]) -> Result<String, Stopped> {
        let (meaning, label, kind) = self.interpret(key)?;
        self.flow.admit_sealed(&label)?;
        if matches!(meaning, Meaning::Stored { id: Some(_), field: None, .. }) {
            return Err(Stopped::bad_request("a record is sealed one field at a time; add /field to the key"));
        }
        let content = match self.fetch(meaning).await {
            Err(Stopped::Failed(status, why)) => Content { status, ..Content::failure(why) },
            fetched => fetched?,
        };
        Ok(self.services.handles.seal(label, kind, content)?)
    }

    /// For redaction: the values of the run's files, of the single items, and of the sealed fields of the subject's records.
    pub async fn values_about(&self, subject: Option<&str>) -> Result<Vec<(String, Label, Kind)>, Stopped> {
        let (Vault { files, collections }, mut values) = (&*self.services.vault, Vec::new());
        let mut keys: Vec<_> = files.keys().map(|name| vec![name.as_str()]).collect();
        for (name, collection) in collections {
            let id = |kind: &String| subject?.strip_prefix(kind)?.strip_prefix(':');
            match collection.subject.as_ref().map(id) {
                None => keys.push(vec![name.as_str()]),
                Some(Some(id)) => keys.extend(collection.sealed.keys().map(|field| vec![name.as_str(), id, field])),
                Some(None) => {}
            }
        }
        for key in keys {
            let (meaning, label, kind) = self.interpret(&key)?;
            self.flow.admit_sealed(&label)?;
            let body = match self.fetch(meaning).await {
                Err(Stopped::Failed(StatusCode::NOT_FOUND, _)) => continue,
                fetched => fetched?.body,
            };
            if body.len() > MAX_RECORD {
                return Err(Stopped::bad_gateway(format_args!(
                    "redaction takes vault files of up to {MAX_RECORD} bytes"
                )));
            }
            let lines =
                || String::from_utf8_lossy(&body).trim_start_matches('\u{feff}').lines().map(Into::into).collect();
            let texts = Json::parse(body.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&body))
                .map_or_else(lines, |mut it| it.texts());
            // A transform takes a whole field, and no part of one.
            let kind = if texts.len() == 1 { kind } else { Kind::Transformed };
            let telling = texts.into_iter().filter(|text| text.trim().len() >= LEAST_REDACTED);
            values.extend(telling.map(|text| (text, label.clone(), kind)));
        }
        Ok(values)
    }

    fn interpret<'a>(&'a self, key: &[&'a str]) -> Result<(Meaning<'a>, Label, Kind), Stopped> {
        let Vault { files, collections } = &*self.services.vault;
        if let [name] = key
            && let Some((tag, bytes)) = files.get(*name)
        {
            return Ok((Meaning::File(bytes), self.flow.policy().label_of_given(tag), Kind::Source));
        }
        let unknown =
            || not_found("no such item; ask for a --vault file's base name, or for what the policy lists under vault");
        let found = key.first().and_then(|name| collections.get_key_value(&name.parse::<Name>().ok()?));
        let (name, collection) = found
            .filter(|(_, collection)| key.len() <= if collection.subject.is_some() { 3 } else { 1 })
            .ok_or_else(unknown)?;
        let (id, field) = (key.get(1).copied(), key.get(2).copied());
        let unsealed = Sealed::new(collection.tag.clone());
        let annotation = match field.map(|field| (field, collection.sealed.get(field))) {
            Some((_, Some(sealed))) => sealed,
            // It could hold a sealed field, or be part of one.
            Some((field, None))
                if collection.sealed.keys().any(|path| path.split('.').next() == field.split('.').next()) =>
            {
                return Err(Stopped::bad_request(
                    "that field has sealed parts; read the whole record, or name one of them",
                ));
            }
            _ => &unsealed,
        };
        Ok((
            Meaning::Stored { name, collection, id, field },
            self.label_in(collection, id, annotation)?,
            sealing::kind(annotation),
        ))
    }

    fn label_in(&self, collection: &Collection, id: Option<&str>, field: &Sealed) -> Result<Label, Stopped> {
        let tag = match collection.subject.as_ref().zip(id) {
            Some((kind, id)) => field.tag.about(&format!("{kind}:{id}")).map_err(Stopped::bad_request)?,
            None => field.tag.clone(),
        };
        let mut label = self.flow.policy().label_of_given(&tag);
        if field.untrusted {
            label.distrust(cloister_policies::PartyName::caller());
        }
        Ok(label)
    }

    async fn fetch(&self, meaning: Meaning<'_>) -> Result<Content, Stopped> {
        let (name, collection, id, field) = match meaning {
            Meaning::File(bytes) => return Ok(Content::bytes(bytes.clone())),
            Meaning::Stored { name, collection, id, field } => (name, collection, id, field),
        };
        self.flow.may_tell_owner()?;
        let missing = || Stopped::Failed(StatusCode::NOT_FOUND, "the vault holds nothing under that key".to_owned());
        let fetched =
            self.flow.terms.journal.call(Request::Fetch { collection: name.clone(), id: id.map(str::to_owned) }).await;
        let Granted::Fetched(record) = fetched.map_err(Denied::Unlogged)? else { return Err(missing()) };
        match (&collection.subject, id, field) {
            (None, ..) => Ok(Content::bytes(record.0.into())),
            (_, None, _) => Ok(Content::json(record.0)),
            (_, _, Some(field)) => match Json::parse(&record.0).ok_or_else(missing)?.at(field).as_deref() {
                Ok([value]) => Ok(Content::json(value.to_string())),
                _ => Err(missing()),
            },
            (_, _, None) => {
                let mut fields = Vec::new();
                for (path, sealed) in &collection.sealed {
                    let label = self.label_in(collection, id, sealed)?;
                    self.flow.admit_sealed(&label)?;
                    fields.push((path, sealed, label));
                }
                Ok(Content::json(sealing::seal(&record.0, fields, &self.services.handles)?))
            }
        }
    }
}
