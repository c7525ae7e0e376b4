//! What the GPUs and switches in a collection must be like.

use serde::{Deserialize, Serialize};

use super::pinned;
use crate::bytes::Hex;
use crate::nvidia::GpuClaims;
use crate::verdict::{Checklist, Fault, require};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct GpuPolicy {
    min_count: usize,
    require_manifests: bool,
    devices: Option<Vec<String>>,
    device_ids: Option<Vec<Hex<32>>>,
}

impl Default for GpuPolicy {
    fn default() -> Self {
        Self { min_count: 0, require_manifests: true, devices: None, device_ids: None }
    }
}

impl GpuPolicy {
    pub fn require(&mut self, count: usize) {
        self.min_count = self.min_count.max(count);
    }

    pub fn for_any_devices(&self) -> Self {
        Self { min_count: 0, device_ids: None, ..self.clone() }
    }

    /// `challenge` is what the whole collection must answer, if anything is known of it.
    pub fn apply(&self, devices: &[GpuClaims], challenge: Option<&[u8; 64]>, checks: &mut Checklist) {
        if self.min_count > 0 {
            checks.note("gpu_count", self.count(devices));
        }
        for device in devices {
            if let Some(challenge) = challenge {
                checks.note("gpu_nonce", nonce(device, challenge));
            }
            match self.measurements(device).transpose() {
                Some(outcome) => checks.note("gpu_measurements", outcome),
                None => checks.skip("gpu_measurements", "a manifest is missing, so the GPU may run other firmware"),
            }
            pinned("devices", &device.device, &self.devices, checks);
            pinned("device_ids", &device.device_id, &self.device_ids, checks);
        }
    }

    fn count(&self, devices: &[GpuClaims]) -> Result<String, Fault> {
        let (gpus, least) = (devices.iter().filter(|device| device.driver_version.is_some()).count(), self.min_count);
        require!(
            gpus >= least,
            GpuRequired,
            "the policy needs reports of {least} GPUs, and there are {gpus}; add them, or use an image that collects them"
        );
        Ok(format!("{gpus} different GPUs reported"))
    }

    /// `None` if a manifest is missing and the policy accepts that.
    fn measurements(&self, gpu: &GpuClaims) -> Result<Option<String>, Fault> {
        let (device, mut complete) = (&gpu.device, true);
        let vbios = Some(("VBIOS", gpu.vbios_version.as_deref().unwrap_or("of unknown version"), &gpu.vbios_rim));
        let driver = gpu.driver_version.as_deref().map(|version| ("driver", version, &gpu.driver_rim));
        for (part, version, found) in vbios.into_iter().chain(driver) {
            let differing = found.as_ref().map_or(&[][..], |found| &found.mismatched_indexes);
            require!(
                differing.is_empty(),
                GpuMeasurementMismatch,
                "the {device} differs from the manifest for {part} {version} at indexes {differing:?}; check that the \
                 manifest is this board's, or do not trust the GPU"
            );
            require!(
                found.is_some() || !self.require_manifests,
                CollateralRequired,
                "there is no manifest for the {device}'s {part} {version}; add it from NVIDIA's RIM service"
            );
            complete &= found.is_some();
        }
        Ok(complete.then(|| format!("the {device}'s measurements are those in NVIDIA's manifests")))
    }
}

fn nonce(gpu: &GpuClaims, challenge: &[u8; 64]) -> Result<String, Fault> {
    require!(
        challenge.starts_with(&*gpu.nonce),
        ReportDataMismatch,
        "the {}'s nonce is not the first 32 bytes of the report data, so its report may be replayed; ask for a new one",
        gpu.device
    );
    Ok(format!("the {}'s report was made for the same challenge", gpu.device))
}
