//! Requests that are read by field: further recipients are found, and handles are filled in where the route says.
//!
//! The agent has not read what a handle holds, so nothing that it sees may depend on that. Such a call is made by a
//! courier with the higher label. The agent gets a fixed acknowledgement, and the reply or the failure comes sealed.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use cloister_policies::{Contact, Label, Origin, Recipient, Route};
use cloister_protocol::record::{Reason, Source};
use http::request::Parts;
use http::{StatusCode, header};
use http_body_util::{BodyExt, Limited};
use serde_json::json;

use super::answers::{self, Answer, Stopped};
use super::body::{MAX_WHOLE, Sent};
use super::mcp::Asked;
use super::pipeline::Routed;
use super::{Gateway, ToolUse, headers};
use crate::children::Brood;
use crate::flow::Call;
use crate::handles::{self, Content, Handle, Kind};
use cloister_protocol::json::Json;

const MAX_RECIPIENTS: usize = 100;
const MAX_SEALED_REPLY: usize = 1 << 20;
/// For each compartment, over its life: when one of these is done with depends on a child.
const MAX_DEFERRED: usize = 32 << 20;
/// About what a courier takes while it waits.
const COURIER: usize = 8 << 10;

/// What a request's fields hold.
#[derive(Default)]
struct Slots {
    onward: Vec<Recipient>,
    handles: BTreeMap<String, Arc<Handle>>,
    /// A recipient's address came from a source that is not trusted.
    doubtful: bool,
}

impl Gateway {
    pub(super) async fn send_with_slots(
        self: &Arc<Self>,
        mut routed: Routed<'_>,
        sent: &mut Sent,
    ) -> Result<Answer, Stopped> {
        let body = self.buffers.read_whole(sent, MAX_WHOLE).await?;
        let slots = Json::parse(&body).and_then(|json| Slots::find(json, routed.matched.route, self));
        let slots = slots.ok_or_else(|| self.flow.refuse(Reason::Unreadable, None, routed.name.into()))?;
        headers::insist_on_json(&mut routed.head);
        routed.call.onward = slots.onward;
        routed.call.consequential |= slots.doubtful;
        if slots.handles.is_empty() {
            return self.send(routed, sent).await;
        }

        let mut sealed = Label::default();
        slots.handles.values().for_each(|handle| sealed.join(&handle.label));
        let courier = self.deputy(self.flow.courier(&sealed), Brood::barren());
        let checked = courier.flow.check(&routed.call).map_err(Stopped::from).and_then(|_| {
            if routed.writes_to_key(sent) { courier.fit_under_key(routed.name, &routed.returns) } else { Ok(()) }
        });
        checked.inspect_err(|_| self.flow.count_refusal())?;
        let defers = slots.handles.values().any(|handle| handle.kind == Kind::Result);
        let size = body.len() + headers::size(&routed.head) as usize + COURIER;
        if defers && self.deferred.fetch_add(size, Ordering::Relaxed) + size > MAX_DEFERRED {
            return Err(Stopped::Failed(
                StatusCode::TOO_MANY_REQUESTS,
                format!("calls that hold a child's result are limited to {MAX_DEFERRED} bytes in all"),
            ));
        }

        let mut label = Label::clone(&courier.flow.label());
        label.join(&routed.returns);
        let (token, promise) = self.services.handles.promise(label, Kind::Reply)?;
        let (origin, Routed { head, call, asked, reviewed, .. }) = (routed.party.url.origin().clone(), routed);
        let acknowledgement = match &asked {
            Some(asked) => asked.acknowledge(&token),
            None => answers::with_json(StatusCode::ACCEPTED, json!({ "reply": token })),
        };
        let (room, couriers) = (sent.room().filter(|_| !defers), self.couriers.clone());
        self.services.background.spawn(async move {
            let mut contents = BTreeMap::new();
            for (token, handle) in &slots.handles {
                contents.insert(token.as_str(), handle.content().await);
            }
            let _held = (room, couriers.acquire().await);
            let outcome = courier.carry(&origin, head, (call, asked, reviewed), &body, &contents).await;
            let content = collect(outcome.unwrap_or_else(Stopped::into_answer)).await;
            courier.flow.end_exchanges();
            promise.keep(Content { more: Label::clone(&courier.flow.label()), ..content });
        });
        if let Some(reply) = self.services.handles.get(&token).filter(|_| !defers) {
            reply.content().await;
        }
        Ok(acknowledgement)
    }

    async fn carry(
        self: &Arc<Self>,
        origin: &Origin,
        head: Parts,
        (call, asked, reviewed): (Call, Option<Arc<Asked>>, Option<Arc<ToolUse>>),
        body: &[u8],
        contents: &BTreeMap<&str, Content>,
    ) -> Result<Answer, Stopped> {
        contents.values().try_for_each(|content| self.flow.raise(&content.more, Source::Handle))?;
        let mut routed = Routed { call, reviewed, ..self.route(origin, head, None, asked)? };
        let unusable =
            || Stopped::bad_request("a handle's value is a failure, is not text, is too long, or is not one address");
        let (filled, addresses) = fill(body, routed.matched.route, contents).ok_or_else(unusable)?;
        routed.call.addresses = addresses.into_iter().map(|address| self.flow.terms.recipient(address)).collect();
        self.send(routed, &mut Sent::Whole(filled)).await
    }
}

