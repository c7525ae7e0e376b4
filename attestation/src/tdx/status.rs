//! Places the quoting enclave, the platform and the TDX module among Intel's TCB levels.

use serde::Serialize;

use super::TcbStatus::{self, *};
use super::documents::{Component, IsvSvn, Level, Module, PlatformSvns};
use super::pck::Pck;
use super::quote::QeReport;
use super::{Document, INTEL_QE_SIGNER, QeIdentity, Quote, SIMULATED_QE_SIGNER, TcbInfo, TdBody};
use crate::roots::Assurance;
use crate::time::Validity;
use crate::verdict::{Checklist, Fault, Reason, require};

const TD_QE_PRODUCT: u16 = 2;
const DEBUG_ENCLAVE: u8 = 0x02;
const OTHER_ENCLAVE: &str =
    "the enclave that made the quote is not Intel's production quoting enclave; do not trust this host";

/// A platform's standing. It belongs to the quote and the collateral together.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TdxTcb {
    pub tcb_status: TcbStatus,
    pub advisory_ids: Vec<String>,
    pub platform_status: TcbStatus,
    /// Modules of major version 0 have no levels of their own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub module_status: Option<TcbStatus>,
    pub qe_status: TcbStatus,
    /// The TCB info's. The QE identity is issued on its own, and may be of another evaluation.
    pub tcb_evaluation_data_number: u32,
    pub qe_evaluation_data_number: u32,
    pub collateral_valid: Validity,
}

pub(super) fn evaluate(
    quote: &Quote,
    pck: &Pck,
    (info, identity): (&Document<TcbInfo>, &Document<QeIdentity>),
    collateral_valid: Validity,
    checks: &mut Checklist,
) -> Result<TdxTcb, Fault> {
    let tcb_evaluation_data_number = info.evaluation_number;
    let (body, info) = (&quote.body, &info.content);
    let qe = checks.obtain("qe_identity", qe_level(&quote.qe_report, &identity.content))?;
    let platform = checks.obtain("platform_tcb", platform_level(body, pck, info))?;
    let module = checks.obtain("tdx_module", module_level(body, info))?;
    let module_status = module.map(|level| level.status);

    let mut tcb_status = combine(platform.status, [Some(qe.status), module_status]);
    if module_status == Some(OutOfDate) && qe.status != OutOfDate {
        tcb_status = relaunch_status(tcb_status, body, pck, info).unwrap_or(tcb_status);
    }
    let mut advisory_ids = [&platform.advisories[..], &qe.advisories, module.map_or(&[], |it| &it.advisories)].concat();
    advisory_ids.sort();
    advisory_ids.dedup();
    let outcome = match tcb_status {
        Revoked => Err(Reason::TcbRevoked.because("Intel has revoked this TCB level; the host must be updated")),
        status => Ok(format!("{status} under TCB evaluation data number {tcb_evaluation_data_number}")),
    };
    checks.require("tcb_status", outcome)?;
    Ok(TdxTcb {
        tcb_status,
        advisory_ids,
        platform_status: platform.status,
        module_status,
        qe_status: qe.status,
        tcb_evaluation_data_number,
        qe_evaluation_data_number: identity.evaluation_number,
        collateral_valid,
    })
}

/// For when no QE identity was given. A PCK signs for any enclave that its host lets ask, and that could quote anything.
pub(super) fn known_qe(report: &QeReport, assurance: Assurance) -> Result<String, Fault> {
    let signer = match assurance {
        Assurance::Hardware => INTEL_QE_SIGNER.as_flattened(),
        Assurance::Simulated => &SIMULATED_QE_SIGNER,
    };
    require!(
        report.mrsigner == signer && report.product_id == TD_QE_PRODUCT && report.attributes[0] & DEBUG_ENCLAVE == 0,
        QeIdentityMismatch,
        "{OTHER_ENCLAVE}"
    );
    Ok(format!("Intel's quoting enclave at SVN {} made the quote", report.svn))
}

fn qe_level<'a>(report: &QeReport, identity: &'a QeIdentity) -> Result<(&'a Level<IsvSvn>, String), Fault> {
    require!(
        report.mrsigner == *identity.mrsigner
            && report.product_id == identity.isvprodid
            && masked_equal(&report.miscselect.to_le_bytes(), &identity.miscselect, &identity.miscselect_mask)
            && masked_equal(&report.attributes, &identity.attributes, &identity.attributes_mask),
        QeIdentityMismatch,
        "{OTHER_ENCLAVE}"
    );
    let level = isv_level(&identity.tcb_levels, report.svn, "the quoting enclave")?;
    Ok((level, format!("Intel's quoting enclave at SVN {} made the quote, and is {}", report.svn, level.status)))
}

