//! Which addresses the relay dials. This protects the host's own network from its tenants; private data is protected
//! by the supervisor.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::str::FromStr;
use std::sync::Arc;
use std::sync::LazyLock;
use std::time::Duration;

use cloister_protocol::link::Undialled;
use ipnet::IpNet;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;

use super::Proxy;
use super::blocking;

/// Each takes one of the threads that all tenants share, for as long as a name server likes.
const MAX_LOOKUPS: usize = 4;
const DIAL_PATIENCE: Duration = Duration::from_secs(15);

/// Special-purpose ranges of IPv4, and those inside IPv6's global range that can tunnel to them.
static NOT_PUBLIC: LazyLock<[IpNet; 14]> = LazyLock::new(|| {
    [
        "0.0.0.0/8",
        "10.0.0.0/8",
        "100.64.0.0/10",
        "127.0.0.0/8",
        "168.63.129.16/32",
        "169.254.0.0/16",
        "172.16.0.0/12",
        "192.0.0.0/24",
        "192.88.99.0/24",
        "192.168.0.0/16",
        "198.18.0.0/15",
        "224.0.0.0/3",
        "2001::/23",
        "2002::/16",
    ]
    .map(|range| range.parse().expect("each is a valid range"))
});

/// A destination that may be reached although it is not on the public internet.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Allowance {
    /// `HOST:PORT`, as a policy spells it, whatever it resolves to.
    Named { host: String, port: u16 },
    /// `10.0.0.0/8`, on any port.
    Range(IpNet),
}

#[derive(Debug, thiserror::Error)]
#[error("write HOST:PORT, or a range such as 10.1.0.0/16")]
pub struct InvalidAllowance;

/// The public internet, and what an operator has allowed beside it.
pub struct Egress {
    allowances: Vec<Allowance>,
    proxy: Option<Proxy>,
    lookups: Arc<Semaphore>,
}

impl Egress {
    pub fn new(allowances: &[Allowance], proxy: Option<Proxy>) -> Self {
        Self { allowances: allowances.to_vec(), proxy, lookups: Semaphore::new(MAX_LOOKUPS).into() }
    }

