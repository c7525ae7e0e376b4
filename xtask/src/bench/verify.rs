//! Appraisal of real evidence, beside the `sev` and `dcap-qvl` libraries.

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};

use super::Row;

/// The baselines live outside the workspace, so a program there does the measuring.
pub fn rows() -> Result<Vec<Row>> {
    let output = Command::new(env!("CARGO"))
        .args(["run", "--release", "--manifest-path=interop/Cargo.toml", "--target-dir=target", "--bin=bench-verify"])
        .current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(".."))
        .stderr(Stdio::inherit())
        .output()?;
    ensure!(output.status.success(), "the benchmark failed; its baseline needs pkg-config and OpenSSL's headers");
    Ok(serde_json::from_slice(output.stdout.leak())?)
}
