//! Fills `corpus/` with real evidence and the shipped policies, for the targets to start from.

use std::fs;
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::json;

pub fn write(wanted: &str) -> std::io::Result<()> {
    let here = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut seeds = Vec::new();
    for case in crate::cases() {
        for (target, _, file) in crate::TARGETS {
            let Some(bytes) = case.files.get(file) else { continue };
            if file != "report.bin" || case.name.starts_with("nvidia") == (target == "gpu_report") {
                // Event logs end in up to 250 KiB of padding.
                seeds.push((target, bytes[..bytes.len().min(24 << 10)].to_vec()));
            }
        }
    }
    let milan = cloister_samples::milan();
    let (chain, vcek) = (&milan.files["chain.pem"], &milan.files["vek.der"]);
    let utf16 = format!("\u{FEFF}{}", hex::encode(vcek)).encode_utf16().flat_map(u16::to_le_bytes).collect();
    let encoded = [hex::encode(vcek), BASE64_STANDARD.encode(vcek), json!([BASE64_STANDARD.encode(chain)]).to_string()];
    seeds.extend(encoded.map(String::into_bytes).into_iter().chain([utf16]).map(|seed| ("encodings", seed)));

    let item = json!({ "kind": "amd_chain", "product": "Milan", "key": "vcek" });
    let entry = json!({ "item": item, "fetched": milan.at, "parts": [BASE64_STANDARD.encode(chain)] });
    seeds.push(("collateral_bundle", json!({ "cloister_collateral": 1, "entries": [entry] }).to_string().into()));
    for policy in fs::read_dir(here.join("../policies/appraisal"))? {
        seeds.push(("appraisal_policy", fs::read(policy?.path())?));
    }
    let folder = here.join("corpus").join(wanted);
    fs::create_dir_all(&folder)?;
    let mut own = seeds.into_iter().filter(|(target, _)| *target == wanted).enumerate();
    own.try_for_each(|(number, (_, seed))| fs::write(folder.join(format!("seed-{number}")), seed))
}
