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
