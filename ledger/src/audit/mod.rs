//! Checks a bundle from its first byte to its last, with no network and no trust in the verifier's own judgement.

mod gaps;
mod replay;
mod report;
mod row;
mod search;
mod standing;
#[cfg(test)]
mod tests;
mod trace;

use cloister_attestation::Evidence;
use cloister_identity::Hasher;
use serde::de::DeserializeOwned;

use self::gaps::Gaps;
use self::replay::Replay;
pub use self::report::{Fault, Finding, Handover, PeerReport, Report, RunReport, Strictness, Trust, TurnedAway};
pub use self::row::{Concern, Row};
use self::search::Search;
pub use self::search::{Fact, Query, Verdict};
use self::trace::Trace;
pub use self::trace::Traced;
use crate::bundle::{self, CLOSING_PREFIX, ClosingLine, GAP_PREFIX, GapLine, Header, MAX_LINE};
use crate::{Checkpoint, Entry, Tree};

/// Takes a bundle one line at a time, so that its size does not matter.
pub struct Auditor {
    header: Header,
    trust: Option<Trust>,
    /// The pinned checkpoint, until the log has reached it.
    awaited: Option<Checkpoint>,
    replay: Replay,
    gaps: Gaps,
    tree: Tree,
    read: Hasher,
    lines: u64,
    checkpoint: Option<String>,
}

impl Auditor {
    /// Every line is given with its line feed. `simulate` accepts runs under the simulated roots that they carry.
    pub fn new(first_line: &[u8], trust: Option<Trust>, simulate: bool) -> Result<Self, Finding> {
        let start = || {
            let version = parse::<serde_json::Value>(first_line)?["cloister_bundle"].as_u64();
            if let Some(newer) = version.filter(|version| *version > bundle::VERSION.into()) {
                return Err(Fault::NewerVersion(newer));
            }
            let header: Header = parse(first_line)?;
            if trust.as_ref().is_some_and(|trust| trust.verifier != header.verifier) {
                return Err(Fault::OtherVerifier(header.verifier));
            }
            if trust.as_ref().and_then(|trust| trust.owner.as_ref()).is_some_and(|owner| *owner != header.owner) {
                return Err(Fault::OtherOwner(header.owner));
            }
            let pinned = trust.as_ref().and_then(|trust| trust.checkpoint.as_deref());
            let awaited = pinned.map(|note| Checkpoint::verify(note, &header.owner, &header.verifier)).transpose();
            Ok((awaited.map_err(|_| Fault::BadPinnedCheckpoint)?, header))
        };
        let (awaited, header) = start().map_err(|fault| Finding { line: 1, fault })?;
        let replay =
            Replay::new(header.verifier, trust.as_ref().and_then(|trust| trust.measurements.clone()), simulate);
        let mut read = Hasher::default();
        read.update(first_line);
        let gaps = Gaps::new(header.scope);
        Ok(Self { header, trust, awaited, replay, gaps, tree: Tree::default(), read, lines: 1, checkpoint: None })
    }

    /// Before the first entry. Without it, [`Strictness::PrivateMemory`] applies.
    #[must_use]
    pub fn demanding(mut self, strictness: Strictness) -> Self {
        self.replay.strictness = strictness;
        self
    }

    /// Before the first entry. The answer is in the report, so none comes from a bundle that is refused.
    #[must_use]
    pub fn searching(mut self, query: Query) -> Self {
        self.replay.search = Some(Search::new(query));
        self
    }

    /// Before the first entry. The report then says which sandbox this raw report or quote came from.
    #[must_use]
    pub fn tracing(mut self, raw: Evidence) -> Self {
        self.replay.trace = Some(Trace::new(raw));
        self
    }

    pub fn line(mut self, line: &[u8]) -> Result<Self, Finding> {
        self.lines += 1;
        let checked = match line.strip_suffix(b"\n") {
            _ if self.checkpoint.is_some() => Err(Fault::Changed),
            None if line.len() <= MAX_LINE => Err(Fault::Truncated),
            Some(closing) if line.starts_with(CLOSING_PREFIX) => self.close(closing),
            Some(gap) if line.starts_with(GAP_PREFIX) => self.gap(gap),
            entry => self.entry(entry.unwrap_or(line)),
        };
        self.read.update(line);
        checked.map_err(|fault| Finding { line: self.lines, fault }).map(|()| self)
    }

