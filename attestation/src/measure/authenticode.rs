//! The digest by which UEFI measures an executable (Windows Authenticode Portable Executable Signature Format).

use aws_lc_rs::digest::{Context, SHA384};

use super::{array, field, word};

const PE32_PLUS: usize = 0x20b;
const SECTION_HEADER: usize = 40;

/// Covers all of the file but its checksum and signatures. `None` unless it is a well-formed 64-bit executable.
pub fn sha384(file: &[u8]) -> Option<[u8; 48]> {
    let short = |offset| field(file, offset).map(|bytes| usize::from(u16::from_le_bytes(bytes)));
    let long = |offset| word(file, offset).map(|value| value as usize);
    let header = long(0x3c).filter(|&header| file.starts_with(b"MZ") && field(file, header) == Some(*b"PE\0\0"))?;
    let optional = header + 24;
    if short(optional)? != PE32_PLUS {
        return None;
    }
    let (checksum, certificates, headers_end) = (optional + 64, optional + 144, long(optional + 60)?);

    let mut hash = Context::new(&SHA384);
    hash.update(file.get(..checksum)?);
    let mut signatures = 0;
    if long(optional + 108)? > 4 {
        signatures = long(certificates + 4)?;
        hash.update(file.get(checksum + 4..certificates)?);
        hash.update(file.get(certificates + 8..headers_end)?);
    } else {
        hash.update(file.get(checksum + 4..headers_end)?);
    }

    let table = optional + short(header + 20)?;
    let mut sections = (0..short(header + 6)?)
        .map(|index| table + index * SECTION_HEADER)
        .map(|entry| Some((long(entry + 20)?, long(entry + 16)?)))
        .collect::<Option<Vec<_>>>()?;
    sections.sort_by_key(|&(start, _)| start);
    let mut hashed = headers_end;
    for (start, length) in sections.into_iter().filter(|&(_, length)| length > 0) {
        hashed = hashed.checked_add(length).filter(|&hashed| hashed <= file.len())?;
        hash.update(file.get(start..)?.get(..length)?);
    }
    if hashed < file.len() {
        hash.update(file.get(hashed..file.len().checked_sub(signatures)?)?);
    }
    Some(array(hash.finish()))
}
