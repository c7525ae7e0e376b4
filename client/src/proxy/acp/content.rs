//! Messages and their parts, from ACP to A2A and back.

use serde::Deserialize;
use serde_json::{Value, json};

use super::invalid;
use super::run::uuid;
use crate::proxy::Refused;

/// An artifact's name is copied to each of its parts, of which there may be very many.
const MAX_NAME: usize = 255;

#[derive(Deserialize)]
pub struct Message {
    parts: Vec<Part>,
}

#[derive(Deserialize)]
struct Part {
    name: Option<String>,
    content_type: Option<String>,
    content: Option<String>,
    content_encoding: Option<Encoding>,
    content_url: Option<String>,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Encoding {
    Plain,
    Base64,
}

/// The parameters of an A2A call that sends all of `input` as one message.
pub fn send_params(
    input: &[Message],
    task: Option<&str>,
    context: Option<&str>,
    blocking: bool,
    legacy: bool,
) -> Result<Value, Refused> {
    let parts: Vec<_> =
        input.iter().flat_map(|message| &message.parts).filter_map(|part| part.to_a2a(legacy)).collect();
    if parts.is_empty() {
        return Err(invalid("the input is empty; give a part some content or a content_url"));
    }
    let mut message = present(json!({"messageId": uuid(), "taskId": task, "contextId": context, "parts": parts}));
    let configuration = if legacy {
        (message["kind"], message["role"]) = ("message".into(), "user".into());
        json!({"blocking": blocking})
    } else {
        message["role"] = "ROLE_USER".into();
        json!({"returnImmediately": !blocking})
    };
    Ok(json!({"message": message, "configuration": configuration}))
}

/// The parts of an A2A message or artifact, of either version, as ACP has them.
pub fn parts_of(holder: &Value) -> Vec<Value> {
    let translate = |part: &Value| {
        let text = |current: &str, legacy: &str| part[current].as_str().or(part["file"][legacy].as_str());
        let (field, content, default_type) = match (text("raw", "bytes"), text("url", "uri"), part.get("data")) {
            (Some(bytes), ..) => ("content", bytes.to_owned(), "application/octet-stream"),
            (_, Some(url), _) => ("content_url", url.to_owned(), "application/octet-stream"),
            (.., Some(data)) if !data.is_null() => ("content", data.to_string(), "application/json"),
            _ => ("content", part["text"].as_str()?.to_owned(), "text/plain"),
        };
        Some(present(json!({
            field: content,
            "content_type": text("mediaType", "mimeType").unwrap_or(default_type),
            "content_encoding": text("raw", "bytes").map(|_| "base64"),
            "name": text("filename", "name").or(holder["name"].as_str()).map(|name| format!("{name:.MAX_NAME$}")),
        })))
    };
    holder["parts"].as_array().into_iter().flatten().filter_map(translate).collect()
}

impl Part {
    fn to_a2a(&self, legacy: bool) -> Option<Value> {
        let (kind, name) = (&self.content_type, &self.name);
        let file = |(current, old): (&str, &str), content: &str| {
            if legacy {
                json!({"kind": "file", "file": present(json!({old: content, "mimeType": kind, "name": name}))})
            } else {
                present(json!({current: content, "mediaType": kind, "filename": name}))
            }
        };
        let Some(content) = &self.content else { return Some(file(("url", "uri"), self.content_url.as_ref()?)) };
        if self.content_encoding == Some(Encoding::Base64) {
            return Some(file(("raw", "bytes"), content));
        }
        // 0.3 takes only objects as data.
        let data = (kind.as_deref() == Some("application/json")).then(|| serde_json::from_str(content).ok());
        let (field, value) =
            data.flatten().filter(Value::is_object).map_or(("text", json!(content)), |it| ("data", it));
        Some(if legacy {
            json!({"kind": field, field: value})
        } else {
            present(json!({field: value, "mediaType": kind, "filename": name}))
        })
    }
}

/// An object without its null fields.
fn present(mut object: Value) -> Value {
    if let Some(fields) = object.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
    }
    object
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sent(parts: &Value, legacy: bool) -> Result<Value, Refused> {
        send_params(&[serde_json::from_value(json!({"parts": parts})).unwrap()], None, None, true, legacy)
    }

    #[test]
    fn each_kind_of_part_comes_back_as_it_went() {
        let parts = json!([
            {"content_type": "text/plain", "content": "words"},
            {"content_type": "application/json", "content": "{\"a\":1}"},
            {"content_type": "image/png", "content": "AAAA", "content_encoding": "base64", "name": "a.png"},
            {"content_type": "image/png", "content_url": "https://files.example/a.png"},
        ]);
        for (legacy, bytes) in [(false, "/2/raw"), (true, "/2/file/bytes")] {
            let message = &sent(&parts, legacy).unwrap()["message"];
            assert_eq!(message["parts"].pointer(bytes).unwrap(), "AAAA");
            assert_eq!(message["parts"][1]["data"], json!({"a": 1}));
            assert_eq!(json!(parts_of(message)), parts);
        }
    }

    #[test]
    fn input_without_content_is_refused() {
        assert_eq!(sent(&json!([{"name": "nothing"}]), false).unwrap_err().code, "invalid_input");
    }
}
