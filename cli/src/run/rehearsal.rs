//! A run with a verifier and a key of its own, which are thrown away after it.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Result, ensure};
use cloister_client::{Job, Observer, Owner, VerifierClient};
use cloister_identity::{Signed, SigningKey, Verdict};
use cloister_protocol::RelativePath;
use cloister_protocol::approval::Answer;
use cloister_protocol::owner::{Outcome, Sink};
use cloister_verifier::api::{AnswerQuestion, ListWaiting};
use cloister_verifier::collateral::Collateral;
use cloister_verifier::{Limits, Service, Verifier};

use super::terminal::Terminal;
use super::{Arguments, job, launch};
use crate::interrupt::Interrupt;
use crate::places;

const POLL: Duration = Duration::from_millis(250);

pub struct Rehearsal<'a> {
    arguments: &'a Arguments,
    pub job: Job,
}

/// Leaves standard output to the command, and keeps no files.
struct Aside<'a>(Terminal<'a>);

impl<'a> Rehearsal<'a> {
    pub fn prepare(arguments: &'a Arguments) -> Result<Self> {
        ensure!(!arguments.print_workload, "--print-workload is for `cloister run`");
        Ok(Self { arguments, job: job::read(arguments, &places::home()?, false)? })
    }

    /// `afterwards` has the verifier before it goes.
    pub fn run<T>(self, afterwards: impl AsyncFnOnce(&VerifierClient) -> Result<T>) -> Result<(Outcome, T)> {
        let (Self { arguments, job }, folder, key) = (self, tempfile::tempdir()?, SigningKey::generate());
        let verifier = Verifier::open(&folder.path().join("verifier"), &folder.path().join("master.key"))?;
        let verifier = verifier.with_simulation(true).with_collateral(Collateral::new(arguments.sources.settings()?));
        let client = VerifierClient::embedded(Service::new(verifier, Limits::default()), "rehearsal");
        let runtime = tokio::runtime::Runtime::new()?;
        let interrupt = Interrupt::watch(&runtime)?;
        runtime.block_on(async {
            client.enrol(&key, None).await?;
            let owner = Owner::connect(key.clone(), client.clone()).await?;
            runtime.spawn(deny_all(client.clone(), key));
            let mut observer = Aside(Terminal::new(arguments));
            let outcome = launch(arguments, &owner, &job, &mut observer, &interrupt).await?;
            Ok((outcome, afterwards(&client).await?))
        })
    }
}

/// Nobody else can reach this verifier, so waiting for an answer would only waste time.
async fn deny_all(verifier: VerifierClient, key: SigningKey) {
    while let Ok(waiting) = verifier.call(&ListWaiting {}).await {
        for question in waiting {
            let answer = Signed::new(Answer { question: question.id, approved: false }, &key);
            // It fails only if the question has ended, which denies it too.
            let _ = verifier.call(&AnswerQuestion { answer }).await;
        }
        tokio::time::sleep(POLL).await;
    }
}

impl Observer for Aside<'_> {
    fn attested(&mut self, verdict: &Verdict) {
        self.0.attested(verdict);
    }

    fn file(&mut self, _: &RelativePath) -> io::Result<()> {
        Ok(())
    }

    fn write(&mut self, sink: Sink, bytes: &[u8]) -> io::Result<()> {
        if sink == Sink::File { Ok(()) } else { io::stderr().write_all(bytes) }
    }
}
