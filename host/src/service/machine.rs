//! Turns a request, or a saved VM, into a running guest, on whichever backend it names.

use std::collections::HashMap;
use std::fmt::Display;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::Command;
use std::str::FromStr;
use std::sync::{Arc, LazyLock, Mutex, OnceLock};
use std::time::Duration;

use cloister_attestation::{Measurement, Tee};
use cloister_image::{FileDigest, Image, ImageDigest, LaunchPlan, Part, Shape};
use cloister_protocol::host_api::{Backend, Code, Launch};

use super::cgroup::Group;
use super::link::Link;
use super::monitor::Monitor;
use super::spare::{Empty, Spare};
use super::{Config, HEAD_START, LaunchError, Refusal, blocking, lock};
use crate::kvm::{self, Kvm, KvmError, Vmm};
use crate::qemu::{Qemu, QemuError, Source, saved};
use crate::vm::{Exit, Jail, Mode, Platform, Vm};

pub struct Launcher {
    config: Arc<Config>,
    /// Asking QEMU for its version takes a good part of a restore.
    qemu: OnceLock<Qemu>,
    kvm: OnceLock<Kvm>,
    spare: Spare,
    /// Hashing the root takes longer than all the rest of a `process` sandbox's start.
    measured: Mutex<HashMap<(ImageDigest, Tee), (Stamps, Measurement)>>,
}

pub struct Machine {
    pub launch: Launch,
    pub process: Vm,
    pub link: Link,
    /// `None` for the `process` backend.
    pub monitor: Option<Monitor>,
    /// What the simulator will report: a measurement of the bytes that the guest was given. `None` on hardware.
    pub simulated: Option<Measurement>,
    pub group: Option<Group>,
}

/// An ordinary VM whose guest was dormant.
pub struct Saved {
    pub file: File,
    pub launch: Launch,
    pub measurement: Measurement,
    pub vmm: String,
}

/// The inode and the time of its last change, for each file of an image.
type Stamps = [Option<(u64, i64, i64)>; Part::ALL.len()];

/// Whether this machine could start such a sandbox, before anyone waits for an image to be built.
pub fn check(backend: Backend, tee: Tee, simulate: bool) -> Result<(), LaunchError> {
    match backend {
        Backend::Auto => check(automatic(simulate), tee, simulate),
        Backend::Kvm => Ok(kvm::check(&Platform::this_machine(), (!simulate).then_some(tee))?),
        Backend::Qemu if simulate => Ok(Qemu::find().map(drop)?),
        Backend::Qemu => Ok(Qemu::find()?.supports(tee)?),
        Backend::Process if simulate => Ok(()),
        Backend::Process => Err(LaunchError::ProcessIsSimulated),
        other => Err(LaunchError::UnknownBackend(other)),
    }
}

fn backend_of(launch: &Launch) -> Backend {
    match launch.backend {
        Backend::Auto => automatic(launch.simulate && launch.firmware.is_none() && launch.gpus.is_empty()),
        named => named,
    }
}

/// `auto` means the `kvm` backend for an ordinary VM with our firmware, where that can run, and else QEMU.
fn automatic(is_ordinary: bool) -> Backend {
    static HAS_KVM: LazyLock<bool> = LazyLock::new(|| Platform::this_machine().check_kvm().is_ok());
    if is_ordinary && *HAS_KVM { Backend::Kvm } else { Backend::Qemu }
}

impl Launcher {
    pub fn new(config: Arc<Config>) -> Self {
        Self {
            config,
            qemu: OnceLock::new(),
            kvm: OnceLock::new(),
            spare: Spare::default(),
            measured: Mutex::default(),
        }
    }

    pub fn config(&self) -> &Arc<Config> {
        &self.config
    }

    /// Whether it could be started, as far as that can be told without trying.
    pub async fn check(self: &Arc<Self>, launch: &Launch) -> Result<(), Refusal> {
        let (this, launch) = (self.clone(), launch.clone());
        Ok(blocking(move || check(backend_of(&launch), plan(&this.config, &launch)?.tee, launch.simulate)).await?)
    }

