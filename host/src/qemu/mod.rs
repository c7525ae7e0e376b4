//! The `qemu` backend: a q35 machine with one read-only disk, one virtio-serial port, and no network.

mod arguments;
mod gpu;
mod monitor;
pub(crate) mod saved;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{fmt, io};

use cloister_attestation::Tee;
use cloister_image::{BootFiles, LaunchPlan, PciAddress};
use tokio::net::UnixStream;

use self::arguments::{Machine, MemoryFile};
pub(crate) use self::monitor::Monitor;
use crate::vm::{Jail, Mode, Platform, Unmet, Vm, has_users};

const PROGRAM: &str = "qemu-system-x86_64";
const INSTALL: &str = "`sudo apt-get install qemu-system-x86`";

#[derive(Clone, Debug)]
pub struct Qemu {
    program: PathBuf,
    version: Version,
    platform: Platform,
}

#[derive(Clone, Copy)]
pub(crate) enum Source<'a> {
    Boot(Mode),
    /// An ordinary VM whose memory is this file, stopped, and waiting for [`saved`].
    Saved {
        file: &'a File,
        shared: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(u32, u32);

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum QemuError {
    #[error("QEMU is not installed (no {}); install it with {INSTALL}", .0.display())]
    Missing(PathBuf),
    #[error("{} does not answer as QEMU does ({answer}); install QEMU with {INSTALL}", program.display())]
    NotQemu { program: PathBuf, answer: String },
    #[error(
        "{purpose} needs QEMU {needed} or later, and this is {found}; install a newer one with {INSTALL}, from \
         backports if need be, or name one in CLOISTER_QEMU"
    )]
    TooOld { purpose: &'static str, needed: Version, found: Version },
    #[error("this machine cannot start {tee} guests: {unmet}. To try Cloister without that protection, use --simulate")]
    NoTee { tee: Tee, unmet: Unmet },
    #[error("cannot pass GPU {address} through: {unmet}")]
    Gpu { address: PciAddress, unmet: Unmet },
    #[error(transparent)]
    Image(#[from] cloister_image::Error),
    #[error("cannot start QEMU: {0}")]
    Start(io::Error),
}

impl Qemu {
    /// The QEMU that `CLOISTER_QEMU` names, or else the one on the `PATH`.
    pub fn find() -> Result<Self, QemuError> {
        let named = std::env::var_os("CLOISTER_QEMU").filter(|name| !name.is_empty());
        let mut program = PathBuf::from(named.unwrap_or(PROGRAM.into()));
        if program.components().count() > 1 {
            program = std::path::absolute(program).map_err(QemuError::Start)?;
        }
        Self::at(&program, Platform::this_machine())
    }

    /// By a name that holds in any working folder.
    pub(crate) fn program(&self) -> &Path {
        &self.program
    }

    pub fn version(&self) -> Version {
        self.version
    }

    /// Whether this QEMU on this machine could start a confidential guest.
    pub fn supports(&self, tee: Tee) -> Result<(), QemuError> {
        self.platform.check_tee(tee).map_err(|unmet| QemuError::NoTee { tee, unmet })?;
        self.new_enough_for(tee)
    }

    /// Starts a VM and gives the host's end of its link. Must be called inside a Tokio runtime.
    pub fn launch(&self, plan: &LaunchPlan, mode: Mode) -> Result<(Vm, UnixStream), QemuError> {
        Vm::start(self.command(plan, &plan.boot_files()?, mode)?).map_err(QemuError::Start)
    }

    /// The command of [`Qemu::launch`] with boot files of the caller's choice, for baselines and tests of firmware.
    /// Its standard input is the link and must be a socket; its standard output is the serial port.
    pub fn command(&self, plan: &LaunchPlan, boot: &BootFiles, mode: Mode) -> Result<Command, QemuError> {
        self.command_for(Machine {
            shape: plan.shape,
            tee: mode.tee(plan),
            boot,
            root: &plan.image.root(),
            gpus: &plan.gpus,
            memory: None,
        })
    }

    /// Starts a VM for the host service: with a monitor, and with no more than `jail` lets it have.
    pub(crate) fn start(
        &self,
        plan: &LaunchPlan,
        source: Source,
        mut jail: Jail,
    ) -> Result<(Vm, UnixStream, Monitor), QemuError> {
        let (mut boot, mut root) = (plan.boot_files()?, plan.image.root());
        for path in [&mut boot.firmware, &mut boot.kernel, &mut boot.initrd, &mut root] {
            let unreadable = |error| io::Error::other(format!("cannot read {}: {error}", path.display()));
            *path = jail.lend_file(path).map_err(unreadable).map_err(QemuError::Start)?;
        }
        let (tee, memory) = match source {
            Source::Boot(mode) => (mode.tee(plan), None),
            Source::Saved { file, shared } => {
                self.new_enough_for_snapshots()?;
                (None, Some((jail.lend_open(file).map_err(QemuError::Start)?, shared)))
            }
        };
        let memory = memory.as_ref().map(|(path, shared)| MemoryFile { path, shared: *shared });
        let mut command =
            self.command_for(Machine { shape: plan.shape, tee, boot: &boot, root: &root, gpus: &plan.gpus, memory })?;

        let (monitor, theirs) = Monitor::pair().map_err(QemuError::Start)?;
        command.args(["-chardev", &format!("socket,id=monitor,fd={}", jail.lend(theirs))]);
        command.args(["-mon", "monitor,mode=control"]).env_clear().current_dir("/");
        command.envs(["PATH", "LD_LIBRARY_PATH"].into_iter().filter_map(|name| Some((name, std::env::var_os(name)?))));
        if has_users() {
            let groups = self.platform.device_groups(tee, &plan.gpus).map_err(io::Error::other);
            jail.drop_root(groups.map_err(QemuError::Start)?, tee.is_some() || !plan.gpus.is_empty());
        }
        jail.enclose(&mut command);
        Vm::start(command).map(|(vm, link)| (vm, link, monitor)).map_err(QemuError::Start)
    }

    /// What must be the same for a saved VM to run again.
    pub(crate) fn kind(&self) -> String {
        format!("QEMU {} with {}", self.version, if self.platform.check_kvm().is_ok() { "KVM" } else { "emulation" })
    }

    pub(crate) fn new_enough_for_snapshots(&self) -> Result<(), QemuError> {
        // Earlier ones map only a file that they may write to, so one copy could change all the others.
        self.require(Version(8, 2), "a snapshot")
    }

    pub(crate) fn new_enough_for(&self, tee: Tee) -> Result<(), QemuError> {
        match tee {
            Tee::Snp => self.require(Version(9, 1), "SEV-SNP"),
            // 10.1 starts TDX guests, but changes the kernel's header first, so that no prediction holds.
            Tee::Tdx => self.require(Version(10, 2), "TDX"),
        }
    }

    pub(crate) fn new_enough_for_gpus(&self) -> Result<(), QemuError> {
        self.require(Version(9, 0), "passing a GPU through")
    }

    pub(crate) fn at(program: &Path, platform: Platform) -> Result<Self, QemuError> {
        let not_qemu = |answer| QemuError::NotQemu { program: program.into(), answer };
        let answer = match Command::new(program).args(["-accel", "tcg", "-version"]).stdin(Stdio::null()).output() {
            Ok(output) => String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned(),
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Err(QemuError::Missing(program.into())),
            Err(error) => return Err(not_qemu(error.to_string())),
        };
        let first_line = answer.lines().next().unwrap_or("no output");
        let version = Version::parse(first_line).ok_or_else(|| not_qemu(first_line.into()))?;
        let qemu = Self { program: program.into(), version, platform };
        qemu.require(Version(7, 2), "Cloister").map(|()| qemu)
    }

    fn command_for(&self, machine: Machine) -> Result<Command, QemuError> {
        machine.tee.map(|tee| self.supports(tee)).transpose()?;
        for &address in machine.gpus {
            self.new_enough_for_gpus()?;
            gpu::check(&self.platform, address, machine.gpus).map_err(|unmet| QemuError::Gpu { address, unmet })?;
        }
        let mut command = Command::new(&self.program);
        command.args(arguments::all(machine, self)?);
        Ok(command)
    }

    fn require(&self, needed: Version, purpose: &'static str) -> Result<(), QemuError> {
        if self.version >= needed { Ok(()) } else { Err(QemuError::TooOld { purpose, needed, found: self.version }) }
    }
}

impl Version {
    fn parse(banner: &str) -> Option<Self> {
        let mut numbers = banner.strip_prefix("QEMU emulator version ")?.split(['.', ' ']).map(str::parse);
        Some(Self(numbers.next()?.ok()?, numbers.next()?.ok()?))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}
