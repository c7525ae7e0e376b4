//! Builds OVMF for SEV-SNP and TDX from Debian's source package, with the changes in `guest-firmware/ovmf`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

const SUITE: &str = "trixie";
/// Our patches and the RTMR prediction are for this release. Debian's own patches may move on.
const UPSTREAM: &str = "edk2_2025.02.orig.tar.xz";
const UPSTREAM_SHA256: &str = "b63b6053d6d89c74d9291f9e96fde1584be99e6fb9c169ba9511505129d6b049";
const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";
const TOOLS: [&str; 9] = ["apt-get", "gcc", "g++", "iasl", "make", "nasm", "patch", "python3", "xz"];
const PACKAGES: &str = "build-essential acpica-tools debian-archive-keyring nasm python3 uuid-dev xz-utils";

/// Each flavour's name, its platform files without the extension, and the folder that edk2 builds it in.
const FLAVOURS: [(&str, &str, &str); 2] =
    [("snp", "OvmfPkg/AmdSev/AmdSevX64", "AmdSev"), ("tdx", "OvmfPkg/IntelTdx/IntelTdxX64", "IntelTdx")];

#[derive(clap::Args)]
pub struct Arguments {
    /// A Debian mirror [default: the one that apt uses here]
    #[arg(long)]
    mirror: Option<String>,
    /// Compiler processes at a time [default: one for each CPU]
    #[arg(long)]
    jobs: Option<std::num::NonZeroUsize>,
}

pub fn run(arguments: Arguments) -> Result<()> {
    for tool in TOOLS {
        let found = Command::new(tool).arg("--help").stdout(Stdio::null()).stderr(Stdio::null()).status();
        found.with_context(|| format!("cannot run {tool}; install the Debian packages {PACKAGES}"))?;
    }
    let jobs = arguments.jobs.map_or_else(std::thread::available_parallelism, Ok)?.to_string();
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").canonicalize()?;
    let output = workspace.join("target/ovmf");
    let work = output.join("work");
    if work.exists() {
        fs::remove_dir_all(&work)?;
    }
    let source = work.join("edk2");
    fs::create_dir_all(&source)?;

    eprintln!("Fetching edk2 from Debian {SUITE}");
    for (archive, strip) in download(&work, arguments.mirror)?.iter().zip(["1", "0"]) {
        capture(Command::new("tar").args(["--strip-components", strip, "-xf"]).arg(archive).current_dir(&source))?;
    }
    let series = fs::read_to_string(source.join("debian/patches/series"))?;
    for name in entries(&series) {
        apply(&source, &source.join("debian/patches").join(name))?;
    }
    harden(&source, &workspace.join("guest-firmware/ovmf"))?;

    let log = output.join("build.log");
    fs::write(&log, "")?;
    eprintln!("Building edk2's tools; {} follows the work", log.display());
    shell(&source, &log, &format!("make -C BaseTools/Source/C -j{jobs}"))?;
    for (name, platform, folder) in FLAVOURS {
        eprintln!("Building the {name} flavour");
        let build = format!("build -a X64 -t GCC5 -b RELEASE -n {jobs} -p {platform}.dsc");
        shell(&source, &log, &format!(". ./edksetup.sh && {build}"))?;
        let image = output.join(format!("OVMF.{name}.fd"));
        fs::copy(source.join(format!("Build/{folder}/RELEASE_GCC5/FV/OVMF.fd")), &image)?;
        println!("{}", image.display());
    }
    Ok(())
}

