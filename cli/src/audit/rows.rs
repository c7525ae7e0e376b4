//! An answer's rows, as a table, JSON or CSV.

use std::io::{self, Write};

use cloister_ledger::audit::{Report, Row};
use serde_json::{Value, json};

use super::siem;

const COLUMNS: [&str; 15] = [
    "entry",
    "time",
    "verdict",
    "tags",
    "party",
    "onward",
    "requests",
    "bytes",
    "exact",
    "reason",
    "concerns",
    "agent",
    "purpose",
    "simulated",
    "run",
];

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Table,
    /// One object, with the checkpoint that the answer rests on
    Json,
    /// No cell is a formula to a spreadsheet
    Csv,
    /// Lines of OCSF API Activity events
    Ocsf,
    /// Lines of OTLP log requests, in JSON
    Otlp,
}

/// Each column's name and value.
pub fn fields(row: &Row) -> [(&'static str, Value); COLUMNS.len()] {
    let mut object = json!(row);
    COLUMNS.map(|name| (name, object[name].take()))
}

fn cells(row: &Row) -> [String; COLUMNS.len()] {
    fields(row).map(|(_, value)| text(&value))
}

impl Format {
    pub fn write(self, out: &mut dyn Write, rows: &[Row], report: &Report) -> io::Result<()> {
        match self {
            Self::Table => table(out, rows),
            Self::Json => {
                let Report { verifier, owner, scope, checkpoint, anchored, assumed, .. } = report;
                let answer = json!({
                    "verifier": verifier, "owner": owner, "scope": scope, "checkpoint": checkpoint, "anchored": anchored,
                    "assumed": assumed, "unsealed_runs": report.unsealed(), "rows": rows,
                });
                writeln!(out, "{answer}")
            }
            Self::Csv => write!(out, "{}\r\n", COLUMNS.join(",")).and_then(|()| self.write_more(out, rows, report)),
            Self::Ocsf | Self::Otlp => self.write_more(out, rows, report),
        }
    }

    /// A line for each row, to follow what has been written.
    pub fn write_more(self, out: &mut dyn Write, rows: &[Row], report: &Report) -> io::Result<()> {
        match self {
            Self::Table => rows.iter().try_for_each(|row| {
                let (agent, summary) = (row.agent.as_deref().unwrap_or("proxy"), siem::summary(row));
                let reason = row.reason.as_ref().map(|reason| format!(" ({reason})")).unwrap_or_default();
                writeln!(out, "{}  {}  {agent}  {}{reason}", row.entry, row.time, summary.escape_debug())
            }),
            Self::Json => rows.iter().try_for_each(|row| writeln!(out, "{}", json!(row))),
            Self::Csv => {
                rows.iter().try_for_each(|row| write!(out, "{}\r\n", cells(row).map(|it| csv_cell(&it)).join(",")))
            }
            Self::Ocsf => rows.iter().try_for_each(|row| writeln!(out, "{}", siem::ocsf(row, report))),
            Self::Otlp => rows.chunks(siem::BATCH).try_for_each(|rows| writeln!(out, "{}", siem::otlp(rows, report))),
        }
    }
}

pub fn text(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(text).collect::<Vec<_>>().join(", "),
        other => other.to_string(),
    }
}

/// Columns that are empty in every row are left out.
fn table(out: &mut dyn Write, rows: &[Row]) -> io::Result<()> {
    if rows.is_empty() {
        return writeln!(out, "Nothing matches.");
    }
    let shown: Vec<_> = rows.iter().map(|row| cells(row).map(|cell| cell.escape_debug().to_string())).collect();
    let widest = |column: usize| shown.iter().map(|cells| cells[column].chars().count()).max().filter(|it| *it > 0);
    let widths: Vec<_> =
        (0..COLUMNS.len()).filter_map(|column| Some((column, widest(column)?.max(COLUMNS[column].len())))).collect();
    [COLUMNS.map(str::to_uppercase)].iter().chain(&shown).try_for_each(|cells| {
        let padded: Vec<_> = widths.iter().map(|&(column, width)| format!("{:width$}", cells[column])).collect();
        writeln!(out, "{}", padded.join("  ").trim_end())
    })
}

/// Some spreadsheets split at semicolons or tabs whatever the quotes, so a formula after one is disarmed too.
fn csv_cell(text: &str) -> String {
    let disarmed = |part: &str| {
        let is_formula = part.trim_start_matches([' ', '"']).starts_with(['=', '+', '-', '@']);
        format!("{}{part}", if is_formula { "'" } else { "" })
    };
    let cell: String = text.split_inclusive([';', '\t', '\r', '\n']).map(disarmed).collect();
    if cell.contains([',', '"', ';', '\t', '\r', '\n']) { format!("\"{}\"", cell.replace('"', "\"\"")) } else { cell }
}
