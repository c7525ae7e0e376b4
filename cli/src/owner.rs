//! The owner and the embedded verifier of this home.

use std::path::Path;

use cloister_client::Owner;
use cloister_identity::keyfile;
use cloister_verifier::Verifier;
use cloister_verifier::collateral::Collateral;

/// Whose log the embedded verifier keeps.
pub const LOCAL: &str = "local";

pub fn verifier(home: &Path) -> anyhow::Result<Verifier> {
    Ok(Verifier::open(&home.join("verifier"))?)
}

/// Their key is made and enrolled on first use.
pub async fn local(home: &Path, collateral: Collateral) -> anyhow::Result<Owner> {
    let (key, verifier) = (keyfile::signing_key(&home.join("owner.key"))?, verifier(home)?.with_collateral(collateral));
    verifier.enrol(LOCAL, key.did()).await?;
    Ok(Owner::new(key, verifier))
}
