//! Stored appraisals over HTTPS. The service and its 64 clients take turns on one thread; SQLite has its own.

use std::num::NonZeroU32;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use aws_lc_rs::signature::{self, EcdsaKeyPair, KeyPair, ParsedPublicKey};
use cloister_attestation::simulate::{Launch, Processor};
use cloister_attestation::{Measurement, Tee};
use cloister_client::{Trust, VerifierClient};
use cloister_identity::Blob;
use cloister_verifier::api::{AddReference, Appraise, CreateToken, NewChallenge, Role};
use cloister_verifier::collateral::{Collateral, Settings};
use cloister_verifier::{Certificate, Limits, Service, Storage, Verifier};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use super::{Row, interleave};

const CLIENTS: usize = 64;
const EACH_A_ROUND: usize = 16;
const A_ROUND: usize = CLIENTS * EACH_A_ROUND;
/// With the round that warms up, a little over 100,000 appraisals.
const ROUNDS: usize = 99;
const BASELINES_A_ROUND: u32 = 256;
const MEASUREMENT: Measurement = Measurement::Snp([1; 48]);

pub fn rows() -> Result<Vec<Row>> {
    // Beside the program, since the system's temporary folder may not be on a disk.
    let home = tempfile::tempdir_in(std::env::current_exe()?.with_file_name(""))?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (client, processor) = (runtime.block_on(serve(home.path()))?, Processor::generate(SystemTime::now().into())?);
    let (mut peaks, p384) = (Vec::new(), bare_verification()?);
    let round = || {
        let spent = runtime.block_on(async { appraise(&client, prepare(&client, &processor).await?).await })?;
        peaks.push(peak_mebibytes()?);
        if peaks.len() % 10 == 0 {
            eprintln!("{} appraisals through the service", peaks.len() * A_ROUND);
        }
        Ok(spent / A_ROUND as u32)
    };
    let (ours, baseline) = interleave(ROUNDS, round, p384)?;
    let row = |name, ours, baseline, baseline_name, unit| Row { name, ours, baseline, baseline_name, unit };
    Ok(vec![
        row("service", ours * 1e6, baseline * 1e6, "one bare P-384 verification", "us"),
        row("service-memory", peaks[ROUNDS], peaks[ROUNDS / 10], "the peak after a tenth of the appraisals", "MiB"),
    ])
}

/// As `cloister verifier serve --simulate` does, with no limit of rate.
async fn serve(home: &std::path::Path) -> Result<VerifierClient> {
    let verifier = Verifier::open(&Storage::new(&home.join("verifier"), &home.join("master.key")))?;
    let (mut settings, mut limits) = (Settings::new(home.join("collateral")), Limits::default());
    (settings.offline, limits.requests_per_second) = (true, NonZeroU32::MAX);
    let service = Service::new(verifier.with_simulation(true).with_collateral(Collateral::new(settings)), limits);
    let operator = VerifierClient::embedded(service.clone(), "bench");
    let token = operator.call(&CreateToken { role: Role::Owner, note: String::new(), expires: None }).await?.token;
    operator.call(&AddReference { measurement: MEASUREMENT, note: String::new(), expires: None }).await?;

    let (listener, certificate) =
        (TcpListener::bind("127.0.0.1:0").await?, Certificate::self_signed(&home.join("tls.pem"))?);
    let (url, pin) = (format!("https://{}", listener.local_addr()?), certificate.fingerprint());
    tokio::spawn(
        async move { service.serve(listener, &certificate, |it| eprintln!("{it}"), std::future::pending()).await },
    );
    Ok(VerifierClient::served(&url, Trust::Pinned(pin), &token)?)
}

async fn prepare(client: &VerifierClient, processor: &Processor) -> Result<Vec<Appraise>> {
    let mut calls = Vec::new();
    for _ in 0..A_ROUND {
        let challenge = client.call(&NewChallenge { seconds: None }).await?;
        let evidence = processor.attest(&Launch::new(MEASUREMENT), &challenge.report_data(None))?;
        let (evidence, simulator_roots) = (evidence.into_iter().map(Blob).collect(), vec![processor.root(Tee::Snp)]);
        calls.push(Appraise { nonce: challenge.nonce, bound: None, evidence, simulator_roots });
    }
    Ok(calls)
}

/// By the wall clock, so that waiting for the disk counts.
async fn appraise(client: &VerifierClient, mut calls: Vec<Appraise>) -> Result<Duration> {
    let (start, mut clients) = (Instant::now(), JoinSet::new());
    while !calls.is_empty() {
        let (client, share) = (client.clone(), calls.split_off(calls.len() - EACH_A_ROUND));
        clients.spawn(async move {
            for call in share {
                let outcome = client.call(&call).await?.verdict.outcome;
                ensure!(outcome.accepted, "the evidence was refused: {:?}", outcome.reason);
            }
            Ok(())
        });
    }
    clients.join_all().await.into_iter().collect::<Result<()>>()?;
    Ok(start.elapsed())
}

fn bare_verification() -> Result<impl FnMut() -> Result<Duration>> {
    let (pair, report) = (EcdsaKeyPair::generate(&signature::ECDSA_P384_SHA384_FIXED_SIGNING)?, [7; 0x2A0]);
    let signed = pair.sign(&aws_lc_rs::rand::SystemRandom::new(), &report)?;
    let key = ParsedPublicKey::new(&signature::ECDSA_P384_SHA384_FIXED, pair.public_key())?;
    Ok(move || {
        let start = Instant::now();
        (0..BASELINES_A_ROUND).try_for_each(|_| key.verify_sig(&report, signed.as_ref()))?;
        Ok(start.elapsed() / BASELINES_A_ROUND)
    })
}

fn peak_mebibytes() -> Result<f64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let kibibytes = status.split("VmHWM:").nth(1).and_then(|rest| rest.split_whitespace().next());
    Ok(kibibytes.context("this system does not tell a process its peak memory")?.parse::<f64>()? / 1024.0)
}
