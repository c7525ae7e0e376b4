//! A served verifier's front door: TLS, tokens, roles, limits, and the document that describes it.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use cloister_attestation::{Fingerprint, Measurement, Timestamp};
use cloister_client::{Trust, VerifierClient};
use cloister_identity::{Signed, SigningKey};
use cloister_verifier::api::*;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use serde_json::{Value, json};

use crate::support::{Mock, RUNTIME, ServedVerifier, canary, cloister, eventually, files_holding, finish, holds};

const MEASUREMENT: Measurement = Measurement::Snp([1; 48]);

/// One request, written by hand. Gives the status, the head and the body.
pub fn exchange(
    verifier: &ServedVerifier,
    line: &str,
    headers: &str,
    body: &str,
) -> std::io::Result<(u16, String, Value)> {
    exchange_on(TcpStream::connect(&verifier.url["https://".len()..])?, verifier, line, headers, body)
}

fn exchange_on(
    socket: TcpStream,
    verifier: &ServedVerifier,
    line: &str,
    headers: &str,
    body: &str,
) -> std::io::Result<(u16, String, Value)> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(verifier.path("home/verifier/tls.pem")).unwrap()).unwrap();
    let config = rustls::ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let config =
        config.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots).with_no_client_auth();
    let tls = rustls::ClientConnection::new(Arc::new(config), "localhost".try_into().unwrap()).unwrap();
    let mut stream = rustls::StreamOwned::new(tls, socket);
    stream.write_all(
        format!("{line} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n{headers}\r\n{body}").as_bytes(),
    )?;
    let mut answer = Vec::new();
    let ended = stream.read_to_end(&mut answer);
    let answer = String::from_utf8(answer).unwrap();
    let Some((head, body)) = answer.split_once("\r\n\r\n") else { return Err(ended.unwrap_err()) };
    Ok((head[9..12].parse().unwrap(), head.to_owned(), serde_json::from_str(body).unwrap_or_default()))
}

/// The status, and the code if it is a refusal.
fn ask(verifier: &ServedVerifier, line: &str, token: &str, body: &str) -> (u16, String) {
    let headers = format!("Authorization: Bearer {token}\r\nContent-Length: {}\r\n", body.len());
    let (status, _, answer) = exchange(verifier, line, &headers, body).unwrap();
    (status, answer["code"].as_str().unwrap_or_default().to_owned())
}

pub fn document(verifier: &ServedVerifier) -> Value {
    exchange(verifier, "GET /v1/openapi.json", "", "").unwrap().2
}

#[test]
fn the_router_and_the_openapi_document_agree_on_every_call_and_role() {
    let verifier = ServedVerifier::start(&[]);
    let (document, roles) = (document(&verifier), ["owner", "approver", "auditor"]);
    let (callers, mut public) = (roles.map(|role| verifier.caller("acme", role)), Vec::new());
    for (path, operations) in document["paths"].as_object().unwrap() {
        for method in ["GET", "POST", "PUT", "DELETE"] {
            let (line, operation) = (format!("{method} {path}"), &operations[method.to_lowercase()]);
            // A body that no call takes, so that nothing changes.
            let code = |token| ask(&verifier, &line, token, if method == "POST" { "7" } else { "" }).1;
            let Some(security) = operation["security"].as_array() else {
                assert_eq!(code(&callers[0].token), "unknown_call", "{line}");
                continue;
            };
            assert!(operation["description"].is_string(), "{line}");
            assert_eq!(code("") == "unauthenticated", !security.is_empty(), "{line}");
            public.extend(security.is_empty().then_some(path));
            for (role, caller) in roles.iter().zip(&callers) {
                let (code, listed) = (code(&caller.token), security.contains(&json!({ "token": [role] })));
                assert!(code != "unknown_call" && code != "unauthenticated", "{line}");
                assert_eq!(code != "forbidden", listed || security.is_empty(), "{line} as {role}");
                let only_asks = ["/dry-run", "/export", "/search", "/evidence"].iter().any(|end| path.ends_with(end));
                let reads = method == "GET" && !path.contains("runs") || only_asks || path.starts_with("/v1/sign-");
                let approves = *role == "approver" && path == "/v1/approvals/answer";
                assert!(*role == "owner" || reads || approves || code == "forbidden", "{line} as {role}");
            }
        }
    }
    public.sort();
    assert_eq!(public, ["/v1/jwks", "/v1/openapi.json", "/v1/sign-in", "/v1/sign-in", "/v1/spiffe/bundle"]);
    assert_eq!(ask(&verifier, "GET /v1/other", "", ""), (404, "unknown_call".into()));
    for reference in document.to_string().split("\"$ref\":\"#").skip(1) {
        assert!(document.pointer(reference.split('"').next().unwrap()).is_some(), "{reference:.60}");
    }
}

