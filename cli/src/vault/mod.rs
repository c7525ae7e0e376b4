//! `cloister vault`.

mod records;
mod table;
mod text;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use cloister_attestation::Assurance;
use cloister_identity::{Blob, Digest};
use cloister_policies::{FieldPath, Name, Sealed, Tag};
use cloister_protocol::vault::{Collection, MAX_RECORD};
use cloister_verifier::api::{GetRecord, ListCollections, PutRecords, RemoveRecords, Shelf, StoredCollection};
use indicatif::{ProgressBar, ProgressFinish};

use crate::files::{read, shown};
use crate::verifier::Desk;

const MAX_FILE: usize = 256 << 20;
/// Of ids and records together. In base64, this and one more record still fit in a request.
const BATCH: usize = 2 << 20;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Store one file as it is, or replace the one stored
    Put {
        /// As a policy's `vault` lists it
        name: Name,
        /// A file, or standard input for `-`
        file: PathBuf,
        #[command(flatten)]
        terms: Terms,
    },
    /// Add or replace records from CSV, JSON or JSON lines. Each is about its own subject
    Import(Box<Import>),
    /// Print a record. With no id, print a single item, or a collection's ids
    Get { name: Name, id: Option<String> },
    /// Show each item and collection with its tags, and none of what it holds
    List,
    /// Delete a record, a single item, or with --all a collection
    Remove {
        name: Name,
        id: Option<String>,
        /// Delete every record of the collection
        #[arg(long, conflicts_with = "id")]
        all: bool,
    },
}

#[derive(clap::Args)]
pub struct Terms {
    /// The tag that an agent gets by reading it, such as customer.record
    #[arg(long)]
    tag: Tag,
    /// Release it to simulated hardware too, whose host can read it
    #[arg(long)]
    simulate: bool,
    /// Release it only to this workload, as `cloister run --print-workload` prints it [default: any of yours]
    #[arg(long, value_name = "DIGEST")]
    workload: Vec<Digest>,
    /// Release it only to the versions of this series, and to any --workload
    #[arg(long, value_name = "NAME")]
    series: Vec<cloister_policies::Name>,
    /// Apply these tags and this rule to all that is stored under the name, in place of the old ones
    #[arg(long)]
    retag: bool,
}

#[derive(clap::Args)]
pub struct Import {
    /// As a policy's `vault` lists it
    name: Name,
    /// A file, or standard input for `-`
    file: PathBuf,
    /// What each record is about. With `customer`, the record 42 is about customer:42
    #[arg(long, value_name = "KIND")]
    subject: String,
    /// The column or key that holds each record's id
    #[arg(long, value_name = "FIELD", default_value = "id")]
    id: String,
    /// A field that the agent gets as a handle, with a tag of its own
    #[arg(long, value_name = "FIELD=TAG", value_parser = tagged_field)]
    sealed: Vec<(FieldPath, Tag)>,
    /// A sealed field that is the subject's own e-mail address or number
    #[arg(long, value_name = "FIELD=TAG", value_parser = tagged_field)]
    address: Vec<(FieldPath, Tag)>,
    /// A sealed field that an outsider could have written
    #[arg(long, value_name = "FIELD=TAG", value_parser = tagged_field)]
    untrusted: Vec<(FieldPath, Tag)>,
    #[command(flatten)]
    terms: Terms,
}

impl Command {
    pub async fn run(self, desk: &Desk) -> Result<()> {
        match self {
            Self::Put { name, file, terms } => {
                let bytes = read(&file, MAX_RECORD)?;
                ensure!(
                    bytes.len() <= MAX_RECORD,
                    "{} is over an item's limit of {} MiB; give it to one run with --vault",
                    shown(&file),
                    MAX_RECORD >> 20
                );
                let shelf = terms.shelf(None, BTreeMap::new());
                let records = [(String::new(), Blob(bytes))].into();
                desk.tell(&PutRecords { name, shelf, records, retag: terms.retag }, "Stored the item.").await
            }
            Self::Import(import) => import.run(desk).await,
            Self::Get { name, id } => {
                let is_record = id.is_some();
                let mut value = desk.client.call(&GetRecord { name, id }).await?.value.0;
                value.extend(is_record.then_some(b'\n'));
                Ok(io::stdout().write_all(&value).and_then(|()| io::stdout().flush())?)
            }
            Self::List => {
                desk.ask(&ListCollections {}, |all| all.iter().flat_map(lines).collect::<Vec<_>>()).await.map(drop)
            }
            Self::Remove { name, id, all } => {
                if id.is_none() && !all {
                    let stored = desk.client.call(&ListCollections {}).await?;
                    let is_collection = stored.iter().any(|it| it.name == name && it.shelf.tagging.subject.is_some());
                    ensure!(
                        !is_collection,
                        "{name} is a collection; name a record's id, or delete them all with --all"
                    );
                }
                desk.tell(&RemoveRecords { name, id }, "Deleted it. Backups of the verifier still hold it.").await
            }
        }
    }
}

