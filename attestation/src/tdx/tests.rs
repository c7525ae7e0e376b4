use cloister_samples::{corpus, packaged, shipped};
use serde_json::{Value, json};

use super::EventLog;
use crate::Reason::*;
use crate::bytes::sha384;
use crate::simulate::put;
use crate::simulate::tdx::{Blueprint, SVN};
use crate::simulate::x509::{EcKey, Template, pem};
use crate::testing::*;
use crate::{Authenticator, Evidence, Validity, Wanted};

const QUOTE: usize = 0;
const COLLATERAL: usize = 1;

// Offsets in a version 4 quote.
const BODY: usize = 48;
const SIGNATURE: usize = 636;
const ATTESTATION_KEY: usize = 700;
const QE_REPORT: usize = 770;
const QE_SIGNATURE: usize = 1154;
const AUTH_DATA: usize = 1220;

fn good() -> Fixture {
    tdx(as_is, as_is)
}

/// Changes the collateral after it was signed.
fn edited(fixture: &Fixture, edit: impl FnOnce(&mut Value)) -> Fixture {
    let mut collateral = serde_json::from_slice(&fixture.parts[COLLATERAL]).unwrap();
    edit(&mut collateral);
    fixture.changed(|parts| parts[COLLATERAL] = collateral.to_string().into())
}

fn platform(vendor: &mut Blueprint) -> &mut Value {
    &mut vendor.tcb_info["tcbLevels"]
}

fn module(vendor: &mut Blueprint) -> &mut Value {
    &mut vendor.tcb_info["tdxModuleIdentities"][0]["tcbLevels"]
}

fn enclave(vendor: &mut Blueprint) -> &mut Value {
    &mut vendor.qe_identity["tcbLevels"]
}

/// Adds a level that needs one more at `pointer`, and gives the old one `status`. It goes last, out of order.
fn supersede(levels: &mut Value, pointer: &str, status: &str) {
    let mut newer = levels[0].clone();
    *newer["tcb"].pointer_mut(pointer).unwrap() = json!(SVN + 1);
    levels[0]["tcbStatus"] = json!(status);
    levels.as_array_mut().unwrap().push(newer);
}

#[test]
fn real_quotes_get_their_verdicts() {
    assert_verdicts(corpus("tdx").into_iter().chain(packaged().into_iter().skip(1)));
}

#[test]
fn only_known_formats_are_read() {
    let good = good();
    let set = |offset, byte| good.changed(|parts| parts[QUOTE][offset] = byte);
    set(0, 6).fails("format", UnsupportedEvidence, "version 6");
    set(2, 3).fails("format", UnsupportedEvidence, "key type 3");
    set(12, 0).fails("format", UnsupportedEvidence, "not made by Intel's quoting enclave");
    set(QE_REPORT - 6, 5).fails("format", UnsupportedEvidence, "type 5 where 6");
    set(AUTH_DATA + 32, 3).fails("format", UnsupportedEvidence, "type 3 where 5");
    good.without(QUOTE).with(shipped("dcap-qvl", "sample/sgx_quote")).fails("format", UnsupportedEvidence, "SGX");
    for (body_type, more) in [(2, 0), (3, 64), (4, 301)] {
        let sized = |more| tdx(as_is, |quote| to_version_5(quote, body_type, &vec![0; more]));
        assert_eq!(sized(more).claims()["body_type"], body_type);
        sized(more + 1).fails("format", MalformedEvidence, "body has");
    }
    tdx(as_is, |quote| to_version_5(quote, 5, &[])).fails("format", UnsupportedEvidence, "type 5");
}

#[test]
fn declared_lengths_fit_and_what_follows_is_dropped() {
    let padded = good().changed(|parts| parts[QUOTE].extend([0x5A; 300]));
    assert_eq!(padded.claims()["report_data"], hex::encode(CHALLENGE));
    for length in [SIGNATURE - 4, QE_REPORT - 4, AUTH_DATA + 34] {
        padded.flipped(QUOTE, length).fails("format", MalformedEvidence, "the TDX quote is damaged");
    }
    good().changed(|parts| parts[QUOTE].truncate(2000)).fails("format", MalformedEvidence, "ends early");
}

