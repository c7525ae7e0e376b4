//! An SPDM 1.1 GET_MEASUREMENTS request with its signed response (DMTF DSP0274), as NVIDIA's driver gives them.

use std::collections::BTreeMap;

use crate::bytes::{Hex, Reader, printable};
use crate::verdict::Fault;

// The types of NVIDIA's fields in the opaque data.
const DRIVER_VERSION: u16 = 3;
const VBIOS_VERSION: u16 = 6;
const DECODER_STATUS: u16 = 11;
const FIRMWARE_ID: u16 = 20;

/// A well-formed report. Nothing in it is trusted yet.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct GpuReport {
    pub signed_bytes: Vec<u8>,
    pub signature: [u8; 96],
    pub nonce: Hex<32>,
    pub record: Vec<u8>,
    /// By block number, which starts at 1.
    pub measurements: BTreeMap<u8, Vec<u8>>,
    pub driver_version: Option<String>,
    pub vbios_version: Option<String>,
    pub firmware_id: Option<Vec<u8>>,
    pub video_decoder_off: bool,
}

impl GpuReport {
    /// Version 1.1, GET_MEASUREMENTS, with a signature, of all blocks.
    pub const MAGIC: &[u8] = &[0x11, 0xE0, 0x01, 0xFF];

    /// Whatever follows the signature is unsigned, and is dropped.
    pub fn parse(bytes: &[u8]) -> Result<Self, Fault> {
        let mut reader = Reader::new(bytes, "GPU report");
        let (_magic, nonce, _slot) = (reader.take(Self::MAGIC.len())?, reader.hex()?, reader.u8()?);
        let [0x11, 0x60, _, _, blocks, low, middle, high] = reader.array()? else {
            return Err(reader.damaged("no response follows its request"));
        };
        let record = reader.take(u32::from_le_bytes([low, middle, high, 0]) as usize)?;
        let _responder_nonce = reader.take(32)?;
        let fields = opaque_fields(reader.sized16()?)?;
        let signed_bytes = bytes[..bytes.len() - reader.rest().len()].to_vec();
        Ok(Self {
            signed_bytes,
            signature: reader.array()?,
            nonce,
            record: record.into(),
            measurements: measurements(record, blocks)?,
            driver_version: fields.get(&DRIVER_VERSION).map(|field| text(field)),
            vbios_version: fields.get(&VBIOS_VERSION).map(|field| match **field {
                [a, b, c, d, e, _, _, _] => format!("{d:02X}.{c:02X}.{b:02X}.{a:02X}.{e:02X}"),
                // A switch spells its version out.
                _ => text(field),
            }),
            firmware_id: fields.get(&FIRMWARE_ID).map(|field| field.to_vec()),
            video_decoder_off: fields.get(&DECODER_STATUS).is_some_and(|field| **field == [0x55]),
        })
    }
}

fn measurements(record: &[u8], blocks: u8) -> Result<BTreeMap<u8, Vec<u8>>, Fault> {
    let mut reader = Reader::new(record, "GPU report");
    let mut measurements = BTreeMap::new();
    for _ in 0..blocks {
        let (index, _specification) = (reader.u8()?, reader.u8()?);
        let mut block = Reader::new(reader.sized16()?, "GPU report");
        let (_kind, value) = (block.u8()?, block.sized16()?);
        block.finish()?;
        if measurements.insert(index, value.to_vec()).is_some() {
            return Err(reader.damaged(format_args!("it has measurement block {index} twice")));
        }
    }
    reader.finish()?;
    Ok(measurements)
}

fn opaque_fields(data: &[u8]) -> Result<BTreeMap<u16, &[u8]>, Fault> {
    let mut reader = Reader::new(data, "GPU report");
    let mut fields = BTreeMap::new();
    while !reader.rest().is_empty() {
        fields.insert(reader.u16()?, reader.sized16()?);
    }
    Ok(fields)
}

fn text(field: &[u8]) -> String {
    printable(String::from_utf8_lossy(field).trim_end_matches('\0'))
}
