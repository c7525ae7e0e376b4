//! Evidence as people and hosts hold it: any parts, in any order and any common encoding, told by content.

mod binary;
mod certificate_table;
mod json;
pub(crate) mod pem;
pub(crate) mod settings;
#[cfg(test)]
mod tests;
pub(crate) mod text;

use std::borrow::{Borrow, Cow};

use crate::azure::Wrapping;
use crate::nvidia::{GpuReport, Manifest};
use crate::snp::Report;
use crate::tdx::{EventLog, Quote};
use crate::verdict::{Fault, Reason, Rejection, require};
use crate::{Measurement, Tee};

/// The most bytes in all parts together. The largest real part is an event log padded to 256 KiB.
pub const MAX_EVIDENCE_BYTES: usize = 4 << 20;
/// The most parts. A server with eight GPUs and four switches has about forty.
pub const MAX_PARTS: usize = 128;
/// The most distinct certificates, and the most GPU reports or issues of each kind of collateral.
const MAX_CERTIFICATES: usize = 64;
const MAX_ISSUES: usize = 16;
const MAX_CERTIFICATE_BYTES: usize = 16 << 10;
const MAX_ISSUE_BYTES: usize = 512 << 10;
/// How often one encoding may wrap another, as in a JSON list of base64 of PEM.
const MAX_NESTING: usize = 3;

/// Well formed, but nothing in it is trusted yet.
#[derive(Clone, Debug, Default)]
pub struct Evidence {
    pub(crate) cpu: Option<CpuEvidence>,
    pub(crate) event_log: Option<EventLog>,
    pub(crate) wrapping: Wrapping,
    // These lists are sorted and free of copies, so that the order of the parts cannot change a verdict.
    pub(crate) certificates: Vec<Vec<u8>>,
    pub(crate) crls: Vec<Vec<u8>>,
    /// Each is a signature followed by the JSON that it covers.
    pub(crate) tcb_infos: Vec<Vec<u8>>,
    pub(crate) qe_identities: Vec<Vec<u8>>,
    pub(crate) gpu_reports: Vec<GpuReport>,
    pub(crate) manifests: Vec<Manifest>,
    parts: usize,
    bytes: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum CpuEvidence {
    Snp(Report),
    Tdx(Box<Quote>),
}

impl Evidence {
    /// Reads a report or quote and whatever supports it: certificates, a certificate table, CRLs, collateral, a log.
    pub fn from_parts(parts: &[impl AsRef<[u8]>]) -> Result<Self, Rejection> {
        let mut evidence = Self::default();
        parts.iter().try_for_each(|part| evidence.add(part.as_ref()))?;
        Ok(evidence)
    }

    /// Reads one more part. After [`Reason::UnrecognisedInput`] the evidence is still good to use.
    pub fn add(&mut self, part: &[u8]) -> Result<(), Rejection> {
        self.count(part).and_then(|()| self.read(part, 0)).map_err(Rejection::unreadable)
    }

    /// What the CPU's evidence says that it runs, before anything has been verified.
    pub fn alleged_measurement(&self) -> Option<Measurement> {
        self.cpu.as_ref().map(|cpu| match cpu {
            CpuEvidence::Snp(report) => Measurement::Snp(report.measurement()),
            CpuEvidence::Tdx(quote) => quote.body.measurement(),
        })
    }

    /// The kind of CPU evidence, as it describes itself.
    pub fn tee(&self) -> Option<Tee> {
        self.cpu.as_ref().map(|cpu| match cpu {
            CpuEvidence::Snp(_) => Tee::Snp,
            CpuEvidence::Tdx(_) => Tee::Tdx,
        })
    }

    /// The same report, with the certificates and collateral of `other` in place of its own.
    #[must_use]
    pub fn supported_as(self, other: &Self) -> Self {
        let Self { certificates, crls, tcb_infos, qe_identities, .. } = other.clone();
        Self { certificates, crls, tcb_infos, qe_identities, ..self }
    }

    /// Whether there is anything to verify: a CPU's or a GPU's report, or a paravisor's.
    pub fn has_report(&self) -> bool {
        self.cpu.is_some() || !self.gpu_reports.is_empty() || self.wrapping.runtime_claims.is_some()
    }

    /// The same evidence without the CRLs and documents that its vendor reissues.
    #[must_use]
    pub fn without_collateral(self) -> Self {
        Self { crls: Vec::new(), tcb_infos: Vec::new(), qe_identities: Vec::new(), ..self }
    }

