//! The files that every compartment of a run sees. None is written while a compartment that sees it lives.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::mount::MountFlags;

use super::{Code, Role, TRUSTED_CERTIFICATES, mounts, scratch};
use crate::step::Step;

/// Not on the agent's own file system, whose free space a child could watch.
const FOLDER: &str = "/run/shared";
const MODULE: &str = include_str!("../../../../sdk/python/agent/cloister_agent.py");
pub const MODULE_INSIDE: &str = "/run/python";

macro_rules! modules {
    ($package:literal: $($name:literal),*) => {
        [$((concat!($package, "/", $name, ".py"), include_str!(concat!("../../../../sdk/python/agent/", $package, "/", $name, ".py")))),*]
    };
}

const CELLS: [(&str, &str); 6] =
    modules!["cloister_cells": "__init__", "__main__", "channel", "figures", "results", "turns"];
const CODE_MODE: [(&str, &str); 18] = modules![
    "cloister_tools":
    "__init__",
    "__main__",
    "catalog",
    "client",
    "errors",
    "finding",
    "importer",
    "interpreter",
    "modules",
    "names",
    "offer",
    "ranking",
    "results",
    "revisions",
    "schemas",
    "service",
    "transport",
    "worker"
];

pub fn lay_out_shared(certificate: &str, hosts: &str) -> io::Result<()> {
    ["cloister_cells", "cloister_tools"]
        .iter()
        .try_for_each(|package| fs::create_dir_all(module_folder().join(package)))?;
    CELLS.iter().chain(&CODE_MODE).try_for_each(|(name, text)| fs::write(module_folder().join(name), text))?;
    fs::write(module_folder().join("cloister_agent.py"), MODULE)?;
    fs::write(path("ca.pem"), certificate)?;
    fs::write(path("hosts"), hosts)
}

/// Keeps the code for other compartments as it was claimed, since the agent can change its own.
/// Only the first call does anything.
pub fn copy_code() -> io::Result<()> {
    if path(Code::Claimed.folder()).exists() {
        return Ok(());
    }
    fs::create_dir_all(FOLDER)?;
    copy_tree(&scratch::path("work"), &path(Code::Claimed.folder()))
        .step("copy the code for other compartments (raise --memory)")
}

/// Gives later compartments the code as the first left it, with the caches that it made. That one must have ended.
pub fn share_code() -> io::Result<()> {
    remove_pipes_and_sockets(scratch::path("work")).step("check the files that the server's first start left")?;
    fs::create_dir(path(Code::Served.folder()))?;
    mounts::bind(&scratch::path("work"), &path(Code::Served.folder()), MountFlags::RDONLY)
}

pub fn module_folder() -> PathBuf {
    path(&MODULE_INSIDE[1..])
}

/// Each, and where the compartment sees it.
pub fn views(role: Role, code: Code) -> impl Iterator<Item = (PathBuf, &'static str)> {
    let code = matches!(role, Role::Child(_)).then_some((code.folder(), "/work"));
    let all = [("ca.pem", TRUSTED_CERTIFICATES), ("hosts", "/etc/hosts"), ("run", "/run")].into_iter().chain(code);
    all.map(|(name, place)| (path(name), place))
}

impl Code {
    fn folder(self) -> &'static str {
        match self {
            Self::Claimed => "code",
            Self::Served => "served",
        }
    }
}

fn path(name: &str) -> PathBuf {
    Path::new(FOLDER).join(name)
}

/// A read-only mount does not keep compartments from meeting at one.
fn remove_pipes_and_sockets(root: PathBuf) -> io::Result<()> {
    let mut folders = vec![root];
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            match entry.file_type()? {
                kind if kind.is_dir() => folders.push(entry.path()),
                kind if kind.is_file() || kind.is_symlink() => {}
                _ => fs::remove_file(entry.path())?,
            }
        }
    }
    Ok(())
}

fn copy_tree(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (source, target, kind) = (entry.path(), to.join(entry.file_name()), entry.file_type()?);
        if kind.is_dir() {
            copy_tree(&source, &target)?;
        } else if kind.is_symlink() {
            symlink(fs::read_link(source)?, target)?;
        } else {
            fs::copy(source, target)?;
        }
    }
    Ok(())
}
