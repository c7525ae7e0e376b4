//! `cloister agent`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use cloister_verifier::api::{ListRevokedAgents, ReinstateAgent, RevokeAgent};

use crate::interrupt::runtime;
use crate::owner::read_pem;
use crate::run;
use crate::values::print_json;
use crate::verifier::Options;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Run an HTTP or A2A server in an attested sandbox, for the policy's peers. Prints one line of JSON when it is up
    Serve(Box<run::Arguments>),
    /// Cut an agent off from all your runs and proxies. If it is your own, it can send nothing more
    Revoke(Named),
    /// Take a revocation back
    Reinstate(Named),
    /// List the agents that you have cut off
    Revoked(Options),
    /// List the agents that a site describes over ANP, a line of JSON each. None of it is verified
    Discover {
        url: String,
        /// Accept its certificate from these PEM authorities, in place of the system's
        #[arg(long, value_name = "FILE")]
        ca: Option<PathBuf>,
    },
}

#[derive(clap::Args)]
pub struct Named {
    /// The name of an agent of yours, OWNER/NAME for another's, or the DID of a sandbox, an owner or an ordinary peer
    name: String,
    #[command(flatten)]
    options: Options,
}

impl Command {
    pub fn run(self) -> Result<ExitCode> {
        if let Self::Serve(arguments) = self {
            return run::run(&arguments, true);
        }
        runtime()?.block_on(self.administer()).map(|()| ExitCode::SUCCESS)
    }

    async fn administer(self) -> Result<()> {
        match self {
            Self::Serve(_) => Ok(()),
            Self::Revoke(Named { name, options }) => {
                let done = "Revoked. Open channels close within seconds.";
                options.desk(None)?.tell(&RevokeAgent { name: name.trim().to_owned() }, done).await
            }
            Self::Reinstate(Named { name, options }) => {
                options.desk(None)?.tell(&ReinstateAgent { name: name.trim().to_owned() }, "Reinstated.").await
            }
            Self::Revoked(options) => {
                options.desk(None)?.ask(&ListRevokedAgents { image: None }, Clone::clone).await.map(drop)
            }
            Self::Discover { url, ca } => {
                let ca = ca.as_deref().map(read_pem).transpose()?;
                cloister_client::discover(&url, ca.as_deref()).await?.iter().try_for_each(print_json)
            }
        }
    }
}
