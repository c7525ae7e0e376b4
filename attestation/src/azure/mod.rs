//! Azure's confidential VMs, where a paravisor holds the hardware report and gives the guest a virtual TPM.
//!
//! The hardware signs a digest of the paravisor's claims, the claims name the TPM's key, and that key signs a quote of
//! the caller's nonce and the PCRs.

mod parse;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use aws_lc_rs::signature::{RSA_PKCS1_2048_8192_SHA256, RsaPublicKeyComponents};
use serde::Serialize;

use self::parse::RuntimeClaims;
pub(crate) use self::parse::{Envelope, TpmQuote};
use crate::bytes::{Hex, is_zero, sha256};
use crate::verdict::{Checklist, Fault, Reason, require};

pub(crate) const SIGNATURE_BYTES: usize = 256;
pub(crate) const PCR_BANK_BYTES: usize = 24 * 32;

/// What the paravisor and its TPM say. It is as trustworthy as the paravisor that the launch measurement names.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct VtpmClaims {
    pub runtime_claims_sha256: Hex<32>,
    /// Hex, as the paravisor wrote it.
    pub user_data: String,
    pub secure_boot: Option<bool>,
    /// `None` without a TPM quote.
    #[serde(flatten)]
    pub quote: Option<TpmClaims>,
}

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TpmClaims {
    #[serde(with = "hex")]
    pub tpm_nonce: Vec<u8>,
    pub pcr_digest: Hex<32>,
    /// The quoted registers, if their values were given.
    pub pcrs: BTreeMap<u8, Hex<32>>,
}

/// The parts around the hardware's evidence, as far as they were given.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Wrapping {
    pub runtime_claims: Option<Vec<u8>>,
    pub quote: Option<TpmQuote>,
    pub signature: Option<Vec<u8>>,
    pub pcrs: Option<Vec<u8>>,
}

impl Wrapping {
    /// `report_data` is the genuine hardware evidence's, if there is any.
    pub fn authenticate(
        &self,
        report_data: Option<&[u8; 64]>,
        checks: &mut Checklist,
    ) -> Result<Option<VtpmClaims>, Fault> {
        if *self == Self::default() {
            return Ok(None);
        }
        let incomplete =
            |lack: &str| Reason::IncompleteEvidence.because(format!("the vTPM evidence lacks {lack}; add it"));
        let json = self.runtime_claims.as_ref().ok_or_else(|| incomplete("its HCL report"))?;
        let report_data = report_data.ok_or_else(|| incomplete("the TDX quote made from its HCL report"))?;
        let claims = checks.obtain("runtime_claims", runtime_claims(json, report_data))?;
        let quote = match (&self.quote, &self.signature, &self.pcrs) {
            (Some(quote), Some(signature), pcrs) => {
                checks.require("tpm_quote", tpm_quote(quote, signature, &claims))?;
                let pcrs = match pcrs {
                    Some(bank) => checks.obtain("pcrs", quoted_pcrs(quote, bank))?,
                    None => {
                        checks.skip("pcrs", "no PCR values were given, so only their digest is known");
                        BTreeMap::new()
                    }
                };
                Some(TpmClaims { tpm_nonce: quote.nonce.clone(), pcr_digest: quote.pcr_digest, pcrs })
            }
            (None, None, None) => {
                checks.skip("tpm_quote", "no TPM quote was given, so nothing is known of what the guest booted");
                None
            }
            (Some(_), None, _) => return Err(incomplete("the TPM quote's 256-byte signature")),
            (None, ..) => return Err(incomplete("its TPM quote")),
        };
        checks.skip(
            "guest_software",
            "the launch measurement covers only the cloud's firmware and paravisor; the kernel and all above it are \
             known only through that paravisor's virtual TPM",
        );
        let RuntimeClaims { user_data, secure_boot, .. } = claims;
        Ok(Some(VtpmClaims { runtime_claims_sha256: Hex(sha256(json)), user_data, secure_boot, quote }))
    }
}

impl VtpmClaims {
    /// What the caller chose, zero-extended: the TPM quote's nonce, or without a quote the paravisor's user data.
    pub(crate) fn challenge(&self) -> Option<[u8; 64]> {
        let chosen = match &self.quote {
            Some(quote) => quote.tpm_nonce.clone(),
            None => hex::decode(&self.user_data).ok()?,
        };
        let mut challenge = [0; 64];
        challenge.get_mut(..chosen.len())?.copy_from_slice(&chosen);
        Some(challenge)
    }
}

fn runtime_claims(json: &[u8], report_data: &[u8; 64]) -> Result<(RuntimeClaims, String), Fault> {
    let (digest, rest) = report_data.split_at(32);
    require!(
        digest == sha256(json) && is_zero(rest),
        RuntimeClaimsMismatch,
        "the hardware did not sign the claims in this HCL report: they were changed, or belong to another report; get \
         both again"
    );
    Ok((RuntimeClaims::parse(json)?, "the hardware signed the paravisor's claims, which name the TPM's key".into()))
}

fn tpm_quote(quote: &TpmQuote, signature: &[u8], claims: &RuntimeClaims) -> Result<String, Fault> {
    let key = RsaPublicKeyComponents { n: &claims.modulus, e: &claims.exponent };
    require!(
        key.verify(&RSA_PKCS1_2048_8192_SHA256, &quote.bytes, signature).is_ok(),
        BadTpmSignature,
        "this VM's TPM key did not sign the TPM quote: it was changed, or comes from another VM; get a new one"
    );
    Ok("that key signed the TPM quote".into())
}

fn quoted_pcrs(quote: &TpmQuote, bank: &[u8]) -> Result<(BTreeMap<u8, Hex<32>>, String), Fault> {
    let values = (0..).zip(bank.as_chunks().0).filter(|(index, _)| quote.selection >> index & 1 == 1);
    let pcrs: BTreeMap<u8, _> = values.map(|(index, value)| (index, Hex(*value))).collect();
    require!(
        sha256(&pcrs.values().flat_map(|value| value.0).collect::<Vec<_>>()) == *quote.pcr_digest,
        PcrMismatch,
        "the PCR values are not those that the TPM quoted; read them again together with a new quote"
    );
    let detail = format!("the values of {} PCRs hash to the quoted digest", pcrs.len());
    Ok((pcrs, detail))
}
