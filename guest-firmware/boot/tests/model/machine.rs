//! A guest's memory and CPU. Where real hardware would fault or leak, the model panics.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use cloister_boot::layout::{PAGE, WINDOW, WORK};
use cloister_boot::{Cpu, PageSize, Pvalidate, Ram, Registers, Width};

use crate::host::Host;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tee {
    None,
    Snp,
    Tdx,
}

/// A page that has no state is the host's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Page {
    Shared,
    /// Given to the guest, which has yet to validate it.
    Assigned,
    Private,
}

pub struct Machine {
    pub tee: Tee,
    pub host: Host,
    pub pages: BTreeMap<u64, Page>,
    /// The page table bits in which the window differs from private memory.
    pub flipped: u64,
    pub sev_status: u64,
    pub ghcb: Option<u64>,
    /// First and last bytes of validated pages, whose cache lines may still be the host's.
    pub stale: BTreeSet<u64>,
    pub address_width: u64,
    pub rtmrs: [[u8; 48]; 4],
}

impl Machine {
    pub fn new(tee: Tee, host: Host) -> Self {
        Self {
            tee,
            host,
            pages: pages(WORK).map(|page| (page, Page::Private)).collect(),
            flipped: 0,
            sev_status: 0b111,
            ghcb: None,
            stale: BTreeSet::new(),
            address_width: 48,
            rtmrs: [[0; 48]; 4],
        }
    }

    pub fn all_are(&self, range: Range<u64>, state: Page) -> bool {
        pages(range).all(|page| self.pages.get(&page) == Some(&state))
    }

    pub fn set(&mut self, range: Range<u64>, state: Page) {
        self.pages.extend(pages(range).map(|page| (page, state)));
    }

    fn window(&mut self, address: u64, length: usize) -> &mut [u8] {
        let bit = match self.tee {
            Tee::None => 0,
            Tee::Snp => 1 << 51,
            Tee::Tdx => 1 << (self.address_width - 1),
        };
        assert_eq!(self.flipped, bit, "the window is not mapped as shared");
        assert!(self.tee == Tee::None || self.all_are(address..address + length as u64, Page::Shared));
        self.host.shared(address, length)
    }
}

pub fn pages(range: Range<u64>) -> impl Iterator<Item = u64> {
    (range.start / PAGE..range.end.div_ceil(PAGE)).map(|frame| frame * PAGE)
}

pub struct Memory<'a> {
    pub machine: &'a RefCell<Machine>,
    pub bytes: &'a mut [u8],
}

impl Ram for Memory<'_> {
    fn bytes(&mut self, range: Range<u64>) -> &mut [u8] {
        let machine = self.machine.borrow();
        assert!(range.end <= WINDOW.start || WINDOW.end <= range.start, "{range:x?} is in the window");
        assert!(machine.tee == Tee::None || machine.all_are(range.clone(), Page::Private), "{range:x?} is not private");
        assert_eq!(machine.stale.range(range.clone()).next(), None, "a stale cache line was used");
        &mut self.bytes[range.start as usize..range.end as usize]
    }
}

pub struct Processor<'a>(pub &'a RefCell<Machine>);

impl Processor<'_> {
    fn only_on(&self, tee: Tee) -> std::cell::RefMut<'_, Machine> {
        let machine = self.0.borrow_mut();
        assert_eq!(machine.tee, tee, "the instruction raises #UD, #VC or #VE");
        machine
    }
}

impl Cpu for Processor<'_> {
    fn read_shared(&mut self, address: u64, bytes: &mut [u8]) {
        let mut machine = self.0.borrow_mut();
        bytes.copy_from_slice(machine.window(address, bytes.len()));
        machine.host.tamper(bytes);
    }

    fn write_shared(&mut self, address: u64, bytes: &[u8]) {
        self.0.borrow_mut().window(address, bytes.len()).copy_from_slice(bytes);
    }

    fn flip_window_bit(&mut self, bit: u32) {
        self.0.borrow_mut().flipped ^= 1 << bit;
    }

    fn port_in(&mut self, port: u16) -> u32 {
        self.only_on(Tee::None).host.port_in(port)
    }

    fn port_out(&mut self, port: u16, width: Width, value: u32) {
        self.only_on(Tee::None).host.port_out(port, width as u64, value);
    }

    fn sev_status(&mut self) -> u64 {
        self.only_on(Tee::Snp).sev_status
    }

    fn vmgexit(&mut self, ghcb_msr: u64) -> u64 {
        self.only_on(Tee::Snp).vmgexit(ghcb_msr)
    }

    fn pvalidate(&mut self, address: u64, size: PageSize) -> Pvalidate {
        self.only_on(Tee::Snp).pvalidate(address..address + size.bytes())
    }

    fn touch(&mut self, address: u64) {
        let mut machine = self.only_on(Tee::Snp);
        assert!(machine.all_are(address..address + 1, Page::Private));
        machine.stale.remove(&address);
    }

    fn tdcall(&mut self, registers: Registers) -> Registers {
        self.only_on(Tee::Tdx).tdcall(registers)
    }

    fn extend_rtmr(&mut self, register: u64, digest: [u8; 48]) -> u64 {
        self.only_on(Tee::Tdx).extend_rtmr(register, digest)
    }
}
