//! A simulated Intel: a root, its collateral, and a platform with its PCK and quoting enclave.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::x509::{EcKey, Revocations, Template, extension, integer, oid, pem, sequence, tagged};
use super::{SimulationError, put, random};
use crate::bytes::sha256;
use crate::tdx::{INTEL_QE_VENDOR, SGX_ARC, SIMULATED_QE_SIGNER};
use crate::time::Validity;

/// The version of every part of the platform.
pub(crate) const SVN: u8 = 8;
const FMSPC: [u8; 6] = *b"SIMTDX";
/// Above any number that a policy would ask of Intel.
const EVALUATION_NUMBER: u32 = 1000;

/// Everything that is signed before the first quote. Tests change one thing in it.
pub(crate) struct Blueprint {
    pub root: Template,
    pub ca: Template,
    pub pck: Template,
    pub tcb_signer: Template,
    pub root_crl: Revocations,
    pub pck_crl: Revocations,
    pub tcb_info: Value,
    pub qe_identity: Value,
    pub qe_report: [u8; 384],
}

impl Blueprint {
    pub fn up_to_date(validity: Validity) -> Result<Self, SimulationError> {
        let mut pck = Template::new("Simulated PCK Certificate", 3, None, validity);
        pck.extensions.push(platform_extension(&random()?));
        let mut qe_report = [0; 384];
        put(&mut qe_report, 48, &[0x11]);
        put(&mut qe_report, 128, &SIMULATED_QE_SIGNER);
        put(&mut qe_report, 256, &[2, 0, SVN, 0]);

        let levels = |tcb: Value| json!([{ "tcb": tcb, "tcbDate": validity.from, "tcbStatus": "UpToDate" }]);
        let components = vec![json!({ "svn": SVN }); 16];
        let (mrsigner, attributes, mask) = ("00".repeat(48), "00".repeat(8), "FF".repeat(8));
        Ok(Self {
            root: Template::new("Simulated SGX Root CA", 1, Some(1), validity),
            ca: Template::new("Simulated PCK Platform CA", 2, Some(0), validity),
            pck,
            tcb_signer: Template::new("Simulated TCB Signing", 4, None, validity),
            root_crl: Revocations::none(validity),
            pck_crl: Revocations::none(validity),
            tcb_info: json!({
                "id": "TDX", "version": 3, "issueDate": validity.from, "nextUpdate": validity.until,
                "fmspc": hex::encode_upper(FMSPC), "pceId": "0000", "tcbType": 0,
                "tcbEvaluationDataNumber": EVALUATION_NUMBER,
                "tdxModule": { "mrsigner": mrsigner, "attributes": attributes, "attributesMask": mask },
                "tdxModuleIdentities": [{
                    "id": "TDX_01", "mrsigner": mrsigner, "attributes": attributes, "attributesMask": mask,
                    "tcbLevels": levels(json!({ "isvsvn": SVN })),
                }],
                "tcbLevels":
                    levels(json!({ "sgxtcbcomponents": components, "pcesvn": SVN, "tdxtcbcomponents": components })),
            }),
            qe_identity: json!({
                "id": "TD_QE", "version": 2, "issueDate": validity.from, "nextUpdate": validity.until,
                "tcbEvaluationDataNumber": EVALUATION_NUMBER,
                "miscselect": "00000000", "miscselectMask": "FFFFFFFF",
                "attributes": "11000000000000000000000000000000", "attributesMask": "FBFFFFFFFFFFFFFF0000000000000000",
                "mrsigner": hex::encode_upper(SIMULATED_QE_SIGNER), "isvprodid": 2,
                "tcbLevels": levels(json!({ "isvsvn": SVN })),
            }),
            qe_report,
        })
    }

