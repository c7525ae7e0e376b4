use std::sync::LazyLock;

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::rsa::KeySize;
use aws_lc_rs::signature::{KeyPair, RSA_PKCS1_SHA256, RsaKeyPair};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use serde_json::json;

use super::TpmQuote;
use crate::Reason::*;
use crate::bytes::sha256;
use crate::simulate::put;
use crate::testing::*;
use crate::{Expected, Measurement, Policy};

const HCL: usize = 0;
const QUOTE: usize = 1;
const SIGNATURE: usize = 2;
const PCRS: usize = 3;
const NONCE: &[u8] = b"a fresh nonce";
const TRUSTING: &str = "vtpm.allow = true\n";

static TPM: LazyLock<RsaKeyPair> = LazyLock::new(|| RsaKeyPair::generate(KeySize::Rsa2048).unwrap());

fn runtime_claims(key_name: &str) -> Vec<u8> {
    // In PKCS #1, nine bytes of headers come first.
    let modulus = BASE64_URL_SAFE_NO_PAD.encode(&TPM.public_key().as_ref()[9..][..256]);
    json!({ "keys": [{ "kid": key_name, "e": "AQAB", "n": modulus }], "user-data": "ABCD" }).to_string().into()
}

fn bound(claims: &[u8]) -> [u8; 64] {
    let mut data = [0; 64];
    put(&mut data, 0, &sha256(claims));
    data
}

/// Puts the four parts of a wrapping before those of `hardware`. PCR n holds 0xA0 + n, and the first 16 are quoted.
fn wrap(mut hardware: Fixture, tee: u32, claims: &[u8]) -> Fixture {
    let report = if tee == 2 { hardware.parts.remove(0) } else { vec![0; 1184] };
    let words = [0, 1, tee, 1, claims.len() as u32].map(u32::to_le_bytes);
    let hcl = [&b"HCLA\x01"[..], &[0; 27], &report, words.as_flattened(), claims].concat();
    let pcrs: Vec<u8> = (0xA0..0xB8).flat_map(|value| [value; 32]).collect();
    let selection = [0, 0, 0, 1, 0, 0x0B, 3, 0xFF, 0xFF, 0, 0, 32];
    let sizes = [0, 0, 0, NONCE.len() as u8];
    let quote = [TpmQuote::MAGIC, &sizes, NONCE, &[0; 25], &selection, &sha256(&pcrs[..16 * 32])].concat();
    // A bare signature is told by its size alone, so this one has the header that tpm2_quote writes.
    let mut signature = [&[0, 0x14, 0, 0x0B, 1, 0][..], &[0; 256]].concat();
    TPM.sign(&RSA_PKCS1_SHA256, &SystemRandom::new(), &quote, &mut signature[6..]).unwrap();
    hardware.changed(|parts| drop(parts.splice(..0, [hcl, quote, signature, pcrs])))
}

fn on_snp(claims: &[u8], report_data: [u8; 64]) -> Fixture {
    wrap(snp(as_is, |report| put(report, 0x50, &report_data)), 2, claims)
}

fn good() -> Fixture {
    let claims = runtime_claims("HCLAkPub");
    on_snp(&claims, bound(&claims))
}

fn appraise(fixture: &Fixture, policy: &str, nonce: &[u8]) -> Result<crate::Accepted, crate::Rejection> {
    let mut expected = Expected { report_data: [0; 64], measurement: Measurement::Snp(MEASURED) };
    put(&mut expected.report_data, 0, nonce);
    Policy::from_toml(policy).unwrap().appraise(&fixture.genuine(), &expected)
}

#[test]
fn real_wrappings_get_their_verdicts() {
    assert_verdicts(cloister_samples::corpus("azure"));
}

#[test]
fn the_hardware_signs_the_claims() {
    let claims = runtime_claims("HCLAkPub");
    good().flipped(HCL, 1300).fails("runtime_claims", RuntimeClaimsMismatch, "did not sign the claims");
    good().flipped(HCL, 32 + 0x50).fails("report_signature", BadReportSignature, "did not sign");
    let mut with_a_tail = bound(&claims);
    with_a_tail[63] = 1;
    on_snp(&claims, with_a_tail).fails("runtime_claims", RuntimeClaimsMismatch, "did not sign the claims");
    let other_key = runtime_claims("HCLEkPub");
    on_snp(&other_key, bound(&other_key)).fails("runtime_claims", MalformedEvidence, "HCLAkPub");
    good().flipped(HCL, 1228).fails("format", UnsupportedEvidence, "hash type 0");
}

