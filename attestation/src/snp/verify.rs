//! Shows that an AMD secure processor signed a report (AMD publications 56860 and 57230).

use std::sync::Arc;

use x509_parser::asn1_rs::{FromDer, Ia5String};

use super::{AMD_ARC, Product, Report, SigningKey, SnpTcb};
use crate::authenticate::{Cpu, HostId, Platform};
use crate::bytes::printable;
use crate::pki::{Certificate, Chain, Crl, Scheme, Trust, verifies};
use crate::roots::Authority;
use crate::verdict::{Checklist, Fault, Reason, require};
use crate::wanted::Wanted;

pub(crate) fn authenticate(
    report: &Report,
    trust: Trust<'_>,
    crls: &[Arc<Crl>],
    checks: &mut Checklist,
) -> Result<Platform, Fault> {
    let (version, kind) = (report.version(), report.signing_key);
    checks.note("format", Ok(format!("an SEV-SNP report, version {version}, signed with ECDSA P-384 by a {kind}")));
    let chain = checks.obtain("certificate_chain", chain(report, trust))?;
    let leaf = chain.path[0];
    let revocation = revocation(&chain, crls, trust).transpose();
    let crl_checked = revocation.is_some();
    match revocation {
        Some(outcome) => checks.require("revocation", outcome)?,
        None => checks.skip("revocation", "no CRL was given, so AMD may have revoked the intermediate certificate"),
    }
    let product = checks.obtain("product", product(report, &chain))?;
    checks.require("report_signature", signature(report, leaf))?;
    checks.require("certified_tcb", certified_tcb(report, leaf, product))?;
    let host = checks.obtain("chip_id", host(report, leaf, product))?;
    let csp_id = if let HostId::Provider(name) = &host { Some(name.clone()) } else { None };
    let cpu = Cpu::Snp(Box::new(report.claims(product, csp_id, crl_checked)));
    Ok(Platform { cpu, host, root: chain.root.fingerprint, assurance: chain.assurance })
}

/// What AMD's key service could add to the evidence.
pub(crate) fn wanted(report: &Report, trust: Trust<'_>, crls: &[Arc<Crl>]) -> Vec<Wanted> {
    let key = report.signing_key;
    let leaf = leaf(report, trust);
    // Only the report's own leaf counts, or a host could stop us looking by adding a simulated certificate.
    if leaf.is_some_and(|leaf| leaf.says_simulated) {
        return Vec::new();
    }
    let named = report.cpuid().and_then(|cpuid| cpuid.product()).or_else(|| {
        let mut certificates = leaf.into_iter().chain(trust.certificates.iter().map(Arc::as_ref));
        certificates.find_map(|certificate| Product::named_in(&certificate.issuer_name))
    });
    let Some(product) = named else {
        // A bare version 2 report does not say which of these two made it.
        let candidates = if report.cpuid().is_none() { &[Product::Milan, Product::Genoa][..] } else { &[] };
        return candidates.iter().filter_map(|&product| wanted_vcek(report, product)).collect();
    };
    let mut wanted = Vec::new();
    if !leaf.is_some_and(|leaf| fits(report, leaf) && leaf.validity.contains(trust.now)) {
        wanted.extend(wanted_vcek(report, product));
    }
    let root = leaf.and_then(|leaf| trust.chain(leaf, Authority::Amd).ok()).map(|chain| chain.root);
    if root.is_none() {
        wanted.push(Wanted::AmdChain { product, key });
    }
    if !crls.iter().any(|crl| root.is_some_and(|root| crl.issuer == root.subject) && crl.validity.contains(trust.now)) {
        wanted.push(Wanted::AmdCrl { product, key });
    }
    wanted
}

fn wanted_vcek(report: &Report, product: Product) -> Option<Wanted> {
    let hardware_id = report.hardware_id(product).filter(|_| report.signing_key == SigningKey::Vcek)?.to_vec();
    Some(Wanted::Vcek { product, hardware_id, tcb: report.reported_tcb(product) })
}