#[test]
fn the_chain_ends_at_a_trusted_root_and_is_in_date() {
    good().untrusted().fails("certificate_chain", UntrustedRoot, "simulated");
    good().untrusted().trusting(&good()).fails("certificate_chain", UntrustedRoot, "simulated");
    tdx(|it| it.ca.ca_depth = None, as_is).fails("certificate_chain", BadCertificateChain, "may not issue");
    tdx(|it| it.pck.extensions.clear(), as_is).fails("certificate_chain", BadCertificateChain, "as a PCK does");
    let expired = |template: fn(&mut Blueprint) -> &mut Template, check, name| {
        tdx(|vendor| template(vendor).validity = JUST_ENDED, as_is).fails(check, CertificateExpired, name);
    };
    expired(|it| &mut it.pck, "certificate_chain", "PCK Certificate");
    expired(|it| &mut it.ca, "certificate_chain", "Platform CA");
    expired(|it| &mut it.root, "certificate_chain", "Root CA");
    expired(|it| &mut it.tcb_signer, "collateral", "TCB Signing");
}

/// Another trusted hierarchy: a key, and its chain in PEM with or without a CA between it and the root.
fn certified(leaf: fn(&Blueprint) -> &Template, through_ca: bool) -> (Fixture, EcKey, String) {
    let (vendor, [key, ca_key, root_key]) =
        (Blueprint::up_to_date(VALID).unwrap(), [(); 3].map(|()| EcKey::p256().unwrap()));
    let (issuer, issuer_key) = if through_ca { (&vendor.ca, &ca_key) } else { (&vendor.root, &root_key) };
    let by_root = |template: &Template, key: &EcKey| template.issue(key, &vendor.root, &root_key).unwrap();
    let root = by_root(&vendor.root, &root_key);
    let chain = pem(&leaf(&vendor).issue(&key, issuer, issuer_key).unwrap()) + &pem(&by_root(&vendor.ca, &ca_key));
    (Fixture::under(&root, Vec::new()), key, chain + &pem(&root))
}

#[test]
fn a_pck_comes_from_a_pck_ca() {
    let with_chain = |chain: &str| {
        let mut quote = good().parts.remove(QUOTE);
        quote.splice(AUTH_DATA + 38.., chain.bytes());
        for length in [SIGNATURE - 4, QE_REPORT - 4, AUTH_DATA + 34] {
            let rest = (quote.len() - length - 4) as u32;
            put(&mut quote, length, &rest.to_le_bytes());
        }
        quote
    };
    let (roots, _, chain) = certified(|it| &it.pck, false);
    roots.with(with_chain(&chain)).fails("certificate_chain", BadCertificateChain, "not issued by a PCK CA");
    roots.with(with_chain("")).fails("format", MalformedEvidence, "no PCK certificate");
}

#[test]
fn a_pck_ca_cannot_appoint_a_signer_of_collateral() {
    for (through_ca, words) in [(true, "not signed by Intel's TCB signing key"), (false, "another root")] {
        let (roots, key, chain) = certified(|it| &it.tcb_signer, through_ca);
        let resigned = edited(&good(), |all| {
            let signature = key.sign(all["tcb_info"].as_str().unwrap().as_bytes()).unwrap();
            (all["tcb_info_signature"], all["tcb_info_issuer_chain"]) = (json!(hex::encode(signature)), json!(chain));
        });
        resigned.trusting(&roots).fails("collateral", BadCollateralSignature, words);
    }
}

#[test]
fn each_link_from_the_pck_to_the_body_is_checked_every_time() {
    let warm = Authenticator::new();
    let case = cloister_samples::tdx();
    let real = Fixture::real(&case).changed(|parts| parts.reverse());
    real.judge_with(&warm).unwrap();
    for (offsets, check, reason) in [
        ([QE_REPORT, QE_REPORT + 383, QE_SIGNATURE], "qe_report_signature", BadQeReportSignature),
        ([ATTESTATION_KEY, AUTH_DATA, AUTH_DATA + 31], "attestation_key", AttestationKeyMismatch),
        ([8, BODY + 583, SIGNATURE], "quote_signature", BadQuoteSignature),
    ] {
        for offset in offsets {
            assert_fails(real.flipped(QUOTE, offset).judge_with(&warm), check, reason, "was changed");
        }
    }
    tdx(|it| it.qe_report[383] = 1, as_is).fails("attestation_key", AttestationKeyMismatch, "did not vouch");
}