#[test]
fn only_a_live_token_gets_in_and_none_is_stored() {
    let verifier = ServedVerifier::start(&[]);
    for guess in ["", "admin", "local", "cloister_"] {
        assert_eq!(verifier.holder(guess).refusal(&WhoAmI {}), "unauthenticated");
    }
    let owner = verifier.caller("acme", "owner");
    let create = |expires| owner.ok(&CreateToken { role: Role::Auditor, note: "yearly audit".into(), expires });
    let (live, expired) = (create(None), create(Some(Timestamp::from_unix(1))));
    let auditor = verifier.holder(&live.token);
    assert_eq!((auditor.ok(&WhoAmI {}).owner.as_str(), auditor.ok(&WhoAmI {}).role), ("acme", Role::Auditor));
    assert_eq!(verifier.holder(&expired.token).refusal(&WhoAmI {}), "unauthenticated");
    assert!(files_holding(verifier.folder.path(), &live.token["cloister_".len()..]).is_empty());
    owner.ok(&RevokeToken { id: live.id });
    assert_eq!(auditor.refusal(&WhoAmI {}), "unauthenticated");
    assert_eq!(owner.refusal(&CreateToken { role: Role::Owner, note: "\x1b[2J".into(), expires: None }), "bad_request");
    finish(&mut verifier.operator(&["token", "create", "--owner=a/b"])).fails(2, &["an owner's name is"]);
}

#[test]
fn one_owner_neither_sees_nor_changes_what_is_anothers() {
    let verifier = ServedVerifier::start(&[]);
    let [acme, other] = ["acme", "other"].map(|owner| verifier.caller(owner, "owner"));
    let (key, name) = (SigningKey::generate(), || "KEY".parse().unwrap());
    RUNTIME.block_on(acme.client.enrol(&key, None)).unwrap();
    acme.ok(&AddReference { measurement: MEASUREMENT, note: String::new(), expires: None });
    acme.ok(&SetPolicy { policy: Some(Default::default()) });
    let rule =
        serde_json::from_value(json!({ "workloads": [], "urls": ["https://a.test"], "header": "X-Key" })).unwrap();
    acme.ok(&StoreSecret { name: name(), value: canary().try_into().unwrap(), rule });
    let id = acme.ok(&NewChallenge { seconds: None }).nonce;
    let appraise = Appraise { nonce: id, bound: None, evidence: Vec::new(), simulator_roots: Vec::new() };
    assert_eq!(other.refusal(&appraise), "unknown_challenge");
    acme.ok(&appraise);

    let seen = |caller: &crate::support::Caller| {
        [
            caller.ok(&ListKeys {}).iter().filter(|key| key.is_current()).count(),
            caller.ok(&ListReferences {}).iter().filter(|it| it.added.is_some() && it.revoked.is_none()).count(),
            caller.ok(&ListSecrets {}).len(),
            caller.ok(&ListVerdicts { before: None, limit: None }).len(),
            caller.ok(&GetPolicy {}).stored.into(),
            RUNTIME.block_on(caller.client.export(&Export::default(), &mut Vec::new())).is_ok().into(),
            caller.ok(&ListTokens {}).len(),
        ]
    };
    assert_eq!((seen(&acme), seen(&other)), ([1; 7], [0, 0, 0, 0, 0, 0, 1]));
    let refusals = [
        other.refusal(&RevokeKey { key: key.did() }),
        other.refusal(&RevokeToken { id: acme.ok(&ListTokens {})[0].id.clone() }),
        other.refusal(&ExpireReference { measurement: MEASUREMENT, at: None }),
        other.refusal(&AllowWorkload { name: name(), workload: id, allowed: true }),
        other.refusal(&RemoveSecret { name: name() }),
        other.refusal(&GetVerdict { id }),
        other.refusal(&Repeat { id }),
        other.refusal(&ListVerdicts { before: Some(id), limit: None }),
    ];
    assert_eq!(refusals, ["not_found"; 8]);
    other.ok(&RevokeReference { measurement: MEASUREMENT });
    other.ok(&SetPolicy { policy: None });
    other.ok(&RotateResultKey { withdraw: true });
    RUNTIME.block_on(other.client.enrol(&SigningKey::generate(), Some(key.did()))).unwrap();
    assert_eq!((seen(&acme), acme.ok(&GetResultKeys { owner: "acme".into() }).keys.len()), ([1; 7], 1));
}

