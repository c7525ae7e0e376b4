//! Text as editors and shells save it, and bytes written as text.

use std::borrow::Cow;

use base64::Engine;
use base64::alphabet::{STANDARD, URL_SAFE};
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};

use crate::bytes::damaged;
use crate::verdict::Fault;

/// Shorter runs of hex or base64 letters are words, not evidence.
const SHORTEST_ENCODED: usize = 64;

/// UTF-8, or UTF-16 as Windows tools write it, without a byte-order mark or padding at the end.
pub fn decode(bytes: &[u8]) -> Option<Cow<'_, str>> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let text: Result<String, _> = char::decode_utf16(bytes.as_chunks().0.iter().copied().map(unit)).collect();
        text.ok().map(|text| Cow::Owned(trim(&text).into()))
    };
    match bytes {
        [0xFF, 0xFE, ..] | [1..=0x7F, 0, 1..=0x7F, 0, ..] => utf16(bytes, u16::from_le_bytes),
        [0xFE, 0xFF, ..] | [0, 1..=0x7F, 0, 1..=0x7F, ..] => utf16(bytes, u16::from_be_bytes),
        _ => str::from_utf8(bytes).ok().map(|text| Cow::Borrowed(trim(text))),
    }
}

fn trim(text: &str) -> &str {
    text.trim_start_matches('\u{FEFF}').trim_end_matches(['\0', '\u{1A}'])
}

/// The bytes that `text` spells in hex or base64, or `None` if it is other text.
pub(super) fn unwrap(text: &str) -> Result<Option<Vec<u8>>, Fault> {
    let text = text.trim().trim_matches(['"', '\'']);
    let words = text.split(|letter: char| letter.is_whitespace() || matches!(letter, ':' | ','));
    let digits: String =
        words.map(|word| word.strip_prefix("0x").or(word.strip_prefix("0X")).unwrap_or(word)).collect();
    if digits.len() < SHORTEST_ENCODED {
        return Ok(None);
    }
    // A text that is nearly all of one alphabet is a damaged copy, not some other kind of file.
    let nearly_all = |belongs: fn(&char) -> bool| {
        let mut strays = digits.chars().filter(|letter| !belongs(letter));
        let first = strays.next();
        (strays.count() < digits.len() / 50).then_some(first)
    };
    let stray =
        |what, letter: char| damaged(what, format_args!("it holds the character `{}`", letter.escape_default()));
    match nearly_all(char::is_ascii_hexdigit) {
        Some(Some(letter)) => return Err(stray("hex text", letter)),
        Some(None) => return hex::decode(&digits).map(Some).map_err(|_| damaged("hex text", "a digit is missing")),
        None => {}
    }
    let has_long_lines = text.split_whitespace().next().is_some_and(|line| line.len() >= SHORTEST_ENCODED / 2);
    match (base64(text), nearly_all(|letter| letter.is_ascii_alphanumeric() || "+/-_=".contains(*letter))) {
        (None, Some(Some(letter))) if has_long_lines => Err(stray("base64 text", letter)),
        (None, Some(None)) if has_long_lines => Err(damaged("base64 text", "it is cut short, or two are joined")),
        (bytes, _) => Ok(bytes),
    }
}

/// Either alphabet, with or without padding and white space.
pub(crate) fn base64(text: &str) -> Option<Vec<u8>> {
    const LENIENT: GeneralPurposeConfig =
        GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent);
    static ENGINES: [GeneralPurpose; 2] =
        [GeneralPurpose::new(&STANDARD, LENIENT), GeneralPurpose::new(&URL_SAFE, LENIENT)];
    let decode = |letters: String| ENGINES.iter().find_map(|engine| engine.decode(&letters).ok());
    // Whole lines are the usual case, and much faster to join.
    decode(text.lines().collect()).or_else(|| decode(text.split_whitespace().collect()))
}
