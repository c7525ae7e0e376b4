//! QEMU's command line. The confidential variants are accepted by real QEMU, but have not yet run on hardware.

use std::ffi::OsString;
use std::io;
use std::path::Path;

use cloister_attestation::Tee;
use cloister_image::{BootFiles, PciAddress, Shape};
use serde_json::json;

use super::{Qemu, QemuError, Version};
use crate::vm::{Platform, SNP_POLICY};

const MACHINE: &str = "q35,hpet=off,i8042=off,sata=off,smbus=off,smm=off,usb=off,vmport=off";
const SANDBOX: &str = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny";
/// x86-64-v2, which current Python wheels assume, with the instructions that seed the guest's generator and speed up
/// its cryptography. AVX is left out because it emulates slowly, and five-level paging because it slows every miss.
const EMULATED_CPU: &str =
    "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+aes,+pclmulqdq,+rdrand,+smep,+smap,+fsgsbase,+pdpe1gb,+rdtscp,+arat,-svm";
/// Modern virtio only, and through the guest's DMA layer, which in a confidential VM is what shares the buffers.
const VIRTIO: &str = "disable-legacy=on,iommu_platform=on";
/// The vsock port on which Intel's quote generation service listens unless told otherwise.
const QUOTE_PORT: &str = "4050";

/// All that the command line is made from.
#[derive(Clone, Copy)]
pub struct Machine<'a> {
    pub shape: Shape,
    /// None for a plain VM.
    pub tee: Option<Tee>,
    pub boot: &'a BootFiles,
    pub root: &'a Path,
    pub gpus: &'a [PciAddress],
    /// With one, nothing boots: the machine waits for the state of a saved VM.
    pub memory: Option<MemoryFile<'a>>,
}

#[derive(Clone, Copy)]
pub struct MemoryFile<'a> {
    pub path: &'a Path,
    /// Whether writes reach the file. Otherwise each page is copied when it is first written.
    pub shared: bool,
}

struct Arguments(Vec<OsString>);

pub fn all(Machine { shape, tee, boot, root, gpus, memory }: Machine, qemu: &Qemu) -> Result<Vec<OsString>, QemuError> {
    let mut arguments = Arguments(["-nodefaults", "-no-user-config", "-no-reboot"].map(Into::into).into());
    arguments.add("-display", "none").add("-sandbox", SANDBOX);
    arguments.add("-smp", shape.vcpus.to_string()).add("-m", format!("{}M", shape.memory_mib));
    match tee {
        None => arguments.plain(qemu),
        Some(Tee::Snp) => arguments.snp(shape.memory_mib),
        Some(Tee::Tdx) => arguments.tdx(&qemu.platform),
    }
    arguments.add("-bios", &boot.firmware).add("-serial", "file:/dev/stdout");
    if let Some(memory) = memory {
        arguments.incoming(memory, shape.memory_mib)?;
    } else {
        if tee.is_none() {
            arguments.plain_boot(boot, qemu)?;
        }
        arguments.add("-kernel", &boot.kernel).add("-initrd", &boot.initrd).add("-append", &boot.command_line);
    }
    arguments.devices(text(root)?);
    arguments.gpus(gpus);
    Ok(arguments.0)
}

impl Arguments {
    fn add(&mut self, option: &str, value: impl Into<OsString>) -> &mut Self {
        self.0.extend([option.into(), value.into()]);
        self
    }

    fn plain(&mut self, qemu: &Qemu) {
        match qemu.platform.check_kvm() {
            Ok(()) => self.add("-accel", "kvm").add("-cpu", "host"),
            Err(_) => {
                // Hashing the root's blocks is much of an emulated program's start.
                let sha = if qemu.version >= Version(8, 2) { ",+sha-ni" } else { "" };
                self.add("-accel", "tcg").add("-cpu", format!("{EMULATED_CPU}{sha}"))
            }
        };
        self.add("-machine", MACHINE);
    }

    fn incoming(&mut self, MemoryFile { path, shared }: MemoryFile, memory_mib: u32) -> Result<(), QemuError> {
        // The name is the one that a booted machine's memory has.
        let memory = json!({
            "qom-type": "memory-backend-file", "id": "pc.ram", "size": u64::from(memory_mib) << 20,
            "mem-path": text(path)?, "share": shared, "readonly": !shared, "rom": "off",
        });
        self.add("-object", memory.to_string()).add("-machine", "memory-backend=pc.ram").add("-incoming", "defer");
        self.0.push("-S".into());
        Ok(())
    }

