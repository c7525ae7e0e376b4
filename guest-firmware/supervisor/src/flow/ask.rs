//! Puts one request to the owner. Silence denies.

use std::sync::atomic::Ordering;
use std::time::Duration;

use cloister_identity::{Blob, Digest, Hashed, random};
use cloister_policies::{Label, PartyName};
use cloister_protocol::approval::{MAX_BODY, Question};
use cloister_protocol::record::{Event, Reason};
use cloister_protocol::verifier::{Detail, Granted, Request};
use http::request::Parts;

use super::disclose::Verdict;
use super::{Call, Denied, Flow, journal};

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
        verdict: &Verdict,
        shown: Option<Shown<'_>>,
    ) -> Result<Digest, Denied> {
        let (terms, limits) = (&self.terms, self.policy().asks());
        let reason = if verdict.ask_about.is_empty() { Reason::Untrusted } else { Reason::NotApproved };
        let refuse = || self.refuse(reason, verdict.ask_about.first().cloned(), (&call.party).into());
        let party = self.policy().parties().get(&call.party);
        let Some((Shown { head, body }, party)) = shown.filter(|shown| shown.body.len() <= MAX_BODY).zip(party) else {
            return Err(refuse());
        };
        // Showing it is a disclosure too, and can be denied like any other.
        self.decide(&Call::to(PartyName::approver()), label)?;
        if terms
            .counts
            .asks
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, |asked| (asked < limits.most).then_some(asked + 1))
            .is_err()
        {
            return Err(refuse());
        }

        let question = Hashed::new(Question {
            nonce: Digest(random()),
            sandbox: terms.sandbox,
            about: verdict.ask_about.clone(),
            gated: verdict.gated,
            label: label.clone(),
            party: call.party.clone(),
            onward: call.onward.clone(),
            method: head.method.to_string(),
            url: format!("{}{}", party.url.origin(), head.uri),
            headers: head
                .headers
                .iter()
                .map(|(name, value)| (name.to_string(), Blob(value.as_bytes().into())))
                .collect(),
            body: Blob(body.into()),
        });
        let digest = question.digest();
        let event = Event::Asked { question: digest, tags: self.logged_tags(label), party: call.party.clone() };
        let logged = terms.journal.log(self.compartment, event, Detail::Asked(question.into())).await;
        logged.map_err(|declined| Denied::Unlogged(journal::failure(declined)))?;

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
}
