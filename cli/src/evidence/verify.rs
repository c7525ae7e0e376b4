//! `cloister verify`.

use std::io::{self, Write};
use std::num::NonZero;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::SystemTime;

use anyhow::{Context, Result, anyhow, ensure};
use cloister_attestation::{
    Authenticator, Evidence, Fingerprint, MAX_POLICY_BYTES, Measurement, Policy, Rejection, Roots, Tee, Timestamp,
};
use cloister_verifier::collateral::Collateral;
use indicatif::{ProgressBar, ProgressStyle};
use tokio::runtime::Runtime;

use super::cases::{Cases, Part, Unreadable};
use super::collateral::Sources;
use super::html;
use super::verdict::{Outcome, Verdict};
use crate::files::{read, shown, write};
use crate::interrupt::runtime;
use crate::places;

#[derive(clap::Args)]
#[command(after_help = "Exit status: 0 accepted, 1 refused, 2 unreadable input or wrong usage.")]
pub struct Arguments {
    /// Files in any order and encoding, `-` for standard input, or folders, of which each is one case
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Judge as of this time instead of now
    #[arg(long, value_name = "RFC3339")]
    at: Option<Timestamp>,
    /// An appraisal policy, in place of the strict default
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Ask only whether the hardware signed the evidence, and apply no policy
    #[arg(long, conflicts_with_all = ["policy", "measurement", "report_data"])]
    authenticity_only: bool,
    /// The expected launch measurement: snp:DIGEST or tdx:MRTD:RTMR0:RTMR1:RTMR2:RTMR3
    #[arg(long, value_name = "VALUE")]
    measurement: Option<Measurement>,
    /// The expected report data or nonce, up to 64 bytes; zeros fill the rest
    #[arg(long, value_name = "HEX", value_parser = report_data)]
    report_data: Option<[u8; 64]>,
    /// Also trust this installation's simulator. It gives no protection from the host
    #[arg(long)]
    simulate: bool,
    /// Trust this simulator's root in place of this installation's
    #[arg(long, value_name = "FINGERPRINT", requires = "simulate")]
    simulator_root: Vec<Fingerprint>,
    /// Treat all folders as one collection, such as a VM and its GPUs
    #[arg(long)]
    together: bool,
    /// Fetch nothing; use only the files given and the cache
    #[arg(long)]
    offline: bool,
    /// Print JSON, one line for each case
    #[arg(long)]
    json: bool,
    /// Also write a self-contained report
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[command(flatten)]
    sources: Sources,
}

struct Judge<'a> {
    arguments: &'a Arguments,
    at: Timestamp,
    roots: Roots,
    policy: Option<Policy>,
    authenticator: Authenticator,
    collateral: Collateral,
    runtime: Runtime,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let mut settings = arguments.sources.settings()?;
    // An auditor judges the files at hand, and asks the vendor only for what they lack.
    (settings.offline, settings.second_source) = (arguments.offline, false);
    let judge = Judge {
        arguments: &arguments,
        at: arguments.at.unwrap_or_else(|| SystemTime::now().into()),
        roots: roots(&arguments)?,
        policy: (!arguments.authenticity_only).then(|| policy(&arguments)).transpose()?,
        authenticator: Authenticator::new(),
        collateral: Collateral::new(settings),
        runtime: runtime()?,
    };
    let verdicts = judge.all(&Cases::find(&arguments.paths, arguments.together)?);
    match print(&verdicts, arguments.json) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => return Err(error.into()),
        _ => {}
    }
    if let Some(path) = &arguments.html {
        let policy = judge.policy.as_ref().map(Policy::to_toml);
        write(path, html::report(&verdicts, policy.as_deref(), &judge.options_to_repeat()).as_bytes())?;
    }
    Ok(ExitCode::from(verdicts.iter().map(|verdict| verdict.outcome).max().unwrap_or(Outcome::Unreadable) as u8))
}

