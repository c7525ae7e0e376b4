//! What an auditor accepts, and the reading of a bundle under that.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use cloister_attestation::parse_settings;
use cloister_ledger::audit::{Auditor, Finding, Report, Strictness, Trust};
use cloister_ledger::bundle::MAX_LINE;
use indicatif::ProgressBar;

#[derive(clap::Args)]
pub struct Terms {
    /// Pin the verifier's DID, the measurements and an earlier checkpoint
    #[arg(long, value_name = "FILE")]
    trust: Option<PathBuf>,
    /// Judge each run's evidence under this appraisal policy too [default: refuse VMs whose memory others could read]
    #[arg(long, value_name = "FILE")]
    appraisal: Option<PathBuf>,
    /// Accept runs on simulated hardware
    #[arg(long)]
    simulate: bool,
}

impl Terms {
    pub fn trust(&self) -> Result<Option<Trust>> {
        self.trust.as_deref().map(read_trust).transpose()
    }

    pub fn audit(
        &self,
        bundle: File,
        trust: Option<Trust>,
        prepare: impl FnOnce(Auditor) -> Auditor,
    ) -> Result<Result<Report, Finding>> {
        let progress = ProgressBar::new(bundle.metadata()?.len()).with_finish(indicatif::ProgressFinish::AndClear);
        let mut reader = BufReader::new(progress.wrap_read(bundle));
        let mut next_line = || {
            let mut line = Vec::new();
            let read = reader.by_ref().take(MAX_LINE as u64 + 1).read_until(b'\n', &mut line);
            read.map(|_| line).context("cannot read the bundle")
        };
        let strictness = match &self.appraisal {
            Some(path) => Strictness::Own(crate::run::appraisal_policy(path)?.into()),
            None => Strictness::PrivateMemory,
        };
        let mut state = Auditor::new(&next_line()?, trust, self.simulate).map(|it| prepare(it.demanding(strictness)));
        while let Ok(auditor) = state {
            match next_line()? {
                line if line.is_empty() => return Ok(auditor.finish()),
                line => state = auditor.line(&line),
            }
        }
        Ok(state.and_then(Auditor::finish))
    }
}

pub fn read_trust(path: &Path) -> Result<Trust> {
    let read = || anyhow::Ok(parse_settings(&std::fs::read(path)?)?);
    read().with_context(|| format!("cannot use the trust file {}", path.display()))
}
