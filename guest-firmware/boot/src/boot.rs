//! The one boot path of all platforms.

use core::fmt::{self, Write};
use core::ops::Range;

use crate::layout::{CMDLINE, FIRMWARE, KERNEL, PAGE};
use crate::linux::{self, Header, SECTOR};
use crate::memory_map::MemoryMap;
use crate::{Part, Platform, Ram, Refusal, Width, acpi, chipset, fw_cfg};

/// How the line on the serial port starts when the firmware will not boot.
pub const REFUSED: &str = "cloister-boot: refused: ";

const MAX_CPUS: u32 = 8;
/// Every 64-bit kernel can reach an initrd below this.
const INITRD_LIMIT: u64 = 2 << 30;

/// Where to enter a kernel that passed every check.
#[derive(Debug)]
pub struct Entry(());

impl Entry {
    pub fn address(&self) -> u64 {
        KERNEL + linux::ENTRY_64
    }
}

/// Prepares Linux to start, or tells the host why not.
pub fn boot<P: Platform>(platform: &mut P, ram: &mut impl Ram) -> Result<Entry, Refusal> {
    // Until the platform is open, there is no way to the serial port.
    let outcome = platform.open().and_then(|()| {
        say(platform, format_args!("cloister-boot: {}", P::NAME));
        prepare(platform, ram).inspect_err(|refusal| say(platform, format_args!("{REFUSED}{refusal}")))
    });
    match outcome {
        Ok(_) => say(platform, format_args!("cloister-boot: starting the kernel")),
        Err(_) => platform.stop(),
    }
    outcome
}

fn prepare<P: Platform>(platform: &mut P, ram: &mut impl Ram) -> Result<Entry, Refusal> {
    let cpus = platform.cpus()?;
    if !(1..=MAX_CPUS).contains(&cpus) {
        return Err(Refusal::CpuCount);
    }
    platform.begin(ram, cpus)?;

    let map = MemoryMap::fetch(platform)?;
    for range in [0..FIRMWARE.start, FIRMWARE.end..map.low().end, map.high()] {
        platform.claim(range)?;
    }

    let limit = map.low().end.min(INITRD_LIMIT);
    let kernel = load_kernel(platform, ram, limit)?;
    platform.vouch(ram, Part::Kernel, kernel.clone())?;
    let header = Header::parse(ram.bytes(kernel.clone()))?;

    let length = fw_cfg::number(platform, fw_cfg::CMDLINE_SIZE)?;
    if length > header.cmdline_limit().min(PAGE - 1) {
        return Err(Refusal::CmdlineTooLong);
    }
    fw_cfg::read(platform, fw_cfg::CMDLINE, ram.bytes(CMDLINE..CMDLINE + length))?;
    platform.vouch(ram, Part::Cmdline, CMDLINE..CMDLINE + length)?;

    let length = fw_cfg::number(platform, fw_cfg::INITRD_SIZE)?;
    let start = limit.saturating_sub(length) / PAGE * PAGE;
    if start < kernel.end.max(KERNEL + header.working_size()) {
        return Err(Refusal::TooLittleMemory);
    }
    let initrd = start..start + length;
    fw_cfg::read(platform, fw_cfg::INITRD, ram.bytes(initrd.clone()))?;
    platform.vouch(ram, Part::Initrd, initrd.clone())?;

    let chipset = chipset::set_up(platform)?;
    acpi::write(ram, cpus, chipset, P::WAKES_BY_MAILBOX);
    linux::write_boot_params(ram, &header, &map, initrd, P::HAS_SECRETS_PAGE);
    Ok(Entry(()))
}

/// Places the file so that its protected-mode part needs no second copy, and returns where all of it lies.
fn load_kernel(platform: &mut impl Platform, ram: &mut impl Ram, limit: u64) -> Result<Range<u64>, Refusal> {
    // The two older items are the same file cut in two, but in a plain VM QEMU patches the first.
    let [(first, first_length), (second, second_length)] = match fw_cfg::find(platform, "etc/boot/kernel")? {
        Some(file) => [file, (fw_cfg::KERNEL, 0)],
        None => [
            (fw_cfg::SETUP, fw_cfg::number(platform, fw_cfg::SETUP_SIZE)?),
            (fw_cfg::KERNEL, fw_cfg::number(platform, fw_cfg::KERNEL_SIZE)?),
        ],
    };
    if first_length < SECTOR as u64 {
        return Err(Refusal::NoKernel);
    }
    // The sector that decides the place is read once, and is hashed with the rest.
    let mut sector = [0; SECTOR];
    fw_cfg::read(platform, first, &mut sector)?;
    let start = KERNEL - linux::setup_length(&sector);
    let file = start..start + first_length + second_length;
    if file.end > limit {
        return Err(Refusal::TooLittleMemory);
    }
    let (head, tail) = ram.bytes(file.clone()).split_at_mut(first_length as usize);
    head[..SECTOR].copy_from_slice(&sector);
    fw_cfg::read_on(platform, &mut head[SECTOR..])?;
    fw_cfg::read(platform, second, tail)?;
    Ok(file)
}

fn say(platform: &mut impl Platform, line: fmt::Arguments) {
    struct Serial<'a, P>(&'a mut P);

    impl<P: Platform> Write for Serial<'_, P> {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            text.bytes().try_for_each(|byte| self.0.port_out(0x3f8, Width::Byte, byte.into())).map_err(|_| fmt::Error)
        }
    }

    // A host that will not listen changes nothing.
    let _ = writeln!(Serial(platform), "{line}");
}
