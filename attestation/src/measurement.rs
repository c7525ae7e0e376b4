//! What a confidential VM was launched with, as its hardware reports it.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// A kind of confidential VM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Tee {
    /// AMD SEV-SNP.
    Snp,
    /// Intel TDX.
    Tdx,
}

impl fmt::Display for Tee {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Snp => "snp",
            Self::Tdx => "tdx",
        })
    }
}

impl FromStr for Tee {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        match text.trim().to_ascii_lowercase().as_str() {
            "snp" => Ok(Self::Snp),
            "tdx" => Ok(Self::Tdx),
            _ => Err(InvalidValue("a TEE is `snp` or `tdx`")),
        }
    }
}

/// A launch measurement, reported or expected.
///
/// As text it is `snp:DIGEST`, or `tdx:MRTD:RTMR0:RTMR1:RTMR2:RTMR3` with `-` for a register that is not pinned.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum Measurement {
    Snp([u8; 48]),
    Tdx { mrtd: [u8; 48], rtmrs: [Option<[u8; 48]>; 4] },
}

impl Measurement {
    pub fn tee(&self) -> Tee {
        match self {
            Self::Snp(_) => Tee::Snp,
            Self::Tdx { .. } => Tee::Tdx,
        }
    }

    /// Whether `reported` has every value that this measurement pins.
    pub fn admits(&self, reported: &Self) -> bool {
        match (self, reported) {
            (Self::Snp(pinned), Self::Snp(digest)) => pinned == digest,
            (Self::Tdx { mrtd: pinned, rtmrs: pins }, Self::Tdx { mrtd, rtmrs }) => {
                pinned == mrtd && pins.iter().zip(rtmrs).all(|(pin, register)| pin.is_none() || pin == register)
            }
            _ => false,
        }
    }
}

impl fmt::Display for Measurement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Snp(digest) => write!(f, "snp:{}", hex::encode(digest)),
            Self::Tdx { mrtd, rtmrs } => {
                write!(f, "tdx:{}", hex::encode(mrtd))?;
                rtmrs.iter().try_for_each(|register| write!(f, ":{}", register.map_or("-".into(), hex::encode)))
            }
        }
    }
}

impl fmt::Debug for Measurement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Measurement {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        const FORM: InvalidValue = InvalidValue(
            "a measurement is `snp:DIGEST` or `tdx:MRTD:RTMR0:RTMR1:RTMR2:RTMR3`, each value 96 hex digits, \
             with `-` for an RTMR that is not pinned",
        );
        let digest = |text: &str| hex::FromHex::from_hex(text).map_err(|_| FORM);
        let register = |text: &str| if text == "-" { Ok(None) } else { digest(text).map(Some) };
        match text.trim().splitn(7, ':').collect::<Vec<_>>()[..] {
            ["snp", launch] => Ok(Self::Snp(digest(launch)?)),
            ["tdx", mrtd, a, b, c, d] => {
                Ok(Self::Tdx { mrtd: digest(mrtd)?, rtmrs: [register(a)?, register(b)?, register(c)?, register(d)?] })
            }
            _ => Err(FORM),
        }
    }
}

impl From<Measurement> for String {
    fn from(measurement: Measurement) -> Self {
        measurement.to_string()
    }
}

impl TryFrom<String> for Measurement {
    type Error = InvalidValue;

    fn try_from(text: String) -> Result<Self, InvalidValue> {
        text.parse()
    }
}

/// Text that does not spell the value it stands for. The message gives the right form.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct InvalidValue(pub(crate) &'static str);

#[cfg(test)]
mod tests {
    use super::*;

    const PARTLY_PINNED: Measurement = Measurement::Tdx { mrtd: [1; 48], rtmrs: [None, Some([2; 48]), None, None] };

    #[test]
    fn text_round_trips() {
        for measurement in [Measurement::Snp([7; 48]), PARTLY_PINNED] {
            assert_eq!(measurement.to_string().parse(), Ok(measurement));
        }
        assert!("snp:00".parse::<Measurement>().is_err());
        assert!(format!("{PARTLY_PINNED}:-").parse::<Measurement>().is_err());
    }

    #[test]
    fn only_pinned_values_are_compared() {
        let reported = |mrtd, rtmr| Measurement::Tdx { mrtd: [mrtd; 48], rtmrs: [Some([rtmr; 48]); 4] };
        assert!(PARTLY_PINNED.admits(&reported(1, 2)));
        assert!(!PARTLY_PINNED.admits(&reported(1, 3)));
        assert!(!PARTLY_PINNED.admits(&reported(0, 2)));
        assert!(!PARTLY_PINNED.admits(&Measurement::Snp([1; 48])));
    }
}
