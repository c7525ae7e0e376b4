//! AWS Signature Version 4. The agent's SDK signs with a handle for a key, and that signature is replaced here.

use std::collections::BTreeMap;

use aws_lc_rs::hmac;
use cloister_identity::Digest;
use http::request::Parts;
use http::{HeaderValue, header};
use percent_encoding::{percent_decode_str, percent_encode};
use time::OffsetDateTime;
use zeroize::Zeroizing;

use super::RESERVED;

const ALGORITHM: &str = "AWS4-HMAC-SHA256";
const BODY_HASH: &str = "x-amz-content-sha256";

/// The access key's id, which is no secret, from the agent's own signature.
pub fn key_id(authorization: &HeaderValue) -> Option<&str> {
    let credential = authorization.to_str().ok()?.strip_prefix(ALGORITHM)?.trim_start().strip_prefix("Credential=")?;
    Some(credential.split_once('/')?.0).filter(|id| id.bytes().all(|byte| byte.is_ascii_alphanumeric()))
}

pub fn needs_body(head: &Parts) -> bool {
    head.headers.contains_key(header::AUTHORIZATION) && !head.headers.contains_key(BODY_HASH)
}

/// A request that the agent did not sign stays unsigned.
pub fn sign(
    head: &mut Parts,
    body: &[u8],
    key: &str,
    (region, service): (&str, &str),
    now: OffsetDateTime,
) -> Result<(), String> {
    let Some(key_id) = head.headers.get(header::AUTHORIZATION).and_then(key_id).map(str::to_owned) else {
        return Ok(());
    };
    let day = format!("{:04}{:02}{:02}", now.year(), u8::from(now.month()), now.day());
    let time = format!("{day}T{:02}{:02}{:02}Z", now.hour(), now.minute(), now.second());
    head.headers.insert("x-amz-date", HeaderValue::from_str(&time).map_err(|error| error.to_string())?);
    let body_hash = head.headers.get(BODY_HASH).and_then(|hash| hash.to_str().ok());
    if body_hash.is_some_and(|hash| hash.starts_with("STREAMING-AWS4")) {
        return Err("chunks cannot be signed one by one; turn the SDK's chunked signing off".into());
    }
    let body_hash = body_hash.map_or_else(|| Digest::of(body).to_string(), str::to_owned);

    let mut signed = BTreeMap::<&str, Vec<String>>::new();
    for (name, value) in &head.headers {
        if name.as_str().starts_with("x-amz-") || ["host", "content-type", "content-md5"].contains(&name.as_str()) {
            let words =
                String::from_utf8_lossy(value.as_bytes()).split_ascii_whitespace().collect::<Vec<_>>().join(" ");
            signed.entry(name.as_str()).or_default().push(words);
        }
    }
    let names = signed.keys().copied().collect::<Vec<_>>().join(";");
    let lines: String = signed.iter().map(|(name, values)| format!("{name}:{}\n", values.join(","))).collect();
    // S3 signs its path as it is sent. Every other service escapes it once more.
    let segments = head.uri.path().split('/').map(|segment| {
        if service == "s3" { escaped(segment) } else { percent_encode(segment.as_bytes(), RESERVED).to_string() }
    });
    let path = segments.collect::<Vec<_>>().join("/");
    let canonical = Zeroizing::new(format!("{}\n{path}\n{}\n{lines}\n{names}\n{body_hash}", head.method, query(head)));

    let scope = format!("{day}/{region}/{service}/aws4_request");
    let to_sign = format!("{ALGORITHM}\n{time}\n{scope}\n{}", Digest::of(canonical.as_bytes()));
    let step = |key: Zeroizing<Vec<u8>>, text: &str| {
        Zeroizing::new(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), text.as_bytes()).as_ref().to_vec())
    };
    let signature = scope.split('/').chain([&*to_sign]).fold(Zeroizing::new(format!("AWS4{key}").into_bytes()), step);
    let authorization = format!(
        "{ALGORITHM} Credential={key_id}/{scope}, SignedHeaders={names}, Signature={}",
        hex::encode(&*signature)
    );
    head.headers.insert(header::AUTHORIZATION, authorization.try_into().map_err(|_| "the signature is not a header")?);
    Ok(())
}

fn query(head: &Parts) -> String {
    let pairs = head.uri.query().unwrap_or_default().split('&').filter(|pair| !pair.is_empty());
    let mut pairs: Vec<_> = pairs
        .map(|pair| pair.split_once('=').unwrap_or((pair, "")))
        .map(|(name, value)| [name, value].map(escaped))
        .collect();
    pairs.sort();
    pairs.iter().map(|pair| pair.join("=")).collect::<Vec<_>>().join("&")
}

/// In the one spelling that AWS signs.
fn escaped(text: &str) -> String {
    percent_encode(&percent_decode_str(text).collect::<Vec<_>>(), RESERVED).to_string()
}
