use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
use cloister_samples::{milan, shipped};
use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::Reason::*;
use crate::simulate::x509::pem as to_pem;
use crate::testing::*;

const VCEK_GUID: u128 = 0x63da758d_e664_4564_adc5_f4b93be8accd;
const VCEK_GUID_MIXED_ENDIAN: u128 = 0x8d75da63_64e6_6445_adc5_f4b93be8accd;
const ASK_GUID: u128 = 0x4ab7b379_bbac_4fe4_a02f_05aef327c782;
const ARK_GUID: u128 = 0xc0b406a4_a803_4952_9743_3fb6014cd0ae;

/// The chain in PEM, the report and the VCEK in DER.
fn real_snp() -> Fixture {
    Fixture::real(&milan())
}

fn wrapped(text: &str, width: usize, separator: &str) -> String {
    let lines: Vec<_> = text.as_bytes().chunks(width).map(|line| str::from_utf8(line).unwrap()).collect();
    lines.join(separator)
}

/// One text as editors and shells save it.
fn saved(text: &str) -> Vec<Vec<u8>> {
    let windows = format!("\u{FEFF}{}\r\n", text.replace('\n', "\r\n"));
    let utf16 = |bytes: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(bytes).collect();
    let others = [text.into(), format!("\n  {text} \n\n"), format!("{text}\0\0\0"), windows.clone()];
    others.map(String::into_bytes).into_iter().chain([utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)]).collect()
}

/// Every form of `part` that must read the same.
fn forms(part: &[u8]) -> Vec<Vec<u8>> {
    let (hex, base64) = (hex::encode(part), BASE64_STANDARD.encode(part));
    let mut texts = vec![
        wrapped(&hex, 60, "\n"),
        wrapped(&hex.to_uppercase(), 2, ":"),
        format!("0x{}", wrapped(&hex, 2, ", 0x")),
        format!("0x{hex}"),
        wrapped(&base64, 76, "\n"),
        BASE64_URL_SAFE_NO_PAD.encode(part),
        json!(base64).to_string(),
        json!([base64]).to_string(),
    ];
    texts.extend(str::from_utf8(part).map(String::from));
    let padded = [part, &[0; 4096]].concat();
    texts.iter().flat_map(|text| saved(text)).chain([padded, [part, b"\r\n"].concat()]).collect()
}

fn table(entries: &[(u128, &[u8])]) -> Vec<u8> {
    let (mut table, mut contents) = (Vec::new(), Vec::<u8>::new());
    for (guid, content) in entries {
        table.extend(guid.to_be_bytes());
        table.extend(
            [24 * (entries.len() + 1) + contents.len(), content.len()].map(|it| (it as u32).to_le_bytes()).concat(),
        );
        contents.extend(*content);
    }
    [table, vec![0; 24], contents, vec![0; 500]].concat()
}

#[test]
fn every_form_of_every_part_gives_the_clean_verdict() {
    let authenticator = crate::Authenticator::new();
    let verdict = |fixture: &Fixture| fixture.judge_with(&authenticator).map(|it| format!("{it:?}"));
    for clean in [real_snp(), Fixture::real(&cloister_samples::tdx())] {
        let expected = verdict(&clean).unwrap();
        for (part, bytes) in clean.parts.iter().enumerate() {
            for (number, form) in forms(bytes).into_iter().enumerate() {
                let outcome = verdict(&clean.changed(|parts| parts[part] = form));
                assert_eq!(outcome.unwrap_or_else(|why| panic!("form {number} of part {part}: {why}")), expected);
            }
        }
    }
}

#[test]
fn order_and_copies_do_not_matter() {
    let clean = snp(as_is, as_is);
    let (twice, expected) = ([&clean.parts[..], &clean.parts].concat(), clean.claims());
    for_all(Just(twice).prop_shuffle(), |parts| assert_eq!(Fixture { parts, ..clean.clone() }.claims(), expected));
}

#[test]
fn certificates_come_joined_commented_or_in_a_hosts_table() {
    let clean = real_snp();
    let [chain, report, leaf] = clean.parts.clone().try_into().unwrap();
    let [ask, ark] = pem::decode(&chain).unwrap().try_into().unwrap();
    let (leaf_pem, chain) = (to_pem(&leaf), String::from_utf8(chain).unwrap());
    for certificates in [
        [&ark[..], &leaf, &ask].concat(),
        format!("subject=CN = SEV-VCEK\n{leaf_pem}# AMD's chain - as served\n{chain}").into(),
        format!("{leaf_pem}{chain}").replace('\n', " ").into(),
        format!("{leaf_pem}{chain}").replace('\n', "\n    ").into(),
        table(&[(ARK_GUID, &ark), (7, b"a vendor's own entry"), (VCEK_GUID, &leaf), (ASK_GUID, &ask)]),
        table(&[(VCEK_GUID_MIXED_ENDIAN, leaf_pem.as_bytes()), (ASK_GUID, chain.as_bytes())]),
    ] {
        assert_eq!(clean.changed(|parts| *parts = vec![certificates, report.clone()]).claims(), clean.claims());
    }
    clean.with(table(&[])).genuine();
    clean.with(&table(&[(VCEK_GUID, &leaf)])[..500]).fails("format", MalformedEvidence, "lies outside");
}

#[test]
fn a_report_comes_inside_the_firmwares_response() {
    let clean = real_snp();
    let response = [&[0, 0, 0, 0, 0xA0, 4, 0, 0][..], &[0; 24], &clean.parts[1], &[0; 2784]].concat();
    assert_eq!(clean.without(1).with(response).claims(), clean.claims());
}

