//! Cloister's TOML files, as editors save them and as people paste them.

use serde::de::DeserializeOwned;
use toml::de::{DeTable, DeValue};

use super::text;
use crate::bytes::printable;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum InvalidSettings {
    #[error("it is neither UTF-8 nor UTF-16; save it as UTF-8")]
    NotText,
    #[error("it has format version {0}, and this Cloister reads version 1; upgrade Cloister")]
    OtherVersion(String),
    /// It never quotes the line, which could be long or hold a secret.
    #[error("line {line}: {why}")]
    Mistake { line: usize, why: String },
}

/// The file's `version`, which is 1 if it states none, is checked before any other key, and is not passed on.
pub fn parse_settings<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, InvalidSettings> {
    let text = text::decode(bytes).ok_or(InvalidSettings::NotText)?;
    let text = without_version(text.replace("\r\n", "\n").replace('\r', "\n"))?;
    toml::from_str(&text).map_err(|error| explain(&error, &text))
}

fn without_version(mut text: String) -> Result<String, InvalidSettings> {
    let table = DeTable::parse_recoverable(&text).0.into_inner();
    let Some((key, value)) = table.get_key_value("version") else { return Ok(text) };
    let DeValue::Integer(number) = value.get_ref() else { return Ok(text) };
    if number.as_str() != "1" {
        return Err(InvalidSettings::OtherVersion(printable(&number.to_string())));
    }
    let stated = key.span().start..value.span().end;
    drop(table);
    text.replace_range(stated, "");
    Ok(text)
}

fn explain(error: &toml::de::Error, text: &str) -> InvalidSettings {
    let index = text.get(..error.span().map_or(0, |span| span.start)).unwrap_or_default().matches('\n').count();
    let (line, message) = (text.lines().nth(index).unwrap_or_default(), error.message().trim_end());
    // Word processors and web pages bring characters that only look like the plain ones.
    let stranger = line.chars().take_while(|&letter| letter != '#').find(|letter| !letter.is_ascii());
    let why = match stranger {
        Some('“' | '”' | '‘' | '’' | '\u{a0}') => {
            "retype its curly quotes or no-break spaces as plain ones".into()
        }
        _ if line.trim_start().starts_with("```") => "take out the ``` lines".into(),
        _ if message.contains("expected a sequence") => {
            "write a list, with each item in its own quotes, like [\"a\", \"b\"]".into()
        }
        _ if message.contains("expected a map") => "write a table, like { NAME = \"value\" }".into(),
        Some(letter) => format!("{}; that line has the character U+{:04X}", printable(message), u32::from(letter)),
        None => printable(message),
    };
    InvalidSettings::Mistake { line: index + 1, why }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_files_own_version_counts() {
        let parse = |text: &str| parse_settings::<toml::Table>(text.as_bytes()).map_err(|error| error.to_string());
        assert_eq!(parse("a = 1\nversion = 1 # é\nb = 2").unwrap(), parse("a = 1\nb = 2").unwrap());
        for same in ["[table]\nversion = 2", "[version]\na = 2"] {
            assert_eq!(parse(same).unwrap(), same.parse().unwrap());
        }
        assert!(parse("version = 2\nnew syntax").unwrap_err().contains("version 2"));
        assert!(parse("version = 1\n\na\u{200b} = 1").unwrap_err().ends_with("U+200B"));
    }
}
