//! What a request is about.

use http::Method;
use http::request::Parts;
use percent_encoding::percent_decode_str;

use super::MAX_ID;
use super::object::{Malformed, Object, query_values};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Topic {
    /// A message that names neither task nor context.
    New,
    /// A message, or a listing of tasks, that names only a context.
    Context(String),
    /// Any call that names a task.
    Task { id: String, context: Option<String> },
    /// A listing of the tasks of every context.
    List,
    /// Anything else, and whatever is malformed, names an id twice, or has an id of over 256 bytes.
    Other,
}

impl Topic {
    pub fn of(head: &Parts, body: &[u8]) -> Self {
        let topic = match rest(head, body) {
            Ok(Self::Other) if head.method == Method::POST => json_rpc(body),
            topic => topic,
        };
        topic.ok().filter(Self::is_within_limits).unwrap_or(Self::Other)
    }

    fn is_within_limits(&self) -> bool {
        match self {
            Self::Context(id) => id.len() <= MAX_ID,
            Self::Task { id, context } => [id].into_iter().chain(context).all(|id| (1..=MAX_ID).contains(&id.len())),
            Self::New | Self::List | Self::Other => true,
        }
    }
}

/// Paths are read from their end, since a prefix, a tenant or a version may come first.
fn rest(head: &Parts, body: &[u8]) -> Result<Topic, Malformed> {
    let segments = head.uri.path().rsplit('/').take(4).map(|segment| percent_decode_str(segment).decode_utf8());
    let segments: Vec<_> = segments.collect::<Result<_, _>>().map_err(|_| Malformed)?;
    let backwards: Vec<&str> = segments.iter().map(AsRef::as_ref).collect();
    let task = |id: &str| Topic::Task { id: id.to_owned(), context: None };
    Ok(match (head.method.as_str(), &backwards[..]) {
        ("POST", ["message:send" | "message:stream", ..]) => message(&Object::parse(body)?)?,
        (_, ["pushNotificationConfigs", id, "tasks", ..] | [_, "pushNotificationConfigs", id, "tasks"]) => task(id),
        ("GET", [id, "tasks", ..]) => task(id.strip_suffix(":subscribe").unwrap_or(id)),
        ("POST", [call, "tasks", ..]) => match call.rsplit_once(':') {
            Some((id, "cancel" | "subscribe")) => task(id),
            _ => Topic::Other,
        },
        ("GET", ["tasks", ..]) => {
            let mut contexts = query_values(head.uri.query().unwrap_or_default(), "contextId");
            match (contexts.next(), contexts.next()) {
                (context, None) => context.filter(|id| !id.is_empty()).map_or(Topic::List, Topic::Context),
                _ => Topic::Other,
            }
        }
        _ => Topic::Other,
    })
}

fn json_rpc(body: &[u8]) -> Result<Topic, Malformed> {
    let call = Object::parse(body)?;
    let params: Object = call.get("params")?.unwrap_or_default();
    let task = |field| Ok(Topic::Task { id: params.text(field)?.ok_or(Malformed)?, context: None });
    match &*call.text("method")?.ok_or(Malformed)? {
        "SendMessage" | "SendStreamingMessage" | "message/send" | "message/stream" => message(&params),
        "ListTasks" | "tasks/list" => Ok(params.text("contextId")?.map_or(Topic::List, Topic::Context)),
        "GetTask"
        | "CancelTask"
        | "SubscribeToTask"
        | "tasks/get"
        | "tasks/cancel"
        | "tasks/resubscribe"
        | "tasks/pushNotificationConfig/get"
        | "tasks/pushNotificationConfig/list"
        | "tasks/pushNotificationConfig/delete" => task("id"),
        "CreateTaskPushNotificationConfig"
        | "GetTaskPushNotificationConfig"
        | "ListTaskPushNotificationConfigs"
        | "DeleteTaskPushNotificationConfig"
        | "tasks/pushNotificationConfig/set" => task("taskId"),
        _ => Ok(Topic::Other),
    }
}

