//! What a machine offers to guests, judged from /proc, /sys and the permissions in /dev. No device is opened:
//! `/dev/kvm` may belong to a hypervisor that is not meant for ordinary kernels.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use cloister_attestation::Tee;
use cloister_image::PciAddress;
use rustix::fs::Access;

/// Where Intel's quote generation service listens when it is not on vsock.
const QUOTE_SOCKET: &str = "/var/run/tdx-qgs/qgs.socket";

#[derive(Clone, Debug)]
pub struct Platform {
    root: PathBuf,
}

/// A requirement that a machine does not meet.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{problem}; {fix}")]
pub struct Unmet {
    pub problem: String,
    pub fix: String,
}

impl Platform {
    pub fn this_machine() -> Self {
        Self::under("/")
    }

    /// A machine whose /proc, /sys and /dev are under another folder.
    pub(crate) fn under(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into() }
    }

    /// Whether guests can run on the CPU's own virtualisation.
    pub fn check_kvm(&self) -> Result<(), Unmet> {
        let module = match (self.cpu_has("vmx"), self.cpu_has("svm")) {
            (true, _) => "kvm_intel",
            (_, true) => "kvm_amd",
            _ => {
                let fix = "turn virtualisation on in the BIOS, or nested virtualisation if this is a VM";
                return Err(Unmet::new("the CPU shows neither VMX nor SVM", fix));
            }
        };
        if !self.path("/sys/module").join(module).exists() {
            return Err(Unmet::new(format!("{module} is not loaded"), format!("run `sudo modprobe {module}`")));
        }
        self.check_device("/dev/kvm", "run `sudo usermod -aG kvm $USER` and log in again")
    }

    /// Whether the CPU and the kernel can start confidential guests.
    pub fn check_tee(&self, tee: Tee) -> Result<(), Unmet> {
        self.tee_requirements(tee).into_iter().try_for_each(|(_, met)| met)
    }

    /// Each requirement of a TEE with its name, the most basic first.
    pub(crate) fn tee_requirements(&self, tee: Tee) -> Vec<(&'static str, Result<(), Unmet>)> {
        let need = |met: bool, problem: &str, fix: &str| if met { Ok(()) } else { Err(Unmet::new(problem, fix)) };
        let enabled = |parameter| self.read(parameter).is_some_and(|value| value == "Y" || value == "1");
        let kernel = |least: (u32, u32)| {
            let fix = format!("boot Linux {}.{} or later", least.0, least.1);
            need(self.kernel_version() >= least, "the kernel is too old to be a host", &fix)
        };
        match tee {
            Tee::Snp => vec![
                (
                    "CPU",
                    need(
                        self.cpu_has("sev_snp"),
                        "the CPU does not offer SEV-SNP",
                        "use an EPYC 7003 or later, with SNP, its memory coverage and the IOMMU turned on in the BIOS",
                    ),
                ),
                ("kernel", kernel((6, 11))),
                ("KVM", self.check_kvm()),
                (
                    "module",
                    need(
                        enabled("/sys/module/kvm_amd/parameters/sev_snp"),
                        "kvm_amd has SEV-SNP turned off",
                        "reload it with sev_snp=1, and give SEV-ES some ASIDs in the BIOS; `dmesg | grep SEV` has the cause",
                    ),
                ),
                ("secure processor", self.check_device("/dev/sev", "give the kvm group access to it with a udev rule")),
            ],
            Tee::Tdx => vec![
                (
                    "CPU",
                    need(
                        self.cpu_has("tdx_host_platform"),
                        "the CPU does not offer TDX",
                        "use a 5th generation Xeon or later, with TME-MT, TDX and SGX turned on in the BIOS",
                    ),
                ),
                ("kernel", kernel((6, 16))),
                ("KVM", self.check_kvm()),
                (
                    "module",
                    need(
                        enabled("/sys/module/kvm_intel/parameters/tdx"),
                        "kvm_intel has TDX turned off",
                        "boot with `kvm_intel.tdx=1 nohibernate`; `dmesg | grep -i tdx` has the cause",
                    ),
                ),
                (
                    "quotes",
                    need(
                        self.quote_socket().is_some() || self.path("/etc/qgs.conf").exists(),
                        "Intel's quote generation service is not installed",
                        "install and start tdx-qgs, and register the platform with Intel",
                    ),
                ),
            ],
        }
    }

    pub(crate) fn quote_socket(&self) -> Option<&'static str> {
        self.path(QUOTE_SOCKET).exists().then_some(QUOTE_SOCKET)
    }

    /// The groups through which a VMM that is not root reaches what this guest needs. Root's is never one.
    pub(crate) fn device_groups(&self, tee: Option<Tee>, gpus: &[PciAddress]) -> Result<Vec<u32>, Unmet> {
        let mut devices = Vec::from_iter(self.check_kvm().is_ok().then(|| self.path("/dev/kvm")));
        devices.extend(tee.map(|tee| self.path(if tee == Tee::Snp { "/dev/sev" } else { QUOTE_SOCKET })));
        for gpu in gpus {
            let names = fs::read_dir(self.path(&format!("/sys/bus/pci/devices/{gpu}/vfio-dev")));
            let paths =
                names.into_iter().flatten().flatten().map(|it| self.path("/dev/vfio/devices").join(it.file_name()));
            devices.extend(paths.chain([self.path("/dev/iommu")]));
        }
        let mut groups = Vec::new();
        for (path, device) in devices.iter().filter_map(|path| Some((path.display(), path.metadata().ok()?))) {
            if device.gid() != 0 && device.mode() & 0o060 == 0o060 {
                groups.push(device.gid());
            } else if device.mode() & 0o006 != 0o006 {
                let fix = format!("run `chgrp kvm {path}` and `chmod g+rw {path}`, or have a udev rule do so");
                return Err(Unmet::new(format!("only root can use {path}, and QEMU does not run as root"), fix));
            }
        }
        Ok(groups)
    }

    pub(crate) fn check_iommufd(&self) -> Result<(), Unmet> {
        self.check_device("/dev/iommu", "run `sudo modprobe iommufd`, and give this user access with a udev rule")
    }

    pub(crate) fn check_device(&self, device: &str, fix: &str) -> Result<(), Unmet> {
        rustix::fs::access(self.path(device), Access::READ_OK | Access::WRITE_OK)
            .map_err(|error| Unmet::new(format!("this user cannot use {device} ({error})"), fix))
    }

    pub(crate) fn path(&self, absolute: &str) -> PathBuf {
        self.root.join(absolute.trim_start_matches('/'))
    }

    pub(crate) fn read(&self, absolute: &str) -> Option<String> {
        fs::read_to_string(self.path(absolute)).ok().map(|text| text.trim().into())
    }

    /// A field of /proc/cpuinfo for the first CPU. The rest is not read: it is slow to make on a large server.
    pub(crate) fn cpu(&self, field: &str) -> Option<String> {
        let mut lines = BufReader::new(fs::File::open(self.path("/proc/cpuinfo")).ok()?).lines().map_while(Result::ok);
        lines.find_map(|line| {
            line.split_once(':').filter(|(name, _)| name.trim() == field).map(|(_, value)| value.trim().into())
        })
    }

    fn cpu_has(&self, flag: &str) -> bool {
        self.cpu("flags").is_some_and(|flags| flags.split(' ').any(|present| present == flag))
    }

    fn kernel_version(&self) -> (u32, u32) {
        let release = self.read("/proc/sys/kernel/osrelease").unwrap_or_default();
        let mut numbers = release.split(['.', '-']).map(|number| number.parse().unwrap_or(0));
        (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
    }
}

impl Unmet {
    pub(crate) fn new(problem: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { problem: problem.into(), fix: fix.into() }
    }
}
