//! The table that ties an SEV-SNP launch digest to a kernel, initrd and command line.

use aws_lc_rs::digest::{SHA256, digest};

use super::table::{Guid, guid};
use super::{Boot, array};

const HEADER: Guid = guid(0x9438d606_4f22_4cc9_b479_a793d411fd21);
const CMDLINE: Guid = guid(0x97d02dd8_bd20_4c94_aa78_e7714d36ab2a);
const INITRD: Guid = guid(0x44baf731_3a2f_4bd7_9af1_41e29169781d);
const KERNEL: Guid = guid(0x4de79437_abd2_427f_b835_d5b172d2045b);
const HEADER_SIZE: u16 = 18;
const ENTRY_SIZE: u16 = 50;

/// SHA-256 of each boot file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KernelHashes {
    pub kernel: [u8; 32],
    pub initrd: [u8; 32],
    /// Of the command line with its closing NUL.
    pub cmdline: [u8; 32],
}

impl KernelHashes {
    pub(super) const TABLE_SIZE: usize = 176;

    pub fn of(boot: &Boot) -> Self {
        let hash = |bytes: &[u8]| array(digest(&SHA256, bytes));
        let cmdline = [boot.cmdline.as_bytes(), &[0]].concat();
        Self { kernel: hash(boot.kernel), initrd: hash(boot.initrd), cmdline: hash(&cmdline) }
    }

    /// The bytes that QEMU puts at [`Firmware::hash_table_address`](super::Firmware::hash_table_address) in an SNP
    /// guest. In any other VM, the host must put them there itself.
    pub fn table(&self) -> Vec<u8> {
        let mut table = [&HEADER[..], &(HEADER_SIZE + 3 * ENTRY_SIZE).to_le_bytes()].concat();
        for (guid, hash) in [(CMDLINE, self.cmdline), (INITRD, self.initrd), (KERNEL, self.kernel)] {
            table.extend([&guid[..], &ENTRY_SIZE.to_le_bytes(), &hash].concat());
        }
        table.resize(Self::TABLE_SIZE, 0);
        table
    }
}
