//! The `version` that any of Cloister's TOML files may state.

use toml::de::{DeTable, DeValue};

#[derive(Debug, thiserror::Error)]
#[error("it has format version {0}, and this Cloister reads version 1; upgrade Cloister")]
pub struct OtherVersion(String);

/// Checks the version before any other key is judged, and gives the same lines without it. A file with none is of
/// version 1. Whatever else is wrong is left for the file's own reader to word.
pub fn without_version(text: &str) -> Result<String, OtherVersion> {
    let (table, mut rest) = (DeTable::parse_recoverable(text).0.into_inner(), text.to_owned());
    if let Some((key, value)) = table.get_key_value("version")
        && let DeValue::Integer(number) = value.get_ref()
    {
        if number.as_str() != "1" {
            return Err(OtherVersion(number.to_string()));
        }
        rest.replace_range(key.span().start..value.span().end, "");
    }
    Ok(rest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_files_own_version_counts() {
        assert_eq!(without_version("a = 1\nversion = 1 # é\nb = 2").unwrap(), "a = 1\n # é\nb = 2");
        for same in ["a = 1", "[table]\nversion = 2", "[version]\na = 2", "not TOML"] {
            assert_eq!(without_version(same).unwrap(), same);
        }
        assert!(without_version("new = 1\nversion = 2").unwrap_err().to_string().contains("version 2"));
    }
}
