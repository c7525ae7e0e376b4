//! `cloister init`: a starting `policy.toml` and `cloister.toml` for a project.

mod entry;
mod policy;
mod survey;

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use cloister_policies::SecretName;
use toml::Value;

use self::entry::Entry;
use self::survey::{Survey, slashed};
use crate::files::shown;
use crate::run::project::{FILE, POLICY, dependency_files};
use crate::run::read_policy;

const RECIPE: &str = "image.toml";

#[derive(clap::Args)]
pub struct Arguments {
    /// The project. No file that is there is ever replaced
    #[arg(value_name = "DIR", default_value = ".")]
    folder: PathBuf,
}

pub fn run(Arguments { folder }: &Arguments) -> Result<ExitCode> {
    ensure!(folder.is_dir(), "{} is not a folder; name the one that holds the project", shown(folder));
    let survey = Survey::of(folder);
    let entry = entry::find(folder, &survey).filter(|it| !it.command.iter().any(|word| survey.could_expose(word)));
    let (draft, mut secrets) = policy::draft(folder, &survey, entry.as_ref().is_some_and(|entry| entry.listens));
    if !create(&folder.join(POLICY), &draft)? {
        secrets = read_policy(&folder.join(POLICY)).map(|it| policy::secrets_of(&it.policy)).unwrap_or_default();
    }
    let needs_node = folder.join("package.json").is_file();
    if !create(&folder.join(FILE), &settings(folder, &survey, entry.as_ref(), &secrets, needs_node))? {
        return Ok(ExitCode::SUCCESS);
    }
    if needs_node && create(&folder.join(RECIPE), "name = \"node\"\ndebian = [\"git\", \"nodejs\"]\n")? {
        eprintln!(
            "The default image has no Node. Build one that has: cloister image build {}",
            shown(&folder.join(RECIPE))
        );
    }
    match entry {
        None => eprintln!("No entry point was found. Set `command` in {FILE}."),
        Some(Entry { listens, .. }) => {
            let verb = if listens { "serve" } else { "run" };
            eprintln!("Read both files, export the secrets, and then: cloister {verb} --simulate {}", shown(folder));
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn settings(
    folder: &Path,
    survey: &Survey,
    entry: Option<&Entry>,
    secrets: &BTreeSet<SecretName>,
    needs_node: bool,
) -> String {
    let list = |words: Vec<String>| Value::from(words).to_string();
    let dependencies: Vec<String> = dependency_files(folder).map(Into::into).collect();
    let mut lines = vec![
        format!("name = {}", Value::from(name(folder))),
        match entry {
            Some(entry) => format!("command = {}", list(entry.command.clone())),
            None => "# command = [\"python3\", \"main.py\"]".into(),
        },
        format!("policy = \"{POLICY}\""),
        format!("secrets = {}", list(secrets.iter().map(ToString::to_string).collect())),
    ];
    let unplaced = survey.secrets.difference(secrets);
    lines.extend(
        unplaced
            .map(|name| format!("# {name} looks like a secret. Give it to a party in the policy, and list it above.")),
    );
    // An MCP client's file holds its servers' keys.
    let excluded = survey.mcp_files.iter().map(|file| format!("/{}", glob::Pattern::escape(&slashed(file))));
    lines.extend([
        format!("memory = \"{}\"", if dependencies.is_empty() { "512M" } else { "1G" }),
        format!("image = \"{}\"", if needs_node { "node" } else { cloister_image::DEFAULT }),
        format!("dependencies = {}", list(dependencies)),
        "# Code carries no tag, so list any private data here. .env files, .git and installed packages are left out anyway.".into(),
        format!("exclude = {}", list(["/output".to_owned()].into_iter().chain(excluded).collect())),
        "\n[env]".into(),
    ]);
    if survey.code.keys().any(|path| path.starts_with("src/") && path.ends_with(".py")) {
        lines.push("PYTHONPATH = \"/work/src\"".into());
    }
    lines.extend(survey.settings.iter().map(|name| format!("# {name} = \"\"")));
    lines.join("\n") + "\n"
}

fn name(folder: &Path) -> String {
    let whole = folder.canonicalize().unwrap_or_default();
    let given = whole.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
    let parts = given.split(|it: char| !it.is_ascii_alphanumeric()).filter(|part| !part.is_empty());
    let name = Vec::from_iter(parts).join("-");
    if name.parse::<cloister_policies::Name>().is_ok() { name } else { "agent".into() }
}

/// Whether it was written.
fn create(path: &Path, text: &str) -> Result<bool> {
    match File::create_new(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            eprintln!("Kept {} as it is", shown(path));
            Ok(false)
        }
        file => {
            file.and_then(|mut it| it.write_all(text.as_bytes()))
                .with_context(|| format!("cannot write {}", shown(path)))?;
            eprintln!("Wrote {}", shown(path));
            Ok(true)
        }
    }
}
