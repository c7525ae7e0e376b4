//! Puts one request to the owner. Silence denies.

use std::sync::atomic::Ordering;
use std::time::Duration;

use cloister_identity::{Blob, Digest, Hashed, random};
use cloister_policies::{Label, PartyName};
use cloister_protocol::approval::{MAX_BODY, Question};
use cloister_protocol::record::{Event, Reason};
use cloister_protocol::verifier::{Declined, Detail, Granted, Request};
use http::request::Parts;

use super::disclose::{ATTEMPTS, Decision};
use super::{Call, Denied, Destination, Flow, journal};

const POLL: Duration = Duration::from_millis(250);

/// A whole request, as it will be sent but for its secrets.
#[derive(Clone, Copy)]
pub struct Shown<'a> {
    pub head: &'a Parts,
    pub body: &'a [u8],
}

impl Flow {
    /// The digest of a question that was approved.
    pub(super) async fn ask(
        &self,
        call: &Call,
        label: &Label,
        decision: &Decision,
        shown: Option<Shown<'_>>,
    ) -> Result<Digest, Denied> {
        let reason = if decision.ask_about.is_empty() { Reason::Untrusted } else { Reason::NotApproved };
        let refuse = || self.refuse(reason, decision.ask_about.first().cloned(), (&call.party).into());
        let party = self.policy().parties().get(&call.party);
        let Some((Shown { head, body }, party)) = shown.zip(party) else { return Err(refuse()) };
        let question = Question {
            about: decision.ask_about.clone(),
            gated: decision.gated,
            onward: call.onward.clone(),
            url: format!("{}{}", party.url.origin(), head.uri),
            headers: head.headers.iter().map(|(name, it)| (name.to_string(), Blob(it.as_bytes().into()))).collect(),
            ..self.question(&call.party, label, head.method.as_str(), body)
        };
        self.put(question, refuse).await
    }

    /// For a hook that leaves a tool's use to the owner. Their approval grants nothing, so no lease spends it.
    pub async fn confirm(
        &self,
        party: Option<&PartyName>,
        (tool, input): (&str, &str),
        reason: String,
    ) -> Result<(), Denied> {
        let refuse = || self.refuse(Reason::NotApproved, None, party.map_or(Destination::Compartment, Into::into));
        let question = self.question(party.unwrap_or(&PartyName::approver()), &self.label(), tool, input.as_bytes());
        self.put(Question { hook: Some(reason), ..question }, refuse).await.map(drop)
    }

    fn question(&self, party: &PartyName, label: &Label, method: &str, body: &[u8]) -> Question {
        let (about, gated, hook, onward, url, headers) = Default::default();
        let (nonce, sandbox, body) = (Digest(random()), self.terms.sandbox, Blob(body.into()));
        let (label, party, method) = (label.clone(), party.clone(), method.to_owned());
        Question { nonce, sandbox, about, gated, hook, label, party, onward, method, url, headers, body }
    }

    async fn put(&self, question: Question, refuse: impl Fn() -> Denied) -> Result<Digest, Denied> {
        let (terms, limits) = (&self.terms, self.policy().asks());
        if question.body.0.len() > MAX_BODY {
            return Err(refuse());
        }
        if terms
            .counts
            .asks
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, |asked| (asked < limits.most).then_some(asked + 1))
            .is_err()
        {
            return Err(refuse());
        }

        let digest = self.show(Hashed::new(question)).await?;
        let deadline = terms.clock.now().last_heard + u64::from(limits.seconds);
        while terms.clock.now().last_heard <= deadline {
            tokio::time::sleep(POLL).await;
            if let Granted::Answered(signed) =
                terms.journal.call(Request::Answer(digest)).await.map_err(Denied::Unlogged)?
            {
                // The verifier vouches that the signer may answer.
                let answer = signed.verify(&signed.alleged_signer()).ok();
                return answer
                    .filter(|answer| answer.approved && answer.question == digest)
                    .map(|_| digest)
                    .ok_or_else(refuse);
            }
        }
        Err(refuse())
    }

    /// Showing a question is a disclosure too, and can be denied like any other.
    async fn show(&self, question: Hashed<Question>) -> Result<Digest, Denied> {
        let digest = question.digest();
        for _ in 0..ATTEMPTS {
            let revision = self.decide(&Call::to(PartyName::approver()), &question.label)?.revision;
            let (tags, party) = (self.logged_tags(&question.label), question.party.clone());
            let (event, detail) =
                (Event::Asked { question: digest, tags, party }, Detail::Asked(question.clone().into()));
            match self.terms.journal.log_decided((self.compartment, revision), event, detail).await {
                Ok(()) => return Ok(digest),
                Err(Declined::Stale) => {}
                Err(other) => return Err(Denied::Unlogged(journal::failure(other))),
            }
        }
        Err(Denied::Unlogged(journal::failure(Declined::Stale)))
    }
}
