//! A request from the owner's own caller, such as a web application that acts for one of its users.

use cloister_policies::{Label, PartyName, Recipient};
use cloister_protocol::a2a::Topic;
use cloister_protocol::owner;
use cloister_protocol::record::Source;
use http::Request;
use http::request::Parts;

use super::reply::Reply;
use super::request::{MAX_CONTEXT, Via, busy, unanswerable};
use super::{Asker, Server};
use crate::flow::Call;
use crate::gateway::answers::{Answer, Stopped};
use crate::gateway::body::{Buffers, MAX_WHOLE, Sent};
use crate::gateway::headers;

impl Server {
    /// The reply is for the subject too, so it can hold nothing about anyone else unless a grant says so.
    pub(super) async fn answer_call(
        &self,
        call: &owner::Call,
        buffers: &Buffers,
        mut head: Parts,
        sent: &mut Sent,
    ) -> Result<Answer, Stopped> {
        let owner::Call { subject, conversation, tags } = call;
        if conversation.len() > MAX_CONTEXT {
            return Err(Stopped::bad_request(format_args!("a conversation's id is at most {MAX_CONTEXT} bytes")));
        }
        let body = buffers.read_whole(sent, MAX_WHOLE).await?;
        self.first.terms.journal.catch_up().await;
        let asker = Asker { peer: PartyName::caller(), did: subject.clone(), compartment: [0; 16] };
        let turn = self.seat(&asker, Topic::Context(conversation.clone())).ok_or_else(busy)?;
        let (flow, mut label) = (&turn.0.flow, Label::default());
        flow.terms.bind(subject).map_err(Stopped::bad_request)?;
        tags.iter().for_each(|tag| label.join(&flow.policy().label_of_given(tag)));
        flow.raise(&label, Source::Input).map_err(|_| unanswerable())?;
        flow.take_request(flow.policy().agent().hops);

        headers::strip_own(&mut head.headers);
        headers::set(&mut head.headers, "cloister-subject", subject.as_str());
        headers::set_length(&mut head, body.len());
        let to = Call { onward: vec![Recipient::Subject(subject.clone())], ..Call::to(PartyName::caller()) };
        Reply::open(turn, to, Via::Owner, None).await?.to(Request::from_parts(head, body.into()), &mut label).await
    }
}
