use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::json;

use super::{DICE_ARC, FWID_PREFIX, GpuReport, Manifest};
use crate::Reason::*;
use crate::bytes::sha384;
use crate::simulate::x509::{EcKey, Template, extension};
use crate::testing::*;
use crate::{Assurance, Check, Expected, Measurement, Policy, Rejection};

const REPORT: usize = 0;
const LEAF: usize = 1;
const DEVICE_CA: usize = 2;
const VBIOS_MANIFEST: usize = 4;
const DRIVER_MANIFEST: usize = 5;
const VBIOS: &str = "96.00.5E.00.01";
const DRIVER: &str = "550.54.15";
const FIRMWARE: [u8; 48] = [0xF1; 48];

/// A GPU under a test root. Its measurement block n holds n.
struct Gpu {
    key: EcKey,
    root: (Template, EcKey),
    /// Leaf, device CA and root.
    chain: [Vec<u8>; 3],
}

impl Gpu {
    fn new() -> Self {
        let [key, ca_key, root_key] = [(); 3].map(|()| EcKey::p384().unwrap());
        let (root, ca) = (Template::new("Root", 1, Some(2), VALID), Template::new("GH100 BROM", 2, Some(0), VALID));
        let mut leaf = Template::new("GH100 FMC", 3, None, VALID);
        leaf.extensions.push(extension(DICE_ARC, &[], false, &[FWID_PREFIX, &FIRMWARE].concat()));
        let chain = [
            leaf.issue(&key, &ca, &ca_key),
            ca.issue(&ca_key, &root, &root_key),
            root.issue(&root_key, &root, &root_key),
        ];
        Self { key, root: (root, root_key), chain: chain.map(Result::unwrap) }
    }

    fn report(&self, nonce: &[u8], firmware: &[u8], blocks: [u8; 2]) -> Vec<u8> {
        let record = blocks.map(|block| [&[block, 1, 51, 0, 1, 48, 0][..], &[block; 48]].concat()).concat();
        let field = |kind: u8, value: &[u8]| [&[kind, 0, value.len() as u8, 0], value].concat();
        let fields =
            [field(3, DRIVER.as_bytes()), field(6, &[0, 0x5E, 0, 0x96, 1, 0, 0, 0]), field(20, firmware)].concat();
        let response = [&[0x11, 0x60, 0, 0, 2, record.len() as u8, 0, 0][..], &record, &[9; 32]].concat();
        let signed = [GpuReport::MAGIC, &nonce[..32], &[0], &response, &[fields.len() as u8, 0], &fields].concat();
        [&signed[..], &self.key.sign(&signed).unwrap()].concat()
    }

    /// Written in canonical form, so that signing it does not lean on the code under test.
    fn manifest(&self, version: &str, index: u8, value: u8) -> Vec<u8> {
        let (key, hash) = (EcKey::p384().unwrap(), hex::encode([value; 48]));
        let signer = Template::new("Manifests", 4, None, VALID).issue(&key, &self.root.0, &self.root.1).unwrap();
        let content = format!(
            "<SoftwareIdentity><Meta colloquialVersion=\"{version}\"></Meta><Payload>\
             <Resource Hash0=\"{hash}\" active=\"True\" index=\"{index}\"></Resource>\
             <Resource Hash0=\"00\" active=\"False\" index=\"9\"></Resource></Payload>"
        );
        let digest = BASE64_STANDARD.encode(sha384(format!("{content}</SoftwareIdentity>").as_bytes()));
        let info = format!("<SignedInfo><Reference><DigestValue>{digest}</DigestValue></Reference></SignedInfo>");
        let [signature, signer] = [key.sign(info.as_bytes()).unwrap(), signer].map(|it| BASE64_STANDARD.encode(it));
        let xml = format!(
            "{content}<Signature>{info}<SignatureValue>{signature}</SignatureValue><KeyInfo><X509Data>\
             <X509Certificate>{signer}</X509Certificate></X509Data></KeyInfo></Signature></SoftwareIdentity>"
        );
        xml.into()
    }

