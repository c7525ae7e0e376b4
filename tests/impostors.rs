//! A stand-in for a sandbox speaks the whole protocol, with one thing wrong in its evidence, and keeps all it is told.

use std::io;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::SystemTime;

use cloister_attestation::Tee;
use cloister_attestation::simulate::{Gpu, Launch, Processor};
use cloister_identity::channel::{self, Binding, Channel};
use cloister_identity::{Blob, Digest, SigningKey, frame};
use cloister_image::{LaunchPlan, Shape};
use cloister_protocol::Failure;
use cloister_protocol::mux::{self, End};
use cloister_protocol::owner::{Pulse, Request};
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};

use crate::support::{Finished, Mock, Scene, finish, holds, image, reply, serve_as_host};

pub static PROCESSOR: LazyLock<Processor> =
    LazyLock::new(|| cloister_host::service::simulator(tempfile::tempdir().unwrap().path()).unwrap());
static GPU: LazyLock<Gpu> = LazyLock::new(|| Gpu::generate(SystemTime::now().into()).unwrap());

#[derive(Clone, Copy, Debug)]
enum Flaw {
    None,
    Debug,
    /// From an earlier connection between the same two keys.
    Replayed,
    /// Asked of a genuine sandbox, on a connection of the impostor's own.
    Relayed,
    /// As the other end would have made it for this connection.
    Reflected,
    /// Bound to another claim than it says.
    OtherClaim,
    /// Flawless, and with a GPU's report for the same challenge.
    NoneWithGpu,
    /// The GPU's report answers another challenge.
    StaleGpu,
    /// A real chip's report of some other VM, with no certificates.
    BareReport,
}

#[derive(Clone)]
struct Impostor {
    key: SigningKey,
    to_owner: Flaw,
    to_verifier: Flaw,
    told: Arc<Mutex<Vec<u8>>>,
}

fn evidence(binding: Binding, debug: bool) -> Vec<Blob> {
    let measurement = LaunchPlan::new(image().clone(), Shape::default(), Tee::Snp).measurement().unwrap();
    let parts = PROCESSOR.attest(&Launch::new(measurement).with_debug(debug), &binding.report_data().0);
    parts.unwrap().into_iter().map(Blob).collect()
}

/// The binding of a fresh connection from `client` to `sandbox`.
async fn other_connection(client: &SigningKey, sandbox: &SigningKey, claim: Option<Digest>) -> Binding {
    let (near, far) = tokio::io::duplex(1 << 16);
    let answer = async { channel::accept(far, sandbox, claim).await?.answer(Vec::new()).await };
    *tokio::try_join!(channel::connect(near, client), answer).unwrap().0.binding()
}

impl Impostor {
    async fn attest<S>(&self, transport: S, flaw: Flaw, claim: Option<Digest>) -> io::Result<Channel<S>>
    where
        S: AsyncRead + AsyncWrite + Unpin,
    {
        let challenge = channel::accept(transport, &self.key, claim).await?;
        let this = *challenge.binding();
        let signed = match flaw {
            Flaw::None | Flaw::Debug | Flaw::NoneWithGpu | Flaw::StaleGpu | Flaw::BareReport => this,
            Flaw::Replayed => Binding { binder: other_connection(&self.key, &self.key, claim).await.binder, ..this },
            Flaw::Relayed => other_connection(&self.key, &SigningKey::generate(), claim).await,
            Flaw::Reflected => Binding { attester: this.audience, audience: this.attester, ..this },
            Flaw::OtherClaim => Binding { claim: Some(Digest::of(b"another's")), ..this },
        };
        let mut parts = evidence(signed, matches!(flaw, Flaw::Debug));
        let gpu = |nonce: Option<&[u8; 32]>| GPU.attest(nonce.unwrap_or(&[0; 32])).unwrap().into_iter().map(Blob);
        match flaw {
            Flaw::NoneWithGpu => parts.extend(gpu(this.report_data().0.first_chunk())),
            Flaw::StaleGpu => parts.extend(gpu(None)),
            Flaw::BareReport => parts = vec![Blob(cloister_samples::milan().files["report.bin"].clone())],
            _ => {}
        }
        challenge.answer(parts).await
    }

