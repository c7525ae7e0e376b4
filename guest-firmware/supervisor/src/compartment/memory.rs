//! Holds a compartment to its memory, so that it cannot starve the supervisor or the machine.

use std::time::Duration;
use std::{fs, io};

use super::Launch;
use crate::step::Step;

const CGROUP: &str = "/sys/fs/cgroup/compartment";
/// Left for the gateway's buffers and the kernel.
const RESERVE: u64 = 24 << 20;
const PAGE: u64 = 4096;

pub enum MemoryLimit {
    Cgroup,
    /// The `process` backend is given no cgroup, so it looks now and then. A burst can overshoot.
    Watched {
        bytes: u64,
    },
}

impl MemoryLimit {
    pub fn new(launch: &Launch) -> io::Result<Self> {
        let bytes = u64::from(launch.limits.memory_mib) << 20;
        if !launch.in_vm {
            return Ok(Self::Watched { bytes });
        }
        let available = field(&fs::read_to_string("/proc/meminfo")?, "MemAvailable:").unwrap_or_default() << 10;
        fs::create_dir(CGROUP).step("make the compartment's cgroup")?;
        set("memory.max", bytes.min(available.saturating_sub(RESERVE)))?;
        set("memory.oom.group", 1)?;
        set("pids.max", launch.limits.processes.into())?;
        Ok(Self::Cgroup)
    }

    pub fn admit(&self, process: u32) -> io::Result<()> {
        match self {
            Self::Cgroup => set("cgroup.procs", process.into()),
            Self::Watched { .. } => Ok(()),
        }
    }

    /// Returns when it falls to the caller to end the compartment.
    pub async fn exceeded(&self) {
        let Self::Watched { bytes } = self else { return std::future::pending().await };
        while private_bytes_of_others() <= *bytes {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    /// Whether the kernel ended it for want of memory.
    pub fn has_killed(&self) -> bool {
        let events = || fs::read_to_string(format!("{CGROUP}/memory.events")).unwrap_or_default();
        matches!(self, Self::Cgroup) && field(&events(), "oom_kill").is_some_and(|kills| kills > 0)
    }
}

fn set(control: &str, value: u64) -> io::Result<()> {
    fs::write(format!("{CGROUP}/{control}"), value.to_string()).step(format_args!("set the compartment's {control}"))
}

fn field(table: &str, name: &str) -> Option<u64> {
    table.split_whitespace().skip_while(|word| *word != name).nth(1)?.parse().ok()
}

/// Every process in the supervisor's PID namespace, but for the supervisor, is the compartment's.
fn private_bytes_of_others() -> u64 {
    let private_pages = |process: u32| {
        let counts = fs::read_to_string(format!("/proc/{process}/statm")).ok()?;
        let mut counts = counts.split(' ').skip(1).map_while(|count| count.parse::<u64>().ok());
        Some(counts.next()?.saturating_sub(counts.next()?))
    };
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let processes =
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).filter(|process| *process != 1);
    processes.filter_map(private_pages).sum::<u64>() * PAGE
}
