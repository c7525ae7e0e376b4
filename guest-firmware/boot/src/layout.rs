//! Guest-physical addresses. All are fixed, so the host has no say in where anything goes.

use core::ops::Range;

pub const PAGE: u64 = 0x1000;

/// RAM ends here for the first time; video memory and ROMs once lay between here and 1 MiB.
pub const LEGACY_HOLE: u64 = 0xa_0000;
/// All that the firmware uses besides its ROM.
pub const FIRMWARE: Range<u64> = HASH_TABLE..WINDOW.end;

pub const HASH_TABLE: u64 = 0x10_0000;
pub const SECRETS: u64 = 0x10_1000;
pub const CPUID: u64 = 0x10_2000;
/// A TDX host must have somewhere to put its hand-off block. It is never read.
pub const HOB: u64 = 0x10_3000;

/// Private and usable from the first instruction. The reset code clears it.
pub const WORK: Range<u64> = PML4..STACK.end;
pub const PML4: u64 = 0x10_5000;
pub const PDPT: u64 = 0x10_6000;
pub const DIRECTORIES: u64 = 0x10_7000;
pub const PAGE_TABLE: u64 = 0x10_b000;
pub const MAILBOX: u64 = 0x10_c000;
pub const ACPI: u64 = 0x10_d000;
pub const BOOT_PARAMS: u64 = 0x10_e000;
pub const SETUP_DATA: u64 = 0x10_f000;
pub const CMDLINE: u64 = 0x11_0000;
pub const STACK: Range<u64> = 0x11_1000..0x12_0000;

/// The only memory shared with the host. It is never made private, and Linux is told to leave it alone.
pub const WINDOW: Range<u64> = GHCB..BOUNCE.end;
pub const GHCB: u64 = 0x12_0000;
pub const DMA_REQUEST: u64 = 0x12_1000;
pub const BOUNCE: Range<u64> = 0x12_2000..0x16_0000;

/// Where the kernel's protected-mode part goes. Its setup sectors lie just below.
pub const KERNEL: u64 = 0x100_0000;
/// PCI configuration space, BARs, interrupt controllers and the ROM. No RAM may lie here.
pub const DEVICES: Range<u64> = 0xb000_0000..1 << 32;
/// The end of the identity map.
pub const RAM_LIMIT: u64 = 512 << 30;
