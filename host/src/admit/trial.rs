//! The launches that a firmware is put through, and the files that they need.

use std::path::Path;
use std::{fs, io};

use cloister_attestation::Tee;
use cloister_attestation::measure::{Boot, Firmware, KernelHashes};

use super::probe::{EXIT_PORT, INITRD, Probe};

const CMDLINE: &str = "measured";

/// Each is the matching launch with one thing spoiled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Trial {
    Matching,
    NoHashTable,
    ChangedKernel,
    ChangedInitrd,
    NoInitrd,
    ChangedCmdline,
    ExtraBlob,
    BootDisk,
    OptionRom,
    /// OVMF can start such a kernel without extending an RTMR.
    LegacyKernel,
}

impl Trial {
    /// TDX has no hash table: there, a changed file must only show in the RTMRs.
    pub(super) fn spoiled(firmware: &Firmware, tee: Tee) -> Vec<Self> {
        let mut trials = vec![Self::ExtraBlob, Self::BootDisk, Self::OptionRom];
        match tee {
            Tee::Snp => {
                let files = [Self::ChangedKernel, Self::ChangedInitrd, Self::NoInitrd, Self::ChangedCmdline];
                trials.splice(..0, [Self::NoHashTable].into_iter().chain(files));
            }
            // Ours has one way to start a kernel, and measures every kernel.
            Tee::Tdx if firmware.is_cloister() => {}
            Tee::Tdx => trials.push(Self::LegacyKernel),
        }
        trials
    }

    /// A stable name for scripts.
    pub fn name(self) -> &'static str {
        self.words().0
    }

    /// What a firmware does to pass.
    pub fn requirement(self) -> &'static str {
        self.words().1
    }

    pub(super) fn passed_by(self, started: Option<Probe>) -> bool {
        match self {
            Self::Matching => started == Some(Probe::Measured),
            // To ignore the addition is as good as to stop.
            Self::ExtraBlob | Self::OptionRom => started != Some(Probe::Impostor),
            _ => started.is_none(),
        }
    }

    /// QEMU's arguments, in the folder that [`write_files`] filled.
    pub(super) fn arguments(self, hash_table: Option<u64>) -> Vec<String> {
        let mut line = format!(
            "-accel tcg -machine q35 -cpu EPYC -m 256 -nodefaults -no-user-config -no-reboot -display none \
             -bios firmware -device isa-debug-exit,iobase={EXIT_PORT} "
        );
        if let Some(address) = hash_table.filter(|_| self != Self::NoHashTable) {
            line += &format!("-device loader,file=table,addr={address},force-raw=on ");
        }
        if self != Self::BootDisk {
            let cmdline = if self == Self::ChangedCmdline { "changed" } else { CMDLINE };
            line += &format!("-kernel {} -append {cmdline} ", self.kernel());
        }
        line += match self {
            Self::ChangedInitrd => "-initrd changed-initrd",
            Self::NoInitrd => "",
            Self::ExtraBlob => "-initrd initrd -fw_cfg name=etc/boot/shim,file=impostor",
            Self::OptionRom => "-initrd initrd -device pci-testdev,romfile=option-rom",
            Self::BootDisk => {
                "-drive if=none,id=a,format=raw,snapshot=on,file=fat:disk -device virtio-blk-pci,drive=a \
                 -drive if=none,id=b,format=raw,snapshot=on,file=fat:disk -device ide-hd,drive=b \
                 -drive if=none,id=c,format=raw,snapshot=on,file=fat:disk -device nvme,drive=c,serial=c \
                 -drive if=none,id=d,format=raw,snapshot=on,file=fat:disk -device virtio-scsi-pci \
                 -device scsi-hd,drive=d \
                 -drive if=none,id=e,format=raw,snapshot=on,file=fat:disk -device qemu-xhci \
                 -device usb-storage,drive=e"
            }
            _ => "-initrd initrd",
        };
        line.split_whitespace().map(Into::into).collect()
    }

    fn kernel(self) -> &'static str {
        match self {
            Self::ChangedKernel => "impostor",
            Self::LegacyKernel => "legacy-impostor",
            _ => "kernel",
        }
    }

    fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::Matching => ("matching", "starts a matching kernel, initrd and command line"),
            Self::NoHashTable => ("no_hash_table", "starts no kernel without a hash table"),
            Self::ChangedKernel => ("changed_kernel", "refuses a changed kernel"),
            Self::ChangedInitrd => ("changed_initrd", "refuses a changed initrd"),
            Self::NoInitrd => ("no_initrd", "refuses a missing initrd"),
            Self::ChangedCmdline => ("changed_cmdline", "refuses a changed command line"),
            Self::ExtraBlob => ("extra_blob", "starts no other program from fw_cfg"),
            Self::BootDisk => ("boot_disk", "starts nothing from a disk"),
            Self::OptionRom => ("option_rom", "runs no option ROM"),
            Self::LegacyKernel => ("legacy_kernel", "starts no kernel that it would not measure"),
        }
    }
}

pub(super) fn write_files(folder: &Path, firmware: &[u8]) -> io::Result<()> {
    let (kernel, impostor) = (Probe::Measured.kernel(), Probe::Impostor.kernel());
    let table = KernelHashes::of(&Boot { kernel: &kernel, initrd: INITRD, cmdline: CMDLINE }).table();
    fs::create_dir_all(folder.join("disk/EFI/BOOT"))?;
    let files = [
        ("firmware", firmware),
        ("table", &table),
        ("kernel", &kernel),
        ("initrd", INITRD),
        ("changed-initrd", &INITRD.to_ascii_uppercase()),
        ("impostor", &impostor),
        ("disk/EFI/BOOT/BOOTX64.EFI", &impostor),
        ("legacy-impostor", &Probe::Impostor.legacy_kernel()),
        ("option-rom", &Probe::Impostor.option_rom()),
    ];
    files.iter().try_for_each(|(name, bytes)| fs::write(folder.join(name), bytes))
}