    pub async fn check_savable(self: &Arc<Self>, launch: &Launch) -> Result<(), Refusal> {
        let (what, instead) = match backend_of(launch) {
            Backend::Qemu | Backend::Kvm if !launch.simulate => ("a confidential VM", "pause it instead"),
            Backend::Qemu if !launch.gpus.is_empty() => ("a VM with a GPU", "pause it instead"),
            Backend::Kvm => return Ok(()),
            Backend::Qemu => {
                let this = self.clone();
                let new_enough = blocking(move || this.qemu()?.new_enough_for_snapshots()).await;
                return new_enough.map_err(|error| Refusal::new(Code::NoSnapshots, error));
            }
            _ => ("a sandbox that is no VM", "pause it, or use --backend qemu"),
        };
        Err(Refusal::new(Code::NoSnapshots, format!("the host cannot save the memory of {what}; {instead}")))
    }

    pub async fn boot(self: &Arc<Self>, launch: &Launch) -> Result<Machine, Refusal> {
        let (this, launch) = (self.clone(), launch.clone());
        Ok(blocking(move || this.start(launch, None)).await?)
    }

    /// The copy is awake, and has a seed of its own.
    pub async fn restore(self: &Arc<Self>, from: &Arc<Saved>) -> Result<Machine, Refusal> {
        let mut machine = self.over(from, false).await?;
        let restore = async {
            match &mut machine.monitor {
                Some(Monitor::Qemu(monitor)) => {
                    saved::load(monitor, &from.file, from.launch.memory_mib).await?;
                    machine.link.wake().await
                }
                // The seed waits in the link, so the guest has it as soon as it runs.
                Some(Monitor::Kvm(control)) => {
                    self.keep_spare(&from.launch, HEAD_START);
                    machine.link.wake().await.and(control.settle().await)
                }
                None => Err(std::io::ErrorKind::Unsupported.into()),
            }
        };
        match restore.await {
            Ok(()) => Ok(machine),
            Err(cause) => {
                Err(Refusal::cannot("restore the snapshot")(format!("{cause} ({})", machine.discard().await)))
            }
        }
    }

    /// Saves the VM behind `source` in an empty file, and leaves it paused.
    pub async fn save(
        self: &Arc<Self>,
        source: &mut Monitor,
        launch: &Launch,
        measurement: Measurement,
        file: File,
    ) -> Result<Saved, Refusal> {
        let lent = file.try_clone().map_err(Refusal::cannot("make the snapshot's file"))?;
        let source = match source {
            Monitor::Qemu(source) => source,
            Monitor::Kvm(control) => {
                self.keep_spare(launch, Duration::ZERO);
                control.save(lent, launch.memory_mib).await.map_err(Refusal::cannot("save the VM"))?;
                return Ok(Saved {
                    file,
                    launch: launch.clone(),
                    measurement,
                    vmm: self.kvm().map_err(LaunchError::from)?.kind(),
                });
            }
        };
        saved::prepare(&file, launch.memory_mib).map_err(Refusal::cannot("make the snapshot's file"))?;
        let vmm = self.qemu().map_err(LaunchError::from)?.kind();
        let made = Saved { file, launch: launch.clone(), measurement, vmm: vmm.clone() };
        let mut second =
            self.over(&Arc::new(Saved { file: lent, launch: launch.clone(), measurement, vmm }), true).await?;
        let devices = match &mut second.monitor {
            Some(Monitor::Qemu(monitor)) => saved::transfer(source, monitor).await,
            _ => Err(std::io::ErrorKind::Unsupported.into()),
        };
        let exit = second.discard().await;
        let finished = devices.and_then(|devices| saved::finish(&made.file, launch.memory_mib, &devices));
        finished.map(|()| made).map_err(|cause| Refusal::cannot("save the VM")(format!("{cause} ({exit})")))
    }

    pub async fn stop(&self) {
        self.spare.replace(None).await;
    }

