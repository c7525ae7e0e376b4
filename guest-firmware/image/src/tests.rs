//! Small made-up images. The end-to-end tests build and boot the real one.

use std::fs;
use std::io::Write;

use cloister_attestation::Tee;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::image::Manifest;
use crate::*;

struct Cache {
    folder: TempDir,
    store: Store,
}

impl Cache {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        Self { store: Store::open(folder.path()).unwrap(), folder }
    }

    /// Each part holds its own name, unless it is among `parts`.
    fn image(&self, parts: &[(Part, &[u8])]) -> Image {
        let staging = self.store.stage(&mut |_| {}).unwrap();
        let folder = staging.folder("image").unwrap();
        for part in Part::ALL {
            let given = parts.iter().find(|(given, _)| *given == part).map(|(_, bytes)| *bytes);
            part.create_in(&folder).unwrap().write_all(given.unwrap_or(part.file_name().as_bytes())).unwrap();
        }
        Manifest::write(&folder).unwrap();
        self.store.add(&folder).unwrap()
    }

    fn read_lock(&self, bytes: &[u8]) -> Result<Lock, Error> {
        let path = self.folder.path().join("typed.json");
        fs::write(&path, bytes).unwrap();
        Lock::read(&path)
    }
}

fn exported(image: &Image) -> Vec<u8> {
    let mut archive = Vec::new();
    image.export(&mut archive).unwrap();
    archive
}

fn lock() -> Value {
    let package = json!({
        "name": "g++", "version": "4:14+b1", "architecture": "amd64", "archive": "main",
        "path": "pool/main/g/gcc/g++_14+b1_amd64.deb", "sha256": "ab".repeat(32),
    });
    json!({"version": 1, "suite": "trixie", "kernel": package, "packages": []})
}

#[test]
fn an_image_moves_by_digest() {
    let (owner, host) = (Cache::new(), Cache::new());
    let image = owner.image(&[]);
    let copy = host.store.import(&exported(&image)[..], Some(image.digest())).unwrap();
    copy.verify().unwrap();
    assert_eq!(exported(&copy), exported(&image));

    let other = owner.image(&[(Part::Kernel, b"other")]);
    let refused = host.store.import(&exported(&other)[..], Some(image.digest()));
    assert!(matches!(refused, Err(Error::OtherImage { .. })));
    assert_eq!(host.store.list().unwrap().len(), 1);
}

#[test]
fn no_changed_or_shortened_archive_becomes_another_image() {
    let image = Cache::new();
    let image = image.image(&[]);
    let (archive, host) = (exported(&image), Cache::new());
    let last_part = archive.windows(6).rposition(|window| window == b"crates").unwrap();
    for end in (0..last_part).step_by(97) {
        assert!(host.store.import(&archive[..end], None).is_err(), "cut at {end}");
    }
    // Padding is not part of the image, so a change there is harmless.
    for position in (0..archive.len()).filter(|&position| archive[position] != 0).step_by(3) {
        let mut changed = archive.clone();
        changed[position] ^= 0x41;
        assert!(host.store.import(&changed[..], Some(image.digest())).is_err(), "changed at {position}");
    }
    assert!(host.store.list().unwrap().is_empty());
    assert!(fs::read_dir(host.store.path("staging")).unwrap().next().is_none());
}

#[test]
fn a_host_opens_a_changed_image_but_an_owner_does_not_trust_it() {
    for part in Part::ALL {
        let cache = Cache::new();
        let image = cache.image(&[]);
        let (archive, expected) = (exported(&image), image.predict_process(Tee::Snp).unwrap());
        assert_eq!(image.process_measurement(Tee::Snp).unwrap(), expected);

        fs::write(image.path(part), "changed").unwrap();
        let image = cache.store.get(image.digest()).unwrap();
        assert!(matches!(image.verify(), Err(Error::Changed { file, .. }) if file == part.file_name()));
        assert!(image.export(Vec::new()).is_err());
        let runs_in_a_process = matches!(part, Part::Supervisor | Part::CommandLine | Part::Root);
        assert_eq!(image.process_measurement(Tee::Snp).unwrap() != expected, runs_in_a_process);

        cache.store.import(&archive[..], None).unwrap().verify().unwrap();
    }
}

