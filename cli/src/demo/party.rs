//! Stand-ins for the example's parties: HTTPS servers on loopback that keep what they are sent.

use std::sync::{Arc, Mutex, PoisonError};

use bytes::Bytes;
use http::{Request, Response, header};
use http_body_util::{BodyExt, Empty};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

pub struct Party {
    pub url: String,
    received: Arc<Mutex<Vec<Received>>>,
}

pub struct Received {
    pub authorization: Option<String>,
    pub body: Bytes,
}

/// A new CA's certificate, and TLS for `localhost` under it.
pub fn private_ca() -> anyhow::Result<(String, TlsAcceptor)> {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "Cloister demo CA");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    let (ca, key) = (CertifiedIssuer::self_signed(params, KeyPair::generate()?)?, KeyPair::generate()?);
    let leaf = CertificateParams::new(["localhost".to_owned()])?.signed_by(&key, &ca)?;
    let config = rustls::ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![leaf.into()], key.into())?;
    Ok((ca.pem(), Arc::new(config).into()))
}

impl Party {
    pub async fn start(tls: TlsAcceptor) -> anyhow::Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let party =
            Self { url: format!("https://localhost:{}", listener.local_addr()?.port()), received: Arc::default() };
        let received = party.received.clone();
        tokio::spawn(async move {
            while let Ok((connection, _)) = listener.accept().await {
                let (handshake, received) = (tls.accept(connection), received.clone());
                tokio::spawn(async move {
                    let (stream, service) =
                        (TokioIo::new(handshake.await?), service_fn(|request| keep(request, &received)));
                    anyhow::Ok(hyper::server::conn::http1::Builder::new().serve_connection(stream, service).await?)
                });
            }
        });
        Ok(party)
    }

    /// What has arrived since the last call.
    pub fn take(&self) -> Vec<Received> {
        std::mem::take(&mut self.received.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

async fn keep(request: Request<Incoming>, received: &Mutex<Vec<Received>>) -> hyper::Result<Response<Empty<Bytes>>> {
    let authorization =
        request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()).map(Into::into);
    let body = request.into_body().collect().await?.to_bytes();
    received.lock().unwrap_or_else(PoisonError::into_inner).push(Received { authorization, body });
    Ok(Response::default())
}