    fn plain_boot(&mut self, boot: &BootFiles, qemu: &Qemu) -> Result<(), QemuError> {
        // Older versions offer a plain guest only a kernel with a changed header, which the firmware would refuse.
        if qemu.version < Version(10, 0) {
            self.add("-fw_cfg", format!("name=etc/boot/kernel,file={}", text(&boot.kernel)?.replace(',', ",,")));
        }
        // Only for SNP does QEMU write the hash table. Giving it eight bytes at a time needs no file.
        if let Some((address, table)) = boot.hash_table()? {
            for (address, word) in (address..).step_by(8).zip(table.as_chunks().0) {
                self.add(
                    "-device",
                    format!("loader,addr={address:#x},data={:#x},data-len=8", u64::from_le_bytes(*word)),
                );
            }
        }
        Ok(())
    }

    fn snp(&mut self, memory_mib: u32) {
        // One CPU model for every generation of host keeps one launch digest.
        self.add("-accel", "kvm").add("-cpu", "EPYC-v4");
        self.add(
            "-machine",
            format!("{MACHINE},kernel-irqchip=split,confidential-guest-support=tee,memory-backend=ram"),
        );
        self.add("-object", format!("memory-backend-memfd,id=ram,size={memory_mib}M,share=on,prealloc=off"));
        let encryption = format!("cbitpos={},reduced-phys-bits=1", encryption_bit());
        self.add("-object", format!("sev-snp-guest,id=tee,policy={SNP_POLICY:#x},{encryption},kernel-hashes=on"));
    }

    fn tdx(&mut self, platform: &Platform) {
        let quotes = match platform.quote_socket() {
            Some(path) => json!({"type": "unix", "path": path}),
            None => json!({"type": "vsock", "cid": "2", "port": QUOTE_PORT}),
        };
        self.add("-accel", "kvm").add("-cpu", "host");
        self.add("-machine", format!("{MACHINE},kernel-irqchip=split,confidential-guest-support=tee"));
        self.add(
            "-object",
            json!({"qom-type": "tdx-guest", "id": "tee", "quote-generation-socket": quotes}).to_string(),
        );
    }

    fn devices(&mut self, root: &str) {
        // As JSON, because a comma in a path would otherwise start another option.
        let disk =
            json!({"driver": "file", "node-name": "root", "filename": root, "read-only": true, "locking": "off"});
        self.add("-blockdev", disk.to_string());
        self.add("-device", format!("virtio-blk-pci,drive=root,num-queues=1,{VIRTIO}"));
        self.add("-device", format!("virtio-serial-pci,max_ports=2,{VIRTIO}"));
        self.add("-chardev", "socket,id=link,fd=0").add("-device", "virtserialport,chardev=link,nr=1");
    }

    fn gpus(&mut self, gpus: &[PciAddress]) {
        if !gpus.is_empty() {
            // An H100's largest BAR is 128 GiB, and OVMF's window is smaller unless it is told otherwise.
            let window_gib = 256 * gpus.len();
            self.add("-object", "iommufd,id=iommu")
                .add("-global", format!("q35-pcihost.pci-hole64-size={window_gib}G"));
            self.add("-fw_cfg", format!("name=opt/ovmf/X-PciMmio64Mb,string={}", window_gib << 10));
        }
        for (index, gpu) in gpus.iter().enumerate() {
            self.add("-device", format!("pcie-root-port,id=gpu{index},bus=pcie.0,chassis={}", index + 1));
            self.add("-device", format!("vfio-pci,host={gpu},bus=gpu{index},iommufd=iommu,rombar=0"));
        }
    }
}

fn text(path: &Path) -> Result<&str, QemuError> {
    path.to_str().ok_or_else(|| QemuError::Start(io::Error::other(format!("{} is not UTF-8", path.display()))))
}

/// The page-table bit that marks memory as encrypted. QEMU wants to be told, though it accepts only the CPU's own.
fn encryption_bit() -> u32 {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::__cpuid;
        const LEAF: u32 = 0x8000_001f;
        if __cpuid(0x8000_0000).eax >= LEAF && __cpuid(LEAF).ebx & 0x3f != 0 {
            return __cpuid(LEAF).ebx & 0x3f;
        }
    }
    // Its place on every EPYC that has SNP.
    51
}