#[test]
fn a_manifest_rewritten_to_match_changed_files_is_noticed() {
    let cache = Cache::new();
    let image = cache.image(&[]);
    fs::write(image.root(), "changed").unwrap();
    Manifest::write(image.folder()).unwrap();
    let image = cache.store.get(image.digest()).unwrap();
    assert!(matches!(image.verify(), Err(Error::Changed { file: "manifest.json", .. })));
    assert!(image.predict_process(Tee::Tdx).is_err());
}

#[test]
fn images_are_found_by_name_digest_or_prefix() {
    let cache = Cache::new();
    let image = cache.image(&[]);
    let digest = image.digest().to_string();
    cache.store.set_name("pandas-2.1", &image).unwrap();
    for wanted in ["pandas-2.1", &digest, &digest[..8].to_uppercase(), &format!(" sha256:{digest}\n")] {
        assert_eq!(cache.store.find(wanted).unwrap().digest(), image.digest());
    }
    for wanted in ["", "default", "../names/pandas-2.1", &digest[..7], &"0".repeat(64)] {
        assert!(matches!(cache.store.find(wanted), Err(Error::NotFound(_))), "{wanted}");
    }
    for name in ["../x", "Upper", "deadbeef", ""] {
        assert!(matches!(cache.store.set_name(name, &image), Err(Error::BadName(_))), "{name}");
    }
    assert!(cache.store.set_name("default", &image).is_err() && cache.store.find("default").is_err());
}

