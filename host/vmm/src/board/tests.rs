//! A small driver, which follows the rules unless a test has it break one.
#![allow(clippy::unwrap_used)]

use std::io::{Read, Write};
use std::sync::mpsc::{self, Receiver};

use vm_memory::{Bytes, GuestAddress};

use super::*;

const DISK: u32 = 1;
const LINK: u32 = 2;
const DATA: u64 = 0x10_0000;
const END: u64 = 4 << 20;
const WRITABLE: u16 = 2;

struct Driver {
    board: Board,
    memory: Memory,
    host: UnixStream,
    interrupts: Receiver<Interrupt>,
}

fn bar(slot: u32) -> u64 {
    0xc000_0000 + u64::from(slot) * 0x1000
}

/// Its descriptors. The available ring is 0x400 further on, and the used ring 0x800.
fn queue(slot: u32, index: u64) -> u64 {
    u64::from(slot) * 0x1_0000 + index * 0x1000
}

impl Driver {
    fn over(memory: Memory, state: State) -> Self {
        let (mut root, (link, host), (raised, interrupts)) =
            (tempfile::tempfile().unwrap(), UnixStream::pair().unwrap(), mpsc::channel());
        root.write_all(&[[1; 512], [2; 512]].concat()).unwrap();
        let ends =
            Ends { root, link, serial: Box::new(io::sink()), raise: Box::new(move |it| raised.send(it).unwrap()) };
        Self { board: Board::new(memory.clone(), ends, state).unwrap(), memory, host, interrupts }
    }

    fn new() -> Self {
        let mut driver = Self::over(crate::memory::map(&crate::memory::ranges(4)).unwrap(), State::default());
        for (slot, queues) in [(DISK, 1), (LINK, 4)] {
            driver.configure(slot, 0x10, &(bar(slot) as u32).to_le_bytes());
            driver.configure(slot, 0x04, &[6, 0]);
            driver.configure(slot, 0x42, &[0, 0x80]);
            for index in 0..queues {
                let (rings, entry) = (queue(slot, index), 0x400 + 16 * index);
                let writes = [
                    (0x16, 2, index),
                    (0x18, 2, 8),
                    (0x1a, 2, index),
                    (0x20, 4, rings),
                    (0x28, 4, rings + 0x400),
                    (0x30, 4, rings + 0x800),
                    (0x1c, 2, 1),
                    (entry + 8, 4, index),
                    (entry + 12, 4, 0),
                ];
                writes.into_iter().for_each(|(offset, width, value)| driver.set(slot, offset, width, value));
            }
        }
        driver
    }

    fn configure(&mut self, slot: u32, offset: u32, data: &[u8]) {
        self.board.port_out(0xcf8, &(1 << 31 | slot << 11 | offset & !3).to_le_bytes()).unwrap();
        self.board.port_out(0xcfc + offset as u16 % 4, data).unwrap();
    }

    fn set(&mut self, slot: u32, offset: u64, width: usize, value: u64) {
        self.board.write(bar(slot) + offset, &value.to_le_bytes()[..width]).unwrap();
    }

    fn put(&self, address: u64, bytes: &[u8]) {
        self.memory.write_slice(bytes, GuestAddress(address)).unwrap();
    }

    fn get<T: vm_memory::ByteValued>(&self, address: u64) -> T {
        self.memory.read_obj(GuestAddress(address)).unwrap()
    }

    /// Offers one chain of addresses, lengths and flags, from the first descriptor on.
    fn offer(&mut self, slot: u32, index: u64, chain: &[(u64, u32, u16)]) -> io::Result<()> {
        let rings = queue(slot, index);
        for (at, &(address, length, flags)) in (0u64..).zip(chain) {
            let flags = u64::from(flags) | u64::from(at + 1 < chain.len() as u64);
            self.put(
                rings + 16 * at,
                [address, u64::from(length) | flags << 32 | (at + 1) << 48].map(u64::to_le_bytes).as_flattened(),
            );
        }
        self.put(rings + 0x402, &(self.get::<u16>(rings + 0x402) + 1).to_le_bytes());
        self.board.write(bar(slot) + 0x300, &[0, 0])
    }

    fn used(&self, slot: u32, index: u64) -> u16 {
        self.get(queue(slot, index) + 0x802)
    }

    /// The status, and the first byte of the buffer.
    fn disk(&mut self, kind: u64, sector: u64, length: u32) -> io::Result<(u8, u8)> {
        self.put(DATA, [kind, sector, 9, 9].map(u64::to_le_bytes).as_flattened());
        self.offer(DISK, 0, &[(DATA, 16, 0), (DATA + 24, length, WRITABLE), (DATA + 16, 1, WRITABLE)])?;
        Ok((self.get(DATA + 16), self.get(DATA + 24)))
    }

    fn notice(&mut self, event: u64, value: u64) {
        self.put(DATA, &(event << 32 | value << 48).to_le_bytes());
        self.offer(LINK, 3, &[(DATA, 8, 0)]).unwrap();
    }
}

#[test]
fn the_disk_gives_its_own_sectors_and_takes_none() {
    let mut driver = Driver::new();
    assert_eq!([driver.disk(0, 0, 1024).unwrap(), driver.disk(0, 1, 512).unwrap()], [(0, 1), (0, 2)]);
    for (kind, sector, length) in
        [(0, 2, 512), (0, 1, 1024), (0, u64::MAX, 512), (0, 1 << 55, 512), (0, 0, 100), (1, 0, 512)]
    {
        assert_eq!(driver.disk(kind, sector, length).unwrap(), (1, 9), "{kind} {sector} {length}");
    }
    assert_eq!(driver.disk(8, 0, 20).unwrap(), (2, 9));
    assert_eq!((driver.used(DISK, 0), driver.interrupts.try_iter().count()), (9, 9));
}

