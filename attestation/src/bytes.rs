//! The one bounded reader behind every binary parser, and byte strings that print as hex.

use std::fmt;
use std::ops::Deref;
use std::str::FromStr;

use aws_lc_rs::digest::{SHA256, SHA384, digest};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::verdict::{Fault, Reason};

/// `N` bytes, written as lower-case hex and read in either case.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Hex<const N: usize>(pub [u8; N]);

impl<const N: usize> Deref for Hex<N> {
    type Target = [u8; N];

    fn deref(&self) -> &[u8; N] {
        &self.0
    }
}

impl<const N: usize> fmt::Display for Hex<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl<const N: usize> fmt::Debug for Hex<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl<const N: usize> FromStr for Hex<N> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut bytes = [0; N];
        hex::decode_to_slice(text.trim(), &mut bytes).map_err(|_| format!("expected {} hex digits", 2 * N))?;
        Ok(Self(bytes))
    }
}

impl<const N: usize> Serialize for Hex<N> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de, const N: usize> Deserialize<'de> for Hex<N> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

/// Reads forwards through one structure. Integers are little-endian unless the method says otherwise.
pub(crate) struct Reader<'a> {
    rest: &'a [u8],
    what: &'static str,
}

impl<'a> Reader<'a> {
    pub fn new(bytes: &'a [u8], what: &'static str) -> Self {
        Self { rest: bytes, what }
    }

    pub fn rest(&self) -> &'a [u8] {
        self.rest
    }

    pub fn take(&mut self, length: usize) -> Result<&'a [u8], Fault> {
        self.rest.split_off(..length).ok_or_else(|| {
            self.damaged(format_args!("it ends early, with {} bytes left where {length} are needed", self.rest.len()))
        })
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], Fault> {
        let mut array = [0; N];
        array.copy_from_slice(self.take(N)?);
        Ok(array)
    }

    pub fn hex<const N: usize>(&mut self) -> Result<Hex<N>, Fault> {
        self.array().map(Hex)
    }

    pub fn u8(&mut self) -> Result<u8, Fault> {
        self.array().map(u8::from_le_bytes)
    }

    pub fn u16(&mut self) -> Result<u16, Fault> {
        self.array().map(u16::from_le_bytes)
    }

    pub fn u32(&mut self) -> Result<u32, Fault> {
        self.array().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Result<u64, Fault> {
        self.array().map(u64::from_le_bytes)
    }

    /// A field that follows its own 2-byte length.
    pub fn sized16(&mut self) -> Result<&'a [u8], Fault> {
        let length = self.u16()?;
        self.take(length.into())
    }

    /// A field that follows its own 4-byte length.
    pub fn sized32(&mut self) -> Result<&'a [u8], Fault> {
        let length = self.u32()?;
        self.take(length as usize)
    }

    /// Refuses bytes that the structure does not account for.
    pub fn finish(self) -> Result<(), Fault> {
        match self.rest.len() {
            0 => Ok(()),
            extra => Err(self.damaged(format_args!("its declared lengths leave {extra} bytes unaccounted for"))),
        }
    }

    pub fn damaged(&self, why: impl fmt::Display) -> Fault {
        damaged(self.what, why)
    }
}

pub(crate) fn damaged(what: &str, why: impl fmt::Display) -> Fault {
    Reason::MalformedEvidence.because(format!("the {what} is damaged: {why}; get a fresh copy from its source"))
}

pub(crate) fn is_zero(bytes: &[u8]) -> bool {
    bytes.iter().all(|&byte| byte == 0)
}

/// What buffers and editors leave after a structure.
pub(crate) fn is_padding(bytes: &[u8]) -> bool {
    bytes.iter().all(|&byte| byte == 0 || byte == 0xFF || byte.is_ascii_whitespace())
}

pub(crate) fn bit(word: u64, index: u32) -> bool {
    word >> index & 1 == 1
}

/// Text from evidence, made safe to print: ASCII with no control characters, and no longer than a kernel's command line.
pub(crate) fn printable(text: &str) -> String {
    let mut letters = text.chars().map(|letter| if matches!(letter, ' '..='~') { letter } else { '?' });
    let shown: String = letters.by_ref().take(2048).collect();
    if letters.next().is_some() { shown + " (cut short)" } else { shown }
}

pub(crate) fn sha256(bytes: &[u8]) -> [u8; 32] {
    let mut output = [0; 32];
    output.copy_from_slice(digest(&SHA256, bytes).as_ref());
    output
}

pub(crate) fn sha384(bytes: &[u8]) -> [u8; 48] {
    let mut output = [0; 48];
    output.copy_from_slice(digest(&SHA384, bytes).as_ref());
    output
}
