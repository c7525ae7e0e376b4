use std::io::Write;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use flate2::write::GzEncoder;

use super::*;
use crate::testing::{damaged, for_all, reshaped};

const URL: &str = "https://example.com/status";

fn revocable(index: usize) -> Credential {
    member(&Terms { status: Some(StatusEntry { list: URL.into(), index }), ..terms(Format::Json) })
}

fn list(revoked: &[usize], format: Format) -> Credential {
    let mut list = StatusList::default();
    revoked.iter().for_each(|index| list.revoke(*index).unwrap());
    list.publish(URL, &signer(1), &terms(format))
}

fn changed_list(change: impl FnOnce(&mut Value)) -> [Credential; 1] {
    [signed_again(&list(&[9], Format::Json), &key(1), change)]
}

fn of_bytes(bytes: &[u8]) -> [Credential; 1] {
    let mut gzip = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(bytes).unwrap();
    let encoded = format!("u{}", URL_SAFE_NO_PAD.encode(gzip.finish().unwrap()));
    changed_list(|it| it["credentialSubject"]["encodedList"] = encoded.into())
}

fn verify(credential: &Credential, lists: &[Credential]) -> Result<(), Invalid> {
    credential.verify(&document(1), lists, NOW).map(drop)
}

#[test]
fn only_the_revoked_place_is_refused() {
    for format in FORMATS {
        let verdicts = [8, 9, 10].map(|index| verify(&revocable(index), &[list(&[9], format)]));
        assert_eq!(verdicts, [Ok(()), Err(Invalid::Revoked), Ok(())]);
    }
    assert_eq!(revocable(9).revocation_entry(&document(1)), Ok(Some(StatusEntry { list: URL.into(), index: 9 })));
    assert_refused(StatusList::default().revoke(StatusList::ENTRIES), "credential_malformed", "beyond the end");
}

#[test]
fn place_zero_is_the_leftmost_bit() {
    let mut bits = vec![0; 16 << 10];
    bits[0] = 0x80;
    assert_eq!([0, 7].map(|index| verify(&revocable(index), &of_bytes(&bits))), [Err(Invalid::Revoked), Ok(())]);
}

#[test]
fn an_older_list_beside_a_newer_hides_nothing() {
    assert_eq!(verify(&revocable(9), &[list(&[], Format::Json), list(&[9], Format::Json)]), Err(Invalid::Revoked));
}

#[test]
fn a_missing_or_unfit_list_refuses_the_credential() {
    let with = |change: fn(&mut Value)| verify(&revocable(1), &changed_list(change));
    let bad = "credential_bad_status_list";
    assert_eq!(with(|_| {}), Ok(()));
    assert_refused(with(|it| it["id"] = "https://example.com/other".into()), "credential_status_unchecked", URL);
    assert_refused(with(|it| it["validUntil"] = rfc3339::format(NOW).into()), bad, "expired");
    assert_refused(with(|it| it["type"][1] = "Other".into()), bad, "not a BitstringStatusListCredential");
    assert_refused(with(|it| it["credentialSubject"]["statusPurpose"] = "suspension".into()), bad, "statusPurpose");
    assert_refused(with(|it| it["credentialSubject"]["encodedList"] = "uAAAA".into()), bad, "gzip");
    assert_refused(verify(&revocable(1), &[signed_again(&list(&[], Format::Json), &key(2), |_| {})]), bad, "signature");
    assert_eq!(verify(&revocable(131_071), &changed_list(|_| {})), Ok(()));
    assert_refused(verify(&revocable(131_072), &changed_list(|_| {})), bad, "beyond the end");
}

#[test]
fn a_list_is_bounded_when_inflated() {
    let sized = |length| verify(&revocable(1), &of_bytes(&vec![0; length]));
    assert_eq!((sized(16 << 10), sized(2 << 20)), (Ok(()), Ok(())));
    assert_refused(sized((16 << 10) - 1), "credential_bad_status_list", "under 16 KiB");
    assert_refused(sized((2 << 20) + 1), "credential_bad_status_list", "over 2 MiB");
}

#[test]
fn a_status_that_we_do_not_understand_is_refused() {
    let with = |name: &str, value: Value| {
        verify(&signed_again(&revocable(1), &key(1), |it| it["credentialStatus"][name] = value), &changed_list(|_| {}))
    };
    assert_eq!(with("statusSize", 1.into()), Ok(()));
    assert_refused(with("statusSize", 2.into()), "credential_unsupported", "one bit");
    assert_refused(with("type", "StatusList2021Entry".into()), "credential_unsupported", "Bitstring");
    assert_refused(with("statusPurpose", "message".into()), "credential_unsupported", "statusPurpose");
    assert_refused(with("statusListIndex", "+1".into()), "credential_malformed", "digits");
}

#[test]
fn a_suspension_has_its_own_refusal() {
    let lists = changed_list(|it| it["credentialSubject"]["statusPurpose"] = "suspension".into());
    let at = |index| {
        signed_again(&revocable(index), &key(1), |it| it["credentialStatus"]["statusPurpose"] = "suspension".into())
    };
    assert_eq!([8, 9].map(|index| verify(&at(index), &lists)), [Ok(()), Err(Invalid::Suspended)]);
}

#[test]
fn no_damage_to_a_list_brings_a_credential_back() {
    let (revoked, json) = (revocable(9), list(&[9], Format::Jwt).alleged().unwrap());
    for_all(damaged(json["credentialSubject"]["encodedList"].as_str().unwrap().into()), |bytes| {
        let lists = changed_list(|it| it["credentialSubject"]["encodedList"] = str::from_utf8(&bytes).unwrap().into());
        assert!(verify(&revoked, &lists).is_err());
    });
    for_all(reshaped(json), |json| assert!(verify(&revoked, &changed_list(|it| *it = json)).is_err()));
}
