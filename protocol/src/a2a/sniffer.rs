//! The ids that a reply gives to tasks and contexts.

use http::HeaderMap;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};

use super::Id;
use super::scanner::Scanner;
use crate::sse::{EventReader, Piece};

/// Watches one reply, in a few kilobytes whatever its size. Ids of over 256 bytes are passed over.
pub struct Sniffer {
    framing: Framing,
    scanner: Scanner,
    /// The last task and context, which every event of a stream repeats.
    reported: [Option<Id>; 2],
}

enum Framing {
    Plain,
    Events(EventReader),
    Unreadable,
}

impl Sniffer {
    /// A compressed reply shows no ids, so take `Accept-Encoding` out of the request.
    pub fn new(reply_headers: &HeaderMap) -> Self {
        let header = |name| Some(reply_headers.get(name)?.to_str().ok()?.to_ascii_lowercase());
        let framing = match header(CONTENT_TYPE) {
            _ if header(CONTENT_ENCODING).is_some_and(|coding| coding != "identity") => Framing::Unreadable,
            Some(kind) if kind.starts_with("text/event-stream") => Framing::Events(EventReader::default()),
            Some(kind) if !kind.contains("json") => Framing::Unreadable,
            _ => Framing::Plain,
        };
        Self { framing, scanner: Scanner::default(), reported: [None, None] }
    }

    /// The ids in each object that this chunk completes, a context before its task.
    pub fn push(&mut self, mut chunk: &[u8]) -> Vec<Id> {
        let mut found = Vec::new();
        match &mut self.framing {
            Framing::Plain => self.scanner.push(chunk, &mut found),
            Framing::Events(events) => {
                while let Some(piece) = events.next(&mut chunk) {
                    match piece {
                        Piece::Data(data) => self.scanner.push(data, &mut found),
                        Piece::End => self.scanner.end(&mut found),
                    }
                }
            }
            Framing::Unreadable => {}
        }
        self.news(found)
    }

    /// The ids in an object that the reply left open.
    pub fn finish(mut self) -> Vec<Id> {
        let mut found = Vec::new();
        self.scanner.end(&mut found);
        self.news(found)
    }

    fn news(&mut self, mut found: Vec<Id>) -> Vec<Id> {
        found.retain(|id| {
            let last = &mut self.reported[usize::from(matches!(id, Id::Task(_)))];
            let is_new = last.as_ref() != Some(id);
            if is_new {
                *last = Some(id.clone());
            }
            is_new
        });
        found
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::a2a::MAX_ID;
    use crate::testing::{seeded, spoiled};

    const STREAM: &[u8] = b": data: {\"taskId\":\"comment\"}\r\n\r\nevent: x\r\n\
        data: {\"id\":\"call\",\"result\":{\"task\":\r\ndata: {\"id\":\"t\\\"\\u0031\",\"contextId\":\"c\"}}}\r\n\r\n\
        data: {\"broken\":[\"\n\n\
        data:{\"statusUpdate\":{\"taskId\":\"u\",\"contextId\":\"c\"}}\r\r";

    fn sniffer(kind: &str) -> Sniffer {
        Sniffer::new(&HeaderMap::from_iter([(CONTENT_TYPE, kind.parse().unwrap())]))
    }

    fn named(context: &str, task: &str) -> Vec<Id> {
        vec![Id::Context(context.into()), Id::Task(task.into())]
    }

    #[test]
    fn each_shape_of_reply_shows_its_ids_and_no_others() {
        let decoy = json!({"id": "x", "taskId": "x", "contextId": "x", "task": {"id": "x"}, "text": "\"}]\\"});
        let task = json!({"artifacts": [decoy], "contextId": "c", "id": "t", "metadata": decoy, "status": {}});
        let update = json!({"task_id": "t", "context_id": "c", "artifact": decoy});
        for result in [
            json!({"task": task}),
            json!({"tasks": [task]}),
            json!({"artifactUpdate": update}),
            json!({"message": update}),
            task,
            update,
        ] {
            for reply in [json!({"jsonrpc": "2.0", "id": "call", "result": result}), result] {
                assert_eq!(sniffer("application/a2a+json").push(reply.to_string().as_bytes()), named("c", "t"));
            }
        }
        let configuration = br#"{"id":"call","result":{"id":"push","taskId":"t"}}"#;
        assert_eq!(sniffer("application/json").push(configuration), [Id::Task("t".into())]);
        assert_eq!(sniffer("text/html").push(configuration), []);
        assert_eq!(sniffer("application/json").push(br#"{"id":"call","error":{"id":"x","status":"NO"}}"#), []);
    }

    #[test]
    fn a_stream_may_be_split_anywhere() {
        let expected = [named("c", "t\"1"), vec![Id::Task("u".into())]].concat();
        for size in 1..=STREAM.len() {
            let mut sniffer = sniffer("text/event-stream; charset=utf-8");
            assert_eq!(STREAM.chunks(size).flat_map(|chunk| sniffer.push(chunk)).collect::<Vec<_>>(), expected);
            assert_eq!(sniffer.finish(), []);
        }
    }

    #[test]
    fn ids_are_found_after_a_huge_artifact_and_in_a_reply_cut_short() {
        let mut sniffer = sniffer("application/json");
        let huge = format!(r#"{{"task":{{"{}":{}{},"#, "k".repeat(1 << 20), "[".repeat(9999), "]".repeat(9999));
        assert_eq!(sniffer.push(huge.as_bytes()), []);
        assert_eq!(sniffer.push(br#""id":"t","contextId":"c","#), []);
        assert_eq!(sniffer.finish(), named("c", "t"));
    }

    #[test]
    fn an_id_that_is_too_long_is_passed_over() {
        for letter in ["i", "\\u0069"] {
            let reply = |length| format!(r#"{{"taskId":"{}"}}"#, letter.repeat(length));
            assert_eq!(sniffer("application/json").push(reply(MAX_ID).as_bytes()), [Id::Task("i".repeat(MAX_ID))]);
            assert_eq!(sniffer("application/json").push(reply(MAX_ID + 1).as_bytes()), []);
        }
    }

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn splitting_changes_nothing_even_in_nonsense(stream in spoiled(STREAM), size in 1..40usize) {
            for kind in ["text/event-stream", "application/json"] {
                let (mut whole, mut split) = (sniffer(kind), sniffer(kind));
                let found: Vec<_> = stream.chunks(size).flat_map(|chunk| split.push(chunk)).collect();
                prop_assert_eq!((whole.push(&stream), whole.finish()), (found, split.finish()));
            }
        }
    }
}
