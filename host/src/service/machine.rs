//! Turns a request into a running guest, on whichever backend it names.

use std::fmt::Display;
use std::path::PathBuf;
use std::process::Command;
use std::str::FromStr;

use cloister_attestation::{Measurement, Tee};
use cloister_image::{FileDigest, Image, LaunchPlan, Shape};
use cloister_protocol::host_api::{Backend, Launch};
use tokio::net::UnixStream;

use super::{Config, LaunchError};
use crate::qemu::{Exit, Mode, Qemu, Vm};

pub struct Machine {
    pub backend: Backend,
    pub process: Vm,
    pub link: UnixStream,
    /// What the simulator will report: a measurement of the bytes that the guest was given. `None` on hardware.
    pub simulated: Option<Measurement>,
}

/// Whether this machine could start such a sandbox, before anyone waits for an image to be built.
pub fn check(backend: Backend, tee: Tee, simulate: bool) -> Result<(), LaunchError> {
    match backend {
        Backend::Qemu if simulate => Ok(Qemu::find().map(drop)?),
        Backend::Qemu => Ok(Qemu::find()?.supports(tee)?),
        Backend::Process if simulate => Ok(()),
        Backend::Process => Err(LaunchError::ProcessIsSimulated),
        other => Err(LaunchError::UnknownBackend(other)),
    }
}

/// It blocks, and must be called inside a Tokio runtime.
pub fn start(config: &Config, request: &Launch) -> Result<Machine, LaunchError> {
    if request.simulate && config.simulator.is_none() {
        return Err(LaunchError::NoSimulator);
    }
    let plan = plan(config, request)?;
    let ((process, link), simulated) = match request.backend {
        Backend::Qemu if request.simulate => (Qemu::find()?.launch(&plan, Mode::Simulated)?, Some(plan.measurement()?)),
        Backend::Qemu => (Qemu::find()?.launch(&plan, Mode::Confidential)?, None),
        backend => {
            check(backend, plan.tee, request.simulate)?;
            (Vm::start(in_namespaces(&plan.image)?)?, Some(plan.image.process_measurement(plan.tee)?))
        }
    };
    Ok(Machine { backend: request.backend, process, link, simulated })
}

pub fn describe(backend: Backend, exit: &Exit) -> String {
    match (backend, exit.status) {
        (Backend::Qemu, _) => exit.to_string(),
        _ if !exit.last_words.is_empty() => format!("the supervisor ended: {}", exit.last_words),
        (_, Some(status)) => format!("the supervisor ended with {status}"),
        (_, None) => "the supervisor ended".to_owned(),
    }
}

fn plan(config: &Config, request: &Launch) -> Result<LaunchPlan, LaunchError> {
    let image = config.images.get(parse(&request.image)?).map_err(|_| LaunchError::NoImage(request.image.clone()))?;
    let shape = Shape { vcpus: request.vcpus, memory_mib: request.memory_mib };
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
