//! An accepted bundle, in words.

use std::fmt::Display;
use std::io::{self, Write};

use cloister_attestation::Assurance;
use cloister_ledger::audit::{Handover, PeerReport, Report, RunReport, Traced};
use cloister_ledger::bundle::Scope;
use cloister_ledger::{Declassification, Disclosure, Refusals};

pub fn report(out: &mut impl Write, report: &Report) -> io::Result<()> {
    for (number, run) in (1..).zip(&report.runs) {
        self::run(out, number, run)?;
    }
    for Handover { time, tags, peer, .. } in &report.handovers {
        writeln!(out, "Handed over, {time}: {} to {}", list(tags, "untagged data"), met(peer))?;
    }
    for refused in &report.turned_away {
        writeln!(
            out,
            "Turned away, {}: a sandbox was given nothing ({})",
            refused.time,
            refused.reason.escape_debug()
        )?;
    }
    basis(out, report)
}

/// What was verified, and what was taken on trust.
pub fn basis(out: &mut dyn Write, report: &Report) -> io::Result<()> {
    let simulated = report.runs.iter().filter(|run| run.assurance == Assurance::Simulated).count();
    let caveat = if simulated > 0 { format!(", {simulated} on SIMULATED hardware") } else { String::new() };
    writeln!(
        out,
        "Accepted: {}, {}{caveat}",
        counted(report.entries, "entry", "entries"),
        counted(report.runs.len() as u64, "run", "runs")
    )?;
    if let unsealed @ 1.. = report.unsealed() as u64 {
        writeln!(out, "Not sealed, so that the last records may be missing: {}.", counted(unsealed, "run", "runs"))?;
    }
    scope(report).iter().try_for_each(|scope| writeln!(out, "{scope}"))?;
    if !report.assumed.is_empty() {
        writeln!(out, "{}It assumes that:", if report.anchored { "" } else { "Not anchored (see --trust). " })?;
    }
    report.assumed.iter().try_for_each(|assumption| writeln!(out, "  - {assumption}"))
}

/// What a part of the log holds.
pub fn scope(report: &Report) -> Option<String> {
    let which = match report.scope {
        Scope::Whole => return None,
        Scope::Period { since, until } => {
            let [since, until] =
                [(since, "the start"), (until, "the end")].map(|(time, end)| list(time.as_slice(), end));
            format!("every run that logged anything from {since} until {until}")
        }
        Scope::From(entry) => format!("every run that logged anything from entry {entry} on"),
        _ => "the runs that the verifier's index picked".to_owned(),
    };
    Some(format!("It is part of a log of {}, and holds {which}.", counted(report.size, "entry", "entries")))
}

/// Which run a raw report came from.
pub fn traced(report: &Report) -> String {
    let Some(Traced { sandbox, logged, .. }) = report.traced else {
        return "The raw report is not from any sandbox in this bundle, or does not verify.".to_owned();
    };
    let how = if logged { "is the logged evidence of" } else { "comes from the same SEV-SNP guest as" };
    match report.runs.iter().position(|run| run.sandbox == sandbox) {
        Some(index) => format!("The raw report {how} run {}, in the sandbox {sandbox}.", index + 1),
        None => format!("The raw report {how} a peer, in the sandbox {sandbox}."),
    }
}

pub fn run(out: &mut impl Write, number: u64, run: &RunReport) -> io::Result<()> {
    let assurance = run.assurance.in_words();
    let purpose = run.purpose.as_ref().map(|purpose| format!(" for {purpose:?}")).unwrap_or_default();
    let ending = if run.activity.sealed { "sealed" } else { "NOT SEALED: cut short, or still running" };
    writeln!(out, "Run {number}{purpose}, {}, on {assurance}, {ending}", run.launched)?;
    writeln!(out, "  sandbox   {}\n  measured  {}\n  workload  {}", run.sandbox, run.measurement, run.workload)?;
    run.as_peer.iter().try_for_each(|digest| writeln!(out, "  as a peer {digest}"))?;
    writeln!(
        out,
        "  secrets   {}\n  read      {}",
        list(&run.secrets, "none"),
        list(&run.activity.read, "nothing private")
    )?;
    run.activity.continues.iter().try_for_each(|earlier| writeln!(out, "  continues {earlier}"))?;
    if run.activity.times_kept > 0 {
        writeln!(out, "  kept      its files, sealed ({})", counted(run.activity.times_kept, "time", "times"))?;
    }
    if run.activity.captures > 0 {
        writeln!(out, "  captured  {}", counted(run.activity.captures, "request or reply", "requests and replies"))?;
    }
    run.peers.iter().try_for_each(|peer| writeln!(out, "  met       {}", met(peer)))?;
    for (peer, count) in &run.activity.conversations {
        writeln!(out, "  served    {peer} ({})", counted(*count, "conversation", "conversations"))?;
    }
    for (peer, code) in &run.activity.rebuffed {
        writeln!(out, "  no line   to {} ({code})", list(peer.as_slice(), "a caller"))?;
    }
    for Disclosure { party, onward, tags, usage, exact, .. } in &run.activity.disclosures {
        let (tags, bound) = (list(tags, "untagged data"), if *exact { "" } else { "up to " });
        let (requests, bytes) = (counted(usage.requests, "request", "requests"), counted(usage.bytes, "byte", "bytes"));
        let onward = if onward.is_empty() { String::new() } else { format!(", for {}", list(onward, "")) };
        writeln!(out, "  sent      {tags} to {party}{onward} ({bound}{requests}, {bytes})")?;
    }
    for Declassification { tag, transform, count, millibits, .. } in &run.activity.declassifications {
        let how = transform
            .as_ref()
            .map_or_else(|| format!("{} bits", *millibits as f64 / 1000.0), |name| format!("by {name}"));
        writeln!(out, "  lowered   {tag} ({how}, {})", counted(*count, "time", "times"))?;
    }
    if run.activity.children > 0 {
        writeln!(out, "  started   {}", counted(run.activity.children.into(), "child", "children"))?;
    }
    for Refusals { party, tag, reason, count, .. } in &run.activity.refusals {
        let what = list(tag.as_slice(), "a request");
        writeln!(out, "  refused   {what} to {party} ({reason}, {})", counted(*count, "time", "times"))?;
    }
    Ok(())
}

fn met(PeerReport { name, owner, workload, assurance, .. }: &PeerReport) -> String {
    format!("{name} of {owner}, workload {:.12}…, on {}", workload.to_string(), assurance.in_words())
}

pub fn list(items: &[impl Display], if_empty: &str) -> String {
    let names: Vec<_> = items.iter().map(ToString::to_string).collect();
    if names.is_empty() { if_empty.to_owned() } else { names.join(", ") }
}

pub fn counted(count: u64, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}