#[test]
fn a_lock_file_is_read_strictly() {
    let cache = Cache::new();
    let text = format!("{:#}", lock());
    let clean = cache.read_lock(text.as_bytes()).unwrap();
    assert_eq!(cache.read_lock(format!("\u{feff}{}", text.replace('\n', "\r\n")).as_bytes()).unwrap(), clean);
    for (from, to, cause) in [
        ("\"version\": 1", "\"version\": 2", "upgrade Cloister"),
        ("\"suite\"", "\"suit\"", "unknown field `suit`"),
        ("pool/main/g", "pool/../..", "not a path under"),
        ("pool/main/g", "pool/x?y=", "not a path under"),
        ("abab", "", "line"),
    ] {
        let error = cache.read_lock(text.replace(from, to).as_bytes()).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_lock_file_names_only_plain_packages_and_never_becomes_the_default_with_them() {
    let (cache, mut good, sha256) = (Cache::new(), lock(), "ab".repeat(32));
    good["pip"] = good["kernel"].clone();
    good["wheels"] = json!([{"file": "six-1.0-py3-none-any.whl", "sha256": sha256}]);
    good["npm"] = json!([{"name": "a", "version": "1.0.0", "path": "node_modules/a", "sha256": sha256}]);
    good["oci"] = Value::Null;
    let options = BuildOptions { lock: cache.read_lock(good.to_string().as_bytes()).ok(), ..BuildOptions::default() };
    assert!(options.lock.is_some() && matches!(cache.store.build(&options, |_| {}), Err(Error::Unnamed)));
    for (pointer, value, cause) in [
        ("/wheels/0/file", json!("../six-1.0-py3-none-any.whl"), "not the name of a wheel"),
        ("/npm/0/name", json!("--registry"), "not a plain npm package"),
        ("/npm/0/path", json!("node_modules/../etc"), "not a plain npm package"),
        ("/pip", Value::Null, "only one of"),
        ("/oci", json!({"id": sha256, "layers": []}), "both an OCI image and packages"),
    ] {
        let mut bad = good.clone();
        *bad.pointer_mut(pointer).unwrap() = value;
        let error = cache.read_lock(bad.to_string().as_bytes()).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn the_contents_have_package_urls() {
    let cache = Cache::new();
    let image = cache.image(&[(Part::Lock, lock().to_string().as_bytes()), (Part::Crates, b"sha2 0.11.3\n")]);
    let contents = image.cyclonedx().unwrap();
    let purls: Vec<_> =
        contents["components"].as_array().unwrap().iter().filter_map(|each| each["purl"].as_str()).collect();
    assert_eq!(purls, ["pkg:deb/debian/g%2B%2B@4:14%2Bb1?arch=amd64&distro=trixie", "pkg:cargo/sha2@0.11.3"]);
}

#[test]
fn shapes_and_addresses_have_limits() {
    assert!(Shape::default().check().is_ok());
    for (vcpus, memory_mib) in [(0, 256), (9, 256), (1, 64), (1, u32::MAX)] {
        assert!(matches!(Shape { vcpus, memory_mib }.check(), Err(Error::BadShape(_))));
    }
    assert_eq!("C1:00.0".parse::<PciAddress>().unwrap().to_string(), "0000:c1:00.0");
    for text in ["", "41:00", "41:20.0", "41:00.8", "+1:00.0", "41:00.0,romfile=x"] {
        assert!(text.parse::<PciAddress>().is_err(), "{text}");
    }
}

#[cfg(embedded_guest)]
#[test]
fn an_owner_predicts_only_for_unchanged_files_and_listed_firmware() {
    let cache = Cache::new();
    let list = FirmwareList::in_home(cache.folder.path().join("home"));
    let mut plan = LaunchPlan::new(cache.image(&[(Part::Firmware, build::FIRMWARE)]), Shape::default(), Tee::Snp);
    let own = plan.predict(&list).unwrap();
    assert_eq!(plan.measurement().unwrap(), own);

    let (path, mut other) = (cache.folder.path().join("other.fd"), build::FIRMWARE.to_vec());
    other[0] ^= 1;
    fs::write(&path, &other).unwrap();
    plan.firmware = Some(path);
    list.add(FileDigest::of(&other), Tee::Tdx, "for the other TEE").unwrap();
    assert!(matches!(plan.predict(&list), Err(Error::UnlistedFirmware { .. })));
    list.add(FileDigest::of(&other), Tee::Snp, "").unwrap();
    assert_ne!(plan.predict(&list).unwrap(), own);

    plan.firmware = None;
    fs::write(plan.image.initrd(), "changed").unwrap();
    assert_ne!(plan.measurement().unwrap(), own);
    assert!(matches!(plan.predict(&list), Err(Error::Changed { file: "initrd", .. })));
}

#[cfg(unix)]
#[test]
fn a_root_is_unpacked_for_everyone_to_read_and_without_privileges() {
    use std::os::unix::fs::PermissionsExt;

    use backhand::compression::{CompressionOptions, Compressor, Lz4};
    use backhand::{FilesystemCompressor, FilesystemWriter, NodeHeader};

    let unpack = |with_device: bool| {
        let mut filesystem = FilesystemWriter::default();
        let options = CompressionOptions::Lz4(Lz4 { version: 1, flags: 0 });
        filesystem.set_compressor(FilesystemCompressor::new(Compressor::Lz4, Some(options)).unwrap());
        let header = NodeHeader::new(0o4700, 0, 0, 0);
        filesystem.push_dir("bin", header).unwrap();
        filesystem.push_file(&b"program"[..], "bin/su", header).unwrap();
        filesystem.push_symlink("bin/su", "link", header).unwrap();
        if with_device {
            filesystem.push_block_device(1, "disk", header).unwrap();
        }
        let mut root = std::io::Cursor::new(Vec::new());
        filesystem.write(&mut root).unwrap();
        let cache = Cache::new();
        (cache.image(&[(Part::Root, root.get_ref())]).unpacked_root(), cache)
    };
    let (root, _cache) = unpack(false);
    let root = root.unwrap();
    assert_eq!(fs::read(root.join("link")).unwrap(), b"program");
    for path in ["", "bin", "bin/su"] {
        assert_eq!(root.join(path).metadata().unwrap().permissions().mode() & 0o7777, 0o755);
    }
    assert!(unpack(true).0.is_err());
}