#[test]
fn a_guest_that_breaks_a_queues_rules_ends_its_vm() {
    type Trick = fn(&mut Driver) -> io::Result<()>;
    let tricks: [Trick; 11] = [
        |driver| driver.offer(LINK, 1, &[(DATA, 16, 4)]),
        |driver| driver.offer(LINK, 1, &[(DATA, 1, 1); 8]),
        |driver| {
            driver.put(queue(LINK, 1) + 16 + 12, &[1, 0, 0, 0]);
            driver.offer(LINK, 1, &[(DATA, 1, 1)])
        },
        |driver| driver.offer(DISK, 0, &[(END - 8, 16, 0), (DATA, 1, WRITABLE)]),
        |driver| driver.offer(DISK, 0, &[(DATA, 16, 0), (u64::MAX - 3, 513, WRITABLE)]),
        |driver| driver.offer(DISK, 0, &[(DATA, 16, 0)]),
        |driver| driver.offer(LINK, 1, &[(DATA, 2 << 20, 0)]),
        |driver| {
            driver.put(queue(DISK, 0) + 0x402, &[200]);
            driver.disk(0, 0, 512).map(drop)
        },
        |driver| {
            driver.put(queue(DISK, 0) + 0x404, &[8]);
            driver.disk(0, 0, 512).map(drop)
        },
        |driver| {
            driver.set(DISK, 0x18, 2, 7);
            driver.disk(0, 0, 512).map(drop)
        },
        |driver| {
            driver.set(DISK, 0x30, 4, END - 4);
            driver.disk(0, 0, 512).map(drop)
        },
    ];
    for (number, trick) in tricks.into_iter().enumerate() {
        assert!(trick(&mut Driver::new()).is_err_and(|error| error.to_string().contains("misused")), "{number}");
    }
}

#[test]
fn a_masked_interrupt_waits_and_survives_a_snapshot() {
    let mut driver = Driver::new();
    driver.set(DISK, 0x400, 4, 0xfee0_1000);
    driver.set(DISK, 0x40c, 4, 1);
    driver.disk(0, 0, 512).unwrap();
    assert_eq!(driver.interrupts.try_iter().count(), 0);
    let state = postcard::from_bytes(&postcard::to_stdvec(&driver.board.state()).unwrap()).unwrap();
    let mut copy = Driver::over(driver.memory, state);
    copy.set(DISK, 0x40c, 4, 0);
    assert_eq!(Vec::from_iter(copy.interrupts.try_iter()), [Interrupt { address: 0xfee0_1000, data: 0 }]);
    assert_eq!((copy.disk(0, 1, 512).unwrap(), copy.used(DISK, 0)), ((0, 2), 2));
}

#[test]
fn the_link_loses_nothing_to_a_closed_port_or_a_slow_host() {
    let mut driver = Driver::new();
    driver.host.write_all(b"early").unwrap();
    driver.offer(LINK, 0, &[(DATA + 64, 64, WRITABLE)]).unwrap();
    for (asked, told) in [(0, 1), (3, 6)] {
        driver.offer(LINK, 2, &[(DATA + 32, 8, WRITABLE)]).unwrap();
        driver.notice(asked, 1);
        assert_eq!((driver.get::<[u16; 4]>(DATA + 32), driver.used(LINK, 0)), ([0, 0, told, 1], 0));
    }
    driver.notice(6, 1);
    assert_eq!((&driver.get::<[u8; 5]>(DATA + 64), driver.used(LINK, 0)), (b"early", 1));

    let (sent, mut heard) = (Vec::from_iter((0..1 << 20).map(|index| (index % 251) as u8)), Vec::new());
    driver.put(DATA, &sent);
    driver.offer(LINK, 1, &[(DATA, 1000, 0), (DATA + 1000, (1 << 20) - 1000, 0)]).unwrap();
    assert_eq!(driver.used(LINK, 1), 0);
    while heard.len() < sent.len() {
        (&driver.host).take(4096).read_to_end(&mut heard).unwrap();
        driver.board.serve_link().unwrap();
    }
    assert!(heard == sent && driver.used(LINK, 1) == 1);
    driver.host.shutdown(std::net::Shutdown::Both).unwrap();
    assert!(driver.offer(LINK, 0, &[(DATA, 64, WRITABLE)]).is_err());
}

#[test]
fn boot_files_are_read_into_the_guests_memory_and_nowhere_else() {
    let (mut driver, mut kernel) = (Driver::new(), tempfile::tempfile().unwrap());
    kernel.write_all(b"kernel").unwrap();
    driver
        .board
        .offer(BootItems::new(2, &crate::memory::ranges(4), kernel, tempfile::tempfile().unwrap(), "quiet").unwrap());
    let mut ask = |control: u32, length: u32, target: u64| {
        driver.put(0, &(u128::from(control) << 96 | u128::from(length) << 64 | u128::from(target)).to_be_bytes());
        driver.board.port_out(0x518, &[0; 4]).ok().map(|_| driver.get::<[u8; 4]>(DATA))
    };
    assert_eq!(
        [ask(0x21_000a, 4, DATA), ask(2, 4, DATA), ask(0x15_000a, 4, DATA)],
        [b"kern", b"el\0\0", b"quie"].map(|it| Some(*it))
    );
    assert_eq!([ask(0x21_000a, 4, END - 2), ask(0x21_000a, 2 << 20, DATA), ask(0x21_0018, 4, DATA)], [None; 3]);
}
