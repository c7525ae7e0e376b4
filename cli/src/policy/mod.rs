//! `cloister policy`.

mod check;
mod explain;
mod history;
pub mod import;
mod suggest;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;

use crate::files::shown;
use crate::interrupt::runtime;
use crate::run;
use crate::values::now;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Read a policy, and warn of what cannot work as it is written
    Check {
        file: PathBuf,
        /// End with status 1 if there is a warning
        #[arg(long)]
        strict: bool,
    },
    /// Say which read caused each of a run's refusals, and which line would allow it
    Explain(Box<explain::Arguments>),
    /// Print the [servers] tables for an MCP client's mcpServers file
    Import { file: PathBuf },
    /// Run an agent on TEST data, with requests that really go out, and print the smallest [allow] table
    #[command(override_usage = "cloister policy suggest [OPTIONS] --policy FILE SCRIPT [ARG]...")]
    #[command(after_help = suggest::WARNING)]
    Suggest(Box<run::Arguments>),
}

impl Command {
    pub fn run(self) -> Result<ExitCode> {
        match self {
            Self::Check { file, strict } => {
                let warnings = check::warnings(&run::read_policy(&file)?, now().unix());
                print(warnings.iter().map(|warning| format!("warning: {warning}")))?;
                eprintln!("{} is a valid policy. Warnings: {}", shown(&file), warnings.len());
                Ok(ExitCode::from(u8::from(strict && !warnings.is_empty())))
            }
            Self::Explain(arguments) => print(runtime()?.block_on(arguments.run())?).map(|()| ExitCode::SUCCESS),
            Self::Import { file } => print(import::tables(&file)?).map(|()| ExitCode::SUCCESS),
            Self::Suggest(arguments) => suggest::run(&arguments),
        }
    }
}

fn print(lines: impl IntoIterator<Item = String>) -> Result<()> {
    Ok(lines.into_iter().try_for_each(|line| writeln!(io::stdout(), "{line}"))?)
}
