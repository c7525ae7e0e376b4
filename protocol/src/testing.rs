//! What the tests of the agent protocols share.

use http::request::Parts;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

/// The head of a request, from a line such as `GET /tasks`.
pub fn head(line: &str) -> Parts {
    let (method, target) = line.split_once(' ').unwrap();
    http::Request::builder().method(method).uri(target).body(()).unwrap().into_parts().0
}

pub fn seeded() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() }
}

/// `good` with a few bytes changed, put in or taken out, and mostly ones that mean something to a parser.
pub fn spoiled(good: &[u8]) -> impl Strategy<Value = Vec<u8>> + use<> {
    let byte = prop_oneof![3 => select(&b"\"\\{}[](),:;= \r\n0a"[..]), 1 => any::<u8>()];
    let good = good.to_vec();
    prop::collection::vec((any::<Index>(), 0..2usize, prop::option::of(byte)), 1..4).prop_map(move |edits| {
        let mut bytes = good.clone();
        for (place, removed, added) in edits {
            let at = place.index(bytes.len());
            bytes.splice(at..at + removed, added);
        }
        bytes
    })
}
