//! Reports of NVIDIA GPUs and NVSwitches, and the signed manifests of their firmware.

mod canonical;
mod manifest;
mod report;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use serde::Serialize;

pub(crate) use self::manifest::Manifest;
pub(crate) use self::report::GpuReport;
use crate::bytes::{Hex, sha256, sha384};
use crate::pki::{Certificate, Chain, Scheme, Trust, verifies};
use crate::roots::{Assurance, Authority, Fingerprint};
use crate::verdict::{Checklist, Fault, Reason, require};

/// 2.23.133.5.4.1, the TCG DICE extension in which a device's certificate names the firmware that holds its key.
pub(crate) const DICE_ARC: &[u8] = &[0x67, 0x81, 5, 5, 4, 1];
/// The identifier of SHA-384 and the header of a 48-byte OCTET STRING, which start a firmware id in that extension.
pub(crate) const FWID_PREFIX: &[u8] = &[6, 9, 0x60, 0x86, 0x48, 1, 0x65, 3, 4, 2, 2, 4, 48];

/// What a genuine GPU or NVSwitch report says.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct GpuClaims {
    /// The chip, such as `GH100`.
    pub device: String,
    /// The SHA-256 of this one device's permanent public key.
    pub device_id: Hex<32>,
    pub nonce: Hex<32>,
    /// A switch has no driver.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub driver_version: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vbios_version: Option<String>,
    pub measurement_blocks: usize,
    pub measurement_record_sha384: Hex<48>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vbios_rim: Option<ManifestMatch>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub driver_rim: Option<ManifestMatch>,
}

/// How a report compares with NVIDIA's manifest for its version.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ManifestMatch {
    pub active: usize,
    pub mismatched_indexes: Vec<u8>,
}

pub(crate) struct Devices {
    pub claims: Vec<GpuClaims>,
    /// Of every chain that was used.
    pub roots: Vec<(Fingerprint, Assurance)>,
}

pub(crate) fn authenticate(
    reports: &[GpuReport],
    manifests: &[Manifest],
    trust: Trust<'_>,
    checks: &mut Checklist,
) -> Result<Devices, Fault> {
    let mut devices = Devices { claims: Vec::new(), roots: Vec::new() };
    for report in reports {
        let leaf = checks.obtain("gpu_report_signature", signer(report, trust))?;
        let chain = checks.obtain("gpu_certificate_chain", device_chain(leaf, trust))?;
        if let Some(fwid) = &report.firmware_id {
            checks.require("gpu_firmware_id", firmware_id(fwid, leaf))?;
        }
        let claims = claims(report, &chain, manifests);
        require!(
            devices.claims.iter().all(|other| other.device_id != claims.device_id),
            AmbiguousEvidence,
            "there are two different reports of one GPU; give one report for each device"
        );
        devices.claims.push(claims);
        devices.roots.push((chain.root.fingerprint, chain.assurance));
    }
    for manifest in manifests {
        let chain = checks.obtain("gpu_manifest", signed_manifest(manifest, reports, trust))?;
        devices.roots.push((chain.root.fingerprint, chain.assurance));
    }
    if !reports.is_empty() {
        checks
            .skip("gpu_revocation", "NVIDIA revokes by OCSP, which was not asked, so its certificates may be revoked");
        checks.skip("gpu_attachment", "a GPU's report names no VM, so the GPU may be in another machine");
    }
    Ok(devices)
}

fn dice(certificate: &Certificate) -> Option<&[u8]> {
    certificate.extension(DICE_ARC, &[]).or_else(|| certificate.extension(DICE_ARC, &[1]))
}

/// A report does not name its device, so only the signature pairs it with a certificate.
fn signer<'a>(report: &GpuReport, trust: Trust<'a>) -> Result<(&'a Certificate, String), Fault> {
    let leaves = || trust.certificates.iter().map(Arc::as_ref).filter(|it| it.ca_depth.is_none() && dice(it).is_some());
    require!(
        leaves().next().is_some(),
        MissingCertificate,
        "the GPU's certificate chain is missing; add the one that its driver gives with the report"
    );
    let leaf = leaves().find(|leaf| verifies(Scheme::P384Fixed, &leaf.key, &report.signed_bytes, &report.signature));
    let leaf = leaf.ok_or_else(|| {
        Reason::BadReportSignature.because(
            "no GPU whose certificate was given signed this report: it was changed, or the chain is another GPU's; get \
             both again",
        )
    })?;
    Ok((leaf, format!("\"{}\" signed the request, with its nonce, and the measurements", leaf.name)))
}

fn device_chain<'a>(leaf: &'a Certificate, trust: Trust<'a>) -> Result<(Chain<'a>, String), Fault> {
    let chain = trust.chain(leaf, Authority::NvidiaDevice)?;
    let detail = chain.describe();
    Ok((chain, detail))
}

fn firmware_id(reported: &[u8], leaf: &Certificate) -> Result<String, Fault> {
    let mut windows = dice(leaf).unwrap_or_default().windows(FWID_PREFIX.len() + 48);
    require!(
        windows.find_map(|window| window.strip_prefix(FWID_PREFIX)) == Some(reported),
        TcbMismatch,
        "the GPU's report names other firmware than its key was certified for; do not trust this GPU"
    );
    Ok("the key is certified for the firmware that the report names".into())
}

fn claims(report: &GpuReport, chain: &Chain<'_>, manifests: &[Manifest]) -> GpuClaims {
    // Boards differ within one version, so the closest of its manifests counts.
    let compare = |version: &Option<String>| {
        let matches = manifests.iter().filter(|it| it.describes(version)).map(|manifest| manifest.compare(report));
        matches.min_by_key(|found| found.mismatched_indexes.len())
    };
    GpuClaims {
        device: chain.path[0].name.split(' ').next().unwrap_or_default().into(),
        // The leaf's key changes with the firmware. Its issuer's is the boot ROM's.
        device_id: Hex(sha256(&chain.path[1].key)),
        nonce: report.nonce,
        driver_version: report.driver_version.clone(),
        vbios_version: report.vbios_version.clone(),
        measurement_blocks: report.measurements.len(),
        measurement_record_sha384: Hex(sha384(&report.record)),
        vbios_rim: compare(&report.vbios_version),
        driver_rim: compare(&report.driver_version),
    }
}

fn signed_manifest<'a>(
    manifest: &Manifest,
    reports: &[GpuReport],
    trust: Trust<'a>,
) -> Result<(Chain<'a>, String), Fault> {
    let version = &manifest.version;
    let signer = trust.certificates.iter().find(|it| it.der == manifest.signer && manifest.is_signed_by(&it.key));
    let signer = signer.ok_or_else(|| {
        Reason::BadCollateralSignature.because(format!(
            "the manifest for {version} is not as it was signed; get it again, and do not reformat it"
        ))
    })?;
    let chain = trust.chain(signer, Authority::NvidiaManifest)?;
    require!(
        reports.iter().any(|it| manifest.describes(&it.vbios_version) || manifest.describes(&it.driver_version)),
        CollateralMismatch,
        "the manifest is for version {version}, which no GPU here runs; give those for the reported versions"
    );
    let detail = format!("the manifest for {version} is signed by {}", chain.describe());
    Ok((chain, detail))
}
