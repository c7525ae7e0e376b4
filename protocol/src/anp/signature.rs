//! Signing a request, and checking one.

use aws_lc_rs::digest::{SHA256, SHA512, digest};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use cloister_identity::{Document, SigningKey, WebDid, random};
use http::request::Parts;
use http::{HeaderValue, Uri};

use super::fields::{self, SignatureInput};
use super::{Fault, Nonces};

const SIGNATURE: &str = "signature";
const SIGNATURE_INPUT: &str = "signature-input";
const CONTENT_DIGEST: &str = "content-digest";

/// Seconds for which a signature is good, unless it expires sooner.
const LIFETIME: u64 = 300;
/// Seconds by which a signer's clock may be ahead.
const SKEW: u64 = 60;
const MAX_NONCE: usize = 256;

/// A signature that is well formed, fresh and covers its request. Who made it is unknown until [`Presented::verify`].
#[derive(Debug)]
pub struct Presented {
    did: WebDid,
    key_id: String,
    nonce: String,
    /// The last second in which it is good.
    until: u64,
    base: String,
    signature: Vec<u8>,
}

/// Signs a request for the absolute URL `target_uri`, in place of any signature that it had.
///
/// If `target_uri` is not such a URL, or `key_id` is not printable ASCII, the request is left with no signature.
pub fn sign(head: &mut Parts, target_uri: &str, body: &[u8], key: &SigningKey, key_id: &str, now: u64) {
    for name in [SIGNATURE, SIGNATURE_INPUT, CONTENT_DIGEST] {
        head.headers.remove(name);
    }
    let item = |key: &str, bytes: &[u8]| {
        HeaderValue::try_from(format!("{key}=:{}:", STANDARD.encode(bytes))).expect("base64 is printable")
    };
    let mut components = vec!["@method", "@target-uri", "@authority"];
    if !body.is_empty() {
        head.headers.insert(CONTENT_DIGEST, item("sha-256", digest(&SHA256, body).as_ref()));
        components.push(CONTENT_DIGEST);
    }
    // The anp package rebuilds the parameters in this order, and knows no others.
    let (list, expires, nonce) = (components.join(r#"" ""#), now.saturating_add(LIFETIME), hex::encode(random::<16>()));
    let input = format!(r#"("{list}");created={now};expires={expires};nonce="{nonce}";keyid="{key_id}""#);
    if let (Some(base), Ok(input)) = (base(head, target_uri, &components, &input), format!("sig1={input}").try_into()) {
        head.headers.insert(SIGNATURE_INPUT, input);
        head.headers.insert(SIGNATURE, item("sig1", &key.sign(base.as_bytes())));
    }
}

impl Presented {
    /// Reads the first signature. `target_uri` must be built on the server's own address, never on the `Host` header,
    /// or a request that was signed for another server would pass.
    pub fn read(head: &Parts, target_uri: &str, body: &[u8], now: u64) -> Result<Self, Fault> {
        let (text, signature) = first_signature(head).ok_or(Fault::InvalidRequest)?;
        let input = SignatureInput::parse(&text).ok_or(Fault::InvalidRequest)?;
        let covers = |component| input.components.contains(&component);
        if !covers("@method") || !covers("@target-uri") || !(body.is_empty() || covers(CONTENT_DIGEST)) {
            return Err(Fault::Uncovered);
        }

        let created = input.integer("created").ok_or(Fault::InvalidTimestamp)?;
        let expires = if input.has("expires") { input.integer("expires") } else { Some(u64::MAX) };
        let until = expires.filter(|&it| it >= created).ok_or(Fault::InvalidTimestamp)?.min(created + LIFETIME);
        if !(created.saturating_sub(SKEW)..=until).contains(&now) {
            return Err(Fault::InvalidTimestamp);
        }
        let nonce =
            input.string("nonce").filter(|it| (1..=MAX_NONCE).contains(&it.len())).ok_or(Fault::InvalidNonce)?;

        let key_id = input.string("keyid").filter(|_| !input.has("alg") || input.string("alg") == Some("ed25519"));
        let (key_id, (did, _)) =
            key_id.and_then(|id| Some((id, id.split_once('#')?))).ok_or(Fault::InvalidVerificationMethod)?;
        let did = did.parse().map_err(|_| Fault::InvalidDid)?;

        if covers(CONTENT_DIGEST) && digests_match(head, body) != Some(true) {
            return Err(Fault::InvalidContentDigest);
        }
        let base = base(head, target_uri, &input.components, &text).ok_or(Fault::InvalidRequest)?;
        Ok(Self { did, key_id: key_id.to_owned(), nonce: nonce.to_owned(), until, base, signature })
    }

    /// Whose document to fetch. Anyone can name any DID here.
    pub fn did(&self) -> &WebDid {
        &self.did
    }

    /// Succeeds once at most.
    pub fn verify(&self, document: &Document, nonces: &mut Nonces, now: u64) -> Result<(), Fault> {
        if document.id() != self.did.to_string() {
            return Err(Fault::InvalidDid);
        }
        let key = document.authenticates(&self.key_id).ok_or(Fault::InvalidVerificationMethod)?;
        if !key.signed(self.base.as_bytes(), &self.signature) {
            return Err(Fault::InvalidSignature);
        }
        // Fetching the document took time.
        if now > self.until {
            return Err(Fault::InvalidTimestamp);
        }
        nonces.spend(&self.did, &self.nonce, self.until, now)
    }
}

fn first_signature(head: &Parts) -> Option<(String, Vec<u8>)> {
    let (inputs, signatures) =
        (fields::joined(&head.headers, SIGNATURE_INPUT)?, fields::joined(&head.headers, SIGNATURE)?);
    let &(label, input) = fields::dictionary(&inputs)?.first()?;
    let (_, signature) = fields::dictionary(&signatures)?.into_iter().find(|&(own, _)| own == label)?;
    Some((input.to_owned(), fields::bytes(signature)?))
}

/// There must be a digest of a sound kind, and all of those must be right.
fn digests_match(head: &Parts, body: &[u8]) -> Option<bool> {
    let header = fields::joined(&head.headers, CONTENT_DIGEST)?;
    let verdicts = fields::dictionary(&header)?.into_iter().filter_map(|(name, value)| {
        let (_, algorithm) = [("sha-256", &SHA256), ("sha-512", &SHA512)].into_iter().find(|&(own, _)| own == name)?;
        Some(fields::bytes(value).as_deref() == Some(digest(algorithm, body).as_ref()))
    });
    verdicts.reduce(|all, next| all && next)
}

/// The signature base of RFC 9421, section 2.5.
fn base(head: &Parts, target_uri: &str, components: &[&str], input: &str) -> Option<String> {
    let uri: Uri = target_uri.parse().ok()?;
    let mut base = String::new();
    for &name in components {
        let value = match name {
            "@method" => head.method.to_string(),
            "@target-uri" => target_uri.to_owned(),
            // With any default port as it was written, which is how the anp package has it.
            "@authority" => uri.authority()?.as_str().to_ascii_lowercase(),
            "@scheme" => uri.scheme_str()?.to_owned(),
            "@path" => uri.path().to_owned(),
            "@query" => format!("?{}", uri.query().unwrap_or_default()),
            "@request-target" => uri.path_and_query()?.to_string(),
            header => fields::joined(&head.headers, header)?,
        };
        base += &format!("\"{name}\": {value}\n");
    }
    Some(format!("{base}\"@signature-params\": {input}"))
}
