//! Decides where a job runs, and predicts what that sandbox must prove.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, ensure};
use cloister_attestation::{Fingerprint, Policy, Tee};
use cloister_client::{Host, Placement};
use cloister_host::service;
use cloister_image::{FileDigest, FirmwareList, LaunchPlan, Shape};
use cloister_policies::Origin;
use cloister_protocol::host_api::{Backend, Launch};
use cloister_verifier::Expectation;

use super::Sandbox;
use crate::host::ChildHost;
use crate::{launch, places};

/// `origins` are the private addresses that a host of our own may dial.
pub fn arrange(
    options: &Sandbox,
    image: &str,
    memory_mib: u32,
    origins: &[Origin],
    home: &Path,
) -> anyhow::Result<(Option<ChildHost>, Placement)> {
    let (site, planned) = (remote_site(options)?, plan(options, image, memory_mib, home)?);
    let site = site.map_or_else(|| own_site(host_options(options, origins), home), Ok)?;
    let placement = site.place(options, planned)?;
    Ok((site.child, placement))
}

/// A host, and the roots of its simulator that need no pin.
pub struct Site {
    pub child: Option<ChildHost>,
    pub url: String,
    pub token: String,
    roots: BTreeMap<Tee, Fingerprint>,
}

impl Site {
    pub fn place(
        &self,
        options: &Sandbox,
        (launch, mut expectation): (Launch, Expectation),
    ) -> anyhow::Result<Placement> {
        expectation.simulator_roots.extend(self.roots.get(&launch.tee.parse()?));
        let mut placement = Placement::new(Host::new(&self.url, &self.token)?, launch, expectation);
        placement.patience = Duration::from_secs(options.patience);
        Ok(placement)
    }
}

pub fn plan(options: &Sandbox, image: &str, memory_mib: u32, home: &Path) -> anyhow::Result<(Launch, Expectation)> {
    let tee = match options.host {
        Some(_) => options.tee.unwrap_or(Tee::Snp),
        None => tee_of_this_machine(options)?,
    };
    plan_for(tee, options, image, memory_mib, home)
}

pub fn plan_for(
    tee: Tee,
    options: &Sandbox,
    image: &str,
    memory_mib: u32,
    home: &Path,
) -> anyhow::Result<(Launch, Expectation)> {
    let shape = Shape { vcpus: options.vcpus, memory_mib };
    shape.check()?;
    let in_vm = options.backend != Backend::Process;
    ensure!(
        in_vm || (options.firmware.is_none() && options.gpu.is_empty()),
        "--firmware and --gpu need a VM; use --backend qemu"
    );
    let appraisal = options.appraisal.as_deref().map(appraisal_policy).transpose()?.unwrap_or_default();

    let mut plan = LaunchPlan::new(launch::find_image(image)?, shape, tee);
    plan.firmware.clone_from(&options.firmware);
    let measurement =
        if in_vm { plan.predict(&FirmwareList::in_home(home))? } else { plan.image.predict_process(tee)? };
    let mut expectation = Expectation::new(measurement);
    expectation.policy = appraisal;
    expectation.simulator_roots.clone_from(&options.simulator_root);

    let launch = Launch {
        image: plan.image.digest().to_string(),
        backend: options.backend,
        tee: tee.to_string(),
        simulate: options.simulate,
        vcpus: shape.vcpus,
        memory_mib: shape.memory_mib,
        firmware: plan.firmware.map(fs::read).transpose()?.map(|bytes| FileDigest::of(&bytes).to_string()),
        gpus: options.gpu.iter().map(ToString::to_string).collect(),
    };
    Ok((launch, expectation))
}

/// `arguments` are those of `cloister host serve`.
pub fn own_site(arguments: Vec<OsString>, home: &Path) -> anyhow::Result<Site> {
    let (child, listening) = ChildHost::start(home, &places::cache()?, &arguments)?;
    let (url, token) = (listening.url, listening.token.unwrap_or_default());
    Ok(Site { child: Some(child), url, token, roots: listening.simulator_roots.into_iter().collect() })
}

/// Also finds out early what this machine lacks, before an image is built for nothing.
fn tee_of_this_machine(options: &Sandbox) -> anyhow::Result<Tee> {
    let check = |tee| service::check(options.backend, tee, options.simulate).map(|()| tee);
    Ok(match options.tee {
        Some(tee) => check(tee)?,
        None => check(Tee::Snp).or_else(|no_snp| check(Tee::Tdx).map_err(|_| no_snp))?,
    })
}

pub fn remote_site(options: &Sandbox) -> anyhow::Result<Option<Site>> {
    let Some(url) = options.host.clone() else { return Ok(None) };
    ensure!(
        !options.simulate || !options.simulator_root.is_empty(),
        "another host's simulator has a root of its own; pin it with --simulator-root, from the line that the host prints"
    );
    let token = env::var("CLOISTER_HOST_TOKEN").ok();
    let token = token.context("--host needs that host's token in CLOISTER_HOST_TOKEN; ask its operator")?;
    Host::new(&url, &token)?;
    Ok(Some(Site { child: None, url, token, roots: BTreeMap::new() }))
}

/// Those of the parties, of the servers from which their tokens are bought, and of the peers' DID documents.
pub fn origins(policy: &cloister_policies::Policy) -> Vec<Origin> {
    let parties = policy.parties().values();
    let for_secrets = parties.clone().flat_map(|party| party.secrets.keys()).flat_map(|name| policy.uses_of(name));
    let urls = parties.map(|party| &party.url).chain(for_secrets.map(|placed| placed.url));
    urls.map(|url| url.origin().clone()).chain(policy.peers().values().filter_map(|peer| peer.home())).collect()
}

/// The run's own host offers just what the run names.
pub fn host_options(options: &Sandbox, origins: &[Origin]) -> Vec<OsString> {
    let allowed = origins.iter().map(|origin| format!("--allow={}:{}", origin.host(), origin.port()).into());
    let gpus = options.gpu.iter().map(|gpu| format!("--gpu={gpu}").into());
    let firmware = options.firmware.iter().flat_map(|path| ["--firmware".into(), path.into()]);
    allowed.chain(gpus).chain(firmware).chain(options.simulate.then(|| "--simulate".into())).collect()
}

pub fn appraisal_policy(path: &Path) -> anyhow::Result<Policy> {
    let read = || anyhow::Ok(Policy::from_toml(fs::read(path)?)?);
    read().with_context(|| format!("cannot use the appraisal policy {}", path.display()))
}
