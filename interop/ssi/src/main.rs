//! `ssi-peer COMMAND ARGUMENT`: prints one JSON value. `ssi` has no `eddsa-jcs-2022`, so all of it is JWTs.

use anyhow::{Result, bail};
use did_method_key::DIDKey;
use serde_json::{Value, json};
use ssi_claims_core::VerificationParameters;
use ssi_dids_core::DIDResolver;
use ssi_jwk::JWK;
use ssi_jws::JwsBuf;
use ssi_vc_jose_cose::{JoseVc, JoseVp};
use ssi_verification_methods::AnyJwkMethod;

fn main() -> Result<()> {
    let [_, command, argument] = &std::env::args().collect::<Vec<_>>()[..] else {
        bail!("give a command and its argument")
    };
    let answer = futures_executor::block_on(async {
        match command.as_str() {
            "issue" => issue(serde_json::from_str(argument)?).await,
            _ => verify(command, argument.parse()?).await,
        }
    });
    println!("{}", answer?);
    Ok(())
}

/// Signs `credential` with a new key, and presents it with the same one.
async fn issue(mut credential: Value) -> Result<Value> {
    let mut key = JWK::generate_ed25519()?;
    let did = DIDKey::generate(&key)?;
    key.key_id = Some(DIDKey::generate_url(&key)?.to_string());
    credential["issuer"] = did.as_str().into();
    let credential: JoseVc = JoseVc(serde_json::from_value(credential)?);
    let credential = credential.sign_into_enveloped(&key).await?;
    let presentation: JoseVp = JoseVp(serde_json::from_value(json!({
        "@context": ["https://www.w3.org/ns/credentials/v2"],
        "type": ["VerifiablePresentation"],
        "holder": did,
        "verifiableCredential": [credential],
        "nonce": "n-1",
        "aud": "example.com",
    }))?);
    Ok(json!({ "issuer": did, "presentation": presentation.sign_into_enveloped(&key).await? }))
}

/// Finds the key by resolving the JWT's `kid`.
async fn verify(kind: &str, jwt: JwsBuf) -> Result<Value> {
    let parameters = VerificationParameters::from_resolver(DIDKey.into_vm_resolver::<AnyJwkMethod>());
    let verdict = match kind {
        "credential" => JoseVc::decode_any(&jwt)?.verify(parameters).await,
        "presentation" => JoseVp::decode_any(&jwt)?.verify(parameters).await,
        _ => bail!("the commands are issue, credential and presentation"),
    };
    Ok(match verdict {
        Ok(Ok(())) => "verified".into(),
        Ok(Err(fault)) => fault.to_string().into(),
        Err(fault) => fault.to_string().into(),
    })
}
