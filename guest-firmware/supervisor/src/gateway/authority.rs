//! The certificate authority that lets the gateway end a compartment's TLS. Nothing else trusts it.

use std::io;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::sign::{CertifiedKey, SigningKey, SingleCertAndKey};
use tokio_rustls::TlsAcceptor;

use crate::step::Step;

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    pem: String,
    leaf_key: KeyPair,
    leaf_signer: Arc<dyn SigningKey>,
}

impl Authority {
    pub fn generate() -> io::Result<Self> {
        let (key, leaf_key) = (KeyPair::generate().step("make a key")?, KeyPair::generate().step("make a key")?);
        let mut params = CertificateParams::default();
        params.distinguished_name = named("Cloister gateway CA");
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let pem = as_pem(params.self_signed(&key).step("make the gateway's certificate")?.der());
        let leaf_der = PrivatePkcs8KeyDer::from(leaf_key.serialized_der()).into();
        let leaf_signer = rustls::crypto::aws_lc_rs::sign::any_ecdsa_type(&leaf_der).step("load a key")?;
        Ok(Self { issuer: Issuer::new(params, key), pem, leaf_key, leaf_signer })
    }

    pub fn pem(&self) -> &str {
        &self.pem
    }

    /// Answers as `host`, declared or not, so that a refusal reaches the client as HTTP that it can show.
    pub fn acceptor(&self, host: &str, protocol: &[u8]) -> io::Result<TlsAcceptor> {
        let mut params = CertificateParams::new([host.to_owned()]).step("name a certificate")?;
        params.distinguished_name = named("Cloister gateway");
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        // Clients refuse two certificates with one issuer and serial number, and the default comes from the key.
        params.serial_number = Some(cloister_identity::random::<16>().to_vec().into());
        let leaf = params.signed_by(&self.leaf_key, &self.issuer).step("sign a certificate")?;
        let certified = CertifiedKey::new(vec![leaf.der().clone()], self.leaf_signer.clone());
        let mut config = ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()
            .step("set up TLS")?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(certified)));
        config.alpn_protocols = vec![protocol.to_vec()];
        config.send_tls13_tickets = 0;
        Ok(Arc::new(config).into())
    }
}

/// rcgen's own would bring two more crates into the guest.
fn as_pem(certificate: &[u8]) -> String {
    let lines: String = certificate.chunks(48).map(|line| BASE64_STANDARD.encode(line) + "\n").collect();
    format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
}

fn named(common_name: &str) -> DistinguishedName {
    let mut name = DistinguishedName::new();
    name.push(DnType::CommonName, common_name);
    name
}