#[test]
fn a_td_is_bound_through_its_quote() {
    let claims = runtime_claims("HCLAkPub");
    let td = wrap(tdx(as_is, |quote| put(quote, 568, &bound(&claims))), 4, &claims);
    assert_eq!(td.claims()["tpm_nonce"], hex::encode(NONCE));
    td.without(4).fails("format", IncompleteEvidence, "TDX quote");
    wrap(tdx(as_is, as_is), 4, &claims).fails("runtime_claims", RuntimeClaimsMismatch, "another report");
}

#[test]
fn the_tpm_signs_the_nonce_and_the_pcrs() {
    let good = good();
    for spoiled in [good.flipped(QUOTE, 10), good.last_byte_flipped(QUOTE), good.last_byte_flipped(SIGNATURE)] {
        spoiled.fails("tpm_quote", BadTpmSignature, "did not sign the TPM quote");
    }
    good.flipped(PCRS, 15 * 32).fails("pcrs", PcrMismatch, "not those that the TPM quoted");
    assert_eq!(good.flipped(PCRS, 16 * 32).claims()["pcrs"].as_object().unwrap().len(), 16);
    good.flipped(QUOTE, 10 + NONCE.len() + 30).fails("format", UnsupportedEvidence, "PCR banks");
    good.changed(|parts| parts[QUOTE].push(1)).fails("format", MalformedEvidence, "other data follows");
}

#[test]
fn the_verdict_says_what_is_missing() {
    let good = good();
    assert_eq!(not_checked(good.genuine().checks()), ["guest_software"]);
    assert_eq!(not_checked(good.without(PCRS).genuine().checks()), ["pcrs", "guest_software"]);
    good.without(SIGNATURE).fails("format", IncompleteEvidence, "256-byte signature");
    good.without(QUOTE).fails("format", IncompleteEvidence, "its TPM quote");
    let unquoted = good.changed(|parts| drop(parts.drain(QUOTE..=PCRS)));
    assert_eq!(not_checked(unquoted.genuine().checks()), ["tpm_quote", "guest_software"]);
    appraise(&unquoted, TRUSTING, &[0xAB, 0xCD]).unwrap();
}

#[test]
fn a_paravisor_must_be_chosen_and_the_nonce_is_the_tpms() {
    let good = good();
    appraise(&good, TRUSTING, NONCE).unwrap();
    appraise(&good, include_str!("../../../policies/appraisal/cloud.toml"), NONCE).unwrap();
    assert_fails(appraise(&good, "", NONCE), "paravisor", ParavisorNotAllowed, "vtpm.allow");
    for other in [&b"a stale nonce"[..], good.genuine().report_data().unwrap()] {
        assert_fails(appraise(&good, TRUSTING, other), "report_data", ReportDataMismatch, "another challenge");
    }
}

#[test]
fn a_pinned_pcr_must_be_quoted_with_its_value() {
    let good = good();
    let pin = |index: u8, value: u8| format!("{TRUSTING}vtpm.pcrs.{index} = '{}'", hex::encode([value; 32]));
    appraise(&good, &pin(4, 0xA4), NONCE).unwrap();
    assert_fails(appraise(&good, &pin(4, 0xA5), NONCE), "pinned_pcrs", MeasurementMismatch, "PCR 4 is a4a4");
    assert_fails(appraise(&good, &pin(20, 0xB4), NONCE), "pinned_pcrs", MeasurementMismatch, "not among");
    assert_fails(
        appraise(&snp(as_is, as_is), &pin(4, 0xA4), &CHALLENGE),
        "pinned_pcrs",
        MeasurementMismatch,
        "not among",
    );
}

#[test]
fn hcl_reports_and_tpm_quotes_survive_damage() {
    let good = good();
    [HCL, QUOTE].into_iter().for_each(|part| good.survives_damage_to(part));
}
