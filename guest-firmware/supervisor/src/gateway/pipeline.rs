//! What every request goes through: whose address is it, which route, what does it hold, may they have the label, log
//! it, and only then fill in secrets and send.

use std::sync::Arc;

use cloister_policies::{Credential, Label, Matched, Memory, Origin, Party, PartyName, Peer, WEBSOCKET};
use cloister_protocol::approval;
use cloister_protocol::record::{Reason, Usage};
use http::request::Parts;
use http::{HeaderName, HeaderValue, Method, Request, header};
use hyper::body::Incoming;
use tokio::time::Instant;

use super::answers::{Answer, Stopped};
use super::body::{MAX_WHOLE, Sent};
use super::clients::{self, Client};
use super::mcp::Asked;
use super::{Gateway, ToolUse, headers, websocket};
use crate::api::SUPERVISOR;
use crate::broker::{Broker, has_parameter};
use crate::flow::{Call, Destination, Permit, Shown};

/// All that a route with sealed fields is sent of the agent's headers. Others could change the reply's shape.
const PLAIN_HEADERS: [&str; 7] =
    ["authorization", "content-length", "content-type", "host", "idempotency-key", "transfer-encoding", "user-agent"];

/// The longest path and query. With a secret filled in, it still fits in a URL.
const MAX_TARGET: usize = 15 << 10;

/// A request, with all that the policy says of it.
pub struct Routed<'a> {
    pub name: &'a PartyName,
    pub party: &'a Party,
    pub peer: Option<&'a Peer>,
    pub matched: Matched<'a>,
    pub head: Parts,
    pub call: Call,
    /// The label of its reply, before what the party remembers is added.
    pub returns: Label,
    pub recalls: bool,
    pub upgrade: Option<hyper::upgrade::OnUpgrade>,
    /// Set for a message to an MCP server.
    pub asked: Option<Arc<Asked>>,
    /// Set for any other request whose reply goes to hooks.
    pub reviewed: Option<Arc<ToolUse>>,
}

impl Gateway {
    pub(super) async fn handle(self: &Arc<Self>, origin: Origin, mut request: Request<Incoming>) -> Answer {
        let upgrade = websocket::is_asked_for(&request).then(|| hyper::upgrade::on(&mut request));
        let (head, body) = request.into_parts();
        let (mut sent, awaits_continue) = (Sent::new(body), head.headers.contains_key(header::EXPECT));
        let client = Client::of(&head.headers);
        let mut captured = None;
        let outcome = async {
            let server = self.server_at(&origin, head.uri.path());
            if server.is_none() && origin.host() == SUPERVISOR {
                return self.answer_itself(&head, &mut sent).await;
            }
            captured = self.capture_request(&origin, &head, &mut sent).await?;
            match server {
                Some(server) => self.call_server(server, head, &mut sent).await,
                None => self.call_party(self.route(&origin, head, upgrade, None)?, &mut sent, awaits_continue).await,
            }
        };
        let (answer, stopped) = match outcome.await {
            Ok(answer) => (answer, false),
            Err(stopped) => (stopped.into_answer_for(client), true),
        };
        if stopped {
            self.flow.terms.journal.catch_up().await;
            if !awaits_continue {
                sent.discard().await;
            }
        }
        match captured {
            Some(captured) => self.capture_reply(captured, answer, stopped).await,
            None => answer,
        }
    }

    async fn call_party(
        self: &Arc<Self>,
        routed: Routed<'_>,
        sent: &mut Sent,
        awaits_continue: bool,
    ) -> Result<Answer, Stopped> {
        if let Some(answer) = self.drop_ungranted_trace(&routed).await {
            if !awaits_continue {
                sent.take().discard().await;
            }
            return Ok(answer);
        }
        self.may_reach(routed.name).await?;
        self.dispatch_past_hooks(routed, sent).await
    }

    pub(super) async fn dispatch(self: &Arc<Self>, routed: Routed<'_>, sent: &mut Sent) -> Result<Answer, Stopped> {
        self.flow.policy().capture().map(|_| self.flow.may_capture(&routed.returns)).transpose()?;
        routed.peer.map(|_| self.flow.count_call(routed.name)).transpose()?;
        if routed.matched.route.reads_requests() {
            return self.send_with_slots(routed, sent).await;
        }
        self.send(routed, sent).await
    }