    /// If this fails, so does the next restore, which can say why.
    fn keep_spare(self: &Arc<Self>, launch: &Launch, after: Duration) {
        let (this, shape) = (self.clone(), shape_of(launch));
        tokio::spawn(async move {
            tokio::time::sleep(after).await;
            if !this.spare.fits(shape) {
                let maker = this.clone();
                this.spare.replace(blocking(move || maker.empty(shape)).await.ok()).await;
            }
        });
    }

    /// A VMM whose memory is that file.
    async fn over(self: &Arc<Self>, saved: &Arc<Saved>, shared: bool) -> Result<Machine, Refusal> {
        let (this, saved) = (self.clone(), saved.clone());
        Ok(blocking(move || this.start(saved.launch.clone(), Some((&saved, shared)))).await?)
    }

    fn start(&self, launch: Launch, from: Option<(&Saved, bool)>) -> Result<Machine, LaunchError> {
        let plan = plan(&self.config, &launch)?;
        let mode = if launch.simulate { Mode::Simulated } else { Mode::Confidential };
        let same_vmm = |now: String| match from {
            Some((saved, _)) if saved.vmm != now => Err(LaunchError::OtherVmm { then: saved.vmm.clone(), now }),
            _ => Ok(()),
        };
        let (process, link, monitor, group) = match backend_of(&launch) {
            Backend::Qemu => {
                let (qemu, (jail, group)) = (self.qemu()?, self.jail(plan.shape)?);
                same_vmm(qemu.kind())?;
                let saved = from.map(|(saved, shared)| Source::Saved { file: &saved.file, shared });
                let (process, link, monitor) = qemu.start(&plan, saved.unwrap_or(Source::Boot(mode)), jail)?;
                (process, link, Some(Monitor::Qemu(monitor)), group)
            }
            Backend::Kvm => {
                same_vmm(self.kvm()?.kind())?;
                let (Vmm { process, link, control }, group) = match from {
                    Some((saved, _)) => self.copy_on_kvm(&plan, &saved.file)?,
                    None => {
                        let (jail, group) = self.jail(plan.shape)?;
                        (self.kvm()?.boot(&plan, mode, jail)?, group)
                    }
                };
                (process, link, Some(Monitor::Kvm(control)), group)
            }
            other => {
                check(other, plan.tee, launch.simulate)?;
                let (mut command, (jail, group)) = (in_namespaces(&plan.image)?, self.jail(plan.shape)?);
                jail.enclose(&mut command);
                let (process, link) = Vm::start(command).map_err(LaunchError::Process)?;
                (process, link, None, group)
            }
        };
        let simulated = match from {
            Some((saved, _)) => Some(saved.measurement),
            None if monitor.is_none() => Some(self.process_measurement(&plan)?),
            None => launch.simulate.then(|| plan.measurement()).transpose()?,
        };
        Ok(Machine { launch, process, link: Link::new(link), monitor, simulated, group })
    }

    fn copy_on_kvm(&self, plan: &LaunchPlan, snapshot: &File) -> Result<(Vmm, Option<Group>), LaunchError> {
        let restore = |Empty { mut vmm, group, .. }| vmm.restore(plan, snapshot).map(|()| (vmm, group));
        // The spare may have been killed while it waited.
        match self.spare.take(plan.shape).map(restore) {
            Some(Ok(copy)) => Ok(copy),
            _ => Ok(restore(self.empty(plan.shape)?)?),
        }
    }

    fn empty(&self, shape: Shape) -> Result<Empty, LaunchError> {
        let (jail, group) = self.jail(shape)?;
        Ok(Empty { shape, vmm: self.kvm()?.prepare(shape, jail)?, group })
    }

    fn jail(&self, shape: Shape) -> Result<(Jail, Option<Group>), LaunchError> {
        let limits = self.config.cgroups.as_ref().map(|cgroups| cgroups.make(shape));
        let (group, members) = limits.transpose().map_err(LaunchError::Cgroup)?.unzip();
        Ok((Jail::new(members), group))
    }

