use std::collections::BTreeMap;

use aws_lc_rs::rsa::KeySize;
use aws_lc_rs::signature::RsaKeyPair;
use cloister_samples::{corpus, milan, shipped};
use serde_json::json;

use super::AMD_ARC;
use crate::Reason::*;
use crate::simulate::put;
use crate::simulate::snp::Blueprint;
use crate::simulate::x509::{EcKey, Revocations, Template, extension, integer, sequence, tagged};
use crate::testing::*;
use crate::{Assurance, Authenticator, Evidence, Product, SigningKey, Validity, Wanted};

const REPORT: usize = 0;
const LEAF: usize = 1;
const ASK: usize = 2;
const ARK: usize = 3;
const CRL: usize = 4;

fn good() -> Fixture {
    snp(as_is, as_is)
}

fn vlek(vendor: &mut Blueprint) {
    (vendor.leaf.name, vendor.ask.name, vendor.chip_id) = ("SEV-VLEK".into(), "SEV-VLEK-Genoa".into(), [0; 64]);
    vendor.leaf_extensions.remove(&[4][..]);
    vendor.leaf_extensions.insert(&[5], tagged(0x16, b"cloud.example"));
}

fn signed_by_vlek(report: &mut [u8]) {
    put(report, 0x48, &[1 << 2]);
}

fn wanted(fixture: &Fixture) -> Vec<Wanted> {
    Authenticator::new().wanted(&Evidence::from_parts(&fixture.parts).unwrap(), fixture.now).unwrap()
}

#[test]
fn real_reports_get_their_verdicts() {
    assert_verdicts(corpus("snp").into_iter().chain([milan()]));
}

#[test]
fn no_byte_of_a_real_report_can_change() {
    let (real, authenticator) = (Fixture::real(&milan()), Authenticator::new());
    let report = real.parts.iter().position(|part| part.len() == 1184).unwrap();
    for offset in 0..1184 {
        assert!(real.flipped(report, offset).judge_with(&authenticator).is_err(), "byte {offset:#x}");
    }
}

#[test]
fn assurance_comes_from_the_root() {
    assert_eq!(good().genuine().assurance(), Assurance::Simulated);
    good().untrusted().fails("certificate_chain", UntrustedRoot, "--simulate");
    let mut real = Fixture::real(&milan());
    real.roots = real.roots.clone().with_simulated(real.genuine().root());
    assert_eq!(real.genuine().assurance(), Assurance::Hardware);
}

#[test]
fn a_root_that_differs_from_amds_in_one_bit_is_not_amds() {
    let case = milan();
    let [ask, ark] = crate::input::pem::decode(&case.files["chain.pem"]).unwrap().try_into().unwrap();
    let real = Fixture::real(&case.without("chain.pem")).with(ask).with(ark);
    real.genuine();
    real.last_byte_flipped(3).fails("certificate_chain", UntrustedRoot, "not the vendor's pinned root");
}

#[test]
fn only_known_formats_are_read() {
    for version in 2..=5 {
        assert_eq!(snp(as_is, |report| report[0] = version).claims()["version"], version);
    }
    snp(as_is, |report| report[0] = 1).fails("format", UnsupportedEvidence, "version 1");
    snp(as_is, |report| report[0] = 6).fails("format", UnsupportedEvidence, "version 6");
    snp(as_is, |report| report[0x34] = 2).fails("format", UnsupportedEvidence, "algorithm 2");
    snp(as_is, |report| report[0x48] = 7 << 2).fails("format", UnsupportedEvidence, "neither a VCEK nor a VLEK");
    good().changed(|parts| parts[REPORT].truncate(1183)).fails("format", MalformedEvidence, "ends early");
    good().changed(|parts| parts[REPORT].push(1)).fails("format", MalformedEvidence, "1185 bytes");
    good().without(REPORT).fails("format", IncompleteEvidence, "no SNP report");
}

#[test]
fn each_link_of_the_chain_is_checked() {
    let good = good();
    good.without(LEAF).fails("certificate_chain", MissingCertificate, "VCEK is missing");
    for part in [ASK, ARK] {
        good.without(part).fails("certificate_chain", MissingCertificate, "chain is missing");
    }
    // The salt length in the unsigned copy of the algorithm, just before the signature.
    good.flipped(LEAF, good.parts[LEAF].len() - 518).fails("format", MalformedEvidence, "parts disagree");
    good.last_byte_flipped(LEAF).fails("certificate_chain", BadCertificateChain, "\"SEV-VCEK\" is not signed");
    good.last_byte_flipped(ASK).fails("certificate_chain", BadCertificateChain, "\"SEV-Genoa\" is not signed");
}

