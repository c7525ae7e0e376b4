use super::*;
use crate::testing::{damaged, for_all, json_vector, reshaped};
use crate::{WebDid, proof};

fn verify(credential: &Credential) -> Result<Accepted, Invalid> {
    credential.verify(&document(1), &[], NOW)
}

fn attestation() -> Attestation {
    let (measurement, assurance) = ("ab".repeat(48), "simulated".into());
    Attestation { owner: key(3).did(), workload: Digest::of(b"w"), measurement, tcb: json!({ "snp": 8 }), assurance }
}

#[test]
fn only_the_expected_issuer_and_subject_are_accepted() {
    for credential in FORMATS.map(|format| member(&terms(format))) {
        let credential: Credential = serde_json::from_str(&serde_json::to_string(&credential).unwrap()).unwrap();
        let accepted = verify(&credential).unwrap().about(&key(2).did().to_string()).unwrap();
        assert_eq!((&accepted.json()["credentialSubject"]["level"], accepted.until()), (&json!("gold"), Some(END)));
        assert_refused(accepted.about("did:web:a.example"), "credential_wrong_subject", "did:web:a.example");
        assert_refused(credential.verify(&document(2), &[], NOW), "credential_wrong_issuer", document(2).id());
        assert_refused(
            verify(&signed_again(&credential, &key(2), |_| {})),
            "credential_forged",
            "does not list its key",
        );
    }
}

#[test]
fn the_start_allows_a_minute_of_skew_and_the_end_none() {
    for credential in FORMATS.map(|format| member(&terms(format))) {
        let at = |now| credential.verify(&document(1), &[], now).map(drop);
        assert_eq!((at(NOW - 60), at(END - 1)), (Ok(()), Ok(())));
        assert_eq!(at(NOW - 61), Err(Invalid::NotYetValid { from: NOW, now: NOW - 61 }));
        assert_refused(at(END), "credential_expired", "expired at 2027-01-15T08:16:40Z");
    }
}

#[test]
fn a_signed_credential_must_still_be_well_formed() {
    for credential in FORMATS.map(|format| member(&terms(format))) {
        let with = |name: &str, value: Value| verify(&signed_again(&credential, &key(1), |it| it[name] = value));
        assert!(with("issuer", json!({ "id": key(1).did(), "name": "Acme" })).is_ok());
        assert_eq!(with("validUntil", "2027-01-15T09:00:01.9+01:00".into()).unwrap().until(), Some(NOW + 1));
        assert_refused(with("validUntil", "2030-01-01".into()), "credential_malformed", "validUntil");
        assert_refused(with("validUntil", Value::Null), "credential_malformed", "validUntil");
        assert_refused(with("validFrom", 5.into()), "credential_malformed", "validFrom");
        assert_refused(with("credentialSubject", json!([])), "credential_malformed", "credentialSubject");
        assert_refused(with("type", "Other".into()), "credential_malformed", "VerifiableCredential");
        assert_refused(with("@context", json!([UNDEFINED_TERMS, BASE_CONTEXT])), "credential_unsupported", "@context");
    }
}

#[test]
fn a_proof_covers_all_and_must_be_of_our_suite_and_purpose() {
    let changed = |change: fn(&mut Value)| {
        let mut json = json!(member(&terms(Format::Json)));
        change(&mut json);
        verify(&Credential::from_json(json).unwrap())
    };
    assert!(changed(|it| it["proof"] = json!([it["proof"]])).is_ok());
    assert_eq!(changed(|it| it["credentialSubject"]["level"] = "platinum".into()).unwrap_err(), CHANGED);
    assert_eq!(changed(|it| it["proof"]["created"] = "2020-01-01T00:00:00Z".into()).unwrap_err(), CHANGED);
    assert_eq!(
        changed(|it| it["@context"].as_array_mut().unwrap().push("https://a.example".into())).unwrap_err(),
        CHANGED
    );
    assert_refused(changed(|it| remove(it, "proof")), "credential_forged", "there is none");
    assert_refused(changed(|it| it["proof"]["proofPurpose"] = "authentication".into()), "credential_forged", "purpose");
    assert_refused(
        changed(|it| it["proof"]["cryptosuite"] = "eddsa-rdfc-2022".into()),
        "credential_unsupported",
        "suite",
    );
    assert_refused(changed(|it| it["proof"] = json!([it["proof"], it["proof"]])), "credential_unsupported", "single");
}

#[test]
fn a_proof_can_end_before_its_credential() {
    let mut options = signer(1).proof_options(&CREDENTIAL, NOW);
    options["expires"] = rfc3339::format(NOW + 1).into();
    let unsigned = verify(&member(&terms(Format::Json))).unwrap().json().clone();
    let credential = Credential::from_json(proof::add(unsigned, options, &key(1))).unwrap();
    assert!(verify(&credential).is_ok());
    assert_refused(credential.verify(&document(1), &[], NOW + 1), "credential_expired", "08:00:01Z");
}

