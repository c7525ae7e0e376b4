//! The second step: do we accept this genuine evidence?

mod gpu;
mod snp;
mod tdx;
#[cfg(test)]
mod tests;
mod vtpm;

use serde::{Deserialize, Deserializer, Serialize};

use self::gpu::GpuPolicy;
use self::snp::SnpPolicy;
use self::tdx::TdxPolicy;
use self::vtpm::VtpmPolicy;
use crate::authenticate::{Cpu, Genuine, HostId};
use crate::verdict::{Check, Checklist, Fault, Reason, Rejection, require};
use crate::{Assurance, Fingerprint, InvalidSettings, Measurement, parse_settings};

const VERSION: u32 = 1;
/// Room for an allow-list of some 25,000 hosts.
pub const MAX_POLICY_BYTES: usize = 4 << 20;

/// What a platform must be like to be accepted. `docs/appraisal.md` lists the keys.
///
/// A key that a file leaves out has the strict default. The serialised form spells out every value, the TCB floors
/// included, so a stored policy gives the same verdicts after the defaults have moved.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    version: Version,
    allow_debug: bool,
    measurements: Option<Vec<Measurement>>,
    hosts: Option<Vec<HostId>>,
    snp: SnpPolicy,
    tdx: TdxPolicy,
    vtpm: VtpmPolicy,
    gpu: GpuPolicy,
}

/// What the verifier knows of this one VM before it sees the evidence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Expected {
    /// Binds a fresh challenge and the channel, so that the evidence cannot be replayed or relayed.
    pub report_data: [u8; 64],
    pub measurement: Measurement,
}

/// Genuine evidence of the expected VM on an acceptable platform. Only [`Policy::appraise`] makes one.
#[derive(Clone, Debug)]
pub struct Accepted {
    measurement: Measurement,
    host: HostId,
    assurance: Assurance,
    root: Fingerprint,
    checks: Vec<Check>,
}

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum PolicyError {
    #[error("the appraisal policy is larger than {} MiB; check that it is the right file", MAX_POLICY_BYTES >> 20)]
    TooLarge,
    #[error("the appraisal policy is not valid: {0}")]
    Invalid(InvalidSettings),
}

impl Policy {
    /// Reads a TOML file as an editor saved it. An unknown key is an error that gives its line.
    pub fn from_toml(source: impl AsRef<[u8]>) -> Result<Self, PolicyError> {
        if source.as_ref().len() > MAX_POLICY_BYTES {
            return Err(PolicyError::TooLarge);
        }
        parse_settings(source.as_ref()).map_err(PolicyError::Invalid)
    }

    /// A file that gives the same policy, with every default spelled out.
    pub fn to_toml(&self) -> String {
        toml::to_string(self).expect("whatever a policy holds has a TOML form")
    }

    /// Raises the number of different GPUs whose evidence must come with the CPU's. It is never lowered.
    pub fn require_gpus(&mut self, count: usize) {
        self.gpu.require(count);
    }

    /// The same demands of a platform, for someone else's VM: our own images, machines and GPUs say nothing of it.
    #[must_use]
    pub fn for_peer(&self, hosts: Option<Vec<HostId>>) -> Self {
        Self { measurements: None, hosts, gpu: self.gpu.for_any_devices(), ..self.clone() }
    }

    /// The same, but for whatever would accept a VM whose memory someone else can read or export.
    #[must_use]
    pub fn for_private_memory(&self) -> Self {
        let (snp, tdx, vtpm) = (self.snp.for_private_memory(), self.tdx.for_private_memory(), VtpmPolicy::default());
        Self { allow_debug: false, snp, tdx, vtpm, ..self.clone() }
    }

    /// Judges a VM that is about to be trusted.
    pub fn appraise(&self, genuine: &Genuine, expected: &Expected) -> Result<Accepted, Rejection> {
        let checks = self.review(genuine, Some(&expected.report_data), Some(&expected.measurement))?;
        let host = genuine.host().ok_or_else(|| Rejection::unreadable(no_cpu()))?.clone();
        Ok(Accepted {
            measurement: expected.measurement,
            host,
            assurance: genuine.assurance(),
            root: genuine.root(),
            checks,
        })
    }

    /// Judges recorded evidence for a reader, who may not know what to expect. Whatever is left out is reported as
    /// not checked, which is why this gives no [`Accepted`].
    pub fn review(
        &self,
        genuine: &Genuine,
        report_data: Option<&[u8; 64]>,
        measurement: Option<&Measurement>,
    ) -> Result<Vec<Check>, Rejection> {
        let mut checks = Checklist::default();
        match &genuine.claims().cpu {
            Some(Cpu::Snp(snp)) => self.debug(snp.debug, &mut checks),
            Some(Cpu::Tdx(tdx)) => self.debug(tdx.body.debug, &mut checks),
            None => {}
        }
        self.measurement(genuine.measurement(), measurement, &mut checks);
        let claims = genuine.claims();
        let answered = match &claims.vtpm {
            Some(vtpm) => vtpm.challenge(),
            None => genuine.report_data().copied(),
        };
        match report_data {
            // A GPU on its own answers with its nonce, which its own policy compares.
            Some(_) if claims.cpu.is_none() => {}
            Some(expected) => checks.note("report_data", bound(answered.as_ref(), expected)),
            None => checks.skip("report_data", "no report data was expected, so the evidence may be old or relayed"),
        }
        match &claims.cpu {
            Some(Cpu::Snp(claims)) => self.snp.apply(claims, &mut checks),
            Some(Cpu::Tdx(claims)) => self.tdx.apply(claims, &mut checks),
            None => {}
        }
        self.vtpm.apply(claims.vtpm.as_ref(), &mut checks);
        self.gpu.apply(&claims.gpus, report_data.or(answered.as_ref()), &mut checks);
        match &self.hosts {
            Some(hosts) => checks.note("host", listed_host(genuine.host(), hosts)),
            None => checks.skip("host", "no hosts are listed, so the chip may be one in an attacker's hands"),
        }
        checks.finish()
    }