/// Fetches the upstream archive and Debian's. apt checks both against the signed index, in a state folder of our own.
fn download(work: &Path, mirror: Option<String>) -> Result<[PathBuf; 2]> {
    let mirror = mirror.map_or_else(configured_mirror, Ok)?;
    ensure!(!mirror.contains(char::is_whitespace), "--mirror must be one URL");
    fs::create_dir_all(work.join("lists/partial"))?;
    fs::write(work.join("sources.list"), format!("deb-src [signed-by={KEYRING}] {mirror} {SUITE} main\n"))?;
    let apt = |arguments: &[&str]| {
        let mut apt = Command::new("apt-get");
        for (option, path) in [("Etc::sourcelist", "sources.list"), ("State::lists", "lists"), ("Cache", "")] {
            apt.arg("-o").arg(format!("Dir::{option}={}", work.join(path).display()));
        }
        capture(apt.args(["-o", "Dir::Etc::sourceparts=-"]).args(arguments).current_dir(work))
    };
    apt(&["update", "--error-on=any"])?;
    for part in ["--tar-only", "--diff-only"] {
        apt(&["source", "--download-only", part, "edk2"])?;
    }
    let sum = capture(Command::new("sha256sum").arg(UPSTREAM).current_dir(work));
    ensure!(sum.is_ok_and(|sum| sum.starts_with(UPSTREAM_SHA256)), "Debian {SUITE} no longer has our {UPSTREAM}");
    let debian = files(work, ".debian.tar.xz")?.pop().context("apt fetched no Debian patches")?;
    Ok([work.join(UPSTREAM), debian])
}

fn configured_mirror() -> Result<String> {
    let mirrors = capture(Command::new("apt-get").args(["indextargets", "--format", "$(REPO_URI)", "Label: Debian"]))?;
    Ok(mirrors.lines().next().context("apt knows no Debian mirror here; name one with --mirror")?.to_owned())
}

fn harden(source: &Path, changes: &Path) -> Result<()> {
    for patch in files(changes, ".patch")? {
        // edk2's lines end in CRLF, and those of our patches do not.
        for file in fs::read_to_string(&patch)?.lines().filter_map(|line| line.strip_prefix("+++ b/")) {
            rewrite(&source.join(file), |text| text.replace("\r\n", "\n"))?;
        }
        apply(source, &patch)?;
    }
    let removed = fs::read_to_string(changes.join("removed.txt"))?;
    let removed: Vec<_> = entries(&removed).collect();
    for (_, platform, _) in FLAVOURS {
        for extension in ["dsc", "fdf"] {
            rewrite(&source.join(platform).with_extension(extension), |text| without(text, &removed))?;
        }
    }
    Ok(())
}

/// Drops each line that holds one of `removed`, with the block that it opens.
fn without(text: &str, removed: &[&str]) -> String {
    let mut in_block = false;
    let kept = text.split_inclusive('\n').filter(|line| {
        let dropped = in_block || removed.iter().any(|part| line.contains(part));
        in_block = if in_block { line.trim() != "}" } else { dropped && line.trim_end().ends_with('{') };
        !dropped
    });
    kept.collect()
}

fn entries(list: &str) -> impl Iterator<Item = &str> {
    list.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'))
}

fn files(folder: &Path, suffix: &str) -> Result<Vec<PathBuf>> {
    let mut paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.retain(|path| path.to_string_lossy().ends_with(suffix));
    paths.sort();
    Ok(paths)
}

fn rewrite(path: &Path, change: impl FnOnce(&str) -> String) -> Result<()> {
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(fs::write(path, change(&text))?)
}

fn apply(source: &Path, patch: &Path) -> Result<()> {
    capture(Command::new("patch").args(["-p1", "--binary", "--fuzz=0", "--force", "-i"]).arg(patch).current_dir(source))
        .map(drop)
}

fn shell(source: &Path, log: &Path, script: &str) -> Result<()> {
    let file = fs::File::options().append(true).open(log)?;
    let mut bash = Command::new("bash");
    // edk2 takes many settings from the environment.
    bash.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path))).env("SOURCE_DATE_EPOCH", "0");
    let status = bash.args(["-c", script]).current_dir(source).stdout(file.try_clone()?).stderr(file).status()?;
    ensure!(status.success(), "`{script}` failed; see {}. It needs the Debian packages {PACKAGES}", log.display());
    Ok(())
}

fn capture(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    ensure!(output.status.success(), "{command:?} failed:\n{out}{err}");
    Ok(out)
}

#[test]
fn a_removed_module_takes_its_block_with_it() {
    let text = "  A.inf {\r\n    Kept\r\n  }\r\n  B.inf {\r\n    Library\r\n  }\r\n  C.inf\r\n  D.inf\r\n";
    assert_eq!(without(text, &["B.inf", "C.inf"]), "  A.inf {\r\n    Kept\r\n  }\r\n  D.inf\r\n");
}