    fn count(&mut self, part: &[u8]) -> Result<(), Fault> {
        self.parts += 1;
        self.bytes = self.bytes.saturating_add(part.len());
        require!(
            self.parts <= MAX_PARTS && self.bytes <= MAX_EVIDENCE_BYTES,
            LimitExceeded,
            "evidence may have at most {MAX_PARTS} parts and {} MiB; give one VM's evidence at a time",
            MAX_EVIDENCE_BYTES >> 20
        );
        Ok(())
    }

    fn read(&mut self, bytes: &[u8], depth: usize) -> Result<(), Fault> {
        require!(depth <= MAX_NESTING, LimitExceeded, "the input is encoded more than {MAX_NESTING} times over");
        if self.read_binary(bytes)? {
            return Ok(());
        }
        let text = text::decode(bytes);
        if !text.as_ref().is_some_and(|text| text.is_ascii()) && self.read_by_size(bytes)? {
            return Ok(());
        }
        let text = text.ok_or_else(unrecognised)?;
        match text.trim_start().as_bytes().first() {
            Some(b'{' | b'[') => self.read_json(&text, depth),
            Some(b'<') if text.contains("SoftwareIdentity") => self.read_manifest(text.trim_start()),
            // Collateral with other text before it. The chains inside would otherwise pass for damaged PEM.
            _ if text.contains("_issuer_chain\"") => self.read_json(&text, depth),
            _ if text.contains("-----BEGIN") => self.read_pem(text.as_bytes()),
            _ => self.read(&text::unwrap(&text)?.ok_or_else(unrecognised)?, depth + 1),
        }
    }

    fn read_pem(&mut self, text: &[u8]) -> Result<(), Fault> {
        pem::decode(text)?.iter().try_for_each(|der| self.read_der(der))
    }

    fn read_manifest(&mut self, xml: &str) -> Result<(), Fault> {
        let manifest = Manifest::parse(xml)?;
        manifest.issuers.iter().chain([&manifest.signer]).try_for_each(|der| self.add_certificate(der))?;
        insert::<Manifest>(&mut self.manifests, Cow::Owned(manifest), "GPU manifests", MAX_ISSUES)
    }

    fn add_certificate(&mut self, der: &[u8]) -> Result<(), Fault> {
        check_size(der, "certificates", MAX_CERTIFICATE_BYTES)?;
        insert(&mut self.certificates, Cow::Borrowed(der), "certificates", MAX_CERTIFICATES)
    }
}

fn add_issue(issues: &mut Vec<Vec<u8>>, bytes: &[u8], what: &str) -> Result<(), Fault> {
    check_size(bytes, what, MAX_ISSUE_BYTES)?;
    insert(issues, Cow::Borrowed(bytes), what, MAX_ISSUES)
}

fn check_size(bytes: &[u8], what: &str, most: usize) -> Result<(), Fault> {
    require!(bytes.len() <= most, LimitExceeded, "{what} may have at most {} KiB each; check the file", most >> 10);
    Ok(())
}

fn insert<T: ToOwned + Ord + ?Sized>(
    set: &mut Vec<T::Owned>,
    member: Cow<'_, T>,
    what: &str,
    most: usize,
) -> Result<(), Fault> {
    if let Err(place) = set.binary_search_by(|held| held.borrow().cmp(&*member)) {
        require!(set.len() < most, LimitExceeded, "evidence may have at most {most} {what}; give only those it needs");
        set.insert(place, member.into_owned());
    }
    Ok(())
}

/// Fills a place that evidence has only one of. The same thing twice is harmless.
fn set_once<T: PartialEq>(place: &mut Option<T>, value: T, what: &str) -> Result<(), Fault> {
    require!(
        place.as_ref().is_none_or(|held| *held == value),
        AmbiguousEvidence,
        "there are two different {what}; give one VM's evidence at a time"
    );
    *place = Some(value);
    Ok(())
}

fn unrecognised() -> Fault {
    Reason::UnrecognisedInput.because(
        "this is not a report, quote, certificate, CRL, collateral or event log, in binary, hex, base64, PEM or JSON; \
         check that it is the right file, and was copied whole and not as text",
    )
}

pub(crate) fn nothing_to_verify() -> Fault {
    Reason::IncompleteEvidence.because("there is no SNP report, TDX quote or GPU report among the parts; add one")
}
