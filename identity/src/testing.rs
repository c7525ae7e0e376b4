//! What this crate's tests share.

use std::io::Write;
use std::path::Path;

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::Value;

use crate::{SigningKey, jcs};

pub const NOW: u64 = 1_800_000_000;

pub fn key(number: u8) -> SigningKey {
    SigningKey::from_seed(&[number; 32])
}

/// A published test vector. Without `../shared/vectors` beside the checkout, says so and gives none.
pub fn vector(name: &str) -> Option<Vec<u8>> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/vectors");
    if !folder.exists() {
        // Not `eprintln!`, which the test harness would swallow.
        writeln!(std::io::stderr(), "skipping the vector {name}: ../shared/vectors is absent").ok();
        return None;
    }
    Some(std::fs::read(folder.join(name)).unwrap())
}

pub fn json_vector(name: &str) -> Option<Value> {
    vector(name).map(|bytes| jcs::parse(&bytes).unwrap())
}

pub fn for_all<S: Strategy>(values: S, holds: impl Fn(S::Value)) {
    let config = Config { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let outcome = TestRunner::new(config).run(&values, |value| {
        holds(value);
        Ok(())
    });
    outcome.unwrap();
}

/// `original` after one or two bytes were changed, added or dropped.
pub fn damaged(original: String) -> impl Strategy<Value = Vec<u8>> {
    prop::collection::vec((0..3, any::<Index>(), 0x20..0x7f_u8), 1..3).prop_map(move |edits| {
        let mut bytes = original.clone().into_bytes();
        for (kind, place, byte) in edits {
            let place = place.index(bytes.len());
            match kind {
                0 => bytes[place] = byte,
                1 => bytes.insert(place, byte),
                _ => drop(bytes.remove(place)),
            }
        }
        bytes
    })
}

pub fn any_json() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        any::<f64>().prop_map(Value::from),
        "(?s).{0,8}".prop_map(Value::from),
    ];
    leaf.prop_recursive(3, 24, 4, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
            prop::collection::vec((".{0,3}", inner), 0..4).prop_map(Value::from_iter),
        ]
    })
}

/// `original` with one of its values, at any depth, replaced by any other.
pub fn reshaped(original: Value) -> impl Strategy<Value = Value> {
    (any::<Index>(), any_json()).prop_map(move |(place, replacement)| {
        let (mut json, places) = (original.clone(), pointers(&original));
        *json.pointer_mut(place.get::<String>(&places)).unwrap() = replacement;
        json
    })
}

fn pointers(json: &Value) -> Vec<String> {
    let items = json.as_array().into_iter().flatten().enumerate().map(|(index, item)| (index.to_string(), item));
    let members = json.as_object().into_iter().flatten().map(|(name, member)| (name.clone(), member));
    let with_inner = |(name, child): (String, &Value)| {
        pointers(child).into_iter().chain([String::new()]).map(move |inner| format!("/{name}{inner}"))
    };
    items.chain(members).flat_map(with_inner).collect()
}
