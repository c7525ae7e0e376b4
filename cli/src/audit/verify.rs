//! `cloister audit verify`.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use cloister_attestation::{Evidence, MAX_EVIDENCE_BYTES};
use cloister_ledger::audit::{Auditor, Finding, Report};
use serde::Serialize;
use serde_json::json;

use super::terms::Terms;
use super::{html, print};
use crate::UNUSABLE;
use crate::files::Readers;
use crate::files::read;
use crate::files::replace;

#[derive(clap::Args)]
pub struct Arguments {
    file: PathBuf,
    #[command(flatten)]
    terms: Terms,
    /// If the bundle is accepted, write a trust file that the next one must continue
    #[arg(long, value_name = "FILE")]
    save_trust: Option<PathBuf>,
    /// Say which run this raw SEV-SNP report or TDX quote belongs to. If none, the exit status is 1
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// If the bundle is accepted, write what it shows as one HTML page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Accepted<'a> {
    accepted: bool,
    reason: (),
    #[serde(flatten)]
    report: &'a Report,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    let cannot_read = || format!("cannot read {}", arguments.file.display());
    let bundle = File::open(&arguments.file).with_context(cannot_read)?;
    let raw = arguments.report.as_deref().map(raw_report).transpose()?;
    let traces = raw.is_some();
    match arguments.terms.audit(bundle, arguments.terms.trust()?, |it| raw.into_iter().fold(it, Auditor::tracing))? {
        Ok(report) => {
            if let Some(path) = &arguments.save_trust {
                replace(path, Readers::ThisUser, |file| {
                    Ok(file.write_all(toml::to_string_pretty(&report.trust())?.as_bytes())?)
                })?;
            }
            if let Some(path) = &arguments.html {
                replace(path, Readers::ThisUser, |file| Ok(html::report(file, &report, traces)?))?;
            }
            if arguments.json {
                let mut out = BufWriter::new(io::stdout().lock());
                serde_json::to_writer(&mut out, &Accepted { accepted: true, reason: (), report: &report })?;
                writeln!(out).and_then(|()| out.flush())?;
            } else {
                let mut out = BufWriter::new(io::stdout().lock());
                print::report(&mut out, &report)?;
                traces.then(|| writeln!(out, "{}", print::traced(&report))).transpose()?;
                out.flush()?;
            }
            Ok(if traces && report.traced.is_none() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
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

fn raw_report(path: &Path) -> anyhow::Result<Evidence> {
    let evidence = Evidence::from_parts(&[read(path, MAX_EVIDENCE_BYTES)?]);
    let evidence = evidence.with_context(|| format!("cannot use {}", path.display()))?;
    ensure!(evidence.tee().is_some(), "{} holds no SEV-SNP report or TDX quote", path.display());
    Ok(evidence)
}
