//! Turns parts of a tool's result into handles: the fields that are sealed, and the values that redaction finds.

use std::collections::{BTreeSet, HashMap};

use cloister_policies::personal::{self, Kind};
use cloister_policies::{Matched, PartyName, Tool};
use cloister_protocol::json::Json;
use serde_json::json;

use crate::gateway::answers::Stopped;
use crate::gateway::sealing;
use crate::handles::{self, Content, Handles};

/// Searching takes the supervisor's one thread.
const MAX_SEARCHED: usize = 4 << 20;
/// JSON inside a string is read as JSON this deep, and as text below. Each level doubles its backslashes when written.
const MAX_EMBEDDED: u8 = 2;
/// All compartments share the room for handles, and running out of it ends the run.
const MAX_HANDLES: usize = 2000;
const WITHHELD: &str = "The tool failed. Its message is withheld, since it could hold a sealed value.";

pub struct Concealer<'a> {
    tool: &'a Tool,
    matched: Matched<'a>,
    party: &'a PartyName,
    handles: &'a Handles,
    kinds: BTreeSet<Kind>,
    /// A value that is in both forms of a result gets one handle.
    known: HashMap<(Kind, String), String>,
    searched: usize,
}

impl<'a> Concealer<'a> {
    pub fn new(tool: &'a Tool, matched: Matched<'a>, party: &'a PartyName, handles: &'a Handles) -> Self {
        let kinds = tool.redact.keys().copied().collect();
        Self { tool, matched, party, handles, kinds, known: HashMap::new(), searched: 0 }
    }

    pub fn result(&mut self, result: &mut Json<'_>) -> Result<(), Stopped> {
        result.retain(|key| ["content", "structuredContent", "isError", "resultType"].contains(&key));
        if !self.tool.sealed.is_empty() {
            *result = self.sealed(result)?;
        }
        self.redact("", result, 0)
    }

    pub fn error(&mut self, error: &mut Json<'_>) -> Result<(), Stopped> {
        if !self.tool.sealed.is_empty() {
            let code = error.get("code").and_then(|code| code.to_string().parse::<i16>().ok());
            *error = Json::of(&json!({ "code": code.unwrap_or(super::reply::INTERNAL_ERROR), "message": WITHHELD }));
        }
        self.redact("", error, 0)
    }

