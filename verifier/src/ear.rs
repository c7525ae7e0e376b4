//! Attestation results (EAR, draft-ietf-rats-ear), as a JWT and as a COSE_Sign1. Nothing here does I/O.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use cloister_attestation::{Assurance, Timestamp};
use cloister_identity::{Did, Digest, Jws, SigningKey};
use coset::cbor::Value as Cbor;
use coset::{CoseSign1Builder, HeaderBuilder, TaggedCborSerializable, iana};
use serde_json::{Value as Json, json};

use crate::api::{Jwk, Outcome};

/// How long a result, and so a key that no longer signs, is of use.
pub const LIFETIME_SECONDS: i64 = 300;
const PROFILE: &str = "tag:ietf.org,2026:rats/ear#04";

/// A claim's name in JSON and its key in CBOR.
type Label = (&'static str, i64);

// The claims of AR4SI's trustworthiness vector that our checks speak to.
const INSTANCE: Label = ("instance-identity", 0);
const CONFIGURATION: Label = ("configuration", 1);
const EXECUTABLES: Label = ("executables", 2);
const HARDWARE: Label = ("hardware", 4);

pub struct Ear<'a> {
    pub verifier: Did,
    pub owner: &'a str,
    pub nonce: Digest,
    pub bound: Option<Digest>,
    pub time: Timestamp,
    pub policy: Digest,
    pub outcome: &'a Outcome,
}

/// One claim set, which is then spelled in either encoding.
enum Claim {
    Text(String),
    Number(i64),
    Bytes([u8; 32]),
    Tier(Label),
    Texts(Vec<String>),
    Labelled(Vec<(Label, Claim)>),
    Named(Vec<(&'static str, Claim)>),
}

impl Ear<'_> {
    /// The JWT, and the tagged COSE_Sign1.
    pub fn sign(&self, key: &SigningKey) -> (String, Vec<u8>) {
        let (claims, id) = (self.claims(), jwk(&key.did()).kid);
        let jwt = Jws::sign("JWT", &id, claims.json().to_string().as_bytes(), key).to_string();

        let mut payload = Vec::new();
        coset::cbor::into_writer(&claims.cbor(), &mut payload).expect("memory takes any CBOR");
        let header = HeaderBuilder::new().algorithm(iana::Algorithm::EdDSA).key_id(id.into_bytes()).build();
        let cose = CoseSign1Builder::new().protected(header).payload(payload).create_signature(&[], |it| key.sign(it));
        (jwt, cose.build().to_tagged_vec().expect("memory takes any CBOR"))
    }

    fn claims(&self) -> Claim {
        let Outcome { reason, assurance, measurement, host, .. } = self.outcome;
        let texts = |claims: &[(&'static str, Option<String>)]| {
            Claim::Named(claims.iter().filter_map(|(name, text)| Some((*name, Claim::Text(text.clone()?)))).collect())
        };
        let vector = self.vector();
        let tier = match vector.iter().map(|(_, value)| *value).max() {
            Some(..32) => ("affirming", 2),
            Some(32..96) => ("warning", 32),
            _ => ("contraindicated", 96),
        };
        let vector = vector.into_iter().map(|(label, value)| (label, Claim::Number(value))).collect();
        let ours = texts(&[
            ("owner", Some(self.owner.to_owned())),
            ("assurance", assurance.map(|it| it.to_string())),
            ("reason", reason.as_ref().map(|it| it.code.clone())),
        ]);
        let mut appraisal = vec![
            (("ear_status", 1000), Claim::Tier(tier)),
            (("ear_trustworthiness_vector", 1001), Claim::Labelled(vector)),
            (("ear_appraisal_policy_ids", 1003), Claim::Texts(vec![format!("sha256:{}", self.policy)])),
            (("ear_verifier_claims", 1006), ours),
        ];
        if self.outcome.accepted {
            let theirs = texts(&[
                ("measurement", measurement.map(String::from)),
                ("host", host.clone().map(String::from)),
                ("bound", self.bound.map(|it| it.to_string())),
            ]);
            appraisal.push((("ear_attester_claims", 1005), theirs));
        }
        let verifier = vec![
            (("developer", 0), Claim::Text(self.verifier.to_string())),
            (("build", 1), Claim::Text(concat!("cloister ", env!("CARGO_PKG_VERSION")).into())),
        ];
        let issued = self.time.unix().cast_signed();
        Claim::Labelled(vec![
            (("eat_profile", 265), Claim::Text(PROFILE.into())),
            (("iat", 6), Claim::Number(issued)),
            (("exp", 4), Claim::Number(issued + LIFETIME_SECONDS)),
            (("eat_nonce", 10), Claim::Bytes(self.nonce.0)),
            (("ear_verifier_id", 1004), Claim::Labelled(verifier)),
            (("submods", 266), Claim::Named(vec![("cpu0", Claim::Labelled(appraisal))])),
        ])
    }

    /// Simulated hardware is never affirmed, so a reader who looks only at the status cannot mistake it for real.
    fn vector(&self) -> Vec<(Label, i64)> {
        let hardware = match self.outcome.assurance {
            None => return vec![(HARDWARE, 99)],
            Some(Assurance::Simulated) => (HARDWARE, 32),
            Some(Assurance::Hardware) => (HARDWARE, 2),
        };
        let fault = match self.outcome.reason.as_ref().map(|reason| reason.code.as_str()) {
            None => return vec![(INSTANCE, 2), (CONFIGURATION, 2), (EXECUTABLES, 3), hardware],
            Some("report_data_mismatch" | "host_not_allowed") => INSTANCE,
            Some(code) if code.contains("measurement") || code.starts_with("reference_") => EXECUTABLES,
            Some(_) => CONFIGURATION,
        };
        vec![(fault, 96), hardware]
    }
}

impl Claim {
    fn json(&self) -> Json {
        match self {
            Self::Text(text) => json!(text),
            Self::Number(number) => json!(number),
            Self::Bytes(bytes) => URL_SAFE_NO_PAD.encode(bytes).into(),
            Self::Tier((name, _)) => json!(name),
            Self::Texts(texts) => json!(texts),
            Self::Labelled(claims) => claims.iter().map(|((name, _), claim)| (*name, claim.json())).collect(),
            Self::Named(claims) => claims.iter().map(|(name, claim)| (*name, claim.json())).collect(),
        }
    }

    fn cbor(&self) -> Cbor {
        match self {
            Self::Text(text) => text.as_str().into(),
            Self::Number(number) | Self::Tier((_, number)) => (*number).into(),
            Self::Bytes(bytes) => bytes[..].into(),
            Self::Texts(texts) => Cbor::Array(texts.iter().map(|text| text.as_str().into()).collect()),
            Self::Labelled(claims) => {
                Cbor::Map(claims.iter().map(|((_, key), it)| ((*key).into(), it.cbor())).collect())
            }
            Self::Named(claims) => Cbor::Map(claims.iter().map(|(name, it)| ((*name).into(), it.cbor())).collect()),
        }
    }
}

/// Its id is its RFC 7638 thumbprint.
pub fn jwk(key: &Did) -> Jwk {
    let (kid, x) = (key.thumbprint(), URL_SAFE_NO_PAD.encode(key.public_key()));
    Jwk { kty: "OKP".into(), crv: "Ed25519".into(), alg: "EdDSA".into(), usage: "sig".into(), kid, x }
}
