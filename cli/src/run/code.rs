//! What a run sends: its code with its dependencies, and its workspace.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use cloister_client::{Item, Program, workspace};
use cloister_image::{Dependencies, Installed};
use cloister_protocol::workspace::FOLDER;

use super::Arguments;
use super::job::tagged;
use super::project::Project;
use crate::files::shown;
use crate::{launch, places};

/// Gives the arguments of a script too.
pub fn program(
    arguments: &Arguments,
    project: Option<&Project>,
    home: &Path,
    room: u64,
) -> Result<(Program, Vec<String>)> {
    let (first, rest) = arguments.words.split_first().context("name a script to run")?;
    let path = Path::new(first);
    if !path.is_dir() {
        return Ok((Program::script(path, room)?, rest.to_vec()));
    }
    let command = match (rest.strip_prefix(&["--".to_owned()]).unwrap_or(rest), project) {
        ([], Some(project)) => &project.command[..],
        (given, _) => given,
    };
    if command.first().is_none_or(|program| program.starts_with('-')) {
        bail!(
            "{first} is a folder, so say what to run in it: cloister run [OPTIONS] {first} -- COMMAND..., or \
             `command` in its cloister.toml"
        );
    }
    let (cache, workspace) = (places::cache()?, workspace_folder(arguments)?);
    ensure!(
        workspace.as_ref().and_then(|it| it.canonicalize().ok()) != Some(path.canonicalize()?),
        "{first} is both the code and the workspace, and code carries no tag; keep the agent in a folder of its own"
    );
    let mut own = vec![home, &cache, &arguments.output];
    own.extend(arguments.policy.iter().chain(project.map(|it| &it.policy)).chain(&workspace).map(PathBuf::as_path));
    let leaves_out = |path: &Path| project.is_some_and(|project| project.leaves_out(path));
    let mut program = Program::folder_without(path, command.to_vec(), &own, &leaves_out, room)?;
    install(project.map(|project| project.dependencies(false)).unwrap_or_default(), arguments, "", &mut program)?;
    Ok((program, Vec::new()))
}

/// Its folder and its dependencies join the code, so they are in place before anything with a tag is.
pub fn workspace(
    arguments: &Arguments,
    project: Option<&Project>,
    (home, room): (&Path, u64),
    program: &mut Program,
) -> Result<Option<Item>> {
    let Some((tag, folder)) = arguments.workspace.as_deref().map(tagged).transpose()? else { return Ok(None) };
    ensure!(folder.is_dir(), "the workspace {} is not a folder; give one file with --input", shown(&folder));
    let output = std::path::absolute(&arguments.output)?;
    let existing = output.ancestors().find_map(|path| path.canonicalize().ok()).unwrap_or_default();
    ensure!(
        !existing.starts_with(folder.canonicalize()?),
        "the agent's own files would be saved inside the workspace; name a folder outside it with --output"
    );
    let item = workspace::read(&folder, tag, &[home, &places::cache()?], room)?;
    program.add_folder(FOLDER)?;
    let mut own = Project::read(&folder)?.map_or_else(|| Project::plain(&folder), Ok)?;
    own.skip_scripts.extend(project.iter().flat_map(|project| project.skip_scripts.clone()));
    install(own.dependencies(true), arguments, &format!("{FOLDER}/"), program)?;
    Ok(Some(item))
}

pub fn workspace_folder(arguments: &Arguments) -> Result<Option<PathBuf>> {
    Ok(arguments.workspace.as_deref().map(tagged).transpose()?.map(|(_, folder)| folder))
}

fn install(files: Vec<Dependencies>, arguments: &Arguments, below: &str, program: &mut Program) -> Result<()> {
    for wanted in files {
        for (path, installed) in launch::dependencies(&arguments.image()?, &wanted)? {
            let path = format!("{below}{path}");
            match installed {
                Installed::Folder => program.add_folder(&path),
                Installed::Link(target) => program.add_link(&path, target),
                Installed::File { bytes, executable } => program.add_file(&path, bytes, executable),
            }
            .with_context(|| format!("cannot add the packages of {}", shown(&wanted.file)))?;
        }
    }
    Ok(())
}