    /// A result says the same thing twice, and not always in one shape. So one form is sealed, and both are made from it.
    fn sealed(&self, result: &Json<'_>) -> Result<Json<'static>, Stopped> {
        if result.get("isError").is_some_and(|flag| flag.to_string() == "true") {
            return Ok(Json::of(&super::reply::text_result(WITHHELD, true, json!({}))));
        }
        let blocks = if let Some(Json::Array(blocks)) = result.get("content") { &blocks[..] } else { &[] };
        let document =
            |block: &Json<'_>| block.get("text")?.as_string().filter(|text| Json::parse(text.as_bytes()).is_some());
        let texts: Option<Vec<_>> = blocks.iter().map(document).collect();
        let structured = result.get("structuredContent");
        // Servers wrap what is not an object in one.
        let unwrapped =
            structured.filter(|it| matches!(it, Json::Object(all) if all.len() == 1)).and_then(|it| it.get("result"));
        let texts = texts.filter(|texts| !texts.is_empty() || structured.is_none());
        let forms = texts.into_iter().chain(unwrapped.into_iter().chain(structured).map(|it| vec![it.to_string()]));
        let documents = self.fullest(forms.collect())?;
        let seal = |document: String| {
            let fields = sealing::labelled(&self.tool.sealed, &self.matched, self.party)?;
            sealing::seal(document.as_bytes(), fields, self.handles)
        };
        let documents = documents.into_iter().map(seal).collect::<Result<Vec<_>, _>>()?;
        let content: Vec<_> = documents.iter().map(|text| json!({ "type": "text", "text": text })).collect();
        let mut sealed = Json::of(&json!({ "resultType": "complete", "content": content, "isError": false }));
        if let [only] = &documents[..]
            && let Some(object @ Json::Object(_)) = Json::parse(only.as_bytes())
        {
            sealed.set("structuredContent", object.into_owned());
        }
        Ok(sealed)
    }

    /// The first form in which each sealed field is found that is found in any.
    fn fullest(&self, forms: Vec<Vec<String>>) -> Result<Vec<String>, Stopped> {
        let count = |documents: &Vec<String>| {
            let mut parsed: Vec<_> = documents.iter().filter_map(|text| Json::parse(text.as_bytes())).collect();
            let found = |path: &String| parsed.iter_mut().map(|json| json.at(path).map_or(0, |all| all.len())).sum();
            self.tool.sealed.keys().map(found).collect::<Vec<usize>>()
        };
        let counts: Vec<_> = forms.iter().map(count).collect();
        let covers =
            |own: &Vec<usize>| counts.iter().all(|other| own.iter().zip(other).all(|(own, its)| *own > 0 || *its == 0));
        let chosen = forms.into_iter().zip(&counts).find(|(_, own)| covers(own));
        let (form, own) = chosen
            .ok_or_else(|| Stopped::bad_gateway("the result has fields to seal, and is not plain JSON of one shape"))?;
        within_limit(own.iter().sum()).map(|()| form)
    }

    /// `key` is that of the field which holds `value`, and counts as a keyword for it.
    fn redact(&mut self, key: &str, value: &mut Json<'_>, embedded: u8) -> Result<(), Stopped> {
        match value {
            _ if self.kinds.is_empty() => {}
            Json::Array(items) => items.iter_mut().try_for_each(|item| self.redact(key, item, embedded))?,
            Json::Object(fields) => {
                for (key, value) in fields {
                    self.redact(key, value, embedded)?;
                    *key = self.replace("", key)?;
                }
            }
            Json::Leaf(raw) => {
                let text = serde_json::from_str(raw).unwrap_or_else(|_| raw.to_string());
                let inner = (embedded < MAX_EMBEDDED).then(|| Json::parse(text.as_bytes())).flatten();
                let changed = match inner.filter(|inner| !matches!(inner, Json::Leaf(_))) {
                    Some(mut inner) => {
                        let before = inner.clone();
                        self.redact(key, &mut inner, embedded + 1)?;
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
        self.searched += whole.len();
        if self.searched > MAX_SEARCHED {
            return Err(Stopped::bad_gateway(format_args!("a result to redact is limited to {MAX_SEARCHED} bytes")));
        }
        let (mut replaced, mut copied) = (String::new(), whole.len() - text.len());
        for (range, kind) in personal::find(&whole, &self.kinds) {
            if range.end > copied {
                let start = range.start.max(copied);
                replaced.extend([&whole[copied..start], &self.handle(kind, &whole[start..range.end])?]);
                copied = range.end;
            }
        }
        Ok(replaced + &whole[copied..])
    }

    fn handle(&mut self, kind: Kind, value: &str) -> Result<String, Stopped> {
        if let Some(handle) = self.known.get(&(kind, value.to_owned())) {
            return Ok(handle.clone());
        }
        within_limit(self.known.len() + 1)?;
        let label = self.matched.sealed_label(&self.tool.redact[&kind], self.party).map_err(Stopped::bad_gateway)?;
        let handle = self.handles.seal(label, handles::Kind::Source, Content::json(json!(value).to_string()))?;
        self.known.insert((kind, value.to_owned()), handle.clone());
        Ok(handle)
    }
}

fn within_limit(handles: usize) -> Result<(), Stopped> {
    if handles > MAX_HANDLES {
        return Err(Stopped::bad_gateway(format_args!(
            "a result can hold {MAX_HANDLES} handles; ask for less at a time"
        )));
    }
    Ok(())
}