    /// Connects to the very addresses that were judged, so that a name cannot change its answer in between. A proxy
    /// too is given the address, unless the operator has allowed the name whatever it resolves to.
    pub async fn dial(&self, host: &str, port: u16) -> Result<TcpStream, Undialled> {
        let proxy = self.proxy.as_ref().filter(|proxy| proxy.carries(host, port));
        if let Some(proxy) = proxy.filter(|_| self.is_named(host, port)) {
            return patiently(proxy.tunnel(host, port)).await;
        }
        let resolved = self.resolve(host, port).await.ok_or(Undialled::Unresolved)?;
        let mut outcome = Err(Undialled::NotAllowed);
        for address in resolved.filter(|address| self.permits(host, *address)) {
            let ip = address.ip().to_string();
            outcome = match proxy.filter(|proxy| proxy.carries(&ip, port)) {
                Some(proxy) => patiently(proxy.tunnel(&ip, port)).await,
                None => patiently(directly(address)).await,
            };
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    /// Whether `address`, which `name` resolved to, is public or allowed.
    pub fn permits(&self, name: &str, address: SocketAddr) -> bool {
        let ip = as_routed(address.ip());
        is_public(ip)
            || self.is_named(name, address.port())
            || self
                .allowances
                .iter()
                .any(|allowance| matches!(allowance, Allowance::Range(range) if range.contains(&ip)))
    }

    /// Its place is held until the lookup really ends, even if nobody waits for it.
    async fn resolve(&self, host: &str, port: u16) -> Option<impl Iterator<Item = SocketAddr> + use<>> {
        let (place, name) = (self.lookups.clone().acquire_owned().await, host.to_owned());
        blocking(move || place.ok().and_then(|_place| (name, port).to_socket_addrs().ok())).await
    }

    fn is_named(&self, name: &str, wanted: u16) -> bool {
        self.allowances.iter().any(|allowance| {
            matches!(allowance, Allowance::Named { host, port } if host.eq_ignore_ascii_case(name) && *port == wanted)
        })
    }
}

async fn directly(address: SocketAddr) -> Result<TcpStream, Undialled> {
    let refused = |error: &io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
    TcpStream::connect(address)
        .await
        .map_err(|error| if refused(&error) { Undialled::Refused } else { Undialled::Unreachable })
}

async fn patiently(connecting: impl Future<Output = Result<TcpStream, Undialled>>) -> Result<TcpStream, Undialled> {
    let connection = tokio::time::timeout(DIAL_PATIENCE, connecting).await.map_err(|_| Undialled::Unreachable)??;
    connection.set_nodelay(true).map(|()| connection).map_err(|_| Undialled::Unreachable)
}

/// An IPv4 address written as IPv6, mapped or behind NAT64, is judged as IPv4.
fn as_routed(ip: IpAddr) -> IpAddr {
    match ip.to_canonical() {
        IpAddr::V6(ip) if ip.segments()[..6] == [0x64, 0xff9b, 0, 0, 0, 0] => {
            Ipv4Addr::from_bits(ip.to_bits() as u32).into()
        }
        other => other,
    }
}

fn is_public(ip: IpAddr) -> bool {
    let global = match ip {
        IpAddr::V4(_) => true,
        IpAddr::V6(ip) => ip.segments()[0] >> 13 == 1,
    };
    global && !NOT_PUBLIC.iter().any(|range| range.contains(&ip))
}

impl FromStr for Allowance {
    type Err = InvalidAllowance;

    fn from_str(text: &str) -> Result<Self, InvalidAllowance> {
        if text.contains('/') {
            return text.parse().map(Self::Range).map_err(|_| InvalidAllowance);
        }
        let (host, port) = text.rsplit_once(':').filter(|(host, _)| !host.is_empty()).ok_or(InvalidAllowance)?;
        Ok(Self::Named {
            host: host.trim_matches(['[', ']']).to_owned(),
            port: port.parse().map_err(|_| InvalidAllowance)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Only judges: nothing is dialled.
    fn permits(allowed: &[&str], name: &str, address: &str) -> bool {
        let allowances: Vec<_> = allowed.iter().map(|text| text.parse().unwrap()).collect();
        Egress::new(&allowances, None).permits(name, address.parse().unwrap())
    }

    #[test]
    fn only_public_addresses_pass_unless_allowed() {
        for ip in ["203.0.113.7", "[2001:db8::1]", "[::ffff:203.0.113.7]", "[64:ff9b::203.0.113.7]"] {
            assert!(permits(&[], "a.test", &format!("{ip}:443")), "{ip}");
        }
        for ip in [
            "127.0.0.1",
            "0.0.0.0",
            "10.1.2.3",
            "172.31.0.1",
            "192.168.0.1",
            "169.254.1.1",
            "100.64.0.1",
            "255.255.255.255",
            "[::1]",
            "[::]",
            "[fe80::1]",
            "[fd00::1]",
            "[::ffff:127.0.0.1]",
            "[64:ff9b::10.0.0.1]",
            "[2002:a00:1::]",
        ] {
            assert!(!permits(&[], "a.test", &format!("{ip}:443")), "{ip}");
        }
    }

    #[test]
    fn an_allowance_covers_its_own_name_and_port_or_range() {
        let allowed = ["localhost:8443", "[::1]:9000", "10.1.0.0/16"];
        assert!(permits(&allowed, "localhost", "127.0.0.1:8443"));
        assert!(permits(&allowed, "::1", "[::1]:9000"));
        assert!(permits(&allowed, "db.test", "10.1.2.3:1"));
        assert!(!permits(&allowed, "localhost", "127.0.0.1:8444"));
        assert!(!permits(&allowed, "other.test", "127.0.0.1:8443"));
        assert!(!permits(&allowed, "db.test", "10.2.0.1:1"));
    }
}