impl Slots {
    /// `None` if a field is not as its annotation needs it.
    fn find(mut json: Json<'_>, route: &Route, gateway: &Gateway) -> Option<Self> {
        let (mut slots, known) = (Self::default(), &gateway.services.handles);
        for path in &route.handles {
            for text in json.at(path).ok()?.into_iter().flat_map(Json::leaves).filter_map(|leaf| leaf.as_string()) {
                let found = tokens(&text).filter_map(|(_, token)| Some((token.to_owned(), known.get(token)?)));
                slots.handles.extend(found.filter(|(_, handle)| handle.kind != Kind::Reply));
            }
        }
        for (path, addressing) in &route.recipients {
            for field in json.at(path).ok()? {
                let items = if let Json::Array(items) = field { &items[..] } else { std::slice::from_ref(field) };
                for item in items.iter().filter(|item| !item.is_null()) {
                    let text = item.as_string()?;
                    let address = slots
                        .handles
                        .get(&text)
                        .filter(|handle| handle.kind == Kind::Address && route.handles.contains(path));
                    slots.doubtful |= address.is_some_and(|handle| !handle.label.is_trusted());
                    match address {
                        Some(handle) => {
                            slots.onward.push(Recipient::Subject(handle.label.tags().next()?.subject()?.to_owned()))
                        }
                        None if text.is_empty() => {}
                        // Filled in, it would be another address than the one that is judged.
                        None if text.contains(handles::PREFIX) => return None,
                        None => slots.onward.push(gateway.flow.terms.recipient(addressing.read(&text)?)),
                    }
                }
            }
        }
        slots.onward.sort();
        slots.onward.dedup();
        (slots.onward.len() <= MAX_RECIPIENTS).then_some(slots)
    }
}

/// The body with its handles filled in, and the addresses that it then holds. No value is searched for handles itself.
fn fill(body: &[u8], route: &Route, contents: &BTreeMap<&str, Content>) -> Option<(Bytes, Vec<Contact>)> {
    let (mut json, mut room) = (Json::parse(body)?, MAX_WHOLE.checked_sub(body.len())?);
    // A slot inside another is filled with that one, and only then.
    let is_inside_another = |path: &&String| {
        route.handles.iter().any(|outer| path.strip_prefix(outer).is_some_and(|rest| rest.starts_with('.')))
    };
    for path in route.handles.iter().filter(|path| !is_inside_another(path)).collect::<std::collections::BTreeSet<_>>()
    {
        for leaf in json.at(path).ok()?.into_iter().flat_map(Json::leaves) {
            let Some(text) = leaf.as_string() else { continue };
            let (mut filled, mut copied) = (String::new(), 0);
            for (at, content) in tokens(&text).filter_map(|(at, token)| Some((at, contents.get(token)?))) {
                let value = content.text()?;
                room = room.checked_sub(value.len())?;
                filled.extend([&text[copied..at], &value]);
                copied = at + handles::LENGTH;
            }
            // A number or a truth value keeps its type. Anything else is text, so it can add no field to the request.
            let scalar = contents.get(&*text).and_then(Content::value).filter(|value| matches!(value, Json::Leaf(_)));
            *leaf = scalar.map_or_else(
                || Json::string(&(filled + &text[copied..])),
                |value| Json::Leaf(value.to_string().into()),
            );
        }
    }
    let mut addresses = Vec::new();
    for (path, addressing) in &route.recipients {
        for leaf in json.at(path).ok()?.into_iter().flat_map(Json::leaves).filter(|leaf| !leaf.is_null()) {
            let text = leaf.as_string()?;
            if !text.is_empty() {
                addresses.push(addressing.read(&text)?);
            }
        }
    }
    Some((json.to_string().into(), addresses))
}

/// Whatever in `text` has the shape of a handle, and where.
fn tokens(text: &str) -> impl Iterator<Item = (usize, &str)> {
    text.match_indices(handles::PREFIX).filter_map(|(at, _)| Some((at, text.get(at..at + handles::LENGTH)?)))
}

async fn collect(answer: Answer) -> Content {
    let (head, body) = answer.into_parts();
    match Limited::new(body, MAX_SEALED_REPLY).collect().await {
        Ok(body) => {
            let content = Content { status: head.status, ..Content::bytes(body.to_bytes()) };
            let media_type = head.headers.get(header::CONTENT_TYPE).cloned().unwrap_or(content.media_type);
            Content { media_type, ..content }
        }
        Err(_) => {
            Content::failure(format_args!("the reply was cut off, or is over the limit of {MAX_SEALED_REPLY} bytes"))
        }
    }
}
