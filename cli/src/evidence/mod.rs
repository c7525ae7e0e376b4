//! Commands that judge evidence.

mod cases;
mod collateral;
mod html;
mod verdict;
mod verify;

use std::process::ExitCode;

pub use self::collateral::Sources;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Check SEV-SNP, TDX, Azure or NVIDIA evidence, and explain each check
    Verify(Box<verify::Arguments>),
    /// Manage the cache of vendor certificates, CRLs and TCB data
    #[command(subcommand)]
    Collateral(collateral::Command),
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Verify(arguments) => verify::run(*arguments),
            Self::Collateral(command) => command.run(),
        }
    }
}
