//! `cloister audit query`, `subject` and `tail`: answers from a bundle that has just been verified.

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use cloister_client::{Error, VerifierClient};
use cloister_ledger::audit::{Trust, Verdict};
use cloister_verifier::api::GetProof;
use tokio::runtime::Runtime;

use super::rows::Format;
use super::scope::{Answer, Question, Scope, subject};
use super::{person, print};
use crate::interrupt::runtime;

const POLL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Arguments {
    /// Only what is, or could be, about this person. It needs the owner's verifier
    #[arg(long, value_parser = subject)]
    subject: Option<String>,
    #[arg(long, value_parser = PossibleValuesParser::new(["sent", "refused", "lowered", "captured"]).try_map(verdict))]
    verdict: Option<Verdict>,
    #[arg(long, value_enum, default_value_t)]
    format: Format,
    #[command(flatten)]
    scope: Scope,
}

#[derive(clap::Args)]
#[group(id = "tail")]
pub struct TailArguments {
    /// Start at this entry, as after a restart [default: the next one]
    #[arg(long, value_name = "ENTRY")]
    from: Option<u64>,
    #[command(flatten)]
    query: Arguments,
}

#[derive(clap::Args)]
pub struct SubjectArguments {
    /// As in their tags, such as customer:42
    #[arg(value_parser = subject)]
    subject: String,
    #[command(flatten)]
    scope: Scope,
}

impl Arguments {
    pub fn run(self) -> Result<ExitCode> {
        let answer = self.scope.answer(self.question(None), self.scope.terms.trust()?)?;
        answer.map_or_else(Ok, |Answer { rows, report }| {
            to_stdout(|out| self.format.write(out, &rows, &report))?;
            Ok(print::basis(&mut io::stderr(), &report).map(|()| ExitCode::SUCCESS)?)
        })
    }

    fn question(&self, from: Option<u64>) -> Question<'_> {
        Question { verdict: self.verdict, subject: self.subject.as_deref(), from }
    }
}

impl TailArguments {
    /// Each batch must extend the checkpoint of the one before.
    pub fn run(self) -> Result<ExitCode> {
        let (Arguments { scope, format, .. }, runtime) = (&self.query, runtime()?);
        anyhow::ensure!(scope.is_live(), "a bundle does not grow; use `cloister audit query`");
        let (client, mut trust, mut is_first) = (scope.client()?, scope.terms.trust()?, true);
        let mut from = self.from.map_or_else(|| size(&runtime, &client), Ok)?;
        eprintln!("cloister: following the ledger from entry {from}");
        loop {
            while size(&runtime, &client)? <= from {
                std::thread::sleep(POLL);
            }
            let Answer { rows, report } = match scope.answer(self.query.question(Some(from)), trust.clone())? {
                Ok(answer) => answer,
                Err(status) => return Ok(status),
            };
            let write = if std::mem::take(&mut is_first) && *format == Format::Csv {
                Format::write
            } else {
                Format::write_more
            };
            if !to_stdout(|out| write(*format, out, &rows, &report))? {
                return Ok(ExitCode::SUCCESS);
            }
            let mut next: Trust = report.trust();
            next.measurements = trust.and_then(|trust| trust.measurements);
            (trust, from) = (Some(next), report.size);
            std::thread::sleep(POLL);
        }
    }
}

impl SubjectArguments {
    pub fn run(self) -> Result<ExitCode> {
        let question = Question { verdict: None, subject: Some(&self.subject), from: None };
        self.scope.answer(question, self.scope.terms.trust()?)?.map_or_else(Ok, |Answer { rows, report }| {
            to_stdout(|out| person::report(out, &self.subject, &rows).and_then(|()| print::basis(out, &report)))?;
            Ok(ExitCode::SUCCESS)
        })
    }
}

/// False if its reader has gone.
pub fn to_stdout(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<bool> {
    let mut out = BufWriter::new(io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        written => written.map(|()| true),
    }
}

fn size(runtime: &Runtime, client: &VerifierClient) -> Result<u64> {
    match runtime.block_on(client.call(&GetProof::default())) {
        Err(Error::Verifier(problem)) if problem.code == "not_found" => Ok(0),
        proof => Ok(proof?.size),
    }
}

fn verdict(name: String) -> serde_json::Result<Verdict> {
    serde_json::from_value(name.into())
}