    pub fn build(mut self) -> Result<Platform, SimulationError> {
        let (root_key, ca_key, pck_key) = (EcKey::p256()?, EcKey::p256()?, EcKey::p256()?);
        let (signer_key, attestation_key) = (EcKey::p256()?, EcKey::p256()?);
        let root = self.root.issue(&root_key, &self.root, &root_key)?;
        let ca_chain = pem(&self.ca.issue(&ca_key, &self.root, &root_key)?) + &pem(&root);
        let signer_chain = pem(&self.tcb_signer.issue(&signer_key, &self.root, &root_key)?) + &pem(&root);
        let pck_chain = pem(&self.pck.issue(&pck_key, &self.ca, &ca_key)?) + &ca_chain;

        let (point, auth_data) = (attestation_key.point()?, [0; 32]);
        put(&mut self.qe_report, 320, &sha256(&[&point[..], &auth_data].concat()));
        let qe_signature = pck_key.sign(&self.qe_report)?;
        let chain = sized(pck_chain.as_bytes());
        let qe_data = [&self.qe_report[..], &qe_signature, &[32, 0], &auth_data, &[5, 0], &chain].concat();

        let (tcb_info, qe_identity) = (self.tcb_info.to_string(), self.qe_identity.to_string());
        let collateral = json!({
            "pck_crl_issuer_chain": ca_chain,
            "root_ca_crl": hex::encode(self.root_crl.issue(&self.root, &root_key)?),
            "pck_crl": hex::encode(self.pck_crl.issue(&self.ca, &ca_key)?),
            "tcb_info_issuer_chain": signer_chain,
            "tcb_info": tcb_info,
            "tcb_info_signature": hex::encode(signer_key.sign(tcb_info.as_bytes())?),
            "qe_identity_issuer_chain": signer_chain,
            "qe_identity": qe_identity,
            "qe_identity_signature": hex::encode(signer_key.sign(qe_identity.as_bytes())?),
        });
        let certification = [&point[..], &[6, 0], &sized(&qe_data)].concat();
        Ok(Platform { attestation_key, certification, collateral: collateral.to_string(), root })
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Platform {
    attestation_key: EcKey,
    /// All that follows the signature in a quote.
    #[serde(with = "hex")]
    certification: Vec<u8>,
    collateral: String,
    #[serde(with = "hex")]
    pub root: Vec<u8>,
}

impl Platform {
    /// The quote, then its collateral.
    pub fn sign(&self, mut quote: Vec<u8>) -> Result<Vec<Vec<u8>>, SimulationError> {
        let signature = self.attestation_key.sign(&quote)?;
        quote.extend(sized(&[&signature[..], &self.certification].concat()));
        Ok(vec![quote, self.collateral.clone().into()])
    }
}

/// The signed part of a version 4 quote.
pub(crate) fn header_and_body(mrtd: &[u8; 48], rtmrs: &[Option<[u8; 48]>; 4], debug: bool, data: &[u8; 64]) -> Vec<u8> {
    const SEPT_VE_DISABLE: u64 = 1 << 28;
    let mut quote = vec![0; 48 + 584];
    let (header, body) = quote.split_at_mut(48);
    put(header, 0, &[4, 0, 2, 0, 0x81]);
    put(header, 12, &INTEL_QE_VENDOR);
    put(body, 0, &[SVN; 16]);
    put(body, 1, &[1]); // the module's major version
    put(body, 120, &(SEPT_VE_DISABLE | u64::from(debug)).to_le_bytes());
    put(body, 128, &[0xE7]); // x87, SSE, AVX and AVX-512
    put(body, 136, mrtd);
    put(body, 328, rtmrs.map(|rtmr| rtmr.unwrap_or([0; 48])).as_flattened());
    put(body, 520, data);
    quote
}

fn platform_extension(ppid: &[u8; 16]) -> Vec<u8> {
    let field = |rest: &[u8], value| sequence(&[oid(SGX_ARC, rest), value]);
    let mut tcb: Vec<_> = (1..=17).map(|number| field(&[2, number], integer(SVN.into()))).collect();
    tcb.push(field(&[2, 18], tagged(4, &[SVN; 16])));
    let fields = [
        field(&[1], tagged(4, ppid)),
        field(&[2], sequence(&tcb)),
        field(&[3], tagged(4, &[0, 0])),
        field(&[4], tagged(4, &FMSPC)),
        field(&[5], tagged(10, &[0])),
    ];
    extension(SGX_ARC, &[], false, &sequence(&fields))
}

fn sized(content: &[u8]) -> Vec<u8> {
    [&(content.len() as u32).to_le_bytes(), content].concat()
}
