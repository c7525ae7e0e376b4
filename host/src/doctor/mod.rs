//! What this machine can do, and the fix for what it cannot.

mod process;

use std::collections::BTreeMap;
use std::env;
use std::path::Path;

use cloister_attestation::Tee;
use serde::Serialize;

use crate::qemu::{Qemu, QemuError};
use crate::vm::{Platform, Unmet};

/// Something that a user may want of this machine, and all that it takes.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Ability {
    pub name: &'static str,
    /// Whether `cloister run --simulate` depends on it.
    pub essential: bool,
    pub available: bool,
    pub checks: Vec<Check>,
}

#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Check {
    pub name: &'static str,
    pub passed: bool,
    /// What was found, or else what is wrong and how to put it right.
    pub detail: String,
}

pub fn examine() -> Vec<Ability> {
    let platform = Platform::this_machine();
    let qemu = Qemu::find();
    let kvm = platform.check_kvm().map_err(|unmet| format!("{unmet}. Until then VMs are emulated, which is slower"));
    vec![
        Ability::new("build images", true, build_tools()),
        Ability::new("run microVMs", true, vec![qemu_check(&qemu, |_| Ok(()))]),
        Ability::new("run microVMs at full speed", false, vec![Check::of("KVM", kvm)]),
        Ability::new("run the process backend", false, process::checks(&platform)),
        Ability::new("run SEV-SNP guests", false, tee_checks(&platform, &qemu, Tee::Snp)),
        Ability::new("run TDX guests", false, tee_checks(&platform, &qemu, Tee::Tdx)),
        Ability::new("pass GPUs through", false, gpu_checks(&platform, &qemu)),
    ]
}

/// The versions that a bug report needs, and nothing that names the machine.
pub fn describe() -> BTreeMap<&'static str, String> {
    let platform = Platform::this_machine();
    let facts = [
        ("cpu", platform.cpu("model name")),
        ("microcode", platform.cpu("microcode")),
        ("kernel", platform.read("/proc/sys/kernel/osrelease")),
        ("bios", platform.read("/sys/class/dmi/id/bios_version")),
        ("qemu", Qemu::find().ok().map(|qemu| qemu.version().to_string())),
    ];
    facts.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
}

impl Ability {
    fn new(name: &'static str, essential: bool, checks: Vec<Check>) -> Self {
        Self { name, essential, available: checks.iter().all(|check| check.passed), checks }
    }
}

impl Check {
    fn of(name: &'static str, outcome: Result<(), impl ToString>) -> Self {
        Self::found(name, outcome.map(|()| String::new()))
    }

    fn found(name: &'static str, outcome: Result<String, impl ToString>) -> Self {
        Self { name, passed: outcome.is_ok(), detail: outcome.unwrap_or_else(|problem| problem.to_string()) }
    }
}

fn build_tools() -> Vec<Check> {
    let search = env::var_os("PATH").unwrap_or_default();
    // An absolute name replaces the folder that it is joined to.
    let present = |file: &str| env::split_paths(&search).any(|folder| folder.join(file).exists());
    let needs = [
        ("mmdebstrap", "mmdebstrap"),
        ("apt", "apt-get"),
        ("dpkg", "dpkg-deb"),
        ("xz-utils", "xz"),
        ("debian-archive-keyring", "/usr/share/keyrings/debian-archive-keyring.gpg"),
    ];
    let check = |(package, file): (&'static str, &str)| {
        let name = Path::new(file).file_name().unwrap_or_default().display();
        let fix = format!("run `sudo apt-get install {package}`, or import an image that was built elsewhere");
        Check::of(package, present(file).then_some(()).ok_or(Unmet::new(format!("{name} is missing"), fix)))
    };
    needs.map(check).into()
}

fn qemu_check(qemu: &Result<Qemu, QemuError>, suits: impl Fn(&Qemu) -> Result<(), QemuError>) -> Check {
    let version = qemu.as_ref().map_err(ToString::to_string).and_then(|qemu| {
        suits(qemu).map_err(|error| error.to_string())?;
        Ok(qemu.version().to_string())
    });
    Check::found("QEMU", version)
}

fn tee_checks(platform: &Platform, qemu: &Result<Qemu, QemuError>, tee: Tee) -> Vec<Check> {
    let mut checks: Vec<_> =
        platform.tee_requirements(tee).into_iter().map(|(name, met)| Check::of(name, met)).collect();
    checks.push(qemu_check(qemu, |qemu| qemu.new_enough_for(tee)));
    checks
}

fn gpu_checks(platform: &Platform, qemu: &Result<Qemu, QemuError>) -> Vec<Check> {
    let groups = platform.path("/sys/kernel/iommu_groups").read_dir().map_or(0, Iterator::count);
    let no_iommu = Unmet::new("the IOMMU is off", "turn it on in the BIOS, and on Intel boot with intel_iommu=on");
    vec![
        Check::found("IOMMU", if groups > 0 { Ok(format!("{groups} groups")) } else { Err(no_iommu) }),
        Check::of("iommufd", platform.check_iommufd()),
        Check::of("KVM", platform.check_kvm()),
        qemu_check(qemu, Qemu::new_enough_for_gpus),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_qemu_is_named_with_its_install_command() {
        let qemu = Qemu::at(Path::new("no-such-qemu"), Platform::this_machine());
        let ability = Ability::new("run", true, vec![qemu_check(&qemu, |_| Ok(()))]);
        assert!(!ability.available);
        assert!(ability.checks[0].detail.contains("apt-get install qemu-system-x86"));
    }
}
