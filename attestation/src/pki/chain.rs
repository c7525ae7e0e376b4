//! Finds and checks the path from a certificate to a pinned root.

use std::sync::Arc;

use super::{Certificate, Scheme};
use crate::roots::{Assurance, Authority, Roots};
use crate::time::Timestamp;
use crate::verdict::{Fault, Reason, require};

/// NVIDIA's chains, the longest, have five certificates.
const MAX_LENGTH: usize = 6;

/// Everything that a path is judged by.
#[derive(Clone, Copy)]
pub(crate) struct Trust<'a> {
    pub certificates: &'a [Arc<Certificate>],
    pub roots: &'a Roots,
    pub now: Timestamp,
}

/// A verified path, from the bottom up to its root. Revocation is left to each vendor's rules.
pub(crate) struct Chain<'a> {
    pub path: Vec<&'a Certificate>,
    pub root: &'a Certificate,
    pub assurance: Assurance,
}

impl<'a> Trust<'a> {
    /// The path of a certificate that signs evidence or collateral. It has at least two members.
    pub fn chain(self, leaf: &'a Certificate, authority: Authority) -> Result<Chain<'a>, Fault> {
        require!(
            leaf.ca_depth.is_none() && leaf.signs_data && !leaf.is_self_issued(),
            BadCertificateChain,
            "the certificate \"{}\" is not one that may sign evidence; give the vendor's own chain",
            leaf.name
        );
        self.path(leaf, authority)
    }

    /// Like [`Self::chain`], from any certificate, a CA or the root itself included.
    pub fn path(self, bottom: &'a Certificate, authority: Authority) -> Result<Chain<'a>, Fault> {
        let (mut path, mut top) = (vec![bottom], bottom);
        while !top.is_self_issued() {
            require!(path.len() < MAX_LENGTH, BadCertificateChain, "the certificate chain does not end at a root");
            top = self.issuer_of(top, authority)?;
            require!(
                top.ca_depth.is_some_and(|depth| depth as usize >= path.len() - 1),
                BadCertificateChain,
                "the certificate \"{}\" may not issue the certificates below it; give the vendor's own chain",
                top.name
            );
            path.push(top);
        }
        // The pin covers every byte of the root, so its signature on itself adds nothing.
        let assurance = self.roots.assurance(authority, top.fingerprint).ok_or_else(|| untrusted(top))?;
        for certificate in &path {
            require!(
                !certificate.has_unknown_critical_extension,
                BadCertificateChain,
                "the certificate \"{}\" has a critical extension that this version does not know; update Cloister",
                certificate.name
            );
            certificate.in_date(self.now)?;
        }
        Ok(Chain { path, root: top, assurance })
    }

    fn issuer_of(self, certificate: &Certificate, authority: Authority) -> Result<&'a Certificate, Fault> {
        let Certificate { name, issuer_name, .. } = certificate;
        let mut named: Vec<_> = self.certificates.iter().filter(|it| it.subject == certificate.issuer).collect();
        require!(
            !named.is_empty(),
            MissingCertificate,
            "the certificate \"{issuer_name}\", which issued \"{name}\", is missing; add the vendor's chain"
        );
        // One key can have several certificates. Try first the one that can succeed.
        named.sort_by_key(|it| {
            (self.roots.assurance(authority, it.fingerprint).is_none(), !it.validity.contains(self.now))
        });
        let signer = named.into_iter().find(|it| certificate.signed.is_by(authority.scheme(), &it.key));
        signer.map(Arc::as_ref).ok_or_else(|| {
            Reason::BadCertificateChain.because(format!(
                "the certificate \"{name}\" is not signed by the \"{issuer_name}\" that was given; get the chain again \
                 from the vendor"
            ))
        })
    }
}

impl Chain<'_> {
    pub fn describe(&self) -> String {
        let names: Vec<_> = self.path.iter().map(|certificate| certificate.name.as_str()).collect();
        let root = match self.assurance {
            Assurance::Hardware => "the vendor's pinned root",
            Assurance::Simulated => "a SIMULATED root",
        };
        let (names, fingerprint) = (names.join(" < "), self.root.fingerprint);
        format!("{names}: each is in date and signed by the next, up to {root} (SHA-256 {fingerprint})")
    }
}

impl Authority {
    pub(crate) fn scheme(self) -> Scheme {
        match self {
            Self::Amd => Scheme::RsaPss,
            Self::Intel => Scheme::P256Der,
            Self::NvidiaDevice | Self::NvidiaManifest => Scheme::P384Der,
        }
    }
}

fn untrusted(root: &Certificate) -> Fault {
    let Certificate { name, fingerprint, .. } = root;
    Reason::UntrustedRoot.because(if root.says_simulated {
        format!(
            "the evidence is simulated, so no hardware protects this VM, and its root {fingerprint} is not trusted; \
             --simulate accepts a simulator's root for development"
        )
    } else {
        format!(
            "the chain ends at a root named \"{name}\" (SHA-256 {fingerprint}) that is not the vendor's pinned root; \
             pre-production and test hardware cannot be trusted"
        )
    })
}
