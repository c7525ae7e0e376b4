//! An accepted bundle as one page, with no script and nothing to load.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{self, Write};

use cloister_attestation::Assurance;
use cloister_ledger::audit::{Report, RunReport};
use cloister_protocol::record::{LoggedParty, LoggedTag};

use super::print::{self, counted, list};

const HEAD: &str = r#"<!doctype html><html lang="en"><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width"><title>Cloister audit report</title><style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; max-width: 64rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; width: 100% } th, td { text-align: left; padding: .35rem .75rem .35rem 0; border-bottom: 1px solid #dde2e8 }
pre { white-space: pre-wrap; overflow-wrap: anywhere; background: #f4f6f8; padding: .75rem; font-size: 13px }
.simulated { background: #ffe08a; border: 2px solid #1c2430; padding: .75rem; font-weight: 600 } summary { cursor: pointer; padding: .25rem 0 }
</style><h1>Audit report</h1>"#;

pub fn report(out: &mut impl Write, report: &Report, traces: bool) -> io::Result<()> {
    writeln!(out, "{HEAD}")?;
    let simulated = report.runs.iter().filter(|run| run.assurance == Assurance::Simulated).count();
    if simulated > 0 {
        let runs = counted(simulated as u64, "run was", "runs were");
        writeln!(out, "<p class=simulated>{runs} on SIMULATED hardware, which proves nothing about the host.")?;
    }
    let (entries, runs) =
        (counted(report.entries, "entry", "entries"), counted(report.runs.len() as u64, "run", "runs"));
    writeln!(out, "<p>The ledger of <b>{}</b> was accepted: {entries}, {runs}.", text(&report.owner))?;
    let unsealed = report.runs.iter().filter(|run| !run.activity.sealed).count() as u64;
    let unsealed =
        (unsealed > 0).then(|| format!("{} cut short, or still running.", counted(unsealed, "run was", "runs were")));
    let notes = [print::scope(report), unsealed, traces.then(|| print::traced(report))];
    notes.iter().flatten().try_for_each(|note| writeln!(out, "<p>{}", text(note)))?;
    if !report.assumed.is_empty() {
        writeln!(
            out,
            "<p>{}This rests on assuming that:<ul>",
            if report.anchored { "" } else { "It is not anchored. " }
        )?;
        report.assumed.iter().try_for_each(|assumption| writeln!(out, "<li>{}", text(assumption)))?;
        writeln!(out, "</ul>")?;
    }
    totals(out, report)?;
    writeln!(out, "<h2>Runs</h2>")?;
    for (number, run) in (1..).zip(&report.runs) {
        let mut words = Vec::new();
        print::run(&mut words, number, run)?;
        let words = String::from_utf8_lossy(&words);
        let (heading, rest) = words.split_once('\n').unwrap_or_default();
        writeln!(out, "<details><summary>{}</summary><pre>{}</pre></details>", text(heading), text(rest))?;
    }
    writeln!(out, "<h2>Checkpoint</h2><pre>{}</pre>", text(&report.checkpoint))
}

fn totals(out: &mut impl Write, report: &Report) -> io::Result<()> {
    let (mut sent, mut stopped, mut lowered) = (Totals::new(), Totals::new(), Totals::new());
    for RunReport { activity, .. } in &report.runs {
        for it in &activity.disclosures {
            it.tags.iter().for_each(|tag| add(&mut sent, tag.category(), &it.party, it.usage.requests));
        }
        for it in &activity.refusals {
            let party = if let LoggedParty::Declared(name) = &it.party { name.as_str() } else { "elsewhere" };
            let what = list(it.tag.as_ref().map(LoggedTag::category).as_slice(), "a request");
            add(&mut stopped, what, format!("{party} ({})", it.reason), it.count);
        }
        for it in &activity.declassifications {
            add(&mut lowered, it.tag.category(), list(it.transform.as_slice(), "a declassifier"), it.count);
        }
    }
    for it in &report.handovers {
        it.tags.iter().for_each(|tag| add(&mut sent, tag.to_string(), &it.peer.name, 1));
    }
    for (title, columns, totals) in [
        ("What left", "To<th>Requests, at most", sent),
        ("What was stopped", "On its way to<th>Times", stopped),
        ("What was declassified", "By<th>Times", lowered),
    ] {
        writeln!(out, "<h2>{title}</h2>")?;
        if totals.is_empty() {
            writeln!(out, "<p>Nothing.")?;
            continue;
        }
        writeln!(out, "<table><tr><th>Data<th>{columns}")?;
        totals
            .iter()
            .try_for_each(|((what, to), count)| writeln!(out, "<tr><td>{}<td>{}<td>{count}", text(what), text(to)))?;
        writeln!(out, "</table>")?;
    }
    Ok(())
}

type Totals = BTreeMap<(String, String), u64>;

fn add(totals: &mut Totals, what: String, to: impl Display, count: u64) {
    let total = totals.entry((what, to.to_string())).or_default();
    *total = total.saturating_add(count);
}

/// For an element's content, never an attribute.
fn text(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
