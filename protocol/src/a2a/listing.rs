//! One `ListTasks` call, answered from several servers.
//!
//! Each server filters for itself and is read to its end. The page tokens that the caller sees are ours: they hold
//! the place of the last task given out, so they stay good when tasks or servers come and go.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use http::request::Parts;
use http::{Method, Uri};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::MAX_ID;
use super::object::{Malformed, Object, query_values, spells};

const DEFAULT_PAGE_SIZE: usize = 50;
const MAX_PAGE_SIZE: usize = 100;
/// A page of large tasks ends early, at this many bytes or at one task.
const MAX_PAGE_LENGTH: usize = 16 << 20;
/// After so many pages in all, no server is asked for a further one.
const MAX_PAGES: usize = 1000;
/// A call is a handful of filters. A longer one is sent on unread.
const MAX_CALL: usize = 16 << 10;
const TOKEN_PREFIX: &str = "cloister.";

pub struct Listing {
    uri: Uri,
    call: Call,
    /// `None` if the caller asked for a size that a server should refuse.
    page_size: Option<usize>,
    /// `None` at the start, and for a token that is not ours.
    after: Option<Place>,
    /// The newest tasks after that place, and no more than fill the page.
    page: BTreeMap<Place, Box<RawValue>>,
    page_length: usize,
    /// The newest task that did not fit. Nothing older may be on the page, or the next would start past it.
    left_over: Option<Place>,
    total: usize,
    pages_read: usize,
}

/// An error, most likely, which the caller should see as the server worded it.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("the reply is not a list of tasks")]
pub struct NotAList;

enum Call {
    Rest,
    JsonRpc(Map<String, Value>),
    Unread(Vec<u8>),
}

/// Tasks are listed from the greatest place down.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Place {
    updated: String,
    id: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Page<'a> {
    tasks: Vec<&'a RawValue>,
    next_page_token: String,
    page_size: usize,
    total_size: usize,
}

#[derive(Serialize)]
struct Reply<'a> {
    jsonrpc: &'static str,
    id: Option<&'a Value>,
    result: Page<'a>,
}

impl Listing {
    /// For a request whose topic is [`super::Topic::List`].
    pub fn new(head: &Parts, body: &[u8]) -> Self {
        let call = match serde_json::from_slice(if body.len() <= MAX_CALL { body } else { b"" }) {
            _ if head.method == Method::GET => Call::Rest,
            Ok(call) => Call::JsonRpc(call),
            Err(_) => Call::Unread(body.to_vec()),
        };
        let parameter = |name| match &call {
            Call::Rest => query_values(head.uri.query()?, name).last(),
            Call::JsonRpc(call) => {
                let params = call.get("params")?.as_object()?;
                let (_, value) = params.iter().find(|(key, value)| spells(key, name) && !value.is_null())?;
                Some(value.as_str().map_or_else(|| value.to_string(), str::to_owned))
            }
            Call::Unread(_) => None,
        };
        let page_size = parameter("pageSize").map_or(Some(DEFAULT_PAGE_SIZE), |size| size.parse().ok());
        Self {
            uri: head.uri.clone(),
            page_size: page_size.filter(|size| (1..=MAX_PAGE_SIZE).contains(size)),
            after: parameter("pageToken").and_then(|token| Place::from_token(&token)),
            call,
            page: BTreeMap::new(),
            page_length: 0,
            left_over: None,
            total: 0,
            pages_read: 0,
        }
    }

    /// The target and body that ask a server for its first page, or for the one that its token names.
    ///
    /// A bad page size or token stays as the caller wrote it, for the server to refuse.
    pub fn request(&self, page_token: Option<&str>) -> (Uri, Vec<u8>) {
        let mut changes: Vec<(&str, Option<Value>)> = Vec::new();
        if self.page_size.is_some() {
            changes.push(("pageSize", Some(MAX_PAGE_SIZE.into())));
        }
        if page_token.is_some() || self.after.is_some() {
            changes.push(("pageToken", page_token.map(Value::from)));
        }
        let stays = |key: &str| !changes.iter().any(|(name, _)| spells(key, name));
        let added = changes.iter().filter_map(|(name, value)| Some((*name, value.as_ref()?)));
        match &self.call {
            Call::Rest => {
                let pairs = form_urlencoded::parse(self.uri.query().unwrap_or_default().as_bytes());
                let mut query = form_urlencoded::Serializer::new(String::new());
                query.extend_pairs(pairs.filter(|(key, _)| stays(key)));
                for (name, value) in added {
                    query.append_pair(name, &value.as_str().map_or_else(|| value.to_string(), str::to_owned));
                }
                // Only its length can spoil the target.
                let target = format!("{}?{}", self.uri.path(), query.finish());
                (target.parse().unwrap_or_else(|_| self.uri.clone()), Vec::new())
            }
            Call::JsonRpc(call) => {
                let mut call = call.clone();
                let mut params = call.get("params").and_then(Value::as_object).cloned().unwrap_or_default();
                params.retain(|key, _| stays(key));
                params.extend(added.map(|(name, value)| (name.to_owned(), value.clone())));
                call.insert("params".into(), params.into());
                (self.uri.clone(), Value::from(call).to_string().into_bytes())
            }
            Call::Unread(body) => (self.uri.clone(), body.clone()),
        }
    }