#[test]
fn without_collateral_there_is_no_status() {
    let bare = good().without(COLLATERAL);
    assert_eq!(not_checked(bare.genuine().checks()), ["revocation", "tcb_status"]);
    assert_eq!(bare.claims().get("tcb_status"), None);
}

#[test]
fn without_collateral_the_quoting_enclave_must_still_be_intels() {
    Fixture::real(&cloister_samples::tdx().without("collateral.json")).genuine();
    for (offset, bits) in [(48, 2), (128, 1), (159, 1), (256, 1)] {
        let bare = tdx(|it| it.qe_report[offset] ^= bits, as_is).without(COLLATERAL);
        bare.fails("qe_identity", QeIdentityMismatch, "production quoting enclave");
    }
}

#[test]
fn half_of_the_collateral_is_refused() {
    let good = good();
    let lacking = |keys: &[&str]| edited(&good, |all| keys.iter().for_each(|&key| all[key] = Value::Null));
    lacking(&["tcb_info"]).fails("collateral", IncompleteCollateral, "/tdx/certification/v4/tcb?fmspc=");
    lacking(&["qe_identity"]).fails("collateral", IncompleteCollateral, "/qe/identity");
    lacking(&["pck_crl"]).fails("revocation", IncompleteCollateral, "pckcrl?ca=platform");
    lacking(&["root_ca_crl"]).fails("revocation", IncompleteCollateral, "IntelSGXRootCA");
    lacking(&["tcb_info_signature"]).fails("format", MalformedEvidence, "no signature");
    let no_signer = lacking(&["tcb_info_issuer_chain", "qe_identity_issuer_chain"]);
    no_signer.fails("collateral", IncompleteCollateral, "issuer chain");
}

#[test]
fn documents_are_signed_by_the_quotes_own_vendor() {
    let good = good();
    for (key, name) in [("tcb_info", "TCB info"), ("qe_identity", "QE identity")] {
        let changed = edited(&good, |all| all[key] = json!(all[key].as_str().unwrap().replace(":1000", ":1001")));
        changed.fails("collateral", BadCollateralSignature, &format!("{name} is not signed"));
    }
    let foreign = good.without(COLLATERAL).and(&tdx(as_is, as_is).without(QUOTE));
    foreign.fails("collateral", BadCollateralSignature, "another root");
}

#[test]
fn documents_are_for_this_platform_and_in_date() {
    tdx(|it| it.tcb_info["fmspc"] = json!("00".repeat(6)), as_is).fails("collateral", CollateralMismatch, "platform");
    tdx(|it| it.tcb_info["pceId"] = json!("0001"), as_is).fails("collateral", CollateralMismatch, "platform");
    tdx(|it| it.tcb_info["id"] = json!("SGX"), as_is).fails("format", CollateralMismatch, "for SGX");
    tdx(|it| it.tcb_info["version"] = json!(2), as_is).fails("format", CollateralMismatch, "version 2");
    tdx(|it| it.tcb_info["tcbType"] = json!(1), as_is).fails("format", UnsupportedEvidence, "a new way");
    tdx(|it| it.qe_identity["id"] = json!("QE"), as_is).fails("format", CollateralMismatch, "for QE");
    for (Validity { from, until }, reason) in [(JUST_ENDED, CollateralExpired), (ABOUT_TO_START, CollateralNotYetValid)]
    {
        let date = |it: &mut Value| (it["issueDate"], it["nextUpdate"]) = (json!(from), json!(until));
        let validity = Validity { from, until };
        tdx(|it| date(&mut it.tcb_info), as_is).fails("collateral", reason, "TCB info");
        tdx(|it| date(&mut it.qe_identity), as_is).fails("collateral", reason, "QE identity");
        tdx(|it| it.root_crl.validity = validity, as_is).fails("revocation", reason, "Root CA");
        tdx(|it| it.pck_crl.validity = validity, as_is).fails("revocation", reason, "Platform CA");
    }
}

