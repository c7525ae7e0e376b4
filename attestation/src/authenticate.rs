//! The first step: did a trusted root's hardware sign this evidence?

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::azure::VtpmClaims;
use crate::bytes::Hex;
use crate::cache::Cache;
use crate::endorsement::{self, Endorsement};
use crate::input::{CpuEvidence, Evidence};
use crate::nvidia::{self, GpuClaims};
use crate::pki::{Certificate, Crl, Trust};
use crate::snp::{self, SnpClaims};
use crate::tdx::{self, Collateral, Document, QeIdentity, TcbInfo, TdxClaims};
use crate::verdict::{Check, Checklist, Fault, Rejection};
use crate::{Assurance, Fingerprint, InvalidValue, Measurement, Roots, Tee, Timestamp, Wanted};

/// Checks evidence against its vendor's roots. Share one between threads.
///
/// It remembers, in bounded memory, which key signed each certificate, CRL and collateral document that it has seen.
/// Signatures inside the evidence, trust in the root, dates and revocation are judged on every call.
#[derive(Default)]
pub struct Authenticator {
    certificates: Cache<Certificate>,
    crls: Cache<Crl>,
    tcb_infos: Cache<Document<TcbInfo>>,
    qe_identities: Cache<Document<QeIdentity>>,
}

/// Evidence that trusted hardware signed. Whether to accept it is for a [`Policy`](crate::Policy) to say.
#[derive(Clone, Debug)]
pub struct Genuine {
    claims: Claims,
    assurance: Assurance,
    root: Fingerprint,
    checks: Vec<Check>,
}

/// What genuine evidence says.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Claims {
    #[serde(flatten)]
    pub cpu: Option<Cpu>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<HostId>,
    #[serde(flatten)]
    pub vtpm: Option<VtpmClaims>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub gpus: Vec<GpuClaims>,
    /// A GPU's report on its own is also serialised at the top level, as a CPU's is.
    #[serde(flatten)]
    lone_gpu: Option<GpuClaims>,
}

#[derive(Clone, Debug, Serialize)]
#[serde(tag = "tee", rename_all = "lowercase")]
#[non_exhaustive]
pub enum Cpu {
    Snp(Box<SnpClaims>),
    Tdx(Box<TdxClaims>),
}

/// Who signed, as an allow-list names it: `chip:HEX`, `provider:NAME` or `ppid:HEX`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
#[non_exhaustive]
pub enum HostId {
    /// The hardware id in an AMD VCEK.
    Chip(Vec<u8>),
    /// The cloud provider in an AMD VLEK.
    Provider(String),
    /// The platform id in an Intel PCK certificate.
    Ppid(Hex<16>),
}

/// The outcome of one vendor's checks on a CPU's evidence.
pub(crate) struct Platform {
    pub cpu: Cpu,
    pub host: HostId,
    pub root: Fingerprint,
    pub assurance: Assurance,
}

pub(crate) struct Parsed {
    pub certificates: Vec<Arc<Certificate>>,
    pub crls: Vec<Arc<Crl>>,
    pub tcb_infos: Vec<Arc<Document<TcbInfo>>>,
    pub qe_identities: Vec<Arc<Document<QeIdentity>>>,
}

impl Authenticator {
    pub fn new() -> Self {
        Self::default()
    }

    /// Fetches nothing and reads no clock: the same arguments always give the same answer.
    pub fn authenticate(&self, evidence: &Evidence, roots: &Roots, now: Timestamp) -> Result<Genuine, Rejection> {
        let mut checks = Checklist::default();
        match self.run(evidence, roots, now, &mut checks) {
            Ok((claims, root, assurance)) => Ok(Genuine { claims, assurance, root, checks: checks.finish()? }),
            Err(fault) => Err(checks.reject(fault)),
        }
    }

    /// What the vendor's service could add to `evidence` at `now`. Simulated evidence wants nothing.
    ///
    /// A bare version 2 SNP report does not name its product. It wants a VCEK of each candidate, of which one exists;
    /// ask again once that is added.
    pub fn wanted(&self, evidence: &Evidence, now: Timestamp) -> Result<Vec<Wanted>, Rejection> {
        let parsed = self.parse(evidence).map_err(Rejection::unreadable)?;

        let trust = Trust { certificates: &parsed.certificates, roots: &Roots::vendors(), now };
        Ok(match &evidence.cpu {
            Some(CpuEvidence::Snp(report)) => snp::wanted(report, trust, &parsed.crls),
            Some(CpuEvidence::Tdx(quote)) => {
                let pck = self.pck(quote).map_err(Rejection::unreadable)?;
                tdx::wanted(&pck, trust, &parsed.collateral())
            }
            None => Vec::new(),
        })
    }

    /// Checks that `answer` is `wanted`, signed under its vendor's root. `issuers` lends certificates for that.
    pub fn endorse(&self, wanted: &Wanted, answer: &[Vec<u8>], issuers: &Evidence) -> Result<Endorsement, Rejection> {
        let answer = Evidence::from_parts(answer)?;
        let parsed = self.parse(&answer).map_err(Rejection::unreadable)?;
        // A damaged certificate among the issuers is their owner's problem, and must not hide a good one.
        let lent = issuers.certificates.iter().filter_map(|der| self.certificates.get(der, Certificate::parse).ok());
        let certificates: Vec<_> = parsed.certificates.iter().cloned().chain(lent).collect();
        let (validity, mut parts) = endorsement::find(wanted, &parsed, &certificates).map_err(Rejection::unreadable)?;
        parts.extend(answer.collateral_parts());
        Ok(Endorsement { parts, validity, substance: endorsement::substance(&parsed) })
    }

