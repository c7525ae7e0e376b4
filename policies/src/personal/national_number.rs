//! Numbers that states give to people.

use super::context::{Label, at, can_end, can_start};
use super::digits::{number, values};

/// Keywords that serve for every country.
const ANY_COUNTRY: &str = "nationalid nationalnumber taxid taxnumber taxpayer tin";
const SSN: &str = "itin socialsecurity ss ssn ssns";
const NIR: &str = "insee nir secu securite";

struct Format {
    /// `9` is a digit, `A` a letter, `X` either, `-` a dash, and `_` a space, dash or dot that may be left out.
    shape: &'static str,
    /// Takes the digits and letters alone, in upper case.
    is_valid: fn(&[u8]) -> bool,
    keywords: &'static str,
    /// Whether the shape and the check are rare enough by chance to need no keyword.
    is_distinctive: bool,
}

const FORMATS: [Format; 11] = [
    Format { shape: "999-99-9999", is_valid: is_us_ssn, keywords: SSN, is_distinctive: true },
    Format { shape: "999_99_9999", is_valid: is_us_ssn, keywords: SSN, is_distinctive: false },
    Format { shape: "AA_99_99_99_A", is_valid: is_uk_nino, keywords: "insurance ni nino", is_distinctive: true },
    Format { shape: "999_999_9999", is_valid: is_uk_nhs, keywords: "nhs", is_distinctive: false },
    Format { shape: "99_999_999_A", is_valid: is_spanish_dni, keywords: "dni nif", is_distinctive: false },
    Format { shape: "99999999A", is_valid: is_spanish_dni, keywords: "dni nif", is_distinctive: true },
    Format { shape: "A_9999999_A", is_valid: is_spanish_nie, keywords: "nie nif", is_distinctive: true },
    Format { shape: "9_99_99_9X_999_999_99", is_valid: is_french_nir, keywords: NIR, is_distinctive: true },
    Format { shape: "AAA_AAA_XXAXX_AXXXA", is_valid: is_italian_code, keywords: "fiscale", is_distinctive: true },
    Format { shape: "9999_99_999", is_valid: is_dutch_bsn, keywords: "bsn burgerservicenummer", is_distinctive: false },
    Format {
        shape: "99_999_999_999",
        is_valid: is_german_tax_id,
        keywords: "identifikationsnummer idnr steuerid steueridentifikationsnummer",
        is_distinctive: false,
    },
];

pub(super) fn end(text: &[u8], start: usize) -> Option<usize> {
    if !text[start].is_ascii_alphanumeric() || !can_start(text, start) {
        return None;
    }
    FORMATS.iter().find_map(|format| {
        let end = shape_end(format.shape, text, start).filter(|end| can_end(text, *end))?;
        let characters = text[start..end].iter().filter(|byte| byte.is_ascii_alphanumeric());
        if !(format.is_valid)(&characters.map(u8::to_ascii_uppercase).collect::<Vec<_>>()) {
            return None;
        }
        let label = Label::before(text, start);
        // In lower case, "at 10 12 14 a" would be a national insurance number.
        let is_prose = text[start..end].contains(&b' ') && text[start..end].iter().any(u8::is_ascii_lowercase);
        let is_fraction = text[start..end].iter().filter(|byte| !byte.is_ascii_digit()).eq(b".");
        let stands_alone = format.is_distinctive && !is_prose && !is_fraction && !label.is_impersonal();
        (stands_alone || label.has(format.keywords) || label.has(ANY_COUNTRY)).then_some(end)
    })
}

fn shape_end(shape: &str, text: &[u8], start: usize) -> Option<usize> {
    shape.bytes().try_fold(start, |index, wanted| match (wanted, at(text, index)) {
        (b'9' | b'X', b'0'..=b'9')
        | (b'A' | b'X', b'A'..=b'Z' | b'a'..=b'z')
        | (b'-', b'-')
        | (b'_', b' ' | b'-' | b'.') => Some(index + 1),
        (b'_', _) => Some(index),
        _ => None,
    })
}

/// Areas from 900 are taxpayer numbers (ITINs), which have groups of their own.
fn is_us_ssn(digits: &[u8]) -> bool {
    match (number(&digits[..3]), number(&digits[3..5]), number(&digits[5..])) {
        (0 | 666, _, _) | (_, 0, _) | (_, _, 0) => false,
        (900.., group, _) => matches!(group, 50..=65 | 70..=88 | 90..=92 | 94..=99),
        _ => true,
    }
}

fn is_uk_nino(code: &[u8]) -> bool {
    !code[..2].iter().any(|letter| b"DFIQUV".contains(letter))
        && code[1] != b'O'
        && !matches!(&code[..2], b"BG" | b"GB" | b"KN" | b"NK" | b"NT" | b"TN" | b"ZZ")
        && matches!(code[8], b'A'..=b'D')
}

