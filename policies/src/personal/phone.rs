//! Phone numbers. They have no checksum, so the evidence is a layout that little else has, or a word nearby.

use std::cell::LazyCell;
use std::ops::RangeInclusive;

use super::context::{Label, at, before, can_end, can_start, is_among, is_word, run};
use super::digits::number;

/// E.164 allows 15, and an exit code such as 00 may come first.
const DIGITS: RangeInclusive<usize> = 7..=17;
const KEYWORDS: &str = "cell cellphone cellular fax hotline landline mob mobil mobile movil msisdn ph phone \
    phonenumber phones tel telefon telefone telefono telefoon telephone whatsapp";
/// Words that suggest a phone, but also stand beside other numbers in logs.
const HINTS: &str = "answer answering call called calling calls contact desk dial home message messages mynumber \
    office reach reached ring sms text texts voicemail work";
/// As in "555 0142 (mobile)".
const LINE_NAMES: &str = "cell fax home mobile office work";

pub(super) fn end(text: &[u8], start: usize) -> Option<usize> {
    if !matches!(text[start], b'+' | b'(' | b'0'..=b'9') || !can_start(text, start) {
        return None;
    }
    // The rest of a time, or of a row of numbers that was refused as a whole.
    let follows_number = before(text, start, 2).is_ascii_digit() && b" :".contains(&before(text, start, 1));
    let (has_plus, groups) = read(text, start);
    // Another number may follow after a space, so each group is tried as the last.
    let layouts = (1..=groups.len()).rev().map(|count| Layout { has_plus, groups: &groups[..count] });
    let mut layouts = layouts.filter(|layout| DIGITS.contains(&layout.digits()) && !layout.is_something_else());
    let label = LazyCell::new(|| Label::before(text, start));
    let has_keyword = LazyCell::new(|| label.has(KEYWORDS));
    let accept = |layout: &Layout| {
        let last = layout.groups.last()?.end;
        let end = extension_end(text, last).unwrap_or(last);
        if !can_end(text, end) || (at(text, end) == b':' && at(text, end + 1).is_ascii_digit()) {
            return None;
        }
        let is_in_row = follows_number || layout.groups.len() < groups.len();
        let is_distinctive = layout.is_international()
            || ((layout.is_north_american() || (!is_in_row && layout.is_national())) && !label.is_impersonal());
        let is_hinted = || !is_in_row && layout.suits_a_hint() && (label.has(HINTS) || names_line(text, end));
        (is_distinctive || *has_keyword || is_hinted()).then_some(end)
    };
    // A North American number has a fixed length, so what follows it is not part of it.
    let fixed = layouts.clone().find(|layout| layout.is_north_american() && layout.groups.iter().any(Group::is_marked));
    fixed.as_ref().and_then(accept).or_else(|| layouts.find_map(|layout| accept(&layout)))
}

struct Group<'a> {
    digits: &'a [u8],
    /// What comes before it, or zero for nothing.
    separator: u8,
    is_bracketed: bool,
    end: usize,
}

impl Group<'_> {
    /// Set off by more than a space.
    fn is_marked(&self) -> bool {
        self.is_bracketed || !matches!(self.separator, 0 | b' ')
    }
}

/// Whether there is a plus, and the groups that follow, up to the first that makes too many digits.
fn read(text: &[u8], start: usize) -> (bool, Vec<Group<'_>>) {
    let has_plus = text[start] == b'+' || text[start..].starts_with(b"(+");
    let mut index = start + usize::from(text[start] == b'+');
    let (mut groups, mut total, mut separator) = (Vec::new(), 0, 0);
    while total <= *DIGITS.end() {
        let is_bracketed = at(text, index) == b'(';
        let first = index + usize::from(is_bracketed) + usize::from(has_plus && index == start);
        let length = run(text, first, DIGITS.end() + 1, |byte| byte.is_ascii_digit());
        if length == 0 || (is_bracketed && (length > 5 || groups.len() > 1 || at(text, first + length) != b')')) {
            break;
        }
        let end = first + length + usize::from(is_bracketed);
        groups.push(Group { digits: &text[first..first + length], separator, is_bracketed, end });
        total += length;
        (separator, index) = match text[end..] {
            [b' ', separator @ (b'-' | b'/'), b' ', ..] if total < *DIGITS.start() => (separator, end + 3),
            [separator @ (b' ' | b'-' | b'.' | b'/'), ..] => (separator, end + 1),
            _ => (0, end),
        };
    }
    (has_plus, groups)
}

struct Layout<'a> {
    has_plus: bool,
    groups: &'a [Group<'a>],
}

