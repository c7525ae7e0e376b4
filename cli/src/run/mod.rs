//! `cloister run`.

mod code;
pub mod dev;
mod door;
mod job;
pub mod mcp;
mod placement;
pub mod profile;
pub mod project;
mod rehearsal;
pub mod release;
pub mod selftest;
pub mod serve;
mod terminal;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::OnceLock;

use cloister_attestation::{Fingerprint, Tee};
use cloister_client::{Job, Observer, Owner, Placement};
use cloister_image::PciAddress;
use cloister_policies::{Name, Origin, SecretName};
use cloister_protocol::host_api::Backend;
use cloister_protocol::owner::{Ending, Outcome};

pub use self::job::{SecretNameParser, tagged, variables};
pub use self::placement::appraisal_policy;
use self::project::Project;
pub use self::rehearsal::Rehearsal;
use self::terminal::Terminal;
use crate::evidence::Sources;
use crate::host::ChildHost;
use crate::interrupt::{INTERRUPTED, Interrupt};
use crate::owner::VerifierOptions;
use crate::{approvals, places};
pub use cloister_client::read_policy;

/// Cloister failed, refused to start, or withheld the output.
pub const FAILED: u8 = 125;
const TIMED_OUT: u8 = 124;
const KILLED: u8 = 137;

#[derive(clap::Args)]
pub struct Arguments {
    /// Names the parties, and which tags may go to which [default: that of the folder's cloister.toml]
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    #[command(flatten)]
    given: Given,
    /// Put a copy of this tree at /work/workspace, and get the agent's changes back as a patch. It starts with the tag
    #[arg(long, value_name = "[TAG=]DIR")]
    workspace: Option<PathBuf>,
    /// Where the files under /output come back to. None there is ever replaced
    #[arg(long, value_name = "DIR", default_value = "output")]
    output: PathBuf,
    /// The sandbox's memory, such as 256M or 2G. Half of it can hold files [default: 512M]
    #[arg(long, value_name = "SIZE", value_parser = crate::values::mebibytes)]
    memory: Option<u32>,
    /// Stop the agent after this long, such as 90s, 10m or 2h [default: 1h, or a year for a server]
    #[arg(long, value_name = "TIME", value_parser = crate::values::seconds)]
    timeout: Option<u64>,
    /// Run nothing, and print the digest of this policy and code, for a stored secret's rule
    #[arg(long)]
    print_workload: bool,
    #[command(flatten)]
    sandbox: Sandbox,
    #[command(flatten)]
    door: door::Options,
    #[command(flatten)]
    verifier: VerifierOptions,
    /// A script and its arguments, or a folder, `--` and a command, or a folder with a cloister.toml
    #[arg(value_name = "SCRIPT", required = true, trailing_var_arg = true)]
    words: Vec<String>,
    #[command(flatten)]
    sources: Sources,
    /// Read once, so that an edit cannot mix two versions of it.
    #[arg(skip)]
    project: OnceLock<Option<Project>>,
}

#[derive(clap::Args)]
struct Given {
    /// Put a file at /input/<name>. The agent starts with its tag, task.input by default
    #[arg(long, value_name = "[TAG=]FILE")]
    input: Vec<PathBuf>,
    /// Keep a file back until the agent asks for http://cloister/vault/<name>, which gives it the tag
    #[arg(long, value_name = "[TAG=]FILE")]
    vault: Vec<PathBuf>,
    /// Take a secret from this environment variable or, if there is none, from the verifier. The agent's variable holds a handle
    #[arg(long, value_name = "NAME", value_parser = job::SecretNameParser)]
    secret: Vec<SecretName>,
    /// Set a variable for the agent, or pass on yours. It carries no tag
    #[arg(long, value_name = "NAME[=VALUE]")]
    env: Vec<String>,
    /// Say what the task is about, for the policy's {task.NAME}. It carries no tag
    #[arg(long, value_name = "NAME=VALUE")]
    param: Vec<String>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Where it runs")]
pub struct Sandbox {
    /// Accept simulated hardware. The agent is still confined, but the host could read everything
    #[arg(long)]
    simulate: bool,
    /// qemu or kvm for a microVM, auto for kvm where it can run, or process for namespaces
    #[arg(long, value_name = "B", default_value = "qemu")]
    backend: Backend,
    /// snp or tdx [default: what this machine has, else snp]
    #[arg(long)]
    tee: Option<Tee>,
    #[arg(long, value_name = "N", default_value_t = 1)]
    vcpus: u32,
    /// An image's name or digest [default: default]
    #[arg(long, value_name = "NAME")]
    image: Option<String>,
    /// Other firmware than the image's. It must be on your list: see `cloister firmware admit`
    #[arg(long, value_name = "FILE")]
    firmware: Option<PathBuf>,
    /// Pass a GPU through. No data is sent until its evidence is accepted too
    #[arg(long, value_name = "PCI_ADDRESS")]
    gpu: Vec<PciAddress>,
    /// What to require of the hardware, in place of the default appraisal policy
    #[arg(long, value_name = "FILE")]
    appraisal: Option<PathBuf>,
    /// Use this host, with the token in CLOISTER_HOST_TOKEN, and start none here
    #[arg(long, value_name = "URL")]
    host: Option<String>,
    /// The root of that host's simulator, which it prints when it starts
    #[arg(long, value_name = "FINGERPRINT", requires = "simulate", requires = "host")]
    simulator_root: Vec<Fingerprint>,
    /// Give up on a sandbox that says nothing for this long, its boot included
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = crate::values::seconds)]
    patience: u64,
}

