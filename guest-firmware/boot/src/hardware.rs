//! What the ROM supplies, and what the tests model.

use core::ops::Range;

/// Private memory.
pub trait Ram {
    fn bytes(&mut self, range: Range<u64>) -> &mut [u8];
}

/// The privileged instructions of all three platforms. Each platform uses only its own.
pub trait Cpu {
    /// Copies out of the window, reading each byte once.
    fn read_shared(&mut self, address: u64, bytes: &mut [u8]);
    fn write_shared(&mut self, address: u64, bytes: &[u8]);
    /// Inverts one bit in each page table entry of the window.
    fn flip_window_bit(&mut self, bit: u32);

    fn port_in(&mut self, port: u16) -> u32;
    fn port_out(&mut self, port: u16, width: Width, value: u32);

    fn sev_status(&mut self) -> u64;
    /// Writes the GHCB MSR, exits to the host, and reads the MSR back.
    fn vmgexit(&mut self, ghcb_msr: u64) -> u64;
    /// Marks a page as valid.
    fn pvalidate(&mut self, address: u64, size: PageSize) -> Pvalidate;
    /// Reads one byte of private memory and drops it.
    fn touch(&mut self, address: u64);

    fn tdcall(&mut self, registers: Registers) -> Registers;
    /// TDG.MR.RTMR.EXTEND, the one leaf that reads memory. Returns its status.
    fn extend_rtmr(&mut self, register: u64, digest: [u8; 48]) -> u64;
}

/// In bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Width {
    Byte = 1,
    Long = 4,
}

/// Numbered as both vendors number them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PageSize {
    Small = 0,
    Large = 1,
}

impl PageSize {
    pub const fn bytes(self) -> u64 {
        match self {
            Self::Small => 4 << 10,
            Self::Large => 2 << 20,
        }
    }
}

/// EAX and the carry flag after PVALIDATE.
pub struct Pvalidate {
    pub code: u32,
    pub unchanged: bool,
}

/// Those that TDCALL reads and writes.
#[derive(Clone, Copy, Default)]
pub struct Registers {
    pub rax: u64,
    pub rcx: u64,
    pub rdx: u64,
    pub r8: u64,
    pub r10: u64,
    pub r11: u64,
    pub r12: u64,
    pub r13: u64,
    pub r14: u64,
    pub r15: u64,
}
