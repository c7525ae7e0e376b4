//! What the demos do alike.

use std::fs::{self, File, OpenOptions};
use std::io::{BufRead, BufReader, Seek, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};
use cloister_image::{Image, Part, Store};
use cloister_protocol::host_api::Backend;

/// What the examples' files call their two parties. A demo moves them to free ports.
pub const EXAMPLE_URLS: [&str; 2] = ["https://localhost:8443", "https://localhost:9443"];

/// In `folder`, with a home of its own there, so that a demo leaves nothing in the user's ledger.
pub fn cloister(folder: &Path, arguments: &[&str]) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap_or_else(|_| "cloister".into()));
    command.args(arguments).current_dir(folder).env("CLOISTER_HOME", folder.join("home")).stdin(Stdio::null());
    command.env_remove("CLOISTER_VERIFIER").env_remove("CLOISTER_MASTER_KEY_FILE");
    command.envs(crate::places::cache().map(|cache| ("CLOISTER_CACHE", cache)));
    command
}

/// The standard output of a command that must succeed.
pub fn quietly(command: &mut Command) -> anyhow::Result<Vec<u8>> {
    let output = command.output().context("cannot start cloister")?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(output.stdout)
}

/// Exports the ledger of the home in `folder`, and shows an auditor's report without the lines that start as `except` do.
pub fn audit(folder: &Path, except: &[&str]) -> anyhow::Result<()> {
    quietly(&mut cloister(folder, &["audit", "export", "bundle.jsonl"]))?;
    let mut verify = cloister(folder, &["audit", "verify", "bundle.jsonl", "--simulate"]);
    verify.env("CLOISTER_HOME", folder.join("auditor"));
    let details = [&["  sandbox ", "  measured ", "  workload ", "Not anchored", "  - "], except].concat();
    ensure!(show(verify, &details)? == Some(0), "the bundle did not verify");
    Ok(())
}

/// A cache in `folder`, whose copy of the image measures differently.
pub fn changed_copy(image: &Image, backend: Backend, folder: &Path) -> anyhow::Result<PathBuf> {
    let (cache, mut archive) = (folder.join("host-cache"), tempfile::tempfile_in(folder)?);
    image.export(&mut archive)?;
    archive.rewind()?;
    let copy = Store::open(&cache)?.import(archive, None)?;
    pad(&copy.path(if backend == Backend::Process { Part::Supervisor } else { Part::Initrd })).map(|()| cache)
}

/// Prints what the command does, indented and without the lines that start with one of `except`. Gives its status.
pub fn show(mut command: Command, except: &[&str]) -> anyhow::Result<Option<i32>> {
    let (reader, writer) = std::io::pipe()?;
    let mut child = command.stdout(writer.try_clone()?).stderr(writer).spawn().context("cannot start cloister")?;
    drop(command);
    for line in BufReader::new(reader).lines().map_while(Result::ok) {
        if !except.iter().any(|start| line.starts_with(start)) {
            println!("   {}", shortened(&line));
        }
    }
    Ok(child.wait()?.code())
}

/// Cuts each measurement and DID to its start, which is enough to see that two differ.
fn shortened(line: &str) -> String {
    let cut = |word: &str| match word.rfind(|character: char| character.is_ascii_hexdigit()) {
        Some(last @ 96..) if word.starts_with("snp:") => format!("{word:.20}…{}", &word[last + 1..]),
        _ if word.starts_with("did:key:") && word.len() >= 56 => format!("{word:.16}…{}", word.get(56..).unwrap_or("")),
        _ => word.to_owned(),
    };
    line.split(' ').map(cut).collect::<Vec<_>>().join(" ")
}

/// Adds zeros, which change nothing about how the file runs.
fn pad(path: &Path) -> anyhow::Result<()> {
    let permissions = File::open(path)?.metadata()?.permissions();
    let padded = [fs::read(path)?, vec![0; 4]].concat();
    fs::remove_file(path)?;
    let mut file = OpenOptions::new().write(true).create_new(true).open(path)?;
    file.write_all(&padded)?;
    Ok(file.set_permissions(permissions)?)
}