    fn evidence(&self, nonce: &[u8]) -> Fixture {
        let manifests = [self.manifest(VBIOS, 0, 1), self.manifest(DRIVER, 1, 2)];
        Fixture::under(&self.chain[2], [&[self.report(nonce, &FIRMWARE, [1, 2])][..], &self.chain, &manifests].concat())
    }
}

fn good() -> Fixture {
    Gpu::new().evidence(&CHALLENGE)
}

fn with_manifest_edited(fixture: &Fixture, from: &str, to: &str) -> Fixture {
    let xml = String::from_utf8(fixture.parts[VBIOS_MANIFEST].clone()).unwrap();
    assert!(xml.contains(from));
    fixture.changed(|parts| parts[VBIOS_MANIFEST] = xml.replace(from, to).into())
}

fn review(fixture: &Fixture, policy: &str) -> Result<Vec<Check>, Rejection> {
    Policy::from_toml(policy).unwrap().review(&fixture.genuine(), Some(&CHALLENGE), None)
}

#[test]
fn real_reports_get_their_verdicts() {
    assert_verdicts(cloister_samples::corpus("nvidia"));
}

#[test]
fn the_verdict_says_what_a_gpu_cannot_prove() {
    assert_eq!(not_checked(good().genuine().checks()), ["gpu_revocation", "gpu_attachment"]);
    let expected = Expected { report_data: CHALLENGE, measurement: Measurement::Snp(MEASURED) };
    assert_fails(Policy::default().appraise(&good().genuine(), &expected), "measurement", CpuRequired, "of the VM");
}

#[test]
fn a_certified_device_signs_request_and_response() {
    let gpu = Gpu::new();
    let good = gpu.evidence(&CHALLENGE);
    for spoiled in [good.flipped(REPORT, 4), good.flipped(REPORT, 60), good.last_byte_flipped(REPORT)] {
        spoiled.fails("gpu_report_signature", BadReportSignature, "it was changed");
    }
    good.without(LEAF).fails("gpu_report_signature", MissingCertificate, "chain is missing");
    good.last_byte_flipped(DEVICE_CA).fails("gpu_certificate_chain", BadCertificateChain, "GH100 BROM");
    good.untrusted().fails("gpu_certificate_chain", UntrustedRoot, "not trusted");
    let reporting = |firmware, blocks| good.without(REPORT).with(gpu.report(&CHALLENGE, firmware, blocks));
    reporting(&[0; 48], [1, 2]).fails("gpu_firmware_id", TcbMismatch, "other firmware");
    reporting(&FIRMWARE, [1, 1]).fails("format", MalformedEvidence, "block 1 twice");
    good.changed(|parts| parts[REPORT].extend([0x5A; 9])).genuine();
}

#[test]
fn a_manifest_is_signed_and_for_a_reported_version() {
    let gpu = Gpu::new();
    let good = gpu.evidence(&CHALLENGE);
    let edited = |from, to| with_manifest_edited(&good, from, to);
    edited("Hash0=\"01", "Hash0=\"02").fails("gpu_manifest", BadCollateralSignature, "not as it was signed");
    edited("<Reference>", "<Reference URI=\"#a\">").fails("gpu_manifest", BadCollateralSignature, "not as it was");
    edited("</Payload>", "</Payload><Payload/>").fails("format", MalformedEvidence, "exactly one Payload");
    edited("\"></Meta>", "\" /><!-- the same in canonical form -->").genuine();
    good.with(gpu.manifest("1.0", 0, 1)).fails("gpu_manifest", CollateralMismatch, "version 1.0");
    good.with(Gpu::new().manifest(VBIOS, 0, 1)).fails("gpu_manifest", BadCertificateChain, "\"Manifests\"");
}