    async fn serve(self, transport: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) -> io::Result<()> {
        let owner = self.attest(transport, self.to_owner, None).await?;
        let (opener, mut incoming) = mux::start(owner.into_stream(), End::Guest);
        let _pulse = opener.open(&Pulse).await?;

        let mut stream = incoming.next().await?;
        let Request::Claim { claimed, .. } = frame::read(&mut stream).await? else { panic!("no claim came first") };
        self.told.lock().unwrap().extend(b"a claim");
        for _ in 0..2 {
            frame::write(&mut stream, &Ok::<(), Failure>(())).await?;
        }

        let mut stream = incoming.next().await?;
        frame::read::<Request>(&mut stream).await?;
        let verifier = async {
            let mut verifier = self.attest(stream, self.to_verifier, Some(claimed.claim.digest())).await?.into_stream();
            frame::write(&mut verifier, &claimed).await?;
            let release = frame::read::<Value>(&mut verifier).await?;
            self.told.lock().unwrap().extend(release.to_string().bytes());
            io::Result::Ok(verifier)
        };
        // Whatever the verifier did, the owner's data is listened for.
        let _verifier = verifier.await;
        let mut stream = incoming.next().await?;
        let Request::Run(task) = frame::read(&mut stream).await? else { panic!("no task came last") };
        let mut data = vec![0; task.data[0].size as usize];
        stream.read_exact(&mut data).await?;
        self.told.lock().unwrap().extend(data);
        Ok(())
    }
}

/// The run, and all that the impostor was told.
fn meet(scene: &Scene, to_owner: Flaw, to_verifier: Flaw, simulate: bool) -> (Finished, Vec<u8>) {
    meet_with(scene, [to_owner, to_verifier], simulate, &[])
}

fn meet_with(scene: &Scene, flaws: [Flaw; 2], simulate: bool, options: &[&str]) -> (Finished, Vec<u8>) {
    let (mut command, told) = meeting(scene, flaws, simulate, options);
    (finish(&mut command), told.lock().unwrap().clone())
}

fn meeting(
    scene: &Scene,
    [to_owner, to_verifier]: [Flaw; 2],
    simulate: bool,
    options: &[&str],
) -> (std::process::Command, Arc<Mutex<Vec<u8>>>) {
    let impostor = Impostor { key: SigningKey::generate(), to_owner, to_verifier, told: Arc::default() };
    let told = impostor.told.clone();
    let port = serve_as_host(move |owner| impostor.clone().serve(owner));
    let mut command =
        scene.cloister(&["run", "--policy=policy.toml", "--vault=customer.record=record", "--secret=KEY"]);
    command.arg(format!("--host=http://127.0.0.1:{port}")).env("CLOISTER_HOST_TOKEN", "any");
    if scene.path("cache").exists() {
        command.env("CLOISTER_CACHE", scene.path("cache"));
    }
    if simulate {
        command.args(["--simulate", "--simulator-root", &PROCESSOR.root(Tee::Snp).to_string()]);
    }
    command.args(options).arg(scene.script(""));
    (command, told)
}

const FLAWS: [(Flaw, &str); 5] = [
    (Flaw::Debug, "debug"),
    (Flaw::Replayed, "report_data"),
    (Flaw::Relayed, "report_data"),
    (Flaw::Reflected, "report_data"),
    (Flaw::OtherClaim, "report_data"),
];

#[test]
fn flawless_evidence_gets_the_data_and_the_secret() {
    let scene = Scene::new();
    let (_, told) = meet(&scene, Flaw::None, Flaw::None, true);
    assert!(holds(&told, &scene.record) && holds(&told, &scene.key));
}

#[test]
fn flawed_evidence_gets_not_even_a_claim() {
    let scene = Scene::new();
    for (flaw, code) in FLAWS {
        let (run, told) = meet(&scene, flaw, Flaw::None, true);
        run.fails(125, &["evidence was refused", code]);
        assert_eq!(told, b"", "{flaw:?}");
    }
    assert_eq!(scene.audit()["turned_away"].as_array().unwrap().len(), FLAWS.len());
}

#[test]
fn the_verifier_judges_for_itself_before_a_secret_or_data_is_sent() {
    let scene = Scene::new();
    for (flaw, code) in FLAWS {
        let (run, told) = meet(&scene, Flaw::None, flaw, true);
        run.fails(125, &["evidence was refused", code]);
        assert_eq!(told, b"a claim", "{flaw:?}");
    }
}

