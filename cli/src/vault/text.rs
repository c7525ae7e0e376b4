//! Text as spreadsheets and editors save it.

use anyhow::{Result, bail, ensure};
use cloister_attestation::decode_text;

/// The bytes 0x80 to 0x9f of Windows-1252. It agrees with Unicode on all others.
const WINDOWS_1252: &str = "€\u{81}‚ƒ„…†‡ˆ‰Š‹Œ\u{8d}Ž\u{8f}\u{90}‘’“”•–—˜™š›œ\u{9d}žŸ";

pub struct Decoded {
    /// Every line ends with LF.
    pub text: String,
    /// Nothing in a file says that it is Windows-1252.
    pub is_guessed: bool,
}

pub fn decode(bytes: &[u8]) -> Result<Decoded> {
    let is_workbook = bytes.starts_with(b"PK\x03\x04") || bytes.starts_with(b"\xd0\xcf\x11\xe0");
    ensure!(!is_workbook, "it is a workbook or an archive; save the sheet as CSV");
    ensure!(!bytes.starts_with(b"\x1f\x8b"), "it is compressed; unpack it first");
    let known = decode_text(bytes);
    let is_guessed = known.is_none();
    let text = known.map_or_else(|| windows_1252(bytes), |text| Ok(text.into_owned()))?;
    ensure!(!text.contains('\0'), "it is not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8");
    Ok(Decoded { text: text.replace("\r\n", "\n").replace('\r', "\n"), is_guessed })
}

fn windows_1252(bytes: &[u8]) -> Result<String> {
    if !bytes.contains(&0) && bytes.utf8_chunks().any(|chunk| !chunk.valid().is_ascii()) {
        let good = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        bail!("line {}: this is not UTF-8, though other parts are; save it all as UTF-8", good.split('\n').count());
    }
    let special = |byte: u8| WINDOWS_1252.chars().nth(byte.checked_sub(0x80)?.into());
    Ok(bytes.iter().map(|&byte| special(byte).unwrap_or(byte.into())).collect())
}
