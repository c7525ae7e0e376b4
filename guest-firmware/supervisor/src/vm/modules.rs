//! The initrd holds every module that may be loaded, in folders by kind of guest and numbered in order.

use std::arch::x86_64::{__cpuid, __cpuid_count};
use std::fs::{self, File};
use std::io;
use std::path::Path;

use rustix::io::Errno;

use super::about;

const FOLDER: &str = "/modules";
const TDX_LEAF: u32 = 0x21;

#[derive(Clone, Copy)]
pub enum Tee {
    Snp,
    Tdx,
}

impl Tee {
    /// A host that lies about this gains nothing: the guest then has no report that an owner would accept.
    pub fn detect() -> Option<Self> {
        // The kernel makes this device only when the CPU says that SNP is active.
        if Path::new("/sys/devices/platform/sev-guest").exists() {
            return Some(Self::Snp);
        }
        let vendor = (__cpuid(0).eax >= TDX_LEAF).then(|| __cpuid_count(TDX_LEAF, 0))?;
        ([vendor.ebx, vendor.edx, vendor.ecx].map(u32::to_le_bytes).as_flattened() == b"IntelTDX    ")
            .then_some(Self::Tdx)
    }
}

/// Whatever device the host attaches afterwards, no driver is loaded for it.
pub fn load_and_seal(tee: Option<Tee>) -> io::Result<()> {
    load("common")?;
    match tee {
        Some(Tee::Snp) => load("snp")?,
        Some(Tee::Tdx) => load("tdx")?,
        None => {}
    }
    fs::write("/proc/sys/kernel/modules_disabled", "1")?;
    fs::remove_dir_all(FOLDER)
}

fn load(group: &str) -> io::Result<()> {
    let listing = fs::read_dir(Path::new(FOLDER).join(group))?;
    let mut paths = listing.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    for path in paths {
        match rustix::system::finit_module(File::open(&path)?, c"", 0) {
            // The faster SHA-256 declines a CPU that lacks its instructions, and the built-in one serves instead.
            Err(Errno::NODEV) if path.to_string_lossy().contains("sha256") => {}
            loaded => loaded.map_err(about(path.display()))?,
        }
    }
    Ok(())
}
