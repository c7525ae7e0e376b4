//! What is in an image, for vulnerability scanners.

use serde_json::{Value, json};

use crate::error::Result;
use crate::{FileDigest, Image, Package, Part, files};

impl Image {
    /// A CycloneDX 1.6 document of the image's files, Debian packages and Rust crates. It has no time or serial
    /// number, so one image always gives the same one.
    pub fn cyclonedx(&self) -> Result<Value> {
        self.verify_parts(&[Part::Lock, Part::Crates])?;
        let lock = self.lock()?;
        let crates = files::read(&self.path(Part::Crates), files::MAX_DOCUMENT)?;
        let crates = String::from_utf8_lossy(&crates);

        let parts = Part::ALL.map(|part| {
            let kind = if part == Part::Firmware { "firmware" } else { "file" };
            json!({"type": kind, "name": part.file_name(), "hashes": hashes(self.recorded(part))})
        });
        let packages = lock.all().map(|Package { name, version, architecture, sha256, .. }| {
            let (id, suite) = (purl_id(name, version), &lock.suite);
            let purl = format!("pkg:deb/debian/{id}?arch={architecture}&distro={suite}");
            json!({"type": "library", "name": name, "version": version, "purl": purl, "hashes": hashes(*sha256)})
        });
        let crates = crates.lines().filter_map(|line| line.split_once(' ')).map(|(name, version)| {
            let purl = format!("pkg:cargo/{}", purl_id(name, version));
            json!({"type": "library", "name": name, "version": version, "purl": purl})
        });
        Ok(json!({
            "bomFormat": "CycloneDX",
            "specVersion": "1.6",
            "version": 1,
            "metadata": {
                "component": {"type": "operating-system", "name": "cloister-image", "hashes": hashes(self.digest().0)},
            },
            "components": parts.into_iter().chain(packages).chain(crates).collect::<Vec<_>>(),
        }))
    }
}

fn hashes(digest: FileDigest) -> Value {
    json!([{"alg": "SHA-256", "content": digest}])
}

/// Of the characters in names and versions, package URLs escape only this one.
fn purl_id(name: &str, version: &str) -> String {
    format!("{name}@{version}").replace('+', "%2B")
}
