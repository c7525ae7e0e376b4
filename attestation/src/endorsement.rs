//! Checks one answer of a vendor's service on its own, so that a cache holds nothing that the vendor did not sign.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::authenticate::Parsed;
use crate::pki::{Certificate, Chain, Trust};
use crate::roots::Authority;
use crate::snp::{self, Product, SigningKey};
use crate::tdx::{self, Document};
use crate::verdict::{Fault, Reason};
use crate::{Fingerprint, Roots, Timestamp, Validity, Wanted};

/// A certificate or piece of collateral that its vendor signed, with the certificates above it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Endorsement {
    pub parts: Vec<Vec<u8>>,
    pub validity: Validity,
    /// Of its TCB evaluation number or its revocations. A new issue with nothing new to say has the same.
    pub substance: Fingerprint,
}

/// Finds `wanted` in `answer`. Gives its period and the certificates that vouch for it, as of its own issue.
pub(crate) fn find(
    wanted: &Wanted,
    answer: &Parsed,
    certificates: &[Arc<Certificate>],
) -> Result<(Validity, Vec<Vec<u8>>), Fault> {
    let roots = Roots::vendors();
    let at = |now: Timestamp| Trust { certificates, roots: &roots, now };
    let certificate = |is_wanted: &dyn Fn(&Certificate) -> bool| {
        let found = answer.certificates.iter().find(|it| is_wanted(it))?;
        Some((found.validity, at(found.validity.from).path(found, Authority::Amd).ok()?))
    };
    let crl = |authority: Authority, is_issuer: &dyn Fn(&Certificate) -> bool| {
        let [crl] = &answer.crls[..] else { return None };
        // A host can lend a spoiled copy of the issuer, which must not hide the real one.
        let mut issuers = certificates.iter().filter(|it| is_issuer(it) && crl.is_by(it, authority.scheme()));
        Some((crl.validity, issuers.find_map(|issuer| at(crl.validity.from).path(issuer, authority).ok())?))
    };
    let of_product = |name: &str, product: &Product| Product::named_in(name) == Some(*product);
    let found = match wanted {
        Wanted::Vcek { product, hardware_id, tcb } => {
            certificate(&|it| of_product(&it.issuer_name, product) && snp::certifies(it, Some(hardware_id), *tcb))
        }
        Wanted::AmdChain { product, key } => certificate(&|it| {
            let for_vleks = it.name.starts_with("SEV-VLEK");
            !it.is_self_issued() && of_product(&it.name, product) && for_vleks == (*key == SigningKey::Vlek)
        }),
        Wanted::AmdCrl { product, .. } => {
            crl(Authority::Amd, &|it| it.is_self_issued() && of_product(&it.name, product))
        }
        Wanted::IntelRootCrl => crl(Authority::Intel, &Certificate::is_self_issued),
        Wanted::PckCrl { processor_ca } => {
            crl(Authority::Intel, &|it| it.name.contains(if *processor_ca { "Processor" } else { "Platform" }))
        }
        Wanted::TcbInfo { fmspc } => match &answer.tcb_infos[..] {
            [info] if info.content.fmspc == *fmspc => document(info, at(info.validity.from)),
            _ => None,
        },
        Wanted::QeIdentity => match &answer.qe_identities[..] {
            [identity] => document(identity, at(identity.validity.from)),
            _ => None,
        },
    };
    let pieces = answer.crls.len() + answer.tcb_infos.len() + answer.qe_identities.len();
    let (validity, chain) = found.filter(|_| pieces == usize::from(wanted.is_reissued())).ok_or_else(|| {
        Reason::BadCollateralSignature.because(format!("it is not {wanted}, or is not signed under the vendor's root"))
    })?;
    Ok((validity, chain.path.iter().map(|certificate| certificate.der.clone()).collect()))
}

pub(crate) fn substance(answer: &Parsed) -> Fingerprint {
    let numbers = answer.tcb_infos.iter().map(|it| it.evaluation_number);
    let numbers: Vec<_> = numbers.chain(answer.qe_identities.iter().map(|it| it.evaluation_number)).collect();
    let revoked: BTreeSet<_> = answer.crls.iter().flat_map(|crl| &crl.revoked).collect();
    Fingerprint::of(format!("{numbers:?} {revoked:?}").as_bytes())
}

fn document<'a, T>(document: &Document<T>, trust: Trust<'a>) -> Option<(Validity, Chain<'a>)> {
    Some((document.validity, tdx::signing_chain(document, "document", trust).ok()?))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use crate::{Authenticator, Evidence, Wanted};

    /// Intel's root CRL, and the evidence that lends its issuer.
    fn sample() -> (Vec<u8>, Evidence) {
        let case = cloister_samples::tdx();
        let collateral: Value = serde_json::from_slice(&case.files["collateral.json"]).unwrap();
        (
            hex::decode(collateral["root_ca_crl"].as_str().unwrap()).unwrap(),
            Evidence::from_parts(&case.parts()).unwrap(),
        )
    }

    fn endorsed(answer: Vec<u8>, issuers: &Evidence) -> Vec<Vec<u8>> {
        Authenticator::new().endorse(&Wanted::IntelRootCrl, &[answer], issuers).unwrap().parts
    }

    #[test]
    fn a_spoiled_copy_of_the_root_does_not_hide_the_root() {
        let (crl, mut issuers) = sample();
        let parts = endorsed(crl.clone(), &issuers);
        let mut copy = parts[0].clone();
        *copy.last_mut().unwrap() -= 1;
        issuers.add(&copy).unwrap();
        assert_eq!(endorsed(crl, &issuers), parts);
    }

    #[test]
    fn nothing_that_came_with_a_crl_is_kept() {
        let ((crl, issuers), milan) = (sample(), cloister_samples::milan());
        let padded = json!([&crl, &milan.files["report.bin"], &milan.files["vek.der"]].map(hex::encode));
        assert_eq!(endorsed(padded.to_string().into(), &issuers), endorsed(crl, &issuers));
    }
}
