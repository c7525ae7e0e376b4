//! Tells binary structures apart by their first bytes.

use x509_parser::asn1_rs::{Any, FromDer};

use super::{CpuEvidence, Evidence, add_issue, certificate_table, set_once};
use crate::bytes::{Reader, damaged, is_padding, is_zero};
use crate::snp::{REPORT_BYTES, Report};
use crate::tdx::{EventLog, Quote};
use crate::verdict::Fault;

impl Evidence {
    /// Whether `bytes` was a binary structure. One that is recognised but damaged is an error.
    pub(super) fn read_binary(&mut self, bytes: &[u8]) -> Result<bool, Fault> {
        match bytes {
            _ if bytes.get(32..47) == Some(b"Spec ID Event03") => {
                set_once(&mut self.event_log, EventLog::parse(bytes)?, "event logs")?;
            }
            [1..=15, 0, 0, 0, ..] => self.read_report(bytes)?,
            // The firmware's response, as the guest driver returns it: status, size, padding, then the report.
            [0, 0, 0, 0, 0xA0, 4, 0, 0, ..] => self.read_report(bytes.get(32..).unwrap_or_default())?,
            [3..=15, 0, 2..=3, 0, 0 | 0x81, 0, 0, 0, ..] => {
                let quote = Quote::parse(bytes)?;
                quote.certificates.iter().try_for_each(|der| self.add_certificate(der))?;
                self.set_cpu(CpuEvidence::Tdx(Box::new(quote)))?;
            }
            [0x30, 0x81, _, 0x30, ..] | [0x30, 0x82, _, _, 0x30, ..] | [0x30, 0x83, _, _, _, 0x30, ..] => {
                self.read_der(bytes)?;
            }
            // A host with no certificates gives an empty table.
            _ if is_zero(bytes) => {}
            _ => {
                let Some(entries) = certificate_table::entries(bytes)? else { return Ok(false) };
                for entry in entries {
                    if entry.starts_with(&[0x30]) { self.read_der(entry) } else { self.read_pem(entry) }?;
                }
            }
        }
        Ok(true)
    }

    /// One certificate or CRL, or several end to end.
    pub(super) fn read_der(&mut self, mut bytes: &[u8]) -> Result<(), Fault> {
        let damaged = |_| damaged("certificate or CRL", "it is cut short or is not DER");
        while !is_padding(bytes) {
            let (rest, outer) = Any::from_der(bytes).map_err(damaged)?;
            let (_, signed) = Any::from_der(outer.data).map_err(damaged)?;
            let der = &bytes[..bytes.len() - rest.len()];
            // A certificate's version has a tag of its own, and a CRL's has none.
            match signed.data.first() {
                Some(0xA0) => self.add_certificate(der)?,
                _ => add_issue(&mut self.crls, der, "CRLs")?,
            }
            bytes = rest;
        }
        Ok(())
    }

    fn read_report(&mut self, bytes: &[u8]) -> Result<(), Fault> {
        let mut reader = Reader::new(bytes, "SNP report");
        let report = Report::parse(&mut reader)?;
        if !is_padding(reader.rest()) {
            return Err(reader.damaged(format_args!("it has {} bytes, and a report has {REPORT_BYTES}", bytes.len())));
        }
        self.set_cpu(CpuEvidence::Snp(report))
    }

    fn set_cpu(&mut self, cpu: CpuEvidence) -> Result<(), Fault> {
        set_once(&mut self.cpu, cpu, "reports or quotes")
    }
}
