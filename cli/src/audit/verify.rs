//! `cloister audit verify`.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, anyhow};
use cloister_ledger::audit::{Auditor, Finding, Report, Trust};
use cloister_ledger::bundle::MAX_LINE;
use cloister_policies::source;
use indicatif::ProgressBar;
use serde_json::json;

use super::{print, replace};
use crate::UNUSABLE;

#[derive(clap::Args)]
pub struct Arguments {
    file: PathBuf,
    /// Pin the verifier's DID, the measurements and an earlier checkpoint
    #[arg(long, value_name = "FILE")]
    trust: Option<PathBuf>,
    /// If the bundle is accepted, write a trust file that the next one must continue
    #[arg(long, value_name = "FILE")]
    save_trust: Option<PathBuf>,
    /// Accept runs on simulated hardware
    #[arg(long)]
    simulate: bool,
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    let read_trust = |path: &Path| trust(path).with_context(|| format!("cannot use the trust file {}", path.display()));
    let trust = arguments.trust.as_deref().map(read_trust).transpose()?;
    let audited = audit(&arguments.file, trust, arguments.simulate);
    match audited.with_context(|| format!("cannot read {}", arguments.file.display()))? {
        Ok(report) => {
            if let Some(path) = &arguments.save_trust {
                replace(path, |file| Ok(file.write_all(toml::to_string_pretty(&report.trust())?.as_bytes())?))?;
            }
            if arguments.json {
                let mut object = serde_json::to_value(&report)?;
                (object["accepted"], object["reason"]) = (true.into(), json!(null));
                writeln!(io::stdout(), "{object}")?;
            } else {
                print::report(&mut io::stdout().lock(), &report)?;
            }
            Ok(ExitCode::SUCCESS)
        }
        Err(finding) => {
            let Finding { line, fault, .. } = &finding;
            if arguments.json {
                let detail = fault.to_string();
                println!(
                    "{}",
                    json!({ "accepted": false, "anchored": false, "reason": fault.code(), "line": line, "detail": detail })
                );
            } else if fault.is_unreadable() {
                eprintln!("cloister: {}, {finding}", arguments.file.display());
            } else {
                println!("Refused: {finding}");
            }
            Ok(ExitCode::from(if fault.is_unreadable() { UNUSABLE } else { 1 }))
        }
    }
}

fn audit(path: &Path, trust: Option<Trust>, simulate: bool) -> io::Result<Result<Report, Finding>> {
    let file = File::open(path)?;
    let progress = ProgressBar::new(file.metadata()?.len()).with_finish(indicatif::ProgressFinish::AndClear);
    let mut reader = BufReader::new(progress.wrap_read(file));
    let mut next_line = || {
        let mut line = Vec::new();
        reader.by_ref().take(MAX_LINE as u64 + 1).read_until(b'\n', &mut line).map(|_| line)
    };
    let mut state = Auditor::new(&next_line()?, trust, simulate);
    while let Ok(auditor) = state {
        match next_line()? {
            line if line.is_empty() => return Ok(auditor.finish()),
            line => state = auditor.line(&line),
        }
    }
    Ok(state.and_then(Auditor::finish))
}

fn trust(path: &Path) -> anyhow::Result<Trust> {
    let text =
        source::decode(&std::fs::read(path)?).map_err(|line| anyhow!("line {line} is not UTF-8; save it as UTF-8"))?;
    Ok(toml::from_str(&text)?)
}