#[test]
fn a_key_is_enrolled_only_by_its_holder_for_one_owner_and_never_comes_back() {
    let verifier = ServedVerifier::start(&[]);
    let [acme, other] = ["acme", "other"].map(|owner| verifier.caller(owner, "owner"));
    let ([first, second], did) = ([(); 2].map(|()| SigningKey::generate()), acme.ok(&WhoAmI {}).verifier);
    let enrol = |key, verifier, owner: &str, replaces| EnrolKey {
        enrolment: Signed::new(Enrolment { verifier, owner: owner.into() }, key),
        replaces,
    };
    assert_eq!(other.refusal(&enrol(&first, did, "acme", None)), "bad_request");
    assert_eq!(acme.refusal(&enrol(&first, second.did(), "acme", None)), "bad_request");
    let forged = json!(enrol(&first, did, "acme", None))
        .to_string()
        .replace(&first.did().to_string(), &second.did().to_string());
    assert_eq!(ask(&verifier, "POST /v1/keys", &acme.token, &forged).1, "bad_request");
    acme.ok(&enrol(&first, did, "acme", None));
    assert_eq!(other.refusal(&enrol(&first, did, "other", None)), "key_taken");
    acme.ok(&enrol(&second, did, "acme", Some(first.did())));
    assert_eq!(acme.refusal(&enrol(&first, did, "acme", None)), "key_retired");
    acme.ok(&RevokeKey { key: second.did() });
    assert_eq!(acme.refusal(&enrol(&second, did, "acme", None)), "key_revoked");
}

