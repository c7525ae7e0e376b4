//! The `kvm` backend against QEMU with KVM, on the same image. Needs root, for KVM's trace points, and no other VM.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use cloister_client::sandboxes::Pause;
use rustix::time::{ClockId, clock_gettime};

use super::Dev;
use crate::bench::workshop::Workshop;
use crate::bench::{Row, cache, median_of};
use crate::lab;

const ROUNDS: usize = 3;
const FORKS: usize = 3;
/// KVM loads the guest's floating-point state each time that a VMM runs a vCPU.
const ENTRY: &str = "kvm_fpu";
const DEVICE_ACCESSES: [&str; 3] = ["kvm_mmio", "kvm_fast_mmio", "kvm_pio"];
const MEMORY_MIB: u64 = 256;
const ROWS: [(&str, &str); 6] = [
    ("boot", "ms"),
    ("fork", "ms"),
    ("fork-vmm", "ms"),
    ("fork-attested", "ms"),
    ("memory", "MB"),
    ("memory-vmm", "MB"),
];

/// What was seen of each row.
type Samples = [Vec<f64>; ROWS.len()];

/// Runs this whole benchmark again in the lab.
pub fn in_the_lab(cloister: &Path, json: bool) -> Result<()> {
    // The lab has no network to build an image with.
    cloister_image::Store::open(cache()?)?.default_image(|_| {})?;
    eprintln!("This machine has no VMX or SVM, so these figures come from EMULATION");
    let mut command =
        vec![std::env::current_exe()?.into(), "bench".into(), "vmm".into(), "--binary".into(), cloister.into()];
    command.extend(json.then(|| OsString::from("--json")));
    ensure!(lab::execute(&command, 2)? == 0, "the benchmark failed in the lab");
    Ok(())
}

pub fn rows(cloister: PathBuf) -> Result<Vec<Row>> {
    let (shop, trace) = (Workshop::new(cloister)?, Trace::open()?);
    let memory = format!("--memory={MEMORY_MIB}M");
    let start = |backend| Dev::start(&shop, backend, &["--pool=0", &memory, "--patience=10m", "--backend", backend]);
    let mut sides = [(start("kvm")?, Samples::default()), (start("qemu")?, Samples::default())];
    for round in 0..=ROUNDS {
        eprintln!("Round {round} of {ROUNDS}");
        for (dev, samples) in &mut sides {
            // The first round only warms up.
            let mut unused = Samples::default();
            measure(dev, &trace, if round == 0 { &mut unused } else { samples })?;
        }
    }
    let [ours, baseline] = sides.map(|(_, samples)| samples.map(median_of));
    let row = |((name, unit), (ours, baseline))| Row { name, ours, baseline, baseline_name: "QEMU with KVM", unit };
    Ok(ROWS.into_iter().zip(ours.into_iter().zip(baseline)).map(row).collect())
}

fn measure(dev: &Dev, trace: &Trace, samples: &mut Samples) -> Result<()> {
    let [boot, fork, fork_of_vmm, attested, memory, memory_of_vmm] = samples;
    let since = |start: Instant| start.elapsed().as_secs_f64() * 1e3;
    let start = Instant::now();
    let id = dev.create()?;
    dev.run(&id, &["true"])?;
    boot.push(since(start));

    dev.pause(&id, Pause::Long)?;
    let snapshot = dev.runtime.block_on(dev.host.snapshots())?.pop().context("the host has no snapshot")?.id;
    for _ in 0..FORKS {
        let asked = trace.restart()?;
        let copy = dev.runtime.block_on(dev.host.restore(&snapshot))?;
        // Long enough for the guest to take its seed and make its key. Looking sooner would slow it.
        std::thread::sleep(Duration::from_secs(1));
        let (thread, time) = trace.first(&DEVICE_ACCESSES)?;
        fork.push((time - asked) * 1e3);
        fork_of_vmm.push((trace.first(&[ENTRY])?.1 - asked) * 1e3);
        let (all, guests) = anonymous_megabytes(thread)?;
        memory.push(all);
        memory_of_vmm.push(all - guests);
        dev.runtime.block_on(dev.host.destroy(&copy))?;
    }
    trace.set("tracing_on", "0")?;

    let start = Instant::now();
    ensure!(dev.resume(&id)?.processes_survive == Some(true), "its memory was not restored");
    dev.run(&id, &["true"])?;
    attested.push(since(start));
    dev.kill(&id)
}

/// The pages that no other process could share, and those of them that are in the guest's RAM.
fn anonymous_megabytes(thread: u32) -> Result<(f64, f64)> {
    let mappings = fs::read_to_string(format!("/proc/{thread}/smaps"))?;
    let column = |name: &str| -> Result<Vec<u64>> {
        let values = mappings.lines().filter_map(|line| line.strip_prefix(name));
        values.map(|kibibytes| Ok(kibibytes.trim_end_matches("kB").trim().parse::<u64>()? << 10)).collect()
    };
    let anonymous = column("Anonymous:")?;
    let ram =
        column("Size:")?.iter().position(|size| *size == MEMORY_MIB << 20).context("no mapping is the guest's")?;
    Ok((anonymous.iter().sum::<u64>() as f64 / 1e6, anonymous[ram] as f64 / 1e6))
}

/// The kernel's own record of guests' accesses to devices, so that both VMMs are timed alike.
struct Trace(PathBuf);

impl Trace {
    fn open() -> Result<Self> {
        let folder = PathBuf::from(format!("/sys/kernel/tracing/instances/cloister-{}", std::process::id()));
        fs::create_dir(&folder).context("cannot trace KVM; run this as root")?;
        let trace = Self(folder);
        [("tracing_on", "0"), ("trace_clock", "mono"), ("options/overwrite", "0")]
            .into_iter()
            .try_for_each(|(name, value)| trace.set(name, value))?;
        for event in DEVICE_ACCESSES.into_iter().chain([ENTRY]) {
            trace.set(&format!("events/kvm/{event}/enable"), "1")?;
        }
        Ok(trace)
    }

    /// Gives the time, in seconds.
    fn restart(&self) -> Result<f64> {
        self.set("trace", "").and_then(|()| self.set("tracing_on", "1"))?;
        Ok(Duration::try_from(clock_gettime(ClockId::Monotonic))?.as_secs_f64())
    }

    /// The thread and the time of the first such event, from a line such as `name-123 [001] ..... 45.678901: kvm_mmio: …`.
    fn first(&self, events: &[&str]) -> Result<(u32, f64)> {
        let lines = fs::read_to_string(self.0.join("trace"))?;
        let line = lines.lines().find(|line| events.iter().any(|event| line.contains(&format!(" {event}: "))));
        let line = line.with_context(|| format!("the trace has none of {events:?}"))?;
        let (task, rest) = line.split_once(" [").context("the trace has no CPU")?;
        let (thread, time) =
            (task.trim().rsplit('-').next(), rest.split(':').next().and_then(|it| it.rsplit(' ').next()));
        Ok((thread.unwrap_or_default().parse()?, time.unwrap_or_default().parse()?))
    }

    fn set(&self, name: &str, value: &str) -> Result<()> {
        fs::write(self.0.join(name), value).with_context(|| format!("cannot set the trace's {name}"))
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}
