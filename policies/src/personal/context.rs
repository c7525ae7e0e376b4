//! What surrounds a value: whether it is a piece of something longer, and what the words before it call it.

use super::fold::LETTER;

/// How far back a label may start, in characters and in words.
const REACH: usize = 64;
const MAX_WORDS: usize = 6;

/// Words for numbers that are not personal, some of which pass any checksum by chance.
const IMPERSONAL: &str = "amount balance build bytes code count created date duration ean epoch hash id ids imei \
    invoice isbn latency length nonce offset order part pid price ref reference seed seq serial size sku ticket time \
    timestamp total tracking transaction ts txn updated version zip";
/// Words that stand between a label and its value and add nothing.
const FILLER: &str = "at is no nr num number was";

/// The byte at `index`, or zero beyond the end.
pub(super) fn at(text: &[u8], index: usize) -> u8 {
    text.get(index).copied().unwrap_or(0)
}

/// The byte `distance` before `index`, or zero before the start.
pub(super) fn before(text: &[u8], index: usize, distance: usize) -> u8 {
    index.checked_sub(distance).map_or(0, |index| at(text, index))
}

/// How many bytes in a row pass the test from `start` on, up to `limit`.
pub(super) fn run(text: &[u8], start: usize, limit: usize, test: impl Fn(u8) -> bool) -> usize {
    text.iter().skip(start).take(limit).take_while(|byte| test(**byte)).count()
}

pub(super) fn is_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == LETTER
}

/// Whether `word` is in a list of words with spaces between them, in either case.
pub(super) fn is_among(word: &[u8], list: &str) -> bool {
    list.as_bytes().split(|byte| *byte == b' ').any(|listed| listed.eq_ignore_ascii_case(word))
}

/// False inside an identifier such as a UUID or `ORD-123`, and for the digits of a fraction.
pub(super) fn can_start(text: &[u8], start: usize) -> bool {
    match before(text, start, 1) {
        b'-' | b'_' => !is_word(before(text, start, 2)),
        b'.' => !before(text, start, 2).is_ascii_digit(),
        previous => !is_word(previous),
    }
}

/// False if the identifier or the number goes on. A plain word after a dash is only punctuation.
pub(super) fn can_end(text: &[u8], end: usize) -> bool {
    match at(text, end) {
        b'-' | b'_' => {
            let length = run(text, end + 1, REACH, is_word);
            let next = &text[end + 1..][..length];
            next.is_empty() || !(next.iter().any(u8::is_ascii_digit) || next.iter().all(u8::is_ascii_hexdigit))
        }
        b'.' => !at(text, end + 1).is_ascii_digit(),
        next => !is_word(next),
    }
}

/// The words before a value in its own field or clause, nearest first. `homePhone` and `home_phone` are two each.
pub(super) struct Label<'a>(Vec<&'a [u8]>);

impl<'a> Label<'a> {
    pub(super) fn before(text: &'a [u8], start: usize) -> Self {
        let limit = start.saturating_sub(REACH);
        let mut words = Vec::new();
        let mut index = start;
        while index > limit && words.len() < MAX_WORDS {
            let end = index;
            index -= 1;
            if is_letter(text[index]) {
                let is_hump = |index: usize| text[index].is_ascii_uppercase() && text[index - 1].is_ascii_lowercase();
                while index > limit && is_letter(text[index - 1]) && !is_hump(index) {
                    index -= 1;
                }
                // The values of a list share its label.
                words.extend(Some(&text[index..end]).filter(|word| !is_among(word, "and or")));
            } else if !words.is_empty() && matches!(text[index], b',' | b';' | b'&' | b'}' | b'\n' | b'0'..=b'9') {
                break;
            }
        }
        Self(words)
    }

    /// Whether a keyword comes before any impersonal word does. A keyword may be two words run together.
    pub(super) fn has(&self, keywords: &str) -> bool {
        for (index, &word) in self.0.iter().enumerate() {
            let is_in_pair = || self.0.get(index + 1).is_some_and(|&first| is_among(&[first, word].concat(), keywords));
            if is_among(word, keywords) || is_in_pair() {
                return true;
            }
            if is_among(word, IMPERSONAL) {
                return false;
            }
        }
        false
    }

    /// Whether the nearest word that says anything is one of these.
    pub(super) fn ends_with(&self, keywords: &str) -> bool {
        self.0.iter().find(|word| !is_among(word, FILLER)).is_some_and(|word| is_among(word, keywords))
    }

    pub(super) fn is_impersonal(&self) -> bool {
        self.ends_with(IMPERSONAL)
    }
}

fn is_letter(byte: u8) -> bool {
    is_word(byte) && !byte.is_ascii_digit()
}
