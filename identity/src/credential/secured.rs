//! The two ways to sign a credential or a presentation: a proof inside the JSON, or a JWT around it.

use serde::Serialize;
use serde_json::{Value, json};

use super::Invalid;
use crate::document::each;
use crate::proof::{self, ASSERTION, AUTHENTICATION, Proof, Unusable};
use crate::public_key::PublicKey;
use crate::{Document, InvalidJws, Jws, SigningKey, WebDid, jcs, rfc3339};

pub const BASE_CONTEXT: &str = "https://www.w3.org/ns/credentials/v2";
/// How far ahead of ours a signer's clock may be. An end gets no such grace.
const SKEW_SECONDS: u64 = 60;
const CHANGED: Invalid = Invalid::Forged("it was changed after signing, or signed by another key");

pub const CREDENTIAL: Kind = Kind {
    name: "VerifiableCredential",
    media_types: ["vc+jwt", "vc-ld+jwt"],
    signer: "issuer",
    purpose: ASSERTION,
    max_length: 256 << 10,
    wrong_signer: |expected| Invalid::WrongIssuer { expected },
};
pub const PRESENTATION: Kind = Kind {
    name: "VerifiablePresentation",
    media_types: ["vp+jwt", "vp-ld+jwt"],
    signer: "holder",
    purpose: AUTHENTICATION,
    max_length: jcs::MAX_LENGTH,
    wrong_signer: |expected| Invalid::WrongHolder { expected },
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// With an `eddsa-jcs-2022` proof.
    Json,
    /// As `vc+jwt` or `vp+jwt`.
    Jwt,
}

/// A key, and the DID that it signs as.
#[derive(Clone, Debug)]
pub struct Signer {
    key: SigningKey,
    id: String,
    key_id: String,
}

/// All that tells a credential from a presentation here.
pub struct Kind {
    pub name: &'static str,
    /// Ours, and a draft's, which the `ssi` crate still writes.
    media_types: [&'static str; 2],
    /// The member that names who signed.
    signer: &'static str,
    purpose: &'static str,
    max_length: usize,
    wrong_signer: fn(String) -> Invalid,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(transparent)]
pub struct Secured(Value);

/// What a signature was found to cover.
pub struct Opened {
    pub json: Value,
    /// The signature's own times, and whom and what it answers, under either format's names for them.
    pub from: Option<u64>,
    pub until: Option<u64>,
    pub challenge: Value,
    pub domain: Value,
}

impl Signer {
    /// For a DID whose document [`Document::publish`] made with this key.
    pub fn named(did: &WebDid, key: &SigningKey) -> Self {
        Self { key: key.clone(), id: did.to_string(), key_id: did.key_id() }
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    pub(super) fn proof_options(&self, kind: &Kind, created: u64) -> Value {
        proof::options(kind.purpose, &self.key_id, created)
    }
}

impl From<&SigningKey> for Signer {
    fn from(key: &SigningKey) -> Self {
        Self { key: key.clone(), id: key.did().to_string(), key_id: key.did().key_id() }
    }
}

impl Secured {
    pub fn new(json: Value, kind: &Kind) -> Result<Self, Invalid> {
        if !json.is_object() {
            return Err(Invalid::malformed("it is not a JSON object"));
        }
        if jcs::canonical(&json).len() > kind.max_length {
            return Err(Invalid::malformed(format_args!("it is over the limit of {} bytes", kind.max_length)));
        }
        Ok(Self(json))
    }

    pub fn from_jwt(jwt: &str, kind: &Kind) -> Result<Self, Invalid> {
        let secured = Self::new(envelope(jwt, kind), kind)?;
        secured.alleged(kind).map(|_| secured)
    }

    pub fn with_proof(json: Value, options: Value, signer: &Signer) -> Self {
        Self(proof::add(json, options, &signer.key))
    }

    pub fn as_jwt(mut json: Value, signer: &Signer, kind: &Kind) -> Self {
        json["iss"] = signer.id().into();
        let jws = Jws::sign(kind.media_types[0], &signer.key_id, jcs::canonical(&json).as_bytes(), &signer.key);
        Self(envelope(&jws.to_string(), kind))
    }

    pub fn canonical(&self) -> String {
        jcs::canonical(&self.0)
    }

    pub fn jwt(&self, kind: &Kind) -> Option<&str> {
        let enveloped = |name: &Value| name.as_str().and_then(|it| it.strip_prefix("Enveloped")) == Some(kind.name);
        let url = self.0["id"].as_str().filter(|_| each(&self.0["type"]).iter().any(enveloped))?;
        let (media_type, jwt) = url.strip_prefix("data:application/")?.split_once(',')?;
        kind.media_types.contains(&media_type).then_some(jwt)
    }

    pub fn alleged(&self, kind: &Kind) -> Result<Value, Invalid> {
        self.unpack(kind).map(|(json, _)| json)
    }

    pub fn open(&self, signer: &Document, kind: &Kind) -> Result<Opened, Invalid> {
        let (json, jws) = self.unpack(kind)?;
        if id_of(&json[kind.signer]) != Some(signer.id()) {
            return Err((kind.wrong_signer)(signer.id().into()));
        }
        match jws {
            Some(jws) => open_jwt(json, &jws, signer, kind),
            None => open_proof(json, signer, kind),
        }
    }

