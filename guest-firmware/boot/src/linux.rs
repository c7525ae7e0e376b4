//! Linux's 64-bit boot protocol (Documentation/arch/x86/boot.rst and zero-page.rst).

use core::ops::Range;

use crate::chipset::{ECAM, ECAM_SIZE};
use crate::layout::{
    ACPI, BOOT_PARAMS, CMDLINE, CPUID, FIRMWARE, KERNEL, LEGACY_HOLE, MAILBOX, PAGE, SECRETS, SETUP_DATA, WINDOW,
};
use crate::memory_map::MemoryMap;
use crate::{Ram, Refusal, acpi};

pub const SECTOR: usize = 512;
pub const ENTRY_64: u64 = 0x200;

const HEADER_START: usize = 0x1f1;
/// Where the zero page's room for the header ends.
const HEADER_LIMIT: usize = 0x290;
const BIOS_DATA: Range<u64> = 0x400..0x500;

const RAM: u32 = 1;
const RESERVED: u32 = 2;
const ACPI_DATA: u32 = 3;
const ACPI_NVS: u32 = 4;

/// The length of the real-mode part with which a bzImage starts.
pub fn setup_length(first_sector: &[u8; SECTOR]) -> u64 {
    let sectors = if first_sector[HEADER_START] == 0 { 4 } else { first_sector[HEADER_START] };
    (u64::from(sectors) + 1) * SECTOR as u64
}

/// The start of a kernel that can run at [`KERNEL`].
pub struct Header([u8; HEADER_LIMIT]);

impl Header {
    pub fn parse(file: &[u8]) -> Result<Self, Refusal> {
        let header = Self(*file.first_chunk().ok_or(Refusal::UnsupportedKernel)?);
        let setup = file.first_chunk().map_or(0, setup_length);
        let supported = file.len() as u64 > setup + ENTRY_64
            && header.0[0x202..].starts_with(b"HdrS")
            && header.number(0x206, 2) >= 0x20e
            && header.end() <= HEADER_LIMIT
            && header.0[0x234] != 0 // relocatable_kernel
            && header.0[0x236] & 1 != 0 // XLF_KERNEL_64
            && KERNEL.is_multiple_of(header.number(0x230, 4)) // kernel_alignment
            && header.number(0x258, 8) <= KERNEL; // pref_address
        if supported { Ok(header) } else { Err(Refusal::UnsupportedKernel) }
    }

    /// With the closing NUL. The kernel would drop the rest in silence.
    pub fn cmdline_limit(&self) -> u64 {
        self.number(0x238, 4) + 1
    }

    /// The memory that the kernel needs to unpack itself.
    pub fn working_size(&self) -> u64 {
        self.number(0x260, 4)
    }

    fn end(&self) -> usize {
        0x202 + usize::from(self.0[0x201])
    }

    fn number(&self, offset: usize, length: usize) -> u64 {
        self.0[offset..offset + length].iter().rfold(0, |value, &byte| value << 8 | u64::from(byte))
    }
}

pub fn write_boot_params(ram: &mut impl Ram, header: &Header, map: &MemoryMap, initrd: Range<u64>, secrets: bool) {
    // Linux looks here for memory that a BIOS has kept, and a freshly validated page holds noise.
    ram.bytes(BIOS_DATA).fill(0);
    if secrets {
        write_snp_blob(ram.bytes(SETUP_DATA..SETUP_DATA + PAGE));
    }

    let page = ram.bytes(BOOT_PARAMS..BOOT_PARAMS + PAGE);
    put(page, HEADER_START, &header.0[HEADER_START..header.end()]);
    put(page, 0x070, &acpi::RSDP.to_le_bytes());
    put(page, 0x210, &[0xff]); // type_of_loader: has no number
    put(page, 0x218, &(initrd.start as u32).to_le_bytes());
    put(page, 0x21c, &((initrd.end - initrd.start) as u32).to_le_bytes());
    put(page, 0x228, &(CMDLINE as u32).to_le_bytes());
    put(page, 0x250, &if secrets { SETUP_DATA } else { 0 }.to_le_bytes());

    // Confidential Linux maps reserved ranges as shared, so all that it reads later is of another type.
    let ranges = [
        (0..LEGACY_HOLE, RAM),
        (FIRMWARE.start..MAILBOX, RESERVED),
        (MAILBOX..ACPI, ACPI_NVS),
        (ACPI..BOOT_PARAMS, ACPI_DATA),
        (BOOT_PARAMS..WINDOW.start, RAM),
        (WINDOW, RESERVED),
        (FIRMWARE.end..map.low().end, RAM),
        (ECAM..ECAM + ECAM_SIZE, RESERVED),
        // The interrupt controllers and the ROM; Linux must put no BAR over them.
        (0xfec0_0000..1 << 32, RESERVED),
        (map.high(), RAM),
    ];
    for (index, (range, kind)) in ranges.into_iter().filter(|(range, _)| !range.is_empty()).enumerate() {
        let entry = 0x2d0 + 20 * index;
        put(page, entry, &range.start.to_le_bytes());
        put(page, entry + 8, &(range.end - range.start).to_le_bytes());
        put(page, entry + 16, &kind.to_le_bytes());
        page[0x1e8] += 1;
    }
}

/// A SETUP_CC_BLOB entry, and the blob that tells Linux where the secrets and CPUID pages are.
fn write_snp_blob(page: &mut [u8]) {
    const BLOB: usize = 0x40;
    put(page, 8, [7, 4, SETUP_DATA as u32 + BLOB as u32].map(u32::to_le_bytes).as_flattened());
    put(page, BLOB, b"AMDE\x01");
    put(page, BLOB + 8, [SECRETS, PAGE, CPUID, PAGE].map(u64::to_le_bytes).as_flattened());
}

fn put(page: &mut [u8], offset: usize, bytes: &[u8]) {
    page[offset..offset + bytes.len()].copy_from_slice(bytes);
}
