//! The SEV-SNP launch digest (SEV-SNP Firmware ABI, SNP_LAUNCH_UPDATE).

use super::{Firmware, KernelHashes, MAX_MEASURED, MeasureError, PAGE, sha384, table, word};

const RESET_VECTOR: u32 = 0xffff_fff0;
/// The address under which KVM measures every vCPU's state.
const VMSA_ADDRESS: u64 = 0xffff_ffff_f000;
const MAX_VCPUS: u32 = 4096;

/// What the launch digest covers besides memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SnpGuest {
    pub vcpus: u32,
    pub vmm: Vmm,
    /// SEV_FEATURES of each vCPU.
    pub features: u64,
}

impl SnpGuest {
    /// QEMU with `-cpu EPYC-v4`, and no feature but SNP itself.
    pub fn qemu(vcpus: u32) -> Self {
        Self { vcpus, vmm: Vmm::Qemu { cpu_signature: 0x0080_0f12 }, features: 1 }
    }
}

/// VMMs differ in the state in which they start a vCPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Vmm {
    /// `cpu_signature` is EAX of CPUID leaf 1.
    Qemu {
        cpu_signature: u32,
    },
    Ec2,
    Gce,
}

/// What a firmware asks the VMM to set up.
pub(super) struct Layout {
    pub sections: Vec<Section>,
    pub hash_table: u32,
    pub ap_reset: Option<u32>,
}

pub(super) struct Section {
    pub address: u32,
    pub size: u32,
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Memory,
    Secrets,
    Cpuid,
    CallingArea,
    KernelHashes,
}

impl Layout {
    pub fn of(firmware: &Firmware) -> Result<Self, MeasureError> {
        let records = firmware.table.records::<12>(table::SNP_METADATA, b"ASEV", "SEV-SNP")?;
        let sections: Vec<_> = records.iter().map(Section::parse).collect::<Result<_, _>>()?;
        if sections.iter().map(|section| u64::from(section.size)).sum::<u64>() > MAX_MEASURED {
            return Err(MeasureError::Malformed("its sections cover more than 256 MiB"));
        }
        Ok(Self {
            sections,
            hash_table: firmware.table.word(table::HASH_TABLE, 0).unwrap_or(0),
            ap_reset: firmware.table.word(table::AP_RESET, 0),
        })
    }

    /// A table outside the one measured page could be rewritten by the host.
    pub fn hash_table_address(&self) -> Result<u64, MeasureError> {
        let offset = self.hash_table % PAGE as u32;
        let mut pages = self.sections.iter().filter(|section| section.kind == Kind::KernelHashes);
        match (pages.next(), pages.next()) {
            (Some(page), None)
                if page.address == self.hash_table - offset && offset as usize + KernelHashes::TABLE_SIZE <= PAGE =>
            {
                Ok(self.hash_table.into())
            }
            _ => Err(MeasureError::NoHashTable),
        }
    }

    /// Continues `digest`, which covers the firmware's own pages, to the end of the launch.
    pub fn digest(
        &self,
        mut digest: LaunchDigest,
        guest: &SnpGuest,
        hashes: Option<&KernelHashes>,
    ) -> Result<[u8; 48], MeasureError> {
        if !(1..=MAX_VCPUS).contains(&guest.vcpus) {
            return Err(MeasureError::Vcpus(guest.vcpus));
        }
        let hash_page = hashes.map(|hashes| self.hash_page(hashes)).transpose()?;
        let mut sections: Vec<_> = self.sections.iter().collect();
        sections.sort_by_key(|section| guest.vmm == Vmm::Ec2 && section.kind == Kind::Cpuid);
        for section in sections {
            let page = match (section.kind, &hash_page) {
                (Kind::KernelHashes, Some(page)) => Page::Normal(page),
                (Kind::Memory, _) if guest.vmm == Vmm::Gce => Page::Unmeasured,
                (Kind::Memory | Kind::CallingArea | Kind::KernelHashes, _) => Page::Zero,
                (Kind::Secrets, _) => Page::Secrets,
                (Kind::Cpuid, _) => Page::Cpuid,
            };
            for offset in (0..u64::from(section.size)).step_by(PAGE) {
                digest.add(u64::from(section.address) + offset, page);
            }
        }
        digest.add(VMSA_ADDRESS, Page::Vmsa(&vmsa(guest, RESET_VECTOR)));
        for _ in 1..guest.vcpus {
            let entry = self.ap_reset.ok_or(MeasureError::Malformed("it has no entry point for further vCPUs"))?;
            digest.add(VMSA_ADDRESS, Page::Vmsa(&vmsa(guest, entry)));
        }
        Ok(digest.0)
    }

    fn hash_page(&self, hashes: &KernelHashes) -> Result<[u8; PAGE], MeasureError> {
        let offset = self.hash_table_address()? as usize % PAGE;
        let mut page = [0; PAGE];
        page[offset..][..KernelHashes::TABLE_SIZE].copy_from_slice(&hashes.table());
        Ok(page)
    }
}

