//! A stand-in for a confidential GPU, for tests. It has no manifests, so only a policy that waives them accepts it.

use super::x509::{EcKey, Template, extension};
use super::{DAY, SimulationError, random};
use crate::nvidia::{DICE_ARC, FWID_PREFIX, GpuReport};
use crate::time::Validity;
use crate::{Fingerprint, Timestamp};

/// One device, under a root of its own.
pub struct Gpu {
    key: EcKey,
    /// Root, device and leaf.
    chain: [Vec<u8>; 3],
}

impl Gpu {
    /// Its certificates are valid from the day before `now` to the day after.
    pub fn generate(now: Timestamp) -> Result<Self, SimulationError> {
        let validity = Validity { from: now.plus(-DAY), until: now.plus(DAY) };
        let (root_key, device_key, key) = (EcKey::p384()?, EcKey::p384()?, EcKey::p384()?);
        let root = Template::new("Simulated GPU root", 1, Some(1), validity);
        let device = Template::new("Simulated GPU device", 2, Some(0), validity);
        let mut leaf = Template::new("Simulated GPU", 3, None, validity);
        leaf.extensions.push(extension(DICE_ARC, &[], false, &[FWID_PREFIX, &[0; 48]].concat()));
        let chain = [
            root.issue(&root_key, &root, &root_key)?,
            device.issue(&device_key, &root, &root_key)?,
            leaf.issue(&key, &device, &device_key)?,
        ];
        Ok(Self { key, chain })
    }

    pub fn root(&self) -> Fingerprint {
        Fingerprint::of(&self.chain[0])
    }

    /// A report with no measurement blocks, and then its certificates.
    pub fn attest(&self, nonce: &[u8; 32]) -> Result<Vec<Vec<u8>>, SimulationError> {
        const RESPONSE: &[u8] = &[0x11, 0x60, 0, 0, 0, 0, 0, 0];
        /// The opaque data's length, and its one field: type, length and the driver's version.
        const OPAQUE: &[u8] = b"\x07\0\x03\0\x03\x000.0";
        let mut report = [GpuReport::MAGIC, nonce, &[0], RESPONSE, &random::<32>()?, OPAQUE].concat();
        report.extend(self.key.sign(&report)?);
        Ok([report].into_iter().chain(self.chain.clone()).collect())
    }
}
