//! Shows a run as it happens.

use std::io::{self, Write};
use std::net::SocketAddr;

use cloister_client::{Observer, ReturnedFiles};
use cloister_identity::Verdict;
use cloister_policies::{Address, PartyName};
use cloister_protocol::RelativePath;
use cloister_protocol::owner::Sink;

use super::Arguments;

const FILES_LISTED: usize = 10;

pub struct Terminal<'a> {
    arguments: &'a Arguments,
    files: ReturnedFiles,
    /// A server's standard output is one line of JSON, so what its agent prints goes to standard error.
    pub serves_at: Option<(Address, SocketAddr)>,
    verdict: Option<Verdict>,
}

impl<'a> Terminal<'a> {
    pub fn new(arguments: &'a Arguments) -> Self {
        Self { arguments, files: ReturnedFiles::new(arguments.output.clone()), serves_at: None, verdict: None }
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
        self.files.begin(path)
    }

    fn write(&mut self, sink: Sink, bytes: &[u8]) -> io::Result<()> {
        match sink {
            Sink::Stdout if self.serves_at.is_none() => {
                io::stdout().write_all(bytes).and_then(|()| io::stdout().flush())
            }
            Sink::Stdout | Sink::Stderr => io::stderr().write_all(bytes),
            Sink::File => self.files.write(bytes),
        }
    }
}
