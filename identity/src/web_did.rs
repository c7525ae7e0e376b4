//! `did:web` and `did:wba`: names whose documents a web server holds.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::Did;

const WEB: &str = "did:web:";
const WBA: &str = "did:wba:";
const MAX_LENGTH: usize = 1024;
const THUMBPRINT_LENGTH: usize = 43;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct WebDid(String);

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidWebDid {
    #[error("expected a DID that starts with did:web: or did:wba:")]
    Method,
    #[error("a DID is at most {MAX_LENGTH} characters long")]
    TooLong,
    #[error("the DID's host is not a domain name, such as example.com; IP addresses are not allowed")]
    Host,
    #[error("the DID's port is not a number from 1 to 65535, as in example.com%3A8443")]
    Port,
    #[error("each part of the DID's path takes letters, digits, `.`, `-`, `_` and %XX, and must name one folder")]
    Path,
    #[error("after e1_, a did:wba has a thumbprint of {THUMBPRINT_LENGTH} characters")]
    Thumbprint,
}

impl WebDid {
    /// The did:wba that only `key` can publish a document for. `authority` is `host` or `host:port`.
    pub fn wba(authority: &str, path: &[&str], key: &Did) -> Result<Self, InvalidWebDid> {
        Self::join(WBA, authority, &[path, &[&format!("e1_{}", key.thumbprint())]].concat())
    }

    /// A did:web, whose host can change its keys.
    pub fn web(authority: &str, path: &[&str]) -> Result<Self, InvalidWebDid> {
        Self::join(WEB, authority, path)
    }

    pub fn document_url(&self) -> String {
        format!("https://{}{}", self.authority(), self.path())
    }

    /// `host` or `host:port`.
    pub fn authority(&self) -> String {
        self.parts().take(1).collect::<String>().replace("%3A", ":").replace("%3a", ":")
    }

    /// The path in its document's URL.
    pub fn path(&self) -> String {
        let folders: Vec<_> = self.parts().skip(1).collect();
        format!("/{}/did.json", if folders.is_empty() { ".well-known".into() } else { folders.join("/") })
    }

    /// The id that [`crate::Document::publish`] gives its key.
    pub fn key_id(&self) -> String {
        format!("{self}#key-1")
    }

    /// What follows `profile`, such as `e1_`, in the last part of a did:wba's path.
    pub(crate) fn fingerprint(&self, profile: &str) -> Option<&str> {
        self.parts().skip(1).last()?.strip_prefix(profile).filter(|_| self.0.starts_with(WBA))
    }

    fn parts(&self) -> impl Iterator<Item = &str> {
        self.0.split(':').skip(2)
    }

    fn join(method: &str, authority: &str, path: &[&str]) -> Result<Self, InvalidWebDid> {
        if !path.iter().all(|part| is_folder(part)) {
            return Err(InvalidWebDid::Path);
        }
        let path: String = path.iter().flat_map(|part| [":", part]).collect();
        format!("{method}{}{path}", authority.replace(':', "%3A")).parse()
    }
}

impl FromStr for WebDid {
    type Err = InvalidWebDid;

    fn from_str(text: &str) -> Result<Self, InvalidWebDid> {
        let require = |holds: bool, fault| if holds { Ok(()) } else { Err(fault) };
        require(text.starts_with(WEB) || text.starts_with(WBA), InvalidWebDid::Method)?;
        require(text.len() <= MAX_LENGTH, InvalidWebDid::TooLong)?;
        let did = Self(text.into());
        let authority = did.authority();
        let (host, port) = authority.split_once(':').unwrap_or((&authority, "443"));
        require(is_domain(host), InvalidWebDid::Host)?;
        require(!port.starts_with(['0', '+']) && port.parse::<u16>().is_ok(), InvalidWebDid::Port)?;
        require(did.parts().skip(1).all(is_folder), InvalidWebDid::Path)?;
        require(did.fingerprint("e1_").is_none_or(|it| it.len() == THUMBPRINT_LENGTH), InvalidWebDid::Thumbprint)?;
        Ok(did)
    }
}

impl fmt::Display for WebDid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl TryFrom<String> for WebDid {
    type Error = InvalidWebDid;

    fn try_from(text: String) -> Result<Self, InvalidWebDid> {
        text.parse()
    }
}

impl From<WebDid> for String {
    fn from(did: WebDid) -> Self {
        did.0
    }
}

fn is_domain(host: &str) -> bool {
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.trim_matches('-') == label
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    // URL parsers take any host that ends in a number for an address, as in 127.1 and 0x7f000001.
    let ends_in_a_name = host.rsplit('.').next().is_some_and(|last| last.starts_with(char::is_alphabetic));
    host.len() <= 253 && host.split('.').all(is_label) && ends_in_a_name
}

/// Nothing that a client or a server could read as a step to another folder.
fn is_folder(part: &str) -> bool {
    let is_plain = |text: &str| text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte));
    let starts_with_an_escape = |text: &str| {
        let byte = text.get(..2).and_then(|digits| hex::decode(digits).ok());
        matches!(byte.as_deref(), Some([byte]) if !byte.is_ascii_control() && !b"./\\%".contains(byte))
    };
    !["", ".", ".."].contains(&part)
        && part.split('%').all(is_plain)
        && part.split('%').skip(1).all(starts_with_an_escape)
}
