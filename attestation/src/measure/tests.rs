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

const SIZE: usize = 4 * PAGE;
const BOOT: Boot = Boot { kernel: b"kernel", initrd: b"initrd", cmdline: "quiet" };

/// What goes into a small firmware image.
struct Parts {
    /// Address, size and kind.
    snp: Vec<[u32; 3]>,
    /// Offset and length in the file, address and size in memory, kind and attributes.
    tdx: Vec<(u32, u32, u64, u64, u32, u32)>,
    entries: Vec<(table::Guid, u32)>,
}

impl Parts {
    fn new() -> Self {
        Self {
            snp: vec![[0x1000, 0x2000, 1], [0x3000, 0x1000, 2], [0x4000, 0x1000, 3], [0x5000, 0x1000, 0x10]],
            tdx: vec![
                (0x1000, 0x3000, 0xffff_d000, 0x3000, 0, 1),
                (0, 0x1000, 0xffff_c000, 0x1000, 1, 0),
                (0x80, 0x1234, 0x9000, 0x3000, 0, 1),
                (0, 0, 0x2000, 0x2000, 2, 0),
                (0, 0, 0x10_0000, 1 << 30, 3, 2),
            ],
            entries: vec![
                (table::SNP_METADATA, 0x800),
                (table::TDX_METADATA, 0x600),
                (table::HASH_TABLE, 0x5c00),
                (table::AP_RESET, 0xffff_f000),
            ],
        }
    }

    fn image(&self) -> Vec<u8> {
        let mut image: Vec<u8> = (0..SIZE).map(|index| (index % 251) as u8).collect();
        let mut put = |from_end: usize, bytes: &[u8]| image[SIZE - from_end..][..bytes.len()].copy_from_slice(bytes);
        let words = |words: &[u32]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>();
        let metadata = |signature: &[u8], count: usize, body: Vec<u8>| {
            [signature, &words(&[16 + body.len() as u32, 1, count as u32]), &body].concat()
        };
        put(0x800, &metadata(b"ASEV", self.snp.len(), words(self.snp.as_flattened())));
        let tdx = self.tdx.iter().flat_map(|&(offset, length, address, size, kind, attributes)| {
            [&words(&[offset, length])[..], &address.to_le_bytes(), &size.to_le_bytes(), &words(&[kind, attributes])]
                .concat()
        });
        put(0x600, &metadata(b"TDVF", self.tdx.len(), tdx.collect()));
        let entry = |guid: &table::Guid, data: &[u8]| [data, &(data.len() as u16 + 18).to_le_bytes(), guid].concat();
        let entries: Vec<_> = self.entries.iter().flat_map(|(guid, value)| entry(guid, &words(&[*value]))).collect();
        let table = entry(&table::FOOTER, &entries);
        put(32 + table.len(), &table);
        image
    }
}

fn predict_all(image: &[u8]) -> Result<(), MeasureError> {
    let firmware = Firmware::parse(image)?;
    let snp = firmware.snp_digest(&SnpGuest::qemu(2), Some(&KernelHashes::of(&BOOT)));
    snp.and(firmware.mrtd()).and(firmware.rtmrs(None, 2)).map(drop)
}

#[test]
fn igvm_agrees_on_mrtd() {
    use igvm_defs::{IgvmPageDataFlags, IgvmPageDataType};

    let parts = Parts::new();
    let image = parts.image();
    let mut directives = Vec::new();
    for &(offset, length, address, size, _, attributes) in parts.tdx.iter().filter(|section| section.5 != 2) {
        let mut pages = image[offset as usize..][..length as usize].chunks(PAGE);
        directives.extend((address..address + size).step_by(PAGE).map(|gpa| igvm::IgvmDirectiveHeader::PageData {
            gpa,
            compatibility_mask: 1,
            flags: IgvmPageDataFlags::new().with_unmeasured(attributes == 0),
            data_type: IgvmPageDataType::NORMAL,
            data: pages.next().unwrap_or_default().into(),
        }));
    }
    let theirs = igvm::measurement::generate_tdx_measurement(&directives, 1).unwrap();
    assert_eq!(Firmware::parse(&image).unwrap().mrtd(), Ok(theirs));
}

