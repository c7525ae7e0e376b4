//! The guest's RAM: from address 0, and whatever does not fit below the devices from 4 GiB.

use std::fs::File;
use std::io;
use std::ops::Range;

use rustix::mm::{MapFlags, ProtFlags, mmap};
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestRegionMmap, MmapRegion};

use crate::cannot;

pub type Memory = GuestMemoryMmap<()>;

pub const MAX_MIB: u32 = 256 << 10;
pub const PAGE: usize = 4096;
/// The firmware refuses RAM here.
pub const DEVICES: Range<u64> = 0xb000_0000..1 << 32;

/// In the order in which they lie in a snapshot.
pub fn ranges(mib: u32) -> Vec<Range<u64>> {
    let size = u64::from(mib) << 20;
    let low = size.min(DEVICES.start);
    [0..low, DEVICES.end..DEVICES.end + size - low].into_iter().filter(|range| !range.is_empty()).collect()
}

/// Zeros. A page becomes this process's own only when it is written to.
pub fn map(ranges: &[Range<u64>]) -> io::Result<Memory> {
    let mut regions = Vec::new();
    for Range { start, end } in ranges {
        let region = MmapRegion::new((end - start) as usize).map_err(cannot("map the guest's memory"))?;
        regions.extend(GuestRegionMmap::new(region, GuestAddress(*start)));
    }
    Memory::from_regions(regions).map_err(cannot("lay out the guest's memory"))
}

/// Puts the start of a file in place of all that the memory held. Writes never reach the file.
#[expect(unsafe_code, reason = "KVM has these addresses already, and giving it others takes milliseconds")]
pub(crate) fn fill_from(memory: &Memory, file: &File) -> io::Result<()> {
    let (access, flags) =
        (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::FIXED);
    let mut offset = 0;
    for region in memory.iter() {
        // SAFETY: this replaces exactly one mapping of ours, which stays readable and writable, and into which Rust
        // holds no reference. The region unmaps the same addresses when it is dropped.
        let mapped = unsafe { mmap(region.as_ptr().cast(), region.size(), access, flags, file, offset) };
        mapped.map_err(cannot("map the snapshot"))?;
        offset += region.size() as u64;
    }
    Ok(())
}
