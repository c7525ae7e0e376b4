//! Which part of which log a question is about, and the rows that answer it once that part has been verified.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use cloister_attestation::Timestamp;
use cloister_client::VerifierClient;
use cloister_identity::Did;
use cloister_ledger::audit::{Fact, Query, Report, Row, Trust, Verdict};
use cloister_policies::{Name, PartyName, Tag};
use cloister_protocol::record::Pseudonym;
use cloister_verifier::api::{Export, FindSubject};
use indicatif::{ProgressBar, ProgressFinish};

use super::download;
use super::terms::Terms;
use crate::UNUSABLE;
use crate::interrupt::runtime;
use crate::owner::VerifierOptions;

#[derive(Clone, Copy, clap::Args)]
pub struct Period {
    /// From this day in UTC, or this time, as in 2031-01-31 or 2031-01-31T12:00:00Z
    #[arg(long, value_name = "TIME", value_parser = |text: &str| time(text, 0))]
    pub since: Option<Timestamp>,
    /// To the end of this day, or until just before this time
    #[arg(long, value_name = "TIME", value_parser = |text: &str| time(text, 24 * 3600))]
    pub until: Option<Timestamp>,
}

#[derive(clap::Args)]
pub struct Scope {
    /// Search this export, in place of the verifier's ledger
    #[arg(long, value_name = "FILE")]
    bundle: Option<PathBuf>,
    /// Verify only the runs that the verifier's index gives for the run, the subject or the period
    #[arg(long, conflicts_with = "bundle")]
    indexed: bool,
    #[command(flatten)]
    period: Period,
    /// A category of data, such as customer.record or 'customer.*'
    #[arg(long)]
    tag: Option<Tag>,
    #[arg(long, value_name = "NAME")]
    party: Option<PartyName>,
    /// The name under [agent] in its policy
    #[arg(long, value_name = "NAME")]
    agent: Option<Name>,
    #[arg(long, value_name = "SANDBOX")]
    run: Option<Did>,
    #[command(flatten)]
    pub terms: Terms,
    #[command(flatten)]
    verifier: VerifierOptions,
}

/// What a command adds to its scope.
#[derive(Clone, Copy)]
pub struct Question<'a> {
    pub verdict: Option<Verdict>,
    pub subject: Option<&'a str>,
    /// Only the entries from this one on.
    pub from: Option<u64>,
}

pub struct Answer {
    pub rows: Vec<Row>,
    pub report: Report,
}

impl Scope {
    pub fn client(&self) -> Result<VerifierClient> {
        self.verifier.client(None)
    }

    pub fn is_live(&self) -> bool {
        self.bundle.is_none()
    }

    /// The inner error is the exit status of a refusal, which has been printed.
    pub fn answer(&self, question: Question<'_>, trust: Option<Trust>) -> Result<Result<Answer, ExitCode>> {
        let (Period { since, until }, mut query) = (self.period, Query::default());
        (query.since, query.until, query.run, query.verdict) = (since, until, self.run, question.verdict);
        (query.tag, query.party, query.agent) = (self.tag.clone(), self.party.clone(), self.agent.clone());
        ensure!(
            self.tag.iter().all(|tag| *tag == tag.category()),
            "--tag takes a category; name a person as the subject"
        );
        ensure!(since.zip(until).is_none_or(|(since, until)| since < until), "--since must be before --until");

        let mut wanted = Export::default();
        (wanted.from, wanted.extends) = (question.from, trust.as_ref().and_then(Trust::size));
        if self.indexed && question.from.is_none() {
            (wanted.since, wanted.until, wanted.run) = (since, until, self.run);
            wanted.subject = question.subject.map(str::to_owned);
        }
        let mut report = match self.terms.audit(self.open(&wanted)?, trust, |it| it.searching(query.clone()))? {
            Ok(report) => report,
            Err(finding) => {
                eprintln!("cloister: no answer, since the log is refused: {finding}");
                return Ok(Err(ExitCode::from(if finding.fault.is_unreadable() { UNUSABLE } else { 1 })));
            }
        };
        ensure!(
            self.bundle.is_some() || wanted.is_met_by(report.scope),
            "the verifier sent another part of its log than was asked for; report this to its operator"
        );
        let holds_run = report.runs.iter().any(|run| Some(run.sandbox) == self.run);
        ensure!(
            self.bundle.is_none() || holds_run || report.scope.covers(since, until),
            "this bundle is a part of its log that need not hold the answer; ask about its own period or a --run of \
             its, as `cloister audit verify` lists them, or get the whole log"
        );
        let mut found = std::mem::take(&mut report.found);
        found.retain(|fact| fact.entry >= question.from.unwrap_or_default());
        let rows = match question.subject {
            None => found.iter().map(Row::new).collect(),
            Some(subject) => {
                let known = self.pseudonyms(subject, &found)?;
                found.into_iter().filter_map(|fact| Row::about(known.get(&fact.run).copied(), &query, fact)).collect()
            }
        };
        Ok(Ok(Answer { rows, report }))
    }

    fn open(&self, wanted: &Export) -> Result<File> {
        if let Some(path) = &self.bundle {
            return File::open(path).with_context(|| format!("cannot read {}", path.display()));
        }
        let progress = ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear);
        Ok(runtime()?.block_on(download(&self.client()?, wanted, &progress))?.0)
    }

    /// The subject's, in each run that still has its key.
    fn pseudonyms(&self, subject: &str, found: &[Fact]) -> Result<HashMap<Did, Pseudonym>> {
        let has_subject = |fact: &&Fact| fact.tags.iter().any(|tag| tag.subject.is_some());
        let runs = Vec::from_iter(found.iter().filter(has_subject).map(|fact| fact.run).collect::<BTreeSet<_>>());
        let (runtime, client, mut known) = (runtime()?, self.client()?, HashMap::new());
        for some in runs.chunks(FindSubject::MAX_SANDBOXES) {
            let call = FindSubject { subject: subject.to_owned(), sandboxes: some.to_vec() };
            let pseudonyms =
                runtime.block_on(client.call(&call)).context("only a run's own verifier knows its subjects")?;
            let read = |digits: Option<String>| Some(Pseudonym(hex::decode(digits?).ok()?.try_into().ok()?));
            known.extend(some.iter().zip(pseudonyms).filter_map(|(run, digits)| Some((*run, read(digits)?))));
        }
        Ok(known)
    }
}

pub fn subject(text: &str) -> Result<String, String> {
    let tag = Tag::any().about(text.trim()).map_err(|why| why.to_string())?;
    tag.subject().map(str::to_owned).ok_or_else(|| "name one person, with no *".to_owned())
}

/// A day stands for `into_day` seconds after its start.
fn time(text: &str, into_day: i64) -> Result<Timestamp, &'static str> {
    let day = || format!("{}T00:00:00Z", text.trim()).parse().map(|start: Timestamp| start.plus(into_day));
    text.parse()
        .or_else(|_| day())
        .map_err(|_| "write a day such as 2031-01-31, or a time such as 2031-01-31T12:00:00Z")
}
