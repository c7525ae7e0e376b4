//! The certificate that the service shows.

use std::io;
use std::path::Path;
use std::sync::Arc;

use cloister_attestation::Fingerprint;
use cloister_identity::keyfile;
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::TlsAcceptor;

use crate::Error;

/// A chain and its private key.
pub struct Certificate {
    config: Arc<ServerConfig>,
    fingerprint: Fingerprint,
}

impl Certificate {
    /// The service's own certificate comes first in `chain`.
    pub fn from_pem(chain: &[u8], key: &[u8]) -> Result<Self, Error> {
        let chain: Vec<_> = CertificateDer::pem_slice_iter(chain).collect::<Result<_, _>>().unwrap_or_default();
        let own =
            chain.first().ok_or_else(|| Error::Tls("the certificate is not whole PEM; convert it to PEM".into()))?;
        let key = PrivateKeyDer::from_pem_slice(key)
            .map_err(|_| Error::Tls("the private key is not whole, unencrypted PEM; convert it to that".into()))?;
        let fingerprint = Fingerprint::of(own);
        let config = ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
            .with_protocol_versions(&[&rustls::version::TLS13])
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
            .map_err(|cause| Error::Tls(format!("{cause}; check that the key is the first certificate's")))?;
        Ok(Self { config: config.into(), fingerprint })
    }

    /// The certificate and key in `path`, made on first use. It names this machine's loopback; others pin it.
    pub fn self_signed(path: &Path) -> Result<Self, Error> {
        let pem = keyfile::read_or_make(path, || {
            let made = rcgen::generate_simple_self_signed(["localhost", "127.0.0.1", "::1"].map(String::from));
            let made = made.map_err(io::Error::other)?;
            Ok((made.cert.pem() + &made.signing_key.serialize_pem()).into_bytes())
        })?;
        Self::from_pem(&pem, &pem)
    }

    /// What a client pins.
    pub fn fingerprint(&self) -> Fingerprint {
        self.fingerprint
    }

    pub fn acceptor(&self) -> TlsAcceptor {
        self.config.clone().into()
    }
}
