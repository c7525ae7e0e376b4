//! Why a run was refused, and what would change that.

use std::path::PathBuf;

use anyhow::Result;
use cloister_identity::{Did, Digest};
use cloister_policies::source::Located;
use cloister_policies::{Effect, Grant, Grantee, Tag};
use cloister_protocol::peer::Rebuff;
use cloister_protocol::record::{Event, LoggedParty, LoggedTag, Reason, Record};
use cloister_protocol::verifier::grant_id;
use cloister_verifier::api::{GetPseudonym, ListGrants, StoredGrant};

use super::history::History;
use crate::grant::describe;
use crate::owner::VerifierOptions;
use crate::run::read_policy;

#[derive(clap::Args)]
pub struct Arguments {
    /// The run's sandbox, as `audit verify` shows it [default: the run that started last]
    sandbox: Option<Did>,
    /// The policy's file, so that its lines can be named
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Show this in place of its pseudonym, if the run logged it
    #[arg(long, value_name = "URL|TAG|to:RECIPIENT")]
    guess: Vec<String>,
    #[command(flatten)]
    verifier: VerifierOptions,
}

pub struct Explainer<'a> {
    pub history: &'a History,
    pub file: Option<Located>,
    pub stored: Vec<StoredGrant>,
}

impl Arguments {
    pub async fn run(self) -> Result<Vec<String>> {
        let (file, client) = (self.policy.as_deref().map(read_policy).transpose()?, self.verifier.client(None)?);
        let history = History::fetch(&client, self.sandbox).await?;
        let mut lines = vec![format!("Run {}", history.sandbox)];
        if file.as_ref().is_some_and(|file| file.policy != history.policy) {
            lines.push("The file is not the policy of this run. Its lines are named where they agree.".to_owned());
        }
        // An auditor may read the ledger, but not the grants.
        let stored = client.call(&ListGrants {}).await.unwrap_or_default();
        let refusals = Explainer { history: &history, file, stored }.lines();
        lines.extend(refusals.is_empty().then(|| "Nothing was refused.".to_owned()));
        lines.extend(refusals);
        for guess in self.guess {
            let pseudonym = client.call(&GetPseudonym { sandbox: history.sandbox, guess: guess.clone() }).await?;
            lines.iter_mut().for_each(|line| *line = line.replace(&pseudonym, &format!("<{guess}>")));
        }
        if lines.iter().any(|line| line.contains('#')) {
            lines
                .push("\nWhat follows a # is a pseudonym. Try --guess with a URL, a whole tag or to:RECIPIENT.".into());
        }
        Ok(lines)
    }
}