#[test]
fn each_crl_is_signed_and_revokes_what_its_issuer_issued() {
    tdx(|it| it.pck_crl.serials = vec![it.pck.serial], as_is).fails("revocation", CertificateRevoked, "PCK Cert");
    tdx(|it| it.root_crl.serials = vec![it.ca.serial], as_is).fails("revocation", CertificateRevoked, "Platform CA");
    tdx(|it| it.root_crl.serials = vec![it.tcb_signer.serial], as_is).fails("revocation", CertificateRevoked, "TCB");
    tdx(|it| (it.root_crl.serials, it.pck_crl.serials) = (vec![it.pck.serial], vec![it.ca.serial]), as_is).genuine();
    let other: Value = serde_json::from_slice(&good().parts[COLLATERAL]).unwrap();
    for key in ["root_ca_crl", "pck_crl"] {
        edited(&good(), |all| all[key] = other[key].clone()).fails("revocation", BadCollateralSignature, "CRL");
    }
}

#[test]
fn the_quoting_enclave_is_intels() {
    let flipped = |offset: usize, bits: u8| tdx(|it| it.qe_report[offset] ^= bits, as_is);
    for (offset, bits) in [(16, 1), (48, 2), (128, 1), (256, 1)] {
        flipped(offset, bits).fails("qe_identity", QeIdentityMismatch, "production quoting enclave");
    }
    // An attribute outside the mask.
    flipped(48, 4).genuine();
    tdx(|it| it.qe_report[258] -= 1, as_is).fails("qe_identity", NoMatchingTcbLevel, "quoting enclave");
}

#[test]
fn every_component_counts_towards_the_platforms_level() {
    let sgx = (0..16).map(|index| format!("/sgxtcbcomponents/{index}/svn"));
    let own = (2..16).map(|index| format!("/tdxtcbcomponents/{index}/svn"));
    for pointer in sgx.chain(own).chain(["/pcesvn".into()]) {
        let superseded = tdx(|it| supersede(platform(it), &pointer, "OutOfDate"), as_is);
        assert_eq!(superseded.claims()["tcb_status"], "OutOfDate", "{pointer}");
    }
    tdx(as_is, |quote| quote[BODY + 2] -= 1).fails("platform_tcb", NoMatchingTcbLevel, "the platform");
    let updated = tdx(|it| supersede(platform(it), "/tdxtcbcomponents/2/svn", "OutOfDate"), |it| it[BODY + 2] += 1);
    assert_eq!(updated.claims()["tcb_status"], "UpToDate");
}

#[test]
fn the_module_is_intels_and_is_judged_by_its_major_version() {
    for offset in [64, 112] {
        tdx(as_is, |quote| quote[BODY + offset] = 1).fails("tdx_module", ModuleIdentityMismatch, "production module");
    }
    tdx(as_is, |quote| quote[BODY + 1] = 2).fails("tdx_module", ModuleIdentityMismatch, "major version 2");
    tdx(as_is, |quote| quote[BODY] -= 1).fails("tdx_module", NoMatchingTcbLevel, "the TDX module");
    let version_0 = |svn| {
        let vendor = |it: &mut Blueprint| platform(it)[0]["tcb"]["tdxtcbcomponents"][1]["svn"] = json!(0);
        tdx(vendor, |quote| put(quote, BODY, &[svn, 0]))
    };
    assert_eq!(version_0(SVN).claims().get("module_status"), None);
    version_0(SVN - 1).fails("platform_tcb", NoMatchingTcbLevel, "the platform");
}

