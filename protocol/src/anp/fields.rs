//! As much of RFC 8941's structured fields as signatures and digests use.
//!
//! A signature covers its parameters in canonical form. Only that form is read here, so the text that arrived is
//! the text that was signed, and nothing has to be written out again.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::HeaderMap;

const MAX_LENGTH: usize = 8 << 10;
const MAX_ITEMS: usize = 32;

/// One member of `Signature-Input`.
pub struct SignatureInput<'a> {
    pub components: Vec<&'a str>,
    parameters: Vec<(&'a str, &'a str)>,
}

/// All lines of a header as one value.
pub fn joined(headers: &HeaderMap, name: &str) -> Option<String> {
    let lines: Vec<_> =
        headers.get_all(name).iter().map(|line| Some(line.to_str().ok()?.trim())).collect::<Option<_>>()?;
    Some(lines.join(", ")).filter(|value| !lines.is_empty() && value.len() <= MAX_LENGTH)
}

/// The keys of a dictionary, each with its value unread.
pub fn dictionary(text: &str) -> Option<Vec<(&str, &str)>> {
    pairs(split(text, ',').map(|member| member.trim_matches([' ', '\t'])))
}

pub fn bytes(item: &str) -> Option<Vec<u8>> {
    STANDARD.decode(item.strip_prefix(':')?.strip_suffix(':')?).ok()
}

impl<'a> SignatureInput<'a> {
    /// Components with parameters of their own are refused.
    pub fn parse(text: &'a str) -> Option<Self> {
        let (list, parameters) = text.strip_prefix('(')?.split_once(");")?;
        let components: Vec<_> = list.split(' ').map(string).collect::<Option<_>>()?;
        are_few_and_distinct(&components).then_some(Self { components, parameters: pairs(split(parameters, ';'))? })
    }

    pub fn has(&self, name: &str) -> bool {
        self.parameter(name).is_some()
    }

    pub fn string(&self, name: &str) -> Option<&'a str> {
        string(self.parameter(name)?)
    }

    pub fn integer(&self, name: &str) -> Option<u64> {
        self.parameter(name).filter(|it| it.len() <= 15 && it.bytes().all(|digit| digit.is_ascii_digit()))?.parse().ok()
    }

    fn parameter(&self, name: &str) -> Option<&'a str> {
        self.parameters.iter().find(|(key, _)| *key == name).map(|&(_, value)| value)
    }
}

/// No name, DID or sensible nonce needs an escape.
fn string(item: &str) -> Option<&str> {
    item.strip_prefix('"')?.strip_suffix('"').filter(|text| !text.contains(['"', '\\']))
}

fn split(text: &str, separator: char) -> impl Iterator<Item = &str> {
    let (mut quoted, mut escaped) = (false, false);
    text.split(move |character| {
        quoted ^= character == '"' && !escaped;
        escaped = quoted && character == '\\' && !escaped;
        character == separator && !quoted
    })
}

fn pairs<'a>(members: impl Iterator<Item = &'a str>) -> Option<Vec<(&'a str, &'a str)>> {
    let is_key = |key: &str| {
        key.starts_with(|first| matches!(first, 'a'..='z' | '*'))
            && key.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_' | b'-' | b'.' | b'*'))
    };
    let pairs: Vec<_> =
        members.map(|member| member.split_once('=').filter(|(key, _)| is_key(key))).collect::<Option<_>>()?;
    are_few_and_distinct(&pairs.iter().map(|&(key, _)| key).collect::<Vec<_>>()).then_some(pairs)
}

fn are_few_and_distinct(names: &[&str]) -> bool {
    names.len() <= MAX_ITEMS && names.iter().enumerate().all(|(index, name)| !names[..index].contains(name))
}