    fn unpack(&self, kind: &Kind) -> Result<(Value, Option<Jws>), Invalid> {
        let jws = self.jwt(kind).map(str::parse::<Jws>).transpose().map_err(refusal)?;
        let json = jws.as_ref().map_or_else(|| Ok(self.0.clone()), |jws| jcs::parse(jws.alleged_payload()))?;
        if jws.is_some() && ["vc", "vp"].iter().any(|claim| json.get(claim).is_some()) {
            return Err(Invalid::Unsupported("a JWT with a `vc` or `vp` claim is of version 1.1, and 2.0 is needed"));
        }
        if !each(&json["type"]).iter().any(|name| name == kind.name) {
            return Err(Invalid::malformed(format_args!("its type does not include {}", kind.name)));
        }
        if each(&json["@context"]).first().is_none_or(|first| first != BASE_CONTEXT) {
            return Err(Invalid::Unsupported("its @context does not start with that of Verifiable Credentials 2.0"));
        }
        Ok((json, jws))
    }
}

/// A party is written as its id, or as an object that has one.
pub fn id_of(party: &Value) -> Option<&str> {
    party.as_str().or(party["id"].as_str())
}

pub fn check_time(from: Option<u64>, until: Option<u64>, now: u64) -> Result<(), Invalid> {
    match (from, until) {
        (_, Some(until)) if until <= now => Err(Invalid::Expired { until, now }),
        (Some(from), _) if from > now.saturating_add(SKEW_SECONDS) => Err(Invalid::NotYetValid { from, now }),
        _ => Ok(()),
    }
}

/// A time that is there but cannot be read is an error, never the absence of a limit.
pub fn time(json: &Value, name: &str) -> Result<Option<u64>, Invalid> {
    let unreadable = || Invalid::malformed(format_args!("{name} is not a time with its zone, in RFC 3339"));
    json.get(name).map(|text| text.as_str().and_then(rfc3339::parse).ok_or_else(unreadable)).transpose()
}

fn open_proof(mut json: Value, signer: &Document, kind: &Kind) -> Result<Opened, Invalid> {
    let proof = Proof::of(&json).map_err(|fault| match fault {
        Unusable::Absent => Invalid::Forged("there is none"),
        Unusable::OtherSuite => Invalid::Unsupported("its proof is not a single one of the suite eddsa-jcs-2022"),
    })?;
    if !proof.is_for(kind.purpose) {
        return Err(Invalid::Forged("it was made for another purpose"));
    }
    if !key(signer, proof.key_id(), kind)?.did().is_some_and(|key| proof.is_by(&key)) {
        return Err(CHANGED);
    }
    json.as_object_mut().map(|members| members.remove("proof"));
    let (challenge, domain) = (proof.options["challenge"].clone(), proof.options["domain"].clone());
    Ok(Opened { json, from: None, until: time(&proof.options, "expires")?, challenge, domain })
}

fn open_jwt(json: Value, jws: &Jws, signer: &Document, kind: &Kind) -> Result<Opened, Invalid> {
    if !jws.kind().is_some_and(|name| kind.media_types.contains(&name.strip_prefix("application/").unwrap_or(name))) {
        return Err(Invalid::malformed(format_args!("the JWT's typ is not {}", kind.media_types[0])));
    }
    let key_id = jws.alleged_key_id().ok_or_else(|| Invalid::malformed("the JWT's header has no kid"))?;
    jws.verify_with(key(signer, key_id, kind)?).map_err(refusal)?;
    // A reader that knows only JWTs goes by these, and must not be told something else.
    let subject = json.get("credentialSubject").map_or(signer.id().into(), |subject| subject["id"].clone());
    if json.get("iss").is_some_and(|iss| iss != signer.id()) || json.get("sub").is_some_and(|sub| *sub != subject) {
        return Err(Invalid::malformed("the JWT's iss or sub disagrees with what it carries"));
    }
    let seconds = |name: &str| {
        let unreadable = || Invalid::malformed(format_args!("the JWT's {name} is not a number"));
        json.get(name).map(|claim| claim.as_f64().map(|it| it as u64).ok_or_else(unreadable)).transpose()
    };
    let (challenge, domain) = (json["nonce"].clone(), json["aud"].clone());
    Ok(Opened { from: seconds("nbf")?, until: seconds("exp")?, challenge, domain, json })
}

fn key<'a>(signer: &'a Document, key_id: &str, kind: &Kind) -> Result<&'a PublicKey, Invalid> {
    signer.key(kind.purpose, key_id).ok_or(Invalid::Forged("the signer's DID does not list its key for this purpose"))
}

fn envelope(jwt: &str, kind: &Kind) -> Value {
    let id = format!("data:application/{},{jwt}", kind.media_types[0]);
    json!({ "@context": [BASE_CONTEXT], "id": id, "type": format!("Enveloped{}", kind.name) })
}

fn refusal(fault: InvalidJws) -> Invalid {
    match fault {
        InvalidJws::Malformed(_) => Invalid::malformed(fault),
        InvalidJws::Critical => Invalid::Unsupported("a JWT with a `crit` header"),
        InvalidJws::WrongAlgorithm => Invalid::Forged("the JWT's alg is not that of the signer's key"),
        InvalidJws::Forged => CHANGED,
    }
}
