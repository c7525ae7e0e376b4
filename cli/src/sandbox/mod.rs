//! `cloister sandbox`: the sandboxes of this home's `cloister dev`.

mod copy;
mod exec;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use cloister_client::Item;
use cloister_client::sandboxes::{About, Pause, Proxied, Request, State, Wish};
use cloister_policies::Name;
use cloister_protocol::kept::Kept;
use cloister_protocol::owner::Place;
use cloister_verifier::api::KeptItem;

use crate::run::dev::Addresses;
use crate::run::{profile, tagged, variables};
use crate::values::print_json;
use crate::values::seconds;

const MAX_VAULT_FILE: u64 = 16 << 20;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Attest a new sandbox, and print its id
    Create(Create),
    List {
        #[arg(long)]
        json: bool,
    },
    /// Run a command in it. The status is the command's, or 125 if Cloister failed or withheld the output
    Exec(exec::Arguments),
    /// Open a terminal in it
    Shell(exec::Shell),
    /// Copy a file or a folder in or out. Write its side as ID:PATH
    Cp(copy::Arguments),
    /// Seal its files, label and handles, and free its VM. An ordinary VM's processes are saved too
    Pause {
        id: String,
        /// Only stop its CPUs. It becomes a long pause when the sandbox is due
        #[arg(long, conflicts_with = "files")]
        short: bool,
        /// Save no processes
        #[arg(long)]
        files: bool,
    },
    /// End a pause, or give a running sandbox more time
    Resume {
        id: String,
        #[command(flatten)]
        timeout: Timeout,
    },
    /// Make copies, each with its label and a key of its own, and print their ids
    Fork {
        id: String,
        #[arg(long, value_name = "N", default_value_t = 1)]
        count: usize,
        #[command(flatten)]
        timeout: Timeout,
    },
    /// Write its volumes to disk now. Pausing and killing it do so too
    Save { id: String },
    /// End sandboxes, paused or not
    Kill {
        #[arg(required = true)]
        id: Vec<String>,
    },
    /// List the volumes
    Volumes {
        /// Erase this one's key instead, for good
        #[arg(long, value_name = "NAME")]
        remove: Option<Name>,
    },
    /// Print what the Python SDK needs in order to attest another host's sandboxes
    Profile(Box<profile::Arguments>),
}

#[derive(clap::Args)]
pub struct Create {
    /// One that `cloister dev` offers [default: base]
    #[arg(long, value_name = "NAME")]
    template: Option<String>,
    /// Set a variable for its commands, or pass on yours. It carries no tag
    #[arg(long, value_name = "NAME[=VALUE]")]
    env: Vec<String>,
    /// Say what the task is about, for the policy's {task.NAME}
    #[arg(long, value_name = "NAME=VALUE")]
    param: Vec<String>,
    /// Keep a text file back until http://cloister/vault/<name> is asked for, which gives it the tag
    #[arg(long, value_name = "[TAG=]FILE")]
    vault: Vec<PathBuf>,
    /// Put a lasting volume at /work/volumes/NAME. It is made if there is none
    #[arg(long, value_name = "NAME")]
    volume: Vec<Name>,
    #[command(flatten)]
    timeout: Timeout,
    /// Pause it when its time is up, in place of killing it
    #[arg(long)]
    pause_when_due: bool,
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct Timeout {
    /// Its time is up after this long, such as 90s, 10m or 2h
    #[arg(long = "timeout", value_name = "TIME", default_value = "1h", value_parser = seconds)]
    seconds: u64,
}

impl Command {
    pub fn run(self) -> Result<ExitCode> {
        if let Self::Profile(arguments) = self {
            return arguments.print().map(|()| ExitCode::SUCCESS);
        }
        let Addresses { proxy, api_key, .. } = Addresses::find()?;
        crate::interrupt::runtime()?.block_on(self.perform(Proxied::new(&proxy, &api_key)?))
    }

