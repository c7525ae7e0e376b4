//! `cloister selftest`: one blank sandbox, launched as for a run, and all that can be learnt from it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::SystemTime;

use anyhow::{Context, Result, anyhow};
use cloister_attestation::{
    Assurance, Authenticator, Check, Evidence, Expected, Measurement, Rejection, Roots, Status,
};
use cloister_client::Placement;
use cloister_host::doctor::{self, Ability};
use cloister_identity::{Blob, SigningKey, channel};
use cloister_protocol::host_api::Launch;
use cloister_verifier::collateral::Collateral;
use serde::Serialize;

use super::{Sandbox, placement};
use crate::evidence::Sources;
use crate::interrupt::{INTERRUPTED, Interrupt};
use crate::places;

#[derive(clap::Args)]
#[command(after_help = "Exit status: 0 passed, 1 failed, 2 wrong usage.")]
pub struct Arguments {
    /// Where to write all that was found, for a bug report
    #[arg(long, value_name = "FILE", default_value = "cloister-selftest.json")]
    report: PathBuf,
    #[arg(long, value_name = "SIZE", default_value = "512M", value_parser = crate::values::mebibytes)]
    memory: u32,
    #[command(flatten)]
    sandbox: Sandbox,
    #[command(flatten)]
    sources: Sources,
}

/// Filled in as far as the test gets.
#[derive(Default, Serialize)]
struct Report {
    passed: bool,
    failure: Option<String>,
    assurance: Option<Assurance>,
    cloister: &'static str,
    machine: BTreeMap<&'static str, String>,
    abilities: Vec<Ability>,
    launch: Option<Launch>,
    /// The host's account of the sandbox, with the last stage of its boot.
    boot: Option<String>,
    predicted: Option<Measurement>,
    /// As the evidence states it, genuine or not.
    reported: Option<Measurement>,
    notices: Vec<String>,
    checks: Vec<Check>,
    /// `cloister verify` reads this list as it is.
    evidence: Vec<Blob>,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let collateral = Collateral::new(arguments.sources.settings()?);
    let runtime = tokio::runtime::Runtime::new()?;
    let interrupt = Interrupt::watch(&runtime)?;
    let mut report = Report {
        cloister: env!("CARGO_PKG_VERSION"),
        machine: doctor::describe(),
        abilities: doctor::examine(),
        ..Report::default()
    };
    let outcome = runtime.block_on(async {
        tokio::select! {
            outcome = report.fill(arguments, &collateral) => outcome,
            () = interrupt.clone().wait() => Err(anyhow!("interrupted")),
        }
    });
    report.passed = outcome.is_ok();
    report.failure = outcome.err().map(|error| crate::with_causes(&error));
    report.print();
    report.save(&arguments.report)?;
    Ok(ExitCode::from(if interrupt.has_come() { INTERRUPTED } else { u8::from(!report.passed) }))
}

impl Report {
    async fn fill(&mut self, arguments: &Arguments, collateral: &Collateral) -> Result<()> {
        let (_own_host, placement) =
            placement::arrange(&arguments.sandbox, arguments.sandbox.image(), arguments.memory, &[], &places::home()?)?;
        let Placement { host, launch, expectation, patience, .. } = &placement;
        (self.launch, self.predicted) = (Some(launch.clone()), Some(expectation.measurement));
        eprintln!("Launching a blank sandbox");
        let silent = || format!("there was no evidence within {} seconds", patience.as_secs());
        let id = tokio::time::timeout(*patience, host.launch(launch)).await.with_context(silent)??;
        let offer = async { anyhow::Ok(channel::connect(host.connect(&id).await?, &SigningKey::generate()).await?) };
        let offer = tokio::time::timeout(*patience, offer).await;
        self.boot = tokio::time::timeout(*patience, host.destroy(&id)).await.ok().and_then(Result::ok);
        let offer = offer.with_context(silent)?.context("the sandbox gave no evidence")?;

        let now = SystemTime::now().into();
        let completed = collateral.complete(offer.evidence().iter().map(|part| part.0.clone()).collect(), now).await;
        self.notices = completed.problems.iter().map(ToString::to_string).collect();
        self.evidence = completed.parts.into_iter().map(Blob).collect();
        let expected = Expected { report_data: offer.binding().report_data().0, measurement: expectation.measurement };
        let mut judge = || -> Result<(), Rejection> {
            let evidence = Evidence::from_parts(&self.evidence)?;
            self.reported = evidence.alleged_measurement();
            let roots = expectation.simulator_roots.iter().copied().fold(Roots::vendors(), Roots::with_simulated);
            let genuine = Authenticator::new().authenticate(&evidence, &roots, now)?;
            (self.assurance, self.checks) = (Some(genuine.assurance()), genuine.checks().into());
            self.checks.extend_from_slice(expectation.policy.appraise(&genuine, &expected)?.checks());
            Ok(())
        };
        Ok(judge().inspect_err(|rejection| self.checks.extend_from_slice(rejection.checks()))?)
    }

    fn print(&self) {
        let reported = self.reported.map(values).unwrap_or_default();
        for (name, predicted) in self.predicted.map(values).unwrap_or_default() {
            let reported = reported.iter().find(|(other, _)| *other == name).and_then(|(_, value)| *value);
            let verdict = match (predicted, reported) {
                (_, None) => "not reported",
                (None, _) => "not predicted",
                _ if predicted == reported => "matches",
                _ => "DIFFERS",
            };
            let [predicted, reported] = [predicted, reported].map(|value| value.map_or("-".into(), hex::encode));
            println!("{name}: {verdict}\n  predicted  {predicted}\n  reported   {reported}");
        }
        self.boot.iter().for_each(|boot| println!("Boot: {boot}"));
        for check in self.checks.iter().filter(|check| check.status == Status::NotChecked) {
            println!("Not checked: {}", check.detail);
        }
        self.notices.iter().for_each(|notice| println!("Note: {notice}"));
        match (&self.failure, self.assurance) {
            (Some(failure), _) => println!("FAILED: {failure}"),
            (None, Some(Assurance::Hardware)) => println!("Passed on hardware."),
            (None, _) => println!("Passed on SIMULATED hardware, which says nothing of this machine's own."),
        }
    }

    fn save(&self, path: &Path) -> Result<()> {
        let text = serde_json::to_string_pretty(self)? + "\n";
        std::fs::write(path, text)
            .with_context(|| format!("cannot write {}; name another --report", path.display()))?;
        eprintln!("Wrote {}, for a bug report. It holds no keys, but evidence names the chip.", path.display());
        Ok(())
    }
}

fn values(measurement: Measurement) -> Vec<(&'static str, Option<[u8; 48]>)> {
    match measurement {
        Measurement::Snp(digest) => vec![("Launch digest", Some(digest))],
        Measurement::Tdx { mrtd, rtmrs } => [("MRTD", Some(mrtd))]
            .into_iter()
            .chain(["RTMR0", "RTMR1", "RTMR2", "RTMR3"].into_iter().zip(rtmrs))
            .collect(),
    }
}
