use std::fs;
use std::path::Path;

use serde_json::Value;

use super::snp::{Kind, LaunchDigest, Layout, Section};
use super::*;

#[test]
fn recorded_snp_launches_match() {
    let Ok(cases) = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/evidence/launch")) else {
        return eprintln!("skipped: ../shared/evidence/launch is absent");
    };
    let mut count = 0;
    for folder in cases.map(|entry| entry.unwrap().path()) {
        let case: Value = serde_json::from_slice(&fs::read(folder.join("case.json")).unwrap()).unwrap();
        assert_eq!(hex::encode(digest_of(&case["input"])), case["expect"]["measurement"], "{}", folder.display());
        count += 1;
    }
    assert!(count > 0);
}

fn digest_of(input: &Value) -> [u8; 48] {
    let number = |value: &Value| u32::try_from(value.as_u64().unwrap()).unwrap();
    let bytes = |name: &str| hex::decode(input[name].as_str().unwrap()).unwrap();
    let section = |section: &Value| Section {
        address: number(&section["gpa"]),
        size: number(&section["size"]),
        kind: match section["type"].as_str().unwrap() {
            "sec_mem" => Kind::Memory,
            "secrets" => Kind::Secrets,
            "cpuid" => Kind::Cpuid,
            "svsm_caa" => Kind::CallingArea,
            "kernel_hashes" => Kind::KernelHashes,
            other => panic!("unknown section {other}"),
        },
    };
    let layout = Layout {
        sections: input["sections"].as_array().unwrap().iter().map(section).collect(),
        hash_table: number(&input["hash_table_gpa"]),
        ap_reset: Some(number(&input["ap_reset_eip"])),
    };
    let vmm = match input["vmm"].as_str().unwrap() {
        "qemu" => Vmm::Qemu { cpu_signature: number(&input["vcpu_signature"]) },
        "ec2" => Vmm::Ec2,
        "gce" => Vmm::Gce,
        other => panic!("unknown VMM {other}"),
    };
    let guest = SnpGuest { vcpus: number(&input["vcpus"]), vmm, features: number(&input["sev_features"]).into() };
    let hashes = input["cmdline"].as_str().map(|cmdline| KernelHashes {
        kernel: bytes("kernel_sha256").try_into().unwrap(),
        initrd: bytes("initrd_sha256").try_into().unwrap(),
        ..KernelHashes::of(&Boot { kernel: &[], initrd: &[], cmdline })
    });
    layout.digest(LaunchDigest(bytes("firmware_digest").try_into().unwrap()), &guest, hashes.as_ref()).unwrap()
}
