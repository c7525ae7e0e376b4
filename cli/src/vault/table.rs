//! Delimited text. Unlike the usual readers it refuses a stray quote, which would put one person's row in another's.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use cloister_protocol::json::Json;

const DELIMITERS: [char; 4] = ['|', '\t', ';', ','];

#[derive(Clone)]
struct Rows<'a> {
    rest: &'a str,
    line: usize,
    delimiter: char,
}

/// Each row's line, and the row as a JSON object whose values are all text.
pub fn objects(text: &str, id: &str) -> Result<impl Iterator<Item = Result<(usize, String)>>> {
    let mut rows = Rows::new(text, id);
    let Some((line, header)) = rows.next().transpose()? else { bail!("it is empty") };
    ensure!(
        header.iter().any(|name| name.eq_ignore_ascii_case(id)),
        "line {line}: the header has no column {id:?}; name the ids' column with --id, and keep no title above the header"
    );
    let mut seen = BTreeSet::new();
    if let Some(name) = header.iter().find(|name| !name.is_empty() && !seen.insert(*name)) {
        bail!("line {line}: two columns are called {name:?}; rename one");
    }
    let named = header.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
    Ok(rows.map(move |row| {
        let (line, cells) = row?;
        ensure!(
            (named..=header.len()).contains(&cells.len()),
            "line {line}: the row has {} fields and the header {}; fill it up, or quote a value that holds the separator",
            cells.len(),
            header.len()
        );
        ensure!(cells != header, "line {line}: the header is repeated; take this line out");
        let mut fields = Vec::new();
        for (column, (name, cell)) in (1..).zip(header.iter().zip(&cells)) {
            ensure!(!name.is_empty() || cell.is_empty(), "line {line}: column {column} has no name; give it one");
            fields.extend((!name.is_empty()).then(|| (name.clone(), Json::string(cell))));
        }
        Ok((line, Json::Object(fields).to_string()))
    }))
}

impl<'a> Rows<'a> {
    /// The delimiter is the one that a `sep=` line names, or else the one that best divides the header.
    fn new(text: &'a str, id: &str) -> Self {
        let (first, rest) = text.split_once('\n').unwrap_or((text, ""));
        let named = first.trim_matches(['"', ' ']).to_ascii_lowercase();
        if let Some(delimiter) = named.strip_prefix("sep=").and_then(|named| named.parse().ok()) {
            return Self { rest, line: 2, delimiter };
        }
        let fit = |rows: &Self| {
            let (_, header) = rows.clone().next()?.ok()?;
            Some((header.iter().any(|name| name.eq_ignore_ascii_case(id)), header.len()))
        };
        let candidates = DELIMITERS.map(|delimiter| Self { rest: text, line: 1, delimiter });
        candidates.into_iter().max_by_key(fit).expect("there are delimiters")
    }

    fn row(&mut self) -> Result<Vec<String>> {
        let mut cells = vec![self.cell()?];
        while let Some(rest) = self.rest.strip_prefix(self.delimiter) {
            self.rest = rest;
            cells.push(self.cell()?);
        }
        ensure!(
            self.rest.is_empty() || self.rest.starts_with('\n'),
            "line {}: text follows a closing quote; close every quoted value, and write a quote inside one twice",
            self.line
        );
        (self.rest, self.line) = (self.rest.get(1..).unwrap_or_default(), self.line + 1);
        Ok(cells)
    }

    /// Space around a value is dropped, unless it is inside quotes.
    fn cell(&mut self) -> Result<String> {
        let Some(mut quoted) = self.rest.trim_start_matches(' ').strip_prefix('"') else {
            let (cell, rest) = self.rest.split_at(self.rest.find([self.delimiter, '\n']).unwrap_or(self.rest.len()));
            self.rest = rest;
            return Ok(cell.trim().to_owned());
        };
        let mut cell = String::new();
        while let Some((piece, rest)) = quoted.split_once('"') {
            cell.push_str(piece);
            let Some(rest) = rest.strip_prefix('"') else {
                self.rest = rest.trim_start_matches(' ');
                self.line += cell.matches('\n').count();
                return Ok(cell);
            };
            cell.push('"');
            quoted = rest;
        }
        bail!("line {}: a quote is never closed; close it, or write it twice inside a quoted value", self.line)
    }
}

impl Iterator for Rows<'_> {
    type Item = Result<(usize, Vec<String>)>;

    fn next(&mut self) -> Option<Self::Item> {
        while !self.rest.is_empty() {
            let line = self.line;
            match self.row() {
                Ok(cells) if cells.iter().all(String::is_empty) => {}
                row => return Some(row.map(|cells| (line, cells))),
            }
        }
        None
    }
}
