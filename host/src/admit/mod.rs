//! Screens a firmware, under emulation, for the known ways in which a host can make it run unmeasured code.
//!
//! This finds honest mistakes. A firmware that is written to deceive can tell that it is emulated.

mod probe;
mod trial;

use std::io;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use cloister_attestation::Tee;
use cloister_attestation::measure::{Firmware, MeasureError, SnpGuest};
use tokio::process::{Child, Command};
use tokio::time::{Instant, timeout_at};

use self::probe::Probe;
pub use self::trial::Trial;
use crate::qemu::{Qemu, QemuError};

/// For the matching launch. OVMF needs a few seconds.
const PATIENCE: Duration = Duration::from_secs(120);
/// Many a firmware refuses by hanging. It is watched this many times as long as the matching launch took, and then
/// for as long as a boot menu might wait.
const SLOWDOWN: u32 = 3;
const MENU: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    pub trial: Trial,
    pub passed: bool,
}

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum AdmitError {
    #[error(transparent)]
    Firmware(#[from] MeasureError),
    #[error(transparent)]
    Qemu(#[from] QemuError),
    #[error("cannot prepare the trials in the temporary folder: {0}")]
    Files(io::Error),
    #[error("QEMU did not finish the trial `{trial}`, so nothing is known: {message}")]
    Inconclusive { trial: &'static str, message: String },
}

/// Runs every trial for this TEE. If the matching launch does not start, that is the only finding.
pub async fn screen(image: &[u8], tee: Tee) -> Result<Vec<Finding>, AdmitError> {
    let firmware = Firmware::parse(image)?;
    match tee {
        Tee::Snp => firmware.snp_digest(&SnpGuest::qemu(1), None)?,
        Tee::Tdx => firmware.mrtd()?,
    };
    let qemu = Qemu::find()?;
    let folder = tempfile::tempdir().map_err(AdmitError::Files)?;
    trial::write_files(folder.path(), image).map_err(AdmitError::Files)?;
    let start = |trial| Run::start(&qemu, trial, firmware.hash_table_address().ok(), folder.path());

    // All run at once, so that the matching launch shows how long a boot takes under the same load.
    let began = Instant::now();
    let runs = Trial::spoiled(&firmware, tee).into_iter().map(start).collect::<Result<Vec<_>, _>>()?;
    let mut findings = vec![start(Trial::Matching)?.finish(began + PATIENCE).await?];
    let deadline = began + SLOWDOWN * began.elapsed() + MENU;
    if findings[0].passed {
        for run in runs {
            findings.push(run.finish(deadline).await?);
        }
    }
    Ok(findings)
}

struct Run {
    trial: Trial,
    qemu: Child,
}

impl Run {
    fn start(qemu: &Qemu, trial: Trial, hash_table: Option<u64>, folder: &Path) -> Result<Self, AdmitError> {
        let mut command = Command::new(qemu.program());
        command.args(trial.arguments(hash_table)).current_dir(folder).env("TMPDIR", folder).kill_on_drop(true);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
        Ok(Self { trial, qemu: command.spawn().map_err(QemuError::Start)? })
    }

    async fn finish(self, deadline: Instant) -> Result<Finding, AdmitError> {
        let Self { trial, qemu } = self;
        let inconclusive = |message| AdmitError::Inconclusive { trial: trial.name(), message };
        let Ok(output) = timeout_at(deadline, qemu.wait_with_output()).await else {
            return Ok(Finding { trial, passed: trial.passed_by(None) });
        };
        let output = output.map_err(|error| inconclusive(error.to_string()))?;
        let complaints = String::from_utf8_lossy(&output.stderr);
        let started = output.status.code().and_then(Probe::from_exit_status);
        // QEMU also exits with success when it is told to by a signal.
        if started.is_none() && (!output.status.success() || complaints.contains("terminating on signal")) {
            return Err(inconclusive(complaints.lines().last().map_or(output.status.to_string(), Into::into)));
        }
        Ok(Finding { trial, passed: trial.passed_by(started) })
    }
}
