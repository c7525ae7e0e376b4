//! `cloister verdict`.

use std::process::ExitCode;

use anyhow::Result;
use cloister_identity::Digest;
use cloister_verifier::api::{GetVerdict, ListVerdicts, Outcome, Repeat, Repeated};

use super::Desk;
use crate::values::print_json;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show verdicts, newest first
    List {
        /// Go on after this one
        #[arg(long, value_name = "ID")]
        before: Option<Digest>,
        #[arg(long, value_name = "N", default_value_t = 100)]
        limit: u32,
    },
    /// Print a verdict with its evidence, collateral and policies, as JSON
    Show { id: Digest },
    /// Judge what was stored with a verdict again, as of its own time. The status is 1 if the answer differs
    Repeat { id: Digest },
}

impl Command {
    pub(super) async fn run(self, desk: &Desk) -> Result<ExitCode> {
        match self {
            Self::List { before, limit } => {
                let call = ListVerdicts { before, limit: Some(limit) };
                desk.list(&call, |it| format!("{}  {}  {}", it.id, it.time, summary(&it.outcome))).await?;
            }
            Self::Show { id } => print_json(&desk.client.call(&GetVerdict { id }).await?)?,
            Self::Repeat { id } => return Ok(ExitCode::from(u8::from(!desk.ask(&Repeat { id }, lines).await?.same))),
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn summary(outcome: &Outcome) -> String {
    let verdict = outcome.reason.as_ref().map_or("accepted".to_owned(), |reason| format!("refused ({})", reason.code));
    outcome.assurance.map_or(verdict.clone(), |assurance| format!("{verdict}, {assurance}"))
}

fn lines(Repeated { same, then, now, checks, .. }: &Repeated) -> Vec<String> {
    let last = if *same {
        format!("The same as on {}: {}", then.time, summary(now))
    } else {
        format!("NOT the same. On {}: {}. Now: {}", then.time, summary(&then.outcome), summary(now))
    };
    checks.iter().map(|check| format!("{:11}  {}: {}", check.status, check.name, check.detail)).chain([last]).collect()
}
