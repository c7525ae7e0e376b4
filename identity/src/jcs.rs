//! Canonical JSON (RFC 8785), and a reader for JSON that is about to be canonicalised.

use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Number, Value};

/// The longest text that [`parse`] reads, in bytes.
pub const MAX_LENGTH: usize = 1 << 20;
const MAX_DEPTH: usize = 32;
/// Beyond this, two integers can share a double, and so a signature.
const MAX_EXACT_INTEGER: u64 = 1 << 53;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct InvalidJson(String);

/// The one spelling of `value`. Every number is taken as a double.
pub fn canonical(value: &Value) -> String {
    let mut text = String::new();
    write(value, &mut text);
    text
}

/// Reads JSON that means one thing to every reader: no key twice, and no integer finer than a double.
pub fn parse(bytes: &[u8]) -> Result<Value, InvalidJson> {
    if bytes.len() > MAX_LENGTH {
        return Err(InvalidJson(format!("the JSON is over the limit of {MAX_LENGTH} bytes")));
    }
    let mut reader = serde_json::Deserializer::from_slice(bytes);
    let value = strictly(&mut reader).and_then(|value| reader.end().map(|()| value));
    value.map_err(|fault| InvalidJson(fault.to_string()))
}

/// As [`parse`], for a value inside a larger message.
pub(crate) fn strictly<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Value, D::Error> {
    Strict { depth: 0 }.deserialize(deserializer)
}

fn write(value: &Value, text: &mut String) {
    match value {
        // serde_json escapes exactly the characters that RFC 8785 does, in the same way.
        Value::Null | Value::Bool(_) | Value::String(_) => text.push_str(&value.to_string()),
        Value::Number(number) => text.push_str(&ecmascript(number)),
        Value::Array(items) => {
            text.push('[');
            for (index, item) in items.iter().enumerate() {
                text.extend((index > 0).then_some(','));
                write(item, text);
            }
            text.push(']');
        }
        Value::Object(members) => {
            let mut members: Vec<_> = members.iter().collect();
            members.sort_by(|(left, _), (right, _)| left.encode_utf16().cmp(right.encode_utf16()));
            text.push('{');
            for (index, (name, member)) in members.into_iter().enumerate() {
                text.extend((index > 0).then_some(','));
                text.push_str(&Value::from(name.as_str()).to_string());
                text.push(':');
                write(member, text);
            }
            text.push('}');
        }
    }
}

/// `Number::toString` of ECMA-262.
fn ecmascript(number: &Number) -> String {
    let double = number.as_f64().expect("a JSON number is a finite double");
    if double == 0.0 {
        return "0".into();
    }
    let (digits, point) = shortest_digits(double.abs());
    let places = point.unsigned_abs() as usize;
    let unsigned = match point {
        1..=21 if digits.len() <= places => format!("{digits:0<places$}"),
        1..=21 => format!("{}.{}", &digits[..places], &digits[places..]),
        -5..=0 => format!("0.{}{digits}", "0".repeat(places)),
        _ if digits.len() == 1 => format!("{digits}e{:+}", point - 1),
        _ => format!("{}.{}e{:+}", &digits[..1], &digits[1..], point - 1),
    };
    if double < 0.0 { format!("-{unsigned}") } else { unsigned }
}

