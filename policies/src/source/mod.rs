//! Reads a policy file.

mod databases;
mod document;
mod grants;
mod hooks;
mod manifests;
mod parties;
mod peers;
mod presets;
mod routes;
mod servers;
mod text;

use std::io;

use self::document::Field;
pub use self::text::{decode, unix_time};
use crate::{Asks, Capture, Children, Policy, Tag, Template, Transform};

/// The largest policy file, and the largest CA file.
pub const MAX_SIZE: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
#[error("line {line}: {message}")]
pub struct SourceError {
    line: usize,
    message: String,
}

impl SourceError {
    /// Whether the fault is only that a grant names someone whom the policy does not declare.
    pub fn is_undeclared(&self) -> bool {
        self.message.contains(grants::DECLARE_IT)
    }
}

/// A policy, and where its file says what.
#[derive(Debug)]
#[non_exhaustive]
pub struct Located {
    pub policy: Policy,
    /// The line of each of [`Policy::grants`].
    pub grant_lines: Vec<usize>,
}

type ReadFile<'a> = &'a dyn Fn(&str) -> io::Result<Vec<u8>>;

/// Parses a policy. `read_file` supplies the files that it names, such as a party's `ca`.
pub fn parse(bytes: &[u8], read_file: ReadFile<'_>) -> Result<Policy, SourceError> {
    locate(bytes, read_file).map(|located| located.policy)
}

/// As [`parse`], for messages that point into the file.
pub fn locate(bytes: &[u8], read_file: ReadFile<'_>) -> Result<Located, SourceError> {
    if bytes.len() > MAX_SIZE {
        return Err(SourceError { line: 1, message: format!("the file is over the limit of {MAX_SIZE} bytes") });
    }
    let source = text::decode(bytes)
        .map_err(|line| SourceError { line, message: "this is not UTF-8 text; save the file as UTF-8".into() })?;
    let root = document::parse(&source)?;
    let (mut policy, mut grant_tables, mut server_tables) = (Policy::default(), Vec::new(), None);
    let (root, mut manifest, mut hooks) = (Field::root(&source, &root), None, None);
    // First, since a newer file can have keys that this version does not know.
    root.fields()?.iter().filter(|field| field.key == "version").try_for_each(check_version)?;
    for field in root.fields()? {
        match field.key.as_str() {
            "version" => {}
            "purpose" => policy.purpose = Some(field.text()?.to_owned()),
            "ceiling" => policy.ceiling = Some(field.items()?.iter().map(ceiling).collect::<Result<_, _>>()?),
            "vault" => policy.vault = field.list()?,
            "untrusted" => policy.untrusted = field.list()?,
            "parties" | "peers" => parties::declare_all(&mut policy, &field, read_file)?,
            "servers" => server_tables = Some(field),
            "manifest" => manifest = Some(field),
            "hooks" => hooks = Some(field),
            "agent" => policy.agent = peers::agent(&field)?,
            "allow" | "ask" | "deny" | "grants" => grant_tables.push(field),
            "approvals" => policy.asks = asks(&field)?,
            "children" => policy.children = Some(children(&field)?),
            "capture" => policy.capture = Some(capture(&field)?),
            "transforms" => {
                for table in field.fields()? {
                    policy.transforms.insert(table.parsed_key()?, transform(&table)?);
                }
            }
            "budgets" => {
                for budget in field.dotted_fields()? {
                    policy.budgets.insert(own(&budget, budget.parsed_key()?)?, budget.number(0..=1 << 20)?);
                }
            }
            _ => {
                return Err(field.unknown(
                    "version, purpose, ceiling, vault, untrusted, parties, peers, servers, agent, allow, ask, deny, grants, \
                     approvals, capture, children, manifest, hooks, transforms and budgets",
                ));
            }
        }
    }
    server_tables.iter().try_for_each(|tables| servers::declare_all(&mut policy, tables, read_file))?;
    policy.manifest = manifest.map(|table| manifests::read(&policy, &table, read_file)).transpose()?;
    policy.hooks = hooks.map(|table| hooks::read(&policy, &table, read_file)).transpose()?.unwrap_or_default();
    if let Some(tool) = hooks::lacking_finder(&policy) {
        let why = format!("{tool} redacts names, so it needs a PostToolUse hook with findsNames = true");
        return Err(server_tables.unwrap_or(root).error(why));
    }
    let (grant_lines, grants) = grants::all(&policy, &grant_tables)?.into_iter().unzip();
    Ok(Located { policy: policy.with_grants(grants), grant_lines })
}

