//! `cloister logs`, and the file that it reads.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use cloister_client::app::Log;
use cloister_policies::Name;

use crate::values::now;

/// Past this the file is put aside, in place of the last that was.
const MAX_BYTES: u64 = 16 << 20;
const POLL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Arguments {
    name: Name,
    /// Go on printing what is added
    #[arg(long, short)]
    follow: bool,
}

pub struct LogFile(PathBuf, Mutex<File>);

impl Arguments {
    pub fn run(self) -> Result<ExitCode> {
        let path = super::folder_of(&self.name)?.join("log");
        let mut file =
            File::open(&path).with_context(|| format!("{} has never been served from this home", self.name))?;
        File::open(path.with_extension("old")).map_or(Ok(()), |mut earlier| print(&mut earlier))?;
        loop {
            let newer = File::open(&path)
                .ok()
                .filter(|named| named.metadata().ok().map(|it| it.ino()) != file.metadata().ok().map(|it| it.ino()));
            print(&mut file)?;
            match newer {
                Some(newer) => file = newer,
                None if self.follow => std::thread::sleep(POLL),
                None => return Ok(ExitCode::SUCCESS),
            }
        }
    }
}

/// The application chose these bytes, so none may steer a terminal.
fn print(file: &mut File) -> io::Result<()> {
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    let text =
        String::from_utf8_lossy(&bytes).replace(|letter: char| letter.is_control() && !"\n\t".contains(letter), "");
    io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush())
}

impl LogFile {
    pub fn open(folder: &Path) -> io::Result<Self> {
        let path = folder.join("log");
        append_to(&path).map(|file| Self(path, file.into()))
    }
}

impl Log for LogFile {
    /// A log that cannot be written must not stop the application.
    fn output(&self, bytes: &[u8]) {
        let mut file = self.1.lock().unwrap_or_else(PoisonError::into_inner);
        if file.metadata().is_ok_and(|about| about.len() > MAX_BYTES)
            && let Ok(new) = fs::rename(&self.0, self.0.with_extension("old")).and_then(|()| append_to(&self.0))
        {
            *file = new;
        }
        let _ = file.write_all(bytes);
    }

    fn notice(&self, words: &str) {
        eprintln!("cloister: {words}");
        self.output(format!("cloister: {}: {words}\n", now()).as_bytes());
    }
}

fn append_to(path: &Path) -> io::Result<File> {
    File::options().append(true).create(true).open(path)
}
