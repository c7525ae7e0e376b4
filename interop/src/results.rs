//! Attestation results from a real `cloister verifier serve`, asked for with curl and read by `jose` and the `ear` crate.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::time::SystemTime;

use aws_lc_rs::signature::{ED25519, UnparsedPublicKey};
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use ciborium::Value as Cbor;
use cloister_attestation::simulate::{Launch, Processor};
use cloister_attestation::{Measurement, Tee};
use ear::{Algorithm, Ear, RawValue, TrustTier};
use serde_json::{Value, json};
use tempfile::TempDir;

const MEASUREMENT: Measurement = Measurement::Snp([1; 48]);

static PROCESSOR: LazyLock<Processor> = LazyLock::new(|| Processor::generate(SystemTime::now().into()).unwrap());

struct Served {
    home: TempDir,
    process: Child,
    url: String,
    token: String,
}

fn here(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

pub fn cloister(home: &Path, arguments: &[&str]) -> Command {
    let program = std::env::var_os("CLOISTER").map_or_else(|| here("../target/debug/cloister"), Into::into);
    assert!(program.exists(), "run `cargo build` first, or name the program in CLOISTER");
    let mut command = Command::new(program);
    command.args(arguments).env_clear().env("CLOISTER_HOME", home).env("CLOISTER_CACHE", home.join("cache"));
    command
}

pub fn output(command: &mut Command) -> String {
    let output = command.stderr(Stdio::inherit()).output().unwrap();
    assert!(output.status.success(), "{:?} failed", command.get_program());
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

/// Checks a COSE_Sign1 as RFC 9052 spells it out, with none of the code that made it.
fn verified_payload(cose: &[u8], jwk: &str) -> Vec<u8> {
    let (tag, message) = ciborium::from_reader::<Cbor, _>(cose).unwrap().into_tag().unwrap();
    let [protected, _, payload, signature]: [Cbor; 4] = message.into_array().unwrap().try_into().unwrap();
    let jwk: Value = serde_json::from_str(jwk).unwrap();
    let header: Cbor = ciborium::from_reader(&protected.as_bytes().unwrap()[..]).unwrap();
    let eddsa_and_key = vec![(1.into(), (-8).into()), (4.into(), text(&jwk["kid"]).as_bytes().into())];
    assert_eq!((tag, header), (18, Cbor::Map(eddsa_and_key)));
    let mut signed = Vec::new();
    ciborium::into_writer(&("Signature1", protected, Cbor::Bytes(Vec::new()), &payload), &mut signed).unwrap();
    let key = UnparsedPublicKey::new(&ED25519, BASE64_URL_SAFE_NO_PAD.decode(text(&jwk["x"])).unwrap());
    key.verify(&signed, signature.as_bytes().unwrap()).unwrap();
    payload.into_bytes().unwrap()
}

impl Served {
    fn start() -> Self {
        let home = TempDir::new().unwrap();
        let token = output(&mut cloister(home.path(), &["token", "create", "--owner=acme"]));
        let mut serve = cloister(home.path(), &["verifier", "serve", "--simulate", "--listen=127.0.0.1:0"]);
        let mut process = serve.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let line = BufReader::new(process.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let served =
            Self { home, process, url: text(&serde_json::from_str::<Value>(&line).unwrap()["url"]).into(), token };
        served.curl("/v1/references", Some(json!({ "measurement": MEASUREMENT })));
        served
    }

    fn certificate(&self) -> PathBuf {
        self.home.path().join("verifier/tls.pem")
    }

    fn curl(&self, path: &str, body: Option<Value>) -> Value {
        let mut curl = Command::new("curl");
        curl.args(["--silent", "--show-error", "--fail", "--noproxy", "*", "--oauth2-bearer", &self.token]);
        curl.arg("--cacert").arg(self.certificate()).arg(format!("{}{path}", self.url));
        curl.args(body.iter().flat_map(|body| ["--data".to_owned(), body.to_string()]));
        serde_json::from_str(&output(&mut curl)).unwrap()
    }

    fn appraise(&self, debug: bool) -> Value {
        let (nonce, mut report_data) = (self.curl("/v1/challenges", Some(json!({})))["nonce"].take(), [0; 64]);
        hex::decode_to_slice(text(&nonce), &mut report_data[..32]).unwrap();
        let parts = PROCESSOR.attest(&Launch::new(MEASUREMENT).with_debug(debug), &report_data).unwrap();
        let evidence: Vec<_> = parts.iter().map(|part| BASE64_STANDARD.encode(part)).collect();
        let roots = [PROCESSOR.root(Tee::Snp)];
        self.curl("/v1/appraisals", Some(json!({ "nonce": nonce, "evidence": evidence, "simulator_roots": roots })))
    }

    fn jose(&self, owner: &str, jwt: &str) -> Value {
        let mut node = Command::new("node");
        node.arg(here("jose/verify.js")).args([&format!("{}/v1/jwks?owner={owner}", self.url), jwt]);
        serde_json::from_str(&output(node.env("NODE_EXTRA_CA_CERTS", self.certificate()))).unwrap()
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}

#[test]
fn jose_verifies_a_result_through_rotation_until_its_key_is_withdrawn() {
    output(
        Command::new("npm").args(["install", "--no-package-lock", "--no-audit", "--silent"]).current_dir(here("jose")),
    );
    let served = Served::start();
    let result = served.appraise(false);
    let (jwt, refused) = (text(&result["jwt"]), served.appraise(true));
    let read = served.jose("acme", jwt);
    assert_eq!(read["kid"], text(&read["thumbprint"]));
    assert_eq!(read["payload"]["eat_nonce"], BASE64_URL_SAFE_NO_PAD.encode(hex::decode(text(&result["id"])).unwrap()));
    assert_eq!(read["payload"]["submods"]["cpu0"]["ear_verifier_claims"]["assurance"], "simulated");

    let signature = |jwt: &str| jwt.rsplit('.').next().unwrap().to_owned();
    let forged = jwt.replace(&signature(jwt), &signature(text(&refused["jwt"])));
    assert_eq!(served.jose("acme", &forged)["error"], "ERR_JWS_SIGNATURE_VERIFICATION_FAILED");
    assert_eq!(served.jose("other", jwt)["error"], "ERR_JWKS_NO_MATCHING_KEY");

    let new = served.curl("/v1/jwks/rotate", Some(json!({})));
    assert_eq!(served.jose("acme", text(&served.appraise(false)["jwt"]))["kid"], text(&new["kid"]));
    assert_eq!(served.jose("acme", jwt), read);
    served.curl("/v1/jwks/rotate", Some(json!({ "withdraw": true })));
    assert_eq!(served.jose("acme", jwt)["error"], "ERR_JWKS_NO_MATCHING_KEY");
}

#[test]
fn the_ear_crate_reads_the_same_result_from_jwt_and_cose() {
    let served = Served::start();
    for (debug, status, configuration) in [(false, TrustTier::Warning, 2), (true, TrustTier::Contraindicated, 96)] {
        let result = served.appraise(debug);
        let key = served.curl("/v1/jwks?owner=acme", None)["keys"][0].to_string();
        let cose = BASE64_STANDARD.decode(text(&result["cose"])).unwrap();
        let ear = Ear::from_jwt_jwk(text(&result["jwt"]), Algorithm::EdDSA, key.as_bytes()).unwrap();
        assert_eq!(ear, ciborium::from_reader::<Ear, _>(&verified_payload(&cose, &key)[..]).unwrap());
        ear.validate().unwrap();
        let cpu = &ear.submods["cpu0"];
        assert_eq!((ear.profile.as_str(), &cpu.status), (ear::EAR_PROFILE, &status));
        assert_eq!((cpu.trust_vector.configuration.get(), cpu.trust_vector.hardware.get()), (configuration, 32));
        let measurement = RawValue::String(MEASUREMENT.to_string());
        assert_eq!(cpu.attester_claims.get("measurement"), (!debug).then_some(&measurement));
    }
}