#[test]
fn simulated_evidence_gets_nothing_without_simulate() {
    let (run, told) = meet(&Scene::new(), Flaw::None, Flaw::None, false);
    run.fails(125, &["evidence was refused", "simulat"]);
    assert_eq!(told, b"");
}

#[test]
fn with_a_gpu_the_data_waits_for_its_evidence_too() {
    let scene = Scene::new();
    scene.write("lenient.toml", "gpu.require_manifests = false");
    let root = format!("--simulator-root={}", GPU.root());
    let one = [root.as_str(), "--gpu=41:00.0", "--appraisal=lenient.toml"];
    let (run, told) = meet_with(&scene, [Flaw::NoneWithGpu; 2], true, &one);
    assert!(holds(&told, &scene.record) && holds(&told, &scene.key), "{run:#?}");

    for (flaw, options, code) in [
        (Flaw::None, &one[..], "gpu_required"),
        (Flaw::NoneWithGpu, &[&one[..], &["--gpu=42:00.0"]].concat(), "gpu_required"),
        (Flaw::StaleGpu, &one, "report_data"),
        (Flaw::NoneWithGpu, &one[..2], "collateral_required"),
        (Flaw::NoneWithGpu, &one[1..], "root"),
    ] {
        let (run, told) = meet_with(&scene, [flaw; 2], true, options);
        run.fails(125, &["evidence was refused", code]);
        assert_eq!(told, b"", "{code}");
    }
    let (run, told) = meet_with(&scene, [Flaw::NoneWithGpu, Flaw::None], true, &one);
    run.fails(125, &["evidence was refused", "gpu_required"]);
    assert_eq!(told, b"a claim");
}

/// QEMU gives a guest no certificates, so on hardware every run depends on this.
#[test]
fn the_verifier_fetches_the_certificates_that_a_real_report_lacks() {
    let (scene, service) = (Scene::new(), Mock::without_tls());
    let url = format!("--kds-url={}", service.url);
    // A cache of its own, so that nothing fetched earlier is at hand.
    let images = image().root().ancestors().nth(2).unwrap().to_owned();
    std::fs::create_dir(scene.path("cache")).unwrap();
    std::os::unix::fs::symlink(images, scene.path("cache/images")).unwrap();
    let options = [&url, "--image", &image().digest().to_string()];
    service.answer(|_| reply(404, &[], ""));
    let (run, _) = meet_with(&scene, [Flaw::BareReport; 2], false, &options);
    run.fails(125, &["missing_certificate", "cannot get", "404"]);

    let files = cloister_samples::milan().files;
    service.answer(move |request| match request.target.strip_prefix("/vcek/v1/Milan/") {
        Some("cert_chain") => reply(200, &[], files["chain.pem"].clone()),
        Some("crl") | None => reply(404, &[], ""),
        Some(_) => reply(200, &[], files["vek.der"].clone()),
    });
    let (run, told) = meet_with(&scene, [Flaw::BareReport; 2], false, &options);
    run.fails(125, &["evidence was refused", "measurement_mismatch"]);
    assert_eq!(told, b"");
}

#[test]
fn a_run_cannot_relax_its_own_appraisal_to_get_a_stored_secret() {
    let scene = Scene::new();
    scene.write("lax.toml", "allow_debug = true");
    let gets_the_key = || {
        let (mut command, told) = meeting(&scene, [Flaw::Debug; 2], true, &["--appraisal=lax.toml"]);
        (finish(command.env_remove("KEY")), holds(&*told.lock().unwrap(), &scene.key))
    };
    let workload = finish(&mut meeting(&scene, [Flaw::None; 2], true, &["--print-workload"]).0).ok();
    let mut add = scene.cloister(&["secret", "add", "KEY", "--image=default", "--simulate", "--ca=ca.pem"]);
    finish(add.args(["--url", &scene.insurer.url, "--workload", workload.trim()])).ok();

    let (run, got) = gets_the_key();
    run.fails(125, &["debug_enabled"]);
    assert!(!got);
    finish(&mut scene.cloister(&["verifier", "policy", "set", "lax.toml"])).ok();
    assert!(gets_the_key().1);
}
