//! Shows that Intel's quoting enclave, on a certified platform, signed a quote.

use std::sync::Arc;

use serde::Serialize;

use super::pck::Pck;
use super::{BootEvent, Document, EventLog, QeIdentity, Quote, TcbInfo, TdBody, TdxTcb, status};
use crate::authenticate::{Cpu, HostId, Platform};
use crate::bytes::{Hex, is_zero, sha256};
use crate::pki::{Certificate, Chain, Crl, Scheme, Trust, collateral_in_date, current, verifies};
use crate::roots::Authority;
use crate::time::{Timestamp, Validity};
use crate::verdict::{Checklist, Fault, Reason, require};
use crate::wanted::Wanted;

/// What a genuine TDX quote says.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TdxClaims {
    #[serde(flatten)]
    pub body: TdBody,
    pub fmspc: Hex<6>,
    pub ppid: Hex<16>,
    pub pck_cpu_svn: [u8; 16],
    pub pck_pce_svn: u16,
    /// `None` without collateral.
    #[serde(flatten)]
    pub tcb: Option<TdxTcb>,
    /// Which RTMRs the event log replays to, if one was given.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ccel_matches: Option<[bool; 4]>,
    /// The logged events of the registers that match.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub boot_events: Vec<BootEvent>,
}

/// Parsed, but not yet verified.
pub(crate) struct Collateral<'a> {
    pub crls: &'a [Arc<Crl>],
    pub tcb_infos: &'a [Arc<Document<TcbInfo>>],
    pub qe_identities: &'a [Arc<Document<QeIdentity>>],
}

pub(crate) fn authenticate(
    (quote, leaf): (&Quote, &Certificate),
    log: Option<&EventLog>,
    trust: Trust<'_>,
    collateral: &Collateral<'_>,
    checks: &mut Checklist,
) -> Result<Platform, Fault> {
    let body = &quote.body;
    checks.note("format", Ok(format!("a TDX quote, version {}, with a type {} body", body.version, body.body_type)));
    let (chain, pck) = checks.obtain("certificate_chain", pck_chain(leaf, trust))?;
    checks.require("qe_report_signature", qe_report_signature(quote, leaf))?;
    checks.require("attestation_key", attestation_key(quote))?;
    checks.require("quote_signature", quote_signature(quote))?;

    let issued_here = |crl: &Arc<Crl>| chain.path.iter().any(|certificate| certificate.subject == crl.issuer);
    let none_given = collateral.tcb_infos.is_empty()
        && collateral.qe_identities.is_empty()
        && !collateral.crls.iter().any(issued_here);
    let tcb = if none_given {
        checks.require("qe_identity", status::known_qe(&quote.qe_report, chain.assurance))?;
        checks.skip("revocation", "no collateral was given, so Intel may have revoked this platform's certificates");
        checks.skip(
            "tcb_status",
            "no collateral was given, so the platform, its enclave and its module may have known vulnerabilities",
        );
        None
    } else {
        let documents = checks.obtain("collateral", documents(&chain, &pck, collateral, trust))?;
        let lists = checks.obtain("revocation", revocation(&chain, &documents.signers, collateral, trust.now))?;
        let valid = lists.overlap(documents.info.validity).overlap(documents.identity.validity);
        Some(status::evaluate(quote, &pck, (documents.info, documents.identity), valid, checks)?)
    };

    let (ccel_matches, boot_events) = log.map(|log| log.compare(&body.rtmrs, checks)).unzip();
    let claims = TdxClaims {
        body: body.clone(),
        fmspc: pck.fmspc,
        ppid: pck.ppid,
        pck_cpu_svn: pck.cpu_svn,
        pck_pce_svn: pck.pce_svn,
        tcb,
        ccel_matches,
        boot_events: boot_events.unwrap_or_default(),
    };
    let (cpu, host) = (Cpu::Tdx(Box::new(claims)), HostId::Ppid(pck.ppid));
    Ok(Platform { cpu, host, root: chain.root.fingerprint, assurance: chain.assurance })
}

