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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{damaged, for_all, key};

    #[test]
    fn a_did_maps_to_its_url() {
        for (did, url) in [
            ("did:web:example.com", "https://example.com/.well-known/did.json"),
            ("did:web:example.com%3a8443:a:b%40c", "https://example.com:8443/a/b%40c/did.json"),
            ("did:wba:localhost%3A1", "https://localhost:1/.well-known/did.json"),
        ] {
            assert_eq!(did.parse::<WebDid>().unwrap().document_url(), url);
        }
        let (did, thumbprint) =
            (WebDid::wba("example.com:444", &["a"], &key(1).did()).unwrap(), key(1).did().thumbprint());
        assert_eq!(did.to_string(), format!("did:wba:example.com%3A444:a:e1_{thumbprint}"));
        assert_eq!(did.path(), format!("/a/e1_{thumbprint}/did.json"));
        assert_eq!(WebDid::web("example.com", &["a:b"]), Err(InvalidWebDid::Path));
    }

    #[test]
    fn each_fault_has_its_own_refusal() {
        let refused = |fault, prefix: &str, rests: &[&str]| {
            rests.iter().for_each(|rest| assert_eq!(format!("{prefix}{rest}").parse::<WebDid>(), Err(fault), "{rest}"));
        };
        refused(InvalidWebDid::Method, "", &["", "did:key:z6Mk", "https://example.com"]);
        refused(InvalidWebDid::TooLong, "did:web:a.com", &[&":a".repeat(512)]);
        refused(
            InvalidWebDid::Host,
            WEB,
            &["", "192.0.2.1", "192.1", "0xc0000201", "a..b", "-a.com", "a@b", "a/b", "a.com#k"],
        );
        refused(InvalidWebDid::Port, "did:web:a.com%3A", &["", "0", "+1", "65536", "1%3A2", "1/x"]);
        refused(
            InvalidWebDid::Path,
            "did:web:a.com:",
            &["", "..", "%2e%2E", "a%2Fb", "%252e", "a?b", "a%4", "%0a", "é"],
        );
        refused(InvalidWebDid::Thumbprint, "did:wba:a.com:", &["e1_", "a:e1_short"]);
    }

    #[test]
    fn whatever_is_accepted_has_a_plain_url() {
        for_all(damaged("did:wba:example.com%3A8443:a:.b:c%40d".into()), |bytes| {
            let Ok(did) = str::from_utf8(&bytes).unwrap().parse::<WebDid>() else { return };
            assert_eq!(did.to_string().as_bytes(), bytes);
            let url = did.document_url();
            assert!(
                !url.contains(['@', '?', '#', '\\', ' ']) && !url.contains("/./") && !url.contains("/../"),
                "{url}"
            );
        });
    }
}
