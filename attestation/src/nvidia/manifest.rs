//! A reference integrity manifest: a SWID tag with an enveloped XML signature.
//!
//! One signature profile is read, the one NVIDIA uses: ECDSA P-384 over the whole document in Canonical XML. The
//! signature's own words about algorithms and references are never followed, so it cannot point at other content.

use roxmltree::{Document, Node};

use super::canonical::canonical;
use super::{GpuReport, ManifestMatch};
use crate::bytes::{damaged, printable, sha384};
use crate::input::text::base64;
use crate::pki::{Scheme, verifies};
use crate::verdict::{Fault, require};

/// A real manifest has about 100. This also bounds how deep the parser recurses.
const MAX_TAGS: usize = 384;
const MAX_BYTES: usize = 128 << 10;
/// A real tag has at most about 20, and the parser compares them in pairs.
const MAX_ATTRIBUTES: usize = 4096;
/// A real manifest has 6, and each element's are compared with its parent's in pairs.
const MAX_NAMESPACES: usize = 32;
/// The video decoder's firmware, which is measured only while the decoder is on.
const VIDEO_DECODER_INDEX: u8 = 35;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Manifest {
    pub version: String,
    /// DER.
    pub signer: Vec<u8>,
    pub issuers: Vec<Vec<u8>>,
    /// The active entries: an index and the values that it may have.
    entries: Vec<(u8, Vec<Vec<u8>>)>,
    signed_info: String,
    signature: Vec<u8>,
    digest_matches: bool,
}

impl Manifest {
    pub fn parse(xml: &str) -> Result<Self, Fault> {
        require!(
            xml.len() <= MAX_BYTES
                && xml.matches('<').count() <= MAX_TAGS
                && xml.matches('=').count() <= MAX_ATTRIBUTES
                && xml.matches("xmlns").count() <= MAX_NAMESPACES,
            LimitExceeded,
            "a GPU manifest may have at most {} KiB, {MAX_TAGS} tags, {MAX_ATTRIBUTES} attributes and {MAX_NAMESPACES} namespaces",
            MAX_BYTES >> 10
        );
        let document = Document::parse(xml).map_err(|error| fault(&error.to_string()))?;
        let root = document.root_element();
        let signature = only_child(root, "Signature")?;
        let signed_info = only_child(signature, "SignedInfo")?;
        let digest = decoded(only_child(only_child(signed_info, "Reference")?, "DigestValue")?)?;
        let certificates = children(only_child(only_child(signature, "KeyInfo")?, "X509Data")?, "X509Certificate");
        let mut certificates = certificates.map(decoded);
        let version = only_child(root, "Meta")?.attribute("colloquialVersion");
        let active = |resource: &Node| resource.attribute("active").is_some_and(|it| it.eq_ignore_ascii_case("true"));
        let entries = children(only_child(root, "Payload")?, "Resource").filter(active).map(entry);
        Ok(Self {
            version: printable(version.ok_or_else(|| fault("it names no version"))?),
            signer: certificates.next().ok_or_else(|| fault("it holds no certificate"))??,
            issuers: certificates.collect::<Result<_, _>>()?,
            entries: entries.collect::<Option<_>>().ok_or_else(|| fault("an entry has no index or a bad hash"))?,
            signed_info: canonical(signed_info, None),
            signature: decoded(only_child(signature, "SignatureValue")?)?,
            digest_matches: digest == sha384(canonical(root, Some(signature)).as_bytes()),
        })
    }

    pub fn is_signed_by(&self, key: &[u8]) -> bool {
        self.digest_matches && verifies(Scheme::P384Fixed, key, self.signed_info.as_bytes(), &self.signature)
    }

    pub fn describes(&self, version: &Option<String>) -> bool {
        version.as_ref().is_some_and(|version| version.eq_ignore_ascii_case(&self.version))
    }

    pub fn compare(&self, report: &GpuReport) -> ManifestMatch {
        let differs = |(index, allowed): &&(u8, Vec<Vec<u8>>)| {
            let measured = index.checked_add(1).and_then(|block| report.measurements.get(&block));
            let exempt = *index == VIDEO_DECODER_INDEX && report.video_decoder_off;
            !exempt && !measured.is_some_and(|value| allowed.contains(value))
        };
        let mismatched_indexes = self.entries.iter().filter(differs).map(|(index, _)| *index).collect();
        ManifestMatch { active: self.entries.len(), mismatched_indexes }
    }
}

fn entry(resource: Node) -> Option<(u8, Vec<Vec<u8>>)> {
    let hashes = resource.attributes().filter(|attribute| attribute.name().starts_with("Hash"));
    let values = hashes.map(|hash| hex::decode(hash.value()).ok()).collect::<Option<_>>()?;
    Some((resource.attribute("index")?.parse().ok()?, values))
}

fn children<'a, 'x>(parent: Node<'a, 'x>, name: &'a str) -> impl Iterator<Item = Node<'a, 'x>> {
    parent.children().filter(move |child| child.tag_name().name() == name)
}

fn only_child<'a, 'x>(parent: Node<'a, 'x>, name: &'a str) -> Result<Node<'a, 'x>, Fault> {
    match children(parent, name).collect::<Vec<_>>()[..] {
        [child] => Ok(child),
        _ => Err(fault(&format!("it needs exactly one {name} element"))),
    }
}

fn decoded(element: Node) -> Result<Vec<u8>, Fault> {
    element.text().and_then(base64).ok_or_else(|| fault("its signature is not valid base64"))
}

fn fault(why: &str) -> Fault {
    damaged("GPU manifest", printable(why))
}
