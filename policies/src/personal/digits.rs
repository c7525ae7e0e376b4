//! Arithmetic on ASCII digits, for the checksums.

/// The number that up to 19 digits spell.
pub(super) fn number(digits: &[u8]) -> u64 {
    values(digits).fold(0, |number, digit| number * 10 + digit)
}

pub(super) fn values(digits: &[u8]) -> impl DoubleEndedIterator<Item = u64> {
    digits.iter().map(|digit| u64::from(digit & 0xf))
}

pub(super) fn passes_luhn(digits: &[u8]) -> bool {
    let doubled = |(place, digit)| if place % 2 == 1 { digit * 2 % 10 + digit / 5 } else { digit };
    values(digits).rev().enumerate().map(doubled).sum::<u64>().is_multiple_of(10)
}
