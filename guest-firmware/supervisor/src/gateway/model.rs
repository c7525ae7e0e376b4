//! A model provider can be asked to fetch a URL, search the web or call a remote tool. Each would carry the prompt's
//! data on to someone who has no grant.

use bytes::Bytes;
use cloister_policies::Storing;
use cloister_protocol::json::{Json, folded};
use cloister_protocol::record::Reason;
use http::Method;

use super::answers::Stopped;
use super::pipeline::Routed;
use super::{Gateway, headers};

/// Keys, as [`folded`] gives them, that turn on something that the provider runs.
const PROVIDER_SIDE: [&str; 6] =
    ["container", "datasources", "mcpservers", "plugins", "searchparameters", "websearchoptions"];
/// Keys that bring in what an earlier call stored.
const STORED: [&str; 5] = ["cachedcontent", "conversation", "fileid", "fileids", "previousresponseid"];
/// The places of the caller's own schemas and data, which the provider only reads.
const INERT: [&str; 9] = [
    ".functions.parameters",
    ".metadata",
    ".outputconfig.format.schema",
    ".outputformat.schema",
    ".responseformat.jsonschema",
    ".text.format.schema",
    ".tools.function.parameters",
    ".tools.inputschema",
    ".tools.parameters",
];
/// The starts of the types of tools that the caller runs. Any other is taken to be the provider's.
const CALLER_TOOLS: [&str; 8] =
    ["function", "custom", "bash_", "computer", "text_editor_", "memory_", "local_shell", "apply_patch"];
const STATELESS_CALLS: [&str; 5] = ["/completions", "/responses", "/embeddings", "/v1/messages", "/count_tokens"];

#[derive(Debug, Default, PartialEq)]
pub struct Prompt {
    /// Its reply can hold anything that the provider was ever told.
    pub reads_stored: bool,
}

#[derive(Debug, PartialEq)]
pub struct OnwardEgress;

impl Gateway {
    /// Gives the body that is to be sent.
    pub(super) fn inspect_prompt(&self, routed: &mut Routed<'_>, body: &Bytes) -> Result<Bytes, Stopped> {
        if routed.party.api.is_none() {
            return Ok(body.clone());
        }
        // Only the calls that a provider is known for keep nothing.
        routed.recalls |= !keeps_nothing(&routed.head.method, routed.head.uri.path());
        if !body.is_empty() {
            let refuse = |reason| self.flow.refuse(reason, None, routed.name.into());
            let prompt = Json::parse(body).ok_or_else(|| refuse(Reason::Unreadable))?;
            routed.recalls |= inspect(&prompt).map_err(|_| refuse(Reason::OnwardEgress))?.reads_stored;
            headers::insist_on_json(&mut routed.head);
            if let Some(storing) = routed.matched.route.storing {
                return Ok(unstored(prompt, storing).ok_or_else(|| refuse(Reason::Unreadable))?.into());
            }
        }
        Ok(body.clone())
    }
}

/// A GET of the same paths lists what has been stored.
pub fn keeps_nothing(method: &Method, path: &str) -> bool {
    match *method {
        Method::POST => STATELESS_CALLS.iter().any(|call| path.ends_with(call)),
        _ => ["/v1/models", "/openai/models"].iter().any(|list| path.ends_with(list)),
    }
}

pub fn inspect(request: &Json<'_>) -> Result<Prompt, OnwardEgress> {
    let mut prompt = Prompt::default();
    walk(request, "", &mut prompt).map(|()| prompt)
}

/// The request with no wish to be stored, however that was spelled. `None` if it is no object.
pub fn unstored(mut request: Json<'_>, storing: Storing) -> Option<String> {
    request.retain(|key| folded(key) != "store");
    if storing == Storing::Off {
        request.set("store", Json::Leaf("false".into()));
    }
    matches!(request, Json::Object(_)).then(|| request.to_string())
}