/// The digits, and how many of them stand before the decimal point.
fn shortest_digits(positive: f64) -> (String, i32) {
    // Between two shortest forms serde_json picks the even one, as ECMAScript does. Rust's own formatter rounds up.
    let text = Value::from(positive).to_string();
    let (mantissa, exponent) = text.split_once('e').unwrap_or((&text, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let exponent: i32 = exponent.parse().expect("serde_json writes a decimal exponent");
    let all = format!("{whole}{fraction}");
    let digits = all.trim_start_matches('0');
    (digits.trim_end_matches('0').into(), exponent + digits.len() as i32 - fraction.len() as i32)
}

#[derive(Clone, Copy)]
struct Strict {
    depth: usize,
}

impl Strict {
    fn deeper<E: de::Error>(self) -> Result<Self, E> {
        if self.depth == MAX_DEPTH {
            return Err(E::custom(format_args!("the JSON is nested more than {MAX_DEPTH} deep")));
        }
        Ok(Self { depth: self.depth + 1 })
    }
}

impl<'de> DeserializeSeed<'de> for Strict {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Strict {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(if value <= MAX_EXACT_INTEGER { value.into() } else { (value as f64).into() })
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(if value.unsigned_abs() <= MAX_EXACT_INTEGER { value.into() } else { (value as f64).into() })
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut source: A) -> Result<Value, A::Error> {
        let (inner, mut items) = (self.deeper()?, Vec::new());
        while let Some(item) = source.next_element_seed(inner)? {
            items.push(item);
        }
        Ok(items.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut source: A) -> Result<Value, A::Error> {
        let (inner, mut members) = (self.deeper()?, Map::new());
        while let Some(name) = source.next_key::<String>()? {
            if members.contains_key(&name) {
                let shown: String = name.chars().take(64).collect();
                return Err(de::Error::custom(format_args!("the key {shown:?} appears twice")));
            }
            members.insert(name, source.next_value_seed(inner)?);
        }
        Ok(members.into())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::{any_json, damaged, for_all, vector};

    fn refusal(text: &str) -> String {
        parse(text.as_bytes()).unwrap_err().to_string()
    }

    #[test]
    fn the_published_vectors_pass() {
        for name in ["arrays", "french", "structures", "unicode", "values", "weird"] {
            let Some(input) = vector(&format!("jcs-rfc8785/input/{name}.json")) else { return };
            let output = vector(&format!("jcs-rfc8785/output/{name}.json")).unwrap();
            assert_eq!(canonical(&parse(&input).unwrap()).as_bytes(), output, "{name}");
        }
    }

    #[test]
    fn numbers_are_written_as_ecmascript_writes_them() {
        for (input, output) in [
            ("-0.0", "0"),
            ("100.0", "100"),
            ("-12.50", "-12.5"),
            ("1e20", "100000000000000000000"),
            ("1e21", "1e+21"),
            ("12e21", "1.2e+22"),
            ("1e-6", "0.000001"),
            ("1e-7", "1e-7"),
            ("0.25", "0.25"),
            ("5e-324", "5e-324"),
            ("1.7976931348623157e308", "1.7976931348623157e+308"),
            ("18446744073709551615", "18446744073709552000"),
            // Halfway between two shortest forms.
            ("1125899906842624.25", "1125899906842624.2"),
            ("1125899906842624.75", "1125899906842624.8"),
        ] {
            assert_eq!(canonical(&parse(input.as_bytes()).unwrap()), output);
        }
    }

    #[test]
    fn keys_are_sorted_by_utf16_units() {
        assert_eq!(
            canonical(&json!({ "\u{ff61}": 1, "\u{10000}": 2, "a": 3 })),
            "{\"a\":3,\"\u{10000}\":2,\"\u{ff61}\":1}"
        );
    }

    #[test]
    fn integers_that_share_a_signature_are_read_as_one_value() {
        assert_eq!(parse(b"9007199254740992").unwrap().as_u64(), Some(1 << 53));
        assert_eq!(parse(b"18014398509481985"), parse(b"18014398509481984"));
        assert_eq!(parse(b"-18014398509481985"), parse(b"-18014398509481984"));
    }

    #[test]
    fn a_key_twice_is_refused_however_it_is_spelled() {
        assert!(parse(br#"{"a":{"a":1,"b":2}}"#).is_ok());
        assert!(refusal(r#"{"a":{"a":1,"\u0061":2}}"#).starts_with(r#"the key "a" appears twice"#));
    }

    #[test]
    fn depth_length_and_trailing_text_are_limited() {
        let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
        assert!(parse(nested(32).as_bytes()).is_ok());
        assert!(refusal(&nested(33)).starts_with("the JSON is nested more than 32 deep"));
        let padded = |length| " ".repeat(length - 1) + "1";
        assert!(parse(padded(MAX_LENGTH).as_bytes()).is_ok());
        assert_eq!(refusal(&padded(MAX_LENGTH + 1)), "the JSON is over the limit of 1048576 bytes");
        assert!(refusal("{} {}").starts_with("trailing characters"));
    }

    #[test]
    fn any_double_reads_back_exactly() {
        for_all(proptest::prelude::any::<f64>(), |double| {
            assert_eq!(parse(canonical(&double.into()).as_bytes()).unwrap().as_f64(), Some(double));
        });
    }

    #[test]
    fn the_canonical_form_is_its_own() {
        let is_stable = |text: String| assert_eq!(canonical(&parse(text.as_bytes()).unwrap()), text);
        for_all(any_json(), |json| is_stable(canonical(&json)));
        for_all(damaged(r#"{"a":[1.5e3,-20,"\ud83d\ude00\n"],"b":{"c":null}}"#.into()), |bytes| {
            parse(&bytes).iter().map(canonical).for_each(is_stable);
        });
    }
}
