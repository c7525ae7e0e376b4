//! The `kvm` backend: Cloister's own VMM, which is given open files and can open none.

mod control;
mod order;
mod quotes;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use cloister_attestation::Tee;
use cloister_image::{LaunchPlan, Shape};
use cloister_vmm::control::Order;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use tokio::net::UnixStream;

pub(crate) use self::control::Control;
use crate::vm::{Jail, Mode, Platform, Unmet, Vm, has_users};

pub(crate) struct Kvm {
    device: File,
    /// The VMM, which is part of this program, as a file that nobody can change.
    program: File,
    platform: Platform,
    processor: String,
}

pub(crate) struct Vmm {
    pub process: Vm,
    pub link: UnixStream,
    pub control: Control,
}

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum KvmError {
    #[error("the kvm backend cannot run here: {0}; or use --backend qemu, which can emulate")]
    Unavailable(Unmet),
    #[error("this machine cannot start {0} guests: {1}. To try Cloister without that protection, use --simulate")]
    NoTee(Tee, Unmet),
    #[error("the kvm backend cannot run {0}; use --backend qemu")]
    Unsupported(&'static str),
    #[error(transparent)]
    Image(#[from] cloister_image::Error),
    #[error("cannot start the VMM: {0}")]
    Start(#[from] io::Error),
}

/// Whether it could run a VM under that TEE, or an ordinary one. Opens nothing.
pub(crate) fn check(platform: &Platform, tee: Option<Tee>) -> Result<(), KvmError> {
    let Some(tee) = tee else { return platform.check_kvm().map_err(KvmError::Unavailable) };
    platform.check_tee(tee).map_err(|unmet| KvmError::NoTee(tee, unmet))?;
    if tee == Tee::Tdx && platform.quote_socket().is_none() {
        let fix = "remove `port` from /etc/qgs.conf and restart it";
        return Err(KvmError::Unavailable(Unmet::new("the quote generation service has no Unix socket", fix)));
    }
    Ok(())
}

impl Kvm {
    pub fn open(platform: &Platform) -> Result<Self, KvmError> {
        // Under some hypervisors the device exists, and using it takes the machine down.
        platform.check_kvm().map_err(KvmError::Unavailable)?;
        let program = sealed(cloister_image::VMM.ok_or(KvmError::Unsupported("on this kind of machine"))?)?;
        let device = File::options().read(true).write(true).open(platform.path("/dev/kvm"))?;
        Ok(Self {
            device,
            program,
            platform: platform.clone(),
            processor: platform.cpu("model name").unwrap_or_default(),
        })
    }

    /// What must be the same for a saved VM to run again.
    pub fn kind(&self) -> String {
        format!("the kvm backend on {}", self.processor)
    }

    /// [`Control::settle`] says when it runs.
    pub fn boot(&self, plan: &LaunchPlan, mode: Mode, jail: Jail) -> Result<Vmm, KvmError> {
        if plan.firmware.is_some() || !plan.gpus.is_empty() {
            return Err(KvmError::Unsupported("other firmware, or a GPU"));
        }
        let (tee, boot) = (mode.tee(plan), plan.boot_files()?);
        let order = Order::Boot(order::boot(plan.shape, &boot, tee)?);
        let paths = [plan.image.root(), boot.firmware, boot.kernel, boot.initrd];
        let mut files = paths.iter().map(|path| open(path)).collect::<io::Result<Vec<_>>>()?;
        files.extend(tee.map(|tee| self.helper(tee)).transpose()?);
        self.start(&order, &files, jail)
    }

    /// An empty VM, which waits for [`Vmm::restore`].
    pub fn prepare(&self, Shape { vcpus, memory_mib }: Shape, jail: Jail) -> Result<Vmm, KvmError> {
        self.start(&Order::Prepare { vcpus: vcpus as u8, memory_mib }, &[], jail)
    }

    fn start(&self, order: &Order, files: &[File], mut jail: Jail) -> Result<Vmm, KvmError> {
        let lent = Vec::from_iter([&self.device].into_iter().chain(files).map(AsFd::as_fd));
        let (control, theirs) = Control::start(order, &lent)?;
        let mut command = Command::new(name_of(&self.program));
        command.arg0("cloister-vmm").arg(jail.lend(theirs).to_string()).env_clear().current_dir("/");
        if has_users() {
            jail.drop_root(Vec::new(), matches!(order, Order::Boot(boot) if boot.confidential.is_some()));
        }
        jail.enclose(&mut command);
        let (process, link) = Vm::start(command)?;
        Ok(Vmm { process, link, control })
    }

    fn helper(&self, tee: Tee) -> Result<File, KvmError> {
        check(&self.platform, Some(tee))?;
        Ok(match (tee, self.platform.quote_socket()) {
            (Tee::Tdx, Some(service)) => quotes::relay(self.platform.path(service))?.into(),
            _ => File::options().read(true).write(true).open(self.platform.path("/dev/sev"))?,
        })
    }
}

impl Vmm {
    /// Makes an empty VM a copy of that snapshot. [`Control::settle`] says when it runs.
    pub fn restore(&mut self, plan: &LaunchPlan, snapshot: &File) -> Result<(), KvmError> {
        // Opened again, so that the copy cannot write to it.
        let files = [open(&plan.image.root())?, open(name_of(snapshot).as_ref())?];
        Ok(self.control.send(&Order::Restore, &files.each_ref().map(AsFd::as_fd))?)
    }
}

fn sealed(program: &[u8]) -> io::Result<File> {
    let create = |more| memfd_create("cloister-vmm", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING | more);
    // Before Linux 6.3 there is no such flag, and every such file can be run.
    let mut file = File::from(create(MemfdFlags::EXEC).or_else(|_| create(MemfdFlags::empty()))?);
    file.write_all(program)?;
    fcntl_add_seals(&file, SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL)?;
    Ok(file)
}

fn name_of(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

fn open(path: &Path) -> io::Result<File> {
    File::open(path).map_err(|error| io::Error::other(format!("cannot read {}: {error}", path.display())))
}
