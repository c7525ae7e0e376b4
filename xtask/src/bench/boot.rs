//! From launch to the first words of init, with our firmware and with OVMF. All else is the same.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use cloister_attestation::Tee;
use cloister_host::qemu::Qemu;
use cloister_host::vm::{Mode, Vm};
use cloister_image::{LaunchPlan, Shape, Store};

use super::{Row, cache, interleave};

const OVMF: &str = "/usr/share/ovmf/OVMF.fd";
const ROUNDS: usize = 7;
const PATIENCE: Duration = Duration::from_secs(120);

pub fn rows() -> Result<Vec<Row>> {
    let ovmf = std::env::var_os("CLOISTER_OVMF").map_or(OVMF.into(), PathBuf::from);
    ensure!(ovmf.exists(), "there is no {}; install the ovmf package, or set CLOISTER_OVMF", ovmf.display());
    let image = Store::open(cache()?)?.default_image(|_| {})?;
    let (qemu, plan) = (Qemu::find()?, LaunchPlan::new(image, Shape::default(), Tee::Snp));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let time = |firmware: &Path| runtime.block_on(launch_to_init(&qemu, &plan, firmware));
    let own = plan.image.firmware();
    let (ours, baseline) = interleave(ROUNDS, || time(&own), || time(&ovmf))?;
    let kib = |path: &Path| anyhow::Ok(path.metadata()?.len() as f64 / 1024.0);
    Ok(vec![
        Row { name: "firmware", ours, baseline, baseline_name: "OVMF", unit: "s" },
        Row { name: "firmware-size", ours: kib(&own)?, baseline: kib(&ovmf)?, baseline_name: "OVMF", unit: "KiB" },
    ])
}

async fn launch_to_init(qemu: &Qemu, plan: &LaunchPlan, firmware: &Path) -> Result<Duration> {
    let mut boot = plan.boot_files()?;
    boot.firmware = firmware.into();
    let command = qemu.command(plan, &boot, Mode::Simulated)?;
    let start = Instant::now();
    let (mut vm, _link) = Vm::start(command)?;
    let reached = tokio::time::timeout(PATIENCE, vm.reach("supervisor: ")).await;
    let elapsed = start.elapsed();
    let exit = vm.kill().await.describe("QEMU");
    if !reached.with_context(|| format!("{} did not reach init in time: {exit}", firmware.display()))? {
        bail!("{} did not reach init: {exit}", firmware.display());
    }
    Ok(elapsed)
}
