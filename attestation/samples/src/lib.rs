//! Finds real evidence for tests and benchmarks. None is kept in this repository.
//!
//! A few samples come with the `sev` and `dcap-qvl` packages, and are always there. A larger corpus is read from
//! `../shared/evidence`, beside the repository, where that exists.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use serde_json::{Value, json};

/// One VM's or device's evidence, with the verdict that it should get.
#[derive(Clone, Debug)]
pub struct Case {
    pub name: String,
    /// The time to judge it at, in RFC 3339.
    pub at: String,
    pub expect: Value,
    pub files: BTreeMap<String, Vec<u8>>,
}

impl Case {
    pub fn parts(&self) -> Vec<Vec<u8>> {
        self.files.values().cloned().collect()
    }

    #[must_use]
    pub fn with(mut self, file: &str, bytes: impl Into<Vec<u8>>) -> Self {
        self.files.insert(file.into(), bytes.into());
        self
    }

    #[must_use]
    pub fn without(mut self, file: &str) -> Self {
        self.files.remove(file);
        self
    }

    pub fn write_to(&self, folder: &Path) {
        fs::create_dir_all(folder).expect("a folder for the case");
        self.files.iter().for_each(|(name, bytes)| fs::write(folder.join(name), bytes).expect("a file of the case"));
    }
}

/// A version 2 report from Milan, with its VCEK and chain.
pub fn milan() -> Case {
    let file = |name: &str| shipped("sev", &format!("tests/certs_data/{name}"));
    let report = hex::decode(file("report_milan.hex").trim_ascii()).expect("the report in hex");
    let files = [("report.bin", report), ("vek.der", file("vcek_milan.der")), ("chain.pem", file("cert_chain_milan"))];
    case("sev/milan", "2025-01-01T00:00:00Z", json!({ "genuine": true, "product": "Milan", "version": 2 }), files)
}

/// An up-to-date version 4 quote, with its collateral.
pub fn tdx() -> Case {
    quote("tdx_quote", "2025-07-01T00:00:00Z", json!({ "genuine": true, "tcb_status": "UpToDate", "version": 4 }))
}

/// Every case that the packages ship.
pub fn packaged() -> Vec<Case> {
    let below_every_level = json!({ "genuine": false, "reason": "no_matching_tcb_level" });
    vec![
        milan(),
        tdx(),
        quote("tdx_quote_outdated", "2026-03-01T00:00:00Z", below_every_level),
        quote("tdx_quote_td15ex", "2026-10-20T00:00:00Z", json!({ "genuine": true, "body_type": 4 })),
    ]
}

/// A file of one of the two packages.
pub fn shipped(package: &str, file: &str) -> Vec<u8> {
    static PACKAGES: LazyLock<Value> = LazyLock::new(|| {
        let manifest = Path::new(env!("CARGO_MANIFEST_DIR")).join("packages/Cargo.toml");
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args(["metadata", "--format-version=1", "--locked", "--filter-platform=host-tuple", "--manifest-path"]);
        let output = cargo.arg(manifest).output().expect("cargo");
        assert!(output.status.success(), "cannot get the samples: {}", String::from_utf8_lossy(&output.stderr));
        serde_json::from_slice(&output.stdout).expect("cargo's JSON")
    });
    let found = PACKAGES["packages"].as_array().and_then(|all| all.iter().find(|it| it["name"] == package));
    let manifest = found.and_then(|it| it["manifest_path"].as_str()).expect("a package with samples");
    fs::read(Path::new(manifest).with_file_name(file)).expect("a sample in the package")
}

/// The corpus's cases of one kind, such as `snp`. Without the corpus, says so and gives none.
pub fn corpus(kind: &str) -> Vec<Case> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/evidence").join(kind);
    let Ok(listing) = fs::read_dir(folder) else {
        // Not `eprintln!`, which the test harness would swallow.
        writeln!(std::io::stderr(), "skipping the real {kind} cases: ../shared/evidence is absent").ok();
        return Vec::new();
    };
    let mut folders: Vec<PathBuf> = listing.map(|entry| entry.expect("a case").path()).collect();
    folders.sort();
    folders.iter().map(|folder| load(kind, folder)).collect()
}

/// One case of the corpus, such as `snp/genoa-v5-crl`.
pub fn named(name: &str) -> Option<Case> {
    let cases = corpus(name.split('/').next()?);
    assert!(cases.is_empty() || cases.iter().any(|case| case.name == name), "the corpus has no case {name}");
    cases.into_iter().find(|case| case.name == name)
}

fn load(kind: &str, folder: &Path) -> Case {
    let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let paths = fs::read_dir(folder).expect("a case's folder").map(|entry| entry.expect("a file").path());
    let mut files: BTreeMap<_, _> = paths.map(|path| (name(&path), fs::read(&path).expect("a case's file"))).collect();
    let about: Value = serde_json::from_slice(&files.remove("case.json").expect("case.json")).expect("valid JSON");
    let at = about["verify_at"].as_str().unwrap_or_default().into();
    Case { name: format!("{kind}/{}", name(folder)), at, expect: about["expect"].clone(), files }
}

fn quote(name: &str, at: &str, expect: Value) -> Case {
    let file = |suffix: &str| shipped("dcap-qvl", &format!("sample/{name}{suffix}"));
    let files = [("quote.bin", file("")), ("collateral.json", file("_collateral.json"))];
    case(&format!("dcap-qvl/{name}"), at, expect, files)
}

fn case<const N: usize>(name: &str, at: &str, expect: Value, files: [(&str, Vec<u8>); N]) -> Case {
    Case { name: name.into(), at: at.into(), expect, files: files.map(|(name, bytes)| (name.into(), bytes)).into() }
}
