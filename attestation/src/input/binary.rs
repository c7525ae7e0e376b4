//! Tells binary structures apart by their first bytes.

use std::borrow::Cow;

use x509_parser::asn1_rs::{Any, FromDer};

use super::{CpuEvidence, Evidence, MAX_ISSUES, add_issue, certificate_table, insert, set_once};
use crate::azure::{Envelope, PCR_BANK_BYTES, SIGNATURE_BYTES, TpmQuote};
use crate::bytes::{Reader, damaged, is_padding, is_zero};
use crate::nvidia::GpuReport;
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
            [b'H', b'C', b'L', b'A', _, 0, ..] => {
                let Envelope { snp_report, runtime_claims } = Envelope::parse(bytes)?;
                set_once(&mut self.wrapping.runtime_claims, runtime_claims.into(), "HCL reports")?;
                snp_report.into_iter().try_for_each(|report| self.set_cpu(CpuEvidence::Snp(report)))?;
            }
            _ if bytes.starts_with(TpmQuote::MAGIC) => {
                set_once(&mut self.wrapping.quote, TpmQuote::parse(bytes)?, "TPM quotes")?;
            }
            // A TPMT_SIGNATURE, as tpm2_quote writes it: RSASSA, SHA-256, 256 bytes.
            [0, 0x14, 0, 0x0B, 1, 0, signature @ ..] => return self.read_by_size(signature),
            _ if bytes.starts_with(GpuReport::MAGIC) => {
                let report = Cow::<GpuReport>::Owned(GpuReport::parse(bytes)?);
                insert(&mut self.gpu_reports, report, "GPU reports", MAX_ISSUES)?;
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

    /// A TPM's bare signature and its PCR values have no structure. Only their sizes tell them apart.
    pub(super) fn read_by_size(&mut self, bytes: &[u8]) -> Result<bool, Fault> {
        for (size, place, what) in [
            (PCR_BANK_BYTES, &mut self.wrapping.pcrs, "sets of PCR values"),
            (SIGNATURE_BYTES, &mut self.wrapping.signature, "TPM signatures"),
        ] {
            if let Some((content, b"" | b"\n" | b"\r\n")) = bytes.split_at_checked(size) {
                return set_once(place, content.into(), what).map(|()| true);
            }
        }
        Ok(false)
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