/// Hosts hand out stale certificates beside current ones, so take the one most likely to be this report's.
fn leaf<'a>(report: &Report, trust: Trust<'a>) -> Option<&'a Certificate> {
    let leaves = trust.certificates.iter().map(Arc::as_ref).filter(|certificate| kind_of(certificate).is_some());
    leaves.max_by_key(|leaf| {
        (kind_of(leaf) == Some(report.signing_key), fits(report, leaf), leaf.validity.contains(trust.now))
    })
}

fn fits(report: &Report, leaf: &Certificate) -> bool {
    Product::named_in(&leaf.issuer_name)
        .is_some_and(|product| certifies(leaf, report.hardware_id(product), report.reported_tcb(product)))
}

/// Whether `leaf` says that it is for this TCB and, if one is named, this chip.
pub(crate) fn certifies(leaf: &Certificate, hardware_id: Option<&[u8]>, tcb: SnpTcb) -> bool {
    Product::named_in(&leaf.issuer_name).is_some_and(|product| {
        tcb_of(leaf, product) == Some(tcb) && hardware_id.is_none_or(|id| hardware_id_of(leaf, product) == Some(id))
    })
}

fn kind_of(certificate: &Certificate) -> Option<SigningKey> {
    match certificate.name.as_str() {
        "SEV-VCEK" => Some(SigningKey::Vcek),
        "SEV-VLEK" => Some(SigningKey::Vlek),
        _ => None,
    }
}

fn chain<'a>(report: &Report, trust: Trust<'a>) -> Result<(Chain<'a>, String), Fault> {
    let kind = report.signing_key;
    let leaf = leaf(report, trust).ok_or_else(|| missing(report, trust, &format!("the report's {kind} is missing")))?;
    require!(
        kind_of(leaf) == Some(kind),
        SigningKeyMismatch,
        "the report says that a {kind} signed it, but the certificate given is a {}; give the {kind}",
        leaf.name
    );
    let chain = trust.chain(leaf, Authority::Amd).map_err(|fault| match fault.reason {
        Reason::MissingCertificate => missing(report, trust, "AMD's certificate chain is missing or incomplete"),
        _ => fault,
    })?;
    require!(
        chain.path.len() == 3 && chain.path[1].name.starts_with("SEV-VLEK") == (kind == SigningKey::Vlek),
        BadCertificateChain,
        "the {kind} is not issued by AMD's intermediate for that kind of key; get the chain again from AMD"
    );
    let detail = chain.describe();
    Ok((chain, detail))
}

fn missing(report: &Report, trust: Trust<'_>, what: &str) -> Fault {
    let wanted = wanted(report, trust, &[]);
    let sources = |is_kind: fn(&Wanted) -> bool| {
        let sources = wanted.iter().filter(|it| is_kind(it)).map(|it| format!("{it} from {}", it.url()));
        // Several are the candidates for a report that does not name its product.
        Some(sources.collect::<Vec<_>>().join(" or ")).filter(|sources| !sources.is_empty())
    };
    let unlisted =
        leaf(report, trust).is_none().then(|| "it from the host's certificate table, its only source".into());
    let leaf = sources(|it| matches!(it, Wanted::Vcek { .. })).or(unlisted);
    let steps: Vec<_> = leaf.into_iter().chain(sources(|it| matches!(it, Wanted::AmdChain { .. }))).collect();
    let steps = if steps.is_empty() { "the chain from the host".into() } else { steps.join(" and ") };
    Reason::MissingCertificate.because(format!("{what}; add {steps}"))
}

fn revocation(chain: &Chain<'_>, crls: &[Arc<Crl>], trust: Trust<'_>) -> Result<Option<String>, Fault> {
    let Some(crl) = Crl::of(chain.root, Scheme::RsaPss, crls, trust.now)? else { return Ok(None) };
    let (root, intermediate) = (&chain.root.name, &chain.path[1].name);
    require!(!crl.lists(chain.path[1]), AskRevoked, "AMD has revoked this \"{intermediate}\"; get its current chain");
    Ok(Some(format!("the CRL signed by {root}, valid until {}, does not list {intermediate}", crl.validity.until)))
}

