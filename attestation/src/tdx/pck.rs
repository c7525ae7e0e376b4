//! What a PCK certificate says of its platform (Intel SGX PCK Certificate and CRL Profile, section 1.3.5).

use x509_parser::asn1_rs::{Any, FromDer, Oid};

use super::SGX_ARC;
use crate::bytes::Hex;
use crate::pki::Certificate;
use crate::verdict::{Fault, Reason};

#[derive(Clone, Copy)]
pub(crate) struct Pck {
    pub ppid: Hex<16>,
    pub cpu_svn: [u8; 16],
    pub pce_svn: u16,
    pub pce_id: Hex<2>,
    pub fmspc: Hex<6>,
}

impl Pck {
    pub fn of(certificate: &Certificate) -> Result<Self, Fault> {
        certificate.pck.get_or_init(|| Self::read(certificate)).ok_or_else(|| {
            Reason::BadCertificateChain
                .because("the quote's first certificate does not describe a platform as a PCK does; get a new quote")
        })
    }

    fn read(certificate: &Certificate) -> Option<Self> {
        let (_, extension) = Any::from_der(certificate.extension(SGX_ARC, &[])?).ok()?;
        let fields = Fields::read(extension.data, &[])?;
        let tcb = Fields::read(fields.get(2)?.data, &[2])?;
        let mut cpu_svn = [0; 16];
        for (number, svn) in (1..).zip(&mut cpu_svn) {
            *svn = tcb.get(number)?.as_u8().ok()?;
        }
        Some(Self {
            ppid: fields.bytes(1)?,
            cpu_svn,
            pce_svn: tcb.get(17)?.as_u16().ok()?,
            pce_id: fields.bytes(3)?,
            fmspc: fields.bytes(4)?,
        })
    }
}

/// A sequence of (identifier, value) pairs, by the last number of each identifier.
struct Fields<'a>(Vec<(u8, Any<'a>)>);

impl<'a> Fields<'a> {
    fn read(mut rest: &'a [u8], parent: &[u8]) -> Option<Self> {
        let mut fields = Vec::new();
        while !rest.is_empty() {
            let pair;
            (rest, pair) = Any::from_der(rest).ok()?;
            let (value, oid) = Oid::from_der(pair.data).ok()?;
            if let Some(&[number]) = oid.as_bytes().strip_prefix(SGX_ARC).and_then(|tail| tail.strip_prefix(parent)) {
                fields.push((number, Any::from_der(value).ok()?.1));
            }
        }
        Some(Self(fields))
    }

    fn get(&self, number: u8) -> Option<&Any<'a>> {
        self.0.iter().find(|(found, _)| *found == number).map(|(_, value)| value)
    }

    fn bytes<const N: usize>(&self, number: u8) -> Option<Hex<N>> {
        self.get(number)?.data.try_into().ok().map(Hex)
    }
}
