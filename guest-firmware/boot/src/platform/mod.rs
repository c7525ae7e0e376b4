//! Everything in which a plain VM, an SEV-SNP guest and a TD differ.

mod ghcb;
mod plain;
mod snp;
mod tdx;

use core::ops::Range;

pub use plain::Plain;
pub use snp::{C_BIT, Snp};
pub use tdx::{RTMR_RULES, Tdx};

use crate::{Cpu, PageSize, Part, Ram, Refusal, Width, fw_cfg, hash_table};

/// The provided methods serve the platforms that have a hash table.
pub trait Platform: Sized {
    const NAME: &str;
    /// Whether the other CPUs already run, and wait at the ACPI mailbox.
    const WAKES_BY_MAILBOX: bool = false;
    /// Whether Linux must be told of SEV-SNP's secrets and CPUID pages.
    const HAS_SECRETS_PAGE: bool = false;

    fn cpu(&mut self) -> &mut impl Cpu;

    /// Shares the window with the host. Nothing else works before this.
    fn open(&mut self) -> Result<(), Refusal>;

    fn port_in(&mut self, port: u16) -> Result<u32, Refusal>;

    fn port_out(&mut self, port: u16, width: Width, value: u32) -> Result<(), Refusal>;

    /// Makes RAM private and usable. No page may be claimed twice.
    fn claim(&mut self, range: Range<u64>) -> Result<(), Refusal>;

    /// Asks the host to end the VM. It may not comply, so the caller shuts the CPU down next.
    fn stop(&mut self);

    fn cpus(&mut self) -> Result<u32, Refusal> {
        Ok(fw_cfg::number(self, fw_cfg::CPUS)? as u32)
    }

    /// Starts the chain of trust, before anything is loaded.
    fn begin(&mut self, ram: &mut impl Ram, _cpus: u32) -> Result<(), Refusal> {
        hash_table::expected(ram, Part::Kernel).map(drop)
    }

    /// Ties a file, which is in private memory by now, to the measurement.
    fn vouch(&mut self, ram: &mut impl Ram, part: Part, range: Range<u64>) -> Result<(), Refusal> {
        hash_table::check(ram, part, range)
    }
}

/// Covers a range with the largest pages that fit.
fn pages(mut range: Range<u64>) -> impl Iterator<Item = (u64, PageSize)> + Clone {
    core::iter::from_fn(move || {
        let (address, large) = (range.start, PageSize::Large.bytes());
        let left = range.end.checked_sub(address).filter(|&left| left > 0)?;
        let size = if address.is_multiple_of(large) && left >= large { PageSize::Large } else { PageSize::Small };
        range.start += size.bytes();
        Some((address, size))
    })
}

fn small_pages(address: u64, size: PageSize) -> impl Iterator<Item = u64> {
    (address..address + size.bytes()).step_by(PageSize::Small.bytes() as usize)
}