/// What Intel's service could add to the evidence. Nothing, unless the quote's own chain is sound.
pub(crate) fn wanted(leaf: &Certificate, trust: Trust<'_>, collateral: &Collateral<'_>) -> Vec<Wanted> {
    let Ok(((chain, pck), _)) = pck_chain(leaf, trust) else { return Vec::new() };
    let fresh = |validity: Validity| validity.contains(trust.now);
    let has_crl = |of: &Certificate| collateral.crls.iter().any(|crl| crl.issuer == of.subject && fresh(crl.validity));
    let has_info = collateral.tcb_infos.iter().any(|info| info.content.fmspc == pck.fmspc && fresh(info.validity));
    [
        (has_info, Wanted::TcbInfo { fmspc: pck.fmspc }),
        (collateral.qe_identities.iter().any(|identity| fresh(identity.validity)), Wanted::QeIdentity),
        (has_crl(chain.path[1]), pck_crl(&chain)),
        (has_crl(chain.root), Wanted::IntelRootCrl),
    ]
    .into_iter()
    .filter_map(|(held, wanted)| (!held).then_some(wanted))
    .collect()
}

fn pck_crl(chain: &Chain<'_>) -> Wanted {
    Wanted::PckCrl { processor_ca: chain.path[1].name.contains("Processor") }
}

fn lacking(wanted: &Wanted) -> Fault {
    Reason::IncompleteCollateral.because(format!("the collateral lacks {wanted}; add it from {}", wanted.url()))
}

fn pck_chain<'a>(leaf: &'a Certificate, trust: Trust<'a>) -> Result<((Chain<'a>, Pck), String), Fault> {
    let chain = trust.chain(leaf, Authority::Intel)?;
    require!(chain.path.len() == 3, BadCertificateChain, "the PCK is not issued by a PCK CA; get a new quote");
    let detail = chain.describe();
    Ok(((chain, Pck::of(leaf)?), detail))
}

fn qe_report_signature(quote: &Quote, pck: &Certificate) -> Result<String, Fault> {
    require!(
        verifies(Scheme::P256Fixed, &pck.key, &quote.qe_report.bytes, &quote.qe_signature),
        BadQeReportSignature,
        "the platform's PCK did not sign the quoting enclave's report, so the quote was changed; get a new one"
    );
    Ok("the platform's PCK signed the quoting enclave's report".into())
}

fn attestation_key(quote: &Quote) -> Result<String, Fault> {
    let (digest, rest) = quote.qe_report.report_data.split_at(32);
    require!(
        digest == sha256(&[&quote.attestation_key[..], &quote.auth_data].concat()) && is_zero(rest),
        AttestationKeyMismatch,
        "the quoting enclave did not vouch for the key in this quote, so the quote was changed; get a new one"
    );
    Ok("the quoting enclave's report vouches for the attestation key".into())
}

fn quote_signature(quote: &Quote) -> Result<String, Fault> {
    let uncompressed_point = [&[4], &quote.attestation_key[..]].concat();
    require!(
        verifies(Scheme::P256Fixed, &uncompressed_point, &quote.signed_bytes, &quote.signature),
        BadQuoteSignature,
        "the attestation key did not sign this quote, so the quote was changed; get a new one"
    );
    Ok("the attestation key signed the header and body exactly as they were received".into())
}

struct Documents<'a> {
    info: &'a Document<TcbInfo>,
    identity: &'a Document<QeIdentity>,
    signers: [&'a Certificate; 2],
}

