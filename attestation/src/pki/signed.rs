//! Signatures, each checked under the scheme that its vendor uses, whatever the signed object claims.

use std::sync::OnceLock;

use aws_lc_rs::signature::{self, UnparsedPublicKey, VerificationAlgorithm};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scheme {
    /// RSA-4096 PSS with SHA-384 and a 48-byte salt.
    RsaPss,
    /// ECDSA with SHA-256, in DER.
    P256Der,
    /// ECDSA with SHA-256, as big-endian r and s.
    P256Fixed,
    /// ECDSA with SHA-384, in DER.
    P384Der,
    /// ECDSA with SHA-384, as big-endian r and s.
    P384Fixed,
}

impl Scheme {
    pub fn from_oid(oid: &[u8]) -> Option<Self> {
        match oid {
            [0x2A, 0x86, 0x48, 0x86, 0xF7, 0x0D, 1, 1, 10] => Some(Self::RsaPss),
            [0x2A, 0x86, 0x48, 0xCE, 0x3D, 4, 3, 2] => Some(Self::P256Der),
            [0x2A, 0x86, 0x48, 0xCE, 0x3D, 4, 3, 3] => Some(Self::P384Der),
            _ => None,
        }
    }
}

/// `key` is the content of a certificate's public-key bit string.
pub(crate) fn verifies(scheme: Scheme, key: &[u8], message: &[u8], signature: &[u8]) -> bool {
    let algorithm: &'static dyn VerificationAlgorithm = match scheme {
        Scheme::RsaPss if signature.len() != 4096 / 8 => return false,
        Scheme::RsaPss => &signature::RSA_PSS_2048_8192_SHA384,
        Scheme::P256Der => &signature::ECDSA_P256_SHA256_ASN1,
        Scheme::P256Fixed => &signature::ECDSA_P256_SHA256_FIXED,
        Scheme::P384Der => &signature::ECDSA_P384_SHA384_ASN1,
        Scheme::P384Fixed => &signature::ECDSA_P384_SHA384_FIXED,
    };
    UnparsedPublicKey::new(algorithm, key).verify(message, signature).is_ok()
}

/// A signed certificate, CRL or document, which remembers the key that verified it.
pub(crate) struct Signed {
    scheme: Option<Scheme>,
    message: Vec<u8>,
    signature: Vec<u8>,
    signer: OnceLock<Vec<u8>>,
}

impl Signed {
    pub fn new(scheme: Option<Scheme>, message: &[u8], signature: &[u8]) -> Self {
        Self { scheme, message: message.into(), signature: signature.into(), signer: OnceLock::new() }
    }

    pub fn is_by(&self, scheme: Scheme, key: &[u8]) -> bool {
        if self.scheme != Some(scheme) {
            return false;
        }
        if self.signer.get().is_some_and(|signer| signer == key) {
            return true;
        }
        let verified = verifies(scheme, key, &self.message, &self.signature);
        if verified {
            self.signer.get_or_init(|| key.into());
        }
        verified
    }
}