fn is_uk_nhs(digits: &[u8]) -> bool {
    descending_sum(digits).is_multiple_of(11)
}

/// The last digit has the weight -1, which is 10 modulo 11.
fn is_dutch_bsn(digits: &[u8]) -> bool {
    (descending_sum(digits) + 9 * number(&digits[8..])).is_multiple_of(11)
}

/// The digits times their places, counted from 1 at the right.
fn descending_sum(digits: &[u8]) -> u64 {
    values(digits).rev().zip(1..).map(|(digit, weight)| digit * weight).sum()
}

fn is_spanish_dni(code: &[u8]) -> bool {
    b"TRWAGMYFPDXBNJZSQVHLCKE"[(number(&code[..8]) % 23) as usize] == code[8]
}

/// A DNI with X, Y or Z for a first digit of 0, 1 or 2.
fn is_spanish_nie(code: &[u8]) -> bool {
    matches!(code[0], b'X'..=b'Z') && is_spanish_dni(&[&[code[0] - b'X' + b'0'], &code[1..]].concat())
}

fn is_french_nir(code: &[u8]) -> bool {
    // Corsica's departments count as 19 and 18.
    let department: &[u8] = match &code[5..7] {
        b"2A" => b"19",
        b"2B" => b"18",
        digits @ [_, b'0'..=b'9'] => digits,
        _ => return false,
    };
    matches!(code[0], b'1'..=b'4' | b'7' | b'8')
        && matches!(number(&code[3..5]), 1..=12 | 20..=42 | 50..)
        && 97 - number(&[&code[..5], department, &code[7..13]].concat()) % 97 == number(&code[13..])
}

/// The codice fiscale. Where two people would share one, the letters L to V replace digits.
fn is_italian_code(code: &[u8]) -> bool {
    const ODD_PLACES: [u8; 26] =
        [1, 0, 5, 7, 9, 13, 15, 17, 19, 21, 2, 4, 18, 20, 11, 3, 6, 8, 12, 14, 16, 10, 22, 25, 24, 23];
    let rank = |character: u8| character - if character.is_ascii_digit() { b'0' } else { b'A' };
    let sum = code[..15].iter().enumerate().fold(0, |sum, (index, &character)| {
        (sum + if index % 2 == 0 { ODD_PLACES[usize::from(rank(character))] } else { rank(character) }) % 26
    });
    // The last digit to be replaced is kept in practice, and requiring it rules out ordinary words.
    code[6].is_ascii_digit()
        && [7, 9, 10, 12, 13, 14].iter().all(|index| b"0123456789LMNPQRSTUV".contains(&code[*index]))
        && b"ABCDEHLMPRST".contains(&code[8])
        && sum == rank(code[15])
}

/// The check is ISO 7064's MOD 11,10.
fn is_german_tax_id(digits: &[u8]) -> bool {
    let product = values(&digits[..10]).fold(10, |product, digit| ((digit + product + 9) % 10 + 1) * 2 % 11);
    digits[0] != b'0' && (product + number(&digits[10..])) % 10 == 1
}

#[cfg(test)]
mod tests {
    use crate::personal::Kind::NationalNumber;
    use crate::personal::tests::check;

    #[test]
    fn distinctive_numbers_need_no_keyword() {
        check(NationalNumber, "«512-34-5678», «512\u{2011}34\u{2011}5678», «912-70-5678», «AB 12 34 56 C»");
        check(
            NationalNumber,
            "«12345678Z», «X-1234567-L», «2 84 05 75 123 456 72», «190112A00432197», «BNCLRA90E57F205I»",
        );
    }

    #[test]
    fn bare_digits_need_a_keyword() {
        for (keyword, digits) in [
            ("social security number", "512 34 5678"),
            ("taxId", "512345678"),
            ("NHS no.", "999 123 4578"),
            ("DNI", "12.345.678-Z"),
            ("BSN", "111222333"),
            ("Steuer-ID", "47123698040"),
        ] {
            check(NationalNumber, &format!("{keyword}: «{digits}», other: {digits}"));
        }
    }

    #[test]
    fn leaves_numbers_that_break_their_rules() {
        check(NationalNumber, "000-34-5678 666-34-5678 912-34-5678 512-00-5678 512-34-0000 1-512-34-5678");
        check(NationalNumber, "GB123456C, DA123456C, AB123456E, at 10 12 14 a, 12345678A, X1234567A");
        check(NationalNumber, "2 84 05 75 123 456 73, BNCLRA90E57F205J, order 512-34-5678");
        check(NationalNumber, "NHS 999 123 4579, BSN 111222334, Steuer-ID 47123698041");
    }
}