    async fn perform(self, proxy: Proxied) -> Result<ExitCode> {
        match self {
            Self::Exec(arguments) => return arguments.run(&proxy).await,
            Self::Shell(arguments) => return arguments.run(&proxy).await,
            Self::Cp(arguments) => arguments.run(&proxy).await?,
            Self::Create(create) => {
                let about: About = proxy.perform(&Request::Create(create.wish()?)).await?;
                eprintln!("cloister: attested {:.20}… on {}", about.measurement, hardware(&about));
                if create.json { print_json(&about)? } else { writeln!(io::stdout(), "{}", about.id)? }
            }
            Self::List { json: true } => print_json(&proxy.perform::<Vec<About>>(&Request::List).await?)?,
            Self::List { json: false } => {
                proxy.perform::<Vec<About>>(&Request::List).await?.iter().try_for_each(list)?
            }
            Self::Pause { id, short, files } => {
                let how = if short {
                    Pause::Short
                } else if files {
                    Pause::Files
                } else {
                    Pause::Long
                };
                tell_of_processes(&proxy.perform(&Request::Pause { id, how }).await?, "have ended");
            }
            Self::Resume { id, timeout } => {
                let about = proxy.perform(&Request::Resume { id, seconds: Some(timeout.seconds) }).await?;
                tell_of_processes(&about, "did not survive its last pause");
            }
            Self::Fork { id, count, timeout } => {
                let copies: Vec<About> =
                    proxy.perform(&Request::Fork { id, count, seconds: Some(timeout.seconds) }).await?;
                copies.iter().try_for_each(|copy| writeln!(io::stdout(), "{}", copy.id))?;
                copies.iter().take(1).for_each(|copy| tell_of_processes(copy, "are not in the copies"));
                for copy in copies.iter().filter(|copy| copy.state != State::Running) {
                    eprintln!(
                        "cloister: {0} could not be started, and is paused; `cloister sandbox resume {0}` says why",
                        copy.id
                    );
                }
            }
            Self::Save { id } => proxy.perform(&Request::Save { id }).await?,
            Self::Kill { id: all } => {
                let mut first_failure = Ok(());
                for id in all {
                    first_failure = first_failure.and(proxy.perform::<()>(&Request::Kill { id }).await);
                }
                first_failure?;
            }
            Self::Volumes { remove: Some(name) } => proxy.perform(&Request::RemoveVolume { name }).await?,
            Self::Volumes { remove: None } => {
                for KeptItem { kept, time, assurance, workload, .. } in
                    proxy.perform::<Vec<_>>(&Request::Volumes).await?
                {
                    let (Kept::Volume(name) | Kept::State(name)) = kept;
                    writeln!(io::stdout(), "{name}  {time}  {assurance}  workload {:.12}…", workload.to_string())?;
                }
            }
            Self::Profile(arguments) => arguments.print()?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl Create {
    fn wish(&self) -> Result<Wish> {
        let mut wish = Wish::default();
        (wish.environment, wish.parameters) = variables(&self.env, &self.param)?;
        (wish.template, wish.volumes) = (self.template.clone(), self.volume.iter().cloned().collect());
        (wish.seconds, wish.pauses_when_due) = (Some(self.timeout.seconds), self.pause_when_due);
        for option in &self.vault {
            let (tag, path) = tagged(option)?;
            let Item { name, tag, bytes, .. } = Item::read(&path, tag, Place::Vault, MAX_VAULT_FILE)?;
            let text = String::from_utf8(bytes)
                .ok()
                .with_context(|| format!("{name} is not UTF-8; convert it, or give it to `cloister dev --vault`"))?;
            anyhow::ensure!(
                wish.vault.insert(name.clone(), (tag, text)).is_none(),
                "two files are both called {name}; rename one"
            );
        }
        Ok(wish)
    }
}

fn list(about @ About { id, state, template, due, .. }: &About) -> io::Result<()> {
    let state = match state {
        State::Running => format!("running until {due}"),
        State::Halted => format!("halted until {due}"),
        _ => {
            format!("paused, {} its processes", if about.processes_survive == Some(true) { "with" } else { "without" })
        }
    };
    writeln!(io::stdout(), "{id}  {state:34}  {template}  {}", hardware(about))
}

fn hardware(about: &About) -> &'static str {
    if about.assurance == "hardware" { "hardware" } else { "SIMULATED hardware" }
}

fn tell_of_processes(about: &About, fate: &str) {
    if about.processes_survive == Some(false) {
        eprintln!("cloister: its files, label and handles are kept; its processes {fate}");
    }
}
