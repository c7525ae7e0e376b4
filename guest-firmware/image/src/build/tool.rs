//! Runs the programs that a build needs.

use std::io;
use std::process::{Command, Stdio};

use crate::error::{Error, Result};

const LINES_SHOWN: usize = 8;

/// Runs a program from a Debian `package` to its end, and gives its standard output.
pub fn run(command: &mut Command, package: &'static str) -> Result<Vec<u8>> {
    let program = command.get_program().to_string_lossy().into_owned();
    match command.env("LC_ALL", "C").stdin(Stdio::null()).output() {
        Ok(output) if output.status.success() => Ok(output.stdout),
        Ok(output) => {
            let words = String::from_utf8_lossy(&output.stderr);
            let lines: Vec<_> = words.lines().filter(|line| !line.trim().is_empty()).collect();
            let output = match lines[lines.len().saturating_sub(LINES_SHOWN)..].join("\n") {
                last_words if last_words.is_empty() => output.status.to_string(),
                last_words => last_words,
            };
            Err(Error::Tool { program, output })
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound => Err(Error::Missing { program, package }),
        Err(error) => Err(Error::Tool { program, output: error.to_string() }),
    }
}
