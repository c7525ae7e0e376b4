//! A report to file with an audit: one page that runs no script, loads nothing, and holds the evidence it judged.

use aws_lc_rs::digest::{SHA256, digest};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use cloister_attestation::Status;

use super::verdict::{Outcome, Verdict, status_text};

const HEAD: &str = r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Attestation report</title>
<style>
:root { color-scheme: light dark; --good: light-dark(#14662b, #6fd58a); --bad: light-dark(#b3160e, #ff8a80);
  --open: light-dark(#7a5200, #f0c05a); --rule: light-dark(#d5d8dc, #3c4046) }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem }
h2 { border-top: 2px solid var(--rule); margin-top: 2.5rem; padding-top: 1rem; overflow-wrap: anywhere }
table { border-collapse: collapse; width: 100% }
th, td { border-bottom: 1px solid var(--rule); padding: .3rem .8rem .3rem 0; text-align: left; vertical-align: top }
td { overflow-wrap: anywhere }
td:first-child, .checks td:nth-child(2) { white-space: nowrap }
.files td:first-child { white-space: normal }
pre, .values td:last-child { font: 13px/1.6 ui-monospace, monospace; white-space: pre-wrap; overflow-wrap: anywhere }
.good td:first-child, p.good { color: var(--good) }
.bad td:first-child, p.bad { color: var(--bad); font-weight: 600 }
.open td:first-child, p.open { color: var(--open) }
p.verdict { font-size: 1.2rem; font-weight: 600 }
summary { cursor: pointer; margin-top: 1rem }
tr { break-inside: avoid }
</style>
<h1>Attestation report</h1>
"#;

/// `policy` is the policy that was applied, with every default spelled out, and `options` what else the verdicts need.
pub fn report(verdicts: &[Verdict], policy: Option<&str>, options: &str) -> String {
    let mut page = Page(HEAD.into());
    page.element("p", "", concat!("Made by Cloister ", env!("CARGO_PKG_VERSION"), ". This page is not signed."));
    if verdicts.len() > 1 {
        let rows = verdicts.iter().map(|verdict| (tone(verdict), [verdict.headline(), verdict.path.clone()]));
        page.table("Summary", "files", ["Verdict", "Case"], rows);
    }
    for verdict in verdicts {
        page.case(verdict, options);
    }
    if let Some(policy) = policy {
        page.element("h2", "", "Policy");
        page.folded("As applied, in TOML", policy);
    }
    page.0 + "</html>\n"
}

/// Every piece of text goes through [`Page::element`], which escapes it.
struct Page(String);

impl Page {
    fn case(&mut self, verdict: &Verdict, options: &str) {
        self.element("h2", "", &verdict.path);
        self.element("p", &format!("verdict {}", tone(verdict)), &verdict.headline());
        verdict.message.iter().chain(&verdict.notices).for_each(|line| self.element("p", "", line));
        let checks = verdict.checks.iter().map(|check| {
            let tone = match check.status {
                Status::Passed => "good",
                Status::Failed => "bad",
                Status::NotChecked => "open",
            };
            (tone, [status_text(check.status).into(), check.name.into(), check.detail.clone()])
        });
        self.table(&format!("Checks at {}", verdict.at), "checks", ["Result", "Check", "What it shows"], checks);
        self.table("Claims", "values", ["Claim", "Value"], verdict.claim_rows().into_iter().map(|it| ("", it.into())));
        let events = verdict.event_rows().into_iter().map(|row| ("", row));
        self.table("Boot events", "values", ["Register", "Kind", "Description", "SHA-384"], events);
        let files =
            verdict.parts.iter().map(|part| ("", [part.name.clone(), hex::encode(digest(&SHA256, &part.bytes))]));
        self.table("Evidence", "values files", ["Part", "SHA-256"], files);
        if !verdict.parts.is_empty() {
            let parts: Vec<_> = verdict.parts.iter().map(|part| BASE64_STANDARD.encode(&part.bytes)).collect();
            let how = format!("To repeat this verdict, save this text as FILE and run: cloister verify FILE {options}");
            self.folded(&how, &serde_json::Value::from(parts).to_string());
        }
    }

    fn table<const N: usize>(
        &mut self,
        title: &str,
        class: &str,
        headings: [&str; N],
        rows: impl ExactSizeIterator<Item = (&'static str, [String; N])>,
    ) {
        if rows.len() == 0 {
            return;
        }
        self.element("h3", "", title);
        self.0 += &format!("<table class=\"{class}\">\n<tr>");
        headings.iter().for_each(|heading| self.element("th", "", heading));
        for (tone, cells) in rows {
            self.0 += &format!("</tr>\n<tr class=\"{tone}\">");
            cells.iter().for_each(|cell| self.element("td", "", cell));
        }
        self.0 += "</tr>\n</table>\n";
    }

    fn folded(&mut self, summary: &str, text: &str) {
        self.0 += "<details>";
        self.element("summary", "", summary);
        self.element("pre", "", text);
        self.0 += "</details>\n";
    }

    fn element(&mut self, tag: &'static str, class: &str, text: &str) {
        let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        let class = if class.is_empty() { String::new() } else { format!(" class=\"{class}\"") };
        self.0 += &format!("<{tag}{class}>{text}</{tag}>");
    }
}

fn tone(verdict: &Verdict) -> &'static str {
    match (verdict.outcome, verdict.assurance) {
        (Outcome::Passed, Some(cloister_attestation::Assurance::Hardware)) => "good",
        (Outcome::Passed, _) => "open",
        _ => "bad",
    }
}