#[test]
fn a_token_goes_only_to_the_verifier_that_the_owner_named() {
    let (mut verifier, impostor) = (ServedVerifier::start(&[]), Mock::start());
    let token = verifier.caller("acme", "owner").token;
    let whoami = |verifier: &ServedVerifier, url: &str, options: &[&str]| {
        let mut command = cloister(&verifier.path("owner"));
        command.args(["verifier", "whoami", "--verifier", url]).args(options).current_dir(verifier.folder.path());
        finish(command.env("CLOISTER_VERIFIER_TOKEN", &token))
    };
    let (pin, own_ca) = (format!("--verifier-pin={}", verifier.pin), "--verifier-ca=home/verifier/tls.pem");
    for options in [&[&pin[..]][..], &[own_ca]] {
        assert!(whoami(&verifier, &verifier.url, options).ok().starts_with("owner role of acme"));
        whoami(&verifier, &impostor.url, options).fails(2, &["invalid peer certificate", "--verifier-pin"]);
    }
    whoami(&verifier, &verifier.url, &[]).fails(2, &["invalid peer certificate"]);
    whoami(&verifier, &verifier.vendors.url, &[&pin]).fails(2, &["https://"]);
    assert!(impostor.received().is_empty() && verifier.vendors.connections() == 0);

    let mut authority = rcgen::CertificateParams::default();
    authority.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    authority.distinguished_name.push(rcgen::DnType::CommonName, "A company's CA");
    let authority = rcgen::CertifiedIssuer::self_signed(authority, rcgen::KeyPair::generate().unwrap()).unwrap();
    let key = rcgen::KeyPair::generate().unwrap();
    let leaf = rcgen::CertificateParams::new(["localhost".into()]).unwrap().signed_by(&key, &authority).unwrap();
    for (name, pem) in [("ca.pem", authority.pem()), ("leaf.pem", leaf.pem()), ("key.pem", key.serialize_pem())] {
        std::fs::write(verifier.path(name), format!("\u{feff}{}", pem.replace('\n', "\r\n"))).unwrap();
    }
    verifier.restart(&["--tls-certificate=leaf.pem", "--tls-key=key.pem"]);
    whoami(&verifier, &verifier.url.replace("127.0.0.1", "localhost"), &["--verifier-ca=ca.pem"]).ok();
    whoami(&verifier, &verifier.url, &["--verifier-ca=ca.pem"]).fails(2, &["not valid for name"]);
    let mismatched = ["verifier", "serve", "--tls-certificate=ca.pem", "--tls-key=key.pem"];
    finish(&mut verifier.operator(&mismatched)).fails(2, &["the key is the first certificate's"]);
    assert!(VerifierClient::served(&verifier.url, Trust::Authority(b"text".into()), &token).is_err());
}

