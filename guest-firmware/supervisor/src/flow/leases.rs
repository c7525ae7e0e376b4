//! The open leases, and what is left of each. Time is an argument.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use cloister_policies::PartyName;
use cloister_protocol::record::{Event, LoggedTag, Usage};

/// The host can stall the clock, so requests and bytes bound a lease too.
const BOUND: Usage = Usage { requests: 1000, bytes: 64 << 20 };
const SECONDS: u32 = 60;

pub type Purpose = (Vec<LoggedTag>, PartyName);

#[derive(Clone, Default)]
pub struct Leases {
    open: BTreeMap<Purpose, Lease>,
    opened: u64,
}

#[derive(Clone)]
struct Lease {
    number: u64,
    used: Usage,
    expires: Instant,
}

impl Leases {
    /// Takes `cost` from the open lease, if there is one with room for it.
    pub fn charge(&mut self, purpose: &Purpose, cost: Usage, now: Instant) -> bool {
        let lease =
            self.open.get_mut(purpose).filter(|lease| now < lease.expires && lease.used.plus(cost).is_within(BOUND));
        lease.map(|lease| lease.used = lease.used.plus(cost)).is_some()
    }

    /// The leases as they will be once the events are logged: a new one for `purpose`, and no spent ones.
    pub fn renewed(&self, purpose: &Purpose, now: Instant) -> (Self, Vec<Event>) {
        let mut next = self.clone();
        let spent = next.open.extract_if(.., |open, lease| open == purpose || now >= lease.expires);
        let mut events: Vec<_> = spent.map(|(_, lease)| lease.closing()).collect();
        let (number, (tags, party)) = (next.opened, purpose.clone());
        events.push(Event::LeaseOpened { lease: number, tags, party, bound: BOUND, seconds: SECONDS });
        let expires = now + Duration::from_secs(SECONDS.into());
        next.open.insert(purpose.clone(), Lease { number, used: Usage::default(), expires });
        next.opened += 1;
        (next, events)
    }

    pub fn closings(&self) -> Vec<Event> {
        self.open.values().map(Lease::closing).collect()
    }
}

impl Lease {
    fn closing(&self) -> Event {
        Event::LeaseClosed { lease: self.number, used: self.used }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_ends_with_its_requests_its_bytes_or_its_time() {
        let (purpose, start) = ((Vec::new(), PartyName::caller()), Instant::now());
        let (request, byte) = (Usage { requests: 1, bytes: 0 }, Usage { requests: 0, bytes: 1 });
        assert!(!Leases::default().charge(&purpose, byte, start));

        let (mut leases, _) = Leases::default().renewed(&purpose, start);
        assert!(!leases.charge(&(Vec::new(), "other".parse().unwrap()), byte, start));
        assert!(!leases.charge(&purpose, byte, start + Duration::from_secs(SECONDS.into())));
        assert!(leases.charge(&purpose, BOUND, start));
        assert!(!leases.charge(&purpose, request, start));
        assert!(!leases.charge(&purpose, byte, start));

        let (mut leases, events) = leases.renewed(&purpose, start);
        assert!(matches!(
            events[..],
            [Event::LeaseClosed { lease: 0, used: BOUND }, Event::LeaseOpened { lease: 1, .. }]
        ));
        assert!(leases.charge(&purpose, request, start));
        assert_eq!(leases.closings(), [Event::LeaseClosed { lease: 1, used: request }]);
    }
}
