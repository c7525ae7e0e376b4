//! The short file in which a user says what an image of their own holds.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use cloister_attestation::parse_settings;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::files;
use crate::store::check_name;

const MAX_SIZE: u64 = 64 << 10;

/// Packages to add to the default root, or an OCI archive to take its place.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Recipe {
    pub name: Option<String>,
    pub(crate) wanted: Wanted,
    pub(crate) oci: Option<PathBuf>,
}

/// The packages as they were asked for. A lock keeps this, so that it is not taken for another recipe's.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Wanted {
    pub debian: BTreeSet<String>,
    pub pip: BTreeSet<String>,
    pub npm: BTreeSet<String>,
    /// npm packages that the user knows to work without their install scripts.
    pub skip_scripts: BTreeSet<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Typed {
    name: Option<String>,
    debian: Vec<String>,
    pip: Vec<String>,
    npm: Vec<String>,
    skip_scripts: Vec<String>,
    oci: Option<String>,
}

impl Recipe {
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = files::read(path, MAX_SIZE)?;
        let malformed = |reason| Error::Malformed { path: path.into(), kind: "an image recipe", reason };
        Self::parse(&bytes, path.parent().unwrap_or(Path::new(""))).map_err(malformed)
    }

    fn parse(bytes: &[u8], folder: &Path) -> Result<Self, String> {
        let typed: Typed = parse_settings(bytes).map_err(|error| error.to_string())?;
        let name = typed.name.map(|name| name.trim().to_owned());
        name.as_deref().map(check_name).transpose().map_err(|error| error.to_string())?;
        let wanted = Wanted {
            debian: list("debian", &typed.debian, is_debian_package, r#""jq" or "jq=1.7.1-6""#)?,
            pip: list("pip", &typed.pip, is_requirement, r#""pandas" or "pandas[excel]>=2.2""#)?,
            npm: list("npm", &typed.npm, is_npm_dependency, r#""zod" or "@scope/name@^3.1""#)?,
            skip_scripts: list("skip_scripts", &typed.skip_scripts, is_npm_name, r#""esbuild""#)?,
        };
        let mut npm_names = BTreeSet::new();
        if let Some((twice, _)) = wanted.npm.iter().map(|it| split_npm(it)).find(|(name, _)| !npm_names.insert(*name)) {
            return Err(format!("`npm` asks for two versions of {twice}; keep one"));
        }
        let has_packages = [&wanted.debian, &wanted.pip, &wanted.npm].iter().any(|list| !list.is_empty());
        match typed.oci.as_deref().map(str::trim) {
            Some("") => Err("`oci` is empty; name the file that `docker save -o FILE` wrote".into()),
            Some(_) if !wanted.is_empty() => {
                Err("`oci` is the whole root, so no packages can be added; install them in that image".into())
            }
            None if !has_packages => Err("it asks for nothing; add a `debian`, `pip` or `npm` list, or `oci`".into()),
            oci => Ok(Self { name, wanted, oci: oci.map(|archive| folder.join(archive)) }),
        }
    }
}

impl Wanted {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// The name and the range of `name@range`. With no range, any version will do.
pub(crate) fn split_npm(dependency: &str) -> (&str, &str) {
    dependency.rsplit_once('@').filter(|(name, _)| !name.is_empty()).unwrap_or((dependency, "*"))
}

pub(crate) fn is_npm_name(name: &str) -> bool {
    match name.strip_prefix('@').and_then(|scoped| scoped.split_once('/')) {
        Some((scope, name)) => is_word(scope, "._-") && is_word(name.trim_start_matches('_'), "._-"),
        None => is_word(name, "._-") && !is_archive(name),
    }
}

pub(crate) fn is_npm_version(version: &str) -> bool {
    is_word(version, ".+-") && !is_archive(version)
}

/// It starts with a letter or a digit, so no tool takes it for an option or a path.
pub(crate) fn is_word(text: &str, punctuation: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_alphanumeric()) && has_only(text, punctuation)
}

fn list(key: &str, items: &[String], is_valid: fn(&str) -> bool, example: &str) -> Result<BTreeSet<String>, String> {
    let check = |item: &String| match is_valid(item.trim()) {
        true => Ok(item.trim().to_owned()),
        false => Err(format!(
            "`{key}` lists {item:?}; write each package in its own quotes, like {example}, and no path, URL or option"
        )),
    };
    items.iter().map(check).collect()
}

/// To apt, a hyphen at the end means that the package is not wanted.
fn is_debian_package(text: &str) -> bool {
    let (name, version) = text.split_once('=').unwrap_or((text, "0"));
    is_word(name, "+.-") && is_word(version, "+.-~:") && !text.ends_with('-')
}

pub(crate) fn is_requirement(text: &str) -> bool {
    let (name, rest) = text.split_at(text.find(['[', '<', '>', '=', '!', '~']).unwrap_or(text.len()));
    is_word(name.trim_end(), "._-") && has_only(rest, " ._-[],<>=!~*+") && !is_archive(text)
}

fn is_npm_dependency(text: &str) -> bool {
    let (name, range) = split_npm(text);
    is_npm_name(name) && has_only(range, " .^~<>=|*+-") && !range.starts_with('.') && !is_archive(range)
}

/// pip and npm take such a name for a file's, and may build what is in it.
fn is_archive(text: &str) -> bool {
    [".whl", ".zip", ".tgz", ".tar", ".tar.gz"].iter().any(|ending| text.to_ascii_lowercase().ends_with(ending))
}

pub(crate) fn has_only(text: &str, punctuation: &str) -> bool {
    text.chars().all(|letter| letter.is_ascii_alphanumeric() || punctuation.contains(letter))
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "name = 'charts'\ndebian = ['jq']\npip = ['pandas >= 2', 'six']\nnpm = ['@scope/name@^3']\n";

    fn parse(text: impl AsRef<[u8]>) -> Result<Recipe, String> {
        Recipe::parse(text.as_ref(), Path::new("folder"))
    }

    #[test]
    fn a_recipe_means_the_same_however_it_was_saved_or_ordered() {
        let clean = parse(TEXT).unwrap();
        assert_eq!(clean.name.as_deref(), Some("charts"));
        assert_eq!(Vec::from_iter(&clean.wanted.pip), ["pandas >= 2", "six"]);
        let windows = format!("\u{feff}{}", TEXT.replace('\n', "\r\n"));
        let utf16: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let reordered = TEXT.replace("'pandas >= 2', 'six'", "' six', 'pandas >= 2', 'six',");
        for saved in [windows.as_bytes(), &utf16, TEXT.replace('\n', "\r").as_bytes(), reordered.as_bytes()] {
            assert_eq!(parse(saved).unwrap(), clean);
        }
        assert_eq!(parse("oci = 'a.tar'").unwrap().oci.unwrap(), Path::new("folder/a.tar"));
    }

    #[test]
    fn only_names_and_versions_reach_the_tools() {
        for (key, good, bad) in [
            (
                "debian",
                &["g++", "jq=1:1.7~rc1-6"][..],
                &["-oAPT::x=y", "./a.deb", "jq-", "jq git", "~i", "jq=", ""][..],
            ),
            ("pip", &["a_b.c", "a[x,y] >=1.0, !=1.2.*"], &["-e .", ".", "a @ file:///a", "a.tar.gz", "a b", "a,b"]),
            ("npm", &["a", "@a/b", "a@>=1 <3", "a@next"], &["-g", "a/b", "a@file:b", "a@..", "a@b.tgz", "@a/../b"]),
        ] {
            for item in good {
                parse(format!("{key} = [{item:?}]")).unwrap();
            }
            for item in bad {
                assert!(parse(format!("{key} = [{item:?}]")).unwrap_err().contains(&format!("lists {item:?}")));
            }
        }
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, cause) in [
            ("apt = ['jq']", "unknown field `apt`, expected one of `name`, `debian`"),
            ("name = 'a'\npip = 'six'", "line 2"),
            ("pip =\u{a0}['six']", "no-break spaces"),
            ("```toml\npip = ['six']\n```", "take out the ``` lines"),
            ("name = 'a'", "asks for nothing"),
            ("name = 'default'\npip = ['six']", "cannot name an image"),
            ("oci = 'a.tar'\npip = ['six']", "the whole root"),
            ("oci = ''", "is empty"),
            ("npm = ['a@1', 'a@2']", "two versions of a"),
        ] {
            let error = parse(text).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
        assert!(parse(b"# caf\xe9\npip = ['six']").unwrap_err().contains("save it as UTF-8"));
    }
}
