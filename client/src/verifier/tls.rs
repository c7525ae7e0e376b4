//! Where a served verifier is, and how its certificate is judged.

use std::sync::Arc;
use std::{fmt, io};

use cloister_attestation::Fingerprint;
use cloister_policies::Address;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, aws_lc_rs, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use rustls_platform_verifier::BuilderVerifierExt;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::Error;

/// What a verifier's certificate must be.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Trust {
    /// Issued for its name, under this system's roots.
    System,
    /// Issued for its name, under these PEM certificates alone.
    Authority(Vec<u8>),
    /// The one with this SHA-256, whatever its name and dates.
    Pinned(Fingerprint),
}

pub struct Remote {
    address: Address,
    name: ServerName<'static>,
    tls: TlsConnector,
}

#[derive(Debug)]
struct Pinned(Fingerprint, Arc<CryptoProvider>);

impl Remote {
    pub fn new(url: &str, trust: Trust) -> Result<Self, Error> {
        let unusable = || Error::VerifierSettings("write its URL as https://host:port, with no user name".into());
        let address = url.trim().parse::<Address>().ok().filter(|it| it.origin().is_secure()).ok_or_else(unusable)?;
        let name = address.origin().host().to_owned().try_into().map_err(|_| unusable())?;
        let config = configure(trust).map_err(|cause| Error::VerifierSettings(cause.to_string()))?;
        Ok(Self { address, name, tls: Arc::new(config).into() })
    }

    pub fn authority(&self) -> String {
        self.address.origin().authority()
    }

    /// Empty, unless a proxy serves the verifier under a path.
    pub fn prefix(&self) -> String {
        self.address.to_string().split_off(self.address.origin().to_string().len())
    }

    pub async fn connect(&self) -> io::Result<TlsStream<TcpStream>> {
        let advised = |advice| move |cause| io::Error::other(format!("{cause}; {advice}"));
        let stream = TcpStream::connect((self.address.origin().host(), self.address.origin().port())).await;
        let stream = stream.map_err(advised("check the URL, and that `cloister verifier serve` is running there"))?;
        stream.set_nodelay(true)?;
        let secured = self.tls.connect(self.name.clone(), stream).await;
        secured.map_err(advised("check --verifier-pin or --verifier-ca against what its operator gave you"))
    }
}

fn configure(trust: Trust) -> Result<ClientConfig, Box<dyn std::error::Error>> {
    let provider = Arc::new(aws_lc_rs::default_provider());
    let builder =
        ClientConfig::builder_with_provider(provider.clone()).with_protocol_versions(&[&rustls::version::TLS13])?;
    let builder = match trust {
        Trust::System => builder.with_platform_verifier()?,
        Trust::Pinned(pin) => builder.dangerous().with_custom_certificate_verifier(Arc::new(Pinned(pin, provider))),
        Trust::Authority(pem) => {
            let mut roots = RootCertStore::empty();
            let whole = CertificateDer::pem_slice_iter(&pem).all(|der| der.is_ok_and(|der| roots.add(der).is_ok()));
            if !whole || roots.is_empty() {
                return Err("its CA is not whole PEM certificates; convert the file to PEM".into());
            }
            builder.with_root_certificates(roots)
        }
    };
    Ok(builder.with_no_client_auth())
}

impl ServerCertVerifier for Pinned {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let pinned = Fingerprint::of(certificate) == self.0;
        pinned.then(ServerCertVerified::assertion).ok_or(CertificateError::UnknownIssuer.into())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(rustls::PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.1.signature_verification_algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.1.signature_verification_algorithms.supported_schemes()
    }
}

impl fmt::Display for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address.fmt(f)
    }
}
