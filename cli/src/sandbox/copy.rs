//! `cloister sandbox cp`.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use cloister_client::sandboxes::{About, Fault, Order, Orders, Proxied, Request};
use cloister_client::{Error, ReturnedFiles};
use cloister_policies::{Name, Tag};
use cloister_protocol::RelativePath;

#[derive(clap::Args)]
pub struct Arguments {
    source: String,
    /// A folder gets the source under its own name. Of a folder that comes out, no file replaces one that is here
    destination: String,
    /// Of what goes in. The sandbox has it from then on
    #[arg(long, default_value_t = Tag::task_input())]
    tag: Tag,
}

impl Arguments {
    pub async fn run(self, proxy: &Proxied) -> Result<()> {
        match (inside(&self.source), inside(&self.destination)) {
            (None, Some((id, to))) => self.copy_in(&proxy.orders(&id), to).await,
            (Some((id, from)), None) => {
                let about: About = proxy.perform(&Request::About { id: id.to_string() }).await?;
                copy_out(&proxy.orders(&id), from, self.destination.as_ref(), u64::from(about.memory_mib) << 20).await
            }
            _ => bail!("write one side as ID:PATH, and the other as a path here; start that with ./ if it has a colon"),
        }
    }

    async fn copy_in(&self, orders: &Orders, to: &str) -> Result<()> {
        let source = Path::new(&self.source);
        let is_folder = to.ends_with('/') || to.is_empty() || is_folder(orders, to).await.unwrap_or(false);
        let name = source.file_name().and_then(|name| name.to_str()).filter(|_| is_folder);
        let to = if to.is_empty() { "." } else { to };
        let to = name.map_or(to.to_owned(), |name| format!("{}/{name}", to.trim_end_matches('/')));
        let (mut waiting, mut withheld) = (vec![(source.to_owned(), to)], false);
        while let Some((here, there)) = waiting.pop() {
            let unreadable = || format!("cannot read {}", here.display());
            let sent = if here != source && here.is_symlink() {
                eprintln!("cloister: {} is a link, and is left out", here.display());
                Ok(())
            } else if here.is_dir() {
                for entry in fs::read_dir(&here).with_context(unreadable)? {
                    let entry = entry?;
                    let name =
                        entry.file_name().into_string().ok().with_context(|| {
                            format!("the name of {} is not UTF-8; rename it", entry.path().display())
                        })?;
                    waiting.push((entry.path(), format!("{there}/{name}")));
                }
                orders.ask(Order::MakeFolder { path: there }).await.map(drop)
            } else {
                orders.write(&there, &fs::read(&here).with_context(unreadable)?, Some(self.tag.clone())).await.map(drop)
            };
            match sent {
                Err(Error::Order(refusal)) if refusal.fault == Fault::Withheld => withheld = true,
                Err(Error::Order(refusal)) if refusal.fault == Fault::Exists && here.is_dir() => {}
                sent => sent?,
            }
        }
        if withheld {
            eprintln!(
                "cloister: it was sent; whether it was stored is withheld, as \"caller\" may not have all that the sandbox has read"
            );
        }
        Ok(())
    }
}

/// Hard links would let a small disk return any number of bytes, so all of it must fit in `room`.
async fn copy_out(orders: &Orders, from: &str, to: &Path, mut room: u64) -> Result<()> {
    let name = Path::new(from).file_name().filter(|_| to.is_dir());
    let to = name.map_or(to.to_owned(), |name| to.join(name));
    let whole =
        orders.files(Order::Stat { path: from.into() }).await?.pop().context("the sandbox did not describe it")?;
    if !whole.is_folder {
        let beside = to.parent().filter(|folder| *folder != Path::new("")).unwrap_or(".".as_ref());
        let mut file =
            tempfile::NamedTempFile::new_in(beside).with_context(|| format!("cannot write in {}", beside.display()))?;
        read(orders, from, |bytes| file.write_all(bytes)).await?;
        return file.persist(&to).map(drop).with_context(|| format!("cannot write {}", to.display()));
    }
    // The agent chose these names.
    let mut files = ReturnedFiles::new(PathBuf::from(&to));
    fs::create_dir_all(&to)?;
    for file in
        orders.files(Order::List { path: from.into(), depth: u32::MAX }).await?.iter().filter(|it| !it.is_folder)
    {
        let name = file
            .path
            .strip_prefix(&whole.path)
            .map(|name| RelativePath::try_from(name.trim_start_matches('/').to_owned()));
        match name.and_then(Result::ok).filter(|_| file.link.is_none()) {
            Some(name) => {
                files.begin(&name)?;
                read(orders, &file.path, |bytes| {
                    room = room
                        .checked_sub(bytes.len() as u64)
                        .ok_or(io::Error::other("the folder is larger than the sandbox's memory"))?;
                    files.write(bytes)
                })
                .await?;
            }
            None => eprintln!("cloister: {:?} is left out; only plain files with plain names come back", file.path),
        }
    }
    Ok(())
}

async fn read(orders: &Orders, path: &str, mut write: impl FnMut(&[u8]) -> io::Result<()>) -> Result<()> {
    let mut answers = orders.give(Order::Read { path: path.into() }, None, &[]).await?;
    while let Some((_, bytes)) = answers.next().await? {
        write(&bytes)?;
    }
    Ok(())
}

async fn is_folder(orders: &Orders, path: &str) -> Result<bool> {
    Ok(orders.files(Order::Stat { path: path.into() }).await?.iter().any(|file| file.is_folder))
}

fn inside(place: &str) -> Option<(Name, &str)> {
    place.split_once(':').and_then(|(id, path)| Some((id.parse().ok()?, path)))
}
