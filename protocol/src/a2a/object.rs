//! One level of a ProtoJSON object. What its fields hold is left unread, so it may be of any size.

use std::fmt;

use serde::Deserialize;
use serde::de::{self, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

/// No A2A message has a tenth as many.
const MAX_FIELDS: usize = 128;

#[derive(Default)]
pub struct Object<'a>(Vec<(String, &'a RawValue)>);

/// Not what was expected, or something that two readers could read differently.
#[derive(Debug)]
pub struct Malformed;

impl<'a> Object<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Malformed> {
        serde_json::from_slice(bytes).map_err(|_| Malformed)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The field with this camelCase name, under either spelling. Null is as good as absent.
    pub fn get<T: Deserialize<'a>>(&self, name: &str) -> Result<Option<T>, Malformed> {
        let mut found = self.0.iter().filter(|(key, _)| spells(key, name));
        match (found.next(), found.next()) {
            (None, _) => Ok(None),
            (Some((_, raw)), None) => serde_json::from_str(raw.get()).map_err(|_| Malformed),
            _ => Err(Malformed),
        }
    }

    /// ProtoJSON does not tell an empty string from an absent one.
    pub fn text(&self, name: &str) -> Result<Option<String>, Malformed> {
        Ok(self.get::<String>(name)?.filter(|text| !text.is_empty()))
    }
}

/// Whether `key` is the camelCase `name`, or its snake_case twin.
pub fn spells(key: &str, name: &str) -> bool {
    let snake = name.bytes().flat_map(|letter| {
        letter.is_ascii_uppercase().then_some(b'_').into_iter().chain([letter.to_ascii_lowercase()])
    });
    key == name || key.bytes().eq(snake)
}

/// The decoded values that a query gives to the camelCase `name`.
pub fn query_values<'a>(query: &'a str, name: &'a str) -> impl Iterator<Item = String> {
    let pairs = form_urlencoded::parse(query.as_bytes());
    pairs.filter(move |(key, _)| spells(key, name)).map(|(_, value)| value.into_owned())
}

impl<'de: 'a, 'a> Deserialize<'de> for Object<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Object::default())
    }
}

impl<'de> Visitor<'de> for Object<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<Self, A::Error> {
        while let Some(field) = fields.next_entry()? {
            if self.0.len() == MAX_FIELDS {
                return Err(de::Error::custom("too many fields"));
            }
            self.0.push(field);
        }
        Ok(self)
    }
}
