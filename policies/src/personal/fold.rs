//! Reduces a text to one byte for each character, so that no kind has to know about Unicode or JSON's escapes.

/// A letter beyond ASCII, of a script that puts spaces between words.
pub(super) const LETTER: u8 = 0x80;
/// Anything else beyond ASCII. Chinese and Japanese count, since they put numbers straight after a word.
const OTHER: u8 = 0x81;

pub(super) fn fold(text: &str) -> Vec<u8> {
    characters(text).map(|(_, character)| byte(character)).collect()
}

/// Turns ascending positions in the folded text into byte offsets in `text`.
pub(super) fn restore<'a>(text: &str, positions: impl Iterator<Item = &'a mut usize>) {
    let mut offsets = characters(text).map(|(offset, _)| offset).enumerate().peekable();
    for position in positions {
        while offsets.next_if(|(index, _)| index < position).is_some() {}
        *position = offsets.peek().map_or(text.len(), |(_, offset)| *offset);
    }
}

/// An escape counts as the character that it stands for. Otherwise the `n` of `\n` would hide a number after it, or
/// be replaced along with an address and leave the JSON broken.
fn characters(text: &str) -> impl Iterator<Item = (usize, char)> {
    let mut offset = 0;
    std::iter::from_fn(move || {
        let rest = text.get(offset..)?;
        let first = rest.chars().next()?;
        let (character, length) = escape(rest).unwrap_or((first, first.len_utf8()));
        offset += length;
        Some((offset - length, character))
    })
}

fn escape(text: &str) -> Option<(char, usize)> {
    match text.strip_prefix('\\')?.bytes().next()? {
        b'n' => Some(('\n', 2)),
        b'r' => Some(('\r', 2)),
        b't' => Some(('\t', 2)),
        b'b' | b'f' => Some(('\u{c}', 2)),
        literal @ (b'\\' | b'"' | b'/') => Some((literal.into(), 2)),
        b'u' => {
            let code = text.get(2..6)?.chars().try_fold(0, |code, digit| Some(code * 16 + digit.to_digit(16)?))?;
            Some((char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER), 6))
        }
        _ => None,
    }
}

fn byte(character: char) -> u8 {
    match character {
        '\0'..='\x7f' => character as u8,
        '\u{a0}' | '\u{2000}'..='\u{200a}' | '\u{202f}' | '\u{205f}' | '\u{3000}' => b' ',
        '\u{2010}'..='\u{2015}' | '\u{2212}' | '\u{fe63}' => b'-',
        // The full-width forms are in ASCII's order.
        '\u{ff01}'..='\u{ff5e}' => (u32::from(character) - 0xfee0) as u8,
        // For keywords such as "téléphone" and "móvil".
        'é' | 'É' => b'e',
        'ó' | 'Ó' => b'o',
        ..'\u{800}' | '\u{1e00}'..='\u{1fff}' if character.is_alphabetic() => LETTER,
        _ => OTHER,
    }
}