#[test]
fn unsound_metadata_is_refused() {
    use MeasureError::*;
    type Spoil = fn(&mut Parts);

    assert_eq!(predict_all(&Parts::new().image()), Ok(()));
    let shape = || Malformed("a section has the wrong size or alignment");
    let cases: [(Spoil, MeasureError); 16] = [
        (|parts| parts.entries[0].1 = 0, NoMetadata("SEV-SNP")),
        (|parts| parts.entries[1].0[0] ^= 1, NoMetadata("TDX")),
        (|parts| parts.entries[0].1 = u32::MAX, Malformed("it lies outside the image")),
        (|parts| parts.entries[0].1 = 0x600, Malformed("its signature or version is unknown")),
        (|parts| parts.entries[2].1 = 0x1c00, NoHashTable),
        (|parts| parts.entries[2].1 = 0x5f80, NoHashTable),
        (|parts| parts.snp[3][2] = 1, NoHashTable),
        (|parts| parts.entries.truncate(3), Malformed("it has no entry point for further vCPUs")),
        (|parts| parts.entries.push((table::HASH_TABLE, 0)), Malformed("an entry appears twice")),
        (|parts| parts.entries.push((table::CLOISTER, 2)), NewerFirmware(2)),
        (|parts| parts.snp[0][2] = 9, Malformed("a section is of an unknown kind")),
        (|parts| parts.snp[1][1] = 0x2000, shape()),
        (|parts| parts.snp[0][1] = 1 << 30, Malformed("its sections cover more than 256 MiB")),
        (|parts| parts.tdx[4].5 = 0, Malformed("its sections cover more than 256 MiB")),
        (|parts| parts.tdx[3].2 = !0xfff, shape()),
        (|parts| parts.tdx[0].0 = 0x2000, Malformed("a section lies outside the image; is this only the code half?")),
    ];
    for (spoil, error) in cases {
        let mut parts = Parts::new();
        spoil(&mut parts);
        assert_eq!(predict_all(&parts.image()), Err(error));
    }
    assert_eq!(predict_all(&[]), Err(Size(0)));
    assert_eq!(predict_all(&[0; PAGE + 1]), Err(Size(PAGE + 1)));
    assert_eq!(predict_all(&[0; PAGE]), Err(NoTable));
    let image = Parts::new().image();
    assert_eq!(Firmware::parse(&image).unwrap().snp_digest(&SnpGuest::qemu(0), None), Err(Vcpus(0)));
}

#[test]
fn no_damaged_table_panics() {
    let image = Parts::new().image();
    let tables = (SIZE - 0x800..SIZE - 0x7c0).chain(SIZE - 0x600..SIZE - 0x550).chain(SIZE - 140..SIZE - 32);
    let mut refused = 0;
    for (offset, value) in tables.flat_map(|offset| [0, 0x11, 0xff].map(|value| (offset, value))) {
        let mut damaged = image.clone();
        damaged[offset] = value;
        refused += usize::from(predict_all(&damaged).is_err());
    }
    assert!(refused > 0);
}

/// A PE32+ file with one section, data after it, and a signature.
fn executable() -> Vec<u8> {
    let mut file = vec![0; 0x500];
    let fields = [(0, 0x5a4d), (0x3c, 0x40), (0x40, 0x4550), (0x46, 1), (0x54, 0xa0), (0x58, 0x20b), (0x94, 0x200)];
    let more = [(0xc4, 6), (0xe8, 0x480), (0xec, 0x80), (0x108, 0x200), (0x10c, 0x200)];
    for (offset, value) in fields.into_iter().chain(more) {
        file[offset..offset + 2].copy_from_slice(&u16::to_le_bytes(value));
    }
    file
}

#[test]
fn authenticode_covers_all_but_checksum_and_signature() {
    let file = executable();
    let covered = [&file[..0x98], &file[0x9c..0xe8], &file[0xf0..0x480]].concat();
    assert_eq!(authenticode::sha384(&file), Some(sha384(&covered)));
    for offset in 0..file.len() {
        let mut changed = file.clone();
        changed[offset] ^= 0xff;
        let skipped = matches!(offset, 0x98..0x9c | 0xe8..0xec | 0x480..);
        assert_eq!(authenticode::sha384(&changed) == Some(sha384(&covered)), skipped, "byte {offset:#x}");
    }
}

#[test]
fn what_ovmf_will_measure_is_predicted_only_where_it_can_be() {
    let image = Parts::new().image();
    let firmware = Firmware::parse(&image).unwrap();
    let known = |boot: Option<&Boot>| firmware.rtmrs(boot, 1).map(|rtmrs| rtmrs.map(|register| register.is_some()));
    let kernel = executable();
    let boot = Boot { kernel: &kernel, ..BOOT };
    assert_eq!(known(Some(&boot)), Ok([false, true, true, true]));
    assert_eq!(known(Some(&Boot { initrd: &[], ..boot })), Ok([false, true, false, true]));
    assert_eq!(known(None), Ok([false, false, false, true]));
    assert_eq!(known(Some(&BOOT)), Err(MeasureError::KernelNotEfi));
}
