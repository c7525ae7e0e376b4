use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use cloister_attestation::measure::{Boot, Firmware, KernelHashes, SnpGuest};
use cloister_attestation::{Measurement, Tee};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::{FileDigest, FirmwareList, Image, Part, files};

const MAX_FIRMWARE: u64 = 16 << 20;
const MAX_BOOT_FILE: u64 = 1 << 30;

/// Everything that decides what a VM starts as. Every VMM and the prediction of the measurement read this alone.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LaunchPlan {
    pub image: Image,
    pub shape: Shape,
    pub tee: Tee,
    /// Firmware to use in place of the image's own.
    pub firmware: Option<PathBuf>,
    /// GPUs to pass through. They are not measured here: each has evidence of its own.
    pub gpus: Vec<PciAddress>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Shape {
    pub vcpus: u32,
    pub memory_mib: u32,
}

/// What a VMM loads before the guest's first instruction.
#[derive(Clone, Debug)]
pub struct BootFiles {
    pub firmware: PathBuf,
    pub kernel: PathBuf,
    pub initrd: PathBuf,
    pub command_line: String,
}

/// A PCI function of the host, such as `0000:41:00.0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct PciAddress {
    domain: u32,
    bus: u32,
    device: u32,
    function: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a PCI address looks like 0000:41:00.0; `lspci -D` lists them")]
pub struct InvalidPciAddress;

impl LaunchPlan {
    pub fn new(image: Image, shape: Shape, tee: Tee) -> Self {
        Self { image, shape, tee, firmware: None, gpus: Vec::new() }
    }

    /// The measurement of the bytes that are on disk now, whatever they are. This is what a simulator reports.
    pub fn measurement(&self) -> Result<Measurement> {
        self.boot_files()?.measurement(self.tee, self.shape.vcpus)
    }

    /// What an owner expects: the same measurement, but only of an unchanged image and of firmware on their list.
    pub fn predict(&self, trusted: &FirmwareList) -> Result<Measurement> {
        // The root takes no part: the command line names its hash.
        self.image.verify_parts(&[Part::Firmware, Part::Kernel, Part::Initrd, Part::CommandLine])?;
        let boot = self.boot_files()?;
        let firmware = files::read(&boot.firmware, MAX_FIRMWARE)?;
        let digest = FileDigest::of(&firmware);
        if digest != self.image.recorded(Part::Firmware) && !trusted.contains(digest, self.tee)? {
            return Err(Error::UnlistedFirmware { path: boot.firmware, digest, tee: self.tee });
        }
        boot.measure(&firmware, self.tee, self.shape.vcpus)
    }

    /// Fails for a shape that no guest could start in.
    pub fn boot_files(&self) -> Result<BootFiles> {
        self.shape.check()?;
        Ok(BootFiles {
            firmware: self.firmware.clone().unwrap_or_else(|| self.image.firmware()),
            kernel: self.image.kernel(),
            initrd: self.image.initrd(),
            command_line: self.image.command_line()?,
        })
    }
}

impl Shape {
    pub const MAX_VCPUS: u32 = 8;
    pub const MIN_MEMORY_MIB: u32 = 192;
    pub const MAX_MEMORY_MIB: u32 = 256 << 10;

    pub fn check(self) -> Result<()> {
        let Self { vcpus, memory_mib } = self;
        let (least, most) = (Self::MIN_MEMORY_MIB, Self::MAX_MEMORY_MIB);
        if !(1..=Self::MAX_VCPUS).contains(&vcpus) {
            return Err(Error::BadShape(format!("a sandbox has 1 to {} vCPUs, not {vcpus}", Self::MAX_VCPUS)));
        }
        if !(least..=most).contains(&memory_mib) {
            return Err(Error::BadShape(format!("a sandbox has {least} to {most} MiB of memory, not {memory_mib}")));
        }
        Ok(())
    }
}

impl Default for Shape {
    fn default() -> Self {
        Self { vcpus: 1, memory_mib: 256 }
    }
}

impl BootFiles {
    pub fn measurement(&self, tee: Tee, vcpus: u32) -> Result<Measurement> {
        self.measure(&files::read(&self.firmware, MAX_FIRMWARE)?, tee, vcpus)
    }

    /// The guest address and bytes of the hash table, which in a plain VM the VMM must place itself.
    /// Firmware that has no place for one gets none.
    pub fn hash_table(&self) -> Result<Option<(u64, Vec<u8>)>> {
        let firmware = files::read(&self.firmware, MAX_FIRMWARE)?;
        let address = Firmware::parse(&firmware).and_then(|firmware| firmware.hash_table_address()).ok();
        address.map(|address| self.with_boot(|boot| (address, KernelHashes::of(boot).table()))).transpose()
    }

    fn measure(&self, firmware: &[u8], tee: Tee, vcpus: u32) -> Result<Measurement> {
        self.with_boot(|boot| {
            let firmware = Firmware::parse(firmware)?;
            match tee {
                Tee::Snp => {
                    firmware.snp_digest(&SnpGuest::qemu(vcpus), Some(&KernelHashes::of(boot))).map(Measurement::Snp)
                }
                Tee::Tdx => Ok(Measurement::Tdx { mrtd: firmware.mrtd()?, rtmrs: firmware.rtmrs(Some(boot), vcpus)? }),
            }
        })?
        .map_err(Error::Unmeasurable)
    }

    fn with_boot<T>(&self, apply: impl FnOnce(&Boot) -> T) -> Result<T> {
        let (kernel, initrd) = (files::read(&self.kernel, MAX_BOOT_FILE)?, files::read(&self.initrd, MAX_BOOT_FILE)?);
        Ok(apply(&Boot { kernel: &kernel, initrd: &initrd, cmdline: &self.command_line }))
    }
}

impl FromStr for PciAddress {
    type Err = InvalidPciAddress;

    fn from_str(text: &str) -> Result<Self, InvalidPciAddress> {
        let number = |digits: &str, most| {
            let plain = digits.bytes().all(|digit| digit.is_ascii_hexdigit());
            u32::from_str_radix(digits, 16).ok().filter(|&value| plain && value <= most).ok_or(InvalidPciAddress)
        };
        let (slot, function) = text.trim().split_once('.').ok_or(InvalidPciAddress)?;
        let (domain, bus, device) = match slot.split(':').collect::<Vec<_>>()[..] {
            [bus, device] => ("0", bus, device),
            [domain, bus, device] => (domain, bus, device),
            _ => return Err(InvalidPciAddress),
        };
        Ok(Self {
            domain: number(domain, 0xffff)?,
            bus: number(bus, 0xff)?,
            device: number(device, 0x1f)?,
            function: number(function, 7)?,
        })
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04x}:{:02x}:{:02x}.{}", self.domain, self.bus, self.device, self.function)
    }
}

impl From<PciAddress> for String {
    fn from(address: PciAddress) -> Self {
        address.to_string()
    }
}

impl TryFrom<String> for PciAddress {
    type Error = InvalidPciAddress;

    fn try_from(text: String) -> Result<Self, InvalidPciAddress> {
        text.parse()
    }
}
