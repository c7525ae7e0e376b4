//! The open leases, and what is left of each. Time is an argument.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cloister_identity::Digest;
use cloister_policies::{Label, PartyName, Recipient};
use cloister_protocol::record::{Event, Usage};

/// The host can stall the clock, so requests and bytes bound a lease too.
const BOUND: Usage = Usage { requests: 1000, bytes: 64 << 20 };
pub const SECONDS: u32 = 60;

/// What a lease is for. Requests that agree in all of it share one.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct LeaseKey {
    pub party: PartyName,
    pub onward: Vec<Recipient>,
    pub label: Arc<Label>,
    pub grants: Vec<Digest>,
    pub approval: Option<Digest>,
    /// Set for a request that spends something, and so shares its lease with no other.
    pub alone: Option<[u8; 16]>,
}

#[derive(Default)]
pub struct Leases {
    open: BTreeMap<Arc<LeaseKey>, Lease>,
    opened: u64,
}

struct Lease {
    number: u64,
    bound: Usage,
    used: Usage,
    added: Instant,
    expires: Instant,
}

impl LeaseKey {
    pub fn bound(&self, first_cost: Usage) -> Usage {
        if self.alone.is_some() { Usage { requests: first_cost.requests, ..BOUND } } else { BOUND }
    }
}

impl Leases {
    /// Takes `cost` from the open lease, if there is one with room for it.
    pub fn charge(&mut self, key: &LeaseKey, cost: Usage, now: Instant) -> bool {
        let lease =
            self.open.get_mut(key).filter(|lease| now < lease.expires && lease.used.plus(cost).is_within(lease.bound));
        lease.map(|lease| lease.used = lease.used.plus(cost)).is_some()
    }

    /// If the lease has been closed meanwhile, the cost stands.
    pub fn refund(&mut self, key: &LeaseKey, cost: Usage, charged: Instant) {
        if let Some(lease) = self.open.get_mut(key).filter(|lease| lease.added <= charged) {
            lease.used = lease.used.minus(cost);
        }
    }

    pub fn next_number(&self) -> u64 {
        self.opened
    }

    /// `asked` is when the verifier was asked, so that a host that delays the answer cannot lengthen the lease.
    pub fn add(&mut self, key: Arc<LeaseKey>, bound: Usage, asked: Instant) {
        let expires = asked + Duration::from_secs(SECONDS.into());
        self.open
            .insert(key, Lease { number: self.opened, bound, used: Usage::default(), added: Instant::now(), expires });
        self.opened += 1;
    }

    /// Closes the lease for `key`, and all that have run out.
    pub fn close_spent(&mut self, key: &LeaseKey, now: Instant) -> Vec<Event> {
        self.close(|open, lease| open == key || now >= lease.expires)
    }

    pub fn close_all(&mut self) -> Vec<Event> {
        self.close(|_, _| true)
    }

    fn close(&mut self, which: impl Fn(&LeaseKey, &Lease) -> bool) -> Vec<Event> {
        let closed = self.open.extract_if(.., |key, lease| which(key, lease));
        closed.map(|(_, lease)| Event::LeaseClosed { lease: lease.number, used: lease.used }).collect()
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub const REQUEST: Usage = Usage { requests: 1, bytes: 0 };

    pub fn to(party: &str) -> Arc<LeaseKey> {
        let (party, label) = (party.parse().unwrap(), Arc::default());
        Arc::new(LeaseKey { party, onward: Vec::new(), label, grants: Vec::new(), approval: None, alone: None })
    }

    #[test]
    fn a_lease_ends_with_its_requests_its_bytes_or_its_time() {
        let (mut leases, key, start, byte) =
            (Leases::default(), to("a"), Instant::now(), Usage { requests: 0, bytes: 1 });
        assert!(!leases.charge(&key, byte, start));

        leases.add(key.clone(), key.bound(REQUEST), start);
        assert!(!leases.charge(&to("other"), byte, start));
        assert!(!leases.charge(&key, byte, start + Duration::from_secs(SECONDS.into())));
        assert!(leases.charge(&key, BOUND, start));
        assert!(!leases.charge(&key, REQUEST, start));
        assert!(!leases.charge(&key, byte, start));
        assert_eq!(leases.close_spent(&key, start), [Event::LeaseClosed { lease: 0, used: BOUND }]);
        assert_eq!((leases.close_all(), leases.next_number()), (Vec::new(), 1));
    }
}
