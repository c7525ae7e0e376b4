use super::secured::PRESENTATION;
use super::*;
use crate::testing::{damaged, for_all, reshaped};

const AUDIENCE: Audience = Audience { challenge: "n-1", domain: "example.com" };

fn credentials() -> [Credential; 2] {
    FORMATS.map(|format| member(&terms(format)))
}

fn presentation(format: Format) -> Presentation {
    Presentation::sign(&credentials(), &signer(2), AUDIENCE, format, NOW).unwrap()
}

#[test]
fn a_presentation_holds_for_one_holder_challenge_and_domain() {
    for presentation in FORMATS.map(presentation) {
        let verify = |holder, audience| presentation.verify(&document(holder), audience, NOW);
        assert_eq!(presentation.alleged_holder().unwrap(), key(2).did().to_string());
        assert_eq!(verify(2, AUDIENCE).unwrap().credentials(), credentials());
        assert_refused(verify(3, AUDIENCE), "presentation_wrong_holder", document(3).id());
        assert_refused(verify(2, Audience { challenge: "n-2", ..AUDIENCE }), "presentation_wrong_challenge", "");
        assert_refused(verify(2, Audience { domain: "example.org", ..AUDIENCE }), "presentation_wrong_domain", "");
    }
}

#[test]
fn a_presentation_that_names_no_audience_or_has_expired_is_refused() {
    let with = |change: fn(&mut Value)| {
        let mut json =
            Secured::from_jwt(presentation(Format::Jwt).jwt().unwrap(), &PRESENTATION)?.alleged(&PRESENTATION)?;
        change(&mut json);
        Presentation::from_json(json!(Secured::as_jwt(json, &signer(2), &PRESENTATION)))?.verify(
            &document(2),
            AUDIENCE,
            NOW,
        )
    };
    assert!(with(|it| it["aud"] = json!(["example.org", "example.com"])).is_ok());
    assert_eq!(with(|it| remove(it, "aud")).unwrap_err(), Invalid::WrongDomain);
    assert_eq!(with(|it| remove(it, "nonce")).unwrap_err(), Invalid::WrongChallenge);
    assert_refused(with(|it| it["exp"] = NOW.into()), "credential_expired", "");
    assert!(with(|it| it["verifiableCredential"] = vec![json!({}); 32].into()).is_ok());
    assert_refused(with(|it| it["verifiableCredential"] = vec![json!({}); 33].into()), "credential_malformed", "32");
}

#[test]
fn neither_kind_passes_for_the_other() {
    let (credential, presentation) = (member(&terms(Format::Jwt)), presentation(Format::Jwt));
    assert_refused(Presentation::from_jwt(credential.jwt().unwrap()), "credential_malformed", "VerifiablePresentation");
    assert_refused(Credential::from_jwt(presentation.jwt().unwrap()), "credential_malformed", "VerifiableCredential");
}

#[test]
fn no_change_to_a_presentation_changes_what_is_shown() {
    let (original, holder) = (credentials(), document(2));
    for json in FORMATS.map(|format| json!(presentation(format))) {
        let shows_the_same = |json: Value| {
            if let Ok(presented) = Presentation::from_json(json).and_then(|it| it.verify(&holder, AUDIENCE, NOW)) {
                assert_eq!(presented.credentials(), original);
            }
        };
        for_all(damaged(json.to_string()), |bytes| jcs::parse(&bytes).into_iter().for_each(shows_the_same));
        for_all(reshaped(json), shows_the_same);
    }
}
