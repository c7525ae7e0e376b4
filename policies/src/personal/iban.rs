//! International bank account numbers: the country's length, and the remainder 1 on division by 97.

use super::context::{at, can_end, can_start, is_among};

const COUNTRIES_BY_LENGTH: [(usize, &str); 18] = [
    (15, "NO"),
    (16, "BE"),
    (18, "DK FI FK FO GL NL SD"),
    (19, "MK SI"),
    (20, "AT BA EE KZ LT LU MN XK"),
    (21, "CH HR LI LV"),
    (22, "BG BH CR DE GB GE IE ME RS VA"),
    (23, "AE GI IL IQ OM SO TL"),
    (24, "AD CZ ES MD PK RO SA SE SK TN VG"),
    (25, "LY PT ST"),
    (26, "IS TR"),
    (27, "BI DJ FR GR IT MC MR SM"),
    (28, "AL AZ BY CY DO GT HN HU LB NI PL SV"),
    (29, "BR EG PS QA UA"),
    (30, "JO KW MU YE"),
    (31, "MT SC"),
    (32, "LC"),
    (33, "RU"),
];

pub(super) fn end(text: &[u8], start: usize) -> Option<usize> {
    let head = text.get(start..start + 4)?;
    let (country, check) = head.split_at(2);
    if !country.iter().all(u8::is_ascii_alphabetic) || !check.iter().all(u8::is_ascii_digit) {
        return None;
    }
    let (length, _) = COUNTRIES_BY_LENGTH.iter().find(|(_, countries)| is_among(country, countries))?;
    let mut index = start + head.len();
    let mut remainder = 0;
    for _ in head.len()..*length {
        // Not only after each four: people also group by bank, branch and account.
        index += usize::from(matches!(at(text, index), b' ' | b'-'));
        remainder = append(remainder, at(text, index))?;
        index += 1;
    }
    let remainder = head.iter().copied().try_fold(remainder, append)?;
    // One in 97 passes by chance, so it must also be neither a piece of a UUID nor words after a code such as "ES20".
    let digits = text[start..index].iter().filter(|byte| byte.is_ascii_digit()).count();
    (remainder == 1 && digits * 3 >= *length && can_start(text, start) && can_end(text, index)).then_some(index)
}

/// A letter counts as two digits, from 10 for A.
fn append(remainder: u32, character: u8) -> Option<u32> {
    let value = char::from(character).to_digit(36)?;
    Some((remainder * if value < 10 { 10 } else { 100 } + value) % 97)
}

#[cfg(test)]
mod tests {
    use crate::personal::Kind::Iban;
    use crate::personal::tests::check;

    #[test]
    fn finds_ibans_in_either_case_and_any_grouping() {
        check(Iban, "«GB84TEST10203012345678», «gb84 test 1020 3012 3456 78» and «NO7112345678903».");
        check(
            Iban,
            "«DE25 1002 0030 0123 4567 89» 2024 «DE25\u{202f}1002\u{202f}0030\u{202f}0123\u{202f}4567\u{202f}89»",
        );
    }

    #[test]
    fn leaves_uuids_and_words_that_pass_by_chance() {
        check(Iban, "be391234-5678-4123-8123-123456789abc 12345678-1234-4123-be39-123456784123");
        check(Iban, "NO77 one was there");
    }

    #[test]
    fn leaves_a_wrong_checksum_length_or_country() {
        check(Iban, "GB84TEST10203012345679, GB84TEST102030123456780, XGB84TEST10203012345678");
        check(Iban, "DE9810020030012345678, ZZ55100200300123456789");
    }
}
