//! Unix seconds as the text that credentials and proofs carry.

use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

const LAST_SECOND_OF_9999: u64 = 253_402_300_799;

/// Later times than the year 9999 become its last second.
pub fn format(seconds: u64) -> String {
    let time = OffsetDateTime::from_unix_timestamp(seconds.min(LAST_SECOND_OF_9999).cast_signed());
    time.ok().and_then(|time| time.format(&Rfc3339).ok()).expect("RFC 3339 covers the years 1970 to 9999")
}

/// Fractions of a second are dropped, and earlier times than 1970 become its first second.
pub fn parse(text: &str) -> Option<u64> {
    Some(OffsetDateTime::parse(text, &Rfc3339).ok()?.unix_timestamp().max(0).cast_unsigned())
}
