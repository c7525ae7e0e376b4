//! The ROM: the reset code, and the instructions behind the library's traits. Every decision is the library's.

#![no_std]
#![no_main]
#![expect(unsafe_code, reason = "this is the layer that touches the hardware")]

mod hardware;

use core::arch::{asm, global_asm};

use cloister_boot::{Plain, Snp, Tdx, layout};
use hardware::{Memory, Processor};

const PLAIN: u32 = 0;
const SNP: u32 = 1;
const TDX: u32 = 2;

global_asm!(include_str!("mailbox.s"), options(att_syntax));
global_asm!(include_str!("memory.s"), options(att_syntax));
global_asm!(
    include_str!("reset.s"),
    main = sym main,
    PLAIN = const PLAIN,
    SNP = const SNP,
    TDX = const TDX,
    C_BIT = const cloister_boot::C_BIT,
    RTMR_RULES = const cloister_boot::RTMR_RULES,
    HASH_TABLE = const layout::HASH_TABLE,
    SECRETS = const layout::SECRETS,
    CPUID = const layout::CPUID,
    HOB = const layout::HOB,
    WORK_START = const layout::WORK.start,
    WORK_END = const layout::WORK.end,
    PML4 = const layout::PML4,
    PDPT = const layout::PDPT,
    DIRECTORIES = const layout::DIRECTORIES,
    PAGE_TABLE = const layout::PAGE_TABLE,
    MAILBOX = const layout::MAILBOX,
    options(att_syntax),
);

extern "C" fn main(platform: u32) -> ! {
    // SAFETY: the reset code calls this once, on one CPU, with the identity map in place.
    let mut memory = unsafe { Memory::take() };
    let entry = match platform {
        SNP => cloister_boot::boot(&mut Snp::new(Processor), &mut memory),
        TDX => cloister_boot::boot(&mut Tdx::new(Processor), &mut memory),
        _ => cloister_boot::boot(&mut Plain::new(Processor), &mut memory),
    };
    let Ok(entry) = entry else { shut_down() };
    // SAFETY: only a boot that passed every check yields an entry point, and the reset code left the CPU as Linux's
    // 64-bit protocol asks.
    unsafe { asm!("jmp {}", in(reg) entry.address(), in("rsi") layout::BOOT_PARAMS, options(noreturn)) }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    shut_down()
}

fn shut_down() -> ! {
    // SAFETY: with an empty interrupt table, this is a triple fault on every platform.
    unsafe { asm!("ud2", options(noreturn, nostack)) }
}
