//! An Intel TDX guest (TDX Module ABI; Guest-Hypervisor Communication Interface). Not yet run on hardware.

use core::ops::Range;

use sha2::{Digest, Sha384};

use super::{pages, small_pages};
use crate::layout::WINDOW;
use crate::{Cpu, PageSize, Part, Platform, Ram, Refusal, Registers, Width};

/// The version of what goes into which RTMR. The ROM carries it, so that a prediction follows the same rules.
pub const RTMR_RULES: u32 = 1;

// TDCALL leaves.
const VMCALL: u64 = 0;
const VP_INFO: u64 = 1;
const PAGE_ACCEPT: u64 = 6;

// The upper half of a TDCALL's status.
const OPERAND_BUSY: u64 = 0x8000_0200;
const PAGE_SIZE_MISMATCH: u64 = 0xc000_0b0b;

// Requests to the host.
const PORT: u64 = 30;
const MAP_GPA: u64 = 0x1_0001;
const REPORT_FATAL_ERROR: u64 = 0x1_0003;
const RETRY: u64 = 1;
/// The host sees R10 to R15, and no other register.
const EXPOSED: u64 = 0xfc00;

pub struct Tdx<C>(C);

impl<C: Cpu> Tdx<C> {
    pub fn new(cpu: C) -> Self {
        Self(cpu)
    }

    fn call(&mut self, rax: u64, rcx: u64) -> Registers {
        loop {
            let reply = self.0.tdcall(Registers { rax, rcx, ..Registers::default() });
            if reply.rax >> 32 != OPERAND_BUSY {
                return reply;
            }
        }
    }

    fn info(&mut self) -> Result<Registers, Refusal> {
        Some(self.call(VP_INFO, 0)).filter(|info| info.rax == 0).ok_or(Refusal::UnsupportedTee)
    }

    /// Returns the host's status and its one result.
    fn ask_host(&mut self, r11: u64, [r12, r13, r14, r15]: [u64; 4]) -> Result<(u64, u64), Refusal> {
        let request = Registers { rax: VMCALL, rcx: EXPOSED, r11, r12, r13, r14, r15, ..Registers::default() };
        let reply = self.0.tdcall(request);
        if reply.rax == 0 { Ok((reply.r10, reply.r11)) } else { Err(Refusal::HostCall) }
    }

    fn port(&mut self, port: u16, width: Width, write: Option<u32>) -> Result<u32, Refusal> {
        match self.ask_host(PORT, [width as u64, write.is_some().into(), port.into(), write.unwrap_or(0).into()])? {
            (0, value) => Ok(value as u32),
            _ => Err(Refusal::HostCall),
        }
    }

    /// A page that is accepted already was filled by the host, so that warning is a refusal too.
    fn accept(&mut self, address: u64, size: PageSize) -> Result<(), Refusal> {
        match self.call(PAGE_ACCEPT, address | size as u64).rax {
            0 => Ok(()),
            status if status >> 32 == PAGE_SIZE_MISMATCH && size == PageSize::Large => {
                small_pages(address, size).try_for_each(|page| self.accept(page, PageSize::Small))
            }
            _ => Err(Refusal::PageState),
        }
    }

    fn extend(&mut self, register: u64, event: &[u8]) -> Result<(), Refusal> {
        if self.0.extend_rtmr(register, Sha384::digest(event).0) == 0 { Ok(()) } else { Err(Refusal::Rtmr) }
    }
}

impl<C: Cpu> Platform for Tdx<C> {
    const NAME: &str = "TDX";
    const WAKES_BY_MAILBOX: bool = true;

    fn cpu(&mut self) -> &mut impl Cpu {
        &mut self.0
    }

    fn open(&mut self) -> Result<(), Refusal> {
        let shared_bit = match self.info()?.rcx & 0x3f {
            width @ (48 | 52) => width as u32 - 1,
            _ => return Err(Refusal::UnsupportedTee),
        };
        let mut left = WINDOW.start | 1 << shared_bit..WINDOW.end | 1 << shared_bit;
        loop {
            match self.ask_host(MAP_GPA, [left.start, left.end - left.start, 0, 0])? {
                (0, _) => break,
                (RETRY, reached) if left.contains(&reached) => left.start = reached,
                _ => return Err(Refusal::HostCall),
            }
        }
        self.0.flip_window_bit(shared_bit);
        Ok(())
    }

    fn port_in(&mut self, port: u16) -> Result<u32, Refusal> {
        self.port(port, Width::Long, None)
    }

    fn port_out(&mut self, port: u16, width: Width, value: u32) -> Result<(), Refusal> {
        self.port(port, width, Some(value)).map(drop)
    }

    fn claim(&mut self, range: Range<u64>) -> Result<(), Refusal> {
        pages(range).try_for_each(|(address, size)| self.accept(address, size))
    }

    fn stop(&mut self) {
        let _ = self.ask_host(REPORT_FATAL_ERROR, [0; 4]);
    }

    fn cpus(&mut self) -> Result<u32, Refusal> {
        Ok(self.info()?.r8 as u32)
    }

    fn begin(&mut self, _: &mut impl Ram, cpus: u32) -> Result<(), Refusal> {
        self.extend(0, &cpus.to_le_bytes())
    }

    fn vouch(&mut self, ram: &mut impl Ram, part: Part, range: Range<u64>) -> Result<(), Refusal> {
        self.extend(if part == Part::Kernel { 1 } else { 2 }, ram.bytes(range))
    }
}
