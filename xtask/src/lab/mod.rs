//! Runs a command where there is a real KVM: here if the CPU has VMX or SVM, and else in an emulated machine that has.
//!
//! That machine sees this one's files, with its own changes laid over them in memory, and has no network.

mod parts;

use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result};
use cloister_host::vm::Platform;

/// With AMD-V. AVX is left out because it emulates slowly.
const CPU: &str = "EPYC,+svm,+npt,-avx,-avx2,-fma,-f16c,check=off";
const LAB_FAILED: u8 = 125;

#[derive(clap::Args)]
pub struct Arguments {
    /// The emulated machine's CPUs. With more than one, its kernel has been seen to crash
    #[arg(long, default_value_t = 1)]
    cpus: u8,
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    command: Vec<OsString>,
}

pub fn run(Arguments { cpus, command }: Arguments) -> Result<ExitCode> {
    execute(&command, cpus).map(ExitCode::from)
}

pub fn has_kvm() -> bool {
    Platform::this_machine().check_kvm().is_ok()
}

/// Gives the command's status. It has no standard input.
pub fn execute(command: &[OsString], cpus: u8) -> Result<u8> {
    if has_kvm() {
        let status = Command::new(&command[0]).args(&command[1..]).stdin(Stdio::null()).status();
        let status = status.with_context(|| format!("cannot run {}", command[0].display()))?;
        return Ok(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8);
    }
    let (parts, folder) = (parts::fetch()?, tempfile::tempdir()?);
    fs::write(folder.path().join("initrd"), parts.initrd(&script(command)?)?)?;

    let mut qemu = Command::new("qemu-system-x86_64");
    qemu.args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-accel", "tcg", "-machine", "q35"]);
    qemu.args(["-cpu", CPU, "-smp", &cpus.to_string(), "-m", "3G", "-serial", "file:console", "-initrd", "initrd"]);
    qemu.arg("-kernel").arg(parts.kernel());
    qemu.args(["-append", "console=ttyS0 quiet panic=-1 mitigations=off nokaslr no_timer_check cryptomgr.notests"]);
    qemu.args(["-virtfs", "local,path=/,mount_tag=outside,security_model=none,readonly=on,multidevs=remap"]);
    qemu.args(["-device", "virtio-serial-pci"]);
    for (number, path) in (1..).zip(["/dev/stdout", "/dev/stderr", "status"]) {
        qemu.args(["-chardev", &format!("file,id=port{number},path={path}")]);
        qemu.args(["-device", &format!("virtserialport,chardev=port{number},nr={number}")]);
    }
    // Through pipes, since QEMU opens its outputs again by name, which would empty a file.
    qemu.current_dir(&folder).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut qemu = qemu.spawn().context("cannot start QEMU; install it with scripts/install-packages")?;
    let (output, errors) = (qemu.stdout.take(), qemu.stderr.take());
    std::thread::scope(|scope| {
        scope.spawn(|| errors.map(|mut errors| io::copy(&mut errors, &mut io::stderr())));
        output.map(|mut output| io::copy(&mut output, &mut io::stdout()));
    });
    qemu.wait().and_then(|_| io::stdout().flush())?;

    let read = |name| String::from_utf8_lossy(&fs::read(folder.path().join(name)).unwrap_or_default()).into_owned();
    match read("status").trim().parse() {
        Ok(status) => Ok(status),
        Err(_) => {
            eprintln!("The lab ended before the command did. Its console said:\n{}", read("console"));
            Ok(LAB_FAILED)
        }
    }
}

/// The command in this folder and with this environment, for a shell.
fn script(command: &[OsString]) -> Result<Vec<u8>> {
    let mut script =
        [b"cd", &quoted(std::env::current_dir()?.as_os_str())[..], b" && exec /usr/bin/env -i --"].concat();
    let variables = std::env::vars_os().map(|(name, value)| OsString::from_iter([name, "=".into(), value]));
    variables.chain(command.iter().cloned()).for_each(|word| script.extend(quoted(&word)));
    Ok(script)
}

/// With a space in front.
fn quoted(word: &OsStr) -> Vec<u8> {
    let pieces = Vec::from_iter(word.as_bytes().split(|byte| *byte == b'\''));
    [b" '", &pieces.join(&b"'\\''"[..])[..], b"'"].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_reach_the_command_unchanged() {
        let words = ["printf", "%s|", "it's", "$HOME `id`", "", "a\nb"].map(OsString::from);
        let output = Command::new("sh").arg("-c").arg(OsStr::from_bytes(&script(&words).unwrap())).output().unwrap();
        assert_eq!(output.stdout, b"it's|$HOME `id`||a\nb|");
    }
}
