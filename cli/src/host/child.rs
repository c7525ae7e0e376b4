//! A host for one command. It is a separate process behind the same API as any other.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, anyhow};

use super::{Listening, NO_PROXY_VARIABLES, PROXY_VARIABLES};

/// With the proxy's variables, all that the host gets of the caller's environment, which holds the secrets.
const PASSED_ON: [&str; 4] = ["PATH", "TMPDIR", "LD_LIBRARY_PATH", "CLOISTER_QEMU"];

/// It ends, with its sandboxes, when this is dropped or this process dies.
pub struct ChildHost {
    process: Child,
}

impl ChildHost {
    /// `options` are those of `cloister host serve`.
    pub fn start(home: &Path, cache: &Path, options: &[OsString]) -> anyhow::Result<(Self, Listening)> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["host", "serve", "--for-parent", "--listen", "127.0.0.1:0"]).args(options);
        let passed_on = PASSED_ON.into_iter().chain(PROXY_VARIABLES).chain(NO_PROXY_VARIABLES);
        command.env_clear().envs(passed_on.filter_map(|name| Some((name, std::env::var_os(name)?))));
        command.envs([("CLOISTER_HOME", home), ("CLOISTER_CACHE", cache)]);
        // Ctrl-C must not reach it before the run has sealed its log.
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut host = Self { process: command.spawn().context("cannot start a host")? };

        let mut line = String::new();
        BufReader::new(host.process.stdout.take().context("the host has no output")?).read_line(&mut line)?;
        match serde_json::from_str(&line) {
            Ok(listening) => Ok((host, listening)),
            Err(_) => {
                Err(anyhow!("cannot start a host: {}", host.last_words().trim().trim_start_matches("cloister: ")))
            }
        }
    }

    fn last_words(&mut self) -> String {
        drop(self.process.stdin.take());
        let mut words = String::new();
        let _ = self.process.stderr.take().map(|mut stream| stream.read_to_string(&mut words));
        words
    }
}

impl Drop for ChildHost {
    fn drop(&mut self) {
        // `wait` closes its standard input first, which is its signal to stop.
        let _ = self.process.wait();
    }
}