/// `place` is the keys on the way to `value`, each after a dot.
fn walk(value: &Json<'_>, place: &str, prompt: &mut Prompt) -> Result<(), OnwardEgress> {
    let fields = match value {
        Json::Leaf(_) => return Ok(()),
        Json::Array(items) => return items.iter().try_for_each(|item| walk(item, place, prompt)),
        Json::Object(fields) => fields,
    };
    let kind = value.get("type").and_then(Json::as_string);
    let is_reference = kind.as_deref() == Some("item_reference") || kind.is_none() && value.get("id").is_some();
    prompt.reads_stored |= is_reference;
    for (key, inner) in fields.iter().filter(|(_, inner)| !inner.is_null()) {
        let (name, text) = (folded(key), || inner.as_string().map(|text| text.to_ascii_lowercase()));
        // Every place that matters is short, and an agent chooses how long its keys are.
        let place = format!("{place:.64}.{name:.64}");
        if INERT.contains(&&*place) || place == ".messages.content.input" && kind.as_deref() == Some("tool_use") {
            continue;
        }
        let leads_out = match name.as_str() {
            // A second spelling of this key could be the one that counts.
            "type" => key != "type",
            "model" => {
                text().is_some_and(|model| ["search", ":online", "sonar"].iter().any(|sign| model.contains(sign)))
            }
            "tools" => !matches!(inner, Json::Array(tools) if tools.iter().all(is_callers_tool)),
            name if name.ends_with("url") || name.ends_with("uri") => match inner {
                Json::Leaf(_) => !text().is_some_and(|url| url.starts_with("data:")),
                Json::Array(_) => true,
                Json::Object(_) => false,
            },
            name => PROVIDER_SIDE.contains(&name),
        };
        if leads_out {
            return Err(OnwardEgress);
        }
        prompt.reads_stored |= STORED.contains(&name.as_str());
        walk(inner, &place, prompt)?;
    }
    Ok(())
}

fn is_callers_tool(tool: &Json<'_>) -> bool {
    match tool.get("type").filter(|kind| !kind.is_null()) {
        Some(kind) => kind.as_string().is_some_and(|kind| CALLER_TOOLS.iter().any(|start| kind.starts_with(start))),
        None => tool.get("input_schema").is_some(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reads_stored(request: &str) -> Result<bool, OnwardEgress> {
        inspect(&Json::parse(request.as_bytes()).unwrap()).map(|prompt| prompt.reads_stored)
    }

    #[test]
    fn what_would_make_the_provider_contact_others_is_refused() {
        for request in [
            r#"{"tools":[{"type":"web_search"}]}"#,
            r#"{"tools":[{"type":"mcp","server_label":"a"}]}"#,
            r#"{"tools":[{"type":"web_fetch_20250910","name":"web_fetch"}]}"#,
            r#"{"tools":[{"type":"function","Type":"web_search"}]}"#,
            r#"{"Tools":[{"google_search":{}}]}"#,
            r#"{"type":"tool_use","input":[{"image_url":"https://a.test/x"}]}"#,
            r#"{"input":[{"metadata":{"url":"https://a.test/x"}}]}"#,
            r#"{"mcp_servers":[]}"#,
            r#"{"web_search_options":{}}"#,
            r#"{"model":"a-search-preview"}"#,
            r#"{"messages":[{"content":[{"type":"image_url","image_url":{"url":"https://a.test/x"}}]}]}"#,
            r#"{"input":[{"content":[{"type":"input_file","file_url":"https://a.test/x"}]}]}"#,
            r#"{"messages":[{"content":[{"type":"image","source":{"type":"url","url":"https://a.test/x"}}]}]}"#,
        ] {
            assert_eq!(reads_stored(request), Err(OnwardEgress), "{request}");
        }
    }

    #[test]
    fn an_ordinary_prompt_passes_and_a_stored_one_is_noticed() {
        for request in [
            r#"{"model":"a","messages":[{"role":"user","content":"see https://a.test"}],"previous_response_id":null}"#,
            r#"{"tools":[{"type":"function","function":{"parameters":{"properties":{"url":"x"}}}},{"name":"a","input_schema":{}}]}"#,
            r#"{"messages":[{"content":[{"type":"tool_use","id":"1","input":{"url":"https://a.test"}}]}]}"#,
            r#"{"messages":[{"content":[{"type":"image_url","image_url":{"url":"data:image/png;base64,AA"}}]}]}"#,
        ] {
            assert_eq!(reads_stored(request), Ok(false), "{request}");
        }
        for request in [
            r#"{"previous_response_id":"1"}"#,
            r#"{"input":[{"id":"1"}]}"#,
            r#"{"input":[{"content":[{"file_id":"1"}]}]}"#,
        ] {
            assert_eq!(reads_stored(request), Ok(true), "{request}");
        }
        assert!(
            keeps_nothing(&Method::POST, "/v1/chat/completions")
                && !keeps_nothing(&Method::POST, "/v1/threads/1/messages")
        );
        assert!(!keeps_nothing(&Method::GET, "/v1/chat/completions"));
    }
}