#[test]
fn statuses_and_advisories_combine() {
    let with = |statuses: [&str; 3]| {
        let vendor = |it: &mut Blueprint| {
            for (index, levels) in [platform, module, enclave].into_iter().enumerate() {
                levels(it)[0]["tcbStatus"] = json!(statuses[index]);
                levels(it)[0]["advisoryIDs"] = json!([format!("SA-{index}"), "SA-9"]);
            }
        };
        tdx(vendor, as_is)
    };
    for (own, with_an_old_part) in [
        ("UpToDate", "OutOfDate"),
        ("SWHardeningNeeded", "OutOfDate"),
        ("OutOfDate", "OutOfDate"),
        ("ConfigurationNeeded", "OutOfDateConfigurationNeeded"),
        ("ConfigurationAndSWHardeningNeeded", "OutOfDateConfigurationNeeded"),
    ] {
        assert_eq!(with([own, "UpToDate", "UpToDate"]).claims()["tcb_status"], own);
        assert_eq!(with([own, "OutOfDate", "UpToDate"]).claims()["tcb_status"], with_an_old_part);
        assert_eq!(with([own, "UpToDate", "OutOfDate"]).claims()["tcb_status"], with_an_old_part);
    }
    assert_eq!(with(["UpToDate"; 3]).claims()["advisory_ids"], json!(["SA-0", "SA-1", "SA-2", "SA-9"]));
    for revoked in 0..3 {
        let statuses = std::array::from_fn(|index| if index == revoked { "Revoked" } else { "UpToDate" });
        with(statuses).fails("tcb_status", TcbRevoked, "revoked");
    }
}

#[test]
fn a_crl_of_its_own_chain_is_never_ignored_for_want_of_the_rest() {
    let good = good();
    let collateral: Value = serde_json::from_slice(&good.parts[COLLATERAL]).unwrap();
    let bare = good.without(COLLATERAL);
    bare.with(hex::decode(collateral["pck_crl"].as_str().unwrap()).unwrap()).fails(
        "collateral",
        IncompleteCollateral,
        "lacks",
    );
    bare.with(snp(as_is, as_is).parts.swap_remove(4)).genuine();
}

#[test]
fn collateral_is_wanted_unless_it_is_this_platforms_and_in_date() {
    let wanted = |it: &Fixture| Authenticator::new().wanted(&Evidence::from_parts(&it.parts).unwrap(), it.now).unwrap();
    let case = cloister_samples::tdx();
    assert_eq!(wanted(&Fixture::real(&case)), []);
    let stale = Fixture { now: NOW, ..Fixture::real(&case) };
    assert_eq!(wanted(&stale).len(), 4);
    let with_anothers = wanted(&stale.with(good().parts.swap_remove(COLLATERAL)));
    assert!(matches!(with_anothers[..], [Wanted::TcbInfo { .. }, Wanted::PckCrl { .. }, Wanted::IntelRootCrl]));
}

#[test]
fn a_module_updated_since_launch_advises_a_relaunch() {
    let status = |now: [u8; 3], platform_status: &str, enclave_status: &str| {
        let vendor = |it: &mut Blueprint| {
            supersede(module(it), "/isvsvn", "OutOfDate");
            platform(it)[0]["tcbStatus"] = json!(platform_status);
            enclave(it)[0]["tcbStatus"] = json!(enclave_status);
        };
        let mut more = [0; 64];
        put(&mut more, 0, &now);
        tdx(vendor, |quote| to_version_5(quote, 3, &more)).claims()["tcb_status"].clone()
    };
    assert_eq!(status([SVN + 1, 1, SVN], "UpToDate", "UpToDate"), "TDRelaunchAdvised");
    assert_eq!(status([SVN + 1, 1, SVN], "ConfigurationNeeded", "UpToDate"), "TDRelaunchAdvisedConfigurationNeeded");
    for (now, is_newest) in
        [([SVN, 1, SVN], false), ([SVN + 1, 1, SVN - 1], false), ([SVN + 1, 1, SVN + 1], true), ([SVN, 0, SVN], true)]
    {
        assert_eq!(status(now, "UpToDate", "UpToDate"), if is_newest { "TDRelaunchAdvised" } else { "OutOfDate" });
    }
    assert_eq!(status([SVN + 1, 1, SVN], "OutOfDate", "UpToDate"), "OutOfDate");
    assert_eq!(status([SVN + 1, 1, SVN], "UpToDate", "OutOfDate"), "OutOfDate");
}

