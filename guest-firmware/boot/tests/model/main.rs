//! Runs the firmware's library on a model of each platform, written from the vendors' specifications.

mod confidential;
mod host;
mod machine;
mod refusals;
mod snp;
mod tables;
mod tdx;
mod wakeup;

use std::cell::RefCell;
use std::ops::Range;

use cloister_attestation::measure::{Boot, KernelHashes};
use cloister_boot::layout::{BOOT_PARAMS, HASH_TABLE, KERNEL, WORK};
use cloister_boot::{Plain, Refusal, Snp, Tdx, boot};

use host::Host;
use machine::{Machine, Memory, Page, Processor, Tee};

const ALL: [Tee; 3] = [Tee::None, Tee::Snp, Tee::Tdx];
const CONFIDENTIAL: [Tee; 2] = [Tee::Snp, Tee::Tdx];
const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
/// Not a whole number of large pages.
const LOW_END: u64 = 20 * MIB + 0x3000;
const SETUP: usize = 1024;

/// A launch that boots, until a test spoils one thing.
#[derive(Clone)]
struct Launch {
    tee: Tee,
    kernel: Vec<u8>,
    initrd: Vec<u8>,
    cmdline: String,
    table: Vec<u8>,
    /// Start, length and type.
    map: Vec<(u64, u64, u32)>,
    /// Whether the kernel is a named file, as from QEMU 10.0 on.
    named_kernel: bool,
}

struct Outcome {
    result: Result<u64, Refusal>,
    machine: Machine,
    memory: Vec<u8>,
}

impl Launch {
    fn new(tee: Tee) -> Self {
        let mut kernel: Vec<u8> = (0..3001u32).map(|n| (n % 251) as u8).collect();
        let fields: [(usize, &[u8]); 8] = [
            (0x1f1, &[1]),
            (0x200, b"\xeb\x6aHdrS\x0f\x02"),
            (0x230, &[0, 0, 0x20, 0]),
            (0x234, &[1, 21, 1, 0]),
            (0x238, &2047u32.to_le_bytes()),
            (0x250, &[0xff; 8]),
            (0x258, &KERNEL.to_le_bytes()),
            (0x260, &(2u32 << 20).to_le_bytes()),
        ];
        for (offset, bytes) in fields {
            kernel[offset..][..bytes.len()].copy_from_slice(bytes);
        }
        let (initrd, cmdline) = (b"the initrd".repeat(9), "quiet".into());
        let map = vec![(0xfeff_c000, 0x4000, 2), (0, LOW_END, 1)];
        Self { tee, kernel, initrd, cmdline, table: Vec::new(), map, named_kernel: true }.measured()
    }

    fn boot(&self) -> Boot<'_> {
        Boot { kernel: &self.kernel, initrd: &self.initrd, cmdline: &self.cmdline }
    }

    /// Makes the hash table match the files.
    fn measured(self) -> Self {
        Self { table: KernelHashes::of(&self.boot()).table(), ..self }
    }

    fn run(&self) -> Outcome {
        self.run_on(|_| {})
    }

    fn run_on(&self, prepare: impl FnOnce(&mut Machine)) -> Outcome {
        let mut machine = Machine::new(self.tee, self.host());
        let mut memory = vec![0; LOW_END as usize];
        memory[..WORK.start as usize].fill(0xa5);
        if self.tee != Tee::Tdx {
            memory[HASH_TABLE as usize..][..self.table.len()].copy_from_slice(&self.table);
            machine.set(HASH_TABLE..HASH_TABLE + 1, Page::Private);
        }
        prepare(&mut machine);
        let machine = RefCell::new(machine);
        let (cpu, mut ram) = (Processor(&machine), Memory { machine: &machine, bytes: &mut memory });
        let result = match self.tee {
            Tee::None => boot(&mut Plain::new(cpu), &mut ram),
            Tee::Snp => boot(&mut Snp::new(cpu), &mut ram),
            Tee::Tdx => boot(&mut Tdx::new(cpu), &mut ram),
        };
        Outcome { result: result.map(|entry| entry.address()), machine: machine.into_inner(), memory }
    }

    fn host(&self) -> Host {
        let mut host = Host::default();
        (host.cpus, host.has_lpc_bridge) = (2, true);
        let entry = |&(start, length, kind): &(u64, u64, u32)| {
            [&start.to_le_bytes()[..], &length.to_le_bytes(), &kind.to_le_bytes()].concat()
        };
        host.add_file("etc/e820", self.map.iter().flat_map(entry).collect());
        if self.named_kernel {
            host.add_file("etc/boot/kernel", self.kernel.clone());
        } else {
            let (setup, rest) = self.kernel.split_at(SETUP.min(self.kernel.len()));
            host.add_sized(0x17, 0x18, setup);
            host.add_sized(0x08, 0x11, rest);
        }
        host.add_sized(0x0b, 0x12, &self.initrd);
        host.add_sized(0x14, 0x15, &[self.cmdline.as_bytes(), &[0]].concat());
        host
    }
}

impl Outcome {
    fn bytes(&self, address: u64, length: u64) -> &[u8] {
        &self.memory[address as usize..][..length as usize]
    }

    fn number(&self, address: u64, length: u64) -> u64 {
        number(self.bytes(address, length))
    }

    fn parameter(&self, offset: u64, length: u64) -> u64 {
        self.number(BOOT_PARAMS + offset, length)
    }

    /// The memory map that Linux is given.
    fn e820(&self) -> Vec<(Range<u64>, u64)> {
        let entry = |at| (self.parameter(at, 8), self.parameter(at + 8, 8), self.parameter(at + 16, 4));
        let entries = (0..self.parameter(0x1e8, 1)).map(|index| entry(0x2d0 + 20 * index));
        entries.map(|(start, length, kind)| (start..start + length, kind)).collect()
    }

    /// Whether Linux would start, and find exactly this launch's files.
    fn starts(&self, launch: &Launch) -> bool {
        let code = &launch.kernel[SETUP..];
        let cmdline = self.memory[self.parameter(0x228, 4) as usize..].split(|&byte| byte == 0).next();
        self.result == Ok(KERNEL + 0x200)
            && self.bytes(KERNEL, code.len() as u64) == code
            && self.bytes(self.parameter(0x218, 4), self.parameter(0x21c, 4)) == launch.initrd
            && cmdline == Some(launch.cmdline.as_bytes())
    }
}

fn number(bytes: &[u8]) -> u64 {
    bytes.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte))
}

#[test]
fn every_platform_starts_the_measured_files() {
    for (tee, named_kernel) in ALL.into_iter().flat_map(|tee| [(tee, true), (tee, false)]) {
        // The initrd takes more than one trip through the window.
        let initrd = (0..300_007u32).map(|n| (n % 253) as u8).collect();
        let launch = Launch { initrd, named_kernel, ..Launch::new(tee) }.measured();
        let outcome = launch.run();
        assert!(outcome.starts(&launch), "{tee:?}: {:?}", outcome.result);
        assert!(outcome.machine.host.serial.ends_with("starting the kernel\n"));
        assert!(!outcome.machine.host.asked_to_stop);
    }
}

#[test]
fn initrd_and_command_line_may_be_empty() {
    for tee in ALL {
        let launch = Launch { initrd: Vec::new(), cmdline: String::new(), ..Launch::new(tee) }.measured();
        assert!(launch.run().starts(&launch));
    }
}
