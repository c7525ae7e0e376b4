//! Where state and images live.

use std::path::PathBuf;
use std::{env, fs};

use anyhow::Context;

/// Keys, ledger and settings. Only this user may read it.
pub fn home() -> anyhow::Result<PathBuf> {
    folder("CLOISTER_HOME", "XDG_DATA_HOME", ".local/share")
}

/// Images and the packages they were built from.
pub fn cache() -> anyhow::Result<PathBuf> {
    folder("CLOISTER_CACHE", "XDG_CACHE_HOME", ".cache")
}

pub fn collateral() -> anyhow::Result<PathBuf> {
    Ok(cache()?.join("collateral"))
}

fn folder(variable: &str, xdg_variable: &str, under_home: &str) -> anyhow::Result<PathBuf> {
    let named = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let path = named(variable)
        .or_else(|| Some(named(xdg_variable).or_else(|| Some(env::home_dir()?.join(under_home)))?.join("cloister")))
        .with_context(|| format!("this user has no home folder; set {variable}"))?;
    let mut builder = fs::DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder
        .recursive(true)
        .create(&path)
        .with_context(|| format!("cannot create {}; set {variable} to a folder you can write to", path.display()))?;
    Ok(std::path::absolute(path)?)
}
