//! Commands that judge evidence.

mod cases;
mod collateral;
mod html;
mod verdict;
mod verify;

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::process::ExitCode;

use anyhow::Context;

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

/// A file, or standard input for `-`. It stops one byte past `limit`, which the parser then refuses.
pub fn read(path: &Path, limit: usize) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut read = |source: &mut dyn Read| source.take(limit as u64 + 1).read_to_end(&mut bytes);
    let outcome = if path == "-" { read(&mut io::stdin()) } else { File::open(path).and_then(|mut it| read(&mut it)) };
    outcome.with_context(|| format!("cannot read {}", shown(path)))?;
    Ok(bytes)
}

/// Replaces `path` in one step, so that a failure leaves what was there.
pub fn write(path: &Path, bytes: &[u8]) -> anyhow::Result<()> {
    let replace = || -> io::Result<()> {
        if path.metadata().is_ok_and(|existing| !existing.is_file()) {
            return std::fs::write(path, bytes);
        }
        let folder = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let mut file = tempfile::Builder::new().make_in(folder, |name| File::create_new(name))?;
        io::Write::write_all(&mut file, bytes)?;
        path.metadata().map_or(Ok(()), |old| file.as_file().set_permissions(old.permissions()))?;
        file.persist(path)?;
        Ok(())
    };
    replace().with_context(|| format!("cannot write {}", shown(path)))
}

/// A file's name, which may come from an archive that someone else made, with nothing a terminal would obey.
pub fn shown(path: &Path) -> String {
    if path == "-" { "standard input".into() } else { path.to_string_lossy().replace(char::is_control, "?") }
}

pub fn runtime() -> anyhow::Result<tokio::runtime::Runtime> {
    Ok(tokio::runtime::Builder::new_current_thread().enable_all().build()?)
}
