//! The rows of `cargo xtask bench verify` that need another implementation. Prints them as a JSON list.
//!
//! Our side ends with a policy's verdict, and the baselines apply none. `dcap-qvl` takes its collateral already
//! unpacked from the JSON file, so ours is given the same start; in `tdx-warm-json` both sides unpack it on each call.

use std::fs;
use std::hint::black_box;
use std::time::Duration;

use anyhow::{Context, Result};
use aws_lc_rs::signature::{ECDSA_P384_SHA384_FIXED, ParsedPublicKey};
use cloister_attestation::{Authenticator, Evidence, Expected, Policy, Roots, Timestamp};
use cloister_interop::{sev, snp_parts};
use dcap_qvl::verify::ring;
use rustix::time::{ClockId, clock_gettime};
use serde_json::{Value, json};

const ROUNDS: usize = 51;
const CALLS_A_ROUND: u32 = 40;
const APPRAISALS: u32 = 100_000;

/// The Milan sample is from 2023, and lacks what today's default asks for.
const POLICY: &str = "[snp]\nproducts = ['Milan']\nallow_unknown_cpu = true\n\
                      require_crl = false\nrequire_alias_check = false";

struct Sample {
    /// Unpacked, but no certificate, CRL or document in it is parsed or verified yet.
    collateral: Evidence,
    parts: Vec<Vec<u8>>,
    at: Timestamp,
    expected: Expected,
    policy: Policy,
}

fn main() -> Result<()> {
    let (milan, quote) = (cloister_samples::milan(), cloister_samples::tdx());
    let der = snp_parts(&milan)?;
    let (raw_quote, json) = (&quote.files["quote.bin"], &quote.files["collateral.json"]);
    let snp = Sample::new(Evidence::default(), der.to_vec(), &milan.at)?;
    let tdx = Sample::new(Evidence::from_parts(&[json])?, vec![raw_quote.clone()], &quote.at)?;
    let tdx_json = Sample::new(Evidence::default(), quote.parts(), &quote.at)?;
    let (cold, warm) = (Authenticator::new, Authenticator::new());

    let key = openssl::x509::X509::from_der(&der[1])?.public_key()?.public_key_to_der()?;
    let key = ParsedPublicKey::new(&ECDSA_P384_SHA384_FIXED, key)?;
    let (signed, field) = der[0].split_at(0x2A0);
    let signature: Vec<u8> = field[..48].iter().rev().chain(field[72..120].iter().rev()).copied().collect();
    let p384 = || Ok(key.verify_sig(signed, &signature)?);

    let collateral = serde_json::from_slice(json)?;
    let dcap = || ring::verify(raw_quote, &collateral, tdx.at.unix());
    let dcap_json = || ring::verify(raw_quote, &serde_json::from_slice(json)?, tdx.at.unix());

    let openssl: Vec<_> = openssl::version::version().split(' ').take(2).collect();
    let rows = [
        compare("snp-cold", || snp.appraise(&cold()), &format!("sev with {}", openssl.join(" ")), || sev(&der))?,
        compare("snp-warm", || snp.appraise(&warm), "one bare P-384 verification", p384)?,
        compare("tdx-cold", || tdx.appraise(&cold()), "dcap-qvl with ring", dcap)?,
        compare("tdx-warm", || tdx.appraise(&warm), "dcap-qvl with ring", dcap)?,
        compare("tdx-warm-json", || tdx_json.appraise(&warm), "dcap-qvl with ring", dcap_json)?,
        memory([snp, tdx_json], &der[1])?,
    ];
    println!("{}", json!(rows));
    Ok(())
}

impl Sample {
    fn new(collateral: Evidence, parts: Vec<Vec<u8>>, at: &str) -> Result<Self> {
        let at = at.parse()?;
        let genuine = Authenticator::new().authenticate(&read(&collateral, &parts)?, &Roots::vendors(), at)?;
        let (report_data, measurement) = genuine.report_data().zip(genuine.measurement()).context("no CPU evidence")?;
        let expected = Expected { report_data: *report_data, measurement };
        Ok(Self { collateral, parts, at, expected, policy: Policy::from_toml(POLICY)? })
    }

    fn appraise(&self, authenticator: &Authenticator) -> Result<impl Sized + use<>> {
        let evidence = read(&self.collateral, black_box(&self.parts))?;
        let genuine = authenticator.authenticate(&evidence, &Roots::vendors(), self.at)?;
        Ok(self.policy.appraise(&genuine, &self.expected)?)
    }
}

fn read(collateral: &Evidence, parts: &[Vec<u8>]) -> Result<Evidence> {
    let mut evidence = collateral.clone();
    parts.iter().try_for_each(|part| evidence.add(part))?;
    Ok(evidence)
}

/// The round with the median ratio. Even a thread's CPU time swings by half on a shared machine, so each side's own
/// median could come from a different spell.
fn compare<A, B>(
    name: &str,
    ours: impl Fn() -> Result<A>,
    baseline_name: &str,
    baseline: impl Fn() -> Result<B>,
) -> Result<Value> {
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        rounds.push([time(&ours)?, time(&baseline)?].map(|time| time.as_secs_f64() * 1e6));
    }
    rounds.sort_by(|a, b| (a[0] / a[1]).total_cmp(&(b[0] / b[1])));
    let [ours, baseline] = rounds[ROUNDS / 2];
    Ok(json!({ "name": name, "ours": ours, "baseline": baseline, "baseline_name": baseline_name, "unit": "us" }))
}

fn time<T>(call: impl Fn() -> Result<T>) -> Result<Duration> {
    let used = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime));
    let start = used()?;
    for _ in 0..CALLS_A_ROUND {
        black_box(call()?);
    }
    Ok((used()? - start) / CALLS_A_ROUND)
}

/// Every appraisal also brings a certificate never seen before, as a host would that wanted the cache to grow.
fn memory(mut samples: [Sample; 2], certificate: &[u8]) -> Result<Value> {
    eprintln!("{APPRAISALS} appraisals, for memory");
    let (authenticator, mut early) = (Authenticator::new(), 0.0);
    let name = certificate.windows(8).position(|window| window == b"SEV-VCEK").context("not a VCEK")?;
    for number in 1..=APPRAISALS {
        let mut stranger = certificate.to_vec();
        stranger[name..name + 8].copy_from_slice(format!("{number:08}").as_bytes());
        let sample = &mut samples[number as usize % 2];
        sample.parts.push(stranger);
        sample.appraise(&authenticator)?;
        sample.parts.pop();
        if number == APPRAISALS / 10 {
            early = peak_mebibytes()?;
        }
    }
    let (ours, baseline_name) = (peak_mebibytes()?, "the peak after a tenth of the appraisals");
    Ok(json!({ "name": "memory", "ours": ours, "baseline": early, "baseline_name": baseline_name, "unit": "MiB" }))
}

fn peak_mebibytes() -> Result<f64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).context("no peak memory")?;
    Ok(line.trim_end_matches("kB").trim().parse::<f64>()? / 1024.0)
}
