//! A folder in which a benchmark runs `cloister` and, for its baseline, the same image under bubblewrap.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cloister_image::Store;
use tempfile::TempDir;

use super::cache;

pub struct Workshop {
    program: PathBuf,
    cache: PathBuf,
    /// The image's root, unpacked.
    root: PathBuf,
    pub folder: TempDir,
}

/// It is killed when dropped.
pub struct Server(pub Child);

impl Workshop {
    pub fn new(program: PathBuf) -> Result<Self> {
        // Beside the program, since the system's temporary folder may not be on a disk.
        let (folder, cache) =
            (tempfile::tempdir_in(std::env::current_exe()?.with_file_name(""))?, std::path::absolute(cache()?)?);
        let root = Store::open(&cache)?.default_image(|_| {})?.unpacked_root()?.canonicalize()?;
        Ok(Self { program, cache, root, folder })
    }

    /// A folder of other people's packages.
    pub fn fetched(name: &str) -> Result<PathBuf> {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../target/clients").join(name);
        folder.canonicalize().with_context(|| format!("there is no target/clients/{name}; run scripts/fetch-clients"))
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn cloister(&self, home: &str) -> Command {
        let mut command = Command::new(&self.program);
        command.env("CLOISTER_HOME", self.path(home)).env("CLOISTER_CACHE", &self.cache);
        command.env_remove("CLOISTER_VERIFIER").current_dir(self.folder.path());
        command
    }

    /// Still without its command, and with no network.
    pub fn bubblewrap(&self, code: &Path) -> Command {
        let mut command = Command::new("bwrap");
        command.args(["--unshare-all", "--die-with-parent", "--clearenv", "--setenv", "PATH", "/usr/bin"]);
        command.arg("--ro-bind").arg(&self.root).arg("/").arg("--ro-bind").arg(code).arg("/work");
        command.args(["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp", "--chdir", "/work"]);
        command
    }

    /// Under bubblewrap, with this machine's network. As a server, it takes a free port.
    pub fn networked_python(&self, code: &Path, script: &str) -> Command {
        let mut command = self.bubblewrap(code);
        command.args(["--share-net", "--setenv", "PORT", "0", "python3", "-c", script]);
        command
    }
}

impl Server {
    /// With the line that it prints once it listens.
    pub fn start(command: &mut Command) -> Result<(Self, String)> {
        let (mut server, mut line) =
            (Self(command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?), String::new());
        BufReader::new(server.0.stdout.take().context("it has no output")?).read_line(&mut line)?;
        ensure!(!line.is_empty(), "{command:?} did not start");
        Ok((server, line.trim().to_owned()))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Its standard output.
pub fn succeed(command: &mut Command) -> Result<String> {
    let program = command.get_program().to_owned();
    let output = command.output().with_context(|| format!("cannot start {program:?}; is it installed?"))?;
    ensure!(output.status.success(), "{program:?}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

pub fn printed_seconds(command: &mut Command) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(succeed(command)?.trim().parse()?)?)
}
