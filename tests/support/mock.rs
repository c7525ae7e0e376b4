//! A party: an HTTPS server that keeps all that reaches it.

use std::convert::Infallible;
use std::sync::{Arc, LazyLock, Mutex};

use axum::body::Body;
use http::{HeaderMap, Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, KeyUsagePurpose};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::server::WebPkiClientVerifier;
use tokio::net::TcpListener;
use tokio::task::JoinHandle;
use tokio_rustls::TlsAcceptor;

use super::RUNTIME;

static CA: LazyLock<(String, TlsAcceptor)> = LazyLock::new(private_ca);

pub struct Mock {
    pub port: u16,
    pub url: String,
    state: Arc<Mutex<State>>,
    server: JoinHandle<()>,
}

#[derive(Clone, Debug)]
pub struct Received {
    pub method: String,
    pub target: String,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
    /// False if the body was cut off.
    pub whole: bool,
    /// The client's, in DER.
    pub certificate: Option<Vec<u8>>,
}

type Answer = Arc<dyn Fn(&Received) -> Response<Body> + Send + Sync>;

struct State {
    connections: usize,
    received: Vec<Received>,
    answer: Answer,
}

pub fn reply(status: u16, headers: &[(&str, &str)], body: impl Into<Body>) -> Response<Body> {
    let builder = headers.iter().fold(Response::builder(), |builder, (name, value)| builder.header(*name, *value));
    builder.status(status).body(body.into()).unwrap()
}

impl Mock {
    /// The certificate of the CA behind every mock that [`Mock::start`] makes.
    pub fn ca() -> &'static str {
        &CA.0
    }

    pub fn start() -> Self {
        Self::serve(Some(CA.1.clone()))
    }

    pub fn with_only_http2() -> Self {
        let mut config = rustls::ServerConfig::clone(CA.1.config());
        config.alpn_protocols = vec![b"h2".to_vec()];
        Self::serve(Some(Arc::new(config).into()))
    }

    /// Asks each client for a certificate. It takes one under `root`, or none.
    pub fn trusting_clients_of(root: &str) -> Self {
        let (usual, mut roots) = (CA.1.config(), rustls::RootCertStore::empty());
        roots.add(CertificateDer::from_pem_slice(root.as_bytes()).unwrap()).unwrap();
        let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), usual.crypto_provider().clone());
        let config = rustls::ServerConfig::builder_with_provider(usual.crypto_provider().clone())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_client_cert_verifier(clients.allow_unauthenticated().build().unwrap())
            .with_cert_resolver(usual.cert_resolver.clone());
        Self::serve(Some(Arc::new(config).into()))
    }

    /// For a server that speaks something else, under the same CA.
    pub fn tls() -> TlsAcceptor {
        CA.1.clone()
    }

    pub fn under_another_ca() -> Self {
        Self::serve(Some(private_ca().1))
    }

    pub fn without_tls() -> Self {
        Self::serve(None)
    }

    pub fn answer(&self, answer: impl Fn(&Received) -> Response<Body> + Send + Sync + 'static) {
        self.state.lock().unwrap().answer = Arc::new(answer);
    }

    pub fn connections(&self) -> usize {
        self.state.lock().unwrap().connections
    }

    pub fn received(&self) -> Vec<Received> {
        self.state.lock().unwrap().received.clone()
    }

    pub fn bodies(&self) -> Vec<String> {
        self.received().iter().map(|request| String::from_utf8_lossy(&request.body).into_owned()).collect()
    }

    pub fn targets(&self) -> Vec<String> {
        self.received().into_iter().map(|request| request.target).collect()
    }

    /// Every part of every request, as text.
    pub fn everything(&self) -> String {
        let text = |Received { method, target, headers, body, .. }: Received| {
            format!("{method} {target} {headers:?} {}\n", String::from_utf8_lossy(&body))
        };
        self.received().into_iter().map(text).collect()
    }

    fn serve(tls: Option<TlsAcceptor>) -> Self {
        let listener = RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let port = listener.local_addr().unwrap().port();
        let url = format!("{}://localhost:{port}", if tls.is_some() { "https" } else { "http" });
        let answer: Answer = Arc::new(|_| reply(200, &[], "ok"));
        let state = Arc::new(Mutex::new(State { connections: 0, received: Vec::new(), answer }));
        let shared = state.clone();
        let server = RUNTIME.spawn(async move {
            while let Ok((connection, _)) = listener.accept().await {
                shared.lock().unwrap().connections += 1;
                connection.set_nodelay(true).unwrap();
                let (tls, state) = (tls.clone(), shared.clone());
                tokio::spawn(async move {
                    let service = |certificate: Option<Vec<u8>>| {
                        service_fn(move |request| record(request, certificate.clone(), state.clone()))
                    };
                    let http = hyper::server::conn::http1::Builder::new();
                    match tls {
                        None => http.serve_connection(TokioIo::new(connection), service(None)).await.ok(),
                        Some(tls) => {
                            let stream = TokioIo::new(tls.accept(connection).await.ok()?);
                            let chain = stream.inner().get_ref().1.peer_certificates();
                            let service = service(chain.map(|chain| chain[0].to_vec()));
                            if stream.inner().get_ref().1.alpn_protocol().is_none() {
                                return http.serve_connection(stream, service).await.ok();
                            }
                            hyper::server::conn::http2::Builder::new(TokioExecutor::new())
                                .serve_connection(stream, service)
                                .await
                                .ok()
                        }
                    }
                });
            }
        });
        Self { port, url, state, server }
    }
}

impl Drop for Mock {
    fn drop(&mut self) {
        self.server.abort();
    }
}

impl Received {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }
}

/// A request is listed before its body is read, so that an upload that is cut short still counts.
async fn record(
    request: Request<Incoming>,
    certificate: Option<Vec<u8>>,
    state: Arc<Mutex<State>>,
) -> Result<Response<Body>, Infallible> {
    let (head, mut body) = request.into_parts();
    let (method, target) = (head.method.to_string(), head.uri.path_and_query().unwrap().to_string());
    let index = {
        let received = &mut state.lock().unwrap().received;
        received.push(Received { method, target, headers: head.headers, body: Vec::new(), whole: false, certificate });
        received.len() - 1
    };
    while let Some(frame) = body.frame().await {
        let Ok(frame) = frame else { return Ok(reply(400, &[], "cut off")) };
        state.lock().unwrap().received[index].body.extend_from_slice(&frame.into_data().unwrap_or_default());
    }
    let (answer, request) = {
        let mut state = state.lock().unwrap();
        state.received[index].whole = true;
        (state.answer.clone(), state.received[index].clone())
    };
    Ok(tokio::task::block_in_place(|| answer(&request)))
}

fn private_ca() -> (String, TlsAcceptor) {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "Mock CA");
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    // Python 3.13 insists on this, and on the leaf's naming its issuer's key.
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let ca = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let mut leaf = CertificateParams::new(["localhost".to_owned()]).unwrap();
    leaf.use_authority_key_identifier_extension = true;
    let leaf = leaf.signed_by(&key, &ca).unwrap();
    let builder = rustls::ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let builder = builder.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let config = builder.with_single_cert(vec![leaf.into()], key.into());
    (ca.pem(), Arc::new(config.unwrap()).into())
}
