//! Bitstring Status Lists: one bit for each credential that its issuer can take back.

use std::io::{Read, Write};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use serde_json::{Value, json};

use super::claims::Claims;
use super::secured::{BASE_CONTEXT, CREDENTIAL};
use super::{Credential, Invalid, Signer, Terms};
use crate::Document;
use crate::document::each;

const ENTRY: &str = "BitstringStatusListEntry";
const LIST: &str = "BitstringStatusListCredential";
const REVOCATION: &str = "revocation";
/// Room for 16 million credentials.
const MAX_BYTES: usize = 2 << 20;

/// A credential's place in a list.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StatusEntry {
    /// The URL of the list, which is also its id.
    pub list: String,
    pub index: usize,
}

/// An issuer's list. By default nothing in it is revoked.
#[derive(Clone, Debug)]
pub struct StatusList(Vec<u8>);

impl StatusEntry {
    pub(super) fn json(&self) -> Value {
        let (list, index) = (&self.list, self.index.to_string());
        json!({ "type": ENTRY, "statusPurpose": REVOCATION, "statusListIndex": index, "statusListCredential": list })
    }

    fn read(entry: &Value) -> Result<Self, Invalid> {
        if entry["type"] != ENTRY || entry.get("statusSize").is_some_and(|size| size != 1) {
            return Err(Invalid::Unsupported("its status is not one bit of a Bitstring Status List"));
        }
        let index = entry["statusListIndex"].as_str().filter(|text| text.bytes().all(|byte| byte.is_ascii_digit()));
        match (entry["statusListCredential"].as_str(), index.and_then(|digits| digits.parse().ok())) {
            (Some(list), Some(index)) => Ok(Self { list: list.into(), index }),
            _ => Err(Invalid::malformed("its status needs a statusListCredential, and a statusListIndex of digits")),
        }
    }
}

impl Default for StatusList {
    fn default() -> Self {
        Self(vec![0; Self::ENTRIES / 8])
    }
}

impl StatusList {
    /// The size of ours, and the least that the specification allows, so that fetching a list says little of who is asked about.
    pub const ENTRIES: usize = 131_072;

    pub fn revoke(&mut self, index: usize) -> Result<(), Invalid> {
        *self.0.get_mut(index / 8).ok_or_else(beyond_the_end)? |= mask(index);
        Ok(())
    }

    /// The credential to serve at `url`. A reader can be shown an older one until that expires, so keep the terms short.
    pub fn publish(&self, url: &str, issuer: &Signer, terms: &Terms) -> Credential {
        let mut gzip = GzEncoder::new(Vec::new(), Compression::default());
        let compressed = gzip.write_all(&self.0).and_then(|()| gzip.finish()).expect("memory takes any bytes");
        let subject = json!({
            "id": format!("{url}#list"),
            "type": "BitstringStatusList",
            "statusPurpose": REVOCATION,
            "encodedList": format!("u{}", URL_SAFE_NO_PAD.encode(compressed)),
        });
        let types = [CREDENTIAL.name, LIST];
        let draft = json!({ "@context": [BASE_CONTEXT], "id": url, "type": types, "credentialSubject": subject });
        Credential::sign(draft, issuer, terms)
    }

    fn read(list: &Credential, issuer: &Document, purpose: &Value, now: u64) -> Result<Self, Invalid> {
        // With no lists of its own to go by, one that can itself be revoked is refused.
        let claims = list.verify(issuer, &[], now)?.0;
        claims.check_type(LIST)?;
        let subject = &claims.json["credentialSubject"];
        if !each(&subject["statusPurpose"]).contains(purpose) {
            return Err(Invalid::malformed("its statusPurpose is not the credential's"));
        }
        let not_gzip = || Invalid::malformed("its encodedList is not `u` and then gzip in base64url");
        let encoded = subject["encodedList"].as_str().and_then(|text| text.strip_prefix('u')).ok_or_else(not_gzip)?;
        let (compressed, mut bits) = (URL_SAFE_NO_PAD.decode(encoded).map_err(|_| not_gzip())?, Vec::new());
        GzDecoder::new(&compressed[..]).take(MAX_BYTES as u64 + 1).read_to_end(&mut bits).map_err(|_| not_gzip())?;
        if !(Self::ENTRIES / 8..=MAX_BYTES).contains(&bits.len()) {
            return Err(Invalid::malformed("its encodedList is under 16 KiB or over 2 MiB when inflated"));
        }
        Ok(Self(bits))
    }

    fn is_set(&self, index: usize) -> Result<bool, Invalid> {
        Ok(self.0.get(index / 8).ok_or_else(beyond_the_end)? & mask(index) != 0)
    }
}

/// Every copy of a list is heeded, so an older one beside a newer hides nothing.
pub fn check(claims: &Claims, issuer: &Document, lists: &[Credential], now: u64) -> Result<(), Invalid> {
    for entry in each(&claims.json["credentialStatus"]) {
        let (StatusEntry { list: url, index }, purpose) = (StatusEntry::read(entry)?, &entry["statusPurpose"]);
        let refusal = match purpose.as_str() {
            Some(REVOCATION) => Invalid::Revoked,
            Some("suspension") => Invalid::Suspended,
            _ => return Err(Invalid::Unsupported("its statusPurpose is neither revocation nor suspension")),
        };
        let copies: Vec<_> = lists.iter().filter(|list| list.alleged().is_ok_and(|it| it["id"] == *url)).collect();
        if copies.is_empty() {
            return Err(Invalid::StatusUnchecked { list: url });
        }
        for copy in copies {
            let is_set = StatusList::read(copy, issuer, purpose, now).and_then(|list| list.is_set(index));
            if is_set.map_err(|cause| Invalid::BadStatusList { list: url.clone(), cause: cause.into() })? {
                return Err(refusal);
            }
        }
    }
    Ok(())
}

pub fn revocation_entry(claims: &Claims) -> Result<Option<StatusEntry>, Invalid> {
    let entry = each(&claims.json["credentialStatus"]).iter().find(|entry| entry["statusPurpose"] == REVOCATION);
    entry.map(StatusEntry::read).transpose()
}

/// Index 0 is the leftmost bit.
fn mask(index: usize) -> u8 {
    0x80 >> (index % 8)
}

fn beyond_the_end() -> Invalid {
    Invalid::malformed("the statusListIndex is beyond the end of the list")
}
