//! Commands about firmware.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use cloister_attestation::Tee;
use cloister_host::admit::{self, Finding};
use cloister_image::{FileDigest, FirmwareList};
use serde_json::json;

use crate::interrupt::Interrupt;
use crate::places;

const MAX_FIRMWARE: u64 = 16 << 20;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Manage the firmware that you trust besides an image's own
    #[command(subcommand)]
    Firmware(Action),
}

#[derive(clap::Subcommand)]
pub enum Action {
    /// Check under emulation that a firmware starts only measured code, and if so trust it
    Admit {
        /// A whole firmware image, such as OVMF.fd
        file: PathBuf,
        #[arg(long, value_name = "snp|tdx", default_value = "snp")]
        tee: Tee,
        #[arg(long)]
        json: bool,
    },
    /// Show the firmware that was admitted
    List {
        #[arg(long)]
        json: bool,
    },
}

impl Command {
    pub fn run(self) -> Result<ExitCode> {
        let list = FirmwareList::in_home(places::home()?);
        let entries = list.entries()?;
        match self {
            Self::Firmware(Action::Admit { file, tee, json }) => return admit(&list, &file, tee, json),
            Self::Firmware(Action::List { json: true }) => println!("{}", json!({ "firmware": entries })),
            Self::Firmware(Action::List { json: false }) => {
                entries.iter().for_each(|entry| println!("{}  {}  {}", entry.sha256, entry.tee, entry.note));
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn admit(list: &FirmwareList, file: &Path, tee: Tee, as_json: bool) -> Result<ExitCode> {
    let mut image = Vec::new();
    let read = File::open(file).and_then(|file| file.take(MAX_FIRMWARE + 1).read_to_end(&mut image));
    if read.with_context(|| format!("cannot read {}", file.display()))? as u64 > MAX_FIRMWARE {
        bail!("{} is larger than 16 MiB, so it is no firmware image", file.display());
    }
    eprintln!("Trying {} under emulation; this can take a minute or two", file.display());
    let findings = screen(&image, tee).with_context(|| format!("cannot screen {}", file.display()))?;
    let (digest, admitted) = (FileDigest::of(&image), findings.iter().all(|finding| finding.passed));
    if admitted {
        list.add(digest, tee, &file.file_name().unwrap_or_default().to_string_lossy())?;
    }

    if as_json {
        let check = |finding: &Finding| {
            let status = if finding.passed { "passed" } else { "failed" };
            json!({ "name": finding.trial.name(), "status": status, "detail": finding.trial.requirement() })
        };
        let checks: Vec<_> = findings.iter().map(check).collect();
        println!("{}", json!({ "admitted": admitted, "sha256": digest, "tee": tee, "checks": checks }));
    } else {
        for Finding { trial, passed, .. } in &findings {
            println!("{}  {}", if *passed { "passed" } else { "FAILED" }, trial.requirement());
        }
        if admitted {
            println!("Admitted for {tee}: {digest}, in {}", list.path().display());
            println!("These trials find known mistakes. They do not show that the firmware's author is honest.");
        } else {
            println!("Not admitted. Use the image's own firmware, or build a hardened OVMF with `cargo xtask ovmf`.");
        }
    }
    if admitted && tee == Tee::Tdx {
        eprintln!(
            "Emulation cannot show that a firmware extends the RTMRs. Check that on hardware before you rely on it."
        );
    }
    Ok(if admitted { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// An interruption drops the trials, which ends their VMs and removes their files.
fn screen(image: &[u8], tee: Tee) -> Result<Vec<Finding>> {
    let runtime = tokio::runtime::Runtime::new()?;
    let interrupt = Interrupt::watch(&runtime)?;
    runtime.block_on(async {
        tokio::select! {
            biased;
            () = interrupt.wait() => bail!("interrupted"),
            findings = admit::screen(image, tee) => Ok(findings?),
        }
    })
}
