//! TLS 1.3 in which each end is named by the key of its DID (RFC 7250 raw public keys).
//!
//! The handshake proves only that the peer holds the key it showed. Whether that key is trusted is decided afterwards.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{AlwaysResolvesServerRawPublicKeys, NoServerSessionStorage};
use rustls::sign::{self, CertifiedKey};
use rustls::version::TLS13;
use rustls::{
    CertificateError, ClientConfig, CommonState, DigitallySignedStruct, DistinguishedName, Error, ServerConfig,
    SignatureAlgorithm, SignatureScheme,
};

use crate::{Did, SigningKey};

/// How a client asks for an attested channel, on a port that serves other TLS too.
pub const ALPN: &[u8] = b"cloister/1";
const HAS_TLS13: &str = "aws-lc-rs has suites for TLS 1.3";
/// The DER of a SubjectPublicKeyInfo up to the key, for Ed25519 (RFC 8410).
const SPKI_PREFIX: [u8; 12] = [0x30, 0x2a, 0x30, 0x05, 0x06, 0x03, 0x2b, 0x65, 0x70, 0x03, 0x21, 0x00];

pub fn client(key: &SigningKey) -> Arc<ClientConfig> {
    let mut config = ClientConfig::builder_with_provider(default_provider().into())
        .with_protocol_versions(&[&TLS13])
        .expect(HAS_TLS13)
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(AnyDid))
        .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(certified(key))));
    config.alpn_protocols = vec![ALPN.to_vec()];
    config.resumption = Resumption::disabled();
    config.enable_sni = false;
    Arc::new(config)
}

pub fn server(key: &SigningKey) -> Arc<ServerConfig> {
    let mut config = ServerConfig::builder_with_provider(default_provider().into())
        .with_protocol_versions(&[&TLS13])
        .expect(HAS_TLS13)
        .with_client_cert_verifier(Arc::new(AnyDid))
        .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(certified(key))));
    config.alpn_protocols = vec![ALPN.to_vec()];
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    Arc::new(config)
}

/// The DID at the other end of a finished handshake.
pub fn peer(connection: &CommonState) -> Result<Did, Error> {
    if connection.alpn_protocol() != Some(ALPN) {
        return Err(Error::NoApplicationProtocol);
    }
    did_of(connection.peer_certificates().and_then(<[_]>::first).ok_or(Error::NoCertificatesPresented)?)
}

fn did_of(spki: &CertificateDer<'_>) -> Result<Did, Error> {
    let key = spki.strip_prefix(&SPKI_PREFIX).and_then(|key| key.try_into().ok());
    key.map(Did::from_public_key).ok_or(CertificateError::BadEncoding.into())
}

fn certified(key: &SigningKey) -> Arc<CertifiedKey> {
    let spki = [&SPKI_PREFIX[..], key.did().public_key()].concat();
    Arc::new(CertifiedKey::new(vec![spki.into()], Arc::new(HandshakeKey(key.clone()))))
}

#[derive(Clone, Debug)]
struct HandshakeKey(SigningKey);

impl sign::SigningKey for HandshakeKey {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn sign::Signer>> {
        offered.contains(&SignatureScheme::ED25519).then(|| Box::new(self.clone()) as _)
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        SignatureAlgorithm::ED25519
    }
}

impl sign::Signer for HandshakeKey {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, Error> {
        Ok(self.0.sign(message))
    }

    fn scheme(&self) -> SignatureScheme {
        SignatureScheme::ED25519
    }
}

#[derive(Debug)]
struct AnyDid;

/// The half that rustls's two verifier traits have in common.
macro_rules! check_possession {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(rustls::PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            spki: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            if signed.scheme == SignatureScheme::ED25519 && did_of(spki)?.signed(message, signed.signature()) {
                Ok(HandshakeSignatureValid::assertion())
            } else {
                Err(CertificateError::BadSignature.into())
            }
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for AnyDid {
    fn verify_server_cert(
        &self,
        spki: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        did_of(spki).map(|_| ServerCertVerified::assertion())
    }

    check_possession!();
}

impl ClientCertVerifier for AnyDid {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        spki: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        did_of(spki).map(|_| ClientCertVerified::assertion())
    }

    check_possession!();
}

#[cfg(test)]
mod tests {
    use tokio_rustls::{TlsAcceptor, TlsConnector};

    use super::*;

    /// Shows the public key of `shown`, and signs with `held`.
    fn posing(shown: &SigningKey, held: &SigningKey) -> Arc<CertifiedKey> {
        Arc::new(CertifiedKey::new(certified(shown).cert.clone(), Arc::new(HandshakeKey(held.clone()))))
    }

    async fn handshake(client_key: Arc<CertifiedKey>, server_key: Arc<CertifiedKey>) -> bool {
        let any = SigningKey::generate();
        let (mut client, mut server) = ((*client(&any)).clone(), (*server(&any)).clone());
        client.client_auth_cert_resolver = Arc::new(AlwaysResolvesClientRawPublicKeys::new(client_key));
        server.cert_resolver = Arc::new(AlwaysResolvesServerRawPublicKeys::new(server_key));
        let (near, far) = tokio::io::duplex(1 << 16);
        let (near, far) = tokio::join!(
            TlsConnector::from(Arc::new(client)).connect("sandbox".try_into().unwrap(), near),
            TlsAcceptor::from(Arc::new(server)).accept(far)
        );
        near.is_ok() && far.is_ok()
    }

    #[tokio::test]
    async fn neither_end_can_show_a_key_that_it_does_not_hold() {
        let (owner, sandbox, host) = (SigningKey::generate(), SigningKey::generate(), SigningKey::generate());
        assert!(handshake(posing(&owner, &owner), posing(&sandbox, &sandbox)).await);
        assert!(!handshake(posing(&owner, &host), posing(&sandbox, &sandbox)).await);
        assert!(!handshake(posing(&owner, &owner), posing(&sandbox, &host)).await);
    }
}