    pub(super) fn route(
        &self,
        origin: &Origin,
        mut head: Parts,
        upgrade: Option<hyper::upgrade::OnUpgrade>,
        asked: Option<Arc<Asked>>,
    ) -> Result<Routed<'_>, Stopped> {
        let Some((name, party)) = self.flow.policy().route(origin, head.uri.path()) else {
            return Err(self.flow.refuse(Reason::Undeclared, None, Destination::Undeclared(origin.clone())).into());
        };
        let refuse = |reason| Stopped::from(self.flow.refuse(reason, None, name.into()));
        // An MCP server takes nothing that has not been read as a message for it.
        if asked.as_ref().map(|asked| &asked.party) != self.flow.policy().servers().get(name).map(|_| name) {
            return Err(refuse(Reason::NoRoute));
        }
        let peer = self.flow.policy().peers().get(name);
        // A tunnel cannot be judged, an echo would hand the agent a secret, and a WebSocket's messages have no envelope.
        if peer.is_some() && upgrade.is_some()
            || ["CONNECT", "TRACE", "TRACK", WEBSOCKET]
                .iter()
                .any(|method| head.method.as_str().eq_ignore_ascii_case(method))
        {
            return Err(refuse(Reason::UnsupportedMethod));
        }
        clients::place_key(&mut head.headers, party);
        headers::rebuild_request(&mut head, origin);
        if head.uri.path_and_query().is_some_and(|target| target.as_str().len() > MAX_TARGET) {
            return Err(Stopped::Failed(
                http::StatusCode::URI_TOO_LONG,
                format!("a path and query are limited to {MAX_TARGET} bytes"),
            ));
        }
        self.services.broker.screen(&mut head, party).map_err(|_| refuse(Reason::MisplacedSecret))?;

