//! Turns what is found anywhere in a result into handles: personal data by its format, and values that are known.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use cloister_policies::Label;
use cloister_policies::personal::{self, Kind, Literals};
use cloister_protocol::json::Json;
use serde_json::json;

use crate::gateway::answers::Stopped;
use crate::handles::{self, Content, Handles};

/// Searching takes the supervisor's one thread.
const MAX_SEARCHED: usize = 4 << 20;
/// JSON inside a string is read as JSON this deep, and as text below. Each level doubles its backslashes when written.
const MAX_EMBEDDED: u8 = 2;
/// All compartments share the room for handles, and running out of it ends the run.
const MAX_HANDLES: usize = 2000;
const MAX_KNOWN: usize = 10_000;
/// A result with one of these replaced would be no result.
const OF_THE_PROTOCOL: [&str; 12] = [
    "code",
    "complete",
    "content",
    "error",
    "image",
    "isError",
    "message",
    "resource",
    "resultType",
    "structuredContent",
    "text",
    "type",
];

/// Values to look for, each with what its handle is to be.
pub struct Known(Literals<(Label, handles::Kind)>);

pub struct Redactor<'a> {
    labels: Arc<BTreeMap<Kind, Label>>,
    kinds: BTreeSet<Kind>,
    known: Option<&'a Known>,
    handles: &'a Handles,
    /// A value that is in both forms of a result gets one handle.
    made: HashMap<(Option<Kind>, String), String>,
    searched: usize,
}

impl Known {
    pub fn new(values: impl IntoIterator<Item = (String, Label, handles::Kind)>) -> Result<Self, Stopped> {
        let mut literals = Literals::default();
        for (count, (value, label, kind)) in values.into_iter().enumerate() {
            if count == MAX_KNOWN {
                return Err(Stopped::bad_gateway(format_args!("a result can be searched for {MAX_KNOWN} values")));
            } else if !OF_THE_PROTOCOL.contains(&value.trim()) {
                literals.add(value.trim(), (label, kind));
            }
        }
        Ok(Self(literals))
    }
}

impl<'a> Redactor<'a> {
    pub fn new(labels: BTreeMap<Kind, Label>, known: Option<&'a Known>, handles: &'a Handles) -> Self {
        Self {
            kinds: labels.keys().copied().collect(),
            labels: labels.into(),
            known,
            handles,
            made: HashMap::new(),
            searched: 0,
        }
    }

    pub fn redact(&mut self, value: &mut Json<'_>) -> Result<(), Stopped> {
        if self.kinds.is_empty() && self.known.is_none() { Ok(()) } else { self.visit("", value, 0) }
    }

    /// `key` is that of the field which holds `value`, and counts as a keyword for it.
    fn visit(&mut self, key: &str, value: &mut Json<'_>, embedded: u8) -> Result<(), Stopped> {
        match value {
            Json::Array(items) => items.iter_mut().try_for_each(|item| self.visit(key, item, embedded))?,
            Json::Object(fields) => {
                for (key, value) in fields {
                    self.visit(key, value, embedded)?;
                    *key = self.replace("", key)?;
                }
            }
            Json::Leaf(raw) => {
                let text = serde_json::from_str(raw).unwrap_or_else(|_| raw.to_string());
                let inner = (embedded < MAX_EMBEDDED).then(|| Json::parse(text.as_bytes())).flatten();
                let changed = match inner.filter(|inner| !matches!(inner, Json::Leaf(_))) {
                    Some(mut inner) => {
                        let before = inner.clone();
                        self.visit(key, &mut inner, embedded + 1)?;
                        (inner != before).then(|| inner.to_string())
                    }
                    None => Some(self.replace(key, &text)?).filter(|new| *new != text),
                };
                changed.into_iter().for_each(|new| *value = Json::string(&new));
            }
        }
        Ok(())
    }

    fn replace(&mut self, key: &str, text: &str) -> Result<String, Stopped> {
        let whole = format!("{key}: {text}");
        self.count(whole.len())?;
        // Text that only looks like a handle must not shield what follows it.
        let is_handle =
            |start: &usize| whole.get(*start..start + handles::LENGTH).and_then(|it| self.handles.get(it)).is_some();
        let sealed: Vec<_> = whole.match_indices(handles::PREFIX).map(|(start, _)| start).filter(is_handle).collect();
        let is_outside_handles = |range: &std::ops::Range<usize>| {
            let last_before = sealed[..sealed.partition_point(|start| *start < range.end)].last();
            last_before.is_none_or(|start| start + handles::LENGTH <= range.start)
        };
        let known = self.known.map(|known| known.0.find(&whole)).unwrap_or_default().into_iter();
        let known =
            known.filter(|(range, _)| is_outside_handles(range)).map(|(range, as_a)| (range, None, (&as_a.0, as_a.1)));
        let (formats, labels) = (personal::find(&whole, &self.kinds).into_iter(), self.labels.clone());
        let formats = formats.map(|(range, kind)| (range, Some(kind), (&labels[&kind], handles::Kind::Source)));
        // The sort is stable, so a value of the vault keeps the vault's tag.
        let mut found: Vec<_> = known.chain(formats).collect();
        found.sort_by_key(|(range, ..)| (range.start, Reverse(range.end)));

        let (mut replaced, mut copied) = (String::new(), whole.len() - text.len());
        for (range, format, (label, kind)) in found {
            if range.end > copied {
                let start = range.start.max(copied);
                // Part of a value is nobody's address.
                let kind = if start == range.start { kind } else { handles::Kind::Transformed };
                replaced.extend([&whole[copied..start], &self.handle(format, &whole[start..range.end], label, kind)?]);
                copied = range.end;
                // A handle is far longer than a short name.
                self.count(handles::LENGTH)?;
            }
        }
        Ok(replaced + &whole[copied..])
    }

    fn count(&mut self, bytes: usize) -> Result<(), Stopped> {
        self.searched += bytes;
        if self.searched > MAX_SEARCHED {
            return Err(Stopped::bad_gateway(format_args!("a result to redact is limited to {MAX_SEARCHED} bytes")));
        }
        Ok(())
    }

    fn handle(
        &mut self,
        format: Option<Kind>,
        value: &str,
        label: &Label,
        kind: handles::Kind,
    ) -> Result<String, Stopped> {
        if let Some(handle) = self.made.get(&(format, value.to_owned())) {
            return Ok(handle.clone());
        }
        within_limit(self.made.len() + 1)?;
        let handle = self.handles.seal(label.clone(), kind, Content::json(json!(value).to_string()))?;
        self.made.insert((format, value.to_owned()), handle.clone());
        Ok(handle)
    }
}

pub fn within_limit(handles: usize) -> Result<(), Stopped> {
    if handles > MAX_HANDLES {
        return Err(Stopped::bad_gateway(format_args!(
            "a result can hold {MAX_HANDLES} handles; ask for less at a time"
        )));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn too_many_values_to_search_for_fail_the_call() {
        let values = |count| (0..count).map(|it| (format!("value {it}"), Label::default(), handles::Kind::Source));
        assert!(Known::new(values(MAX_KNOWN)).is_ok() && Known::new(values(MAX_KNOWN + 1)).is_err());
    }
}
