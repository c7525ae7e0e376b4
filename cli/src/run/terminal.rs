//! Shows a run as it happens.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::Path;

use cloister_client::{Job, Observer, ReturnedFiles, workspace};
use cloister_identity::Verdict;
use cloister_policies::{Address, PartyName};
use cloister_protocol::RelativePath;
use cloister_protocol::owner::{Place, Sink};

use super::{Arguments, code};
use crate::files::shown;

const FILES_LISTED: usize = 10;
const PATCH: &str = "workspace.patch";

pub struct Terminal<'a> {
    arguments: &'a Arguments,
    files: ReturnedFiles,
    /// A server's standard output is one line of JSON, so what its agent prints goes to standard error.
    pub serves_at: Option<(Address, SocketAddr)>,
    verdict: Option<Verdict>,
    /// What has come back of the workspace.
    changes: Vec<u8>,
}

impl<'a> Terminal<'a> {
    pub fn new(arguments: &'a Arguments) -> Self {
        Self {
            arguments,
            files: ReturnedFiles::new(arguments.output.clone()),
            serves_at: None,
            verdict: None,
            changes: Vec::new(),
        }
    }

    /// Only for a run that has ended with nothing withheld.
    pub fn save_patch(&mut self, job: &Job) -> anyhow::Result<()> {
        let sent = job.data.iter().find(|item| item.place == Place::Workspace).filter(|_| !self.changes.is_empty());
        let Some((folder, sent)) = code::workspace_folder(self.arguments)?.zip(sent) else { return Ok(()) };
        let patch = workspace::patch(&folder, sent, &self.changes)?;
        if patch.skipped > 0 {
            eprintln!(
                "cloister: {} items of the workspace did not come back; only files and links with plain names do",
                patch.skipped
            );
        }
        if patch.text.is_empty() {
            eprintln!("cloister: the workspace is unchanged");
            return Ok(());
        }
        self.files.begin(&PATCH.to_owned().try_into()?)?;
        self.files.write(&patch.text)?;
        let saved = self.files.saved().last().map(std::path::absolute).transpose()?.unwrap_or_default();
        let (count, apply, saved) = (patch.files, apply_command(&folder)?, shown(&saved));
        eprintln!("cloister: the workspace has changes in {count} of its files; read them, and then: {apply} {saved}");
        if !patch.obscure.is_empty() {
            let first: Vec<_> = patch.obscure.iter().take(FILES_LISTED).map(RelativePath::as_str).collect();
            eprintln!("cloister: {} of them are now binary or links, so look twice: {first:?}", patch.obscure.len());
        }
        Ok(())
    }

    pub fn list_files(&self) {
        match self.files.saved() {
            few if few.len() <= FILES_LISTED => {
                few.iter().for_each(|path| eprintln!("cloister: saved {}", path.display()))
            }
            many => eprintln!("cloister: saved {} files under {}", many.len(), self.arguments.output.display()),
        }
    }
}

/// In a folder of a larger repository, a plain `git apply` would skip every file and say nothing.
fn apply_command(folder: &Path) -> io::Result<String> {
    let whole = folder.canonicalize()?;
    let top = whole.ancestors().skip(1).find(|top| top.join(".git").exists()).filter(|_| !whole.join(".git").exists());
    Ok(match top.and_then(|top| Some((top, whole.strip_prefix(top).ok()?))) {
        Some((top, inside)) => format!("git -C {} apply --directory={}", shown(top), shown(inside)),
        None => format!("git -C {} apply", shown(folder)),
    })
}

impl Observer for Terminal<'_> {
    fn attested(&mut self, verdict: &Verdict) {
        self.verdict = Some(verdict.clone());
        let caveat = match (verdict.assurance.as_str(), &self.arguments.sandbox.host) {
            ("hardware", Some(_)) => "on hardware",
            ("hardware", None) => "on hardware; this machine's operator can still read your files and this process",
            _ => "on SIMULATED hardware, which confines the agent but not the host",
        };
        eprintln!("cloister: attested {:.20}… {caveat}", verdict.measurement);
        if verdict.measurement.contains(":-") {
            eprintln!(
                "cloister: RTMR0 cannot be predicted for this firmware, and is unchecked unless --appraisal pins it"
            );
        }
    }

    fn serving(&mut self) {
        if let Some(((address, listen), Verdict { sandbox, assurance, .. })) =
            self.serves_at.as_ref().zip(self.verdict.as_ref())
        {
            let line =
                serde_json::json!({ "address": address, "listen": listen, "sandbox": sandbox, "assurance": assurance });
            // Nobody need be reading.
            let _ = writeln!(io::stdout(), "{line}");
        }
    }

    fn turned_away(&mut self, peer: Option<&PartyName>, code: &str) {
        eprintln!("cloister: turned away {} ({code})", peer.map_or("a caller", PartyName::as_str));
    }

    fn file(&mut self, path: &RelativePath) -> io::Result<()> {
        // No file of the agent's may pass for the patch, which is checked for what it touches.
        if self.arguments.workspace.is_some() && path.as_str().to_lowercase().starts_with("workspace.") {
            return self.files.begin(&format!("agent-{path}").try_into().map_err(io::Error::other)?);
        }
        self.files.begin(path)
    }

    fn write(&mut self, sink: Sink, bytes: &[u8]) -> io::Result<()> {
        match sink {
            Sink::Stdout if self.serves_at.is_none() => {
                io::stdout().write_all(bytes).and_then(|()| io::stdout().flush())
            }
            Sink::Stdout | Sink::Stderr => io::stderr().write_all(bytes),
            Sink::File => self.files.write(bytes),
            Sink::Workspace => self.changes.write_all(bytes),
        }
    }
}
