//! Payment cards: 12 to 19 digits that pass Luhn's check.

use std::ops::RangeInclusive;

use super::context::{Label, at, can_end, can_start, run};
use super::digits::{number, passes_luhn};

const LENGTHS: RangeInclusive<usize> = 12..=19;
const KEYWORDS: &str = "amex card cardnumber cards carte cc ccn credit creditcard debit diners jcb kreditkarte \
    maestro mastercard pan tarjeta unionpay visa";

pub(super) fn end(text: &[u8], start: usize) -> Option<usize> {
    if !text[start].is_ascii_digit() || !can_start(text, start) {
        return None;
    }
    let mut digits = Vec::new();
    let mut index = start;
    let mut separator = None;
    let mut longest = None;
    // An expiry date or a security code may follow, so each group is tried as the last.
    loop {
        let length = run(text, index, LENGTHS.end() + 1, |byte| byte.is_ascii_digit());
        // A long group after the first is a fraction, or another number.
        if length == 0 || (length > 7 && !digits.is_empty()) || digits.len() + length > *LENGTHS.end() {
            return longest;
        }
        digits.extend_from_slice(&text[index..index + length]);
        index += length;
        if LENGTHS.contains(&digits.len()) && can_end(text, index) && is_card(&digits, text, start) {
            longest = Some(index);
        }
        // Cards are printed in fours, or as 4-6-5 and 4-6-4.
        let is_printed_group = length == 4 || (length == 6 && digits.len() == 10);
        let next = at(text, index);
        if !is_printed_group || !matches!(next, b' ' | b'-' | b'.') || *separator.get_or_insert(next) != next {
            return longest;
        }
        index += 1;
    }
}

fn is_card(digits: &[u8], text: &[u8], start: usize) -> bool {
    if !passes_luhn(digits) || digits.iter().all(|digit| *digit == digits[0]) {
        return false;
    }
    let label = Label::before(text, start);
    // Ranges change, so a keyword stands in for one. Unix times start with 1, and are common beside any word.
    if is_issued(digits) { !label.is_impersonal() } else { digits[0] != b'1' && label.has(KEYWORDS) }
}

fn is_issued(digits: &[u8]) -> bool {
    matches!(
        (number(&digits[..4]), digits.len()),
        (4000..=4999, 13 | 16 | 19) // Visa
            | (2221..=2720 | 5100..=5599, 16) // Mastercard
            | (3400..=3499 | 3700..=3799, 15) // American Express
            | (3000..=3059 | 3095 | 3600..=3699 | 3800..=3999, 14 | 16) // Diners Club
            | (6011 | 6440..=6599, 16 | 19) // Discover
            | (3500..=3599, 16 | 19) | (1800 | 2131, 15) // JCB
            | (6200..=6299 | 8100..=8171, 16..=19) // UnionPay
            | (5018 | 5020 | 5038 | 5893 | 6304 | 6759 | 6761..=6763, _) // Maestro
            | (2200..=2204 | 5019 | 5080..=5089 | 6000..=6099 | 9792, 16) // Mir, Dankort, RuPay, Troy
    )
}

#[cfg(test)]
mod tests {
    use crate::personal::Kind::Card;
    use crate::personal::tests::check;

    #[test]
    fn finds_cards_as_they_are_printed() {
        check(Card, "«4111111111111111», «5555-5555-5555-4444» or «3782 822463 10005».");
        check(Card, "«4111 1111 1111 1111» 12/29 «4111\u{a0}1111\u{a0}1111\u{a0}1111» 123");
        check(Card, "2024 «4111 1111 1111 1111» «4111 1111 1111 1111 003»");
        check(Card, "カード«４１１１１１１１１１１１１１１１»です");
    }

    #[test]
    fn an_unknown_issuer_needs_a_keyword() {
        check(Card, r#"{"cardNumber": "«9000000000000001»", "other": "9000000000000001"}"#);
    }

    #[test]
    fn leaves_near_misses() {
        check(Card, "card 4111111111111112, card 0000 0000 0000 0000, card 1700000000004, 41111111111111111111");
        check(Card, "0.4111111111111111 4111111111111111.5 ORD-4111111111111111 41 11 11 11 11 11 11 11");
        check(Card, r#"{"order_id": 4111111111111111}"#);
    }
}
