//! The nonces that could still be replayed.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, HashSet};

use aws_lc_rs::digest::{SHA256, digest};
use cloister_identity::WebDid;

use super::Fault;

/// With signatures that last five minutes, one DID may make 27 requests a second for ever.
const PER_DID: usize = 8192;
/// Whoever has a host can make any number of DIDs on it.
const PER_HOST: usize = 4 * PER_DID;
/// About 12 MiB.
const IN_ALL: usize = 4 * PER_HOST;

type Hash = [u8; 16];

/// A replay cache. When it is full it refuses requests, and never forgets a nonce early.
#[derive(Default)]
pub struct Nonces {
    seen: HashSet<Hash>,
    /// The last good second of each nonce, the nonce, and the DID and host that it counts against.
    ends: BinaryHeap<Reverse<(u64, Hash, [Hash; 2])>>,
    counts: HashMap<Hash, usize>,
    /// The last good second of the latest nonce to be forgotten. A clock that is set back must not revive it.
    forgotten: Option<u64>,
}

impl Nonces {
    pub(super) fn spend(&mut self, did: &WebDid, nonce: &str, until: u64, now: u64) -> Result<(), Fault> {
        self.forget_before(now);
        let (name, authority) = (did.to_string(), did.authority().to_ascii_lowercase());
        let nonce = hash(&format!("{name} {nonce}"));
        let holders = [hash(&name), hash(authority.split(':').next().unwrap_or_default())];
        let [of_did, of_host] = holders.map(|holder| self.counts.get(&holder).copied().unwrap_or(0));
        if self.forgotten >= Some(until) {
            return Err(Fault::InvalidTimestamp);
        }
        if self.seen.contains(&nonce) {
            return Err(Fault::Replayed);
        }
        if of_did >= PER_DID || of_host >= PER_HOST || self.seen.len() >= IN_ALL {
            return Err(Fault::TooManyNonces);
        }
        self.seen.insert(nonce);
        self.ends.push(Reverse((until, nonce, holders)));
        holders.into_iter().for_each(|holder| *self.counts.entry(holder).or_default() += 1);
        Ok(())
    }

    fn forget_before(&mut self, now: u64) {
        while let Some(&Reverse((until, nonce, holders))) = self.ends.peek()
            && until < now
        {
            self.ends.pop();
            self.seen.remove(&nonce);
            self.forgotten = Some(until);
            for holder in holders {
                if let Some(count @ 2..) = self.counts.remove(&holder) {
                    self.counts.insert(holder, count - 1);
                }
            }
        }
    }
}

fn hash(text: &str) -> Hash {
    *digest(&SHA256, text.as_bytes()).as_ref().first_chunk().expect("SHA-256 has 32 bytes")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn did(host: usize, name: usize) -> WebDid {
        WebDid::web(&format!("host{host}.example"), &[&name.to_string()]).unwrap()
    }

    #[test]
    fn a_did_and_then_a_host_runs_out_before_the_others_do() {
        let mut nonces = Nonces::default();
        for host in 0..IN_ALL / PER_HOST {
            for did in (0..PER_HOST / PER_DID).map(|name| did(host, name)) {
                assert!((0..PER_DID).all(|nonce| nonces.spend(&did, &nonce.to_string(), 10, 0).is_ok()));
                assert_eq!(nonces.spend(&did, "one more", 10, 0), Err(Fault::TooManyNonces));
            }
            assert_eq!(nonces.spend(&did(host, 99), "first", 10, 0), Err(Fault::TooManyNonces));
        }
        assert_eq!(nonces.spend(&did(99, 0), "first", 20, 10), Err(Fault::TooManyNonces));
        assert_eq!(nonces.spend(&did(0, 0), "later", 20, 11), Ok(()));
        assert_eq!((nonces.seen.len(), nonces.ends.len(), nonces.counts.len()), (1, 1, 2));
    }

    #[test]
    fn a_clock_that_is_set_back_revives_no_nonce() {
        let (mut nonces, did) = (Nonces::default(), did(0, 0));
        assert_eq!([nonces.spend(&did, "old", 10, 5), nonces.spend(&did, "new", 30, 20)], [Ok(()), Ok(())]);
        assert_eq!(nonces.spend(&did, "old", 10, 5), Err(Fault::InvalidTimestamp));
    }
}
