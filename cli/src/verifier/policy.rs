//! `cloister verifier policy`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cloister_attestation::{MAX_POLICY_BYTES, Policy, decode_text};
use cloister_verifier::api::{DryRun, GetPolicy, HostVerdict, SetPolicy};
use indicatif::ProgressBar;

use super::Desk;
use crate::evidence::Sources;
use crate::files::{read, shown};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the policy, with every default spelled out
    Show,
    /// Require this of all your evidence from now on, beside what each run requires
    Set { file: PathBuf },
    /// Go back to the default
    Reset,
    /// Show which known hosts a policy, or today's collateral, would refuse. The status is 1 if any
    DryRun {
        /// [default: your present policy]
        file: Option<PathBuf>,
        #[command(flatten)]
        sources: Sources,
    },
}

impl Command {
    pub(super) fn sources(&self) -> Option<&Sources> {
        if let Self::DryRun { sources, .. } = self { Some(sources) } else { None }
    }

    pub(super) async fn run(&self, desk: &Desk) -> Result<ExitCode> {
        match self {
            Self::Show => {
                desk.ask(&GetPolicy {}, |it| it.policy.to_toml().lines().map(String::from).collect::<Vec<_>>()).await?;
            }
            Self::Set { file } => desk.tell(&SetPolicy { policy: Some(policy(file)?) }, "Set the policy.").await?,
            Self::Reset => desk.tell(&SetPolicy { policy: None }, "The default policy applies again.").await?,
            Self::DryRun { file, .. } => {
                let call = DryRun { policy: file.as_deref().map(policy).transpose()? };
                let progress = ProgressBar::new_spinner().with_message("Judging the known hosts");
                progress.enable_steady_tick(Duration::from_millis(100));
                let hosts = desk.client.call(&call).await;
                progress.finish_and_clear();
                let hosts = hosts?;
                desk.print(&hosts, hosts.iter().flat_map(lines))?;
                let refused = hosts.iter().filter(|host| host.reason.is_some()).count();
                eprintln!("{refused} of {} known hosts would be refused.", hosts.len());
                return Ok(ExitCode::from(u8::from(refused > 0)));
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn policy(path: &Path) -> Result<Policy> {
    let bytes = read(path, MAX_POLICY_BYTES)?;
    // A file that a failed copy left empty must not lift a list of hosts.
    let empty = decode_text(&bytes).is_some_and(|text| text.trim().is_empty());
    ensure!(!empty, "{} is empty; for the default policy, use `cloister verifier policy reset`", shown(path));
    Policy::from_toml(bytes).with_context(|| shown(path))
}

fn lines(HostVerdict { host, reason, problems, .. }: &HostVerdict) -> impl Iterator<Item = String> {
    let verdict = match reason {
        Some(reason) => format!("refused   {host}  {}: {}", reason.code, reason.message),
        None => format!("accepted  {host}"),
    };
    [verdict].into_iter().chain(problems.iter().map(|problem| format!("  {problem}")))
}
