//! The GUID table that ends 32 bytes before the end of a firmware image.

use super::{MeasureError, word};

pub type Guid = [u8; 16];

pub const FOOTER: Guid = guid(0x96b582de_1fb2_45f7_baea_a366c55a082d);
pub const SNP_METADATA: Guid = guid(0xdc886566_984a_4798_a75e_5585a7bf67cc);
pub const HASH_TABLE: Guid = guid(0x7255371f_3a3b_4b04_927b_1da6efa8d454);
pub const AP_RESET: Guid = guid(0x00f771de_1a7e_4fcb_890e_68c77e2fb44e);
pub const TDX_METADATA: Guid = guid(0xe47a6535_984a_4798_865e_4685a7bf8ec2);
/// Ours. It holds the version of the rules by which the firmware extends the RTMRs.
pub const CLOISTER: Guid = guid(0x6c1f0a52_93d7_4be4_8a35_c10157e2b007);

/// A 16-bit length, which counts the whole entry, and a GUID follow each entry's data.
const TRAILER: usize = 18;

pub struct Table<'a> {
    image: &'a [u8],
    entries: Vec<(Guid, &'a [u8])>,
}

impl<'a> Table<'a> {
    pub fn parse(image: &'a [u8]) -> Result<Self, MeasureError> {
        let Some((_, FOOTER, mut rest)) = last_entry(&image[..image.len().saturating_sub(32)]) else {
            return Err(MeasureError::NoTable);
        };
        let mut table = Self { image, entries: Vec::new() };
        while !rest.is_empty() {
            let (before, guid, data) = last_entry(rest).ok_or(MeasureError::Malformed("an entry leaves its table"))?;
            // VMMs and other tools disagree on which of two would count.
            if table.get(guid).is_some() {
                return Err(MeasureError::Malformed("an entry appears twice"));
            }
            table.entries.push((guid, data));
            rest = before;
        }
        Ok(table)
    }

    pub fn get(&self, guid: Guid) -> Option<&'a [u8]> {
        self.entries.iter().find(|entry| entry.0 == guid).map(|entry| entry.1)
    }

    pub fn word(&self, guid: Guid, offset: usize) -> Option<u32> {
        word(self.get(guid)?, offset)
    }

    /// The records of the SNP or TDX metadata, which share a header: signature, length, version and count.
    pub fn records<const SIZE: usize>(
        &self,
        guid: Guid,
        signature: &[u8; 4],
        tee: &'static str,
    ) -> Result<&'a [[u8; SIZE]], MeasureError> {
        let from_end = self.word(guid, 0).filter(|&offset| offset != 0).ok_or(MeasureError::NoMetadata(tee))?;
        let start = self.image.len().checked_sub(from_end as usize);
        let metadata = &self.image[start.ok_or(MeasureError::Malformed("it lies outside the image"))?..];
        if !metadata.starts_with(signature) || word(metadata, 8) != Some(1) {
            return Err(MeasureError::Malformed("its signature or version is unknown"));
        }
        let body = word(metadata, 4).and_then(|length| metadata.get(16..length as usize));
        match body.map(<[u8]>::as_chunks) {
            Some((records, [])) if word(metadata, 12).is_some_and(|n| n as usize == records.len()) => Ok(records),
            _ => Err(MeasureError::Malformed("its length does not match its sections")),
        }
    }
}

/// A GUID as UEFI stores it, with the first three groups little-endian.
pub const fn guid(value: u128) -> Guid {
    let b = value.to_be_bytes();
    [b[3], b[2], b[1], b[0], b[5], b[4], b[7], b[6], b[8], b[9], b[10], b[11], b[12], b[13], b[14], b[15]]
}

/// Splits into what precedes the last entry, its GUID and its data.
fn last_entry(bytes: &[u8]) -> Option<(&[u8], Guid, &[u8])> {
    let (rest, guid) = bytes.split_last_chunk()?;
    let (rest, length) = rest.split_last_chunk()?;
    let data_length = usize::from(u16::from_le_bytes(*length)).checked_sub(TRAILER)?;
    let (before, data) = rest.split_at(rest.len().checked_sub(data_length)?);
    Some((before, *guid, data))
}
