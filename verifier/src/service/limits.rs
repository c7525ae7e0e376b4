//! How much a caller may ask, and how often.

use std::collections::HashMap;
use std::hash::Hash;
use std::num::{NonZeroU16, NonZeroU32};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use cloister_protocol::limits::Pace;

use crate::Error;

/// The deepest real request, a run's policy with its floors, has under half of this.
const MAX_DEPTH: usize = 16;
/// A caller may use this much of their allowance at once.
const BURST: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// For each owner, and for each address.
    pub requests_per_second: NonZeroU32,
    /// Each run under way holds one.
    pub connections: NonZeroU16,
}

impl Default for Limits {
    fn default() -> Self {
        // Under the 1024 open files that a process often gets.
        let connections = NonZeroU16::new(900).expect("it is not zero");
        Self { requests_per_second: NonZeroU32::new(1000).expect("it is not zero"), connections }
    }
}

/// Keeps, for each caller, the time by which their requests so far are paid for.
pub struct Rate<K> {
    per_second: NonZeroU32,
    paid_by: Mutex<HashMap<K, Pace>>,
}

impl<K: Eq + Hash> Rate<K> {
    pub fn new(per_second: NonZeroU32) -> Self {
        Self { per_second, paid_by: Mutex::default() }
    }

    pub fn charge(&self, caller: K, now: Instant) -> Result<(), Error> {
        let mut paid_by = self.paid_by.lock().unwrap_or_else(PoisonError::into_inner);
        if paid_by.len() == paid_by.capacity() {
            paid_by.retain(|_, pace| !pace.is_paid(now));
        }
        if paid_by.entry(caller).or_default().charge(Duration::from_secs(1) / self.per_second.get(), BURST, now) {
            return Ok(());
        }
        Err(Error::Busy(format!("{} requests a second from one caller", self.per_second)))
    }
}

pub fn check_depth(json: &[u8]) -> Result<(), Error> {
    let (mut depth, mut in_text, mut bytes) = (0_usize, false, json.iter());
    while let Some(byte) = bytes.next() {
        match (byte, in_text) {
            (b'"', _) => in_text = !in_text,
            (b'\\', true) => drop(bytes.next()),
            (b'[' | b'{', false) if depth == MAX_DEPTH => return Err(Error::TooDeep(MAX_DEPTH)),
            (b'[' | b'{', false) => depth += 1,
            (b']' | b'}', false) => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_caller_past_the_rate_waits_and_holds_up_nobody_else() {
        let (rate, start) = (Rate::new(NonZeroU32::new(10).unwrap()), Instant::now());
        let granted = |caller, after| (0..100).filter(|_| rate.charge(caller, start + after).is_ok()).count();
        assert_eq!([granted("a", Duration::ZERO), granted("b", Duration::ZERO)], [20, 20]);
        assert_eq!(granted("a", Duration::from_millis(500)), 5);
    }

    #[test]
    fn callers_who_have_gone_are_forgotten() {
        let (rate, start) = (Rate::new(NonZeroU32::new(10).unwrap()), Instant::now());
        (0..10_000).for_each(|caller| rate.charge(caller, start + Duration::from_secs(caller)).unwrap());
        assert!(rate.paid_by.lock().unwrap().capacity() < 16);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn depth_is_that_of_the_json_whatever_its_text_holds(texts in prop::collection::vec(r#"[\[\]{}"\\a]{0,6}"#, 0..32)) {
            let nested = texts.iter().fold(serde_json::Value::Null, |inner, text| serde_json::json!({ text: inner }));
            prop_assert_eq!(check_depth(nested.to_string().as_bytes()).is_ok(), texts.len() <= MAX_DEPTH);
        }
    }

    #[test]
    fn only_brackets_outside_text_count() {
        assert!(check_depth("[".repeat(MAX_DEPTH).as_bytes()).is_ok());
        assert!(check_depth("[".repeat(MAX_DEPTH + 1).as_bytes()).is_err());
        assert!(check_depth(format!(r#"["\"{}"]"#, "[".repeat(99)).as_bytes()).is_ok());
        assert!(check_depth(format!(r#"["\\",{}"#, "[".repeat(99)).as_bytes()).is_err());
    }
}