    fn run(
        &self,
        evidence: &Evidence,
        roots: &Roots,
        now: Timestamp,
        checks: &mut Checklist,
    ) -> Result<(Claims, Fingerprint, Assurance), Fault> {
        let parsed = self.parse(evidence)?;
        let trust = Trust { certificates: &parsed.certificates, roots, now };
        let platform = match &evidence.cpu {
            Some(CpuEvidence::Snp(report)) => Some(snp::authenticate(report, trust, &parsed.crls, checks)?),
            Some(CpuEvidence::Tdx(quote)) => {
                let (pck, log) = (self.pck(quote)?, evidence.event_log.as_ref());
                Some(tdx::authenticate((quote, &pck), log, trust, &parsed.collateral(), checks)?)
            }
            None => None,
        };
        let vtpm = evidence.wrapping.authenticate(platform.as_ref().map(|it| it.cpu.report_data()), checks)?;
        let devices = nvidia::authenticate(&evidence.gpu_reports, &evidence.manifests, trust, checks)?;

        let mut used = platform.iter().map(|platform| (platform.root, platform.assurance)).chain(devices.roots);
        let (root, assurance) = used.next().ok_or_else(crate::input::nothing_to_verify)?;
        let assurance = used.fold(assurance, |weakest, (_, other)| weakest.min(other));
        let (cpu, host) = platform.map(|platform| (platform.cpu, platform.host)).unzip();
        let lone_gpu = if let (None, [gpu]) = (&cpu, &devices.claims[..]) { Some(gpu.clone()) } else { None };
        Ok((Claims { cpu, host, vtpm, gpus: devices.claims, lone_gpu }, root, assurance))
    }

    fn parse(&self, evidence: &Evidence) -> Result<Parsed, Fault> {
        Ok(Parsed {
            certificates: self.certificates.get_all(&evidence.certificates, Certificate::parse)?,
            crls: self.crls.get_all(&evidence.crls, Crl::parse)?,
            tcb_infos: self.tcb_infos.get_all(&evidence.tcb_infos, TcbInfo::parse)?,
            qe_identities: self.qe_identities.get_all(&evidence.qe_identities, QeIdentity::parse)?,
        })
    }

    fn pck(&self, quote: &tdx::Quote) -> Result<Arc<Certificate>, Fault> {
        self.certificates.get(&quote.certificates[0], Certificate::parse)
    }
}

impl fmt::Debug for Authenticator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Authenticator").finish_non_exhaustive()
    }
}

impl Parsed {
    fn collateral(&self) -> Collateral<'_> {
        Collateral { crls: &self.crls, tcb_infos: &self.tcb_infos, qe_identities: &self.qe_identities }
    }
}

impl Cpu {
    fn report_data(&self) -> &[u8; 64] {
        match self {
            Self::Snp(snp) => &snp.report_data,
            Self::Tdx(tdx) => &tdx.body.report_data,
        }
    }
}

impl Genuine {
    pub fn claims(&self) -> &Claims {
        &self.claims
    }

    /// Simulated if any part of the evidence is.
    pub fn assurance(&self) -> Assurance {
        self.assurance
    }

    /// The root that verified the CPU's evidence, or without any the first GPU's.
    pub fn root(&self) -> Fingerprint {
        self.root
    }

    pub fn checks(&self) -> &[Check] {
        &self.checks
    }

    /// `None`, like the three methods below, only for a GPU's evidence on its own.
    pub fn measurement(&self) -> Option<Measurement> {
        self.claims.cpu.as_ref().map(|cpu| match cpu {
            Cpu::Snp(snp) => Measurement::Snp(*snp.measurement),
            Cpu::Tdx(tdx) => tdx.body.measurement(),
        })
    }

    pub fn tee(&self) -> Option<Tee> {
        self.measurement().map(|measurement| measurement.tee())
    }

    pub fn report_data(&self) -> Option<&[u8; 64]> {
        self.claims.cpu.as_ref().map(Cpu::report_data)
    }

    pub fn host(&self) -> Option<&HostId> {
        self.claims.host.as_ref()
    }
}

impl fmt::Display for HostId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Chip(id) => write!(f, "chip:{}", hex::encode(id)),
            Self::Provider(name) => write!(f, "provider:{name}"),
            Self::Ppid(id) => write!(f, "ppid:{id}"),
        }
    }
}

impl FromStr for HostId {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        match text.trim().split_once(':') {
            Some(("chip", id)) => hex::decode(id).ok().filter(|id| matches!(id.len(), 8 | 64)).map(Self::Chip),
            Some(("provider", name)) if !name.is_empty() => Some(Self::Provider(name.into())),
            Some(("ppid", id)) => id.parse().ok().map(Self::Ppid),
            _ => None,
        }
        .ok_or(InvalidValue("a host is `chip:HEX`, `provider:NAME` or `ppid:HEX`, as `cloister verify` prints it"))
    }
}

impl From<HostId> for String {
    fn from(host: HostId) -> Self {
        host.to_string()
    }
}

impl TryFrom<String> for HostId {
    type Error = InvalidValue;

    fn try_from(text: String) -> Result<Self, InvalidValue> {
        text.parse()
    }
}
