//! The host's memory map, reduced to the two numbers that the host may choose.

use core::ops::Range;

use crate::layout::{DEVICES, KERNEL, PAGE, RAM_LIMIT};
use crate::{Platform, Refusal, fw_cfg};

const ENTRY: usize = 20;
/// QEMU gives at most four.
const MAX_ENTRIES: usize = 32;
const RAM: u32 = 1;

/// RAM from address 0, and perhaps more from 4 GiB.
pub struct MemoryMap {
    low_end: u64,
    high_end: u64,
}

impl MemoryMap {
    pub fn fetch(platform: &mut impl Platform) -> Result<Self, Refusal> {
        let (item, length) = fw_cfg::find(platform, "etc/e820")?.ok_or(Refusal::NoMemoryMap)?;
        let mut buffer = [0; ENTRY * MAX_ENTRIES];
        let bytes = buffer.get_mut(..length as usize).ok_or(Refusal::NoMemoryMap)?;
        fw_cfg::read(platform, item, bytes)?;
        let (entries, []) = bytes.as_chunks() else { return Err(Refusal::NoMemoryMap) };
        Self::check(entries)
    }

    pub fn low(&self) -> Range<u64> {
        0..self.low_end
    }

    /// Empty in a small VM.
    pub fn high(&self) -> Range<u64> {
        DEVICES.end..self.high_end
    }

    fn check(entries: &[[u8; ENTRY]]) -> Result<Self, Refusal> {
        // A page listed twice would be validated twice, which lets the host swap it behind the guest's back.
        for (index, entry) in entries.iter().enumerate() {
            let (range, kind) = parse(entry)?;
            let overlaps = |other: &Range<u64>| range.start < other.end && other.start < range.end;
            if entries[..index].iter().flat_map(parse).any(|(earlier, _)| overlaps(&earlier))
                || (kind == RAM && overlaps(&DEVICES))
            {
                return Err(Refusal::OverlappingMemory);
            }
        }
        let mut map = Self { low_end: 0, high_end: DEVICES.end };
        for (range, _) in entries.iter().flat_map(parse).filter(|(range, kind)| *kind == RAM && !range.is_empty()) {
            match range.start {
                _ if !range.end.is_multiple_of(PAGE) || range.end > RAM_LIMIT => return Err(Refusal::MisplacedMemory),
                0 => map.low_end = range.end,
                start if start == DEVICES.end => map.high_end = range.end,
                _ => return Err(Refusal::MisplacedMemory),
            }
        }
        if map.low_end <= KERNEL { Err(Refusal::TooLittleMemory) } else { Ok(map) }
    }
}

fn parse(entry: &[u8; ENTRY]) -> Result<(Range<u64>, u32), Refusal> {
    let [span @ .., a, b, c, d] = *entry;
    let span = u128::from_le_bytes(span);
    let (start, length) = (span as u64, (span >> 64) as u64);
    Ok((start..start.checked_add(length).ok_or(Refusal::MisplacedMemory)?, u32::from_le_bytes([a, b, c, d])))
}
