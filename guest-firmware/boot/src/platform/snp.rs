//! An AMD SEV-SNP guest. Not yet run on hardware.

use core::ops::Range;

use super::{ghcb, pages, small_pages};
use crate::layout::{PAGE, WINDOW};
use crate::{Cpu, PageSize, Platform, Pvalidate, Refusal, Width};

/// The page table bit that makes a page private, on every CPU with SEV-SNP so far. It is fixed here because a host that
/// could name another would have the guest's writes in the clear. On a CPU where it is wrong, the first fetch faults.
pub const C_BIT: u32 = 51;

/// SEV, SEV-ES and SEV-SNP are all active.
const ACTIVE: u64 = 0b111;
/// With a virtual top of memory, the C-bit does not decide what is private.
const VIRTUAL_TOM: u64 = 1 << 3;
const SIZE_MISMATCH: u32 = 6;

pub struct Snp<C>(C);

impl<C: Cpu> Snp<C> {
    pub fn new(cpu: C) -> Self {
        Self(cpu)
    }

    fn validate(&mut self, address: u64, size: PageSize) -> Result<(), Refusal> {
        match self.0.pvalidate(address, size) {
            Pvalidate { code: 0, unchanged: false } => {
                // Evicts cache lines that the host may have left for the page (CVE-2024-36331).
                for page in small_pages(address, size) {
                    self.0.touch(page);
                    self.0.touch(page + PAGE - 1);
                }
                Ok(())
            }
            Pvalidate { code: SIZE_MISMATCH, .. } if size == PageSize::Large => {
                small_pages(address, size).try_for_each(|page| self.validate(page, PageSize::Small))
            }
            _ => Err(Refusal::PageState),
        }
    }
}

impl<C: Cpu> Platform for Snp<C> {
    const NAME: &str = "SEV-SNP";
    const HAS_SECRETS_PAGE: bool = true;

    fn cpu(&mut self) -> &mut impl Cpu {
        &mut self.0
    }

    fn open(&mut self) -> Result<(), Refusal> {
        if self.0.sev_status() & (ACTIVE | VIRTUAL_TOM) != ACTIVE {
            return Err(Refusal::UnsupportedTee);
        }
        ghcb::negotiate(&mut self.0)?;
        // The window was never validated, so there is nothing to rescind.
        WINDOW.step_by(PAGE as usize).try_for_each(|page| ghcb::share(&mut self.0, page))?;
        self.0.flip_window_bit(C_BIT);
        ghcb::register(&mut self.0)
    }

    fn port_in(&mut self, port: u16) -> Result<u32, Refusal> {
        ghcb::port_in(&mut self.0, port)
    }

    fn port_out(&mut self, port: u16, width: Width, value: u32) -> Result<(), Refusal> {
        ghcb::port_out(&mut self.0, port, width, value)
    }

    fn claim(&mut self, range: Range<u64>) -> Result<(), Refusal> {
        let mut pages = pages(range).peekable();
        while pages.peek().is_some() {
            ghcb::make_private(&mut self.0, pages.clone().take(ghcb::BATCH))?;
            pages.by_ref().take(ghcb::BATCH).try_for_each(|(address, size)| self.validate(address, size))?;
        }
        Ok(())
    }

    fn stop(&mut self) {
        ghcb::terminate(&mut self.0);
    }
}