    pub fn finish(mut self) -> Result<Report, Finding> {
        let at_end = |fault| Finding { line: self.lines, fault };
        let checkpoint = self.checkpoint.ok_or_else(|| at_end(Fault::Truncated))?;
        if self.awaited.is_some() {
            return Err(at_end(Fault::Forked));
        }
        self.gaps.end().map_err(at_end)?;
        let pinned = self.trust.as_ref().and_then(|trust| trust.measurements.clone());
        let measurements_pinned = pinned.is_some();
        let assumptions = [
            (self.trust.is_none(), format!("{} is the owner's verifier", self.header.verifier)),
            (!measurements_pinned, "each run's measurement is that of a genuine Cloister image".to_owned()),
            (
                self.trust.is_none_or(|trust| trust.checkpoint.is_none()),
                "the verifier has shown nobody another version of this log".to_owned(),
            ),
            (
                self.replay.saw_own_appraisal_policy(),
                "the owner's appraisal policy, which is not the default, is strict enough".to_owned(),
            ),
        ];
        let found = self.replay.search.take().map(Search::finish).unwrap_or_default();
        let traced = self.replay.trace.take().and_then(|trace| trace.found);
        let assumed = assumptions.into_iter().filter_map(|(assumed, what)| assumed.then_some(what));
        let (runs, handovers, turned_away) = self.replay.finish().map_err(at_end)?;
        Ok(Report {
            anchored: measurements_pinned,
            assumed: assumed.chain(self.gaps.assumptions()).collect(),
            verifier: self.header.verifier,
            owner: self.header.owner,
            scope: self.header.scope,
            entries: self.tree.size() - self.gaps.left_out,
            size: self.tree.size(),
            checkpoint,
            runs,
            handovers,
            turned_away,
            traced,
            found,
            pinned: pinned.unwrap_or_default(),
        })
    }

    fn entry(&mut self, line: &[u8]) -> Result<(), Fault> {
        let entry: Entry = parse(line)?;
        self.gaps.entry(self.tree.size(), entry.time)?;
        self.replay.apply(self.tree.size(), entry)?;
        self.tree.push(line);
        self.pass_checkpoint()
    }

    fn gap(&mut self, line: &[u8]) -> Result<(), Fault> {
        let GapLine::Gap { entries, hashes } = parse(line)?;
        if !self.tree.skip(entries, &hashes) {
            return Err(Fault::Changed);
        }
        self.gaps.gap(entries, self.tree.size())?;
        self.pass_checkpoint()
    }

    fn pass_checkpoint(&mut self) -> Result<(), Fault> {
        match self.awaited.take_if(|pinned| pinned.size() <= self.tree.size()) {
            Some(pinned) if pinned.size() < self.tree.size() => Err(Fault::Unproved),
            Some(pinned) if !pinned.describes(&self.tree) => Err(Fault::Forked),
            _ => Ok(()),
        }
    }

    fn close(&mut self, line: &[u8]) -> Result<(), Fault> {
        let last: ClosingLine = parse(line)?;
        let Header { verifier, owner, .. } = &self.header;
        let closing = last.closing.verify(verifier).map_err(|_| Fault::Changed)?;
        // No signature covers how this last line is spelled, so only one spelling is accepted.
        let intact = bundle::json(&last).as_bytes() == line
            && closing.digest == self.read.clone().finish()
            && Checkpoint::verify(&closing.checkpoint, owner, verifier)
                .is_ok_and(|signed| signed.describes(&self.tree));
        if !intact {
            return Err(Fault::Changed);
        }
        self.checkpoint = Some(closing.checkpoint.clone());
        Ok(())
    }
}

fn parse<T: DeserializeOwned>(line: &[u8]) -> Result<T, Fault> {
    if line.len() > MAX_LINE {
        return Err(Fault::Malformed(format!("it is over the limit of {MAX_LINE} bytes")));
    }
    if line.starts_with("\u{feff}".as_bytes()) || line.ends_with(b"\r\n") {
        return Err(Fault::Malformed("an editor or a transfer has changed its encoding or line ends".into()));
    }
    // The message can quote the file, which must not get to write to the auditor's terminal.
    serde_json::from_slice(line)
        .map_err(|error| Fault::Malformed(error.to_string().chars().filter(|c| !c.is_control()).take(200).collect()))
}