fn product(report: &Report, chain: &Chain<'_>) -> Result<(Product, String), Fault> {
    let mismatch = |why: String| Reason::ProductMismatch.because(why + "; give the certificates of this report's chip");
    let root = &chain.root.name;
    let product = Product::named_in(root).ok_or_else(|| mismatch(format!("the root {root} names no product")))?;
    let leaf = chain.path[0];
    let certified = (text(leaf, &[2]).and_then(|name| Product::named_in(&name)), number(leaf, &[1]));
    if certified != (Some(product), Some(u8::from(product == Product::Turin))) {
        return Err(mismatch(format!("the root is {product}'s, but the {} is not laid out for {product}", leaf.name)));
    }
    match report.cpuid() {
        None => Ok((product, format!("{product}, by its root; a version 2 report does not name its CPU"))),
        Some(cpuid) if cpuid.product() == Some(product) => Ok((product, format!("{product}, by its root and {cpuid}"))),
        Some(cpuid) => Err(mismatch(format!("the root is {product}'s, but the report comes from {cpuid}"))),
    }
}

fn signature(report: &Report, leaf: &Certificate) -> Result<String, Fault> {
    let kind = report.signing_key;
    require!(
        report.signature().is_some_and(|it| verifies(Scheme::P384Fixed, &leaf.key, report.signed_bytes(), &it)),
        BadReportSignature,
        "the {kind} did not sign this report: the report was changed, or the certificate is for another chip or TCB; \
         get both again"
    );
    Ok(format!("the {kind} signed the report's 672 bytes exactly as they were received"))
}

fn certified_tcb(report: &Report, leaf: &Certificate, product: Product) -> Result<String, Fault> {
    let (reported, certified) = (report.reported_tcb(product), tcb_of(leaf, product));
    require!(
        certified == Some(reported),
        TcbMismatch,
        "the report claims {reported}, but its key is certified for {}; do not trust this host",
        certified.map_or("no complete TCB".into(), |tcb| tcb.to_string())
    );
    Ok(format!("the key is certified for the reported firmware: {reported}"))
}

fn host(report: &Report, leaf: &Certificate, product: Product) -> Result<(HostId, String), Fault> {
    let mismatch = |why: &str| Reason::ChipIdMismatch.because(format!("{why}; give the certificate of this report"));
    let reported = report.hardware_id(product);
    if report.signing_key == SigningKey::Vlek {
        let provider = text(leaf, &[5]).filter(|_| reported.is_none() && leaf.extension(AMD_ARC, &[4]).is_none());
        let provider = provider.ok_or_else(|| mismatch("a VLEK and its report must name a provider and no chip"))?;
        let detail = format!("the key belongs to the provider {provider}, and names no single chip");
        return Ok((HostId::Provider(provider), detail));
    }
    let certified = hardware_id_of(leaf, product).ok_or_else(|| mismatch("the VCEK names no chip"))?;
    let detail = match reported {
        None => "the host masks the chip id in the report, so the chip is known from the VCEK alone",
        Some(reported) if reported == certified => "the VCEK was issued to the chip that the report names",
        Some(_) => return Err(mismatch("the VCEK was issued to another chip than the report names")),
    };
    Ok((HostId::Chip(certified.into()), detail.into()))
}

fn tcb_of(leaf: &Certificate, product: Product) -> Option<SnpTcb> {
    let level = |part| number(leaf, &[3, part]);
    let fmc = if product == Product::Turin { Some(level(9)?) } else { None };
    Some(SnpTcb { fmc, bootloader: level(1)?, tee: level(2)?, snp: level(3)?, microcode: level(8)? })
}

/// The id is raw bytes, or the same inside an OCTET STRING. Only the length tells them apart.
fn hardware_id_of(leaf: &Certificate, product: Product) -> Option<&[u8]> {
    let length = product.hardware_id_bytes();
    match leaf.extension(AMD_ARC, &[4])? {
        raw if raw.len() == length => Some(raw),
        [4, declared, wrapped @ ..] if wrapped.len() == length && usize::from(*declared) == length => Some(wrapped),
        _ => None,
    }
}

fn number(leaf: &Certificate, extension: &[u8]) -> Option<u8> {
    u8::from_der(leaf.extension(AMD_ARC, extension)?).ok().map(|(_, number)| number)
}

fn text(leaf: &Certificate, extension: &[u8]) -> Option<String> {
    Ia5String::from_der(leaf.extension(AMD_ARC, extension)?).ok().map(|(_, text)| printable(text.as_ref()))
}
