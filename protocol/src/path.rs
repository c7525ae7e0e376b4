//! File names that are safe to join to a folder.

use std::fmt;

use serde::{Deserialize, Serialize};

const MAX_LENGTH: usize = 1024;

/// A path, with `/` between its parts, that stays below wherever it starts and can be printed.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct RelativePath(String);

#[derive(Debug, thiserror::Error)]
#[error(
    "the file name {0:?} is too long, or has a backslash, a control character or a part that is only dots; rename it"
)]
pub struct UnsafePath(String);

impl RelativePath {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for RelativePath {
    type Error = UnsafePath;

    fn try_from(text: String) -> Result<Self, UnsafePath> {
        let is_name = |part: &str| part.len() <= 255 && !part.trim_matches(['.', ' ']).is_empty();
        let safe = text.len() <= MAX_LENGTH
            && text.split('/').all(is_name)
            && !text.contains(|character: char| character.is_control() || character == '\\');
        if safe { Ok(Self(text)) } else { Err(UnsafePath(text)) }
    }
}

impl fmt::Display for RelativePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_paths_that_stay_below_are_accepted() {
        for text in ["a", "a/b.txt", ".env", "résumé final.pdf"] {
            assert!(RelativePath::try_from(text.to_owned()).is_ok(), "{text}");
        }
        for text in ["", "/etc/passwd", "../a", "a/../../b", "a//b", "a/", "..\\a", "a/.. /b", "a\x1b[2J", "a\0"] {
            assert!(RelativePath::try_from(text.to_owned()).is_err(), "{text}");
        }
    }
}
