//! Naming things by their SHA-256.

use std::fmt;
use std::ops::Deref;

use aws_lc_rs::digest::{Context, SHA256};
use serde::de::{self, DeserializeOwned};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Digest(#[serde(with = "hex")] pub [u8; 32]);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self::of_parts(&[bytes])
    }

    /// The digest of the parts' concatenation.
    pub fn of_parts(parts: &[&[u8]]) -> Self {
        let mut hasher = Hasher::default();
        parts.iter().for_each(|part| hasher.update(part));
        hasher.finish()
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::str::FromStr for Digest {
    type Err = hex::FromHexError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        hex::FromHex::from_hex(text).map(Self)
    }
}

/// Makes a [`Digest`] of bytes that arrive in pieces.
#[derive(Clone)]
pub struct Hasher(Context);

impl Default for Hasher {
    fn default() -> Self {
        Self(Context::new(&SHA256))
    }
}

impl Hasher {
    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    pub fn finish(self) -> Digest {
        Digest(self.0.finish().as_ref().try_into().expect("SHA-256 gives 32 bytes"))
    }
}

/// A value with the exact JSON it was first written as, so that its digest never depends on writing it again.
#[derive(Clone, Debug)]
pub struct Hashed<T> {
    json: Box<RawValue>,
    value: T,
}

impl<T: Serialize> Hashed<T> {
    pub fn new(value: T) -> Self {
        Self { json: serde_json::value::to_raw_value(&value).expect("our messages have only string keys"), value }
    }
}

impl<T> Hashed<T> {
    pub fn digest(&self) -> Digest {
        Digest::of(self.bytes())
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        self.json.get().as_bytes()
    }
}

impl<T> Deref for Hashed<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> Serialize for Hashed<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.json.serialize(serializer)
    }
}

impl<'de, T: DeserializeOwned> Deserialize<'de> for Hashed<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = Box::<RawValue>::deserialize(deserializer)?;
        // Bundles hold one entry on each line, and these bytes are copied into them.
        if json.get().contains(['\n', '\r']) {
            return Err(de::Error::custom("hashed JSON must be on one line"));
        }
        let value = serde_json::from_str(json.get()).map_err(de::Error::custom)?;
        Ok(Self { json, value })
    }
}
