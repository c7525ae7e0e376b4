//! `cloister audit key` and `cloister audit content`: the auditor's key, and what was captured to it.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use cloister_attestation::decode_text;
use cloister_identity::{Digest, hpke, keyfile};
use cloister_ledger::audit::{Row, Verdict};
use cloister_policies::Capture;
use cloister_protocol::capture::Content;
use cloister_verifier::api::GetCapture;
use serde_json::{Value, json};

use super::print;
use super::query::to_stdout;
use super::scope::{Answer, Question, Scope, subject};
use crate::files::read;
use crate::interrupt::runtime;

const PREFIX: &str = "cloister-auditor-key-1:";

#[derive(clap::Args)]
pub struct Arguments {
    /// The file that `cloister audit key` made
    #[arg(long, value_name = "FILE")]
    key: PathBuf,
    /// Only what is, or could be, about this person. It needs the owner's token
    #[arg(long, value_parser = subject)]
    subject: Option<String>,
    #[command(flatten)]
    scope: Scope,
}

impl Arguments {
    pub fn run(self) -> Result<ExitCode> {
        let (private, _) = parse_key(&read(&self.key, 4096)?, &self.key)?;
        let question = Question { verdict: Some(Verdict::Captured), subject: self.subject.as_deref(), from: None };
        let Answer { rows, report } = match self.scope.answer(question, self.scope.terms.trust()?)? {
            Ok(answer) => answer,
            Err(status) => return Ok(status),
        };
        let (runtime, client, mut unopened) = (runtime()?, self.scope.client()?, 0);
        for (row, digest) in rows.iter().filter_map(|row| Some((row, row.capture?))) {
            let sealed = runtime.block_on(client.call(&GetCapture { digest }))?.content;
            let is_as_logged = sealed.as_ref().is_none_or(|sealed| Digest::of(&sealed.0) == digest);
            ensure!(is_as_logged, "the verifier sent other content than entry {} records; report this", row.entry);
            let content = sealed.as_ref().map(|sealed| Content::open(&private, row.run, &sealed.0));
            unopened += u64::from(matches!(content, Some(None)));
            if !to_stdout(|out| writeln!(out, "{}", line(row, content)))? {
                break;
            }
        }
        print::basis(&mut std::io::stderr(), &report)?;
        if unopened > 0 {
            eprintln!("cloister: {} to another key", print::counted(unopened, "capture is", "captures are"));
        }
        Ok(if unopened > 0 { ExitCode::FAILURE } else { ExitCode::SUCCESS })
    }
}

/// Makes the key if there is none, and gives its public half as a policy takes it.
pub fn public_key(path: &Path) -> Result<String> {
    let new = || {
        let (private, public) = hpke::generate();
        Ok(format!("{PREFIX}{}:{}\n", hex::encode(&*private), hex::encode(public)).into_bytes())
    };
    let (_, public) = parse_key(&keyfile::read_or_make(&std::path::absolute(path)?, new)?, path)?;
    Ok(format!("{}{}", Capture::KEY_PREFIX, hex::encode(public)))
}

/// Its private half, and its public one.
fn parse_key(bytes: &[u8], path: &Path) -> Result<(Vec<u8>, Vec<u8>)> {
    let halves = decode_text(bytes).and_then(|text| {
        let (private, public) = text.trim().strip_prefix(PREFIX)?.split_once(':')?;
        hex::decode(private).ok().zip(hex::decode(public).ok())
    });
    let is_pair = |(private, public): &(Vec<u8>, Vec<u8>)| {
        hpke::seal(public, b"", b"").and_then(|sealed| hpke::open(private, b"", &sealed)).is_some()
    };
    halves.filter(is_pair).with_context(|| {
        format!("{} is damaged, or not from `cloister audit key`, or from a newer one", path.display())
    })
}

fn line(row: &Row, content: Option<Option<Content>>) -> Value {
    let Row { entry, time, run, agent, tags, simulated, .. } = row;
    let mut line =
        json!({ "entry": entry, "time": time, "run": run, "agent": agent, "tags": tags, "simulated": simulated });
    line["state"] = match content {
        None => "erased",
        Some(None) => "other_key",
        Some(Some(Content { exchange, method, url, status, stopped, body, whole })) => {
            (line["exchange"], line["method"], line["url"]) = (exchange.into(), method.into(), url.into());
            (line["status"], line["stopped"], line["whole"]) = (status.into(), stopped.into(), whole.into());
            match str::from_utf8(&body.0) {
                Ok(text) => line["body"] = text.into(),
                Err(_) => line["body_base64"] = json!(body),
            }
            "kept"
        }
    }
    .into();
    line
}