impl Layout<'_> {
    fn digits(&self) -> usize {
        self.groups.iter().map(|group| group.digits.len()).sum()
    }

    fn is_international(&self) -> bool {
        let is_grouped = self.groups.len() > 1;
        match self.groups[0].digits {
            // A short number with a plus and no groups is as likely a difference.
            [b'1'..=b'9', ..] if self.has_plus => self.digits() >= if is_grouped { 8 } else { 10 },
            [b'0', b'0', b'1'..=b'9', ..] => self.groups.len() > 2 && self.digits() >= 11,
            _ => false,
        }
    }

    fn is_north_american(&self) -> bool {
        let groups = match self.groups {
            [country, rest @ ..] if matches!(country.digits, b"1" | b"001") => rest,
            _ if self.has_plus => return false,
            groups => groups,
        };
        let [area, exchange, line] = groups else { return false };
        matches!((area.digits, exchange.digits.len(), line.digits.len()), ([b'2'..=b'9', _, _], 3, 4))
            && (area.is_bracketed || line.is_marked())
    }

    /// An area code in brackets, or after the trunk prefix 0.
    fn is_national(&self) -> bool {
        let [area, rest @ ..] = self.groups else { return false };
        let has_trunk = matches!(area.digits, [b'0', b'1'..=b'9', ..]);
        let digits = match (area.is_bracketed, has_trunk) {
            (true, _) if !is_year(area.digits) => 8..=12,
            (false, true) => 10..=12,
            _ => return false,
        };
        digits.contains(&self.digits())
            && (2..=5).contains(&area.digits.len())
            && rest.iter().all(|group| group.digits.len() >= 2)
    }

    /// Without groups, only a full national number will do, and not one that may be a Unix time.
    fn suits_a_hint(&self) -> bool {
        match self.groups {
            [only] => matches!(only.digits.len(), 10 | 11) && only.digits[0] != b'1',
            _ => self.digits() <= 13,
        }
    }

    /// A date, a span of years, a fraction, an amount or an IPv4 address.
    fn is_something_else(&self) -> bool {
        let is_dotted = self.groups.iter().skip(1).all(|group| group.separator == b'.');
        let is_short = |group: &Group| group.digits.len() <= 2 && number(group.digits) <= 31;
        let is_date = |[first, second, third]: &[Group; 3]| {
            second.separator == third.separator
                && second.is_marked()
                && is_short(second)
                && ((is_year(first.digits) && is_short(third)) || (is_short(first) && is_year(third.digits)))
        };
        let is_octet = |group: &Group| group.digits.len() <= 3 && number(group.digits) <= 255;
        let is_thousand = |group: &Group| group.digits == b"000";
        self.groups.first_chunk().is_some_and(is_date)
            || match self.groups {
                // Domain registries write +1.2025550142.
                [_, last] if is_dotted => !(self.has_plus && matches!(last.digits.len(), 9 | 10)),
                [first, second] => is_year(first.digits) && is_year(second.digits),
                [_, _, _, _] if is_dotted && !self.has_plus => self.groups.iter().all(is_octet),
                [_, second, third] => is_thousand(second) && is_thousand(third),
                _ => false,
            }
    }
}

fn is_year(digits: &[u8]) -> bool {
    matches!(digits, [b'1', b'9', _, _] | [b'2', b'0', _, _])
}

/// As in `x12`, `, ext. 12` and `;ext=12`.
fn extension_end(text: &[u8], end: usize) -> Option<usize> {
    let word = end + run(text, end, 2, |byte| b" ,;".contains(&byte));
    let length = run(text, word, 10, |byte| byte.is_ascii_alphabetic());
    let first = word + length + run(text, word + length, 2, |byte| b" .:=".contains(&byte));
    let digits = run(text, first, 6, |byte| byte.is_ascii_digit());
    let is_extension = digits > 0 && is_among(&text[word..word + length], "ext extension extn x");
    (is_extension && can_end(text, first + digits)).then_some(first + digits)
}

fn names_line(text: &[u8], end: usize) -> bool {
    let word = end + run(text, end, 3, |byte| b" (-".contains(&byte));
    is_among(&text[word..][..run(text, word, 8, is_word)], LINE_NAMES)
}

#[cfg(test)]
mod tests {
    use crate::personal::Kind::Phone;
    use crate::personal::tests::check;

    #[test]
    fn distinctive_layouts_need_no_keyword() {
        check(
            Phone,
            "«+44 (0)20 7946 0123», «+12025550142», «(+34) 612 345 678», «+1.2025550142», «0044 20 7946 0123»",
        );
        check(Phone, "«(202) 555-0142», «202.555.0142», «1-800-555-0142», («202\u{2013}555\u{2013}0142»)");
        check(Phone, "«020 7946 0123», «01.99.00.12.34», «030 / 1234567», «(02) 5550 1234»");
    }

    #[test]
    fn takes_the_extension_but_not_the_next_number() {
        check(Phone, "«202-555-0142x12», «+44 20 7946 0123, ext. 4» and «202-555-0142» «202-555-0143» 24 hours");
    }

    #[test]
    fn other_layouts_need_a_word_nearby() {
        check(Phone, r#"{"homePhone":"«5550142»","other":"5550142","phones":["«555 0142»","«555 0143»"]}"#);
        check(Phone, "Téléphone :\n«55 50 14 23»\nCall «555-0142» or «555-0143»\n«555 0144» (mobile)\nAlso 555 0145");
    }

    #[test]
    fn leaves_other_numbers_even_beside_a_keyword() {
        for number in ["2024-01-15", "15.01.2024 10:30", "2019-2024", "1234567.89", "192.0.2.100", "1 000 000", "555"] {
            check(Phone, &format!("phone {number}"));
        }
        check(Phone, "call 1735689600, phone order 5550142, +12345678, (2019) 123-145, 02134-1234, +51.507351");
    }
}
