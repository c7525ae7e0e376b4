//! A VMM with QEMU's fw_cfg, a serial port and a q35 chipset, and the ways in which it can misbehave.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use cloister_boot::layout::WINDOW;

#[derive(Default)]
pub struct Host {
    pub items: BTreeMap<u16, Vec<u8>>,
    pub cpus: u32,
    pub has_lpc_bridge: bool,
    /// Backs the guest with 4 KiB pages only.
    pub small_pages: bool,
    /// Does one piece of each long request, and then returns to the guest.
    pub piecemeal: bool,
    /// Fails the request with this number.
    pub fail_at: Option<usize>,
    /// Changes a byte in the read of shared memory with this number; the second value picks byte and change.
    pub tamper_at: Option<(usize, usize)>,

    pub requests: usize,
    pub reads: usize,
    pub selected: BTreeSet<u16>,
    pub serial: String,
    pub asked_to_stop: bool,

    files: Vec<[u8; 64]>,
    window: Vec<u8>,
    unread: VecDeque<u8>,
    pci_address: u32,
}

impl Host {
    pub fn add_file(&mut self, name: &str, contents: Vec<u8>) -> u16 {
        let item = 0x20 + self.files.len() as u16;
        let mut entry = [0; 64];
        entry[..4].copy_from_slice(&(contents.len() as u32).to_be_bytes());
        entry[4..6].copy_from_slice(&item.to_be_bytes());
        entry[8..][..name.len()].copy_from_slice(name.as_bytes());
        self.files.push(entry);
        self.items.insert(item, contents);
        self.items.insert(0x19, [&(self.files.len() as u32).to_be_bytes(), self.files.as_flattened()].concat());
        item
    }

    pub fn add_sized(&mut self, size_item: u16, item: u16, contents: &[u8]) {
        self.items.insert(size_item, (contents.len() as u32).to_le_bytes().into());
        self.items.insert(item, contents.into());
    }

    pub fn shared(&mut self, address: u64, length: usize) -> &mut [u8] {
        self.window.resize((WINDOW.end - WINDOW.start) as usize, 0xee);
        &mut self.window[(address - WINDOW.start) as usize..][..length]
    }

    /// Counts a request.
    pub fn refuses(&mut self) -> bool {
        self.requests += 1;
        self.fail_at == Some(self.requests - 1)
    }

    pub fn tamper(&mut self, bytes: &mut [u8]) {
        if let Some((_, choice)) = self.tamper_at.filter(|&(read, _)| read == self.reads) {
            bytes[choice / 8 % bytes.len()] ^= 1 << (choice % 8);
        }
        self.reads += 1;
    }

    pub fn port_in(&mut self, port: u16) -> u32 {
        assert_eq!(port, 0xcfc);
        if self.has_lpc_bridge && self.pci_address == 1 << 31 | 31 << 11 { 0x2918_8086 } else { u32::MAX }
    }

    pub fn port_out(&mut self, port: u16, width: u64, value: u32) {
        match (port, width) {
            (0x3f8, 1) => self.serial.push(char::from(value as u8)),
            (0x514, 4) => assert_eq!(value, 0),
            (0x518, 4) => self.dma(value.swap_bytes().into()),
            (0xcf8, 4) => self.pci_address = value,
            (0xcfc, 4) => {}
            _ => panic!("no device takes {width} bytes at port {port:#x}"),
        }
    }

    /// docs/specs/fw_cfg.rst in QEMU.
    fn dma(&mut self, request: u64) {
        let [control, length, high, low] =
            [0, 4, 8, 12].map(|at| self.shared(request + at, 4).iter().fold(0, |n, &byte| n << 8 | u64::from(byte)));
        if control & 8 != 0 {
            let item = (control >> 16) as u16;
            self.selected.insert(item);
            let cpus = (item == 5).then(|| (self.cpus as u16).to_le_bytes().to_vec());
            self.unread = cpus.or_else(|| self.items.get(&item).cloned()).unwrap_or_default().into();
        }
        if control & 2 != 0 {
            let mut data: Vec<_> = self.unread.drain(..self.unread.len().min(length as usize)).collect();
            data.resize(length as usize, 0);
            self.shared(high << 32 | low, data.len()).copy_from_slice(&data);
        }
        self.shared(request, 4).fill(0);
    }
}