    /// Takes in one page of one server's, and gives the token for its next.
    pub fn absorb(&mut self, reply_body: &[u8]) -> Result<Option<String>, NotAList> {
        let (tasks, token) = self.read(reply_body).map_err(|Malformed| NotAList)?;
        self.pages_read += 1;
        self.total += tasks.len();
        let token = token.filter(|_| !tasks.is_empty() && self.pages_read < MAX_PAGES);
        tasks.into_iter().for_each(|(place, task)| self.offer(place, task));
        Ok(token)
    }

    /// The body of the reply to the caller.
    pub fn finish(self) -> Vec<u8> {
        let page = Page {
            tasks: self.page.values().rev().map(AsRef::as_ref).collect(),
            next_page_token: self
                .page
                .keys()
                .next()
                .filter(|_| self.left_over.is_some())
                .map(Place::token)
                .unwrap_or_default(),
            page_size: self.size(),
            total_size: self.total,
        };
        match &self.call {
            Call::Rest => serde_json::to_vec(&page),
            Call::JsonRpc(call) => serde_json::to_vec(&Reply { jsonrpc: "2.0", id: call.get("id"), result: page }),
            Call::Unread(_) => serde_json::to_vec(&Reply { jsonrpc: "2.0", id: None, result: page }),
        }
        .expect("a page is plain data")
    }

    fn offer(&mut self, place: Place, task: &RawValue) {
        let was_given = self.after.as_ref().is_some_and(|after| place >= *after);
        if was_given || Some(&place) <= self.left_over.as_ref() || self.page.contains_key(&place) {
            return;
        }
        self.page_length += task.get().len();
        self.page.insert(place, task.to_owned());
        while (self.page.len() > self.size() || (self.page.len() > 1 && self.page_length > MAX_PAGE_LENGTH))
            && let Some((oldest, task)) = self.page.pop_first()
        {
            self.page_length -= task.get().len();
            self.left_over = Some(oldest);
        }
    }

    fn size(&self) -> usize {
        self.page_size.unwrap_or(DEFAULT_PAGE_SIZE)
    }

    fn read<'a>(&self, body: &'a [u8]) -> Result<(Vec<PlacedTask<'a>>, Option<String>), Malformed> {
        let reply = Object::parse(body)?;
        let list = match self.call {
            Call::Rest => reply,
            Call::JsonRpc(_) => reply.get("result")?.ok_or(Malformed)?,
            Call::Unread(_) => return Err(Malformed),
        };
        // ProtoJSON may leave an empty list out, and then only the sizes tell it from an error.
        let tasks: Vec<&RawValue> = match list.get("tasks")? {
            Some(tasks) => tasks,
            None if list.is_empty() || list.get::<u64>("pageSize")?.is_some() => Vec::new(),
            None => return Err(Malformed),
        };
        let tasks = tasks.into_iter().map(|task| Ok((Place::of(task)?, task)));
        Ok((tasks.collect::<Result<_, _>>()?, list.text("nextPageToken")?))
    }
}

type PlacedTask<'a> = (Place, &'a RawValue);

impl Place {
    fn of(task: &RawValue) -> Result<Self, Malformed> {
        let task = Object::parse(task.get().as_bytes())?;
        let id = task.text("id")?.filter(|id| id.len() <= MAX_ID).ok_or(Malformed)?;
        let timestamp = task.get::<Object>("status")?.unwrap_or_default().text("timestamp")?.unwrap_or_default();
        // Times are in UTC, with fractions of any length. Without the zone, and padded to nanoseconds, they sort as text.
        let digits: String = timestamp.chars().take_while(|&it| it != '+').filter(char::is_ascii_digit).collect();
        Ok(Self { updated: format!("{digits:0<23.23}"), id })
    }

    fn from_token(token: &str) -> Option<Self> {
        serde_json::from_slice(&URL_SAFE_NO_PAD.decode(token.strip_prefix(TOKEN_PREFIX)?).ok()?).ok()
    }