    fn qemu(&self) -> Result<&Qemu, QemuError> {
        match self.qemu.get() {
            Some(qemu) => Ok(qemu),
            None => Qemu::find().map(|found| self.qemu.get_or_init(|| found)),
        }
    }

    fn kvm(&self) -> Result<&Kvm, KvmError> {
        match self.kvm.get() {
            Some(kvm) => Ok(kvm),
            None => Kvm::open(&Platform::this_machine()).map(|opened| self.kvm.get_or_init(|| opened)),
        }
    }

    fn process_measurement(&self, LaunchPlan { image, tee, .. }: &LaunchPlan) -> Result<Measurement, LaunchError> {
        let stamp = |part| image.path(part).metadata().ok().map(|file| (file.ino(), file.ctime(), file.ctime_nsec()));
        let (key, stamps, mut measured) = ((image.digest(), *tee), Part::ALL.map(stamp), lock(&self.measured));
        if let Some((_, measurement)) = measured.get(&key).filter(|(then, _)| *then == stamps) {
            return Ok(*measurement);
        }
        let measurement = image.process_measurement(*tee)?;
        measured.insert(key, (stamps, measurement));
        Ok(measurement)
    }
}

impl Machine {
    /// Gives the VMM's last words.
    async fn discard(mut self) -> String {
        let exit = self.process.kill().await;
        if exit.last_words.is_empty() { "the VMM gave no reason".to_owned() } else { exit.last_words }
    }
}

pub fn describe(launch: &Launch, exit: &Exit) -> String {
    match (backend_of(launch), exit.status) {
        (Backend::Kvm, _) => exit.describe("the VMM"),
        (Backend::Qemu, _) => exit.describe("QEMU"),
        _ if !exit.last_words.is_empty() => format!("the supervisor ended: {}", exit.last_words),
        (_, Some(status)) => format!("the supervisor ended with {status}"),
        (_, None) => "the supervisor ended".to_owned(),
    }
}

fn shape_of(launch: &Launch) -> Shape {
    Shape { vcpus: launch.vcpus, memory_mib: launch.memory_mib }
}

fn plan(config: &Config, request: &Launch) -> Result<LaunchPlan, LaunchError> {
    if request.simulate && config.simulator.is_none() {
        return Err(LaunchError::NoSimulator);
    }
    let image = config.images.get(parse(&request.image)?).map_err(|_| LaunchError::NoImage(request.image.clone()))?;
    let shape = shape_of(request);
    shape.check()?;
    let mut plan = LaunchPlan::new(image, shape, parse(&request.tee)?);
    plan.firmware = request.firmware.as_deref().map(|digest| offered_firmware(config, parse(digest)?)).transpose()?;
    for address in &request.gpus {
        let gpu = parse(address)?;
        if !config.gpus.contains(&gpu) {
            return Err(LaunchError::NotOffered(format!("the GPU {gpu}"), "gpu"));
        }
        plan.gpus.push(gpu);
    }
    Ok(plan)
}

/// Owners name firmware by its hash, never by a path on the host.
fn offered_firmware(config: &Config, digest: FileDigest) -> Result<PathBuf, LaunchError> {
    let found =
        config.firmware.iter().find(|path| std::fs::read(path).is_ok_and(|bytes| FileDigest::of(&bytes) == digest));
    found.cloned().ok_or_else(|| LaunchError::NotOffered(format!("the firmware {digest}"), "firmware"))
}

/// The `process` backend: the supervisor makes its own namespaces.
fn in_namespaces(image: &Image) -> Result<Command, LaunchError> {
    let mut command = Command::new(image.supervisor());
    command.arg("--namespaces").arg(image.unpacked_root()?).env_clear();
    Ok(command)
}

fn parse<T: FromStr<Err: Display>>(text: &str) -> Result<T, LaunchError> {
    text.parse().map_err(|error| LaunchError::Malformed(format!("{text:?}: {error}")))
}
