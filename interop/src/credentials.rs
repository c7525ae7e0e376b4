//! Our credentials in the hands of Digital Bazaar's libraries, `jose` and `ssi`, and theirs in ours.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Once;
use std::time::UNIX_EPOCH;

use cloister_identity::credential::{
    Agent, Attestation, Audience, Credential, Format, Invalid, Presentation, StatusEntry, StatusList, Terms,
};
use cloister_identity::{Digest, Document, SigningKey, WebDid, jcs};
use serde_json::{Value, json};

const LIST: &str = "https://example.com/status";
const AUDIENCE: Audience = Audience { challenge: "n-1", domain: "example.com" };

fn here(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn output(command: &mut Command) -> Vec<u8> {
    let output = command.stderr(Stdio::inherit()).output().unwrap();
    assert!(output.status.success(), "{:?} failed", command.get_program());
    output.stdout
}

fn node(command: &str, argument: Value) -> Value {
    static INSTALL: Once = Once::new();
    let install = ["install", "--no-package-lock", "--no-audit", "--silent"];
    INSTALL.call_once(|| drop(output(Command::new("npm").args(install).current_dir(here("vc")))));
    jcs::parse(&output(Command::new("node").arg(here("vc/peer.js")).args([command, &argument.to_string()]))).unwrap()
}

fn ssi(command: &str, argument: &str) -> Value {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["run", "--quiet", "--locked", "--target-dir=../../target", "--", command, argument]);
    jcs::parse(&output(cargo.current_dir(here("ssi")))).unwrap()
}

fn now() -> u64 {
    UNIX_EPOCH.elapsed().unwrap().as_secs()
}

/// Long enough for `ssi` to be compiled first.
fn terms(format: Format) -> Terms {
    Terms { format, ..Terms::between(now() - 5, now() + 7200) }
}

fn key(number: u8) -> SigningKey {
    SigningKey::from_seed(&[number; 32])
}

fn document(did: &Value) -> Document {
    Document::of_key(did.as_str().unwrap()).unwrap()
}

/// From key 1 to key 2, and from that to key 3.
fn chain(terms: &Terms) -> Vec<Credential> {
    let agent = Agent { name: "Zoë".into(), role: Some("booker".into()), may: ["book".into()].into() };
    let root = agent.issue_on(terms.clone(), &[], &key(1), &key(2).did()).unwrap();
    agent.issue_on(terms.clone(), &root, &key(2), &key(3).did()).unwrap()
}

fn presentation(format: Format) -> Presentation {
    Presentation::sign(&chain(&terms(format)), &(&key(3)).into(), AUDIENCE, format, now()).unwrap()
}

/// Claims on which canonical forms could differ.
fn awkward() -> Value {
    json!({ "numbers": [0.1, 1e21, 1e-7, 1_125_899_906_842_624.2, -5], "\u{ff61}": "\u{1}\u{2028}/", "\u{10000}": true })
}

fn draft() -> Value {
    json!({
        "@context": ["https://www.w3.org/ns/credentials/v2", "https://www.w3.org/ns/credentials/undefined-terms/v2"],
        "type": ["VerifiableCredential", "MemberCredential"],
        "validFrom": "2020-01-01T00:00:00.5+01:00",
        "credentialSubject": awkward(),
    })
}

/// `jwt` under a good signature of something else.
fn forged(jwt: &str, other: &str) -> String {
    format!("{}.{}", jwt.rsplit_once('.').unwrap().0, other.rsplit_once('.').unwrap().1)
}

#[test]
fn digital_bazaar_verifies_our_credentials_and_presentations() {
    let (measurement, assurance, terms) = ("ab".repeat(48), "simulated".into(), terms(Format::Json));
    let attestation =
        Attestation { owner: key(2).did(), workload: Digest::of(b""), measurement, tcb: awkward(), assurance };
    for credential in
        chain(&terms).into_iter().chain([attestation.issue(&key(1), &key(3).did(), terms.from, terms.until)])
    {
        let mut request = json!({ "credential": credential });
        assert_eq!(node("verify", request.clone()), json!({ "verified": true }));
        request["credential"]["credentialSubject"]["id"] = json!(key(4).did());
        assert_eq!(node("verify", request), json!({ "verified": false }));
    }
    for (challenge, domain, verified) in
        [("n-1", "example.com", true), ("n-2", "example.com", false), ("n-1", "example.org", false)]
    {
        let request = json!({ "presentation": presentation(Format::Json), "challenge": challenge, "domain": domain });
        assert_eq!(node("verify-presentation", request), verified);
    }
}

#[test]
fn digital_bazaar_reads_our_status_list() {
    let mut list = StatusList::default();
    list.revoke(94_561).unwrap();
    let list = list.publish(LIST, &(&key(1)).into(), &terms(Format::Json));
    for (index, revoked) in [(94_561, true), (94_566, false)] {
        let chain = chain(&Terms { status: Some(StatusEntry { list: LIST.into(), index }), ..terms(Format::Json) });
        let verdict = node("verify", json!({ "credential": chain[0], "lists": [list] }));
        assert_eq!(verdict, json!({ "verified": true, "revoked": revoked }));
    }
}

