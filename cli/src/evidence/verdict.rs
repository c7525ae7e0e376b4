//! One case's verdict, as JSON and for a terminal.

use std::io::{self, Write};

use cloister_attestation::{Assurance, Check, Claims, Cpu, Fingerprint, Status, Timestamp};
use serde::Serialize;
use serde_json::Value;

use super::cases::Part;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    Passed = 0,
    Refused = 1,
    Unreadable = 2,
}

#[derive(Serialize)]
pub struct Verdict {
    pub path: String,
    pub genuine: bool,
    /// Always false when no policy was applied.
    pub accepted: bool,
    pub assurance: Option<Assurance>,
    pub reason: Option<&'static str>,
    pub message: Option<String>,
    pub at: Timestamp,
    pub root: Option<Fingerprint>,
    pub claims: Option<Claims>,
    pub checks: Vec<Check>,
    /// Files that were passed over and collateral that could not be had.
    pub notices: Vec<String>,
    #[serde(skip)]
    pub outcome: Outcome,
    /// All that was judged, fetched collateral included. Kept only for an HTML report.
    #[serde(skip)]
    pub parts: Vec<Part>,
}

impl Verdict {
    pub fn headline(&self) -> String {
        let what = match (self.outcome, self.genuine, self.accepted) {
            (Outcome::Unreadable, ..) => "UNREADABLE",
            (_, false, _) => "REFUSED: not shown to be genuine",
            (Outcome::Refused, ..) => "REFUSED: genuine, but the policy does not accept it",
            (_, _, false) => "GENUINE (no policy was applied)",
            (_, _, true) => "ACCEPTED",
        };
        let reason = self.reason.map_or(String::new(), |reason| format!(" ({reason})"));
        let assurance = match self.assurance {
            Some(Assurance::Simulated) => ", SIMULATED: no hardware protects this VM",
            Some(Assurance::Hardware) => ", signed by hardware",
            None => "",
        };
        let open = match self.checks.iter().filter(|check| check.status == Status::NotChecked).count() {
            count @ 1.. if self.outcome == Outcome::Passed => format!(", with {count} not checked"),
            _ => String::new(),
        };
        format!("{what}{reason}{assurance}{open}")
    }

    /// Each claim as a name and text, nested names joined with dots. Boot events have a table of their own.
    pub fn claim_rows(&self) -> Vec<(String, String)> {
        let mut rows = Vec::new();
        let Ok(Value::Object(mut claims)) = serde_json::to_value(&self.claims) else { return rows };
        claims.remove("boot_events");
        if claims.contains_key("device") {
            claims.remove("gpus");
        }
        claims.into_iter().for_each(|(name, value)| flatten(name, value, &mut rows));
        rows
    }

    /// Register, kind, description and digest.
    pub fn event_rows(&self) -> Vec<[String; 4]> {
        let Some(Cpu::Tdx(tdx)) = self.claims.as_ref().and_then(|claims| claims.cpu.as_ref()) else {
            return Vec::new();
        };
        let rows = tdx.boot_events.iter().map(|event| {
            let doubt = if event.data_verified { "" } else { " (the log's word)" };
            let description = format!("{}{doubt}", event.description);
            [format!("RTMR{}", event.rtmr), event.kind.clone(), description, event.digest.to_string()]
        });
        rows.collect()
    }

    pub fn print(&self, out: &mut impl Write) -> io::Result<()> {
        let claims = self.claim_rows();
        if !claims.is_empty() {
            writeln!(out, "Claims")?;
            claims.iter().try_for_each(|(name, value)| writeln!(out, "  {name:<26} {value}"))?;
            writeln!(out)?;
        }
        let events = self.event_rows();
        if !events.is_empty() {
            writeln!(out, "Boot events")?;
            for [register, kind, description, digest] in &events {
                writeln!(out, "  {register}  {digest:.16}  {kind:<33} {description}")?;
            }
            writeln!(out)?;
        }
        writeln!(out, "Checks at {}", self.at)?;
        for Check { name, status, detail, .. } in &self.checks {
            writeln!(out, "  {:<11}  {name:<21} {detail}", status_text(*status))?;
        }
        writeln!(out, "\n{}", self.headline())?;
        self.message.iter().try_for_each(|message| writeln!(out, "  {message}"))
    }
}

pub fn status_text(status: Status) -> &'static str {
    match status {
        Status::Passed => "passed",
        Status::Failed => "FAILED",
        Status::NotChecked => "not checked",
    }
}

fn flatten(name: String, value: Value, rows: &mut Vec<(String, String)>) {
    let is_short = |value: &Value| value.is_number() || value.is_boolean();
    match value {
        Value::Object(members) if members.values().all(is_short) => {
            let members: Vec<_> = members.iter().map(|(key, value)| format!("{key} {value}")).collect();
            rows.push((name, members.join(", ")));
        }
        Value::Object(members) => members.into_iter().for_each(|(key, it)| flatten(format!("{name}.{key}"), it, rows)),
        Value::Array(items) if !items.iter().all(is_short) => {
            items.into_iter().enumerate().for_each(|(index, item)| flatten(format!("{name}.{index}"), item, rows));
        }
        Value::String(text) => rows.push((name, text.replace(char::is_control, "?"))),
        other => rows.push((name, other.to_string())),
    }
}
