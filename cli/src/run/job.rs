//! Turns the command line into a job.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use cloister_client::{Item, Job, read_policy};
use cloister_policies::{Parameters, SecretName, Tag};
use cloister_protocol::owner::{Limits, Place};

use super::{Arguments, Given, code};

pub const A_YEAR: u64 = 365 * 86_400;
pub const USUAL_MEMORY_MIB: u32 = 512;

pub fn read(arguments: &Arguments, home: &Path, serves: bool) -> anyhow::Result<Job> {
    read_as(arguments, home, serves, |_| {})
}

/// `prepare` has its say before the job is checked.
pub fn read_as(arguments: &Arguments, home: &Path, serves: bool, prepare: fn(&mut Job)) -> anyhow::Result<Job> {
    ensure!(
        !serves || arguments.workspace.is_none(),
        "a server's conversations would share a --workspace; use `cloister run`"
    );
    let project = arguments.project()?;
    let policy = arguments.policy.as_ref().or(project.map(|project| &project.policy));
    let policy =
        policy.context("name a policy with --policy FILE, or write one for a folder with `cloister init DIR`")?;
    let policy = read_policy(policy)?.policy;
    let memory = arguments.memory.or(project.and_then(|project| project.memory)).unwrap_or(USUAL_MEMORY_MIB);
    let limits = Limits::new(memory, arguments.timeout.unwrap_or(if serves { A_YEAR } else { 3600 }));
    let room = u64::from(limits.disk_mib) << 20;
    let (mut program, script_arguments) = code::program(arguments, project, home, room)?;
    let workspace = code::workspace(arguments, project, (home, room), &mut program)?;
    let mut job = Job::new(policy, program, limits);
    job.data.extend(workspace);
    if let Some(project) = project {
        job.environment.clone_from(&project.env);
        project.secrets.iter().try_for_each(|name| job.add_secret(name.clone()))?;
    }
    (job.arguments, job.serves) = (script_arguments, serves);
    job.credentials =
        arguments.door.credential.as_deref().map(crate::credential::read_chain).transpose()?.unwrap_or_default();
    prepare(&mut job);
    arguments.given.add_to(job)
}

impl Given {
    pub(super) fn add_to(&self, mut job: Job) -> anyhow::Result<Job> {
        for (options, place) in [(&self.input, Place::Input), (&self.vault, Place::Vault)] {
            for option in options {
                let (tag, path) = tagged(option)?;
                job.data.push(Item::read(&path, tag, place, u64::from(job.limits.disk_mib) << 20)?);
            }
        }
        for name in job.program.leave_out_copies(&job.data.iter().map(|item| &item.bytes[..]).collect::<Vec<_>>()) {
            eprintln!("cloister: {name} is left out of the code, where it would carry no tag");
        }
        let (environment, parameters) = variables(&self.env, &self.param)?;
        job.environment.extend(environment);
        job.parameters.extend(parameters);
        for name in &self.secret {
            job.add_secret(name.clone())?;
        }
        job.check()?;
        Ok(job)
    }
}

/// Those of `--env` and of `--param`.
pub fn variables(env: &[String], param: &[String]) -> anyhow::Result<(BTreeMap<String, String>, Parameters)> {
    let (mut environment, mut parameters) = (BTreeMap::new(), Parameters::new());
    for setting in env {
        let (name, value) = match setting.split_once('=') {
            Some((name, value)) => (name, value.to_owned()),
            None => (
                setting.as_str(),
                env::var(setting)
                    .map_err(|_| anyhow!("--env {setting}: that variable is not set to text; export it first"))?,
            ),
        };
        ensure!(!name.is_empty(), "--env needs a name before the =");
        environment.insert(name.to_owned(), value);
    }
    for setting in param {
        let (name, value) = setting.split_once('=').with_context(|| format!("write --param {setting}=VALUE"))?;
        parameters.insert(name.parse()?, value.to_owned());
    }
    Ok((environment, parameters))
}

pub fn tagged(option: &Path) -> anyhow::Result<(Tag, PathBuf)> {
    let split = option.to_str().and_then(|text| text.split_once('=')).filter(|(tag, _)| !tag.contains(['/', '\\']));
    let Some((tag, path)) = split else { return Ok((Tag::task_input(), option.to_owned())) };
    ensure!(
        !option.exists(),
        "{0} is a file, but also reads as TAG=FILE; write ./{0} to mean the file",
        option.display()
    );
    // A shell expands ~ only at the start of a word.
    let in_home = path.strip_prefix("~/").and_then(|rest| Some(env::home_dir()?.join(rest)));
    Ok((tag.parse()?, in_home.unwrap_or_else(|| path.into())))
}

/// Clap's own message would repeat the value of a mistaken `--secret NAME=VALUE`.
#[derive(Clone)]
pub struct SecretNameParser;

impl clap::builder::TypedValueParser for SecretNameParser {
    type Value = SecretName;

    fn parse_ref(&self, _: &clap::Command, _: Option<&clap::Arg>, text: &OsStr) -> Result<SecretName, clap::Error> {
        let message = "a secret takes only the name of an environment variable; export the value under that name\n";
        let name = text.to_str().and_then(|text| text.parse().ok());
        name.ok_or_else(|| clap::Error::raw(clap::error::ErrorKind::InvalidValue, message))
    }
}
