//! What a vendor's service could add to evidence, and where it is.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::snp::{Product, SigningKey, SnpTcb};
use crate::{Hex, Tee};

/// AMD's key distribution service.
const AMD_KDS: &str = "https://kdsintf.amd.com";
/// Intel's provisioning certification service.
const INTEL_PCS: &str = "https://api.trustedservices.intel.com";
/// Where Intel's root certificate says that its CRL is.
const INTEL_CERTIFICATES: &str = "https://certificates.trustedservices.intel.com";

/// A certificate or piece of collateral that evidence lacks, or holds only out of date.
///
/// Addresses are built from numbers and fixed names alone, so evidence cannot steer a request anywhere else.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Wanted {
    Vcek {
        product: Product,
        #[serde(with = "hex")]
        hardware_id: Vec<u8>,
        tcb: SnpTcb,
    },
    AmdChain {
        product: Product,
        key: SigningKey,
    },
    AmdCrl {
        product: Product,
        key: SigningKey,
    },
    TcbInfo {
        fmspc: Hex<6>,
    },
    QeIdentity,
    PckCrl {
        processor_ca: bool,
    },
    IntelRootCrl,
}

impl Wanted {
    pub fn tee(&self) -> Tee {
        match self {
            Self::Vcek { .. } | Self::AmdChain { .. } | Self::AmdCrl { .. } => Tee::Snp,
            _ => Tee::Tdx,
        }
    }

    /// Whether the vendor replaces it from time to time with one that may say something new.
    pub fn is_reissued(&self) -> bool {
        !matches!(self, Self::Vcek { .. } | Self::AmdChain { .. })
    }

    /// What has to be at hand to check it, unless it comes with its own issuers.
    pub fn issuers(&self) -> Option<Self> {
        match *self {
            Self::Vcek { product, .. } => Some(Self::AmdChain { product, key: SigningKey::Vcek }),
            Self::AmdCrl { product, key } => Some(Self::AmdChain { product, key }),
            _ => None,
        }
    }

    /// The address at the vendor's own service.
    pub fn url(&self) -> String {
        let origin = match (self, self.tee()) {
            (Self::IntelRootCrl, _) => INTEL_CERTIFICATES,
            (_, Tee::Snp) => AMD_KDS,
            (_, Tee::Tdx) => INTEL_PCS,
        };
        format!("{origin}{}", self.path())
    }

    /// The path and query of [`Self::url`].
    pub fn path(&self) -> String {
        let service = |key: &SigningKey| key.to_string().to_lowercase();
        match self {
            Self::Vcek { product, hardware_id, tcb: SnpTcb { fmc, bootloader, tee, snp, microcode } } => format!(
                "/vcek/v1/{product}/{}?{}blSPL={bootloader}&teeSPL={tee}&snpSPL={snp}&ucodeSPL={microcode}",
                hex::encode(hardware_id),
                fmc.map_or(String::new(), |fmc| format!("fmcSPL={fmc}&"))
            ),
            Self::AmdChain { product, key } => format!("/{}/v1/{product}/cert_chain", service(key)),
            Self::AmdCrl { product, key } => format!("/{}/v1/{product}/crl", service(key)),
            Self::TcbInfo { fmspc } => format!("/tdx/certification/v4/tcb?fmspc={fmspc}"),
            Self::QeIdentity => "/tdx/certification/v4/qe/identity".into(),
            Self::PckCrl { processor_ca } => {
                let ca = if *processor_ca { "processor" } else { "platform" };
                format!("/sgx/certification/v4/pckcrl?ca={ca}&encoding=der")
            }
            Self::IntelRootCrl => "/IntelSGXRootCA.der".into(),
        }
    }
}

impl fmt::Display for Wanted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Vcek { product, .. } => write!(f, "the VCEK for a {product} chip"),
            Self::AmdChain { product, key } => write!(f, "AMD's {product} {key} chain"),
            Self::AmdCrl { product, .. } => write!(f, "AMD's {product} CRL"),
            Self::TcbInfo { fmspc } => write!(f, "Intel's TCB info for FMSPC {fmspc}"),
            Self::QeIdentity => f.write_str("Intel's quoting-enclave identity"),
            Self::PckCrl { .. } => f.write_str("Intel's PCK CRL"),
            Self::IntelRootCrl => f.write_str("Intel's root CRL"),
        }
    }
}
