//! The roots of trust, pinned by fingerprint. A root that merely arrives with the evidence proves nothing.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::InvalidValue;
use crate::bytes::{Hex, sha256};

/// Every simulated certificate names this organisation, so that nobody takes it for a vendor's.
pub(crate) const SIMULATED_ORGANISATION: &str = "Cloister SIMULATED hardware";

/// What stands behind evidence. It comes from the root that verified it and from nothing else.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Assurance {
    /// A stand-in on the host signed. This protects against the agent, not against the host.
    Simulated,
    /// A vendor's hardware signed.
    Hardware,
}

impl Assurance {
    /// What a sandbox is said to run on.
    pub fn in_words(self) -> &'static str {
        match self {
            Self::Simulated => "SIMULATED hardware",
            Self::Hardware => "hardware",
        }
    }
}

impl fmt::Display for Assurance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Simulated => "simulated",
            Self::Hardware => "hardware",
        })
    }
}

/// The SHA-256 of a root certificate's DER encoding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Fingerprint(Hex<32>);

impl Fingerprint {
    pub fn of(certificate_der: &[u8]) -> Self {
        Self(Hex(sha256(certificate_der)))
    }

    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }

    const fn pinned(hex: &str) -> Self {
        const fn digit(letter: u8) -> u8 {
            if letter <= b'9' { letter - b'0' } else { letter - b'a' + 10 }
        }
        let (mut bytes, mut index) = ([0; 32], 0);
        while index < 32 {
            bytes[index] = digit(hex.as_bytes()[2 * index]) << 4 | digit(hex.as_bytes()[2 * index + 1]);
            index += 1;
        }
        Self(Hex(bytes))
    }
}

impl From<[u8; 32]> for Fingerprint {
    fn from(digest: [u8; 32]) -> Self {
        Self(Hex(digest))
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for Fingerprint {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        text.parse().map(Self).map_err(|_| InvalidValue("a fingerprint is a SHA-256 digest in 64 hex digits"))
    }
}

/// What a vendor's root may vouch for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Authority {
    Amd,
    Intel,
    NvidiaDevice,
    NvidiaManifest,
}

const VENDOR_ROOTS: [(Authority, Fingerprint); 6] = [
    // ARK-Milan, ARK-Genoa and ARK-Turin.
    (Authority::Amd, Fingerprint::pinned("69d063b45344d26a2e94e1f4210de49ef555308287d4c174445c95639a540bcd")),
    (Authority::Amd, Fingerprint::pinned("4c6598d19c18719c5dfd4a7d335f674e5bfe1d8f800cea2cf270c10d103db2f1")),
    (Authority::Amd, Fingerprint::pinned("1f084161a44bb6d93778a904877d4819cafa5d05ef4193b2ded9dd9c73dd3f6a")),
    // Intel SGX Root CA.
    (Authority::Intel, Fingerprint::pinned("44a0196b2b99f889b8e149e95b807a350e7424964399e885a7cbb8ccfab674d3")),
    // NVIDIA Device Identity CA and NVIDIA CoRIM signing Root CA.
    (Authority::NvidiaDevice, Fingerprint::pinned("102bf659d5419614c9d8e6aecebc80454eb26b1df6a769ac720b9a690b167b48")),
    (
        Authority::NvidiaManifest,
        Fingerprint::pinned("12977b5115acb0381179279fffeb5a8c4d264971ebb32298023a465fa41df5d1"),
    ),
];

/// The roots that a verifier trusts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Roots {
    simulated: Vec<Fingerprint>,
}

impl Roots {
    /// The hardware vendors' roots alone.
    pub fn vendors() -> Self {
        Self { simulated: Vec::new() }
    }

    /// Also trusts one more root. Whatever it verifies has [`Assurance::Simulated`].
    #[must_use]
    pub fn with_simulated(mut self, root: Fingerprint) -> Self {
        self.simulated.push(root);
        self
    }

    pub fn simulated(&self) -> &[Fingerprint] {
        &self.simulated
    }

    pub(crate) fn assurance(&self, authority: Authority, root: Fingerprint) -> Option<Assurance> {
        if VENDOR_ROOTS.contains(&(authority, root)) {
            Some(Assurance::Hardware)
        } else {
            self.simulated.contains(&root).then_some(Assurance::Simulated)
        }
    }
}
