//! Connections to parties, over TLS that starts here.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use cloister_policies::Origin;
use http::Request;
use http::response::Parts;
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::rt::TokioIo;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio_rustls::TlsConnector;

use crate::clock::Clock;
use crate::compartment::TRUSTED_CERTIFICATES;
use crate::host::{Duplex, Host};
use crate::step::Step;
use crate::tasks::{AbortOnDrop, lock};

pub struct Dialer {
    host: Host,
    clock: Arc<Clock>,
    /// By a party's own CA, if it has one.
    connectors: Mutex<HashMap<Option<String>, TlsConnector>>,
}

pub struct Connection {
    pub stream: Box<dyn Duplex>,
    pub is_http2: bool,
}

impl Dialer {
    pub fn new(host: Host, clock: Arc<Clock>) -> Arc<Self> {
        Arc::new(Self { host, clock, connectors: Mutex::default() })
    }

    pub async fn connect(&self, origin: &Origin, ca: Option<&str>, offer_http2: bool) -> io::Result<Connection> {
        let stream = self.host.dial(origin).await.step("connect")?;
        if !origin.is_secure() {
            return Ok(Connection { stream: Box::new(stream), is_http2: false });
        }
        let name = ServerName::try_from(origin.host().to_owned()).step("use the party's name in TLS")?;
        let protocols = [b"http/1.1".to_vec()].into_iter().chain(offer_http2.then(|| b"h2".to_vec())).collect();
        let secured = self.connector(ca)?.with_alpn(protocols).connect(name, stream).await;
        let secured = secured.step("secure the connection (a private CA goes in the party's `ca`)")?;
        Ok(Connection { is_http2: secured.get_ref().1.alpn_protocol() == Some(b"h2"), stream: Box::new(secured) })
    }

    fn connector(&self, ca: Option<&str>) -> io::Result<TlsConnector> {
        let ca = ca.map(str::to_owned);
        if let Some(connector) = lock(&self.connectors).get(&ca) {
            return Ok(connector.clone());
        }
        // Outside a compartment, that path is the measured image's list of public roots.
        let pem = ca.clone().map_or_else(|| std::fs::read_to_string(TRUSTED_CERTIFICATES), Ok)?;
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(pem.as_bytes()).flatten());
        let provider = rustls::crypto::aws_lc_rs::default_provider().into();
        let builder = ClientConfig::builder_with_details(provider, self.clock.clone());
        let builder = builder.with_safe_default_protocol_versions().step("set up TLS")?;
        let mut config = builder.with_root_certificates(roots).with_no_client_auth();
        // A ticket that one compartment had used up would show in another's handshake.
        config.resumption = rustls::client::Resumption::disabled();
        let connector = TlsConnector::from(Arc::new(config));
        lock(&self.connectors).insert(ca, connector.clone());
        Ok(connector)
    }
}

/// One request of the supervisor's own, on a connection that ends with it. Gives the reply's head and body.
pub async fn fetch(stream: impl Duplex, request: Request<Full<Bytes>>, limit: usize) -> io::Result<(Parts, Bytes)> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.step("start HTTP")?;
    let _connection = AbortOnDrop::spawn(connection);
    let (head, body) = sender.send_request(request).await.step("send the request")?.into_parts();
    Ok((head, Limited::new(body, limit).collect().await.step("read the reply")?.to_bytes()))
}
