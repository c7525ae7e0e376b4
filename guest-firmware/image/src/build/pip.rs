//! Chooses, fetches and installs wheels. Debian's pip does it under the image's Python, so wheels and markers are
//! judged by the interpreter that will run them, and one lock is always installed by one version of pip.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use super::debian::Debian;
use super::kept::Kept;
use super::tree::Tree;
use super::{python, tool};
use crate::error::{Context, Error, Result};
use crate::lock::Wheel;
use crate::recipe::Wanted;
use crate::store::Staging;
use crate::{Package, Progress, files};

const RUN_PIP: &str = include_str!("run_pip.py");

pub struct Pip<'a> {
    /// Debian's packages, unpacked.
    tree: &'a Path,
    folder: PathBuf,
    kept: &'a Kept,
}

impl<'a> Pip<'a> {
    pub fn new(debian: &Debian, pip: &Package, tree: &'a Path, staging: &Staging, kept: &'a Kept) -> Result<Self> {
        let folder = staging.folder("pip")?;
        debian.unpack(pip, &folder)?;
        Ok(Self { tree, folder, kept })
    }

    pub fn resolve(&self, wanted: &Wanted, progress: &mut dyn FnMut(Progress)) -> Result<Vec<Wheel>> {
        self.choose(wanted.pip.iter().map(Into::into).collect(), progress)
    }

    /// `arguments` are requirements, or options that name lists of them.
    pub fn choose(&self, arguments: Vec<OsString>, progress: &mut dyn FnMut(Progress)) -> Result<Vec<Wheel>> {
        progress(Progress::step("choosing and downloading wheels"));
        let pin = |path: PathBuf| {
            let file = files::name(&path).to_owned();
            let wheel = Wheel { sha256: self.kept.keep(&path, "whl")?, file };
            let no_wheel = || Error::Pip(format!("{:?} is not a wheel", files::name(&path)));
            Some(wheel).filter(Wheel::is_plain).ok_or_else(no_wheel)
        };
        self.download(arguments)?.into_iter().map(pin).collect()
    }

    /// They must have been fetched.
    pub fn install(&self, wheels: &[Wheel], into: &mut Tree, progress: &mut dyn FnMut(Progress)) -> Result<()> {
        progress(Progress::step("installing wheels"));
        // pip can write only here. Its own code and the interpreter's are elsewhere, so no wheel can replace them.
        let work = self.folder.join("work");
        files::create_folder(&work)?;
        for wheel in wheels {
            let (kept, named) = (self.kept.path(wheel.sha256, "whl"), work.join(&wheel.file));
            fs::copy(&kept, named).cannot("copy", &kept)?;
        }
        let mut pip = python::command(self.tree);
        pip.arg("-B").current_dir(&work).env_clear().env("PIP_CONFIG_FILE", "/dev/null").env("TMPDIR", &work);
        self.start(&mut pip, "install").args(["--no-index", "--find-links=.", "--no-deps", "--no-cache-dir"]);
        pip.args(["--ignore-installed", "--no-compile", "--root=installed", "--prefix=/usr"]);
        run(pip.args(wheels.iter().map(requirement)))?;

        progress(Progress::step("compiling the wheels' Python"));
        python::compile_packages(self.tree, Path::new("../pip/work/installed/usr/local/lib"), "/usr/local/lib")?;
        into.graft(&work.join("installed"))
    }

    pub fn fetch(&self, wheels: &[Wheel], progress: &mut dyn FnMut(Progress)) -> Result<()> {
        let missing = || wheels.iter().filter(|wheel| !self.kept.has(wheel.sha256, "whl"));
        let pins: String = missing().map(|it| format!("{} --hash=sha256:{}\n", requirement(it), it.sha256)).collect();
        if pins.is_empty() {
            return Ok(());
        }
        progress(Progress::step("downloading wheels"));
        let list = self.folder.join("requirements.txt");
        fs::write(&list, pins).cannot("write", &list)?;
        for path in self.download(["--no-deps".into(), "--requirement".into(), list.into()])? {
            self.kept.keep(&path, "whl")?;
        }
        missing().next().map_or(Ok(()), |wheel| Err(Error::NotLocked(wheel.file.clone())))
    }

    /// With the user's configuration and variables, which name their indexes.
    fn download(&self, arguments: impl IntoIterator<Item = OsString>) -> Result<Vec<PathBuf>> {
        let downloads = self.folder.join("downloads");
        let mut pip = python::command(self.tree);
        for (name, _) in env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"PYTHON")) {
            pip.env_remove(name);
        }
        pip.env("PIP_REQUIRE_VIRTUALENV", "0");
        run(self.start(&mut pip, "download").arg("--dest").arg(&downloads).args(arguments))?;
        files::entries(&downloads)
    }

    fn start<'c>(&self, python: &'c mut Command, verb: &str) -> &'c mut Command {
        python.env("PYTHONHOME", self.tree.join("usr"));
        python.env("PYTHONPATH", self.folder.join("usr/lib/python3/dist-packages"));
        python.env("PYTHONPYCACHEPREFIX", self.folder.join("bytecode"));
        python.args(["-c", RUN_PIP, verb, "--only-binary=:all:", "--no-input", "--disable-pip-version-check"])
    }
}

fn requirement(wheel: &Wheel) -> String {
    let (name, version) = wheel.name_and_version();
    format!("{name}=={version}")
}

fn run(pip: &mut Command) -> Result<()> {
    tool::run(pip, "libc6").map(drop).map_err(|error| match error {
        Error::Tool { output, .. } if output.contains("Expected sha256") => {
            let named = output.lines().rev().find_map(|line| line.split_once(" from "));
            Error::NotLocked(named.map_or("a wheel", |(requirement, _)| requirement.trim()).into())
        }
        Error::Tool { output, .. } => Error::Pip(output),
        other => other,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs `code` in pip's place, in the folder `inside`.
    fn guarded(verb: &str, code: &str) -> (Result<()>, tempfile::TempDir) {
        let folder = tempfile::tempdir().unwrap();
        let inside = folder.path().join("inside");
        let requirements = "class InstallRequirement: pass";
        for (name, text) in [("__init__.py", ""), ("__main__.py", code), ("_internal/req/req_install.py", requirements)]
        {
            files::replace(&inside.join("pip").join(name), text.as_bytes()).unwrap();
        }
        (run(Command::new("python3").current_dir(inside).args(["-Bc", RUN_PIP, verb])), folder)
    }

    #[test]
    fn pip_can_start_no_build() {
        let (outcome, folder) = guarded("download", "import subprocess; subprocess.run(['touch', 'built'])");
        assert!(outcome.unwrap_err().to_string().contains("would have to be built from source"));
        assert!(!folder.path().join("inside/built").exists());
        guarded("download", "import subprocess").0.unwrap();
    }

    #[test]
    fn a_wheel_is_installed_only_inside_its_folder() {
        let (outcome, folder) = guarded("install", "open('../inside-not', 'w')");
        assert!(outcome.unwrap_err().to_string().contains("outside the image"));
        assert!(!folder.path().join("inside-not").exists());
        let (outcome, folder) = guarded("install", "open('command', 'w')");
        assert!(outcome.is_ok() && folder.path().join("inside/command").exists());
    }
}
