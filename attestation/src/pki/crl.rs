//! Certificate revocation lists.

use std::sync::Arc;

use x509_parser::prelude::{CertificateRevocationList, FromDer};

use super::{Certificate, Scheme, Signed, collateral_in_date, current};
use crate::bytes::damaged;
use crate::time::{Timestamp, Validity};
use crate::verdict::{Fault, require};

pub(crate) struct Crl {
    signed: Signed,
    pub issuer: Vec<u8>,
    pub validity: Validity,
    revoked: Vec<Vec<u8>>,
}

impl Crl {
    pub fn parse(der: &[u8]) -> Result<Self, Fault> {
        let (rest, parsed) = CertificateRevocationList::from_der(der).map_err(|error| damaged("CRL", error))?;
        if !rest.is_empty() || parsed.signature_algorithm != parsed.tbs_cert_list.signature {
            return Err(damaged("CRL", "its signed and unsigned parts disagree"));
        }
        // A critical extension marks a delta or partial list, whose silence about a serial number means nothing.
        require!(
            !parsed.extensions().iter().any(|extension| extension.critical),
            UnsupportedEvidence,
            "the CRL has a critical extension, as partial lists do; give the issuer's full list"
        );
        let next_update = parsed.next_update().ok_or_else(|| damaged("CRL", "it names no next update"))?;
        Ok(Self {
            signed: Signed::new(
                Scheme::from_oid(parsed.signature_algorithm.algorithm.as_bytes()),
                parsed.tbs_cert_list.as_ref(),
                &parsed.signature_value.data,
            ),
            issuer: parsed.issuer().as_raw().into(),
            validity: Validity {
                from: Timestamp::from_signed(parsed.last_update().timestamp()),
                until: Timestamp::from_signed(next_update.timestamp()),
            },
            revoked: parsed.iter_revoked_certificates().map(|entry| entry.serial().to_bytes_be()).collect(),
        })
    }

    /// The newest list of `issuer`, verified and in date, or `None` if no list bears its name.
    pub fn of<'a>(
        issuer: &Certificate,
        scheme: Scheme,
        lists: &'a [Arc<Self>],
        now: Timestamp,
    ) -> Result<Option<&'a Self>, Fault> {
        let named = || lists.iter().map(Arc::as_ref).filter(|list| list.issuer == issuer.subject);
        require!(
            named().all(|list| list.is_by(issuer, scheme)),
            BadCollateralSignature,
            "a CRL in the name of \"{}\" is not signed by it; get the CRL again from the vendor",
            issuer.name
        );
        let Some(list) = current(named(), |list| list.validity, |_| (), now) else { return Ok(None) };
        collateral_in_date(&format!("CRL of \"{}\"", issuer.name), list.validity, now)?;
        Ok(Some(list))
    }

    pub fn is_by(&self, issuer: &Certificate, scheme: Scheme) -> bool {
        self.issuer == issuer.subject && issuer.signs_crls && self.signed.is_by(scheme, &issuer.key)
    }

    pub fn lists(&self, certificate: &Certificate) -> bool {
        self.revoked.contains(&certificate.serial)
    }
}