fn check_version(field: &Field<'_>) -> Result<(), SourceError> {
    match field.number(1..=u32::MAX)? {
        1 => Ok(()),
        newer => Err(field.error(format!("this policy has format version {newer}; upgrade Cloister to read it"))),
    }
}

fn ceiling(item: &Field<'_>) -> Result<Template, SourceError> {
    let template: Template = item.parsed()?;
    if template.holes().count() != template.parameters().count() {
        return Err(item.error("a ceiling can name only the task's parameters, as in {task.customer}"));
    }
    template.example().parse::<Tag>().map_err(|error| item.error(error))?;
    Ok(template)
}

fn asks(table: &Field<'_>) -> Result<Asks, SourceError> {
    let mut asks = Asks::default();
    for field in table.fields()? {
        match field.key.as_str() {
            "seconds" => asks.seconds = field.number(1..=86_400)?,
            "most" => asks.most = field.number(0..=1000)?,
            "about_untrusted" => asks.about_untrusted = field.flag()?,
            _ => return Err(field.unknown("seconds, most and about_untrusted")),
        }
    }
    Ok(asks)
}

fn capture(table: &Field<'_>) -> Result<Capture, SourceError> {
    let (mut key, mut most_mib) = (None, 1024);
    for field in table.fields()? {
        match field.key.as_str() {
            "key" => {
                let digits = field.text()?.trim().strip_prefix(Capture::KEY_PREFIX);
                let bytes = digits.and_then(|digits| hex::decode(digits).ok()?.try_into().ok());
                key = Some(bytes.ok_or_else(|| field.error("give the public key that `cloister audit key` prints"))?);
            }
            "most_mib" => most_mib = field.number(1..=1 << 20)?,
            _ => return Err(field.unknown("key and most_mib")),
        }
    }
    Ok(Capture { key: table.needs("key", key)?, most_mib })
}

fn children(table: &Field<'_>) -> Result<Children, SourceError> {
    let mut children = Children::default();
    for field in table.fields()? {
        match field.key.as_str() {
            "most" => children.most = field.number(1..=100_000)?,
            "at_once" => children.at_once = field.number(1..=64)?,
            "memory_mib" => children.memory_mib = field.number(16..=1 << 18)?,
            _ => return Err(field.unknown("most, at_once and memory_mib")),
        }
    }
    Ok(children)
}

fn transform(table: &Field<'_>) -> Result<Transform, SourceError> {
    let (mut from, mut function, mut tag) = (None, None, None);
    for field in table.fields()? {
        match field.key.as_str() {
            "from" => from = Some(own(&field, field.parsed()?)?),
            "function" => function = Some(field.parsed()?),
            "tag" => tag = Some(own(&field, field.parsed()?)?),
            _ => return Err(field.unknown("from, function and tag")),
        }
    }
    Ok(Transform {
        from: table.needs("from", from)?,
        function: table.needs("function", function)?,
        tag: table.needs("tag", tag)?,
    })
}

fn own(field: &Field<'_>, tag: Tag) -> Result<Tag, SourceError> {
    if tag.is_foreign() { Err(field.error("a policy cannot declassify another owner's tag")) } else { Ok(tag) }
}

#[cfg(test)]
mod tests;
