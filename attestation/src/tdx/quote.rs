//! TD quotes of versions 4 and 5 (Intel TDX DCAP Quoting Library API, appendix 3).

use serde::Serialize;

use super::INTEL_QE_VENDOR;
use crate::Measurement;
use crate::bytes::{Hex, Reader, bit};
use crate::input::pem;
use crate::verdict::{Fault, Reason, require};

/// The trust domain as its TDX module reports it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct TdBody {
    pub version: u16,
    pub body_type: u16,
    pub tee_tcb_svn: Hex<16>,
    pub mr_seam: Hex<48>,
    pub mr_signer_seam: Hex<48>,
    pub seam_attributes: Hex<8>,
    pub td_attributes: Hex<8>,
    pub debug: bool,
    pub sept_ve_disable: bool,
    pub xfam: Hex<8>,
    pub mrtd: Hex<48>,
    pub mr_config_id: Hex<48>,
    pub mr_owner: Hex<48>,
    pub mr_owner_config: Hex<48>,
    pub rtmrs: [Hex<48>; 4],
    pub report_data: Hex<64>,
    /// The module's version now, where `tee_tcb_svn` is its version at launch. From TDX 1.5 on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tee_tcb_svn2: Option<Hex<16>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mr_service_td: Option<Hex<48>>,
}

/// The quoting enclave's own report, signed by the platform's PCK.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct QeReport {
    pub bytes: [u8; 384],
    pub miscselect: u32,
    pub attributes: [u8; 16],
    pub mrsigner: [u8; 32],
    pub product_id: u16,
    pub svn: u16,
    pub report_data: [u8; 64],
}

/// A well-formed quote. Nothing in it is trusted yet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Quote {
    pub signed_bytes: Vec<u8>,
    pub body: TdBody,
    pub signature: [u8; 64],
    pub attestation_key: [u8; 64],
    pub qe_report: QeReport,
    pub qe_signature: [u8; 64],
    pub auth_data: Vec<u8>,
    /// DER, the PCK first.
    pub certificates: Vec<Vec<u8>>,
}

impl TdBody {
    pub(crate) fn measurement(&self) -> Measurement {
        Measurement::Tdx { mrtd: *self.mrtd, rtmrs: self.rtmrs.map(|rtmr| Some(*rtmr)) }
    }
}

impl Quote {
    /// Whatever follows the quote is unsigned, and is dropped.
    pub fn parse(bytes: &[u8]) -> Result<Self, Fault> {
        let mut reader = Reader::new(bytes, "TDX quote");
        let version = read_header(&mut reader)?;
        let (body_type, body) = if version == 4 { (2, reader.take(584)?) } else { (reader.u16()?, reader.sized32()?) };
        let body = TdBody::parse(version, body_type, body)?;
        let signed_bytes = bytes[..bytes.len() - reader.rest().len()].to_vec();

        let mut outer = Reader::new(reader.sized32()?, "TDX quote");
        let (signature, attestation_key) = (outer.array()?, outer.array()?);
        let mut inner = Reader::new(certification_data(outer, 6)?, "TDX quote");
        let (qe_report, qe_signature) = (QeReport::parse(inner.array()?)?, inner.array()?);
        let auth_data = inner.sized16()?.to_vec();
        let certificates = pem::decode(certification_data(inner, 5)?)?;
        if certificates.is_empty() {
            return Err(reader.damaged("it holds no PCK certificate"));
        }
        Ok(Self { signed_bytes, body, signature, attestation_key, qe_report, qe_signature, auth_data, certificates })
    }
}

fn read_header(reader: &mut Reader<'_>) -> Result<u16, Fault> {
    let (version, key_type, tee_type) = (reader.u16()?, reader.u16()?, reader.u32()?);
    require!(tee_type == 0x81, UnsupportedEvidence, "this quote is from an SGX enclave, not a TD; give a TDX quote");
    require!(
        matches!(version, 4 | 5) && key_type == 2,
        UnsupportedEvidence,
        "the TDX quote has version {version} and key type {key_type}, and versions 4 and 5 with key type 2 (P-256) are \
         known; update Cloister"
    );
    reader.take(4)?;
    require!(
        reader.array()? == INTEL_QE_VENDOR,
        UnsupportedEvidence,
        "the TDX quote was not made by Intel's quoting enclave; have the host run Intel's quote generation service"
    );
    reader.take(20)?;
    Ok(version)
}

/// Certification data is the last field of the structure around it.
fn certification_data(mut reader: Reader<'_>, expected: u16) -> Result<&[u8], Fault> {
    let kind = reader.u16()?;
    require!(
        kind == expected,
        UnsupportedEvidence,
        "the TDX quote has certification data of type {kind} where {expected} is needed; have the host put its PCK \
         certificate chain into quotes"
    );
    let data = reader.sized32()?;
    reader.finish()?;
    Ok(data)
}

impl TdBody {
    pub(crate) fn attributes(&self) -> u64 {
        u64::from_le_bytes(*self.td_attributes)
    }

    fn parse(version: u16, body_type: u16, bytes: &[u8]) -> Result<Self, Fault> {
        let mut reader = Reader::new(bytes, "TDX quote");
        let size = match body_type {
            2 => 584,
            3 => 648,
            4 => 885,
            _ => {
                return Err(Reason::UnsupportedEvidence.because(format!(
                    "the TDX quote has a body of type {body_type}, and types 2 to 4 are known; update Cloister"
                )));
            }
        };
        if bytes.len() != size {
            return Err(reader.damaged(format_args!("a type {body_type} body has {size} bytes, not {}", bytes.len())));
        }
        let (tee_tcb_svn, mr_seam, mr_signer_seam) = (reader.hex()?, reader.hex()?, reader.hex()?);
        let (seam_attributes, attributes) = (reader.hex()?, reader.u64()?);
        Ok(Self {
            version,
            body_type,
            tee_tcb_svn,
            mr_seam,
            mr_signer_seam,
            seam_attributes,
            td_attributes: Hex(attributes.to_le_bytes()),
            debug: bit(attributes, 0),
            sept_ve_disable: bit(attributes, 28),
            xfam: reader.hex()?,
            mrtd: reader.hex()?,
            mr_config_id: reader.hex()?,
            mr_owner: reader.hex()?,
            mr_owner_config: reader.hex()?,
            rtmrs: [reader.hex()?, reader.hex()?, reader.hex()?, reader.hex()?],
            report_data: reader.hex()?,
            tee_tcb_svn2: (body_type > 2).then(|| reader.hex()).transpose()?,
            mr_service_td: (body_type > 2).then(|| reader.hex()).transpose()?,
        })
    }
}

impl QeReport {
    fn parse(bytes: [u8; 384]) -> Result<Self, Fault> {
        let at = |offset: usize| Reader::new(&bytes[offset..], "QE report");
        Ok(Self {
            miscselect: at(16).u32()?,
            attributes: at(48).array()?,
            mrsigner: at(128).array()?,
            product_id: at(256).u16()?,
            svn: at(258).u16()?,
            report_data: at(320).array()?,
            bytes,
        })
    }
}