/// A log of EV_IPL events, each a log index, what was measured and what was written down.
fn log(events: &[(u8, &str, &str)]) -> Vec<u8> {
    let header = [&b"Spec ID Event03\0"[..], &[0; 8], &[1, 0, 0, 0, 0x0C, 0, 48, 0, 0]].concat();
    let mut log = [&[1, 0, 0, 0, 3, 0, 0, 0][..], &[0; 20], &[header.len() as u8, 0, 0, 0], &header].concat();
    for (index, measured, written) in events {
        log.extend([*index, 0, 0, 0, 0x0D, 0, 0, 0, 1, 0, 0, 0, 0x0C, 0]);
        log.extend([&sha384(measured.as_bytes())[..], &[written.len() as u8, 0, 0, 0], written.as_bytes()].concat());
    }
    log
}

/// A TD that measured `quiet` into RTMR2.
fn booted() -> Fixture {
    tdx(as_is, |quote| put(quote, BODY + 424, &sha384([[0; 48], sha384(b"quiet")].as_flattened())))
}

#[test]
fn only_events_that_replay_to_the_quote_are_listed() {
    let listed = |events: &[_]| {
        let claims = booted().with(log(events)).claims();
        let event = &claims["boot_events"][0];
        json!([claims["ccel_matches"][2], event["description"], event["data_verified"]])
    };
    assert_eq!(listed(&[(3, "quiet", "quiet")]), json!([true, "quiet", true]));
    assert_eq!(listed(&[(3, "quiet", "kernel_cmdline: quiet\0")]), json!([true, "quiet", true]));
    let labelled = booted().with(log(&[(3, "quiet", "kernel_cmdline: quiet\0")])).claims();
    assert_eq!(labelled["boot_events"][0]["kind"], "EV_IPL kernel_cmdline");
    assert_eq!(listed(&[(3, "quiet", "a lie")]), json!([true, "a lie", false]));
    assert_eq!(listed(&[(3, "a lie", "a lie")]), json!([false, null, null]));
    assert_eq!(not_checked(booted().with(log(&[])).genuine().checks()), ["event_log"]);
}

#[test]
fn an_events_kind_cannot_hide_part_of_its_text() {
    const KIND: usize = 69;
    let line = format!("quiet {} init=/bin/sh", "x".repeat(120));
    let booted = tdx(as_is, |quote| put(quote, BODY + 424, &sha384([[0; 48], sha384(line.as_bytes())].as_flattened())));
    for (kind, name) in [(0x0D_u32, "EV_IPL"), (0x06, "EV_EVENT_TAG"), (0x8000_000A, "EV_EFI_PLATFORM_FIRMWARE_BLOB2")]
    {
        let mut log = log(&[(3, &line, &line)]);
        put(&mut log, KIND, &kind.to_le_bytes());
        let event = &booted.with(log).claims()["boot_events"][0];
        assert_eq!(json!([event["kind"], event["description"]]), json!([name, line]));
    }
}

#[test]
fn a_damaged_or_endless_log_is_refused() {
    let booted = booted();
    booted.with(log(&[(5, "", "")])).fails("format", MalformedEvidence, "names no RTMR");
    booted.with(&log(&[(1, "", "cut")])[..100]).fails("format", MalformedEvidence, "event log is damaged");
    booted.with(log(&[(1, "", ""); 10_000])).genuine();
    booted.with(log(&vec![(1, "", ""); 10_001])).fails("format", LimitExceeded, "10000 events");
    booted.with(log(&[])).changed(|parts| parts[2][56] = 9).fails("format", LimitExceeded, "8 digest algorithms");
}

#[test]
fn real_logs_replay() {
    for case in corpus("eventlog") {
        let log = EventLog::parse(&case.files["ccel.bin"]).unwrap();
        assert_eq!(json!(log.replay()), case.expect["rtmrs"], "{}", case.name);
    }
}

#[test]
fn quotes_collateral_and_logs_survive_damage() {
    let whole = booted().with(log(&[(3, "quiet", "quiet")]));
    (0..3).for_each(|part| whole.survives_damage_to(part));
}