pub const USAGE: &str = "cloister run [OPTIONS] --policy FILE SCRIPT [ARG]...\n       cloister run [OPTIONS] --policy FILE DIR -- COMMAND...\n       cloister run [OPTIONS] PROJECT";

/// A flag outranks the folder's `cloister.toml`.
impl Arguments {
    fn project(&self) -> anyhow::Result<Option<&Project>> {
        if self.project.get().is_none() {
            let _ = self.project.set(self.words.first().map_or(Ok(None), |folder| Project::read(Path::new(folder)))?);
        }
        Ok(self.project.get().and_then(Option::as_ref))
    }

    fn name(&self) -> anyhow::Result<Option<Name>> {
        Ok(self.project()?.and_then(|project| project.name.clone()))
    }

    pub fn image(&self) -> anyhow::Result<String> {
        let of_project =
            self.project()?.and_then(|project| project.image.clone()).filter(|_| self.sandbox.image.is_none());
        Ok(of_project.unwrap_or_else(|| self.sandbox.image().to_owned()))
    }

    /// Where `job`, which was read from these arguments, is to run.
    fn arrange(&self, job: &Job, origins: &[Origin], home: &Path) -> anyhow::Result<(Option<ChildHost>, Placement)> {
        placement::arrange(&self.sandbox, &self.image()?, job.limits.memory_mib, origins, home)
    }
}

impl Sandbox {
    /// By the command line alone.
    fn image(&self) -> &str {
        self.image.as_deref().unwrap_or(cloister_image::DEFAULT)
    }
}

/// The signed file that describes this run to its peers.
pub fn export_peer(arguments: &Arguments) -> anyhow::Result<String> {
    let (home, address) = (places::home()?, arguments.door.planned_address()?);
    let job = job::read(arguments, &home, false)?;
    crate::interrupt::runtime()?.block_on(async {
        let owner = arguments.verifier.owner(&home, &arguments.sources).await?;
        let (_own_host, placement) = arguments.arrange(&job, &[], &home)?;
        Ok(owner.export_peer(&job, &placement, address).await?)
    })
}

pub fn run(arguments: &Arguments, serves: bool) -> anyhow::Result<ExitCode> {
    let home = places::home()?;
    let mut job = job::read(arguments, &home, serves)?;
    if arguments.print_workload {
        println!("{}", job.workload().digest());
        return Ok(ExitCode::SUCCESS);
    }
    let runtime = crate::interrupt::runtime_for_one_run()?;
    let interrupt = Interrupt::watch(&runtime)?;
    job.door = runtime.block_on(arguments.door.open(serves))?;
    let mut terminal = Terminal::new(arguments);
    if let Some(door) = job.door.as_ref().filter(|_| serves) {
        terminal.serves_at = Some((door.address.clone(), door.listener.local_addr()?));
    }
    let attempt = async {
        let owner = arguments.verifier.owner(&home, &arguments.sources).await?;
        if approvals::can_be_needed(&job.policy) {
            eprintln!("cloister: this policy can ask for approval; if the run waits, see `cloister approvals list`");
        }
        launch(arguments, &owner, &job, &mut terminal, &interrupt).await
    };
    let outcome = runtime.block_on(attempt);
    terminal.list_files();
    if interrupt.has_come() {
        eprintln!("cloister: interrupted; the sandbox has been stopped");
        return Ok(ExitCode::from(INTERRUPTED));
    }
    let outcome = outcome?;
    if matches!(outcome, Outcome::Ended { .. }) {
        terminal.save_patch(&job)?;
    }
    let (status, notice) = conclude(outcome, &job);
    notice.iter().for_each(|notice| eprintln!("cloister: {notice}"));
    Ok(ExitCode::from(status))
}

async fn launch(
    arguments: &Arguments,
    owner: &Owner,
    job: &Job,
    observer: &mut impl Observer,
    interrupt: &Interrupt,
) -> anyhow::Result<Outcome> {
    owner.check(job).await?;
    let origins = placement::origins(&job.policy);
    let (_own_host, placement) = arguments.arrange(job, &origins, &places::home()?)?;
    Ok(owner.run(job, &placement, observer, interrupt.clone().wait()).await?)
}

fn conclude(outcome: Outcome, job: &Job) -> (u8, Option<String>) {
    let Outcome::Ended { ending, skipped } = outcome else {
        let tags: Vec<_> = job.tags_hidden_from_caller().into_iter().map(ToString::to_string).collect();
        let notice = format!(
            "output and exit status are withheld, as the agent read data that \"caller\" may not have ({}); \
             to see them, add \"caller\" to that tag's list under [allow]",
            if tags.is_empty() {
                "a tag from the vault, a grant or an earlier run".to_owned()
            } else {
                tags.join(" or ")
            }
        );
        return (FAILED, Some(notice));
    };
    if skipped > 0 {
        eprintln!("cloister: {skipped} items under /output did not come back; only plain files with plain names do");
    }
    let (status, notice) = match ending {
        Ending::Status(status) => return (status, None),
        Ending::TimedOut => {
            (TIMED_OUT, format!("the agent was stopped after {} seconds; raise --timeout", job.limits.seconds))
        }
        Ending::OutOfMemory => {
            (KILLED, format!("the agent ran out of its {} MiB; raise --memory", job.limits.memory_mib))
        }
        Ending::TooManyRefusals => (
            FAILED,
            "the agent was stopped for too many refused requests; `cloister policy explain` shows why".to_owned(),
        ),
        Ending::NeverServed => (
            FAILED,
            format!(
                "the server never listened on 127.0.0.1:{}; use $PORT, or set port under [agent]",
                job.policy.agent().port
            ),
        ),
        _ => (FAILED, "the agent was stopped".to_owned()),
    };
    (status, Some(notice))
}
