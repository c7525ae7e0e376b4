//! `cloister series`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use cloister_attestation::decode_text;
use cloister_protocol::series::Release;
use cloister_verifier::api::{ListReleases, MAX_REQUEST, PublishRelease, Published};

use super::Desk;
use crate::files::{read, shown};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Add a file from `cloister release`, or standard input for `-`
    Publish { file: PathBuf },
    /// Show each release, and whether it still counts
    List,
}

impl Command {
    pub(super) async fn run(self, desk: &Desk) -> Result<()> {
        let Self::Publish { file } = self else { return desk.list(&ListReleases { workload: None }, line).await };
        let json = decode_text(&read(&file, MAX_REQUEST)?).and_then(|text| serde_json::from_str(&text).ok());
        let release = json.with_context(|| format!("{} is not as `cloister release` wrote it", shown(&file)))?;
        desk.tell(&PublishRelease { release }, "Published the release.").await
    }
}

fn line(Published { release: Release { series, version, workload, images, .. }, counts, .. }: &Published) -> String {
    let images: Vec<_> = images.iter().map(|image| format!("{image:.20}…")).collect();
    let standing = if *counts { "" } else { "  RETIRED" };
    format!("{series} {version}  workload {:.12}…  on {}{standing}", workload.to_string(), images.join(" or "))
}
