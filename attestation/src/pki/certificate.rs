//! The parts of an X.509 certificate that verification needs.

use std::sync::OnceLock;

use x509_parser::certificate::X509CertificateParser;
use x509_parser::extensions::{BasicConstraints, KeyUsage};
use x509_parser::nom::Parser;
use x509_parser::oid_registry::{OID_X509_EXT_BASIC_CONSTRAINTS, OID_X509_EXT_KEY_USAGE};
use x509_parser::prelude::{AttributeTypeAndValue, FromDer};

use super::{Scheme, Signed};
use crate::bytes::{damaged, printable};
use crate::roots::{Fingerprint, SIMULATED_ORGANISATION};
use crate::tdx::Pck;
use crate::time::{Timestamp, Validity};
use crate::verdict::{Fault, require};

pub(crate) struct Certificate {
    pub der: Vec<u8>,
    pub fingerprint: Fingerprint,
    pub signed: Signed,
    pub serial: Vec<u8>,
    pub subject: Vec<u8>,
    pub issuer: Vec<u8>,
    /// The subject's common name, safe to print.
    pub name: String,
    pub issuer_name: String,
    /// Only ever a hint for messages: anyone can write any name.
    pub says_simulated: bool,
    pub validity: Validity,
    pub key: Vec<u8>,
    /// For a CA, how many CAs may stand below it.
    pub ca_depth: Option<u32>,
    pub signs_data: bool,
    pub signs_crls: bool,
    pub has_unknown_critical_extension: bool,
    /// Intel's extension, once it has been read.
    pub pck: OnceLock<Option<Pck>>,
    extensions: Vec<(Vec<u8>, Vec<u8>)>,
}

impl Certificate {
    pub fn parse(der: &[u8]) -> Result<Self, Fault> {
        let fault = |why: &dyn std::fmt::Display| damaged("certificate", why);
        let mut parser = X509CertificateParser::new().with_deep_parse_extensions(false);
        let (rest, parsed) = parser.parse(der).map_err(|error| fault(&error))?;
        if !rest.is_empty() || parsed.signature_algorithm != parsed.tbs_certificate.signature {
            return Err(fault(&"its signed and unsigned parts disagree"));
        }
        let extensions = parsed.extensions_map().map_err(|error| fault(&error))?;
        let understood = [OID_X509_EXT_BASIC_CONSTRAINTS, OID_X509_EXT_KEY_USAGE];
        let [constraints, usage] = understood.each_ref().map(|oid| extensions.get(oid).map(|found| found.value));
        let constraints = constraints.map(BasicConstraints::from_der).transpose().map_err(|error| fault(&error))?;
        let usage = usage.map(KeyUsage::from_der).transpose().map_err(|error| fault(&error))?;
        let may = |allows: fn(&KeyUsage) -> bool| usage.as_ref().is_none_or(|(_, usage)| allows(usage));
        Ok(Self {
            der: der.into(),
            fingerprint: Fingerprint::of(der),
            signed: Signed::new(
                Scheme::from_oid(parsed.signature_algorithm.algorithm.as_bytes()),
                parsed.tbs_certificate.as_ref(),
                &parsed.signature_value.data,
            ),
            serial: parsed.serial.to_bytes_be(),
            subject: parsed.subject.as_raw().into(),
            issuer: parsed.issuer.as_raw().into(),
            name: first_text(parsed.subject.iter_common_name()),
            issuer_name: first_text(parsed.issuer.iter_common_name()),
            says_simulated: first_text(parsed.subject.iter_organization()) == SIMULATED_ORGANISATION,
            validity: Validity {
                from: Timestamp::from_signed(parsed.validity.not_before.timestamp()),
                until: Timestamp::from_signed(parsed.validity.not_after.timestamp()),
            },
            key: parsed.subject_pki.subject_public_key.data.to_vec(),
            ca_depth: constraints
                .filter(|(_, constraints)| constraints.ca && may(KeyUsage::key_cert_sign))
                .map(|(_, constraints)| constraints.path_len_constraint.unwrap_or(u32::MAX)),
            signs_data: may(KeyUsage::digital_signature),
            signs_crls: may(KeyUsage::crl_sign),
            has_unknown_critical_extension: extensions.values().any(|it| it.critical && !understood.contains(&it.oid)),
            pck: OnceLock::new(),
            extensions: parsed.extensions().iter().map(|it| (it.oid.as_bytes().into(), it.value.into())).collect(),
        })
    }

    /// The value of the extension whose encoded identifier is `arc` followed by `rest`.
    pub fn extension(&self, arc: &[u8], rest: &[u8]) -> Option<&[u8]> {
        self.extensions.iter().find(|(oid, _)| oid.strip_prefix(arc) == Some(rest)).map(|(_, value)| &value[..])
    }

    pub fn is_self_issued(&self) -> bool {
        self.subject == self.issuer
    }

    pub fn in_date(&self, now: Timestamp) -> Result<(), Fault> {
        let (name, Validity { from, until }) = (&self.name, self.validity);
        require!(
            from <= now,
            CertificateNotYetValid,
            "the certificate \"{name}\" is valid only from {from}, after {now}; check the clock, or use the \
             certificate of that time"
        );
        require!(
            now <= until,
            CertificateExpired,
            "the certificate \"{name}\" expired at {until}, before {now}; get a current one, or judge old evidence at \
             its own time (--at)"
        );
        Ok(())
    }
}

fn first_text<'a>(mut attributes: impl Iterator<Item = &'a AttributeTypeAndValue<'a>>) -> String {
    printable(attributes.next().and_then(|attribute| attribute.as_str().ok()).unwrap_or_default())
}
