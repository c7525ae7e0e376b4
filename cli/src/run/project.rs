//! A project's `cloister.toml`: what a run of its folder would otherwise need on the command line.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use cloister_attestation::parse_settings;
use cloister_image::Dependencies;
use cloister_policies::{Name, SecretName, source};
use cloister_protocol::workspace::GENERATED;
use glob::{MatchOptions, Pattern};
use serde::Deserialize;

use crate::files::{read, shown};
use crate::values::mebibytes;

pub const FILE: &str = "cloister.toml";
pub const POLICY: &str = "policy.toml";
const KEYS: [&str; 8] = ["name", "command", "policy", "secrets", "memory", "image", "exclude", "dependencies"];

#[derive(Debug)]
pub struct Project {
    pub name: Option<Name>,
    pub command: Vec<String>,
    pub policy: PathBuf,
    pub secrets: Vec<SecretName>,
    pub env: BTreeMap<String, String>,
    pub memory: Option<u32>,
    pub image: Option<String>,
    pub skip_scripts: BTreeSet<String>,
    folder: PathBuf,
    exclude: Vec<Pattern>,
    dependencies: Vec<PathBuf>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Typed {
    name: Option<String>,
    command: Vec<String>,
    policy: Option<PathBuf>,
    secrets: Vec<String>,
    env: BTreeMap<String, String>,
    memory: Option<String>,
    image: Option<String>,
    exclude: Vec<String>,
    dependencies: Option<Vec<PathBuf>>,
    skip_scripts: BTreeSet<String>,
}

impl Project {
    /// `None` if `folder` is no folder, or has no such file.
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(FILE);
        let read = || Self::parse(&read(&path, source::MAX_SIZE)?, folder).with_context(|| shown(&path));
        path.symlink_metadata().is_ok().then(read).transpose()
    }

    /// As if its file were empty.
    pub fn plain(folder: &Path) -> Result<Self> {
        Self::parse(b"", folder)
    }

    pub fn dependencies(&self, for_development: bool) -> Vec<Dependencies> {
        let skip_scripts = || self.skip_scripts.clone();
        let wanted = |file| Dependencies {
            project: self.folder.clone(),
            file: self.folder.join(file),
            skip_scripts: skip_scripts(),
            for_development,
        };
        self.dependencies.iter().map(wanted).collect()
    }

    /// Whether this path in the project is no part of its code.
    pub fn leaves_out(&self, path: &Path) -> bool {
        // A Mac's or Windows' `Data` is the `data` that its user meant.
        let options = MatchOptions { case_sensitive: false, require_literal_separator: true, ..MatchOptions::new() };
        path == FILE
            || is_env_file(path)
            || is_local(&self.folder.join(path))
            || self.exclude.iter().any(|pattern| pattern.matches_path_with(path, options))
    }

    fn parse(bytes: &[u8], folder: &Path) -> Result<Self> {
        ensure!(bytes.len() <= source::MAX_SIZE, "it is over the limit of {} bytes", source::MAX_SIZE);
        let typed: Typed = parse_settings(bytes)?;
        if let Some(key) = KEYS.iter().find(|key| typed.env.contains_key(**key)) {
            bail!("`{key}` is below [env], where it would be a variable; move it above that line");
        }
        ensure!(
            typed.env.keys().all(|name| !name.is_empty() && !name.contains('=')),
            "a name under [env] is empty or has a =; write NAME = \"value\""
        );
        let only_names = |_| anyhow!("`secrets` takes only names of variables; export each value under its name");
        let memory = typed.memory.map(|size| mebibytes(&size).map_err(|why| anyhow!("`memory`: {why}")));
        Ok(Self {
            name: typed.name.map(|name| name.trim().parse()).transpose().context("`name`")?,
            command: typed.command,
            policy: folder.join(typed.policy.unwrap_or_else(|| POLICY.into())),
            secrets: typed.secrets.iter().map(|name| name.trim().parse().map_err(only_names)).collect::<Result<_>>()?,
            env: typed.env,
            memory: memory.transpose()?,
            image: typed.image.map(|image| image.trim().to_owned()),
            skip_scripts: typed.skip_scripts,
            exclude: typed.exclude.iter().map(|text| pattern(text)).collect::<Result<_>>()?,
            dependencies: typed.dependencies.unwrap_or_else(|| dependency_files(folder).map(Into::into).collect()),
            folder: folder.to_owned(),
        })
    }
}

/// At most one for Python, and one for npm.
pub fn dependency_files(folder: &Path) -> impl Iterator<Item = &'static str> {
    let kinds = [&["uv.lock", "requirements.txt"][..], &["package-lock.json"]];
    kinds.into_iter().filter_map(move |names| names.iter().copied().find(|name| folder.join(name).is_file()))
}

/// Such files hold the values of secrets.
pub fn is_env_file(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    name.starts_with(".env.") || name.ends_with(".env") || [".envrc", ".npmrc", ".pypirc"].contains(&&*name)
}

/// History, and what was installed or generated for this machine.
pub fn is_local(path: &Path) -> bool {
    GENERATED.iter().chain(&[".git", ".DS_Store"]).any(|name| path.ends_with(name)) || path.join("pyvenv.cfg").is_file()
}

/// As in `.gitignore`, a pattern with a slash before its end starts at the top, and any other fits at any depth.
fn pattern(text: &str) -> Result<Pattern> {
    let own = text.trim().trim_end_matches('/');
    ensure!(
        !own.is_empty() && !own.starts_with('!') && !own.contains('\\') && !own.split('/').any(|part| part == ".."),
        "`exclude` lists {text:?}; write a path in the project such as \"/data\" or \"*.csv\", with no \\, .. or !"
    );
    let whole =
        if own.contains('/') { own.trim_start_matches("./").trim_start_matches('/') } else { &format!("**/{own}") };
    Pattern::new(whole).map_err(|error| anyhow!("`exclude` lists {text:?}: {}", error.msg))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Project> {
        Project::parse(text.as_bytes(), Path::new("absent"))
    }

    #[test]
    fn only_code_is_code() {
        let project = parse("exclude = ['*.csv', '/data/', './docs/old']").unwrap();
        for path in ["a.csv", "a/b.CSV", "data", "docs/old", ".env", "a/.env.local", "a/.git", "node_modules", FILE] {
            assert!(project.leaves_out(Path::new(path)), "{path}");
        }
        for path in ["a.py", "a/data", "docs", "a/docs/old", "environment.py", ".gitignore"] {
            assert!(!project.leaves_out(Path::new(path)), "{path}");
        }
    }

    #[test]
    fn a_mistake_is_named_and_no_value_is_repeated() {
        parse("name = 'a'\nsecrets = ['KEY']\nmemory = '1G'\n[env]\nA = 'b'").unwrap();
        for (text, cause) in [
            ("secrets = ['KEY=hunter2']", "only names"),
            ("\nsecrets = 'KEY=hunter2'", "line 2: write a list"),
            ("env = 'KEY=hunter2'", "write a table"),
            ("comand = []", "unknown field `comand`"),
            ("name = “a”", "curly quotes"),
            ("name = 'a b'", "`name`"),
            ("memory = 'lots'", "such as 256M"),
            ("exclude = ['data\\raw']", "with no \\"),
            ("[env]\nmemory = '1G'", "move it above"),
        ] {
            let error = format!("{:#}", parse(text).unwrap_err());
            assert!(error.contains(cause) && !error.contains("hunter2"), "{error}");
        }
    }
}
