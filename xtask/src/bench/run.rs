//! How long a whole run takes, against the least that its VM could take.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use cloister_attestation::Tee;
use cloister_host::qemu::Qemu;
use cloister_host::vm::Mode;
use cloister_image::{Initrd, LaunchPlan, Shape, Store};

use super::{Row, cache, interleave};

const ROUNDS: usize = 9;
/// Calls reboot(2) and nothing else. QEMU ends when its guest resets.
const TRIVIAL_INIT: &str = ".globl _start
_start: mov $169, %eax; mov $0xfee1dead, %edi; mov $0x28121969, %esi; mov $0x01234567, %edx; syscall
";

pub fn rows(cloister: PathBuf) -> Result<Vec<Row>> {
    let scratch = tempfile::tempdir()?;
    let folder = scratch.path();
    let cache = cache()?;
    let plan = LaunchPlan::new(Store::open(&cache)?.default_image(|_| {})?, Shape::default(), Tee::Snp);
    let mut boot = plan.boot_files()?;
    boot.initrd = folder.join("initrd");
    fs::write(&boot.initrd, Initrd::new(&trivial_init(folder)?).finish())?;
    fs::write(folder.join("policy.toml"), "")?;
    fs::write(folder.join("empty.py"), "")?;

    let mut run = Command::new(cloister);
    run.args([
        "run",
        "--simulate",
        "--policy=policy.toml",
        &format!("--memory={}M", plan.shape.memory_mib),
        "empty.py",
    ]);
    run.current_dir(folder).env("CLOISTER_HOME", folder.join("home")).env("CLOISTER_CACHE", cache);
    let mut bare = Qemu::find()?.command(&plan, &boot, Mode::Simulated)?;
    let (ours, baseline) = interleave(
        ROUNDS,
        || timed(&mut run),
        || {
            let (_ours, link) = UnixStream::pair()?;
            timed(bare.stdin(OwnedFd::from(link)))
        },
    )?;
    Ok(vec![Row {
        name: "cold-run",
        ours,
        baseline,
        baseline_name: "the same VM booting to a trivial init",
        unit: "s",
    }])
}

fn trivial_init(folder: &Path) -> Result<Vec<u8>> {
    fs::write(folder.join("init.s"), TRIVIAL_INIT)?;
    timed(Command::new("cc").args(["-nostdlib", "-static", "-o", "init", "init.s"]).current_dir(folder))?;
    Ok(fs::read(folder.join("init"))?)
}

fn timed(command: &mut Command) -> Result<Duration> {
    let start = Instant::now();
    let output = command.stdout(Stdio::piped()).stderr(Stdio::piped()).output()?;
    ensure!(output.status.success(), "{:?}: {}", command.get_program(), String::from_utf8_lossy(&output.stderr));
    Ok(start.elapsed())
}
