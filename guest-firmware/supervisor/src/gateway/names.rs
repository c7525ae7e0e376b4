//! Many clients ignore proxy variables. For them, each declared name resolves to an address where the gateway listens.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddrV4};

use cloister_policies::Policy;
use http::uri::Authority;

use crate::api::SUPERVISOR;
use crate::compartment::DOOR;

/// Far from 127.0.0.1, where an agent may have servers of its own.
const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 77, 0, 1);

pub struct Names {
    /// The compartment's `/etc/hosts`. It has no other resolver, so no lookup ever leaves it.
    pub hosts: String,
    pub doors: BTreeMap<SocketAddrV4, Authority>,
}

impl Names {
    pub fn addresses(&self) -> Vec<SocketAddrV4> {
        self.doors.keys().copied().collect()
    }

    pub fn of(policy: &Policy) -> Self {
        let origins = policy.parties().values().map(|party| party.url.origin());
        let (mut named, mut doors) = (BTreeMap::from([("localhost", Ipv4Addr::LOCALHOST)]), BTreeMap::new());
        for (host, port) in [(SUPERVISOR, 80)].into_iter().chain(origins.map(|origin| (origin.host(), origin.port()))) {
            let next = Ipv4Addr::from_bits(FIRST_ADDRESS.to_bits() + named.len() as u32);
            let ip = match host.parse() {
                Ok(IpAddr::V4(ip)) if ip.is_loopback() => ip,
                // No other address exists in a compartment, so such a party is reached through the proxy only.
                Ok(_) => continue,
                Err(_) => *named.entry(host).or_insert(next),
            };
            let door = Some(SocketAddrV4::new(ip, port)).filter(|door| *door != DOOR);
            doors.extend(door.zip(format!("{host}:{port}").parse().ok()));
        }
        Self { hosts: named.iter().map(|(host, ip)| format!("{ip} {host}\n")).collect(), doors }
    }
}
