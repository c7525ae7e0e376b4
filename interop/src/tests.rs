//! Each library gives our verdict on every case that it can judge, or the difference is named here.

use anyhow::Result;
use cloister_attestation::simulate::{Launch, Processor};
use cloister_attestation::*;
use cloister_samples::{Case, corpus, milan, packaged};
use dcap_qvl::verify::{QuoteVerifier, VerifiedReport};

use crate::{sev, snp_parts};

fn ours(case: &Case) -> Result<Genuine, Reason> {
    let judge = |evidence| Authenticator::new().authenticate(&evidence, &Roots::vendors(), case.at.parse().unwrap());
    Evidence::from_parts(&case.parts()).and_then(judge).map_err(|rejection| rejection.reason())
}

fn cases_with(file: &str) -> Vec<Case> {
    let all = ["snp", "tdx", "azure"].into_iter().flat_map(corpus).chain(packaged());
    // Neither library reads Azure's wrapping, but both can judge what is inside it.
    let unwrapped = all.map(|case| match case.files.get("hcl_report.bin").map(|hcl| hcl[32..1216].to_vec()) {
        Some(report) if case.expect["tee"] == "snp" => case.with("report.bin", report),
        _ => case,
    });
    unwrapped.filter(|case| case.files.contains_key(file)).collect()
}

fn flipped(case: &Case, file: &str, offset: usize) -> Case {
    let mut bytes = case.files[file].clone();
    bytes[offset] ^= 1;
    case.clone().with(file, bytes)
}

/// Its switches for debug and service TDs are policy, which is a later step for us.
fn dcap_qvl(case: &Case) -> Result<VerifiedReport> {
    let collateral = serde_json::from_slice(&case.files["collateral.json"])?;
    let verifier = QuoteVerifier::new_prod().allow_debug(true).allow_service_td(true);
    verifier.verify(&case.files["quote.bin"], &collateral, case.at.parse::<Timestamp>()?.unix())
}

#[test]
fn sev_agrees_on_each_report() {
    for case in cases_with("report.bin") {
        match (ours(&case), sev(&snp_parts(&case).unwrap())) {
            (Ok(genuine), Ok(theirs)) => {
                let Some(Cpu::Snp(ours)) = &genuine.claims().cpu else { panic!("{} is not SNP", case.name) };
                assert_eq!((*ours.measurement, *ours.report_data), (theirs.measurement, theirs.report_data));
                assert_eq!((*ours.chip_id, *ours.host_data), (theirs.chip_id, theirs.host_data));
                assert_eq!((ours.vmpl, ours.debug), (theirs.vmpl, theirs.policy.debug_allowed()));
                let (a, b) = (ours.reported_tcb, theirs.reported_tcb);
                assert_eq!(
                    (a.fmc, a.bootloader, a.tee, a.snp, a.microcode),
                    (b.fmc, b.bootloader, b.tee, b.snp, b.microcode)
                );
            }
            (Err(Reason::BadReportSignature | Reason::BadCertificateChain), Err(_)) => {}
            // It takes no time, and so reads no certificate's dates.
            (Err(Reason::CertificateExpired), Ok(_)) => assert_eq!(case.name, "snp/milan-v3-vlek-expired"),
            (ours, theirs) => panic!("{}: we say {:?}, and sev {:?}", case.name, ours.err(), theirs.err()),
        }
    }
}

/// It verifies the report as it would write it again, so the bytes that it does not keep are free to change.
#[test]
fn sev_misses_changes_to_reserved_bytes_and_to_no_others() {
    let (case, mut missed) = (milan(), Vec::new());
    for offset in 0..0x2A0 {
        let changed = flipped(&case, "report.bin", offset);
        assert!(ours(&changed).is_err(), "we miss byte {offset:#x}");
        missed.extend(sev(&snp_parts(&changed).unwrap()).is_ok().then_some(offset));
    }
    let reserved_in_each_tcb = [0x38, 0x180, 0x1E0, 0x1F0].into_iter().flat_map(|tcb| tcb + 2..tcb + 6);
    assert_eq!(missed, reserved_in_each_tcb.collect::<Vec<_>>());
}

/// This shows both that the simulator writes real structures, and that `sev` takes any root that signed itself.
#[test]
fn sev_accepts_a_simulated_report_as_if_it_were_amds() {
    let now = Timestamp::from_unix(1_800_000_000);
    let parts = Processor::generate(now).unwrap().attest(&Launch::new(Measurement::Snp([1; 48])), &[7; 64]).unwrap();
    let theirs = sev(parts.first_chunk().unwrap()).unwrap();
    assert_eq!((theirs.measurement, theirs.report_data), ([1; 48], [7; 64]));
    let ours = Authenticator::new().authenticate(&Evidence::from_parts(&parts).unwrap(), &Roots::vendors(), now);
    assert_eq!(ours.unwrap_err().reason(), Reason::UntrustedRoot);
}

/// It cannot judge a quote without collateral.
#[test]
fn dcap_qvl_agrees_on_each_quote() {
    for case in cases_with("collateral.json") {
        let name = &case.name;
        match (ours(&case), dcap_qvl(&case).map_err(|error| format!("{error:#}").to_lowercase())) {
            (Ok(genuine), Ok(mut theirs)) => {
                let Some(Cpu::Tdx(ours)) = &genuine.claims().cpu else { panic!("{name} is not TDX") };
                let (tcb, body) = (ours.tcb.as_ref().unwrap(), theirs.report.as_td10().unwrap());
                assert_eq!((*ours.body.mrtd, *ours.body.report_data), (body.mr_td, body.report_data), "{name}");
                assert_eq!(ours.body.rtmrs.map(|it| *it), [body.rt_mr0, body.rt_mr1, body.rt_mr2, body.rt_mr3]);
                assert_eq!((tcb.tcb_status.to_string(), &ours.ppid[..]), (theirs.status, &theirs.ppid[..]), "{name}");
                theirs.advisory_ids.sort();
                assert_eq!(tcb.advisory_ids, theirs.advisory_ids, "{name}");
            }
            // It has no switch for this attribute. We call such a quote genuine, and the default policy refuses it.
            (Ok(genuine), Err(why)) if why.contains("sept_ve_disable") => {
                let refusal = Policy::default().review(&genuine, None, None).unwrap_err();
                let names_it = |check: &Check| check.status == Status::Failed && check.detail.contains("SEPT_VE");
                assert!(refusal.checks().iter().any(names_it), "{name}");
            }
            (Err(Reason::NoMatchingTcbLevel), Err(why)) if why.contains("no matching tcb level") => {}
            (Err(Reason::CollateralExpired), Err(why)) if why.contains("expired") => {}
            (ours, theirs) => panic!("{name}: we say {:?}, and dcap-qvl {:?}", ours.err(), theirs.err()),
        }
    }
}

/// Header, body, signature, attestation key, the quoting enclave's report, its signature and the authentication data.
#[test]
fn dcap_qvl_agrees_on_each_changed_byte() {
    let case = cloister_samples::tdx();
    for offset in (0..632).chain(636..764).chain(770..1252) {
        let changed = flipped(&case, "quote.bin", offset);
        assert_eq!((ours(&changed).is_ok(), dcap_qvl(&changed).is_ok()), (false, false), "byte {offset}");
    }
}