impl Section {
    fn parse(record: &[u8; 12]) -> Result<Self, MeasureError> {
        let [address, size, kind] = [0, 4, 8].map(|offset| word(record, offset).unwrap_or(0));
        let kind = match kind {
            1 => Kind::Memory,
            2 => Kind::Secrets,
            3 => Kind::Cpuid,
            4 => Kind::CallingArea,
            0x10 => Kind::KernelHashes,
            _ => return Err(MeasureError::Malformed("a section is of an unknown kind")),
        };
        let one_page = matches!(kind, Kind::Secrets | Kind::Cpuid | Kind::KernelHashes);
        if !(address | size).is_multiple_of(PAGE as u32) || (one_page && size != PAGE as u32) {
            return Err(MeasureError::Malformed("a section has the wrong size or alignment"));
        }
        Ok(Self { address, size, kind })
    }
}

pub(super) struct LaunchDigest(pub [u8; 48]);

#[derive(Clone, Copy)]
enum Page<'a> {
    Normal(&'a [u8]),
    Vmsa(&'a [u8]),
    Zero,
    Unmeasured,
    Secrets,
    Cpuid,
}

impl LaunchDigest {
    /// The image ends at 4 GiB.
    pub fn of_firmware(image: &[u8]) -> Self {
        let mut digest = Self([0; 48]);
        for (address, page) in ((1 << 32) - image.len() as u64..).step_by(PAGE).zip(image.chunks(PAGE)) {
            digest.add(address, Page::Normal(page));
        }
        digest
    }

    /// Hashes one PAGE_INFO structure.
    fn add(&mut self, address: u64, page: Page) {
        let (kind, contents) = match page {
            Page::Normal(bytes) => (1, sha384(bytes)),
            Page::Vmsa(bytes) => (2, sha384(bytes)),
            Page::Zero => (3, [0; 48]),
            Page::Unmeasured => (4, [0; 48]),
            Page::Secrets => (5, [0; 48]),
            Page::Cpuid => (6, [0; 48]),
        };
        self.0 = sha384(&[&self.0[..], &contents, &[0x70, 0, kind, 0, 0, 0, 0, 0], &address.to_le_bytes()].concat());
    }
}

/// A vCPU about to run real-mode code at `entry` (AMD64 Architecture Programmer's Manual, volume 2, table B-4).
fn vmsa(guest: &SnpGuest, entry: u32) -> [u8; PAGE] {
    let (cs, ss, tr) = match guest.vmm {
        Vmm::Ec2 => (if entry == RESET_VECTOR { 0x9a } else { 0x9b }, 0x92, 0x83),
        Vmm::Qemu { .. } | Vmm::Gce => (0x9b, 0x93, 0x8b),
    };
    let (rdx, mxcsr, fcw) = match guest.vmm {
        Vmm::Qemu { cpu_signature } => (cpu_signature.into(), 0x1f80, 0x37f),
        Vmm::Ec2 | Vmm::Gce => (0x600, 0, 0),
    };
    let pat = if guest.vmm == Vmm::Gce { 0x0007_0106 } else { 0x0007_0406_0007_0406 };
    let segment = |selector: u64, attributes: u64| selector | attributes << 16 | 0xffff << 32;
    let fields: [(usize, u64); 24] = [
        (0x000, segment(0, 0x93)),             // ES
        (0x010, segment(0xf000, cs)),          // CS
        (0x018, (entry & 0xffff_0000).into()), // CS base
        (0x020, segment(0, ss)),               // SS
        (0x030, segment(0, 0x93)),             // DS
        (0x040, segment(0, 0x93)),             // FS
        (0x050, segment(0, 0x93)),             // GS
        (0x060, segment(0, 0)),                // GDTR
        (0x070, segment(0, 0x82)),             // LDTR
        (0x080, segment(0, 0)),                // IDTR
        (0x090, segment(0, tr)),               // TR
        (0x0d0, 0x1000),                       // EFER: SVME
        (0x148, 0x40),                         // CR4: MCE
        (0x158, 0x10),                         // CR0: ET
        (0x160, 0x400),                        // DR7
        (0x168, 0xffff_0ff0),                  // DR6
        (0x170, 2),                            // RFLAGS
        (0x178, (entry & 0xffff).into()),      // RIP
        (0x268, pat),                          // G_PAT
        (0x310, rdx),                          // RDX
        (0x3b0, guest.features),               // SEV_FEATURES
        (0x3e8, 1),                            // XCR0
        (0x408, mxcsr),                        // MXCSR
        (0x410, fcw),                          // X87_FCW
    ];
    let mut page = [0; PAGE];
    for (offset, value) in fields {
        page[offset..offset + 8].copy_from_slice(&value.to_le_bytes());
    }
    page
}
