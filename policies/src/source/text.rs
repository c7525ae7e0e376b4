//! Text as editors save it.

/// Decodes UTF-8, or UTF-16 with a byte-order mark, and ends every line with LF.
///
/// On failure, gives the line of the first byte that is neither.
pub fn decode(bytes: &[u8]) -> Result<String, usize> {
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes)?,
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes)?,
        _ => String::from_utf8(bytes.to_vec()).map_err(|error| line_at(bytes, error.utf8_error().valid_up_to()))?,
    };
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}

pub fn line_at(text: &[u8], offset: usize) -> usize {
    1 + text.iter().take(offset).filter(|byte| **byte == b'\n').count()
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, usize> {
    let mut text = String::new();
    for character in char::decode_utf16(bytes.as_chunks().0.iter().copied().map(unit)) {
        text.push(character.map_err(|_| line_at(text.as_bytes(), text.len()))?);
    }
    Ok(text)
}

/// Unix seconds of an RFC 3339 time, or of the start of a day in UTC. A time with no zone could mean any.
pub fn unix_time(text: &str) -> Option<u64> {
    let text = text.trim().replacen(' ', "T", 1);
    let text = if text.contains(['T', 't']) { text } else { format!("{text}T00:00:00Z") };
    let time = time::OffsetDateTime::parse(&text, &time::format_description::well_known::Rfc3339).ok()?;
    time.unix_timestamp().try_into().ok()
}