        let method = if upgrade.is_some() { WEBSOCKET } else { head.method.as_str() };
        let matched = party.fit(method, head.uri.path(), self.flow.terms.parameters());
        let matched = matched
            .filter(|matched| keeps_to(matched, party, &head, upgrade.is_some()))
            .ok_or_else(|| refuse(Reason::NoRoute))?;
        let (matched, returns) = match &asked {
            Some(asked) => asked.admit(&self.flow)?,
            None => (matched.clone(), matched.label(name).map_err(|_| refuse(Reason::NoRoute))?),
        };
        let route = matched.route;
        for field in route.sealed.values() {
            self.flow.admit_sealed(&matched.sealed_label(field, name).map_err(|_| refuse(Reason::NoRoute))?)?;
        }
        if !route.sealed.is_empty() {
            let carries_secret =
                |name: &str| party.secrets.values().any(|credential| credential.header() == Some(name));
            headers::retain(&mut head.headers, |name| {
                PLAIN_HEADERS.contains(&name) || carries_secret(name) || route.headers.iter().any(|own| own == name)
            });
            head.headers.entry(header::ACCEPT).or_insert(HeaderValue::from_static("application/json"));
        }
        if party.has_credentials() {
            head.headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        }
        // A range could fetch an echo in pieces too small to know. A key that only signs is never sent.
        if party.secrets.values().any(|credential| !matches!(credential, Credential::Sigv4 { .. })) {
            head.headers.remove(header::RANGE);
        }
        let call = Call { consequential: route.consequential, ..Call::to(name.clone()) };
        let recalls = route.memory == Memory::Opaque;
        Ok(Routed { name, party, peer, head, call, returns, recalls, upgrade, matched, asked, reviewed: None })
    }

    pub(super) async fn send(self: &Arc<Self>, mut routed: Routed<'_>, sent: &mut Sent) -> Result<Answer, Stopped> {
        self.flow.admit(&routed.returns)?;
        let asks = self.flow.check(&routed.call)?.needs_approval();
        let writes_to_key = routed.writes_to_key(sent);
        let is_read = routed.party.api.is_some() || routed.peer.is_some();
        if asks || writes_to_key || is_read || Broker::signs_body(routed.party, &routed.head) {
            self.buffers.read_whole(sent, if asks { approval::MAX_BODY } else { MAX_WHOLE }).await?;
        }
        if let Some(body) = sent.whole() {
            let body = self.inspect_prompt(&mut routed, body)?;
            headers::set_length(&mut routed.head, body.len());
            sent.rewrite(body);
        }
        if writes_to_key {
            self.fit_under_key(routed.name, &routed.returns)?;
        }

        let body = sent.whole().map_or(&[][..], |body| body);
        let cost = Usage { requests: 1, bytes: headers::size(&routed.head) + body.len() as u64 };
        let shown = sent.whole().map(|body| Shown { head: &routed.head, body });
        let permit = self.permit(&routed.call, cost, shown).await?;
        let mut head = routed.head.clone();
        let filled =
            self.services.broker.fill_in(&mut head, (routed.name, routed.party), body, self.flow.terms.clock.date());
        filled.await.map_err(Stopped::bad_gateway)?;
        self.address_peer(&routed, &permit, &mut head, body)?;
        let _room = sent.room();
        match routed.upgrade.take() {
            Some(upgrade) => self.open_websocket(&routed, permit, head, upgrade).await,
            None => {
                let link = permit.link.clone();
                let response = self.upstreams.send(permit, head, sent.take());
                let deadline = routed.asked.as_ref().map(|asked| Instant::now() + asked.patience(&self.flow));
                let answer = self.deliver(&routed, &link, response, deadline).await?;
                match (routed.asked.as_ref().zip(deadline), &routed.reviewed) {
                    (Some((asked, deadline)), _) => self.sift_reply(asked, (&link, deadline), answer).await,
                    (None, Some(tool)) => self.review_reply(tool, answer).await,
                    (None, None) => Ok(answer),
                }
            }
        }
    }

    /// One that rests on no change of the grants that hooks have yet to accept.
    pub(super) async fn permit(&self, call: &Call, cost: Usage, shown: Option<Shown<'_>>) -> Result<Permit, Stopped> {
        loop {
            self.announce_news().await?;
            // News of the grants comes with a lease, so it can come with this very one.
            match self.flow.disclose(call.clone(), cost, shown).await? {
                permit if self.has_news() => self.flow.refund(permit),
                mut permit => {
                    permit.ends_with_revision = self.hears_news();
                    return Ok(permit);
                }
            }
        }
    }

    /// For a request that the gateway writes itself: it puts in the party's handles, and will read the reply.
    pub(super) fn speak_for_agent(&self, party: &Party, head: &mut Parts) {
        head.headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        for (secret, handle) in self.services.broker.variables() {
            let place = party.secrets.iter().find(|(own, _)| own.as_str() == secret).and_then(|(_, it)| it.header());
            let Some(place) = place.and_then(|place| HeaderName::try_from(place).ok()) else { continue };
            let value = if place == header::AUTHORIZATION { format!("Bearer {handle}") } else { handle };
            head.headers.extend(HeaderValue::try_from(value).map(|value| (place, value)));
        }
    }

    /// A keyed store gives its tags to whoever reads it, so nothing may be written there that needs more.
    pub(super) fn fit_under_key(&self, party: &PartyName, returns: &Label) -> Result<(), Stopped> {
        let label = self.flow.label();
        if returns.includes(&label) {
            return Ok(());
        }
        let tag = label.tags().find(|tag| !returns.holds(tag)).cloned();
        let reason = if tag.is_some() { Reason::OverKey } else { Reason::Untrusted };
        Err(self.flow.refuse(reason, tag, party.into()).into())
    }
}

impl Routed<'_> {
    pub fn writes_to_key(&self, sent: &Sent) -> bool {
        let only_reads =
            [Method::GET, Method::HEAD].contains(&self.head.method) && sent.whole().is_some_and(|body| body.is_empty());
        self.matched.route.memory == Memory::Keyed && !only_reads
    }
}

/// Whether nothing in the request takes it outside what its route's annotations describe.
fn keeps_to(matched: &Matched<'_>, party: &Party, head: &Parts, is_websocket: bool) -> bool {
    let (route, query) = (matched.route, head.uri.query().unwrap_or_default());
    let is_secret = |pair: &str| {
        party
            .secrets
            .values()
            .any(|credential| matches!(credential, Credential::Query(name) if has_parameter(pair, name)))
    };
    let has_own_query = query.split('&').any(|pair| !pair.is_empty() && !is_secret(pair));
    let unread_stream = is_websocket && (route.is_exact() || route.consequential || party.api.is_some());
    !(unread_stream
        || has_own_query && route.is_exact() && !route.query
        || party.limits_methods() && has_parameter(query, "_method"))
}
