//! The ATTESTATION_REPORT structure of the SEV-SNP firmware ABI (AMD publication 56860).

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::bytes::{Hex, Reader, bit, is_zero};
use crate::verdict::{Fault, Reason, require};

pub(crate) const REPORT_BYTES: usize = 0x4A0;
const SIGNED_BYTES: usize = 0x2A0;

/// A line of EPYC processors with a root of its own. Genoa includes Bergamo and Siena.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Product {
    Milan,
    Genoa,
    Turin,
}

impl Product {
    /// Reads the product from a name such as `ARK-Genoa`, `SEV-VLEK-Milan` or `Milan-B0`.
    pub(crate) fn named_in(name: &str) -> Option<Self> {
        name.split('-').find_map(|word| match word {
            "Milan" => Some(Self::Milan),
            "Genoa" | "Bergamo" | "Siena" => Some(Self::Genoa),
            "Turin" => Some(Self::Turin),
            _ => None,
        })
    }

    pub(crate) fn hardware_id_bytes(self) -> usize {
        if self == Self::Turin { 8 } else { 64 }
    }
}

impl fmt::Display for Product {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cpuid {
    pub family: u8,
    pub model: u8,
    pub stepping: u8,
}

impl Cpuid {
    pub(crate) fn product(self) -> Option<Product> {
        match (self.family, self.model) {
            (0x19, 0x00..=0x0F) => Some(Product::Milan),
            (0x19, 0x10..=0x1F | 0xA0..=0xAF) => Some(Product::Genoa),
            (0x1A, 0x00..=0x11) => Some(Product::Turin),
            _ => None,
        }
    }
}

impl fmt::Display for Cpuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "family {:#04x}, model {:#04x}, stepping {}", self.family, self.model, self.stepping)
    }
}

/// The key that signed a report: one chip's own, or one that AMD issued to a cloud provider.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SigningKey {
    Vcek,
    Vlek,
}

impl fmt::Display for SigningKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Vcek { "VCEK" } else { "VLEK" })
    }
}

/// The security version of each part of the platform's firmware. Versions compare only part by part.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct SnpTcb {
    /// From Turin on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fmc: Option<u8>,
    pub bootloader: u8,
    pub tee: u8,
    pub snp: u8,
    pub microcode: u8,
}

impl SnpTcb {
    pub(crate) fn read(product: Product, bytes: [u8; 8]) -> Self {
        match (product, bytes) {
            (Product::Turin, [fmc, bootloader, tee, snp, .., microcode]) => {
                Self { fmc: Some(fmc), bootloader, tee, snp, microcode }
            }
            (_, [bootloader, tee, .., snp, microcode]) => Self { fmc: None, bootloader, tee, snp, microcode },
        }
    }

    pub(crate) fn meets(self, floor: Self) -> bool {
        let parts = |tcb: Self| [tcb.fmc.unwrap_or(0), tcb.bootloader, tcb.tee, tcb.snp, tcb.microcode];
        parts(self).iter().zip(parts(floor)).all(|(&have, need)| have >= need)
    }
}

impl fmt::Display for SnpTcb {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { fmc, bootloader, tee, snp, microcode } = self;
        if let Some(fmc) = fmc {
            write!(f, "FMC {fmc}, ")?;
        }
        write!(f, "bootloader {bootloader}, TEE {tee}, SNP {snp}, microcode {microcode}")
    }
}

/// What a genuine SNP report says.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct SnpClaims {
    pub version: u32,
    pub product: Product,
    pub signing_key: SigningKey,
    pub measurement: Hex<48>,
    pub report_data: Hex<64>,
    pub host_data: Hex<32>,
    pub chip_id: Hex<64>,
    pub report_id: Hex<32>,
    pub family_id: Hex<16>,
    pub image_id: Hex<16>,
    pub vmpl: u32,
    pub guest_svn: u32,
    pub policy: u64,
    pub debug: bool,
    pub migrate_ma: bool,
    pub smt_allowed: bool,
    pub platform_info: u64,
    pub alias_check_complete: bool,
    pub author_key_en: bool,
    pub id_key_digest: Hex<48>,
    pub author_key_digest: Hex<48>,
    pub reported_tcb: SnpTcb,
    pub current_tcb: SnpTcb,
    pub committed_tcb: SnpTcb,
    pub launch_tcb: SnpTcb,
    pub firmware: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpuid: Option<Cpuid>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub launch_mit_vector: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub current_mit_vector: Option<u64>,
    /// The cloud provider that a VLEK was issued to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub csp_id: Option<String>,
    /// Whether AMD's revocation list was consulted.
    pub crl_checked: bool,
}

