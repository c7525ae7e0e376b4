//! Why a request is not authenticated, in ANP's words.

use http::header::{CACHE_CONTROL, CONTENT_TYPE, WWW_AUTHENTICATE};
use http::{Response, StatusCode};
use serde_json::json;

const ACCEPTED: &str = r#"sig1=("@method" "@target-uri" "@authority" "content-digest");created;expires;nonce;keyid"#;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Fault {
    #[error("the request has no well-formed signature; sign it as RFC 9421 says")]
    InvalidRequest,
    #[error("the signature covers too little; cover @method, @target-uri and, with a body, content-digest")]
    Uncovered,
    #[error("the body does not match its Content-Digest; give its sha-256 or sha-512")]
    InvalidContentDigest,
    #[error("the signature is expired, over five minutes old, or from the future; check the clock and sign again")]
    InvalidTimestamp,
    #[error("the signature has no nonce of at most 256 bytes; give it a random one")]
    InvalidNonce,
    #[error("the nonce has been used; sign again with a new one")]
    Replayed,
    #[error("too many recent requests to tell this one from a replay; wait, and sign again")]
    TooManyNonces,
    #[error("the DID is not a did:wba or did:web with a valid document; check that it resolves")]
    InvalidDid,
    #[error("the key is not an Ed25519 key under authentication in the DID's document")]
    InvalidVerificationMethod,
    #[error("the signature does not match the request; sign the very URL that is requested")]
    InvalidSignature,
    #[error("this DID may not call this agent; ask its owner")]
    ForbiddenDid,
}

impl Fault {
    /// The name that ANP has for it.
    pub fn code(self) -> &'static str {
        match self {
            Self::InvalidRequest | Self::Uncovered => "invalid_request",
            Self::InvalidContentDigest => "invalid_content_digest",
            Self::InvalidTimestamp => "invalid_timestamp",
            Self::InvalidNonce | Self::Replayed | Self::TooManyNonces => "invalid_nonce",
            Self::InvalidDid => "invalid_did",
            Self::InvalidVerificationMethod => "invalid_verification_method",
            Self::InvalidSignature => "invalid_signature",
            Self::ForbiddenDid => "forbidden_did",
        }
    }

    /// A 403 for [`Self::ForbiddenDid`], and otherwise a 401 that says how to sign. `realm` is the server's host.
    pub fn response(self, realm: &str) -> Response<String> {
        let realm: String = realm.chars().filter(|it| it.is_ascii_graphic() && !matches!(it, '"' | '\\')).collect();
        let code = self.code();
        let response = match self {
            Self::ForbiddenDid => Response::builder().status(StatusCode::FORBIDDEN),
            _ => Response::builder().status(StatusCode::UNAUTHORIZED).header("accept-signature", ACCEPTED),
        };
        response
            .header(WWW_AUTHENTICATE, format!(r#"DIDWba realm="{realm}", error="{code}", error_description="{self}""#))
            .header(CACHE_CONTROL, "no-store")
            .header(CONTENT_TYPE, "application/json")
            .body(json!({"error": code, "error_description": self.to_string()}).to_string())
            .expect("the headers are printable ASCII")
    }
}
