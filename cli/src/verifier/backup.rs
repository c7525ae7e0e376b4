//! `cloister verifier backup` and `restore`. They work on the database itself, so only its operator can run them.

use std::fs::File;
use std::io::{BufReader, BufWriter, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish};

use crate::files::{Readers, replace};
use crate::interrupt::runtime;
use crate::owner::VerifierFiles;

#[derive(clap::Args)]
pub struct Arguments {
    file: PathBuf,
    #[command(flatten)]
    files: VerifierFiles,
}

impl Arguments {
    pub fn back_up(self) -> Result<()> {
        let (verifier, progress) =
            (self.files.open()?, ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear));
        replace(&self.file, Readers::ThisUser, move |file| {
            let out = progress.wrap_write(BufWriter::new(file.get_ref().try_clone()?));
            Ok(runtime()?.block_on(verifier.back_up(out))?.flush()?)
        })?;
        eprintln!(
            "Wrote {}. It holds neither the identity key nor the master key; keep those apart.",
            self.file.display()
        );
        Ok(())
    }

    pub fn restore(self) -> Result<()> {
        let file = File::open(&self.file).with_context(|| format!("cannot read {}", self.file.display()))?;
        let progress = ProgressBar::new(file.metadata()?.len()).with_finish(ProgressFinish::AndClear);
        let rows = self.files.storage()?.restore(BufReader::new(progress.wrap_read(file)))?;
        progress.finish_and_clear();
        eprintln!(
            "Restored {rows} rows. Whatever was revoked, erased or used up since the backup is back: do it again."
        );
        Ok(())
    }
}
