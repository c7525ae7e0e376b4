//! Questions that the verifier answers itself, by auditing the part of its ledger that its index picks.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use cloister_attestation::Timestamp;
use cloister_identity::Did;
use cloister_ledger::audit::{Auditor, Query, Report, Row, Strictness, Verdict};
use cloister_policies::{Name, PartyName, Tag};
use cloister_protocol::record::LoggedParty;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Caller, Export, call};
use crate::store::Piece;
use crate::{Error, Verifier};

/// Some ten seconds of verifying.
const MAX_ENTRIES: u64 = 100_000;
const MAX_ROWS: usize = 1000;
const MAX_RUNS: usize = 500;

call!(Search => Found, POST "/v1/ledger/search", [Owner, Auditor]);

/// Lists what left and what was stopped. A row meets every term that is given. The answer is the verifier's word; for
/// one that can be proved, verify an export.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Search {
    #[schemars(with = "Option<String>")]
    pub since: Option<Timestamp>,
    #[schemars(with = "Option<String>")]
    pub until: Option<Timestamp>,
    #[schemars(with = "Option<String>")]
    pub tag: Option<Tag>,
    /// It needs the owner role.
    pub subject: Option<String>,
    #[schemars(with = "Option<String>")]
    pub party: Option<PartyName>,
    #[schemars(with = "Option<String>")]
    pub agent: Option<Name>,
    #[schemars(with = "Option<String>")]
    pub run: Option<Did>,
    /// `sent`, `refused`, `lowered` or `captured`.
    #[schemars(with = "Option<String>")]
    pub verdict: Option<Verdict>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Found {
    /// The newest 1000, newest first, as `cloister audit query` gives them.
    #[schemars(with = "Vec<super::Object>")]
    pub rows: Vec<Value>,
    pub total_rows: u64,
    /// The newest 500 that began in the period or have a row, as `cloister audit verify` gives them.
    #[schemars(with = "Vec<super::Object>")]
    pub runs: Vec<Value>,
    pub total_runs: u64,
    pub simulated_runs: u64,
    /// All the rows, added up for each tag and destination.
    pub flows: Vec<Flow>,
    /// The same with no regard to tags, since one request can have several.
    pub destinations: Vec<Flow>,
    /// Of the log that was searched.
    pub size: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Flow {
    /// Null for a request with no private data.
    pub tag: Option<String>,
    /// Null unless the policy declares the destination.
    pub party: Option<String>,
    #[schemars(with = "String")]
    pub verdict: Verdict,
    /// Requests, for what was sent.
    pub count: u64,
    /// False if it includes the bound of a lease that is still open, or was never closed.
    pub exact: bool,
}

struct Audit {
    query: Query,
    auditor: Option<Auditor>,
}

pub async fn search(verifier: Verifier, caller: Caller, call: Search) -> Result<Found, Error> {
    let Search { since, until, tag, subject, party, agent, run, verdict } = call;
    if tag.as_ref().is_some_and(|tag| *tag != tag.category()) {
        return Err(Error::bad_request("a tag is a category here; name a person as the subject"));
    }
    let selection = Export { since, until, run, subject: subject.clone(), ..Export::default() }.selection(&caller)?;
    let mut query = Query::default();
    (query.since, query.until, query.tag, query.party) = (since, until, tag, party);
    (query.agent, query.run, query.verdict) = (agent, run, verdict);

    let _turn = verifier.store.turn(&caller.owner).await?;
    let audit = Audit { query: query.clone(), auditor: None };
    let mut report = match verifier.store.export(caller.owner.clone(), (selection, None), audit, Audit::read).await {
        Err(Error::EmptyLedger) => return Ok(Found::default()),
        audit => audit?.auditor.ok_or(Error::Tampered)?.finish().map_err(|finding| Error::Refused(finding.into()))?,
    };
    let person = subject.map(|subject| Tag::any().about(subject.trim())).transpose().map_err(Error::bad_request)?;
    let (mut rows, mut pseudonyms) = (Vec::new(), HashMap::new());
    let (mut flows, mut destinations) = (Totals::default(), Totals::default());
    let own: BTreeSet<_> = report.runs.iter().map(|run| run.sandbox).collect();
    for fact in std::mem::take(&mut report.found) {
        let is_declared = matches!(fact.party, Some(LoggedParty::Declared(_)));
        let row = match &person {
            None => Some(Row::new(&fact)),
            Some(person) => {
                if let (true, Entry::Vacant(place)) = (own.contains(&fact.run), pseudonyms.entry(fact.run)) {
                    let key = verifier.store.pseudonym_key(caller.owner.clone(), fact.run).await?;
                    place.insert(key.and_then(|key| key.subject(person)));
                }
                Row::about(pseudonyms.get(&fact.run).copied().flatten(), &query, fact)
            }
        };
        let Some(row) = row else { continue };
        let party = row.party.as_ref().filter(|_| is_declared);
        row.tags
            .iter()
            .map(Some)
            .chain(row.tags.is_empty().then_some(None))
            .for_each(|tag| flows.add(tag, party, &row));
        destinations.add(None, party, &row);
        rows.push(row);
    }
    let [flows, destinations] = [flows, destinations].map(|totals| totals.0.into_values().collect());
    Ok(Found { flows, destinations, ..Found::of(&report, &query, &rows) })
}

#[derive(Default)]
struct Totals(BTreeMap<(Option<String>, Option<String>, Verdict), Flow>);

impl Totals {
    fn add(&mut self, tag: Option<&String>, party: Option<&String>, row: &Row) {
        let (tag, party, verdict) = (tag.cloned(), party.cloned(), row.verdict);
        let flow = self.0.entry((tag.clone(), party.clone(), verdict));
        let flow = flow.or_insert(Flow { tag, party, verdict, count: 0, exact: true });
        (flow.count, flow.exact) = (flow.count.saturating_add(row.requests.unwrap_or(1)), flow.exact && row.exact);
    }
}

impl Found {
    fn of(report: &Report, Query { since, until, agent, run, .. }: &Query, rows: &[Row]) -> Self {
        let with_rows: BTreeSet<_> = rows.iter().map(|row| row.run).collect();
        let runs = report.runs.iter().filter(|it| {
            with_rows.contains(&it.sandbox)
                || since.is_none_or(|since| since <= it.launched)
                    && until.is_none_or(|until| it.launched < until)
                    && agent.as_ref().is_none_or(|agent| *agent == it.agent)
                    && run.is_none_or(|run| run == it.sandbox)
        });
        let simulated = runs.clone().filter(|run| run.assurance == cloister_attestation::Assurance::Simulated);
        Self {
            rows: rows.iter().rev().take(MAX_ROWS).map(|row| json!(row)).collect(),
            total_rows: rows.len() as u64,
            runs: runs.clone().rev().take(MAX_RUNS).map(|run| json!(run)).collect(),
            total_runs: runs.count() as u64,
            simulated_runs: simulated.count() as u64,
            flows: Vec::new(),
            destinations: Vec::new(),
            size: report.size,
        }
    }
}

impl Audit {
    fn read(&mut self, piece: Piece<'_>) -> Result<(), Error> {
        let read = match (piece, self.auditor.take()) {
            (Piece::Count(..=MAX_ENTRIES), _) => return Ok(()),
            (Piece::Count(entries), _) => {
                return Err(Error::bad_request(format!(
                    "it covers {entries} entries, and a search {MAX_ENTRIES} at most; narrow it, or use `cloister audit query`"
                )));
            }
            (Piece::Line(line), Some(auditor)) => auditor.line(line.as_bytes()),
            (Piece::Line(first), None) => Auditor::new(first.as_bytes(), None, true)
                .map(|it| it.demanding(Strictness::AsLogged).searching(self.query.clone())),
        };
        self.auditor = Some(read.map_err(|finding| Error::Refused(finding.into()))?);
        Ok(())
    }
}
