//! Credentials as files: one as JSON or a JWT, and a chain as a JSON array with the root's credential first.

use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use cloister_attestation::decode_text;
use cloister_identity::credential::{Credential, Presentation};
use cloister_identity::jcs;
use serde::Serialize;
use serde_json::Value;

use crate::did::print_indented;
use crate::files::{read, shown};

/// UTF-16 takes twice the room of the longest JSON.
pub const MAX_LENGTH: usize = 2 * jcs::MAX_LENGTH;

pub enum Contents {
    /// At least one.
    Credentials(Vec<Credential>),
    Presentation(Presentation),
}

/// One credential or several, none of them verified.
pub fn read_chain(path: &Path) -> Result<Vec<Credential>> {
    match Contents::read(path)? {
        Contents::Credentials(chain) => Ok(chain),
        Contents::Presentation(_) => bail!("{} is a presentation; give the credential itself", shown(path)),
    }
}

pub fn read_json(path: &Path) -> Result<Value> {
    let bytes = read(path, MAX_LENGTH)?;
    text(&bytes).and_then(|text| json(&text)).with_context(|| format!("cannot use {}", shown(path)))
}

/// Who is said to hold it.
pub fn last_subject(chain: &[Credential]) -> Option<String> {
    chain.last()?.alleged().ok()?["credentialSubject"]["id"].as_str().map(Into::into)
}

pub fn print_chain(chain: &[Credential]) -> Result<()> {
    match chain {
        [only] => print(only, only.jwt()),
        _ => print_indented(&chain),
    }
}

pub fn print(json: &impl Serialize, jwt: Option<&str>) -> Result<()> {
    jwt.map_or_else(|| print_indented(json), |jwt| Ok(writeln!(io::stdout(), "{jwt}")?))
}

impl Contents {
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(&read(path, MAX_LENGTH)?).with_context(|| format!("cannot use {}", shown(path)))
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let text = text(bytes)?;
        let contents = if text.starts_with(['{', '[']) { json(&text)? } else { pasted_jwt(&text)?.into() };
        let presentation = match &contents {
            Value::String(jwt) => Presentation::from_jwt(jwt),
            other => Presentation::from_json(other.clone()),
        };
        Ok(match (presentation, contents) {
            (Ok(presentation), _) => Self::Presentation(presentation),
            (_, Value::Array(items)) => {
                ensure!(!items.is_empty(), "it is an empty list");
                let link = |(item, number)| credential(item).with_context(|| format!("item {number}"));
                Self::Credentials(items.into_iter().zip(1..).map(link).collect::<Result<_>>()?)
            }
            (_, one) => Self::Credentials(vec![credential(one)?]),
        })
    }
}

fn text(bytes: &[u8]) -> Result<String> {
    ensure!(bytes.len() <= MAX_LENGTH, "it is over the limit of {MAX_LENGTH} bytes");
    let text = decode_text(bytes).context("it is not text in UTF-8 or UTF-16; save it as UTF-8")?;
    ensure!(!text.trim().is_empty(), "it is empty");
    Ok(text.trim().into())
}

fn json(text: &str) -> Result<Value> {
    jcs::parse(text.as_bytes()).context("it is not valid JSON")
}

/// A JWT has no white space or quotes of its own, so those that mail and shells add can go.
fn pasted_jwt(text: &str) -> Result<String> {
    let jwt: String = text.trim_matches(['"', '\'']).split_whitespace().collect();
    let jwt = jwt.strip_prefix("Bearer").unwrap_or(&jwt);
    ensure!(jwt.starts_with("ey"), "it is neither JSON, which starts with {{ or [, nor a JWT, which starts with ey");
    ensure!(jwt.matches('.').count() < 4, "it holds several JWTs; put them in a JSON array");
    Ok(jwt.into())
}

fn credential(item: Value) -> Result<Credential> {
    let credential = match item {
        Value::String(jwt) => Credential::from_jwt(&jwt)?,
        json => Credential::from_json(json)?,
    };
    credential.alleged()?;
    Ok(credential)
}
