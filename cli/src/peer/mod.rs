//! `cloister peer`.

mod add;
mod show;

use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use cloister_attestation::{Timestamp, decode_text};
use cloister_client::peer::{KeptReceipt, PeerFile};
use cloister_identity::jcs;

use crate::files::{read, shown};
use crate::run;

/// A receipt's line holds an envelope, and the tags of that once more.
const MAX_LINE: u64 = 1 << 20;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the signed file that another owner needs in order to approve your agent. Give the options that it runs with
    Export(Box<run::Arguments>),
    /// Check another owner's file, and show what their agent could do with your data
    Show { file: PathBuf },
    /// Approve the agent in another owner's file, as a table of your policy
    Add(add::Arguments),
    /// Check the receipts that `cloister proxy` has kept, and list them
    Receipts { file: PathBuf },
}

impl Command {
    pub fn run(self) -> Result<ExitCode> {
        match self {
            Self::Export(arguments) => io::stdout().write_all(run::export_peer(&arguments)?.as_bytes())?,
            Self::Show { file } => io::stdout().write_all(show::describe(&read_file(&file)?)?.as_bytes())?,
            Self::Add(arguments) => arguments.run()?,
            Self::Receipts { file } => return receipts(&file),
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn read_file(path: &Path) -> Result<PeerFile> {
    let bytes = read(path, 2 * jcs::MAX_LENGTH)?;
    let text = decode_text(&bytes).with_context(|| format!("{} is not text; save it as UTF-8", shown(path)))?;
    PeerFile::verify(&text).with_context(|| format!("cannot use {}", shown(path)))
}

fn receipts(path: &Path) -> Result<ExitCode> {
    let mut file = BufReader::new(std::fs::File::open(path).with_context(|| format!("cannot read {}", shown(path)))?);
    let (mut line, mut status) = (Vec::new(), ExitCode::SUCCESS);
    for number in 1.. {
        line.clear();
        if file.by_ref().take(MAX_LINE).read_until(b'\n', &mut line)? == 0 {
            break;
        }
        let text = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii();
        if text.is_empty() {
            continue;
        }
        let unreadable =
            || format!("line {number} of {} is not a receipt, in UTF-8 as the proxy wrote it", shown(path));
        let Some((receipt, owner, claim)) =
            serde_json::from_slice::<KeptReceipt>(text).ok().with_context(unreadable)?.verify()
        else {
            eprintln!("cloister: the receipt on line {number} is not as it was signed");
            status = ExitCode::FAILURE;
            continue;
        };
        let tags: Vec<_> =
            receipt.tags.iter().map(|tag| tag.seen_by(&receipt.sender.to_string()).to_string()).collect();
        let (time, tags) = (Timestamp::from_unix(receipt.time), tags.join(", "));
        writeln!(io::stdout(), "{time}  {tags}  to {owner}  workload {}  request {}", claim.as_peer, receipt.request)?;
    }
    Ok(status)
}