    fn token(&self) -> String {
        format!("{TOKEN_PREFIX}{}", URL_SAFE_NO_PAD.encode(serde_json::to_vec(self).expect("a place is plain data")))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::testing::{head, seeded, spoiled};

    fn json_rpc(params: Value) -> Listing {
        Listing::new(&head("POST /"), json!({"id": 7, "method": "ListTasks", "params": params}).to_string().as_bytes())
    }

    fn page(tasks: &[(&str, &str)], token: &str) -> Value {
        let task =
            |(id, time): &(&str, &str)| json!({"id": id, "status": {"timestamp": format!("2026-01-01T{time}Z")}});
        json!({"tasks": tasks.iter().map(task).collect::<Vec<_>>(), "nextPageToken": token})
    }

    #[test]
    fn pages_run_through_every_server_from_the_newest_task() {
        let (mut token, mut seen) = (Value::Null, Vec::new());
        while token != "" {
            let mut listing = json_rpc(json!({"page_size": 2, "page_token": token, "status": "S"}));
            let sent: Value = serde_json::from_slice(&listing.request(Some("theirs")).1).unwrap();
            assert_eq!(sent["params"], json!({"pageSize": 100, "pageToken": "theirs", "status": "S"}));
            let mut absorb = |page| listing.absorb(json!({"result": page}).to_string().as_bytes());
            assert_eq!(absorb(page(&[("a", "10:00:01"), ("c", "10:00:00.1")], "more")), Ok(Some("more".into())));
            assert_eq!(absorb(page(&[("e", "10:00:00")], "")), Ok(None));
            assert_eq!(absorb(page(&[("b", "10:00:00.100001"), ("d", "10:00:00.099")], "")), Ok(None));
            let reply: Value = serde_json::from_slice(&listing.finish()).unwrap();
            let result = &reply["result"];
            assert_eq!([&reply["id"], &result["totalSize"], &result["pageSize"]], [7, 5, 2]);
            let ids = result["tasks"].as_array().unwrap().iter().map(|task| task["id"].as_str().unwrap());
            seen.push(ids.collect::<String>());
            token = result["nextPageToken"].clone();
        }
        assert_eq!(seen, ["ab", "cd", "e"]);
    }

    #[test]
    fn only_a_good_size_and_our_own_token_are_kept_from_the_server() {
        let target = |query: &str| Listing::new(&head(&format!("GET /t/tasks?{query}")), b"").request(None).0;
        let ours = Place { updated: "1".into(), id: "t".into() }.token();
        assert_eq!(target(&format!("pageSize=1&pageToken={ours}&status=S")), "/t/tasks?status=S&pageSize=100");
        for query in ["pageSize=0", "pageSize=101", "pageSize=-1", "pageToken=other&pageSize=100"] {
            assert_eq!(target(query).query(), Some(query));
        }
    }

    #[test]
    fn an_error_is_not_a_list_and_an_empty_list_is() {
        let mut rest = Listing::new(&head("GET /tasks"), b"");
        for body in [r#"{"error":{"code":400}}"#, r#"{"detail":"no"}"#, r#"{"tasks":[{}]}"#, "[]", "Not Found"] {
            assert_eq!(rest.absorb(body.as_bytes()), Err(NotAList), "{body}");
        }
        for body in ["{}", r#"{"pageSize":50}"#, r#"{"tasks":[],"nextPageToken":"for ever"}"#] {
            assert_eq!(rest.absorb(body.as_bytes()), Ok(None), "{body}");
        }
        assert_eq!(rest.finish(), br#"{"tasks":[],"nextPageToken":"","pageSize":50,"totalSize":0}"#);
        assert_eq!(json_rpc(Value::Null).absorb(br#"{"id":7,"error":{}}"#), Err(NotAList));
    }

    #[test]
    fn a_page_of_large_tasks_ends_early_and_skips_none() {
        let mut listing = Listing::new(&head("GET /tasks"), b"");
        for (id, length) in [("c", MAX_PAGE_LENGTH / 2), ("b", MAX_PAGE_LENGTH / 2), ("a", 0)] {
            let reply = format!(r#"{{"tasks":[{{"id":"{id}","text":"{}"}}]}}"#, "t".repeat(length));
            listing.absorb(reply.as_bytes()).unwrap();
        }
        let page: Value = serde_json::from_slice(&listing.finish()).unwrap();
        let resumes_after = Place::from_token(page["nextPageToken"].as_str().unwrap()).unwrap();
        assert_eq!((page["tasks"].as_array().unwrap().len(), &*resumes_after.id), (1, "c"));
    }

    #[test]
    fn a_server_whose_list_never_ends_is_left() {
        let (mut listing, endless) = (Listing::new(&head("GET /tasks"), b""), page(&[("a", "")], "again").to_string());
        assert_eq!(std::iter::from_fn(|| listing.absorb(endless.as_bytes()).unwrap()).count(), MAX_PAGES - 1);
    }

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn whatever_a_server_says_the_caller_gets_a_page(
            reply in spoiled(br#"{"tasks":[{"id":"a","status":{"timestamp":"2026-01-01T00:00:00Z"}},{"id":"b"}]}"#)
        ) {
            let mut listing = Listing::new(&head("GET /tasks?pageSize=1"), b"");
            let refused = listing.absorb(&reply).is_err();
            let page: Value = serde_json::from_slice(&listing.finish()).unwrap();
            prop_assert!(page["tasks"].as_array().unwrap().len() <= usize::from(!refused));
        }
    }
}
