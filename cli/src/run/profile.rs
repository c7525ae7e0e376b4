//! `cloister sandbox profile`, and the options that it shares with `cloister dev`.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use cloister_client::Placement;
use cloister_client::sandboxes::{BASE, Profile};
use cloister_protocol::host_api::Launch;
use cloister_verifier::Expectation;

use super::Sandbox;
use super::placement::{self, Site};
use crate::owner::VerifierOptions;
use crate::places;

type Planned = BTreeMap<String, (Launch, Expectation)>;

#[derive(clap::Args)]
#[group(id = "place")]
pub struct Arguments {
    /// Each sandbox's memory, such as 256M or 2G. Half of it can hold files
    #[arg(long, value_name = "SIZE", default_value = "512M", value_parser = crate::values::mebibytes)]
    pub memory: u32,
    /// Offer another image as a template. That of --image is called base
    #[arg(long, value_name = "[NAME=]IMAGE")]
    template: Vec<String>,
    #[command(flatten)]
    pub sandbox: Sandbox,
    #[command(flatten)]
    pub verifier: VerifierOptions,
}

impl Arguments {
    pub fn print(&self) -> Result<()> {
        let home = places::home()?;
        let site = placement::remote_site(&self.sandbox)?
            .context("name the host with --host; `cloister dev` writes its own profile")?;
        let profile = self.profile(&home, &site, &self.place(&site, self.plan(&home)?)?)?;
        println!("{}", serde_json::to_string_pretty(&profile)?);
        Ok(())
    }

    pub fn plan(&self, home: &Path) -> Result<Planned> {
        let named = self.template.iter().map(|option| option.split_once('=').unwrap_or((option, option)));
        let plan = |(name, image): (&str, &str)| {
            Ok((name.to_owned(), placement::plan(&self.sandbox, image, self.memory, home)?))
        };
        [(BASE, self.sandbox.image())].into_iter().chain(named).map(plan).collect()
    }

    pub fn place(&self, site: &Site, planned: Planned) -> Result<BTreeMap<String, Placement>> {
        planned.into_iter().map(|(name, planned)| Ok((name, site.place(&self.sandbox, planned)?))).collect()
    }

    /// It holds no token.
    pub fn profile(&self, home: &Path, site: &Site, templates: &BTreeMap<String, Placement>) -> Result<Profile> {
        let mut profile = Profile::new(home.to_owned(), crate::places::collateral()?, site.url.clone(), templates);
        profile.verifier = self.verifier.served()?;
        Ok(profile)
    }
}
