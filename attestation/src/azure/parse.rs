//! The paravisor's HCL report, its JSON claims, and the TPMS_ATTEST structure of TPM 2.0.

use serde::Deserialize;

use crate::bytes::{Hex, Reader, damaged, is_padding, printable};
use crate::input::text::base64;
use crate::snp::{REPORT_BYTES, Report};
use crate::verdict::{Fault, require};

/// An HCL report. Its headers are unsigned and only say where things are.
pub(crate) struct Envelope<'a> {
    /// A TD's report here is signed by nothing that we can check, so its quote comes as a part of its own.
    pub snp_report: Option<Report>,
    pub runtime_claims: &'a [u8],
}

impl<'a> Envelope<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Fault> {
        const SNP: u32 = 2;
        const TDX: u32 = 4;
        const SHA256: u32 = 1;
        let mut reader = Reader::new(bytes, "HCL report");
        reader.take(32)?;
        let mut hardware = Reader::new(reader.take(REPORT_BYTES)?, "HCL report");
        let (_size, version, tee, hash) = (reader.u32()?, reader.u32()?, reader.u32()?, reader.u32()?);
        require!(
            version == 1 && matches!(tee, SNP | TDX) && hash == SHA256,
            UnsupportedEvidence,
            "the HCL report has version {version}, TEE type {tee} and hash type {hash}, which is not a known \
             combination; update Cloister"
        );
        let snp_report = (tee == SNP).then(|| Report::parse(&mut hardware)).transpose()?;
        Ok(Self { snp_report, runtime_claims: reader.sized32()? })
    }
}

pub(super) struct RuntimeClaims {
    pub modulus: Vec<u8>,
    pub exponent: Vec<u8>,
    pub user_data: String,
    pub secure_boot: Option<bool>,
}

impl RuntimeClaims {
    pub fn parse(json: &[u8]) -> Result<Self, Fault> {
        #[derive(Deserialize)]
        #[serde(rename_all = "kebab-case")]
        struct Claims {
            keys: Vec<Key>,
            vm_configuration: Option<Configuration>,
            #[serde(default)]
            user_data: String,
        }
        #[derive(Deserialize)]
        struct Key {
            kid: String,
            n: Option<String>,
            e: Option<String>,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "kebab-case")]
        struct Configuration {
            secure_boot: Option<bool>,
        }
        let damaged = |why: &str| damaged("HCL report", printable(why));
        let claims: Claims = serde_json::from_slice(json).map_err(|error| damaged(&error.to_string()))?;
        let key = claims.keys.iter().find(|key| key.kid == "HCLAkPub");
        let numbers = key.and_then(|key| base64(key.n.as_ref()?).zip(base64(key.e.as_ref()?)));
        let (modulus, exponent) = numbers.ok_or_else(|| damaged("its claims hold no RSA key named HCLAkPub"))?;
        let secure_boot = claims.vm_configuration.and_then(|configuration| configuration.secure_boot);
        Ok(Self { modulus, exponent, user_data: printable(&claims.user_data), secure_boot })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct TpmQuote {
    pub bytes: Vec<u8>,
    pub nonce: Vec<u8>,
    /// One bit for each PCR.
    pub selection: u32,
    pub pcr_digest: Hex<32>,
}

impl TpmQuote {
    /// TPM_GENERATED_VALUE and TPM_ST_ATTEST_QUOTE. A TPM's attestation key signs no outside data that starts so.
    pub const MAGIC: &[u8] = b"\xFFTCG\x80\x18";

    pub fn parse(bytes: &[u8]) -> Result<Self, Fault> {
        /// One bank, of SHA-256, with a 3-byte selection.
        const ONE_SHA256_BANK: [u8; 7] = [0, 0, 0, 1, 0, 0x0B, 3];
        const CLOCK_AND_FIRMWARE_BYTES: usize = 17 + 8;
        let mut reader = Reader::new(bytes, "TPM quote");
        reader.take(Self::MAGIC.len())?;
        let (_signer, nonce) = (sized(&mut reader)?, sized(&mut reader)?.to_vec());
        reader.take(CLOCK_AND_FIRMWARE_BYTES)?;
        require!(
            reader.array()? == ONE_SHA256_BANK,
            UnsupportedEvidence,
            "the TPM quote covers other PCR banks than SHA-256 alone; quote that bank only"
        );
        let [low, middle, high] = reader.array()?;
        let pcr_digest = sized(&mut reader)?.try_into().map_err(|_| reader.damaged("its digest is not a SHA-256"))?;
        if !is_padding(reader.rest()) {
            return Err(reader.damaged("other data follows it"));
        }
        let bytes = bytes[..bytes.len() - reader.rest().len()].to_vec();
        Ok(Self { bytes, nonce, selection: u32::from_le_bytes([low, middle, high, 0]), pcr_digest: Hex(pcr_digest) })
    }
}

/// A TPM2B: a big-endian length, then the bytes.
fn sized<'a>(reader: &mut Reader<'a>) -> Result<&'a [u8], Fault> {
    let length = u16::from_be_bytes(reader.array()?);
    reader.take(length.into())
}
