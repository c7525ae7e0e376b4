//! Time, which is always an argument so that a verdict can be repeated.

use std::fmt;
use std::str::FromStr;
use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use crate::InvalidValue;

/// A whole second in UTC, from 1970 to 9999. Its text and serialised form are RFC 3339.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Timestamp(u64);

impl Timestamp {
    const LAST_SECOND_OF_9999: u64 = 253_402_300_799;

    /// Later times than the year 9999 become its last second.
    pub const fn from_unix(seconds: u64) -> Self {
        Self(if seconds > Self::LAST_SECOND_OF_9999 { Self::LAST_SECOND_OF_9999 } else { seconds })
    }

    pub const fn unix(self) -> u64 {
        self.0
    }

    /// This time moved by `seconds`, stopping at the ends of the range.
    #[must_use]
    pub const fn plus(self, seconds: i64) -> Self {
        Self::from_unix(self.0.saturating_add_signed(seconds))
    }

    pub(crate) fn from_signed(seconds: i64) -> Self {
        Self(0).plus(seconds)
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        Self::from_unix(time.duration_since(UNIX_EPOCH).map_or(0, |elapsed| elapsed.as_secs()))
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = OffsetDateTime::from_unix_timestamp(self.0.cast_signed()).map_err(|_| fmt::Error)?;
        f.pad(&time.format(&Rfc3339).map_err(|_| fmt::Error)?)
    }
}

impl fmt::Debug for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Timestamp {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        OffsetDateTime::parse(text.trim(), &Rfc3339)
            .ok()
            .and_then(|time| u64::try_from(time.unix_timestamp()).ok())
            .map(Self::from_unix)
            .ok_or(InvalidValue("a time is RFC 3339 with its zone, from 1970 on, such as 2026-01-31T12:00:00Z"))
    }
}

impl From<Timestamp> for String {
    fn from(time: Timestamp) -> Self {
        time.to_string()
    }
}

impl TryFrom<String> for Timestamp {
    type Error = InvalidValue;

    fn try_from(text: String) -> Result<Self, InvalidValue> {
        text.parse()
    }
}

/// The period in which a certificate, CRL or signed document may be used, both ends included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(into = "[Timestamp; 2]")]
pub struct Validity {
    pub from: Timestamp,
    pub until: Timestamp,
}

impl Validity {
    pub fn contains(self, time: Timestamp) -> bool {
        (self.from..=self.until).contains(&time)
    }

    pub(crate) fn overlap(self, other: Self) -> Self {
        Self { from: self.from.max(other.from), until: self.until.min(other.until) }
    }
}

impl From<Validity> for [Timestamp; 2] {
    fn from(validity: Validity) -> Self {
        [validity.from, validity.until]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_rfc_3339_in_utc() {
        assert_eq!("2001-09-09T03:46:40.5+02:00".parse(), Ok(Timestamp::from_unix(1_000_000_000)));
        assert_eq!(Timestamp::from_unix(1_000_000_000).to_string(), "2001-09-09T01:46:40Z");
        assert_eq!(Timestamp::from_unix(u64::MAX).to_string(), "9999-12-31T23:59:59Z");
        assert!("2001-09-09T01:46:40".parse::<Timestamp>().is_err());
        assert!("1969-12-31T23:59:59Z".parse::<Timestamp>().is_err());
    }
}
