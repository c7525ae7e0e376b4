//! Sizes, times and JSON, as every command takes and prints them.

use std::io::{self, Write};
use std::time::SystemTime;

use anyhow::Result;
use cloister_attestation::Timestamp;
use serde::Serialize;

pub fn print_json(answer: &impl Serialize) -> Result<()> {
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string(answer)?)?)
}

pub fn now() -> Timestamp {
    SystemTime::now().into()
}

/// An instant, a day's start in UTC, or a time from now.
pub fn when(text: &str) -> Result<Timestamp, &'static str> {
    let from_now = || seconds(text).ok().map(|seconds| now().plus(seconds.cast_signed()));
    let instant = text.parse().or_else(|_| format!("{}T00:00:00Z", text.trim()).parse()).ok();
    instant.or_else(from_now).ok_or("write a time such as 90d, 2027-01-31 or 2027-01-31T12:00:00Z")
}

pub fn expiry(expires: Option<Timestamp>) -> String {
    match expires {
        Some(end) if end <= now() => format!("expired {end}"),
        Some(end) => format!("expires {end}"),
        None => "current".to_owned(),
    }
}

pub fn mebibytes(text: &str) -> Result<u32, &'static str> {
    let units = [(&["", "m", "mb", "mib"][..], 1.0), (&["g", "gb", "gib"], 1024.0)];
    quantity(text, &units).ok_or("write a size such as 256M or 2G")
}

pub fn seconds(text: &str) -> Result<u64, &'static str> {
    let units = [(&["", "s", "sec"][..], 1.0), (&["m", "min"], 60.0), (&["h"], 3600.0), (&["d"], 86400.0)];
    quantity(text, &units).map(u64::from).ok_or("write a time such as 90s, 10m or 2h")
}

fn quantity(text: &str, units: &[(&[&str], f64)]) -> Option<u32> {
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let (_, scale) = units.iter().find(|(names, _)| names.contains(&unit))?;
    let value = (number.trim().parse::<f64>().ok()? * scale).ceil();
    (1.0..=f64::from(u32::MAX)).contains(&value).then_some(value as u32)
}