#[test]
fn intels_answers_come_as_served_or_pretty_printed() {
    let case = cloister_samples::tdx();
    let all: Value = serde_json::from_slice(&case.files["collateral.json"]).unwrap();
    let text = |key: &str| all[key].as_str().unwrap();
    let served = |name, key: &str| {
        format!("{{\"{name}\":{},\"signature\":\"{}\"}}", text(key), text(&format!("{key}_signature")))
    };
    let separate = Fixture::real(&case.clone().without("collateral.json"))
        .with(served("tcbInfo", "tcb_info").replace(",\"", ",\r\n  \""))
        .with(served("enclaveIdentity", "qe_identity"))
        .with(text("tcb_info_issuer_chain"))
        .with(text("root_ca_crl"))
        .with(to_pem(&hex::decode(text("pck_crl")).unwrap()).replace("CERTIFICATE", "X509 CRL"));
    assert_eq!(separate.claims(), Fixture::real(&case).claims());
}

#[test]
fn damage_is_named() {
    let clean = real_snp();
    let (chain, report) = (str::from_utf8(&clean.parts[0]).unwrap(), &clean.parts[1]);
    let (hex, base64) = (hex::encode(report), BASE64_STANDARD.encode(report));
    let collateral = &cloister_samples::tdx().files["collateral.json"];
    for (part, reason, words) in [
        (&hex.as_bytes()[1..], MalformedEvidence, "a digit is missing"),
        (hex.replacen('0', "O", 1).as_bytes(), MalformedEvidence, "the character `O`"),
        (&hex.as_bytes()[..2000], MalformedEvidence, "the SNP report is damaged: it ends early"),
        (&base64.as_bytes()[..1001], MalformedEvidence, "cut short"),
        (base64.replacen('A', "*", 1).as_bytes(), MalformedEvidence, "the character `*`"),
        (&chain.as_bytes()[..1000], MalformedEvidence, "no END line"),
        (chain.replacen("MII", "M?I", 1).as_bytes(), MalformedEvidence, "not valid base64"),
        (chain.replace("CERTIFICATE", "PRIVATE KEY").as_bytes(), UnsupportedEvidence, "PRIVATE KEY"),
        (&clean.parts[2][..700], MalformedEvidence, "cut short"),
        (&[b"```json\n", &collateral[..]].concat(), MalformedEvidence, "expected value at line 1 column 1"),
        (&collateral[..5000], MalformedEvidence, "the collateral is damaged"),
        (&shipped("dcap-qvl", "sample/tdx_quote"), AmbiguousEvidence, "two different reports or quotes"),
        (b"Notes from the audit.", UnrecognisedInput, "not a report"),
        (br#"{"some": "other JSON"}"#, UnrecognisedInput, "not a report"),
        (br#"["a list", "of words"]"#, MalformedEvidence, "not evidence"),
    ] {
        clean.with(part).fails("format", reason, words);
    }
}

#[test]
fn input_is_read_up_to_each_limit_and_no_further() {
    let clean = real_snp();
    let room = MAX_EVIDENCE_BYTES - clean.parts.concat().len();
    let bytes = |count| clean.with(vec![0; count]);
    let parts = |count| clean.changed(|parts| parts.resize(count, clean.parts[1].clone()));
    let encoded =
        |times| clean.changed(|parts| (0..times).for_each(|_| parts[1] = BASE64_STANDARD.encode(&parts[1]).into()));
    // Each differs in the last byte of its signature, and is not in the report's chain.
    let turin = shipped("sev", "tests/certs_data/vcek_turin.der");
    let strangers = (0..=u8::MAX).map(|last| [&turin[..turin.len() - 1], &[last]].concat());
    let certificates = |count: usize| clean.changed(|parts| parts.extend(strangers.clone().take(count - 3)));
    let limits: [(&dyn Fn(usize) -> Fixture, _, _); 4] = [
        (&bytes, room, "4 MiB"),
        (&parts, MAX_PARTS, "128 parts"),
        (&encoded, MAX_NESTING, "3 times over"),
        (&certificates, MAX_CERTIFICATES, "64 certificates"),
    ];
    for (with, most, words) in limits {
        with(most).genuine();
        with(most + 1).fails("format", LimitExceeded, words);
    }
    clean.with(json!(vec![""; MAX_PARTS]).to_string()).fails("format", LimitExceeded, "128 parts");
    clean.with("[".repeat(1 << 20)).fails("format", UnrecognisedInput, "not a report");
}

#[test]
fn certificates_and_collateral_have_limits_of_their_own() {
    use crate::simulate::x509::{sequence, tagged};
    let der = |first_tag, size| sequence(&[sequence(&[tagged(first_tag, &vec![1; size])])]);
    real_snp().with(der(0xA0, MAX_CERTIFICATE_BYTES)).fails("format", LimitExceeded, "16 KiB each");
    real_snp().with(der(2, MAX_ISSUE_BYTES)).fails("format", LimitExceeded, "512 KiB each");
    let many = real_snp().changed(|parts| parts.extend((0..=MAX_ISSUES).map(|more| der(2, 200 + more))));
    many.fails("format", LimitExceeded, "16 CRLs");
}

#[test]
fn encodings_and_tables_survive_damage() {
    let clean = real_snp();
    clean.survives_damage_to(0);
    let leaf = &clean.parts[2];
    for form in [table(&[(VCEK_GUID, leaf)]), hex::encode(leaf).into(), saved(&BASE64_STANDARD.encode(leaf)).remove(4)]
    {
        clean.without(2).with(form).survives_damage_to(2);
    }
}