#[test]
fn xml_past_the_limits_is_refused() {
    let edited = |from, to: &str| with_manifest_edited(&good(), from, to);
    for filler in ["<a>".repeat(400), " ".repeat(128 << 10), "=".repeat(4097), "<a xmlns='b'/>".repeat(33)] {
        edited("<Payload>", &format!("<Payload>{filler}")).fails("format", LimitExceeded, "GPU manifest");
    }
    let with_entities = "<!DOCTYPE a [<!ENTITY b 'c'>]><SoftwareIdentity>";
    edited("<SoftwareIdentity>", with_entities).fails("format", MalformedEvidence, "DTD");
}

#[test]
fn the_policy_needs_both_manifests_to_match() {
    let gpu = Gpu::new();
    let good = gpu.evidence(&CHALLENGE);
    review(&good, "").unwrap();
    for (part, version) in [(VBIOS_MANIFEST, VBIOS), (DRIVER_MANIFEST, DRIVER)] {
        let lacking = good.without(part);
        assert_fails(review(&lacking, ""), "gpu_measurements", CollateralRequired, version);
        assert!(not_checked(&review(&lacking, "gpu.require_manifests = false").unwrap()).contains(&"gpu_measurements"));
        // Another value, and a block that the report lacks.
        for index in [0, 7] {
            let differing = lacking.with(gpu.manifest(version, index, 3));
            assert_fails(review(&differing, ""), "gpu_measurements", GpuMeasurementMismatch, &format!("[{index}]"));
        }
    }
}

#[test]
fn the_video_decoders_firmware_counts_unless_the_decoder_is_off() {
    let gpu = Gpu::new();
    let manifest = Manifest::parse(str::from_utf8(&gpu.manifest(DRIVER, 35, 1)).unwrap()).unwrap();
    let mut report = GpuReport::parse(&gpu.report(&CHALLENGE, &FIRMWARE, [1, 36])).unwrap();
    assert_eq!(manifest.compare(&report).mismatched_indexes, [35]);
    report.video_decoder_off = true;
    assert!(manifest.compare(&report).mismatched_indexes.is_empty());
}

#[test]
fn the_policy_can_list_devices() {
    let good = good();
    let id = &good.claims()["device_id"];
    review(&good, &format!("[gpu]\ndevices = ['GH100']\ndevice_ids = [{id}]")).unwrap();
    assert_fails(review(&good, "gpu.devices = ['GB100']"), "devices", ConfigurationMismatch, "GH100");
    assert_fails(review(&good, "gpu.device_ids = []"), "device_ids", ConfigurationMismatch, "not listed");
}

#[test]
fn a_collection_answers_one_challenge_and_counts_each_gpu_once() {
    let (vm, gpu) = (snp(as_is, as_is), Gpu::new());
    let one = vm.and(&gpu.evidence(&CHALLENGE));
    review(&one.and(&good()), "gpu.min_count = 2").unwrap();
    assert_fails(review(&one, "gpu.min_count = 2"), "gpu_count", GpuRequired, "there are 1");
    one.with(gpu.report(&CHALLENGE, &FIRMWARE, [2, 1])).fails("format", AmbiguousEvidence, "one GPU");

    let replayed = vm.and(&gpu.evidence(&[8; 32]));
    assert_fails(review(&replayed, ""), "gpu_nonce", ReportDataMismatch, "replayed");
    let unprompted = Policy::default().review(&replayed.genuine(), None, None);
    assert_fails(unprompted, "gpu_nonce", ReportDataMismatch, "replayed");
}

#[test]
fn one_simulated_part_makes_the_collection_simulated() {
    let real = Fixture::real(&cloister_samples::milan());
    let both = Fixture { now: NOW, ..real.and(&good()) };
    assert_eq!(both.genuine().assurance(), Assurance::Simulated);
    assert_eq!(json!([both.claims()["product"], both.claims()["gpus"][0]["device"]]), json!(["Milan", "GH100"]));
}

#[test]
fn reports_and_manifests_survive_damage() {
    let good = good().without(DRIVER_MANIFEST);
    [REPORT, VBIOS_MANIFEST].into_iter().for_each(|part| good.survives_damage_to(part));
}
