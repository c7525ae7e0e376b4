//! The certificates that an SNP host hands to its guest (GHCB specification, section 4.1.8.1).

use crate::bytes::{Reader, is_zero};
use crate::verdict::Fault;

const ENTRY_BYTES: usize = 24;
const MAX_ENTRIES: usize = 32;

/// VCEK, VLEK, ASK, ARK and CRL.
const KNOWN: [u128; 5] = [
    0x63da758d_e664_4564_adc5_f4b93be8accd,
    0xa8074bc2_a25a_483e_aae6_39c045a0b8a1,
    0x4ab7b379_bbac_4fe4_a02f_05aef327c782,
    0xc0b406a4_a803_4952_9743_3fb6014cd0ae,
    0x92f81bc3_5811_4d3d_97ff_d19f88dc67ea,
];

/// The contents of the entries with known GUIDs, or `None` if `bytes` is not a table.
pub(super) fn entries(bytes: &[u8]) -> Result<Option<Vec<&[u8]>>, Fault> {
    let headers = bytes.as_chunks::<ENTRY_BYTES>().0.iter().take(MAX_ENTRIES).take_while(|header| !is_zero(*header));
    let mut entries = Vec::new();
    for header in headers {
        let mut reader = Reader::new(header, "certificate table");
        if is_known(reader.array()?) {
            let (offset, length) = (reader.u32()? as usize, reader.u32()? as usize);
            let entry = bytes.get(offset..).and_then(|rest| rest.get(..length));
            entries.push(entry.ok_or_else(|| reader.damaged("an entry lies outside it"))?);
        }
    }
    Ok((!entries.is_empty()).then_some(entries))
}

/// Some hosts write the first three groups little-endian, as UEFI does.
fn is_known(guid: [u8; 16]) -> bool {
    let mut swapped = guid;
    for group in [0..4, 4..6, 6..8] {
        swapped[group].reverse();
    }
    [guid, swapped].iter().any(|&form| KNOWN.contains(&u128::from_be_bytes(form)))
}
