//! Connections to parties, over TLS that starts here.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use cloister_policies::{Origin, Party, PartyName};
use http::Request;
use http::response::Parts;
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::rt::TokioIo;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{CertificateError, ClientConfig, RootCertStore};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::watch;
use tokio_rustls::TlsConnector;

use crate::clock::Clock;
use crate::compartment::TRUSTED_CERTIFICATES;
use crate::host::{Duplex, Host};
use crate::step::Step;
use crate::tasks::{AbortOnDrop, lock};

/// PostgreSQL's name in ALPN.
pub const POSTGRES: &[u8] = b"postgresql";
/// What a PostgreSQL client sends, in place of a version, to ask for TLS.
pub const POSTGRES_TLS: u32 = 1234 << 16 | 5679;

pub struct Dialer {
    host: Host,
    clock: Arc<Clock>,
    /// By a party's own CA, if it has one.
    connectors: Mutex<HashMap<Option<String>, TlsConnector>>,
    certificates: Mutex<BTreeMap<PartyName, watch::Receiver<Latest>>>,
}

/// A party's client certificate, or why there is none. `None` until the verifier has first answered.
type Latest = Option<Result<Arc<CertifiedKey>, String>>;

/// The client certificate with which a connection was made, if any.
#[derive(Default)]
pub struct ClientCertificate(Option<watch::Receiver<Latest>>);

pub struct Connection {
    pub stream: Box<dyn Duplex>,
    pub is_http2: bool,
}

impl Dialer {
    pub fn new(host: Host, clock: Arc<Clock>) -> Arc<Self> {
        Arc::new(Self { host, clock, connectors: Mutex::default(), certificates: Mutex::default() })
    }

    /// What is sent here is shown to that party, and to no other.
    pub fn certificates_for(&self, party: PartyName) -> watch::Sender<Latest> {
        let (sender, receiver) = watch::channel(None);
        lock(&self.certificates).insert(party, receiver);
        sender
    }

    /// A party that is to be shown a certificate is never called without one.
    pub async fn connect_to_party(
        &self,
        (name, party): (&PartyName, &Party),
        offer_http2: bool,
    ) -> io::Result<(Connection, ClientCertificate)> {
        let (mut certificate, mut shown) = (None, ClientCertificate::default());
        if party.identity.is_some() {
            let none = || io::Error::other("the sandbox has no X.509-SVID");
            let mut source = lock(&self.certificates).get(name).cloned().ok_or_else(none)?;
            let latest = source.wait_for(Option::is_some).await.ok().and_then(|latest| latest.clone());
            certificate = Some(latest.ok_or_else(none)?.map_err(io::Error::other)?);
            shown = ClientCertificate(Some(source));
        }
        Ok((self.connect_with(party.url.origin(), party.ca.as_deref(), offer_http2, certificate).await?, shown))
    }

    /// Shows no client certificate.
    pub async fn connect(&self, origin: &Origin, ca: Option<&str>, offer_http2: bool) -> io::Result<Connection> {
        self.connect_with(origin, ca, offer_http2, None).await
    }

    async fn connect_with(
        &self,
        origin: &Origin,
        ca: Option<&str>,
        offer_http2: bool,
        certificate: Option<Arc<CertifiedKey>>,
    ) -> io::Result<Connection> {
        let mut stream = self.host.dial(origin).await.step("connect")?;
        if !origin.is_secure() {
            return Ok(Connection { stream: Box::new(stream), is_http2: false });
        }
        let name = ServerName::try_from(origin.host().to_owned()).step("use the party's name in TLS")?;
        let protocols = if origin.is_database() {
            ask_database_for_tls(&mut stream).await?;
            vec![POSTGRES.to_vec()]
        } else {
            [b"http/1.1".to_vec()].into_iter().chain(offer_http2.then(|| b"h2".to_vec())).collect()
        };
        let mut connector = self.connector(ca)?;
        if let Some(certificate) = certificate {
            let mut config = ClientConfig::clone(connector.config());
            config.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(certificate));
            connector = Arc::new(config).into();
        }
        let secured = connector.with_alpn(protocols).connect(name, stream).await.map_err(without_names);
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

impl ClientCertificate {
    /// A connection that was kept past then would outlive its certificate.
    pub fn is_replaced(&self) -> bool {
        self.0.as_ref().is_some_and(|source| source.has_changed().unwrap_or(true))
    }
}

/// Whoever answered chose the names in its certificate, and the agent is shown this error.
fn without_names(error: io::Error) -> io::Error {
    match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(CertificateError::NotValidForNameContext { .. })) => {
            io::Error::other("invalid peer certificate: it is not valid for this name")
        }
        _ => error,
    }
}

/// Just one byte of the answer is read, so that nothing sent in the clear can pass for part of the session.
async fn ask_database_for_tls(stream: &mut impl Duplex) -> io::Result<()> {
    stream.write_all([8, POSTGRES_TLS].map(u32::to_be_bytes).as_flattened()).await?;
    stream.flush().await?;
    match stream.read_u8().await.step("ask for TLS")? {
        b'S' => Ok(()),
        _ => Err(io::Error::other("the server offers no TLS; set ssl = on there")),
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