#[test]
fn certificates_keep_to_their_roles() {
    let refused = |change: fn(&mut Blueprint), words| {
        snp(change, as_is).fails("certificate_chain", BadCertificateChain, words);
    };
    refused(|it| it.ask.ca_depth = None, "\"SEV-Genoa\" may not issue");
    refused(|it| it.ark.ca_depth = Some(0), "\"ARK-Genoa\" may not issue");
    refused(|it| it.leaf.ca_depth = Some(0), "not one that may sign evidence");
    refused(|it| it.leaf.extensions.push(extension(AMD_ARC, &[99], true, &[])), "critical extension");
    refused(|it| it.ask.name = "SEV-VLEK-Genoa".into(), "intermediate for that kind of key");
    refused(
        |it| it.leaf.extensions.push(extension(&[0x55, 0x1D], &[15], true, &tagged(3, &[5, 0x20]))),
        "not one that may sign evidence",
    );
    snp(|it| it.leaf.extensions.push(extension(AMD_ARC, &[99], false, &[])), as_is).genuine();
}

#[test]
fn an_issuer_needs_both_the_flag_and_the_key_usage() {
    let ask = |is_ca: u8, usage: u8| {
        let change = |it: &mut Blueprint| {
            it.ask.ca_depth = None;
            it.ask.extensions.push(extension(&[0x55, 0x1D], &[19], true, &sequence(&[tagged(1, &[is_ca])])));
            it.ask.extensions.push(extension(&[0x55, 0x1D], &[15], true, &tagged(3, &[1, usage])));
        };
        snp(change, as_is)
    };
    ask(0xFF, 0b110).genuine();
    for unfit in [ask(0, 0b110), ask(0xFF, 0b010)] {
        unfit.fails("certificate_chain", BadCertificateChain, "may not issue");
    }
}

#[test]
fn an_expired_certificate_does_not_hide_its_renewal() {
    for serial in [1, 9] {
        let mut expired = snp(|it| (it.ask.serial, it.ask.validity) = (serial, JUST_ENDED), as_is);
        good().with(expired.parts.swap_remove(ASK)).genuine();
    }
}

#[test]
fn the_reports_own_key_is_found_among_others() {
    let mut extensions = BTreeMap::new();
    let good = snp(|it| (it.leaf.serial, extensions) = (5, it.leaf_extensions.clone()), as_is);
    let older = |it: &mut Blueprint| {
        it.leaf_extensions = extensions.clone();
        it.leaf_extensions.insert(&[3, 3], integer(200));
    };
    // Certificates are tried in the order of their bytes, which their serials decide.
    for serial in [1, 9] {
        for change in [&older as &dyn Fn(&mut Blueprint), &as_is, &vlek] {
            let vendor = |it: &mut Blueprint| {
                change(it);
                it.leaf.serial = serial;
            };
            good.with(snp(vendor, as_is).parts.swap_remove(LEAF)).genuine();
        }
    }
}

#[test]
fn issuers_that_vouch_for_each_other_lead_nowhere() {
    let (ask, other) = (Template::new("SEV-Genoa", 2, Some(9), VALID), Template::new("Other", 3, Some(9), VALID));
    let circle = good().changed(|parts| {
        parts[ASK] = ask.issue(&AMD.ask, &other, &AMD.ark).unwrap();
        parts[ARK] = other.issue(&AMD.ark, &ask, &AMD.ask).unwrap();
    });
    circle.fails("certificate_chain", BadCertificateChain, "does not end at a root");
}

#[test]
fn a_chain_in_another_algorithm_is_not_amds() {
    let (vendor, key) = (Blueprint::genoa(VALID).unwrap(), EcKey::p384().unwrap());
    let elliptic = good().changed(|parts| {
        parts[LEAF] = vendor.leaf.issue(&key, &vendor.ask, &key).unwrap();
        parts[ASK] = vendor.ask.issue(&key, &vendor.ark, &AMD.ark).unwrap();
    });
    let short = RsaKeyPair::generate(KeySize::Rsa2048).unwrap();
    let weak = good().changed(|parts| {
        parts[LEAF] = vendor.leaf.issue(&key, &vendor.ask, &short).unwrap();
        parts[ASK] = vendor.ask.issue(&short, &vendor.ark, &AMD.ark).unwrap();
    });
    weak.fails("certificate_chain", BadCertificateChain, "\"SEV-VCEK\" is not signed");
    elliptic.fails("certificate_chain", BadCertificateChain, "\"SEV-VCEK\" is not signed");
}

#[test]
fn every_certificate_is_in_date_to_the_second() {
    let templates: [fn(&mut Blueprint) -> &mut Template; 3] = [|it| &mut it.leaf, |it| &mut it.ask, |it| &mut it.ark];
    for (template, name) in templates.into_iter().zip(["SEV-VCEK", "SEV-Genoa", "ARK-Genoa"]) {
        let valid = |validity| snp(|vendor| template(vendor).validity = validity, as_is);
        valid(JUST_ENDED).fails("certificate_chain", CertificateExpired, name);
        valid(ABOUT_TO_START).fails("certificate_chain", CertificateNotYetValid, name);
        valid(Validity { from: NOW, until: NOW }).genuine();
    }
}

