//! Agent cards: moved to the address that callers use, and signed.
//!
//! An SDK checks a signature over only the fields that it knows, so a card gets one for each SDK's view of it.
//! A last one, of its own type, covers every field. That is the one [`verify`] asks for.

mod interfaces;
mod view;

use cloister_identity::{Did, Jws, SigningKey, jcs};
use serde_json::{Value, json};

pub use self::interfaces::{JsonRpcInterface, json_rpc_interfaces};

/// Where a card is looked for. The second is from before 0.3.
pub const PATHS: [&str; 2] = ["/.well-known/agent-card.json", "/.well-known/agent.json"];
/// The extension that says what sandbox an agent runs in.
pub const ATTESTATION: &str = "urn:cloister:attestation:1";
/// The most bytes in a published card. An original may have half as many, since parsed JSON can take a hundred
/// times the room of its text, and the guest has little.
pub const MAX_LENGTH: usize = 256 << 10;

const WHOLE_CARD: &str = "cloister-card+jws";
const MAX_SIGNATURES: usize = 8;

/// A card of which every field was signed by the expected key.
#[derive(Clone, Debug)]
pub struct VerifiedCard(Value);

#[derive(Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum InvalidCard {
    #[error("the agent card is too large; keep it under {} KiB", MAX_LENGTH >> 11)]
    TooLarge,
    #[error("the agent card is malformed: {0}")]
    Malformed(String),
    #[error("the agent card has no interface over HTTP; have the server offer JSON-RPC or REST")]
    NoInterface,
    #[error("the agent card is not signed by the sandbox that served it, or was changed since")]
    Forged,
}

/// A server's own card, with its interfaces at the origin `address`, and the attestation extension holding `params`.
pub fn publish(original: &[u8], address: &str, params: Value, key: &SigningKey) -> Result<Vec<u8>, InvalidCard> {
    let mut card = parse(original, MAX_LENGTH / 2)?;
    interfaces::keep_http(&mut card)?;
    interfaces::relocate(&mut card, address);

    let mut capabilities = card["capabilities"].as_object().cloned().unwrap_or_default();
    let mut extensions = capabilities.get("extensions").and_then(Value::as_array).cloned().unwrap_or_default();
    // The agent does not get to describe its own sandbox.
    extensions.retain(|extension| extension["uri"] != ATTESTATION);
    extensions.push(json!({"uri": ATTESTATION, "description": "Runs in an attested sandbox.", "params": params}));
    capabilities.insert("extensions".into(), extensions.into());
    // An extended card is an ordinary reply, and its addresses could lead a client around the channel.
    capabilities.remove("extendedAgentCard");
    card.as_object_mut().map(|fields| fields.remove("supportsAuthenticatedExtendedCard"));
    card["capabilities"] = capabilities.into();

    Some(sign(card, key)).filter(|signed| signed.len() <= MAX_LENGTH).ok_or(InvalidCard::TooLarge)
}

/// Checks a card that [`publish`] made.
pub fn verify(card: &[u8], signer: &Did) -> Result<VerifiedCard, InvalidCard> {
    let mut card = parse(card, MAX_LENGTH)?;
    let signatures = take_signatures(&mut card);
    let payload = jcs::canonical(&card);
    let read = |entry: &Value| {
        Jws::detached(entry["protected"].as_str()?, entry["signature"].as_str()?, payload.as_bytes()).ok()
    };
    let mut signatures = signatures.as_array().into_iter().flatten().take(MAX_SIGNATURES).filter_map(read);
    let signed = signatures.any(|jws| jws.kind() == Some(WHOLE_CARD) && jws.verify(signer).is_ok());
    signed.then_some(VerifiedCard(card)).ok_or(InvalidCard::Forged)
}

impl VerifiedCard {
    /// The card with each interface's path under `base_url`, signed by `key` alone.
    pub fn relocate(&self, base_url: &str, key: &SigningKey) -> Vec<u8> {
        let mut card = self.0.clone();
        interfaces::relocate(&mut card, base_url);
        sign(card, key)
    }

    /// Without its signatures. It has `supportedInterfaces` even if the server speaks only 0.3.
    pub fn json(&self) -> &Value {
        &self.0
    }
}

fn parse(bytes: &[u8], limit: usize) -> Result<Value, InvalidCard> {
    if bytes.len() > limit {
        return Err(InvalidCard::TooLarge);
    }
    let card = jcs::parse(bytes).map_err(|cause| InvalidCard::Malformed(cause.to_string()))?;
    Some(card).filter(Value::is_object).ok_or_else(|| InvalidCard::Malformed("it is not an object".into()))
}

fn take_signatures(card: &mut Value) -> Value {
    card.as_object_mut().and_then(|fields| fields.remove("signatures")).unwrap_or_default()
}

fn sign(mut card: Value, key: &SigningKey) -> Vec<u8> {
    take_signatures(&mut card);
    let key_id = key.did().key_id();
    let payloads = view::all(&card).into_iter().map(|view| ("JOSE", view)).chain([(WHOLE_CARD, jcs::canonical(&card))]);
    let signatures = payloads.map(|(kind, payload)| Jws::sign(kind, &key_id, payload.as_bytes(), key));
    card["signatures"] =
        signatures.map(|jws| json!({"protected": jws.protected(), "signature": jws.signature()})).collect();
    // Canonical, so that Python reads each number as the kind that was signed.
    jcs::canonical(&card).into_bytes()
}

#[cfg(test)]
mod tests;
