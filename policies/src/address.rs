//! Where a party is, and whether a request goes there.

use std::fmt;
use std::str::FromStr;

use http::Uri;
use http::uri::Authority;
use serde::{Deserialize, Serialize};

use crate::Invalid;

/// A scheme, host and port, in one spelling.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Origin {
    secure: bool,
    host: String,
    port: u16,
}

/// An origin and a path prefix.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Address {
    origin: Origin,
    /// Empty, or starts with a slash and does not end with one.
    prefix: String,
}

impl Origin {
    /// `None` if the authority has a user name or a malformed port.
    pub fn new(secure: bool, authority: &Authority) -> Option<Self> {
        let port = match authority.as_str().strip_prefix(authority.host())? {
            "" => Self::default_port(secure),
            rest => rest.strip_prefix(':')?.parse().ok().filter(|port| *port != 0)?,
        };
        let host = authority.host().to_ascii_lowercase();
        (!host.is_empty()).then_some(Self { secure, host, port })
    }

    /// The origin of an absolute `http` or `https` URL.
    pub fn of(url: &Uri) -> Option<Self> {
        let secure = match url.scheme_str()? {
            "https" => true,
            "http" => false,
            _ => return None,
        };
        Self::new(secure, url.authority()?)
    }

    pub fn is_secure(&self) -> bool {
        self.secure
    }

    /// The name or IP address, without the brackets of IPv6.
    pub fn host(&self) -> &str {
        self.host.trim_start_matches('[').trim_end_matches(']')
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// As in a `Host` header.
    pub fn authority(&self) -> String {
        if self.port == Self::default_port(self.secure) {
            self.host.clone()
        } else {
            format!("{}:{}", self.host, self.port)
        }
    }

    fn default_port(secure: bool) -> u16 {
        if secure { 443 } else { 80 }
    }
}

impl Address {
    pub fn origin(&self) -> &Origin {
        &self.origin
    }

    /// The path, which is empty or starts with a slash.
    pub fn prefix(&self) -> &str {
        &self.prefix
    }

    /// Whether `other` is this address, or below it.
    pub fn contains(&self, other: &Self) -> bool {
        self.holds(&other.origin, &other.prefix)
    }

    pub(crate) fn holds(&self, origin: &Origin, path: &str) -> bool {
        self.origin == *origin
            && path.strip_prefix(&self.prefix).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }
}

/// Whether every server would agree on which folder `path` is in. They differ on dot segments, doubled slashes,
/// backslashes, path parameters and how often to decode, so a prefix says nothing about a path that relies on those.
pub(crate) fn is_unambiguous(path: &str) -> bool {
    let mut decoded = path.as_bytes().to_vec();
    for _ in 0..3 {
        let again = percent_decoded(&decoded);
        if again == decoded {
            let mut segments = decoded.split(|byte| b"/\\".contains(byte));
            return !path.contains("//") && !decoded.iter().any(u8::is_ascii_control) && !segments.any(is_dots);
        }
        decoded = again;
    }
    false
}

/// `path` as a lenient server would look it up.
pub(crate) fn loosely_read(path: &str) -> String {
    let decoded = percent_decoded(&percent_decoded(path.as_bytes()));
    let text = String::from_utf8_lossy(&decoded).to_ascii_lowercase();
    let names = text.split(['/', '\\']).filter_map(|segment| segment.split(';').next());
    names
        .map(|name| name.trim_end_matches(['.', ' ']))
        .filter(|name| !name.is_empty())
        .flat_map(|name| ["/", name])
        .collect()
}

fn is_dots(segment: &[u8]) -> bool {
    let name = segment.split(|byte| b";?#".contains(byte)).next().unwrap_or_default().trim_ascii();
    !name.is_empty() && name.iter().all(|byte| *byte == b'.')
}

fn percent_decoded(text: &[u8]) -> Vec<u8> {
    percent_encoding::percent_decode(text).collect()
}

impl FromStr for Address {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let invalid = |expected| Invalid::new(text, expected);
        let not_a_url = || invalid("a URL like https://api.example.com/v1, with no user name and an ASCII host");
        let url: Uri = text.parse().map_err(|_| not_a_url())?;
        let origin = Origin::of(&url).ok_or_else(not_a_url)?;
        if origin.host.contains('*') {
            return Err(invalid(
                "an exact host: the agent could spell out data in the part that a wildcard leaves free",
            ));
        }
        if url.query().is_some() || text.contains('#') || !is_unambiguous(url.path()) {
            return Err(invalid("an origin with a plain path prefix: take out any query, fragment, // or dot segment"));
        }
        Ok(Self { origin, prefix: url.path().trim_end_matches('/').to_owned() })
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", if self.secure { "https" } else { "http" }, self.authority())
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.origin, self.prefix)
    }
}

impl TryFrom<String> for Address {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        text.parse()
    }
}

impl From<Address> for String {
    fn from(address: Address) -> Self {
        address.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_address_agree() {
        for text in ["https://api.example.com/v1", "HTTPS://API.Example.com:443/v1/"] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), "https://api.example.com/v1");
        }
        let address: Address = "http://[::1]:8080".parse().unwrap();
        assert_eq!((address.origin().host(), address.origin().port()), ("::1", 8080));
    }

    #[test]
    fn an_address_that_could_mean_two_things_is_refused() {
        for text in [
            "example.com",
            "ftp://example.com",
            "https://user@example.com",
            "https://example.com@example.com",
            "https://example.com:99999",
            "https://*.example.com",
            "https://example.com/?key=1",
            "https://example.com/#top",
            "https://example.com/a/../b",
        ] {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }
}
