//! QEMU's firmware configuration device, by DMA. Whatever it gives is copied out of the window before it is looked at.

use crate::layout::{BOUNCE, DMA_REQUEST};
use crate::{Cpu, Platform, Refusal, Width};

pub const CPUS: u16 = 0x05;
pub const KERNEL_SIZE: u16 = 0x08;
pub const INITRD_SIZE: u16 = 0x0b;
pub const KERNEL: u16 = 0x11;
pub const INITRD: u16 = 0x12;
pub const CMDLINE_SIZE: u16 = 0x14;
pub const CMDLINE: u16 = 0x15;
pub const SETUP_SIZE: u16 = 0x17;
pub const SETUP: u16 = 0x18;
const DIRECTORY: u16 = 0x19;

const DMA_ADDRESS_HIGH: u16 = 0x514;
const DMA_ADDRESS_LOW: u16 = 0x518;
const READ: u32 = 2;
const SELECT: u32 = 8;
/// QEMU has room for 32.
const MAX_FILES: u32 = 1024;

/// An item that is a number. Past the end of an item, and in one that is absent, the device gives zeros.
pub fn number(platform: &mut impl Platform, item: u16) -> Result<u64, Refusal> {
    let mut bytes = [0; 4];
    read(platform, item, &mut bytes)?;
    Ok(u32::from_le_bytes(bytes).into())
}

/// The item and length of a named file.
pub fn find(platform: &mut impl Platform, name: &str) -> Result<Option<(u16, u64)>, Refusal> {
    let mut count = [0; 4];
    read(platform, DIRECTORY, &mut count)?;
    let count = u32::from_be_bytes(count);
    if count > MAX_FILES {
        return Err(Refusal::Transfer);
    }
    for _ in 0..count {
        let mut entry = [0; 64];
        read_on(platform, &mut entry)?;
        let [a, b, c, d, high, low, _, _, path @ ..] = entry;
        if path.split(|&byte| byte == 0).next() == Some(name.as_bytes()) {
            return Ok(Some((u16::from_be_bytes([high, low]), u32::from_be_bytes([a, b, c, d]).into())));
        }
    }
    Ok(None)
}

/// Reads from the start of an item.
pub fn read(platform: &mut impl Platform, item: u16, bytes: &mut [u8]) -> Result<(), Refusal> {
    request(platform, u32::from(item) << 16 | SELECT, 0)?;
    read_on(platform, bytes)
}

/// Reads from where the last read ended.
pub fn read_on(platform: &mut impl Platform, bytes: &mut [u8]) -> Result<(), Refusal> {
    for chunk in bytes.chunks_mut((BOUNCE.end - BOUNCE.start) as usize) {
        request(platform, READ, chunk.len() as u32)?;
        platform.cpu().read_shared(BOUNCE.start, chunk);
    }
    Ok(())
}

fn request(platform: &mut impl Platform, control: u32, length: u32) -> Result<(), Refusal> {
    let request = u128::from(control) << 96 | u128::from(length) << 64 | u128::from(BOUNCE.start);
    platform.cpu().write_shared(DMA_REQUEST, &request.to_be_bytes());
    platform.port_out(DMA_ADDRESS_HIGH, Width::Long, 0)?;
    platform.port_out(DMA_ADDRESS_LOW, Width::Long, (DMA_REQUEST as u32).swap_bytes())?;
    // The device finishes before the write to its port does, and clears the control word if all went well.
    let mut status = [0; 4];
    platform.cpu().read_shared(DMA_REQUEST, &mut status);
    if status == [0; 4] { Ok(()) } else { Err(Refusal::Transfer) }
}
