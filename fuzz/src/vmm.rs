//! A guest that does whatever the fuzzer says to the VMM's devices.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;

use cloister_vmm::board::{Board, Ends, State};
use cloister_vmm::memory::{self, Memory};
use rustix::fs::{MemfdFlags, memfd_create};
use vm_memory::{Bytes, GuestAddress};

/// The descriptors of each queue, with its other two rings 0x80 and 0xc0 further on.
const QUEUES: [(u32, u16, u64); 5] = [(1, 0, 0), (2, 0, 0x200), (2, 1, 0x400), (2, 2, 0x600), (2, 3, 0x800)];
const SIZE: u64 = 0x4000;
const DISK: [u8; 4096] = [0xd1; 4096];

pub struct Guest {
    board: Board,
    memory: Memory,
    host: UnixStream,
    root: File,
}

pub fn scratch_file() -> File {
    memfd_create("fuzz", MemfdFlags::CLOEXEC).unwrap().into()
}

impl Guest {
    pub fn new(state: State) -> Self {
        let (mut root, (link, host)) = (scratch_file(), UnixStream::pair().unwrap());
        root.write_all(&DISK).and_then(|()| host.set_nonblocking(true)).unwrap();
        // Two regions, so that a buffer can straddle them.
        let memory = memory::map(&[0..SIZE / 2, SIZE / 2..SIZE]).unwrap();
        let ends =
            Ends { root: root.try_clone().unwrap(), link, serial: Box::new(io::sink()), raise: Box::new(|_| ()) };
        Self { board: Board::new(memory.clone(), ends, state).unwrap(), memory, host, root }
    }

    /// As a driver would, so that the fuzzer starts at the queues.
    pub fn set_up(&mut self) -> io::Result<()> {
        for (slot, index, at) in QUEUES {
            for (register, value) in [(0x10, slot << 16), (4, 6)] {
                self.board.port_out(0xcf8, &(1 << 31 | slot << 11 | register).to_le_bytes())?;
                self.board.port_out(0xcfc, &value.to_le_bytes())?;
            }
            let rings = [(0x20, 4, at), (0x28, 4, at + 0x80), (0x30, 4, at + 0xc0)];
            for (offset, width, value) in
                [(0x16, 2, index.into()), (0x18, 2, 8), (0x1a, 2, 0), (0x1c, 2, 1)].into_iter().chain(rings)
            {
                self.board.write(u64::from(slot) << 16 | offset, &u64::to_le_bytes(value)[..width])?;
            }
        }
        Ok(())
    }

    pub fn state(&self) -> State {
        self.board.state()
    }

    /// Each step has 12 bytes. It stops where the VM would end. Whatever happened, the disk must be as it was.
    pub fn obey(mut self, steps: &[u8]) {
        let _ = steps.as_chunks().0.iter().try_for_each(|step| self.step(step));
        let mut disk = [0; DISK.len()];
        std::os::unix::fs::FileExt::read_exact_at(&self.root, &mut disk, 0).unwrap();
        assert!(disk == DISK && self.root.metadata().unwrap().len() == DISK.len() as u64);
    }

    fn step(&mut self, &[kind, choice, low, high, mut value @ ..]: &[u8; 12]) -> io::Result<()> {
        let (place, width) = (u16::from_le_bytes([low, high]), 1 << (choice & 3));
        let (slot, _, queue) = QUEUES[usize::from(choice >> 2) % QUEUES.len()];
        let (bar, put) =
            (u64::from(slot) << 16, |bytes: &[u8], at: u64| drop(self.memory.write(bytes, GuestAddress(at % SIZE))));
        match kind % 10 {
            0 => put(&value[..width], place.into()),
            // A descriptor that is likely to be valid.
            1 => {
                let [a, b, c, d, flags, next, ..] = value;
                put(
                    &[a, b & 0x3f, 0, 0, 0, 0, 0, 0, c, d & 0x1f, 0, 0, flags & 7, 0, next & 7, 0],
                    queue + u64::from(low & 7) * 16,
                );
            }
            2 => {
                let count: u16 = self.memory.read_obj(GuestAddress(queue + 0x82)).unwrap();
                put(&[low & 7, 0], queue + 0x84 + u64::from(count % 8) * 2);
                put(&count.wrapping_add(1).to_le_bytes(), queue + 0x82);
                self.board.write(bar + 0x300, &[0, 0])?;
            }
            3 => self.board.write(bar + u64::from(place & 0xfff), &value[..width])?,
            4 => self.board.read(bar + u64::from(place & 0xfff), &mut value[..width]),
            5 => self.board.port_out(if kind < 128 { 0xcf8 + place % 8 } else { place }, &value[..width]).map(drop)?,
            6 => self.board.port_in(if kind < 128 { 0xcf8 + place % 8 } else { place }, &mut value[..width]),
            7 => drop(self.host.write(&vec![choice; place.into()])),
            8 => drop(self.host.read(&mut vec![0; place.into()])),
            _ => self.board.serve_link()?,
        }
        Ok(())
    }
}
