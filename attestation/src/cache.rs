//! Parsed certificates and collateral, keyed by their exact bytes.
//!
//! An entry remembers which key verified its signature and nothing else, so a hit can never change a verdict.

use std::collections::BTreeMap;
use std::mem;
use std::sync::{Arc, Mutex, PoisonError};

use crate::verdict::Fault;

/// The bytes of input that one generation of one cache may hold.
const GENERATION_BYTES: usize = 2 << 20;

/// When the young generation is full it replaces the old one. Entries in use move back, so they survive.
pub(crate) struct Cache<T>(Mutex<Generations<T>>);

/// Trees, because comparing a long key is much cheaper than hashing it.
struct Generations<T> {
    young: BTreeMap<Box<[u8]>, Arc<T>>,
    old: BTreeMap<Box<[u8]>, Arc<T>>,
    young_bytes: usize,
}

impl<T> Default for Cache<T> {
    fn default() -> Self {
        Self(Mutex::new(Generations { young: BTreeMap::new(), old: BTreeMap::new(), young_bytes: 0 }))
    }
}

impl<T> Cache<T> {
    pub fn get(&self, bytes: &[u8], parse: impl FnOnce(&[u8]) -> Result<T, Fault>) -> Result<Arc<T>, Fault> {
        let lock = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let aged = {
            let mut generations = lock();
            if let Some(entry) = generations.young.get(bytes) {
                return Ok(entry.clone());
            }
            generations.old.remove(bytes)
        };
        let entry = aged.map_or_else(|| parse(bytes).map(Arc::new), Ok)?;
        let mut generations = lock();
        if generations.young_bytes + bytes.len() > GENERATION_BYTES {
            generations.old = mem::take(&mut generations.young);
            generations.young_bytes = 0;
        }
        generations.young_bytes += bytes.len();
        generations.young.insert(bytes.into(), entry.clone());
        Ok(entry)
    }

    pub fn get_all(&self, all: &[Vec<u8>], parse: fn(&[u8]) -> Result<T, Fault>) -> Result<Vec<Arc<T>>, Fault> {
        all.iter().map(|bytes| self.get(bytes, parse)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn size_is_bounded_and_entries_in_use_survive() {
        let cache = Cache::default();
        let in_use = cache.get(b"in use", |_| Ok(0)).unwrap();
        for number in 0..10_000_u32 {
            cache.get(&number.to_le_bytes().repeat(256), |_| Ok(number)).unwrap();
            assert!(Arc::ptr_eq(&in_use, &cache.get(b"in use", |_| Ok(1)).unwrap()));
        }
        let generations = cache.0.lock().unwrap();
        let held: usize = generations.young.keys().chain(generations.old.keys()).map(|key| key.len()).sum();
        assert!(held <= 2 * GENERATION_BYTES);
    }
}
