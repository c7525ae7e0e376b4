//! Static ACPI tables (ACPI 6.4, section 5.2). They hold no bytecode, and the host's tables are never fetched.

use crate::Ram;
use crate::chipset::{Chipset, ECAM, POWER_PORTS};
use crate::layout::{ACPI, MAILBOX, PAGE};

pub const RSDP: u64 = ACPI;
const XSDT: u64 = ACPI + 0x40;
const DSDT: u64 = ACPI + 0xc0;
const MCFG: u64 = ACPI + 0x100;
const FADT: u64 = ACPI + 0x200;
const MADT: u64 = ACPI + 0x400;

const OEM: &[u8; 6] = b"CLOIST";
const SCI: u8 = 9;
/// With no bytecode to name a root bridge, Linux probes the buses that the MCFG covers, but only if there are several.
const LAST_BUS: u8 = 15;

pub fn write(ram: &mut impl Ram, cpus: u32, chipset: Chipset, mailbox: bool) {
    let page = ram.bytes(ACPI..ACPI + PAGE);
    rsdp(page);
    Table::at(page, XSDT, b"XSDT", 1).add(&[FADT, MADT, MCFG].map(u64::to_le_bytes)).seal();
    Table::at(page, DSDT, b"DSDT", 2).seal();
    Table::at(page, MCFG, b"MCFG", 1).add(&[[0; 8], ECAM.to_le_bytes(), [0, 0, 0, LAST_BUS, 0, 0, 0, 0]]).seal();
    fadt(Table::at(page, FADT, b"FACP", 6), chipset);
    madt(Table::at(page, MADT, b"APIC", 5), cpus, chipset, mailbox);
}

fn rsdp(page: &mut [u8]) {
    let mut rsdp = Table { bytes: page, length: 0 };
    rsdp.put(0, b"RSD PTR ").put(9, OEM).put(15, &[2]).put(20, &[36]).put(24, &XSDT.to_le_bytes());
    page[8] = checksum(&page[..20]);
    page[32] = checksum(&page[..36]);
}

fn fadt(mut table: Table, chipset: Chipset) {
    const WBINVD: u32 = 1;
    const NO_BUTTONS: u32 = 3 << 4;
    const RESET_REGISTER: u32 = 1 << 10;
    const HARDWARE_REDUCED: u32 = 1 << 20;
    const NO_VGA: u8 = 1 << 2;
    const NO_CMOS_CLOCK: u8 = 1 << 5;

    let mut flags = WBINVD | NO_BUTTONS | RESET_REGISTER;
    match chipset {
        Chipset::Q35 => {
            table.put(46, &[SCI]);
            for (address, length, port, bytes) in [(56, 88, 0, 4), (64, 89, 4, 2), (76, 91, 8, 4)] {
                // The event, control and timer blocks.
                table.put(address, &(POWER_PORTS + port).to_le_bytes()).put(length, &[bytes]);
            }
            table.put(109, &[NO_VGA]);
        }
        Chipset::Reduced => {
            flags |= HARDWARE_REDUCED;
            table.put(109, &[NO_VGA | NO_CMOS_CLOCK]);
        }
    }
    table.put(112, &flags.to_le_bytes());
    table.put(116, &[1, 8, 0, 1, 0xf9, 0x0c]).put(128, &[6]); // Reset by writing 6 to port 0xcf9.
    table.put(140, &DSDT.to_le_bytes()).put(268, b"CLOISTER").seal();
}

fn madt(mut table: Table, cpus: u32, chipset: Chipset, mailbox: bool) {
    let has_pic = chipset == Chipset::Q35;
    table.add(&[0xfee0_0000, u32::from(has_pic)].map(u32::to_le_bytes));
    for id in 0..cpus as u8 {
        table.add(&[[0, 8, id, id, 1, 0, 0, 0]]); // An enabled local APIC.
    }
    table.add(&[[1, 12, 0, 0], 0xfec0_0000u32.to_le_bytes(), [0; 4]]); // The I/O APIC.
    if has_pic {
        // The timer is wired to pin 2, and the SCI is level-triggered and active high.
        table.add(&[[2, 10, 0, 0, 2, 0, 0, 0, 0, 0], [2, 10, 0, SCI, SCI, 0, 0, 0, 0x0d, 0]]);
    }
    if mailbox {
        table.add(&[[0x10, 16, 0, 0, 0, 0, 0, 0], MAILBOX.to_le_bytes()]);
    }
    table.seal();
}

/// A table being written into memory that is zero so far.
struct Table<'a> {
    bytes: &'a mut [u8],
    length: usize,
}

impl<'a> Table<'a> {
    fn at(page: &'a mut [u8], address: u64, signature: &[u8; 4], revision: u8) -> Self {
        let mut table = Self { bytes: &mut page[(address - ACPI) as usize..], length: 36 };
        table.put(0, signature).put(8, &[revision]).put(10, OEM).put(16, b"CLOISTER").put(28, b"CLST");
        table
    }

    fn put(&mut self, offset: usize, bytes: &[u8]) -> &mut Self {
        self.bytes[offset..offset + bytes.len()].copy_from_slice(bytes);
        self.length = self.length.max(offset + bytes.len());
        self
    }

    fn add<const N: usize>(&mut self, fields: &[[u8; N]]) -> &mut Self {
        self.put(self.length, fields.as_flattened())
    }

    fn seal(&mut self) {
        self.put(4, &(self.length as u32).to_le_bytes());
        self.bytes[9] = checksum(&self.bytes[..self.length]);
    }
}

fn checksum(bytes: &[u8]) -> u8 {
    bytes.iter().fold(0, |sum, &byte| sum.wrapping_sub(byte))
}