#[test]
fn a_jwts_own_claims_and_type_are_heeded() {
    let credential = member(&terms(Format::Jwt));
    let with = |name: &str, value: Value| verify(&signed_again(&credential, &key(1), |it| it[name] = value));
    assert!(with("sub", json!(key(2).did())).is_ok());
    assert_refused(with("sub", json!(key(3).did())), "credential_malformed", "disagrees");
    assert_refused(with("iss", json!(key(3).did())), "credential_malformed", "disagrees");
    assert_refused(with("exp", NOW.into()), "credential_expired", "");
    assert_refused(with("exp", "never".into()), "credential_malformed", "exp is not a number");
    assert_refused(with("nbf", END.into()), "credential_not_yet_valid", "");
    assert_refused(with("vc", json!({})), "credential_unsupported", "version 1.1");

    let (json, key_id) = (credential.alleged().unwrap(), key(1).did().key_id());
    assert!(verify(&from_jws("application/vc+jwt", &key_id, &json, &key(1))).is_ok());
    assert_refused(verify(&from_jws("JWT", &key_id, &json, &key(1))), "credential_malformed", "typ is not vc+jwt");
    assert_eq!(verify(&from_jws("vc+jwt", &key_id, &json, &key(2))).unwrap_err(), CHANGED);
}

#[test]
fn a_web_issuer_signs_only_with_a_key_that_asserts() {
    let did = WebDid::web("example.com", &[]).unwrap();
    let mut json = Document::publish(&did, &key(1), &[], NOW);
    let listed = Document::verify(&did, json.to_string().as_bytes()).unwrap();
    remove(&mut json, "assertionMethod");
    let unlisted = Document::verify(&did, json.to_string().as_bytes()).unwrap();
    for format in FORMATS {
        let credential = Credential::issue("T", Map::new(), &Signer::named(&did, &key(1)), &terms(format)).unwrap();
        assert!(credential.verify(&listed, &[], NOW).is_ok());
        assert_refused(credential.verify(&unlisted, &[], NOW), "credential_forged", "does not list its key");
    }
}

#[test]
fn what_is_too_long_or_ambiguous_is_neither_read_nor_issued() {
    let read = |text: &str| serde_json::from_str::<Credential>(text).map(drop).map_err(|fault| fault.to_string());
    let padded = |length: usize| json!({ "a": "x".repeat(length - 8) });
    assert_eq!(read(&padded(256 << 10).to_string()), Ok(()));
    assert!(read(&padded((256 << 10) + 1).to_string()).unwrap_err().contains("over the limit of 262144 bytes"));
    assert!(read(r#"{"a":1,"a":2}"#).unwrap_err().contains("appears twice"));
    assert!(read("[]").unwrap_err().contains("not a JSON object"));
    let Value::Object(subject) = padded(256 << 10) else { unreachable!() };
    assert_refused(Credential::issue("T", subject, &signer(1), &terms(Format::Json)), "credential_malformed", "limit");
}

#[test]
fn an_attestation_holds_for_one_verifier_and_one_sandbox() {
    let (verifier, sandbox) = (key(1).did(), key(2).did());
    let credential = attestation().issue(&key(1), &sandbox, NOW, END);
    assert_eq!(Attestation::verify(&credential, &verifier, &sandbox, NOW), Ok(attestation()));
    assert_refused(Attestation::verify(&credential, &sandbox, &sandbox, NOW), "credential_wrong_issuer", "");
    assert_refused(Attestation::verify(&credential, &verifier, &verifier, NOW), "credential_wrong_subject", "");
    assert_refused(Attestation::verify(&credential, &verifier, &sandbox, END), "credential_expired", "");
    let changed = |change: fn(&mut Value)| {
        Attestation::verify(&signed_again(&credential, &key(1), change), &verifier, &sandbox, NOW)
    };
    assert_refused(changed(|it| it["type"][1] = Agent::TYPE.into()), "credential_wrong_type", Attestation::TYPE);
    assert_refused(changed(|it| remove(it, "validUntil")), "credential_malformed", "no validUntil");
    assert_refused(changed(|it| remove(&mut it["credentialSubject"], "owner")), "credential_malformed", "owner");
}

#[test]
fn the_published_credential_is_refused_since_its_signer_is_not_its_issuer() {
    let Some(json) = json_vector("eddsa-jcs-2022/signedJCS.json") else { return };
    let signer = Document::of_key(json["proof"]["verificationMethod"].as_str().unwrap().split('#').next().unwrap());
    assert_refused(
        Credential::from_json(json).unwrap().verify(&signer.unwrap(), &[], NOW),
        "credential_wrong_issuer",
        "",
    );
}

#[test]
fn no_change_to_a_credential_changes_what_is_accepted() {
    for credential in FORMATS.map(|format| member(&terms(format))) {
        let original = verify(&credential).unwrap();
        let says_the_same = |json: Value| {
            if let Ok(accepted) = Credential::from_json(json).and_then(|it| verify(&it)) {
                assert_eq!(accepted.json(), original.json());
            }
        };
        for_all(damaged(json!(credential).to_string()), |bytes| jcs::parse(&bytes).into_iter().for_each(says_the_same));
        for_all(reshaped(json!(credential)), says_the_same);
    }
}