#[test]
fn we_verify_digital_bazaars_credentials_presentation_and_status_list() {
    let Audience { challenge, domain } = AUDIENCE;
    let theirs = node(
        "issue",
        json!({ "draft": draft(), "url": LIST, "indexes": [14, 9], "revoked": 9, "challenge": challenge, "domain": domain }),
    );
    let (issuer, holder) = (document(&theirs["issuer"]), document(&theirs["holder"]));
    let presentation = Presentation::from_json(theirs["presentation"].clone()).unwrap();
    let replayed = presentation.verify(&holder, Audience { challenge: "n-2", domain }, now());
    assert_eq!(replayed.unwrap_err(), Invalid::WrongChallenge);

    let presented = presentation.verify(&holder, AUDIENCE, now()).unwrap();
    let [current, revoked] = presented.credentials() else { panic!("two credentials were presented") };
    let lists = [Credential::from_json(theirs["list"].clone()).unwrap()];
    assert_eq!(current.verify(&issuer, &lists, now()).unwrap().json()["credentialSubject"], awkward());
    assert_eq!(revoked.verify(&issuer, &lists, now()).unwrap_err(), Invalid::Revoked);
}

#[test]
fn jose_verifies_our_jwts_and_enforces_their_end() {
    let verify = |jwt: &str, signer: u8, options| {
        node("verify-jwt", json!({ "jwt": jwt, "jwk": key(signer).did().jwk(), "options": options }))
    };
    let (current, ended) = (chain(&terms(Format::Jwt)), chain(&Terms { from: 1, until: 2, ..terms(Format::Jwt) }));
    let (jwt, options) = (current[0].jwt().unwrap(), json!({ "typ": "vc+jwt", "issuer": key(1).did() }));
    let read = verify(jwt, 1, options.clone());
    assert_eq!(read, json!({ "payload": current[0].alleged().unwrap(), "thumbprint": key(1).did().thumbprint() }));
    assert_eq!(verify(jwt, 2, options.clone())["error"], "ERR_JWS_SIGNATURE_VERIFICATION_FAILED");
    assert_eq!(verify(ended[0].jwt().unwrap(), 1, options)["error"], "ERR_JWT_EXPIRED");
    let read =
        verify(presentation(Format::Jwt).jwt().unwrap(), 3, json!({ "typ": "vp+jwt", "audience": AUDIENCE.domain }));
    assert_eq!(read["payload"]["nonce"], AUDIENCE.challenge);
}

#[test]
fn we_verify_joses_jwts_on_both_curves() {
    let (did, mut draft) = (WebDid::web("example.com", &[]).unwrap(), draft());
    draft["issuer"] = json!(did);
    for alg in ["EdDSA", "ES256"] {
        let [theirs, strangers] = [(); 2].map(|()| node("issue-jwt", json!({ "draft": draft, "alg": alg })));
        let method = json!({ "id": "#key", "type": "JsonWebKey", "controller": did, "publicKeyJwk": theirs["jwk"] });
        let issuer =
            Document::verify(&did, json!({ "id": did, "assertionMethod": [method] }).to_string().as_bytes()).unwrap();
        let verify =
            |issued: &Value| Credential::from_jwt(issued["jwt"].as_str().unwrap())?.verify(&issuer, &[], now());
        assert_eq!(verify(&theirs).unwrap().json()["credentialSubject"], awkward());
        assert_eq!(verify(&strangers).unwrap_err().code(), "credential_forged");
    }
}

#[test]
fn ssi_verifies_our_jwts() {
    let (chain, presentation) = (chain(&terms(Format::Jwt)), presentation(Format::Jwt));
    let (root, link, shown) = (chain[0].jwt().unwrap(), chain[1].jwt().unwrap(), presentation.jwt().unwrap());
    for (kind, jwt, other) in [("credential", root, link), ("credential", link, root), ("presentation", shown, root)] {
        assert_eq!(ssi(kind, jwt), "verified");
        assert_eq!(ssi(kind, &forged(jwt, other)), "invalid signature");
    }
}

#[test]
fn we_verify_ssis_credential_and_presentation() {
    // It panics when it writes the awkward numbers.
    let (mut draft, subject) = (draft(), json!({ "name": "Zoë", "seats": 2 }));
    draft["credentialSubject"] = subject.clone();
    let theirs = ssi("issue", &draft.to_string());
    let (party, presentation) =
        (document(&theirs["issuer"]), Presentation::from_json(theirs["presentation"].clone()).unwrap());
    let presented = presentation.verify(&party, AUDIENCE, now()).unwrap();
    let [credential] = presented.credentials() else { panic!("one credential was presented") };
    assert_eq!(credential.verify(&party, &[], now()).unwrap().json()["credentialSubject"], subject);
    let forged = Credential::from_jwt(&forged(credential.jwt().unwrap(), presentation.jwt().unwrap())).unwrap();
    assert_eq!(forged.verify(&party, &[], now()).unwrap_err().code(), "credential_forged");
}