fn platform_level<'a>(body: &TdBody, pck: &Pck, info: &'a TcbInfo) -> Result<(&'a Level<PlatformSvns>, String), Fault> {
    // From major version 1 on, the first two bytes are the module's, and its own levels judge them.
    let first = if body.tee_tcb_svn[1] == 0 { 0 } else { 2 };
    let level = sgx_levels(pck, info)
        .find(|level| at_least(&body.tee_tcb_svn[first..], &level.tcb.tdxtcbcomponents[first..]))
        .ok_or_else(|| below_every_level("the platform"))?;
    Ok((level, format!("the platform's microcode and firmware are {}", level.status)))
}

fn module_level<'a>(body: &TdBody, info: &'a TcbInfo) -> Result<(Option<&'a Level<IsvSvn>>, String), Fault> {
    let [svn, major, ..] = *body.tee_tcb_svn;
    let module = module_identity(major, info).ok_or_else(|| {
        Reason::ModuleIdentityMismatch
            .because(format!("the TCB info knows no TDX module of major version {major}; get newer collateral"))
    })?;
    require!(
        body.mr_signer_seam == module.mrsigner
            && masked_equal(&body.seam_attributes, &module.attributes, &module.attributes_mask),
        ModuleIdentityMismatch,
        "the TDX module's signer or attributes are not those of Intel's production module; do not trust this host"
    );
    if major == 0 {
        return Ok((None, "the TDX module is Intel's, of major version 0, which the platform's level covers".into()));
    }
    let level = isv_level(&module.tcb_levels, svn.into(), "the TDX module")?;
    Ok((Some(level), format!("Intel's TDX module, major version {major} at SVN {svn}, is {}", level.status)))
}

fn combine(platform: TcbStatus, others: [Option<TcbStatus>; 2]) -> TcbStatus {
    if others.contains(&Some(Revoked)) {
        return Revoked;
    }
    // Intel gives these parts no status but UpToDate, OutOfDate and Revoked. Any other counts against them.
    match (platform, others.into_iter().flatten().all(|status| status == UpToDate)) {
        (UpToDate | SWHardeningNeeded, false) => OutOfDate,
        (ConfigurationNeeded | ConfigurationAndSWHardeningNeeded, false) => OutOfDateConfigurationNeeded,
        _ => platform,
    }
}

/// A TD launched on an old module that has since been updated in place needs only to be started again.
fn relaunch_status(status: TcbStatus, body: &TdBody, pck: &Pck, info: &TcbInfo) -> Option<TcbStatus> {
    let [svn, major, microcode, ..] = *body.tee_tcb_svn2?;
    let newest = &info.tcb_levels.first()?.tcb.tdxtcbcomponents;
    let newest_module = match major {
        0 => newest[0].svn.into(),
        _ => module_identity(major, info)?.tcb_levels.first()?.tcb.isvsvn,
    };
    if u16::from(svn) < newest_module || microcode < newest[2].svn {
        return None;
    }
    match (sgx_levels(pck, info).next()?.status, status) {
        (UpToDate | SWHardeningNeeded, OutOfDate) => Some(TDRelaunchAdvised),
        (
            UpToDate | SWHardeningNeeded | ConfigurationNeeded | ConfigurationAndSWHardeningNeeded,
            OutOfDate | OutOfDateConfigurationNeeded,
        ) => Some(TDRelaunchAdvisedConfigurationNeeded),
        _ => None,
    }
}

/// The levels that the PCK certificate's own versions reach, highest first.
fn sgx_levels<'a>(pck: &Pck, info: &'a TcbInfo) -> impl Iterator<Item = &'a Level<PlatformSvns>> {
    let reached = |svns: &PlatformSvns| at_least(&pck.cpu_svn, &svns.sgxtcbcomponents) && pck.pce_svn >= svns.pcesvn;
    info.tcb_levels.iter().filter(move |level| reached(&level.tcb))
}

fn module_identity(major: u8, info: &TcbInfo) -> Option<&Module> {
    if major == 0 {
        return Some(&info.tdx_module);
    }
    let id = format!("TDX_{major:02X}");
    info.tdx_module_identities.iter().find(|module| module.id.eq_ignore_ascii_case(&id))
}

fn isv_level<'a>(levels: &'a [Level<IsvSvn>], svn: u16, what: &str) -> Result<&'a Level<IsvSvn>, Fault> {
    levels.iter().find(|level| level.tcb.isvsvn <= svn).ok_or_else(|| below_every_level(what))
}

fn below_every_level(what: &str) -> Fault {
    Reason::NoMatchingTcbLevel.because(format!(
        "{what} is older than every TCB level that Intel lists; the host must be updated and get a new PCK certificate"
    ))
}

fn at_least(svns: &[u8], level: &[Component]) -> bool {
    svns.iter().zip(level).all(|(&svn, component)| svn >= component.svn)
}

fn masked_equal<const N: usize>(value: &[u8; N], expected: &[u8; N], mask: &[u8; N]) -> bool {
    (0..N).all(|index| (value[index] ^ expected[index]) & mask[index] == 0)
}
