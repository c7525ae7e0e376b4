//! What holds across the kinds. Each kind's own examples are beside it.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{Kind, find};

/// Asserts that exactly the parts between « and » are found.
#[track_caller]
pub(super) fn check(kind: Kind, marked: &str) {
    let mut text = marked.replace(['«', '»'], "");
    for (range, _) in find(&text, &[kind].into()).into_iter().rev() {
        text.insert(range.end, '»');
        text.insert(range.start, '«');
    }
    assert_eq!(text, marked);
}

fn all(text: &str) -> Vec<(&str, Kind)> {
    find(text, &Kind::ALL.into()).into_iter().map(|(range, kind)| (&text[range], kind)).collect()
}

#[test]
fn a_kind_has_one_word_everywhere() {
    for kind in Kind::ALL {
        assert_eq!(kind.to_string().parse::<Kind>().unwrap(), kind);
        assert_eq!(serde_json::to_value(kind).unwrap(), kind.to_string());
    }
    assert!("name".parse::<Kind>().is_err());
}

#[test]
fn only_the_kinds_asked_for_are_found() {
    check(Kind::Email, "4111111111111111 «ida@example.org» 192.0.2.7");
    assert_eq!(find("ida@example.org", &[].into()), []);
}

#[test]
fn overlapping_values_become_one() {
    assert_eq!(all("+12025550142@example.org"), [("+12025550142@example.org", Kind::Phone)]);
    assert_eq!(all("4111111111111111@example.org"), [("4111111111111111@example.org", Kind::Email)]);
    assert_eq!(all("phone or SSN: 512-34-5678"), [("512-34-5678", Kind::NationalNumber)]);
}

#[test]
fn escapes_count_as_what_they_stand_for() {
    assert_eq!(all(r#""\ud83d\ude00\n202\u2011555\u20110142\t""#), [(r"202\u2011555\u20110142", Kind::Phone)]);
    assert_eq!(all(r"C:\\nina@example.org"), [("nina@example.org", Kind::Email)]);
}

#[test]
fn ordinary_tool_results_hold_nothing() {
    for text in [
        "2024-01-15T10:30:45.123456+01:00 03/04/2024 05:06:07 +0100 Mon, 01 Jan 2024 09:15:00 20240115-103045",
        r#"{"message":"ok","created":1735689600,"at":1735689600123,"ns":1735689600123456789,"took":0.0123456789}"#,
        "41111111-1111-1111-8111-411111111111 01234567-0123-4567-8901-234567890123 9f86d081884c7d659a2feaa0c55ad015",
        "cloister-sealed-41111111111111114111111111111111 cloister-sealed-de4111111111111111abcdefabcdefab",
        "postgres://app:cloister-sealed-0123456789abcdef0123456789abcdef@db.example.org/app",
        "rustc 1.95.0, 6.8.0-45-generic, 10.0.19045.3803, 2.0.0-rc.1+20240115, std::net::Ipv6Addr",
        "$1,234,567.89, 1 234 567,89 €, 1.234.567,89, +3.25%, 51.507351 -0.127758",
        "order 112-1234567-1234567, INV-2024-000123, #1234567890, ISBN 978-0-306-40615-7",
        "00000010 01 02 03 04 05 06 07 08 09 10 11 12 13 14 15 16",
    ] {
        assert_eq!(all(text), [], "{text}");
    }
}

/// In quadratic time these would take minutes.
#[test]
fn long_repetitions_hold_nothing() {
    for piece in ["1", "1 ", "1.", "1:", "a", "a@", "a.", "@a-", "(1)", "+", "\\"] {
        assert_eq!(all(&piece.repeat(100_000 / piece.len())), [], "{piece}");
    }
}

/// Pieces of every format, since random characters alone would never get far into one.
fn piece() -> impl Strategy<Value = String> {
    let pieces = "4111111111111111|4111 |512-34-5678|202-555-0142|+44 |(|)|(+|ida@|example.org|192.0.2.7|2001:db8|::|\
        DE44|AB|X|RSSMRA|phone |ssn |card | ext. |x| |-|.|/|:|_|\\|\\n|\\u00a0|\\u|\u{a0}|\u{2013}|é|ß|４";
    prop_oneof![
        6 => prop::sample::select(pieces.split('|').collect::<Vec<_>>()).prop_map(String::from),
        3 => (0..100_000_u32, 1..6_usize).prop_map(|(number, length)| format!("{number:05}")[..length].to_owned()),
        1 => any::<char>().prop_map(String::from),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 3000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn uuids_hashes_and_handles_hold_nothing(id: u128) {
        let hex = format!("{id:032x}");
        let uuid = [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-");
        let text = format!("card {uuid}, phone {uuid}, ssn {uuid}, phone {hex}, phone cloister-sealed-{hex}");
        prop_assert_eq!(all(&text), []);
    }

    #[test]
    fn fractions_hold_nothing(mantissa in 1.0..10.0_f64, exponent in -2..9) {
        let number = mantissa * 10_f64.powi(exponent);
        let text = format!("{number}, {number:.14}, -{number:.6}, {number:.2}");
        prop_assert_eq!(all(&text), []);
    }

    #[test]
    fn ranges_are_ordered_disjoint_and_on_boundaries(pieces in prop::collection::vec(piece(), 0..24)) {
        let text = pieces.concat();
        let mut previous_end = 0;
        for (range, _) in find(&text, &Kind::ALL.into()) {
            prop_assert!(previous_end <= range.start && range.start < range.end);
            prop_assert!(text.is_char_boundary(range.start) && text.is_char_boundary(range.end));
            previous_end = range.end;
        }
    }
}