#[test]
fn the_crl_is_signed_in_date_and_obeyed() {
    snp(|it| it.crl.serials = vec![9, it.ask.serial], as_is).fails("revocation", AskRevoked, "SEV-Genoa");
    snp(|it| (it.ask.serial, it.crl.serials) = (0x8000, vec![0x8000]), as_is).fails("revocation", AskRevoked, "SEV");
    snp(|it| it.crl.serials = vec![9], as_is).genuine();
    snp(|it| it.crl.validity = JUST_ENDED, as_is).fails("revocation", CollateralExpired, "CRL");
    snp(|it| it.crl.validity = ABOUT_TO_START, as_is).fails("revocation", CollateralNotYetValid, "CRL");
    good().last_byte_flipped(CRL).fails("revocation", BadCollateralSignature, "not signed by it");
    assert_eq!(not_checked(good().genuine().checks()), [""; 0]);
    assert_eq!(not_checked(good().without(CRL).genuine().checks()), ["revocation"]);
}

#[test]
fn a_cache_spares_no_check_but_a_certificates_signature() {
    let (good, warm) = (good(), Authenticator::new());
    good.judge_with(&warm).unwrap();
    let newer = Revocations { validity: Validity { from: NOW, ..VALID }, serials: vec![2] };
    let newer = newer.issue(&Blueprint::genoa(VALID).unwrap().ark, &AMD.ark).unwrap();
    let later = Fixture { now: VALID.until.plus(1), ..good.clone() };
    assert_fails(good.with(newer).judge_with(&warm), "revocation", AskRevoked, "revoked");
    assert_fails(later.judge_with(&warm), "certificate_chain", CertificateExpired, "expired");
    assert_fails(good.untrusted().judge_with(&warm), "certificate_chain", UntrustedRoot, "not trusted");
    assert_fails(good.flipped(REPORT, 0x90).judge_with(&warm), "report_signature", BadReportSignature, "changed");

    // The leaf is known to be signed, but not by this other key of the same name.
    let vendor = Blueprint::genoa(VALID).unwrap();
    let twin = good.changed(|parts| parts[ASK] = vendor.ask.issue(&AMD.ark, &vendor.ark, &AMD.ark).unwrap());
    assert_fails(twin.judge_with(&warm), "certificate_chain", BadCertificateChain, "\"SEV-VCEK\" is not signed");
}

#[test]
fn root_leaf_and_cpu_are_of_one_product() {
    snp(as_is, |report| report[0x189] = 0x01).fails("product", ProductMismatch, "model 0x01");
    snp(as_is, |report| report[0x188] = 0x1B).fails("product", ProductMismatch, "family 0x1b");
    snp(|it| it.ark.name = "ARK-Other".into(), as_is).fails("product", ProductMismatch, "names no product");
    for (extension, value) in [(&[2], tagged(0x16, b"Milan-B0")), (&[1], integer(1))] {
        snp(|it| drop(it.leaf_extensions.insert(extension, value)), as_is).fails(
            "product",
            ProductMismatch,
            "laid out",
        );
    }
    assert_eq!(snp(as_is, |report| report[0x189] = 0xA0).claims()["product"], "Genoa");
}

#[test]
fn the_signature_covers_the_report_and_its_field_holds_nothing_else() {
    let good = good();
    for offset in [0x4C, 0x50, 0x29F, 0x2A0, 0x2A0 + 48, 0x2E8, 0x2E8 + 48, 0x49F] {
        good.flipped(REPORT, offset).fails("report_signature", BadReportSignature, "did not sign");
    }
    let another_chips = good.changed(|parts| parts[LEAF] = snp(as_is, as_is).parts.remove(LEAF));
    another_chips.fails("report_signature", BadReportSignature, "another chip");
}

#[test]
fn the_key_is_certified_for_each_part_of_the_reported_tcb() {
    for (byte, extension) in [(0, &[3, 1]), (1, &[3, 2]), (6, &[3, 3]), (7, &[3, 8])] {
        snp(as_is, |report| report[0x180 + byte] ^= 1).fails("certified_tcb", TcbMismatch, "certified for bootloader");
        let lacking = snp(|it| drop(it.leaf_extensions.remove(&extension[..])), as_is);
        lacking.fails("certified_tcb", TcbMismatch, "no complete TCB");
    }
}