    fn debug(&self, enabled: bool, checks: &mut Checklist) {
        match (enabled, self.allow_debug) {
            (false, _) => checks.note("debug", Ok("debugging is off, so the host cannot read the VM's memory".into())),
            (true, true) => checks.skip("debug", "the policy allows this debug guest, whose memory its host can read"),
            (true, false) => checks.note(
                "debug",
                Err(Reason::DebugEnabled
                    .because("this is a debug guest, whose memory its host can read; launch it with debugging off")),
            ),
        }
    }

    fn measurement(&self, reported: Option<Measurement>, expected: Option<&Measurement>, checks: &mut Checklist) {
        let lists = [expected.map(std::slice::from_ref), self.measurements.as_deref()];
        if lists == [None, None] {
            return checks.skip("measurement", "no measurement was expected, so the VM may run any software");
        }
        let pins = matching_pins(reported, lists.into_iter().flatten());
        let Ok(pins) = checks.obtain("measurement", pins) else { return };
        let unpinned = |index: &usize| {
            pins.iter().all(|pin| matches!(pin, Measurement::Tdx { rtmrs, .. } if rtmrs[*index].is_none()))
        };
        let unpinned: Vec<_> = (0..4).filter(unpinned).map(|index| format!("RTMR{index}")).collect();
        if !unpinned.is_empty() {
            let unpinned = unpinned.join(", ");
            checks.skip("registers", format!("no value is pinned for {unpinned}, so anything may be measured there"));
        }
    }
}

impl Accepted {
    /// The registers that were compared, as the caller expected them.
    pub fn measurement(&self) -> Measurement {
        self.measurement
    }

    pub fn host(&self) -> &HostId {
        &self.host
    }

    pub fn assurance(&self) -> Assurance {
        self.assurance
    }

    pub fn root(&self) -> Fingerprint {
        self.root
    }

    /// The policy's checks. Those of authenticity are in [`Genuine::checks`].
    pub fn checks(&self) -> &[Check] {
        &self.checks
    }
}

/// From each list, the entry that admits what was reported.
fn matching_pins<'a>(
    reported: Option<Measurement>,
    lists: impl Iterator<Item = &'a [Measurement]>,
) -> Result<(Vec<&'a Measurement>, String), Fault> {
    let reported = reported.ok_or_else(no_cpu)?;
    let find = |list: &'a [Measurement]| {
        list.iter().find(|pin| pin.admits(&reported)).ok_or_else(|| {
            let wanted = if let [only] = list { only.to_string() } else { format!("any of the {} listed", list.len()) };
            Reason::MeasurementMismatch.because(format!(
                "the VM does not run the expected image: its measurement is {reported}, not {wanted}; check that both \
                 sides have the same image and VM shape"
            ))
        })
    };
    Ok((lists.map(find).collect::<Result<_, _>>()?, "the VM was launched with the expected image".into()))
}

fn bound(answered: Option<&[u8; 64]>, expected: &[u8; 64]) -> Result<String, Fault> {
    require!(
        answered == Some(expected),
        ReportDataMismatch,
        "the evidence was made for another challenge or channel, so it may be replayed or relayed; ask for new evidence"
    );
    Ok("the evidence was made for this challenge".into())
}

fn listed_host(host: Option<&HostId>, hosts: &[HostId]) -> Result<String, Fault> {
    let host = host.ok_or_else(no_cpu)?;
    require!(hosts.contains(host), HostNotAllowed, "the host {host} is not listed; if you trust it, add it to `hosts`");
    Ok(format!("the host {host} is listed"))
}

fn no_cpu() -> Fault {
    Reason::CpuRequired.because("a GPU's report says nothing of the VM; add the VM's SNP report or TDX quote")
}

/// Checks a launch value that the policy may pin to a list.
fn pinned<T: PartialEq + std::fmt::Display>(
    key: &'static str,
    value: &T,
    list: &Option<Vec<T>>,
    checks: &mut Checklist,
) {
    if let Some(list) = list {
        let refusal = || Reason::ConfigurationMismatch.because(format!("{value} is not listed under `{key}`"));
        checks.note(key, list.contains(value).then(|| format!("{value} is listed")).ok_or_else(refusal));
    }
}

/// A stored policy is JSON, which [`parse_settings`] never sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
struct Version(u32);

impl Default for Version {
    fn default() -> Self {
        Self(VERSION)
    }
}

impl<'de> Deserialize<'de> for Version {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match u32::deserialize(deserializer)? {
            VERSION => Ok(Self(VERSION)),
            other => Err(serde::de::Error::custom(InvalidSettings::OtherVersion(other.to_string()))),
        }
    }
}
