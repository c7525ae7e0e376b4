//! A simulated AMD: an ARK, an ASK, a CRL, and a chip with its VCEK.

use std::collections::BTreeMap;
use std::thread;

use aws_lc_rs::signature::RsaKeyPair;
use serde::{Deserialize, Serialize};

use super::x509::{EcKey, Revocations, Template, extension, integer, rsa_4096, tagged};
use super::{SimulationError, put, random};
use crate::Hex;
use crate::snp::{AMD_ARC, REPORT_BYTES};
use crate::time::Validity;

/// Firmware and microcode at their highest levels, so that a stored simulator outlives every rise of the floors.
const TCB: [u8; 8] = [10, 0, 0, 0, 0, 0, 0xFF, 0xFF];

pub(crate) struct Vendor {
    pub ark: RsaKeyPair,
    pub ask: RsaKeyPair,
}

impl Vendor {
    pub fn generate() -> Result<Self, SimulationError> {
        thread::scope(|scope| {
            let ark = scope.spawn(rsa_4096);
            Ok(Self { ask: rsa_4096()?, ark: ark.join().map_err(|_| SimulationError::Key)?? })
        })
    }
}

/// Everything that is signed before the first report. Tests change one thing in it.
pub(crate) struct Blueprint {
    pub ark: Template,
    pub ask: Template,
    pub leaf: Template,
    /// By the end of their identifiers.
    pub leaf_extensions: BTreeMap<&'static [u8], Vec<u8>>,
    pub crl: Revocations,
    pub chip_id: [u8; 64],
}

impl Blueprint {
    pub fn genoa(validity: Validity) -> Result<Self, SimulationError> {
        let chip_id = random()?;
        let level = |index: usize| integer(TCB[index].into());
        Ok(Self {
            ark: Template::new("ARK-Genoa", 1, Some(1), validity),
            ask: Template::new("SEV-Genoa", 2, Some(0), validity),
            leaf: Template::new("SEV-VCEK", 0, None, validity),
            leaf_extensions: BTreeMap::from([
                (&[1][..], integer(0)),
                (&[2], tagged(0x16, b"Genoa")),
                (&[3, 1], level(0)),
                (&[3, 2], level(1)),
                (&[3, 3], level(6)),
                (&[3, 8], level(7)),
                (&[4], chip_id.to_vec()),
            ]),
            crl: Revocations::none(validity),
            chip_id,
        })
    }

    pub fn build(mut self, vendor: &Vendor) -> Result<Chip, SimulationError> {
        let key = EcKey::p384()?;
        let extensions = self.leaf_extensions.iter().map(|(rest, value)| extension(AMD_ARC, rest, false, value));
        self.leaf.extensions.extend(extensions);
        Ok(Chip {
            leaf: self.leaf.issue(&key, &self.ask, &vendor.ask)?,
            ask: self.ask.issue(&vendor.ask, &self.ark, &vendor.ark)?,
            ark: self.ark.issue(&vendor.ark, &self.ark, &vendor.ark)?,
            crl: self.crl.issue(&self.ark, &vendor.ark)?,
            chip_id: Hex(self.chip_id),
            key,
        })
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Chip {
    key: EcKey,
    chip_id: Hex<64>,
    #[serde(with = "hex")]
    leaf: Vec<u8>,
    #[serde(with = "hex")]
    ask: Vec<u8>,
    #[serde(with = "hex")]
    pub ark: Vec<u8>,
    #[serde(with = "hex")]
    crl: Vec<u8>,
}

impl Chip {
    /// An unsigned version 5 report.
    pub fn report(&self, measurement: &[u8; 48], debug: bool, report_data: &[u8; 64]) -> Vec<u8> {
        const SMT_ALLOWED_AND_RESERVED_BIT: u64 = 0b11 << 16;
        const ECC_AND_ALIAS_CHECK: u8 = 1 << 2 | 1 << 5;
        let mut report = vec![0; REPORT_BYTES];
        put(&mut report, 0x000, &[5]);
        put(&mut report, 0x008, &(SMT_ALLOWED_AND_RESERVED_BIT | u64::from(debug) << 19).to_le_bytes());
        put(&mut report, 0x034, &[1]);
        put(&mut report, 0x040, &[ECC_AND_ALIAS_CHECK]);
        put(&mut report, 0x050, report_data);
        put(&mut report, 0x090, measurement);
        put(&mut report, 0x160, &[0xFF; 32]); // no migration agent
        put(&mut report, 0x188, &[0x19, 0x11, 1]);
        put(&mut report, 0x1A0, &*self.chip_id);
        put(&mut report, 0x1E8, &[0, 58, 1, 0, 0, 58, 1]); // firmware 1.58.0, current and committed
        for tcb in [0x038, 0x180, 0x1E0, 0x1F0] {
            put(&mut report, tcb, &TCB);
        }
        for mitigations in [0x1F8, 0x200] {
            put(&mut report, mitigations, &[0xFF; 2]);
        }
        report
    }

    /// The signed report, then the leaf, ASK, ARK and CRL.
    pub fn sign(&self, mut report: Vec<u8>) -> Result<Vec<Vec<u8>>, SimulationError> {
        let mut signature = self.key.sign(&report[..0x2A0])?;
        for (offset, number) in [0x2A0, 0x2E8].into_iter().zip(signature.chunks_mut(48)) {
            number.reverse();
            put(&mut report, offset, number);
        }
        Ok(vec![report, self.leaf.clone(), self.ask.clone(), self.ark.clone(), self.crl.clone()])
    }
}
