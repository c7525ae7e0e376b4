//! Requests to an SEV-SNP host (AMD's GHCB standard, version 2). No reply is trusted for more than progress.

use crate::layout::GHCB;
use crate::{Cpu, PageSize, Refusal, Width};

const VERSION: u16 = 2;

// The MSR protocol (section 2.3.1). A reply's code is the request's plus one, except for the first.
const INFO_REPLY: u64 = 0x001;
const INFO: u64 = 0x002;
const REGISTER: u64 = 0x012;
const PAGE_STATE: u64 = 0x014;
const TERMINATE: u64 = 0x100;

// Fields of the page (section 2.6).
const RAX: u64 = 0x1f8;
const EXIT_CODE: u64 = 0x390;
const EXIT_INFO_1: u64 = 0x398;
const EXIT_INFO_2: u64 = 0x3a0;
const SCRATCH: u64 = 0x3a8;
const VALID_BITMAP: u64 = 0x3f0;
const BUFFER: u64 = 0x800;
const PROTOCOL_VERSION: u64 = 0xffa;
const USAGE: u64 = 0xffc;

const EXIT_PORT: u64 = 0x7b;
const EXIT_PAGE_STATE: u64 = 0x8000_0010;
const PRIVATE: u64 = 1 << 52;
const SHARED: u64 = 2 << 52;

/// The page state changes that fit in the buffer.
pub const BATCH: usize = 253;

pub fn negotiate(cpu: &mut impl Cpu) -> Result<(), Refusal> {
    let reply = cpu.vmgexit(INFO);
    let versions = (reply >> 32) as u16..=(reply >> 48) as u16;
    if reply & 0xfff == INFO_REPLY && versions.contains(&VERSION) { Ok(()) } else { Err(Refusal::UnsupportedTee) }
}

pub fn share(cpu: &mut impl Cpu, page: u64) -> Result<(), Refusal> {
    require(cpu.vmgexit(SHARED | page | PAGE_STATE) == PAGE_STATE + 1)
}

pub fn register(cpu: &mut impl Cpu) -> Result<(), Refusal> {
    require(cpu.vmgexit(GHCB | REGISTER) == GHCB | (REGISTER + 1))
}

pub fn terminate(cpu: &mut impl Cpu) {
    cpu.vmgexit(TERMINATE);
}

pub fn port_in(cpu: &mut impl Cpu, port: u16) -> Result<u32, Refusal> {
    call(cpu, EXIT_PORT, port_access(port, Width::Long) | 1, (RAX, 0))?;
    require(u128::from_le_bytes(read(cpu, VALID_BITMAP)) & valid_bit(RAX) != 0)?;
    Ok(u32::from_le_bytes(read(cpu, RAX)))
}

pub fn port_out(cpu: &mut impl Cpu, port: u16, width: Width, value: u32) -> Result<(), Refusal> {
    call(cpu, EXIT_PORT, port_access(port, width), (RAX, value.into()))
}

/// Asks the host to assign one to [`BATCH`] pages to the guest (section 4.1.6).
pub fn make_private(cpu: &mut impl Cpu, pages: impl Iterator<Item = (u64, PageSize)>) -> Result<(), Refusal> {
    let mut count = 0;
    for (address, size) in pages {
        count += 1;
        cpu.write_shared(GHCB + BUFFER + 8 * count, &((size as u64) << 56 | PRIVATE | address).to_le_bytes());
    }
    cpu.write_shared(GHCB + BUFFER, &((count - 1) << 16).to_le_bytes());
    // The host may stop part of the way, even within a large page. One that never finishes only stalls the boot.
    loop {
        call(cpu, EXIT_PAGE_STATE, 0, (SCRATCH, GHCB + BUFFER))?;
        let header = u64::from_le_bytes(read(cpu, BUFFER));
        require(u64::from_le_bytes(read(cpu, EXIT_INFO_2)) == 0 && header >> 16 == count - 1)?;
        if header & 0xffff >= count {
            return Ok(());
        }
    }
}

fn port_access(port: u16, width: Width) -> u64 {
    const ADDRESS_64: u64 = 1 << 9;
    u64::from(port) << 16 | ADDRESS_64 | (width as u64) << 4
}

fn call(cpu: &mut impl Cpu, code: u64, info: u64, operand: (u64, u64)) -> Result<(), Refusal> {
    let mut valid = 0;
    for (field, value) in [(EXIT_CODE, code), (EXIT_INFO_1, info), (EXIT_INFO_2, 0), operand] {
        cpu.write_shared(GHCB + field, &value.to_le_bytes());
        valid |= valid_bit(field);
    }
    cpu.write_shared(GHCB + VALID_BITMAP, &valid.to_le_bytes());
    cpu.write_shared(GHCB + PROTOCOL_VERSION, &VERSION.to_le_bytes());
    cpu.write_shared(GHCB + USAGE, &[0; 4]);
    cpu.vmgexit(GHCB);
    require(read(cpu, EXIT_INFO_1) == [0; 4])
}

fn read<const N: usize>(cpu: &mut impl Cpu, field: u64) -> [u8; N] {
    let mut bytes = [0; N];
    cpu.read_shared(GHCB + field, &mut bytes);
    bytes
}

fn valid_bit(field: u64) -> u128 {
    1 << (field / 8)
}

fn require(succeeded: bool) -> Result<(), Refusal> {
    if succeeded { Ok(()) } else { Err(Refusal::HostCall) }
}