impl Judge<'_> {
    /// One verdict for each case, in order, made on every core.
    fn all(&self, cases: &Cases) -> Vec<Verdict> {
        let progress = if cases.count() > 1 { ProgressBar::new(cases.count() as u64) } else { ProgressBar::hidden() };
        if let Ok(style) = ProgressStyle::with_template("verifying {wide_bar} {pos}/{len}, {eta} left") {
            progress.set_style(style);
        }
        let verdicts: Vec<_> = (0..cases.count()).map(|_| OnceLock::new()).collect();
        let next = AtomicUsize::new(0);
        let work = || {
            loop {
                let case = next.fetch_add(1, Ordering::Relaxed);
                let Some(place) = verdicts.get(case) else { break };
                place.get_or_init(|| self.one(cases, case));
                progress.inc(1);
                if progress.is_hidden() && case % 1000 == 999 {
                    eprintln!("cloister: {} of {} cases", case + 1, cases.count());
                }
            }
        };
        thread::scope(|scope| {
            for _ in 1..thread::available_parallelism().map_or(1, NonZero::get).min(cases.count()) {
                scope.spawn(work);
            }
            work();
        });
        progress.finish_and_clear();
        verdicts.into_iter().filter_map(OnceLock::into_inner).collect()
    }

    fn one(&self, cases: &Cases, case: usize) -> Verdict {
        let mut verdict = Verdict {
            path: cases.name(case),
            genuine: false,
            accepted: false,
            assurance: None,
            reason: None,
            message: None,
            at: self.at,
            root: None,
            claims: None,
            checks: Vec::new(),
            notices: Vec::new(),
            outcome: Outcome::Unreadable,
            parts: Vec::new(),
        };
        let loaded = match cases.load(case) {
            Ok(loaded) => loaded,
            Err(Unreadable { code, message }) => {
                return Verdict { reason: Some(code), message: Some(message), ..verdict };
            }
        };
        let (names, parts): (Vec<_>, _) = loaded.parts.into_iter().map(|part| (part.name, part.bytes)).unzip();
        let completed = self.runtime.block_on(self.collateral.complete(parts, self.at));
        verdict.notices.extend(loaded.ignored);
        verdict.notices.extend(completed.problems.iter().map(ToString::to_string));
        verdict.outcome = match self.decide(&completed.parts, &mut verdict) {
            Ok(()) => Outcome::Passed,
            Err(rejection) => {
                verdict.checks.extend_from_slice(rejection.checks());
                (verdict.reason, verdict.message) = (Some(rejection.code()), Some(rejection.to_string()));
                if rejection.reason().is_unreadable() { Outcome::Unreadable } else { Outcome::Refused }
            }
        };
        if self.arguments.html.is_some() {
            let names = names.into_iter().chain(std::iter::repeat("from the vendor's service or its cache".into()));
            verdict.parts = names.zip(completed.parts).map(|(name, bytes)| Part { name, bytes }).collect();
        }
        verdict
    }

    fn decide(&self, parts: &[Vec<u8>], verdict: &mut Verdict) -> Result<(), Rejection> {
        let genuine = self.authenticator.authenticate(&Evidence::from_parts(parts)?, &self.roots, self.at)?;
        verdict.genuine = true;
        verdict.assurance = Some(genuine.assurance());
        verdict.root = Some(genuine.root());
        verdict.claims = Some(genuine.claims().clone());
        verdict.checks = genuine.checks().into();
        if let Some(policy) = &self.policy {
            let Arguments { report_data, measurement, .. } = self.arguments;
            verdict.checks.extend(policy.review(&genuine, report_data.as_ref(), measurement.as_ref())?);
            verdict.accepted = true;
        }
        Ok(())
    }

    fn options_to_repeat(&self) -> String {
        let Arguments { measurement, report_data, simulate, .. } = self.arguments;
        let mut options = vec![format!("--offline --at {}", self.at)];
        options.push(if self.policy.is_some() { "--policy POLICY" } else { "--authenticity-only" }.into());
        options.extend(measurement.map(|measurement| format!("--measurement {measurement}")));
        options.extend(report_data.map(|data| format!("--report-data {}", hex::encode(data))));
        options.extend(simulate.then(|| "--simulate".into()));
        options.extend(self.roots.simulated().iter().map(|root| format!("--simulator-root {root}")));
        options.join(" ")
    }
}

fn print(verdicts: &[Verdict], json: bool) -> io::Result<()> {
    let mut out = io::stdout().lock();
    for verdict in verdicts {
        let about = if verdicts.len() > 1 { format!("{}: ", verdict.path) } else { String::new() };
        if verdicts.len() == 1 {
            verdict.notices.iter().for_each(|notice| eprintln!("cloister: note: {notice}"));
        }
        if verdict.outcome == Outcome::Unreadable {
            verdict.message.iter().for_each(|message| eprintln!("cloister: {about}{message}"));
        }
        match (json, verdicts.len()) {
            (true, _) => writeln!(out, "{}", serde_json::to_string(verdict)?)?,
            (false, 1) if verdict.outcome == Outcome::Unreadable => {}
            (false, 1) => verdict.print(&mut out)?,
            (false, _) => writeln!(out, "{about}{}", verdict.headline())?,
        }
    }
    if verdicts.len() > 1 {
        let count = |outcome| verdicts.iter().filter(|verdict| verdict.outcome == outcome).count();
        let [passed, refused, unreadable] = [Outcome::Passed, Outcome::Refused, Outcome::Unreadable].map(count);
        eprintln!("cloister: {passed} passed, {refused} refused, {unreadable} unreadable");
    }
    Ok(())
}

fn roots(arguments: &Arguments) -> Result<Roots> {
    let mut simulated = arguments.simulator_root.clone();
    if arguments.simulate && simulated.is_empty() {
        let own = cloister_host::service::simulator(&places::home()?)?;
        simulated.extend([Tee::Snp, Tee::Tdx].map(|tee| own.root(tee)));
    }
    Ok(simulated.into_iter().fold(Roots::vendors(), Roots::with_simulated))
}

fn policy(arguments: &Arguments) -> Result<Policy> {
    let Some(path) = &arguments.policy else { return Ok(Policy::default()) };
    let source = read(path, MAX_POLICY_BYTES)?;
    // A failed copy must not turn a list of hosts into no list.
    ensure!(!source.trim_ascii().is_empty(), "{} is empty; leave out --policy for the default policy", shown(path));
    Policy::from_toml(source).with_context(|| shown(path))
}

fn report_data(text: &str) -> Result<[u8; 64]> {
    let bytes = hex::decode(text.trim().trim_start_matches("0x")).map_err(|_| anyhow!("it is not hex"))?;
    ensure!((1..=64).contains(&bytes.len()), "it has {} bytes, and may have 1 to 64", bytes.len());
    let mut data = [0; 64];
    data[..bytes.len()].copy_from_slice(&bytes);
    Ok(data)
}