#[test]
fn turin_has_its_own_layout() {
    let turin = |fmc| {
        let vendor = |it: &mut Blueprint| {
            (it.ark.name, it.ask.name) = ("ARK-Turin".into(), "SEV-Turin".into());
            it.leaf_extensions.extend([(&[1][..], integer(1)), (&[2], tagged(0x16, b"Turin")), (&[3, 9], integer(3))]);
            it.leaf_extensions.insert(&[4], it.chip_id[..8].into());
        };
        snp(vendor, |report| put(report, 0x180, &[fmc, 10, 0, 0xFF, 0, 0, 0, 0xFF, 0x1A, 2, 1]))
    };
    let expected = json!({ "fmc": 3, "bootloader": 10, "tee": 0, "snp": 255, "microcode": 255 });
    assert_eq!(turin(3).claims()["reported_tcb"], expected);
    turin(4).fails("certified_tcb", TcbMismatch, "FMC 4");
}

#[test]
fn a_vcek_names_the_reports_chip() {
    snp(as_is, |report| report[0x1DF] ^= 1).fails("chip_id", ChipIdMismatch, "another chip");
    snp(|it| drop(it.leaf_extensions.remove(&[4][..])), as_is).fails("chip_id", ChipIdMismatch, "names no chip");
    // An id that starts like an OCTET STRING, raw and inside a real one.
    let id: [u8; 64] = std::array::from_fn(|index| if index == 0 { 4 } else { 62 });
    for (certified, reported) in [(id.to_vec(), id), (tagged(4, &id), id), (id.to_vec(), [0; 64])] {
        let chip = snp(|it| drop(it.leaf_extensions.insert(&[4], certified)), |it| put(it, 0x1A0, &reported));
        assert_eq!(chip.claims()["host"], format!("chip:{}", hex::encode(id)));
    }
    for misdeclared in [[&[4, 63], &id[..]].concat(), [&[4, 64], &id[1..]].concat()] {
        let chip = snp(|it| drop(it.leaf_extensions.insert(&[4], misdeclared)), |it| put(it, 0x1A0, &id));
        chip.fails("chip_id", ChipIdMismatch, "names no chip");
    }
}

#[test]
fn a_vlek_names_a_provider_and_no_chip() {
    assert_eq!(snp(vlek, |report| signed_by_vlek(report)).claims()["host"], "provider:cloud.example");
    snp(vlek, as_is).fails("certificate_chain", SigningKeyMismatch, "is a SEV-VLEK");
    snp(as_is, |report| signed_by_vlek(report)).fails("certificate_chain", SigningKeyMismatch, "is a SEV-VCEK");
    let changes: [fn(&mut Blueprint); 3] = [
        |it| it.chip_id[0] = 1,
        |it| drop(it.leaf_extensions.remove(&[5][..])),
        |it| drop(it.leaf_extensions.insert(&[4], vec![1; 64])),
    ];
    for change in changes {
        let spoiled =
            snp(|vendor| [vlek, change].iter().for_each(|step| step(vendor)), |report| signed_by_vlek(report));
        spoiled.fails("chip_id", ChipIdMismatch, "a provider and no chip");
    }
}

#[test]
fn other_chips_certificates_do_not_hide_the_right_one() {
    let crowded = Fixture::real(&milan()).with(shipped("sev", "tests/certs_data/vcek_turin.der"));
    assert_eq!(crowded.with(snp(as_is, as_is).parts.remove(LEAF)).claims()["product"], "Milan");
}

#[test]
fn a_bare_report_is_told_where_its_certificate_is() {
    let bare = Fixture::real(&milan().without("vek.der"));
    let chip = hex::encode(&milan().files["report.bin"][0x1A0..0x1E0]);
    let url = format!("https://kdsintf.amd.com/vcek/v1/Milan/{chip}?blSPL=3&teeSPL=0&snpSPL=8&ucodeSPL=115");
    bare.fails("certificate_chain", MissingCertificate, &url);
    assert_eq!(wanted(&Fixture::real(&milan())), [Wanted::AmdCrl { product: Product::Milan, key: SigningKey::Vcek }]);
    assert_eq!(wanted(&good()), []);
    let with_anothers_crl = Fixture { now: NOW, ..Fixture::real(&milan()).with(good().parts.swap_remove(CRL)) };
    assert!(matches!(wanted(&with_anothers_crl)[..], [Wanted::AmdCrl { .. }]));
    let expired = Fixture { now: "2035-01-01T00:00:00Z".parse().unwrap(), ..with_anothers_crl };
    assert!(matches!(wanted(&expired)[..], [Wanted::Vcek { .. }, ..]));

    let masked = snp(as_is, |report| put(report, 0x1A0, &[0; 64])).without(LEAF);
    masked.fails("certificate_chain", MissingCertificate, "from the host's certificate table");
}

#[test]
fn reports_certificates_and_crls_survive_damage() {
    let good = good();
    [REPORT, LEAF, ASK, CRL].into_iter().for_each(|part| good.survives_damage_to(part));
}