/// A well-formed report, kept as received. Nothing in it is trusted yet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Report {
    bytes: Box<[u8; REPORT_BYTES]>,
    pub signing_key: SigningKey,
}

impl Report {
    pub fn parse(reader: &mut Reader<'_>) -> Result<Self, Fault> {
        let mut report = Self { bytes: Box::new(reader.array()?), signing_key: SigningKey::Vcek };
        let (version, algorithm) = (report.version(), report.u32(0x34));
        require!(
            (2..=5).contains(&version),
            UnsupportedEvidence,
            "the SNP report has version {version}, and versions 2 to 5 are known; update Cloister"
        );
        require!(
            algorithm == 1,
            UnsupportedEvidence,
            "the SNP report names signature algorithm {algorithm}, and only 1 (ECDSA P-384) is known; update Cloister"
        );
        report.signing_key = match report.u32(0x48) >> 2 & 7 {
            0 => SigningKey::Vcek,
            1 => SigningKey::Vlek,
            _ => {
                return Err(Reason::UnsupportedEvidence
                    .because("the SNP report is signed by neither a VCEK nor a VLEK; have the host unmask its key"));
            }
        };
        Ok(report)
    }

    pub fn measurement(&self) -> [u8; 48] {
        self.field(0x90)
    }

    pub fn version(&self) -> u32 {
        self.u32(0)
    }

    pub fn cpuid(&self) -> Option<Cpuid> {
        let [family, model, stepping] = self.field(0x188);
        (self.version() >= 3).then_some(Cpuid { family, model, stepping })
    }

    pub fn reported_tcb(&self, product: Product) -> SnpTcb {
        SnpTcb::read(product, self.field(0x180))
    }

    /// The part of the chip id that a VCEK names, unless the host masks it.
    pub fn hardware_id(&self, product: Product) -> Option<&[u8]> {
        let chip_id = &self.bytes[0x1A0..0x1E0];
        (!is_zero(chip_id)).then(|| &chip_id[..product.hardware_id_bytes()])
    }

    pub fn signed_bytes(&self) -> &[u8] {
        &self.bytes[..SIGNED_BYTES]
    }

    /// Big-endian r and s, or `None` if any other byte of the signature field is set.
    pub fn signature(&self) -> Option<Vec<u8>> {
        let (r, rest) = self.bytes[SIGNED_BYTES..].split_at(72);
        (is_zero(&r[48..]) && is_zero(&rest[48..]))
            .then(|| r[..48].iter().rev().chain(rest[..48].iter().rev()).copied().collect())
    }

    pub fn claims(&self, product: Product, csp_id: Option<String>, crl_checked: bool) -> SnpClaims {
        let (policy, platform_info) = (self.u64(0x08), self.u64(0x40));
        let tcb = |offset| SnpTcb::read(product, self.field(offset));
        let mitigations = |offset| (self.version() >= 5).then(|| self.u64(offset));
        let [build, minor, major] = self.field(0x1E8);
        SnpClaims {
            version: self.version(),
            product,
            signing_key: self.signing_key,
            measurement: Hex(self.measurement()),
            report_data: Hex(self.field(0x50)),
            host_data: Hex(self.field(0xC0)),
            chip_id: Hex(self.field(0x1A0)),
            report_id: Hex(self.field(0x140)),
            family_id: Hex(self.field(0x10)),
            image_id: Hex(self.field(0x20)),
            vmpl: self.u32(0x30),
            guest_svn: self.u32(0x04),
            policy,
            debug: bit(policy, 19),
            migrate_ma: bit(policy, 18),
            smt_allowed: bit(policy, 16),
            platform_info,
            alias_check_complete: bit(platform_info, 5),
            author_key_en: self.u32(0x48) & 1 == 1,
            id_key_digest: Hex(self.field(0xE0)),
            author_key_digest: Hex(self.field(0x110)),
            reported_tcb: self.reported_tcb(product),
            current_tcb: tcb(0x38),
            committed_tcb: tcb(0x1E0),
            launch_tcb: tcb(0x1F0),
            firmware: format!("{major}.{minor}.{build}"),
            cpuid: self.cpuid(),
            launch_mit_vector: mitigations(0x1F8),
            current_mit_vector: mitigations(0x200),
            csp_id,
            crl_checked,
        }
    }

    fn field<const N: usize>(&self, offset: usize) -> [u8; N] {
        std::array::from_fn(|index| self.bytes[offset + index])
    }

    fn u32(&self, offset: usize) -> u32 {
        u32::from_le_bytes(self.field(offset))
    }

    fn u64(&self, offset: usize) -> u64 {
        u64::from_le_bytes(self.field(offset))
    }
}
