//! Writes certificates and CRLs. Certificate libraries cannot sign with RSA-PSS and SHA-384 as AMD does.

use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::rsa::KeySize;
use aws_lc_rs::signature::{self, EcdsaKeyPair, EcdsaSigningAlgorithm, KeyPair, RsaKeyPair};
use base64::Engine;
use serde::{Deserialize, Serialize};

use super::SimulationError;
use crate::roots::SIMULATED_ORGANISATION;
use crate::time::{Timestamp, Validity};

type Result<T> = std::result::Result<T, SimulationError>;

/// An elliptic-curve private key, in PKCS #8.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum EcKey {
    P256(#[serde(with = "hex")] Vec<u8>),
    P384(#[serde(with = "hex")] Vec<u8>),
}

/// A key that certificates can name, and that can sign them.
pub(crate) trait Key {
    fn subject_public_key_info(&self) -> Result<Vec<u8>>;
    fn algorithm(&self) -> Vec<u8>;
    fn sign_der(&self, message: &[u8]) -> Result<Vec<u8>>;
}

impl EcKey {
    pub fn p256() -> Result<Self> {
        Self::generate(&signature::ECDSA_P256_SHA256_FIXED_SIGNING).map(Self::P256)
    }

    pub fn p384() -> Result<Self> {
        Self::generate(&signature::ECDSA_P384_SHA384_FIXED_SIGNING).map(Self::P384)
    }

    /// The coordinates x and y.
    pub fn point(&self) -> Result<Vec<u8>> {
        Ok(self.pair(false)?.public_key().as_ref()[1..].into())
    }

    /// Big-endian r and s.
    pub fn sign(&self, message: &[u8]) -> Result<Vec<u8>> {
        Ok(self.pair(false)?.sign(&SystemRandom::new(), message).map_err(failed)?.as_ref().into())
    }

    fn generate(algorithm: &'static EcdsaSigningAlgorithm) -> Result<Vec<u8>> {
        Ok(EcdsaKeyPair::generate_pkcs8(algorithm, &SystemRandom::new()).map_err(failed)?.as_ref().into())
    }

    fn pair(&self, signs_der: bool) -> Result<EcdsaKeyPair> {
        let (algorithm, pkcs8) = match (self, signs_der) {
            (Self::P256(pkcs8), false) => (&signature::ECDSA_P256_SHA256_FIXED_SIGNING, pkcs8),
            (Self::P256(pkcs8), true) => (&signature::ECDSA_P256_SHA256_ASN1_SIGNING, pkcs8),
            (Self::P384(pkcs8), false) => (&signature::ECDSA_P384_SHA384_FIXED_SIGNING, pkcs8),
            (Self::P384(pkcs8), true) => (&signature::ECDSA_P384_SHA384_ASN1_SIGNING, pkcs8),
        };
        EcdsaKeyPair::from_pkcs8(algorithm, pkcs8).map_err(failed)
    }
}

impl Key for EcKey {
    fn subject_public_key_info(&self) -> Result<Vec<u8>> {
        Ok(self.pair(true)?.public_key().as_der().map_err(failed)?.as_ref().into())
    }

    fn algorithm(&self) -> Vec<u8> {
        let hash = if matches!(self, Self::P256(_)) { 2 } else { 3 };
        sequence(&[oid(&[0x2A, 0x86, 0x48, 0xCE, 0x3D, 4, 3], &[hash])])
    }

    fn sign_der(&self, message: &[u8]) -> Result<Vec<u8>> {
        Ok(self.pair(true)?.sign(&SystemRandom::new(), message).map_err(failed)?.as_ref().into())
    }
}

pub(crate) fn rsa_4096() -> Result<RsaKeyPair> {
    RsaKeyPair::generate(KeySize::Rsa4096).map_err(failed)
}

impl Key for RsaKeyPair {
    fn subject_public_key_info(&self) -> Result<Vec<u8>> {
        Ok(self.public_key().as_der().map_err(failed)?.as_ref().into())
    }

    fn algorithm(&self) -> Vec<u8> {
        const PKCS1: &[u8] = &[0x2A, 0x86, 0x48, 0x86, 0xF7, 0x0D, 1, 1];
        let sha384 = sequence(&[oid(&[0x60, 0x86, 0x48, 1, 0x65, 3, 4, 2], &[2]), tagged(5, &[])]);
        let mask = sequence(&[oid(PKCS1, &[8]), sha384.clone()]);
        let parameters = sequence(&[tagged(0xA0, &sha384), tagged(0xA1, &mask), tagged(0xA2, &integer(48))]);
        sequence(&[oid(PKCS1, &[10]), parameters])
    }

    fn sign_der(&self, message: &[u8]) -> Result<Vec<u8>> {
        let mut signed = vec![0; self.public_modulus_len()];
        self.sign(&signature::RSA_PSS_SHA384, &SystemRandom::new(), message, &mut signed).map_err(failed)?;
        Ok(signed)
    }
}

/// A certificate before it is signed.
#[derive(Clone)]
pub(crate) struct Template {
    pub name: String,
    pub serial: u32,
    pub validity: Validity,
    /// For a CA, how many CAs may stand below it.
    pub ca_depth: Option<u32>,
    /// Encoded by [`extension`].
    pub extensions: Vec<Vec<u8>>,
}

impl Template {
    pub fn new(name: &str, serial: u32, ca_depth: Option<u32>, validity: Validity) -> Self {
        Self { name: name.into(), serial, validity, ca_depth, extensions: Vec::new() }
    }

    pub fn issue(&self, key: &dyn Key, issuer: &Self, issuer_key: &dyn Key) -> Result<Vec<u8>> {
        let mut extensions = self.extensions.clone();
        if let Some(depth) = self.ca_depth {
            let signs_certificates_and_crls = tagged(3, &[1, 0b110]);
            extensions.push(extension(&[0x55, 0x1D], &[19], true, &sequence(&[tagged(1, &[0xFF]), integer(depth)])));
            extensions.push(extension(&[0x55, 0x1D], &[15], true, &signs_certificates_and_crls));
        }
        let mut fields = vec![
            tagged(0xA0, &integer(2)),
            integer(self.serial),
            issuer_key.algorithm(),
            issuer.subject(),
            sequence(&[time(self.validity.from), time(self.validity.until)]),
            self.subject(),
            key.subject_public_key_info()?,
        ];
        if !extensions.is_empty() {
            fields.push(tagged(0xA3, &sequence(&extensions)));
        }
        signed(&fields, issuer_key)
    }

    fn subject(&self) -> Vec<u8> {
        let part = |kind, text: &str| tagged(0x31, &sequence(&[oid(&[0x55, 4], &[kind]), tagged(12, text.as_bytes())]));
        sequence(&[part(10, SIMULATED_ORGANISATION), part(3, &self.name)])
    }
}

/// A CRL before it is signed.
#[derive(Clone)]
pub(crate) struct Revocations {
    pub validity: Validity,
    pub serials: Vec<u32>,
}

impl Revocations {
    pub fn none(validity: Validity) -> Self {
        Self { validity, serials: Vec::new() }
    }

    pub fn issue(&self, issuer: &Template, key: &dyn Key) -> Result<Vec<u8>> {
        let Validity { from, until } = self.validity;
        let mut fields = vec![integer(1), key.algorithm(), issuer.subject(), time(from), time(until)];
        let entries: Vec<_> = self.serials.iter().map(|&serial| sequence(&[integer(serial), time(from)])).collect();
        if !entries.is_empty() {
            fields.push(sequence(&entries));
        }
        signed(&fields, key)
    }
}

pub(crate) fn pem(der: &[u8]) -> String {
    let lines: Vec<_> = der.chunks(48).map(|line| base64::prelude::BASE64_STANDARD.encode(line)).collect();
    format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", lines.join("\n"))
}

pub(crate) fn extension(arc: &[u8], rest: &[u8], critical: bool, value: &[u8]) -> Vec<u8> {
    sequence(&[oid(arc, rest), if critical { tagged(1, &[0xFF]) } else { Vec::new() }, tagged(4, value)])
}

pub(crate) fn oid(arc: &[u8], rest: &[u8]) -> Vec<u8> {
    tagged(6, &[arc, rest].concat())
}

pub(crate) fn integer(value: u32) -> Vec<u8> {
    // One bit more than the value needs, for the sign.
    let length = (32 - value.leading_zeros()) as usize / 8 + 1;
    tagged(2, &u64::from(value).to_be_bytes()[8 - length..])
}

pub(crate) fn sequence(members: &[Vec<u8>]) -> Vec<u8> {
    tagged(0x30, &members.concat())
}

pub(crate) fn tagged(tag: u8, content: &[u8]) -> Vec<u8> {
    let length = content.len().to_be_bytes();
    let length = &length[content.len().max(1).leading_zeros() as usize / 8..];
    let long_form = [0x80 | length.len() as u8];
    [&[tag][..], if content.len() < 0x80 { &[] } else { &long_form }, length, content].concat()
}

/// UTCTime up to 2049 and GeneralizedTime after, as RFC 5280 demands.
fn time(time: Timestamp) -> Vec<u8> {
    let text = time.to_string().replace(['-', ':', 'T'], "");
    if text.as_str() < "2050" { tagged(0x17, &text.as_bytes()[2..]) } else { tagged(0x18, text.as_bytes()) }
}

fn signed(fields: &[Vec<u8>], key: &dyn Key) -> Result<Vec<u8>> {
    let body = sequence(fields);
    let signature = tagged(3, &[&[0], &key.sign_der(&body)?[..]].concat());
    Ok(sequence(&[body, key.algorithm(), signature]))
}

fn failed<E>(_: E) -> SimulationError {
    SimulationError::Key
}
