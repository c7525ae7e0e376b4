//! How the owner's lasting data is tagged.
//!
//! Tags follow from a key alone, and never from what is stored under it. So a label can rise before anything is looked
//! up, and "not found" is as private as a value.

use std::collections::BTreeMap;

use cloister_policies::{FieldPath, Sealed, Tag};
use serde::{Deserialize, Serialize};

use crate::json::Json;

/// The largest record or single item, and the longest list of ids.
pub const MAX_RECORD: usize = 4 << 20;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Collection {
    /// Of all but the sealed fields.
    pub tag: Tag,
    /// With `customer`, the JSON record `42` is about `customer:42`. If `None`, this is one item of any bytes.
    pub subject: Option<String>,
    /// Fields that arrive as handles.
    pub sealed: BTreeMap<FieldPath, Sealed>,
}

impl Collection {
    /// What is wrong with it, if anything.
    pub fn check(&self) -> Result<(), String> {
        let mut tags = self.sealed.values().map(|field| &field.tag).chain([&self.tag]);
        let is_key = |key: &str| !key.is_empty() && !key.contains('/');
        match &self.subject {
            None if !self.sealed.is_empty() => Err("only a collection of records can have sealed fields".into()),
            Some(_) if tags.any(|tag| *tag != tag.category()) => {
                Err("each record is about its own subject, so give its tags without one".into())
            }
            Some(_) if !self.sealed.keys().all(|path| path.split('.').all(is_key)) => {
                Err("a sealed field is named by keys joined with dots, with no slash".into())
            }
            Some(_) if Sealed::any_nested(&self.sealed) => {
                Err("one sealed field is inside another; seal only one of them".into())
            }
            Some(kind) => self.tag.about(kind).map(drop).map_err(|error| error.to_string()),
            None => Ok(()),
        }
    }

    /// What would keep a supervisor from reading this record, if anything. The message quotes no value.
    pub fn check_record(&self, id: &str, record: &[u8]) -> Result<(), String> {
        let Some(kind) = &self.subject else {
            return if id.is_empty() { Ok(()) } else { Err("a single item has no id".into()) };
        };
        if id.is_empty() || id.bytes().all(|byte| byte == b'.') || self.tag.about(&format!("{kind}:{id}")).is_err() {
            return Err(format!(
                "an id is letters, digits and any of _ - . : + @, and with {kind}: before it at most 100 of them"
            ));
        }
        let unreadable = || "a record must be a JSON object with no key twice, and at most 48 deep".to_owned();
        let mut json = Json::parse(record).filter(|json| matches!(json, Json::Object(_))).ok_or_else(unreadable)?;
        let ambiguous = self.sealed.keys().find(|path| json.at(path).is_err());
        ambiguous.map_or(Ok(()), |path| {
            Err(format!(
                "the sealed field {path} is spelled otherwise here, or a plain value stands where its object should"
            ))
        })
    }
}