impl Explainer<'_> {
    /// A paragraph for each refusal. Those that are alike share one.
    pub fn lines(&self) -> Vec<String> {
        let mut paragraphs: Vec<(Vec<String>, usize)> = Vec::new();
        for lines in (0..self.history.records.len()).filter_map(|index| self.paragraph(index)) {
            match paragraphs.iter_mut().find(|(other, _)| *other == lines) {
                Some((_, count)) => *count += 1,
                None => paragraphs.push((lines, 1)),
            }
        }
        let counted = |(mut lines, count): (Vec<String>, usize)| {
            lines[0] = if count == 1 { format!("\n{}", lines[0]) } else { format!("\n{} ({count} times)", lines[0]) };
            lines
        };
        paragraphs.into_iter().flat_map(counted).collect()
    }

    fn paragraph(&self, index: usize) -> Option<Vec<String>> {
        let (mut lines, remedies) = match &self.history.records[index].event {
            Event::Refused { reason, tag, party, grant } => {
                let what = tag.as_ref().map_or("a request".to_owned(), ToString::to_string);
                let mut lines = vec![format!("Refused {what} to {party}: {reason}")];
                lines.extend(self.cause(index, *reason, tag.as_ref()).map(|cause| format!("  cause  {cause}")));
                let remedies = if tag.as_ref().is_some_and(|tag| tag.foreign) {
                    vec!["it is another owner's; only they can let it go there, as PEER/PARTY".to_owned()]
                } else {
                    self.remedies(*reason, tag.as_ref().and_then(|tag| tag.declared.as_ref()), party, *grant)
                };
                (lines, remedies)
            }
            Event::Rebuffed { peer, code } if Rebuff::is_code(code) => {
                let peer = peer.as_ref().map_or("a stranger".to_owned(), ToString::to_string);
                (
                    vec![format!("No channel with {peer}: {code}")],
                    Vec::from_iter(remedy_for_channel(code).map(Into::into)),
                )
            }
            _ => return None,
        };
        lines.extend(remedies.iter().map(|remedy| format!("  fix    {remedy}")));
        Some(lines)
    }

    fn cause(&self, index: usize, reason: Reason, tag: Option<&LoggedTag>) -> Option<String> {
        let first = |is_cause: &dyn Fn(&Event) -> bool| {
            self.history.before(index).filter(|record| is_cause(&record.event)).last().and_then(read)
        };
        let or_handle = |read: Option<String>| read.unwrap_or_else(|| "a handle in the request carries it".to_owned());
        match (reason, tag) {
            (Reason::Untrusted, _) => Some(or_handle(first(&|event| matches!(event, Event::Distrusted { .. })))),
            (Reason::NoGrant | Reason::Denied | Reason::NotApproved | Reason::OverKey, Some(refused)) => {
                // A label that grew too large holds a wider tag than any that was read.
                let is_within = |tag: &LoggedTag| {
                    let categories = refused.declared.as_ref().zip(tag.declared.as_ref());
                    refused.pseudonym.is_none() && categories.is_some_and(|(wide, narrow)| wide.covers(narrow))
                };
                let exact = first(&|event| matches!(event, Event::Read { tag, .. } if tag == refused));
                let wider = || first(&|event| matches!(event, Event::Read { tag, .. } if is_within(tag)));
                Some(or_handle(exact.or_else(wider)))
            }
            _ => None,
        }
    }

    fn remedies(&self, reason: Reason, tag: Option<&Tag>, party: &LoggedParty, grant: Option<Digest>) -> Vec<String> {
        let remedy = match reason {
            Reason::NoGrant => return self.allowances(tag, party),
            Reason::Denied => match grant.and_then(|id| self.grants().find(|grant| grant_id(grant) == id)) {
                Some(denial) => format!("no allowance beats {}", self.cited(denial)),
                None => "a stored grant denied it, which has been revoked or which your role may not read".to_owned(),
            },
            Reason::NotApproved => {
                "answer in time with `cloister approvals`, or raise seconds or most under [approvals]".to_owned()
            }
            Reason::Untrusted => "approve it with `cloister approvals`, or read that text in a child".to_owned(),
            Reason::Undeclared => "if the agent should reach it, declare it under [parties]".to_owned(),
            Reason::NoRoute => format!("if the request is wanted, add a [[parties.{party}.routes]] that it fits"),
            Reason::NotOffered => format!("if it is wanted, list it under [servers.{party}]"),
            Reason::NotInManifest => "if it is wanted, add it to the manifest's mcp.ac.network.client".to_owned(),
            Reason::Hook => "the hook's reason went to the agent, and is not logged".to_owned(),
            Reason::ChangedTool => {
                "read its new definition, and then change its pin; `python3 -m cloister_tools pins` prints both"
                    .to_owned()
            }
            Reason::MisplacedSecret => format!("send the secret only as parties.{party}.secrets says"),
            Reason::Unreadable => "send JSON, with one plain address or handle for each recipient".to_owned(),
            Reason::OnwardEgress => "leave the provider's own tools and URL inputs out of the request".to_owned(),
            Reason::OverKey => "write before that read, or add the tag to the route's returns".to_owned(),
            Reason::OverCeiling if tag.is_none() => {
                "a child must be started as untrusted to read an outsider's text, or a reply over http://; \
                 otherwise this is a tag that the policy never names"
                    .to_owned()
            }
            Reason::OverCeiling => "check the run's --param, or widen the policy's or the child's ceiling".to_owned(),
            Reason::OverBudget => "raise the tag's bits under [budgets]; all runs draw on them".to_owned(),
            Reason::TooManyHops => "raise hops under [agent], in the policy where the chain of calls starts".to_owned(),
            Reason::FanOut => "raise fan_out under [agent]".to_owned(),
            Reason::TooFast => "raise per_minute under [agent]".to_owned(),
            _ => return Vec::new(),
        };
        vec![remedy]
    }

    fn allowances(&self, tag: Option<&Tag>, party: &LoggedParty) -> Vec<String> {
        let (to, named) = match party {
            LoggedParty::Declared(name) => (format!("\"{name}\""), Some(name)),
            _ => ("\"subject\" or the address".to_owned(), None),
        };
        let Some(tag) = tag else {
            return vec![format!("the policy never names this tag; list it under [allow], with {to}")];
        };
        let is_plain = |grant: &&Grant| **grant == Grant::new(Effect::Allow, tag.clone(), grant.to.clone());
        let mut remedies = vec![match self.history.policy.grants().iter().find(is_plain) {
            Some(listed) => format!("add {to} to {}", self.cited(listed)),
            None if named.is_some() => format!("add this under [allow]: \"{tag}\" = [{to}]"),
            None => format!("list \"{tag}\" under [allow], with {to}"),
        }];
        let is_near = |grant: &&Grant| {
            let names_it = |to: &Grantee| match (to, named.and_then(|name| self.history.policy.parties().get(name))) {
                (Grantee::Party(own), _) => Some(own) == named,
                (Grantee::Url(url), Some(party)) => url.contains(&party.url),
                _ => false,
            };
            grant.effect != Effect::Deny && grant.tag.overlaps(tag) && grant.to.iter().any(names_it)
        };
        let near = self.grants().filter(is_near);
        remedies.extend(near.map(|grant| format!("or see why this did not apply then: {}", self.cited(grant))));
        remedies
    }

    fn grants(&self) -> impl Iterator<Item = &Grant> {
        self.history.policy.grants().iter().chain(self.stored.iter().map(|stored| &stored.grant))
    }

    fn cited(&self, grant: &Grant) -> String {
        let mut listed = self.file.iter().flat_map(|file| file.policy.grants().iter().zip(&file.grant_lines));
        let place = match listed.find(|(own, _)| *own == grant) {
            Some((_, line)) => format!("line {line}"),
            None if self.history.policy.grants().contains(grant) => "the policy's grant".to_owned(),
            None => format!("the stored grant {}", grant_id(grant)),
        };
        format!("{place} ({})", describe(grant))
    }
}

fn remedy_for_channel(code: &str) -> Option<&'static str> {
    match code {
        "wrong_workload" | "measurement_mismatch" => {
            Some("if its owner has changed it, ask them for a new `cloister peer export`, and `cloister peer add` that")
        }
        "refused_by_peer" => Some("its owner's `cloister policy explain` says why"),
        "unknown_peer" | "wrong_owner" => Some("if you know the caller, name it with `cloister peer add`"),
        _ => None,
    }
}

fn read(Record { compartment, event, .. }: &Record) -> Option<String> {
    let who = if *compartment == 0 { "the agent".to_owned() } else { format!("child {compartment}") };
    match event {
        Event::Read { tag, from } => Some(format!("{who} read {tag} from {from}")),
        Event::Distrusted { from } => Some(format!("{who} read untrusted text from {from}")),
        _ => None,
    }
}