#[test]
fn a_request_past_a_limit_of_size_or_nesting_is_refused_unread() {
    let verifier = ServedVerifier::start(&[]);
    let token = verifier.caller("acme", "owner").token;
    let challenge = |body: &str| ask(&verifier, "POST /v1/challenges", &token, body);
    assert_eq!(challenge(&format!("{{}}{}", " ".repeat(MAX_REQUEST - 2))).0, 200);
    assert_eq!(challenge("\u{feff}{}\r\n").0, 200);
    assert_eq!(challenge(&"[".repeat(16)), (400, "bad_request".into()));
    assert_eq!(challenge(&"[".repeat(17)), (400, "too_deep".into()));
    assert_eq!(challenge(r#"{"owner": "other"}"#), (400, "bad_request".into()));

    let sent = |line, headers: &str, body: &str| {
        exchange(&verifier, line, &format!("Authorization: Bearer {token}\r\n{headers}\r\n"), body).unwrap().0
    };
    // Neither body is ever sent.
    assert_eq!(sent("POST /v1/challenges", &format!("Content-Length: {}", MAX_REQUEST + 1), ""), 413);
    assert_eq!(sent("POST /v1/appraisals", &format!("Content-Length: {}", MAX_LARGE_REQUEST + 1), ""), 413);
    let endless = format!("{:x}\r\n{}", MAX_REQUEST * 2, " ".repeat(MAX_REQUEST + 1));
    assert_eq!(sent("POST /v1/challenges", "Transfer-Encoding: chunked", &endless), 413);
}

#[test]
fn an_owner_has_a_bounded_number_of_things_and_can_always_revoke() {
    let verifier = ServedVerifier::start(&["--rate=1000000"]);
    let owner = verifier.caller("acme", "owner");
    let numbered = |number: usize| format!("snp:{number:096x}").parse().unwrap();
    let add = |number| AddReference { measurement: numbered(number), note: String::new(), expires: None };
    owner.ok(&add(0));
    let copies = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < ? - 2)
        INSERT INTO reference_values SELECT owner, printf('snp:%096x', i), json_set(json, '$.measurement', printf('snp:%096x', i))
        FROM n, reference_values";
    verifier.database().execute(copies, [MAX_ITEMS as i64]).unwrap();
    owner.ok(&add(MAX_ITEMS - 1));
    assert_eq!(owner.refusal(&add(MAX_ITEMS)), "too_many");
    owner.ok(&RevokeReference { measurement: numbered(MAX_ITEMS + 1) });
    owner.ok(&ExpireReference { measurement: numbered(0), at: None });
    owner.ok(&add(MAX_ITEMS));
}

#[test]
fn a_caller_past_the_rate_is_told_to_wait_and_then_served() {
    let verifier = ServedVerifier::start(&["--rate=1"]);
    let token = verifier.caller("acme", "owner").token;
    for token in [&token[..], "a wrong one"] {
        let headers = format!("Authorization: Bearer {token}\r\n");
        let attempt = || exchange(&verifier, "GET /v1/identity", &headers, "").unwrap();
        eventually("a request was refused", || matches!(attempt(), (429, head, _) if head.contains("retry-after: 1")));
        eventually("one was taken again", || attempt().0 != 429);
    }
}

#[test]
fn connections_past_the_limit_are_closed() {
    let verifier = ServedVerifier::start(&["--max-connections=1"]);
    let first = TcpStream::connect(&verifier.url["https://".len()..]).unwrap();
    let served = || exchange(&verifier, "GET /v1/jwks?owner=acme", "", "").is_ok();
    assert!(!served());
    drop(first);
    eventually("there was room again", served);
}

#[test]
fn an_owner_has_one_rate_whatever_address_they_call_from() {
    let verifier = ServedVerifier::start(&["--rate=1"]);
    let [acme, other] = ["acme", "other"].map(|owner| verifier.caller(owner, "owner").token);
    let mut sources = (2..=u8::MAX).map(|host| ([127, 0, 0, host], 0).into());
    let mut status = |token: &str| {
        let socket = tokio::net::TcpSocket::new_v4().unwrap();
        socket.bind(sources.next().unwrap()).unwrap();
        let socket = RUNTIME.block_on(socket.connect(verifier.url["https://".len()..].parse().unwrap())).unwrap();
        let socket = socket.into_std().and_then(|socket| socket.set_nonblocking(false).map(|()| socket)).unwrap();
        exchange_on(socket, &verifier, "GET /v1/identity", &format!("Authorization: Bearer {token}\r\n"), "").unwrap().0
    };
    eventually("a request was refused", || status(&acme) == 429);
    assert_eq!(status(&other), 200);
}

#[test]
fn the_pinned_certificate_without_its_key_gets_no_token() {
    let pinned = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    let heard = |key: &rcgen::KeyPair| {
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let key = provider.key_provider.load_private_key(key.serialize_der().try_into().unwrap()).unwrap();
        let shown = SingleCertAndKey::from(CertifiedKey::new(vec![pinned.cert.der().clone()], key));
        let config =
            rustls::ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
        let config = config.with_no_client_auth().with_cert_resolver(Arc::new(shown));
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let (url, pin) = (format!("https://{}", listener.local_addr().unwrap()), Fingerprint::of(pinned.cert.der()));
        let client = VerifierClient::served(&url, Trust::Pinned(pin), "the-token").unwrap();
        RUNTIME.spawn(async move { client.call(&WhoAmI {}).await });
        let (tls, mut request) = (rustls::ServerConnection::new(config.into()).unwrap(), [0; 1024]);
        let _ = rustls::StreamOwned::new(tls, listener.accept().unwrap().0).read(&mut request);
        holds(request, "the-token")
    };
    assert!(heard(&pinned.signing_key));
    assert!(!heard(&rcgen::KeyPair::generate().unwrap()));
}