impl Terms {
    fn shelf(&self, subject: Option<String>, sealed: BTreeMap<FieldPath, Sealed>) -> Shelf {
        Shelf {
            tagging: Collection { tag: self.tag.clone(), subject, sealed },
            assurance: if self.simulate { Assurance::Simulated } else { Assurance::Hardware },
            series: self.series.iter().cloned().collect(),
            workloads: self.workload.iter().copied().collect(),
        }
    }
}

impl Import {
    async fn run(self, desk: &Desk) -> Result<()> {
        let shelf = self.terms.shelf(Some(self.subject.clone()), self.sealed_fields()?);
        shelf.tagging.check().map_err(|fault| anyhow!(fault))?;
        let records =
            self.read(&shelf.tagging).with_context(|| format!("nothing of {} was stored", shown(&self.file)))?;

        let (total, mut stored, mut rest) = (records.len(), 0, records.into_iter().peekable());
        let progress = ProgressBar::new(total as u64).with_finish(ProgressFinish::AndClear);
        while rest.peek().is_some() {
            let (mut records, mut size) = (BTreeMap::new(), 0);
            while let Some((id, record)) = rest.next_if(|_| size < BATCH && records.len() < PutRecords::MAX_RECORDS) {
                size += id.len() + record.0.len();
                records.insert(id, record);
            }
            let call = PutRecords { name: self.name.clone(), shelf: shelf.clone(), records, retag: self.terms.retag };
            let put = desk.client.call(&call).await;
            put.with_context(|| {
                format!("stopped with {stored} of {total} records stored; it is safe to import again")
            })?;
            stored += call.records.len();
            progress.set_position(stored as u64);
        }
        drop(progress);
        eprintln!("Stored {total} {}.", if total == 1 { "record" } else { "records" });
        Ok(())
    }

    fn read(&self, tagging: &Collection) -> Result<Vec<(String, Blob)>> {
        let bytes = read(&self.file, MAX_FILE)?;
        ensure!(bytes.len() <= MAX_FILE, "it is over the limit of {} MiB; import it in parts", MAX_FILE >> 20);
        let text = text::decode(&bytes)?;
        if text.is_guessed {
            eprintln!("cloister: {} is not UTF-8, and is read as Windows-1252", shown(&self.file));
        }
        records::read(&text.text, &self.id, tagging)
    }

    fn sealed_fields(&self) -> Result<BTreeMap<FieldPath, Sealed>> {
        let mut fields = BTreeMap::new();
        for (given, address, untrusted) in
            [(&self.sealed, false, false), (&self.address, true, false), (&self.untrusted, false, true)]
        {
            for (path, tag) in given {
                ensure!(
                    !path.eq_ignore_ascii_case(&self.id),
                    "{path} is the id, which the agent sees; choose another with --id"
                );
                let field = fields.entry(path.clone()).or_insert_with(|| Sealed::new(tag.clone()));
                ensure!(field.tag == *tag, "{path} is given two tags, {} and {tag}; keep one", field.tag);
                field.address |= address;
                field.untrusted |= untrusted;
            }
        }
        Ok(fields)
    }
}

fn tagged_field(text: &str) -> Result<(FieldPath, Tag)> {
    let (field, tag) = text.rsplit_once('=').context("write the field and its tag, as in card=customer.card")?;
    Ok((field.trim().to_owned(), tag.trim().parse()?))
}

fn lines(StoredCollection { name, shelf, records, .. }: &StoredCollection) -> Vec<String> {
    let Collection { tag, subject, sealed } = &shelf.tagging;
    let what = subject.as_ref().map_or("one item".to_owned(), |kind| format!("{records} by {kind}"));
    let hardware = if shelf.assurance == Assurance::Simulated { "real or SIMULATED" } else { "real" };
    let mut lines = vec![format!("{name}  {what}, tagged {tag}, for {hardware} hardware")];
    lines.extend(sealed.iter().map(|(path, field)| {
        let address = if field.address { ", the subject's address" } else { "" };
        format!("  sealed {path} as {}{address}{}", field.tag, if field.untrusted { ", untrusted" } else { "" })
    }));
    lines.extend(shelf.series.iter().map(|name| format!("  series {name}")));
    lines.extend(shelf.workloads.iter().map(|digest| format!("  workload {digest}")));
    lines
}
