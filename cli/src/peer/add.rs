//! Writes a peer's table into a policy file, and leaves the rest of that file as it was.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use cloister_attestation::Assurance;
use cloister_client::peer::PeerFile;
use cloister_identity::Did;
use cloister_policies::{PartyName, source};
use toml_edit::{Array, DocumentMut, Item, Table, TableLike, value};

use super::{read_file, show};
use crate::files::{read, write};

#[derive(clap::Args)]
pub struct Arguments {
    file: PathBuf,
    /// The policy to add it to. It is made if there is none
    #[arg(long, value_name = "FILE")]
    policy: PathBuf,
    /// What your policy calls it [default: the agent's own name]
    #[arg(long)]
    name: Option<PartyName>,
    /// Refuse the file unless this is its owner, whose DID you have had some other way
    #[arg(long, value_name = "DID")]
    owner: Option<Did>,
    /// Accept an agent on simulated hardware, whose host can read everything
    #[arg(long)]
    simulate: bool,
    /// Let it call you, and leave its address out
    #[arg(long)]
    caller: bool,
    /// Go on accepting the images and workloads that the table has, as while the peer updates
    #[arg(long)]
    keep: bool,
    /// Also accept later versions of its series, with any code, for as long as their policy is this one
    #[arg(long)]
    follow: bool,
}

impl Arguments {
    pub fn run(self) -> Result<()> {
        let file = read_file(&self.file)?;
        ensure!(
            self.owner.is_none_or(|owner| owner == file.owner),
            "the file is from {}, and not from --owner",
            file.owner
        );
        ensure!(
            self.simulate || file.assurance == Assurance::Hardware,
            "this agent runs on simulated hardware, whose host can read everything; pass --simulate to accept that"
        );
        let policy = file.workload.workload()?.policy;
        ensure!(
            self.simulate || policy.peers().values().all(|peer| !peer.needs.simulated),
            "this agent has peers that may be on simulated hardware; pass --simulate to accept that"
        );
        let own_name = || policy.agent().name.as_str().parse().ok();
        let name =
            self.name.clone().or_else(own_name).context("its name cannot be a party's; choose one with --name")?;

        let (path, shown) = (&self.policy, self.policy.display());
        let old = if path.exists() { read(path, source::MAX_SIZE)? } else { Vec::new() };
        let old = source::decode(&old).map_err(|line| anyhow!("{shown}, line {line}: this is not UTF-8 text"))?;
        let mut document: DocumentMut =
            old.parse().map_err(|_| check(path, &old).err().unwrap_or(anyhow!("{shown} is not TOML")))?;
        let table =
            table_in(&mut document, &name).with_context(|| format!("in {shown}, peers.{name} is not a table"))?;
        self.fill(table, &file, &name)?;
        let new = document.to_string();
        let new = if old.contains("\r\n") { new.replace("\r\n", "\n").replace('\n', "\r\n") } else { new };
        check(path, &new)?;
        write(&path.canonicalize().unwrap_or_else(|_| path.clone()), new.as_bytes())?;

        eprint!("{}", show::describe(&file)?);
        if self.owner.is_none() {
            eprintln!("\nAnyone can sign such a file. Check the owner's DID with them, by another way than it came.");
        }
        eprintln!(
            "Added [peers.{name}]. It gets a tag once you list \"{name}\" under [allow], and \"{name}/PARTY\" lets it pass that on."
        );
        Ok(())
    }

    fn fill(&self, table: &mut dyn TableLike, file: &PeerFile, name: &PartyName) -> Result<()> {
        let owner = file.owner.to_string();
        ensure!(
            table.get("owner").is_none_or(|known| known.as_str().map(str::trim) == Some(&owner)),
            "[peers.{name}] has another owner than this file; choose another --name, or take that table out"
        );
        table.insert("owner", value(owner));
        if let Some(address) = file.address.as_ref().filter(|_| !self.caller) {
            table.insert("url", value(address.to_string()));
        }
        table.insert("assurance", value(file.assurance.to_string()));
        let followed = file.edition.as_ref().filter(|_| self.follow || table.contains_key("series"));
        ensure!(
            !self.follow || followed.is_some(),
            "it is no release of a series; ask its owner to `cloister release` it"
        );
        if let Some(edition) = followed {
            let is_same = table.get("series").and_then(Item::as_str) == Some(edition.series.as_str());
            let (old, new) = (table.get("minimum").and_then(Item::as_integer), i64::from(edition.version));
            let minimum = old.filter(|old| is_same && (self.keep || *old > new)).unwrap_or(new);
            table.insert("series", value(edition.series.as_str()));
            table.insert("minimum", value(minimum));
        }
        let lists = [
            // From the outline that is shown, and not from what the file says of it.
            ("policies", texts(followed.map(|_| file.workload.policy_digest()).as_slice())),
            ("images", texts(&file.images)),
            // A listed workload would pass whatever the minimum.
            ("workloads", texts(followed.is_none().then(|| file.workload.digest()).as_slice())),
            ("simulator_roots", texts(&file.simulator_roots)),
            ("tags", texts(&file.tags)),
        ];
        for (key, mut items) in lists {
            let kept = table.get(key).and_then(Item::as_array).filter(|_| self.keep).into_iter().flatten();
            items.extend(kept.filter_map(|item| item.as_str().map(str::to_owned)));
            items.sort();
            items.dedup();
            match items.is_empty() {
                true => table.remove(key),
                false => table.insert(key, value(Array::from_iter(items))),
            };
        }
        Ok(())
    }
}

fn table_in<'a>(document: &'a mut DocumentMut, name: &PartyName) -> Option<&'a mut dyn TableLike> {
    let mut implicit = Table::new();
    implicit.set_implicit(true);
    let peers = document.entry("peers").or_insert(implicit.into()).as_table_like_mut()?;
    if !peers.contains_key(name.as_str()) {
        peers.insert(name.as_str(), toml_edit::table());
    }
    peers.get_mut(name.as_str())?.as_table_like_mut()
}

fn texts(items: &[impl ToString]) -> Vec<String> {
    items.iter().map(ToString::to_string).collect()
}

/// A policy that names several new peers is not whole until the last has been added.
fn check(path: &Path, text: &str) -> Result<()> {
    let folder = path.parent().unwrap_or(path);
    match source::parse(text.as_bytes(), &|name| fs::read(folder.join(name))) {
        Err(error) if !error.is_undeclared() => Err(anyhow!("{}, {error}", path.display())),
        _ => Ok(()),
    }
}
