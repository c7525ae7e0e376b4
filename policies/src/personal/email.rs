//! E-mail addresses as people have them. The rarer characters that the standard allows, such as `=` and `/`, are far
//! more often the text around an address.

use std::ops::Range;

use super::context::{at, is_among, is_word, run};

/// As in `logo@2x.png` and `getty@tty1.service`. None is a top-level domain.
const FILE_TYPES: &str = "avif css gif html jpeg jpg js json png service socket svg tgz timer txt webp";

/// The address whose `@` is at `sign`. Neither search passes another `@`, so nothing is read more than twice.
pub(super) fn around(text: &[u8], sign: usize) -> Option<Range<usize>> {
    if text[sign] != b'@' {
        return None;
    }
    let mailbox = text[..sign].iter().rev().take_while(|byte| is_word(**byte) || b"._%+-'".contains(byte)).count();
    let start = (sign - mailbox..sign).find(|index| is_word(text[*index]) || text[*index] == b'_')?;
    if is_handle(&text[start..sign]) {
        return None;
    }
    Some(start..domain_end(text, sign + 1)?)
}

/// A handle stands before an `@` when it is the password in a URL, and must stay usable there.
fn is_handle(mailbox: &[u8]) -> bool {
    mailbox.strip_prefix(b"cloister-sealed-").is_some_and(|id| id.len() == 32 && id.iter().all(u8::is_ascii_hexdigit))
}

/// Where the last label ends that can be a top-level domain.
fn domain_end(text: &[u8], start: usize) -> Option<usize> {
    let mut end = None;
    let mut index = start;
    while is_word(at(text, index)) {
        let label = &text[index..][..run(text, index, usize::MAX, |byte| is_word(byte) || byte == b'-')];
        if index > start {
            end = top_level(label).map(|length| index + length).or(end);
        }
        index += label.len();
        if at(text, index) != b'.' {
            break;
        }
        index += 1;
    }
    end
}

/// How much of the label is a top-level domain. Only Punycode has dashes there; any other is punctuation.
fn top_level(label: &[u8]) -> Option<usize> {
    if label.starts_with(b"xn--") {
        return Some(label.len());
    }
    let name = label.split(|byte| *byte == b'-').next()?;
    (name.len() >= 2 && !name.iter().any(u8::is_ascii_digit) && !is_among(name, FILE_TYPES)).then_some(name.len())
}

#[cfg(test)]
mod tests {
    use crate::personal::Kind::Email;
    use crate::personal::tests::check;

    #[test]
    fn finds_addresses_without_their_punctuation() {
        check(Email, "Ask «ida.o'hara+tax@mail.example.org». Or '«B_2@EXAMPLE.COM»', <«jörg@bücher.example»>");
        check(Email, "mailto:«ida@example.org»?cc=«tom@example.xn--p1ai»&x=1 «ida@example.org»—soon");
        check(Email, r#""To:\n«ida@example.org»\n\u003c«tom@example.org»\u003e""#);
    }

    #[test]
    fn leaves_other_uses_of_the_sign() {
        check(Email, "left-pad@1.3.0 logo@2x.png root@localhost @ida.example 3@4.50 ida@.org app@sha256:ab12 a@b.c");
    }
}
