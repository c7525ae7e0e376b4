//! Turns the annotated fields of a JSON document into handles.

use std::collections::BTreeMap;

use cloister_policies::{FieldPath, Label, Matched, PartyName, Sealed};

use super::answers::Stopped;
use crate::handles::{Content, Handles, Kind};
use cloister_protocol::json::Json;

/// A null is sealed like any other value. A document that cannot be read is not passed on.
pub fn seal<'a>(
    document: &[u8],
    fields: impl IntoIterator<Item = (&'a FieldPath, &'a Sealed, Label)>,
    handles: &Handles,
) -> Result<String, Stopped> {
    let unreadable = || Stopped::bad_gateway("the reply has fields to seal, and is not plain JSON");
    let mut json = Json::parse(document).ok_or_else(unreadable)?;
    for (path, field, label) in fields {
        for value in json.at(path).map_err(|_| unreadable())? {
            *value = Json::string(&handles.seal(label.clone(), kind(field), Content::json(value.to_string()))?);
        }
    }
    Ok(json.to_string())
}

/// Each field of a party's reply, with the label of its handles.
pub fn labelled<'a>(
    fields: &'a BTreeMap<FieldPath, Sealed>,
    matched: &Matched<'_>,
    party: &PartyName,
) -> Result<Vec<(&'a FieldPath, &'a Sealed, Label)>, Stopped> {
    let label = |field| matched.sealed_label(field, party).map_err(Stopped::bad_gateway);
    fields.iter().map(|(path, field)| Ok((path, field, label(field)?))).collect()
}

pub fn kind(field: &Sealed) -> Kind {
    if field.address { Kind::Address } else { Kind::Source }
}
