//! Puts dm-verity over the host's disk. Every parameter comes from the measured command line and none from the disk.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use super::{about, wait_for};

const DISK: &str = "/dev/vda";
const CHECKED_DISK: &str = "/dev/dm-0";
const SECTORS_PER_BLOCK: u64 = 8;

// From linux/dm-ioctl.h.
const DM_DEV_CREATE: u64 = 3;
const DM_DEV_SUSPEND: u64 = 6;
const DM_TABLE_LOAD: u64 = 9;
const DM_READONLY_FLAG: u32 = 1;
const HEADER_SIZE: usize = 312;
const NAME_OFFSET: usize = 48;
const TARGET_SIZE: usize = 40;

#[derive(Debug, PartialEq, Eq)]
struct Root<'a> {
    hash: &'a str,
    data_blocks: u64,
}

/// Gives a device on which a block that is not the image's reads as an I/O error.
pub fn open_root() -> io::Result<PathBuf> {
    let command_line = fs::read_to_string("/proc/cmdline")?;
    let Root { hash, data_blocks } =
        Root::named_in(&command_line).ok_or_else(|| io::Error::other("the command line names no root"))?;
    wait_for("disk", || Path::new(DISK).exists().then_some(()))?;

    // One `dm_target_spec` that covers the whole device, and then its parameters.
    let mut table = [0, data_blocks * SECTORS_PER_BLOCK, 0].map(u64::to_ne_bytes).concat();
    table.extend(b"verity");
    table.resize(TARGET_SIZE, 0);
    table.extend(format!("1 {DISK} {DISK} 4096 4096 {data_blocks} {data_blocks} sha256 {hash} -\0").bytes());

    let control = File::options().read(true).write(true).open("/dev/mapper/control")?;
    request(&control, DM_DEV_CREATE, &[]).map_err(about("creating the device"))?;
    request(&control, DM_TABLE_LOAD, &table).map_err(about("the disk does not fit the image"))?;
    // Without the flag that asks for suspension, this one starts the device.
    request(&control, DM_DEV_SUSPEND, &[]).map_err(about("starting the device"))?;
    // Each block read ahead is a block to hash, and SquashFS does its own reading ahead.
    fs::write("/sys/block/dm-0/queue/read_ahead_kb", "32")?;
    Ok(CHECKED_DISK.into())
}

impl<'a> Root<'a> {
    /// Reads `cloister.root=HASH:BLOCKS`.
    fn named_in(command_line: &'a str) -> Option<Self> {
        let value = command_line.split_whitespace().find_map(|word| word.strip_prefix("cloister.root="))?;
        let (hash, blocks) = value.split_once(':')?;
        let data_blocks = blocks.parse::<u32>().ok()?.into();
        (hash.len() == 64 && hash.bytes().all(|digit| digit.is_ascii_hexdigit())).then_some(Self { hash, data_blocks })
    }
}

/// Sends a `dm_ioctl` header for the device named `root`, with a table of one target or none.
#[allow(unsafe_code)]
fn request(control: &File, command: u64, table: &[u8]) -> io::Result<()> {
    let size = (HEADER_SIZE + table.len()) as u32;
    // Version 4.0.0, total size, offset of the table, its targets, open count, flags.
    let fields = [4, 0, 0, size, HEADER_SIZE as u32, u32::from(!table.is_empty()), 0, DM_READONLY_FLAG];
    let mut buffer = fields.map(u32::to_ne_bytes).concat();
    buffer.resize(NAME_OFFSET, 0);
    buffer.extend(b"root");
    buffer.resize(HEADER_SIZE, 0);
    buffer.extend(table);
    let read_write_request = 3 << 30 | (HEADER_SIZE as u64) << 16 | 0xfd << 8 | command;
    // SAFETY: the kernel reads and writes at most the `size` bytes that the header declares, which is the whole of
    // `buffer`, and keeps no pointer to it.
    match unsafe { libc::ioctl(control.as_raw_fd(), read_write_request, buffer.as_mut_ptr()) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_root_is_one_hash_and_one_size() {
        let hash = "5a".repeat(32);
        let line = format!("panic=-1 cloister.root={hash}:77 initrd=initrd\n");
        assert_eq!(Root::named_in(&line), Some(Root { hash: &hash, data_blocks: 77 }));
        for value in [hash.clone(), format!("{hash}:"), format!("{hash}:-1"), format!("{}:77", &hash[1..])] {
            assert_eq!(Root::named_in(&format!("cloister.root={value}")), None, "{value}");
        }
        assert_eq!(Root::named_in("panic=-1"), None);
    }
}
