//! Intel's signed TCB info and quoting-enclave identity (Intel PCS API, version 4).

use std::cmp::Reverse;
use std::fmt;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::bytes::{Hex, Reader, printable};
use crate::pki::{Scheme, Signed};
use crate::time::{Timestamp, Validity};
use crate::verdict::{Fault, require};

/// How current a TDX platform is, in Intel's words.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum TcbStatus {
    UpToDate,
    SWHardeningNeeded,
    ConfigurationNeeded,
    ConfigurationAndSWHardeningNeeded,
    TDRelaunchAdvised,
    TDRelaunchAdvisedConfigurationNeeded,
    OutOfDate,
    OutOfDateConfigurationNeeded,
    Revoked,
}

impl fmt::Display for TcbStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// A JSON object with Intel's signature over its exact bytes.
pub(crate) struct Document<T> {
    pub signed: Signed,
    pub validity: Validity,
    pub evaluation_number: u32,
    pub content: T,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Header {
    id: String,
    version: u32,
    issue_date: Timestamp,
    next_update: Timestamp,
    tcb_evaluation_data_number: u32,
}

impl<T: DeserializeOwned> Document<T> {
    /// `bytes` is the 64-byte signature followed by the JSON.
    fn read(bytes: &[u8], what: &'static str, id: &str, version: u32) -> Result<Self, Fault> {
        let mut reader = Reader::new(bytes, what);
        let (signature, json) = (reader.take(64)?, reader.rest());
        let damaged = |error: serde_json::Error| reader.damaged(printable(&error.to_string()));
        let header: Header = serde_json::from_slice(json).map_err(damaged)?;
        require!(
            header.id == id && header.version == version,
            CollateralMismatch,
            "the {what} is version {} for {}, and a TD needs version {version} for {id}; get it from Intel's /tdx/ path",
            header.version,
            printable(&header.id)
        );
        Ok(Self {
            signed: Signed::new(Some(Scheme::P256Fixed), json, signature),
            validity: Validity { from: header.issue_date, until: header.next_update },
            evaluation_number: header.tcb_evaluation_data_number,
            content: serde_json::from_slice(json).map_err(damaged)?,
        })
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct TcbInfo {
    pub fmspc: Hex<6>,
    pub pce_id: Hex<2>,
    tcb_type: u32,
    pub tdx_module: Module,
    #[serde(default)]
    pub tdx_module_identities: Vec<Module>,
    /// Highest first.
    pub tcb_levels: Vec<Level<PlatformSvns>>,
}

impl TcbInfo {
    pub fn parse(bytes: &[u8]) -> Result<Document<Self>, Fault> {
        let mut document = Document::<Self>::read(bytes, "TCB info", "TDX", 3)?;
        let info = &mut document.content;
        require!(info.tcb_type == 0, UnsupportedEvidence, "the TCB info compares levels in a new way; update Cloister");
        info.tcb_levels.sort_by_key(|level| Reverse(level.tcb));
        for module in &mut info.tdx_module_identities {
            module.tcb_levels.sort_by_key(|level| Reverse(level.tcb));
        }
        Ok(document)
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Module {
    #[serde(default)]
    pub id: String,
    pub mrsigner: Hex<48>,
    pub attributes: Hex<8>,
    pub attributes_mask: Hex<8>,
    /// Highest first.
    #[serde(default)]
    pub tcb_levels: Vec<Level<IsvSvn>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct QeIdentity {
    pub miscselect: Hex<4>,
    pub miscselect_mask: Hex<4>,
    pub attributes: Hex<16>,
    pub attributes_mask: Hex<16>,
    pub mrsigner: Hex<32>,
    pub isvprodid: u16,
    /// Highest first.
    pub tcb_levels: Vec<Level<IsvSvn>>,
}

impl QeIdentity {
    pub fn parse(bytes: &[u8]) -> Result<Document<Self>, Fault> {
        let mut document = Document::<Self>::read(bytes, "QE identity", "TD_QE", 2)?;
        document.content.tcb_levels.sort_by_key(|level| Reverse(level.tcb));
        Ok(document)
    }
}

#[derive(Deserialize)]
pub(crate) struct Level<T> {
    pub tcb: T,
    #[serde(rename = "tcbStatus")]
    pub status: TcbStatus,
    #[serde(rename = "advisoryIDs", default)]
    pub advisories: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub(crate) struct PlatformSvns {
    pub sgxtcbcomponents: [Component; 16],
    pub pcesvn: u16,
    pub tdxtcbcomponents: [Component; 16],
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub(crate) struct Component {
    pub svn: u8,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub(crate) struct IsvSvn {
    pub isvsvn: u16,
}