fn message(request: &Object) -> Result<Topic, Malformed> {
    // `request` is the field's name in the protocol buffers of 0.3.
    let message = request.get::<Object>("message")?.xor(request.get("request")?).ok_or(Malformed)?;
    Ok(match (message.text("taskId")?, message.text("contextId")?) {
        (Some(id), context) => Topic::Task { id, context },
        (None, Some(context)) => Topic::Context(context),
        (None, None) => Topic::New,
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::{head, seeded, spoiled};

    fn task(id: &str) -> Topic {
        Topic::Task { id: id.into(), context: None }
    }

    fn call(method: &str, params: Value) -> Topic {
        let body = json!({"jsonrpc": "2.0", "id": "call", "method": method, "params": params});
        Topic::of(&head("POST /tasks/rpc"), body.to_string().as_bytes())
    }

    #[test]
    fn a_message_is_read_alike_in_every_binding() {
        let longest = "i".repeat(MAX_ID);
        for (message, topic) in [
            (json!({"messageId": "m", "metadata": {"taskId": "t"}}), Topic::New),
            (json!({"taskId": "", "contextId": null}), Topic::New),
            (json!({"contextId": "c"}), Topic::Context("c".into())),
            (json!({"task_id": "t", "context_id": "c"}), Topic::Task { id: "t".into(), context: Some("c".into()) }),
            (json!({"taskId": longest}), task(&longest)),
            (json!({"taskId": format!("{longest}i")}), Topic::Other),
            (json!({"contextId": format!("{longest}i")}), Topic::Other),
            (json!({"taskId": "t", "contextId": format!("{longest}i")}), Topic::Other),
            (json!({"taskId": "t", "task_id": "u"}), Topic::Other),
            (json!({"taskId": 1}), Topic::Other),
            (json!(["t"]), Topic::Other),
        ] {
            let request = json!({"message": message});
            for method in ["SendMessage", "SendStreamingMessage", "message/send", "message/stream"] {
                assert_eq!(call(method, request.clone()), topic, "{method} {message}");
            }
            for line in ["POST /message:send", "POST /a2a/tenant/v1/message%3Astream"] {
                assert_eq!(Topic::of(&head(line), request.to_string().as_bytes()), topic, "{line} {message}");
            }
        }
    }

    #[test]
    fn json_rpc_calls_name_their_task_in_different_fields() {
        let params = json!({"id": "first", "taskId": "second"});
        for method in ["GetTask", "CancelTask", "SubscribeToTask", "tasks/get", "tasks/pushNotificationConfig/get"] {
            assert_eq!((call(method, params.clone()), call(method, json!({}))), (task("first"), Topic::Other));
        }
        for method in ["GetTaskPushNotificationConfig", "tasks/pushNotificationConfig/set"] {
            assert_eq!(call(method, params.clone()), task("second"));
        }
        assert_eq!(call("GetExtendedAgentCard", params), Topic::Other);
        assert_eq!(call("ListTasks", Value::Null), Topic::List);
        assert_eq!(call("ListTasks", json!({"contextId": "c"})), Topic::Context("c".into()));
    }

    #[test]
    fn rest_paths_are_read_under_any_prefix() {
        for (method, path, topic) in [
            ("GET", "/tasks/a%20b?historyLength=1", task("a b")),
            ("GET", "/tasks/urn:t:subscribe", task("urn:t")),
            ("POST", "/tasks/t:subscribe", task("t")),
            ("POST", "/tasks/t:cancel", task("t")),
            ("POST", "/tasks/t/pushNotificationConfigs", task("t")),
            ("DELETE", "/tasks/t/pushNotificationConfigs/p", task("t")),
            ("GET", "/tasks?pageSize=2&contextId=", Topic::List),
            ("GET", "/tasks?context_id=a+b", Topic::Context("a b".into())),
            ("GET", "/tasks?contextId=a&context_id=b", Topic::Other),
            ("POST", "/tasks/:cancel", Topic::Other),
            ("GET", "/tasks/%ff", Topic::Other),
            ("GET", "/extendedAgentCard", Topic::Other),
        ] {
            for prefix in ["", "/v1", "/a2a/rest/tenant"] {
                assert_eq!(Topic::of(&head(&format!("{method} {prefix}{path}")), b""), topic, "{prefix}{path}");
            }
        }
    }

    #[test]
    fn a_repeated_key_or_a_batch_is_about_nothing() {
        let of = |body: &str| Topic::of(&head("POST /"), body.as_bytes());
        let good = r#"{"method":"GetTask","params":{"id":"t"}}"#;
        assert_eq!(of(good), task("t"));
        assert_eq!(of(&good.replace(r#""t""#, r#""t","\u0069d":"u""#)), Topic::Other);
        assert_eq!(of(&format!("[{good}]")), Topic::Other);
    }

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn the_task_is_the_one_that_a_plain_reader_sees(
            body in spoiled(br#"{"method":"SendMessage","params":{"message":{"taskId":"some task","parts":[]}}}"#)
        ) {
            if let Topic::Task { id, .. } = Topic::of(&head("POST /"), &body) {
                let plain: Value = serde_json::from_slice(&body).unwrap();
                prop_assert_eq!(&plain["params"]["message"]["taskId"], &id);
            }
        }
    }
}