fn documents<'a>(
    chain: &Chain<'_>,
    pck: &Pck,
    collateral: &Collateral<'a>,
    trust: Trust<'a>,
) -> Result<(Documents<'a>, String), Fault> {
    let fmspc = pck.fmspc;
    let wanted = Wanted::TcbInfo { fmspc };
    let fitting = collateral.tcb_infos.iter().filter(|it| (it.content.fmspc, it.content.pce_id) == (fmspc, pck.pce_id));
    let info = newest(fitting, trust.now).ok_or_else(|| match collateral.tcb_infos {
        [] => lacking(&wanted),
        _ => Reason::CollateralMismatch
            .because(format!("the TCB info is for another kind of platform; add {wanted} from {}", wanted.url())),
    })?;
    let identity = newest(collateral.qe_identities.iter(), trust.now).ok_or_else(|| lacking(&Wanted::QeIdentity))?;
    let signers = [signer(info, "TCB info", chain, trust)?, signer(identity, "QE identity", chain, trust)?];
    let until = info.validity.until.min(identity.validity.until);
    let detail = format!("the TCB info for FMSPC {fmspc} and the QE identity are signed and valid until {until}");
    Ok((Documents { info, identity, signers }, detail))
}

fn newest<'a, T>(issues: impl Iterator<Item = &'a Arc<Document<T>>>, now: Timestamp) -> Option<&'a Document<T>> {
    current(issues.map(Arc::as_ref), |issue| issue.validity, |issue| issue.evaluation_number, now)
}

fn signer<'a, T>(
    document: &Document<T>,
    what: &str,
    pck_chain: &Chain<'_>,
    trust: Trust<'a>,
) -> Result<&'a Certificate, Fault> {
    let chain = signing_chain(document, what, trust)?;
    // Or a trusted simulator could give real hardware a status.
    require!(
        chain.root.fingerprint == pck_chain.root.fingerprint,
        BadCollateralSignature,
        "the {what} is signed under another root than the quote; get the collateral from the platform's vendor"
    );
    collateral_in_date(what, document.validity, trust.now)?;
    Ok(chain.path[0])
}

/// Only the TCB signing key, which the root certifies directly, may sign collateral: never a platform's key.
pub(crate) fn signing_chain<'a, T>(document: &Document<T>, what: &str, trust: Trust<'a>) -> Result<Chain<'a>, Fault> {
    let mut candidates: Vec<_> = trust.certificates.iter().filter(|it| it.name.ends_with("TCB Signing")).collect();
    require!(
        !candidates.is_empty(),
        IncompleteCollateral,
        "the certificate that signs the {what} is missing; add the issuer chain that Intel sends with it"
    );
    candidates.sort_by_key(|candidate| !candidate.validity.contains(trust.now));
    let signer = candidates.into_iter().find(|candidate| document.signed.is_by(Scheme::P256Fixed, &candidate.key));
    let chain = signer.map(|signer| trust.chain(signer, Authority::Intel)).transpose()?;
    chain.filter(|chain| chain.path.len() == 2).ok_or_else(|| {
        Reason::BadCollateralSignature.because(format!(
            "the {what} is not signed by Intel's TCB signing key; get it again, and keep it unchanged"
        ))
    })
}

fn revocation(
    chain: &Chain<'_>,
    signers: &[&Certificate; 2],
    collateral: &Collateral<'_>,
    now: Timestamp,
) -> Result<(Validity, String), Fault> {
    let (pck, ca) = (chain.path[0], chain.path[1]);
    let list = |issuer, wanted| Crl::of(issuer, Scheme::P256Der, collateral.crls, now)?.ok_or_else(|| lacking(&wanted));
    let (of_root, of_ca) = (list(chain.root, Wanted::IntelRootCrl)?, list(ca, pck_crl(chain))?);
    for (crl, certificate) in [(of_root, ca), (of_root, signers[0]), (of_root, signers[1]), (of_ca, pck)] {
        let name = &certificate.name;
        require!(!crl.lists(certificate), CertificateRevoked, "Intel has revoked \"{name}\"; do not trust this host");
    }
    let valid = of_root.validity.overlap(of_ca.validity);
    let until = valid.until;
    Ok((valid, format!("both CRLs, valid until {until}, list neither the PCK, its CA nor the TCB signing key")))
}
