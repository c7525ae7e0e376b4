//! `cloister release`.

use std::process::ExitCode;

use anyhow::{Result, ensure};
use cloister_attestation::Tee;
use cloister_identity::{Signed, keyfile};
use cloister_policies::Name;
use cloister_protocol::series::Release;

use super::{Arguments, job, placement};
use crate::owner::key_file;
use crate::places;
use crate::values::print_json;

#[derive(clap::Args)]
#[command(mut_arg("words", |words| words.required(false)))]
pub struct ReleaseArguments {
    /// The application's name across its versions
    #[arg(long, value_name = "NAME")]
    series: Name,
    #[arg(long, value_name = "N")]
    version: u32,
    /// Retire every lower version, for good
    #[arg(long, value_name = "N", default_value_t = 0)]
    minimum: u32,
    /// Sign the workload of `cloister dev` with this policy and folder, which has no command
    #[arg(long)]
    sandboxes: bool,
    #[command(flatten)]
    run: Arguments,
}

/// It starts nothing and asks no verifier, so it runs in a build pipeline.
pub fn run(
    ReleaseArguments { series, version, minimum, sandboxes, run: arguments }: ReleaseArguments,
) -> Result<ExitCode> {
    ensure!(minimum <= version, "--minimum cannot be above --version");
    let (home, options) = (places::home()?, &arguments.sandbox);
    let job = match sandboxes {
        true => cloister_client::Job::for_orders(
            arguments.policy.as_deref(),
            arguments.words.first().map(AsRef::as_ref),
            &home,
            arguments.memory.unwrap_or(job::USUAL_MEMORY_MIB),
        )?,
        false => job::read(&arguments, &home, false)?,
    };
    let (_, expectation) = placement::plan_for(
        options.tee.unwrap_or(Tee::Snp),
        options,
        &arguments.image()?,
        job.limits.memory_mib,
        &home,
    )?;
    let (workload, image) = (job.workload().digest(), expectation.measurement.to_string());
    eprintln!(
        "cloister: {series} {version} is the workload {workload} on {image:.20}…; add it with `cloister series publish`"
    );
    let release = Release { series, version, minimum, workload, images: vec![image] };
    print_json(&Signed::new(release, &keyfile::signing_key(&key_file(&home))?)).map(|()| ExitCode::SUCCESS)
}
