//! One method for each privileged instruction.

use core::arch::asm;
use core::ops::Range;
use core::{ptr, slice};

use cloister_boot::layout::{PAGE, PAGE_TABLE, STACK, WINDOW, WORK};
use cloister_boot::{Cpu, PageSize, Pvalidate, Ram, Registers, Width, layout};

const GHCB_MSR: u32 = 0xc001_0130;
const SEV_STATUS_MSR: u32 = 0xc001_0131;
const RTMR_EXTEND: u64 = 2;

pub struct Memory(());

impl Memory {
    /// # Safety
    /// There may be only one, and memory must be identity-mapped.
    pub unsafe fn take() -> Self {
        Self(())
    }
}

impl Ram for Memory {
    fn bytes(&mut self, range: Range<u64>) -> &mut [u8] {
        let avoids = |other: Range<u64>| range.end <= other.start || other.end <= range.start;
        assert!(0 < range.start && range.start <= range.end && range.end <= layout::DEVICES.start);
        assert!(avoids(WORK.start..layout::ACPI) && avoids(STACK) && avoids(WINDOW));
        // SAFETY: the range is mapped and private. It avoids all that is in use by others (page tables, mailbox, stack
        // and shared window), and the borrow of the only `Memory` keeps it exclusive.
        unsafe { slice::from_raw_parts_mut(range.start as *mut u8, (range.end - range.start) as usize) }
    }
}

pub struct Processor;

impl Cpu for Processor {
    fn read_shared(&mut self, address: u64, bytes: &mut [u8]) {
        assert!(in_window(address, bytes.len()));
        // SAFETY: the source is in the window, and the destination is ours to write.
        unsafe { copy_once(address as *const u8, bytes.as_mut_ptr(), bytes.len()) }
    }

    fn write_shared(&mut self, address: u64, bytes: &[u8]) {
        assert!(in_window(address, bytes.len()));
        // SAFETY: the destination is in the window, to which no reference exists.
        unsafe { copy_once(bytes.as_ptr(), address as *mut u8, bytes.len()) }
    }

    fn flip_window_bit(&mut self, bit: u32) {
        for page in WINDOW.start / PAGE..WINDOW.end / PAGE {
            let entry = (PAGE_TABLE + 8 * page) as *mut u64;
            // SAFETY: these entries map the window and nothing else.
            unsafe { ptr::write_volatile(entry, ptr::read_volatile(entry) ^ 1 << bit) }
        }
        // SAFETY: reloading CR3 only flushes the TLB.
        unsafe { asm!("mov {0}, cr3", "mov cr3, {0}", out(reg) _, options(nostack)) }
    }

    fn port_in(&mut self, port: u16) -> u32 {
        let value;
        // SAFETY: reading a port changes no memory of ours.
        unsafe { asm!("in eax, dx", in("dx") port, out("eax") value, options(nostack)) }
        value
    }

    fn port_out(&mut self, port: u16, width: Width, value: u32) {
        // SAFETY: the only device that is told to write to memory is fw_cfg, and only to the window.
        unsafe {
            match width {
                Width::Byte => asm!("out dx, al", in("dx") port, in("eax") value, options(nostack)),
                Width::Long => asm!("out dx, eax", in("dx") port, in("eax") value, options(nostack)),
            }
        }
    }

    fn sev_status(&mut self) -> u64 {
        read_msr(SEV_STATUS_MSR)
    }

    fn vmgexit(&mut self, ghcb_msr: u64) -> u64 {
        let (low, high) = (ghcb_msr as u32, (ghcb_msr >> 32) as u32);
        // SAFETY: the host can change only that MSR and shared memory.
        unsafe { asm!("wrmsr", "rep vmmcall", in("ecx") GHCB_MSR, in("eax") low, in("edx") high, options(nostack)) }
        read_msr(GHCB_MSR)
    }

    fn pvalidate(&mut self, address: u64, size: PageSize) -> Pvalidate {
        let (code, unchanged): (u64, u8);
        // SAFETY: validating changes no contents, and a page that was valid already is reported as such.
        unsafe {
            asm!(
                "pvalidate",
                "setc {unchanged}",
                unchanged = out(reg_byte) unchanged,
                inout("rax") address => code,
                in("ecx") size as u32,
                in("edx") 1,
                options(nostack),
            );
        }
        Pvalidate { code: code as u32, unchanged: unchanged != 0 }
    }

    fn touch(&mut self, address: u64) {
        // SAFETY: a read whose value is dropped; in assembly, because the address may be zero.
        unsafe { asm!("mov {}, [{}]", out(reg_byte) _, in(reg) address, options(nostack, readonly)) }
    }

    fn tdcall(&mut self, mut r: Registers) -> Registers {
        // SAFETY: the library uses only leaves that write to these registers, or to pages that are not in use yet.
        unsafe {
            asm!(
                "tdcall",
                inout("rax") r.rax, inout("rcx") r.rcx, inout("rdx") r.rdx, inout("r8") r.r8, out("r9") _,
                inout("r10") r.r10, inout("r11") r.r11, inout("r12") r.r12, inout("r13") r.r13,
                inout("r14") r.r14, inout("r15") r.r15,
                options(nostack),
            );
        }
        r
    }

    fn extend_rtmr(&mut self, register: u64, digest: [u8; 48]) -> u64 {
        #[repr(C, align(64))]
        struct Aligned([u8; 48]);

        // The stack is private and identity-mapped, so this address is the guest-physical one.
        let digest = Aligned(digest);
        let rcx = digest.0.as_ptr().expose_provenance() as u64;
        self.tdcall(Registers { rax: RTMR_EXTEND, rcx, rdx: register, ..Registers::default() }).rax
    }
}

fn in_window(address: u64, length: usize) -> bool {
    WINDOW.contains(&address) && length as u64 <= WINDOW.end - address
}

/// The compiler cannot see through this copy, so it never fetches a second time what the host may have changed.
///
/// # Safety
/// As for `ptr::copy_nonoverlapping`.
unsafe fn copy_once(from: *const u8, to: *mut u8, length: usize) {
    // SAFETY: the caller vouches for both ranges.
    unsafe {
        asm!(
            "rep movsq",
            "mov rcx, {rest}",
            "rep movsb",
            rest = in(reg) length % 8,
            inout("rsi") from => _,
            inout("rdi") to => _,
            inout("rcx") length / 8 => _,
            options(nostack),
        );
    }
}

fn read_msr(msr: u32) -> u64 {
    let (low, high): (u32, u32);
    // SAFETY: reading an MSR changes nothing.
    unsafe { asm!("rdmsr", in("ecx") msr, out("eax") low, out("edx") high, options(nostack, nomem)) }
    u64::from(high) << 32 | u64::from(low)
}
