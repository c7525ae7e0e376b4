//! The baseline of a handshake: mutual TLS 1.3 on loopback, with Ed25519 certificates under one CA and no resumption.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair, PKCS_ED25519};
use rustls::client::Resumption;
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection, StreamOwned};

use crate::bench::median;

pub struct PlainTls {
    server: SocketAddr,
    client: Arc<ClientConfig>,
}

impl PlainTls {
    pub fn start() -> Result<Self> {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(rcgen::DnType::CommonName, "Benchmark CA");
        let ca = CertifiedIssuer::self_signed(params, KeyPair::generate_for(&PKCS_ED25519)?)?;
        let identity = || {
            let key = KeyPair::generate_for(&PKCS_ED25519)?;
            anyhow::Ok((
                vec![CertificateParams::new(["localhost".to_owned()])?.signed_by(&key, &ca)?.into()],
                key.into(),
            ))
        };
        let mut roots = RootCertStore::empty();
        roots.add(ca.der().clone())?;
        let (roots, (own, theirs)) = (Arc::new(roots), (identity()?, identity()?));
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let mut client = ClientConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots.clone())
            .with_client_auth_cert(own.0, own.1)?;
        client.resumption = Resumption::disabled();
        let server = ServerConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(WebPkiClientVerifier::builder_with_provider(roots, provider).build()?);
        let mut server = server.with_single_cert(theirs.0, theirs.1)?;
        server.send_tls13_tickets = 0;

        let (listener, server) = (TcpListener::bind("127.0.0.1:0")?, Arc::new(server));
        let plain = Self { server: listener.local_addr()?, client: client.into() };
        std::thread::spawn(move || {
            listener.incoming().try_for_each(|socket| {
                let socket = socket.and_then(|socket| socket.set_nodelay(true).map(|()| socket))?;
                anyhow::Ok(StreamOwned::new(ServerConnection::new(server.clone())?, socket).write_all(b"!")?)
            })
        });
        Ok(plain)
    }

    /// The median time from connecting until the server has said that it accepts the client.
    pub fn handshakes(&self, count: usize) -> Result<Duration> {
        let one = |_| {
            let (start, socket) = (Instant::now(), TcpStream::connect(self.server)?);
            socket.set_nodelay(true)?;
            StreamOwned::new(ClientConnection::new(self.client.clone(), "localhost".try_into()?)?, socket)
                .read_exact(&mut [0])?;
            Ok(start.elapsed())
        };
        Ok(Duration::from_secs_f64(median((0..count).map(one).collect::<Result<_>>()?)))
    }
}
