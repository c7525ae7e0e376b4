//! The HTTPS server behind both sides. It reads each body to its end, and answers with its length.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode, header};
use hyper_util::rt::TokioIo;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, KeyUsagePurpose};
use tokio::net::TcpListener;
use tokio::runtime::Runtime;
use tokio_rustls::TlsAcceptor;

/// No client has it: the gateway or nginx fills it in.
pub const KEY: &str = "the-key-of-the-benchmark";

pub struct Party {
    pub port: u16,
    _runtime: Runtime,
}

impl Party {
    /// Leaves `ca.pem` in `folder`, and its own certificate and key in `localhost.pem`.
    pub fn start(folder: &Path) -> Result<Self> {
        let tls = certify(folder)?;
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0"))?;
        let port = listener.local_addr()?.port();
        runtime.spawn(async move {
            while let Ok((connection, _)) = listener.accept().await {
                let tls = tls.clone();
                tokio::spawn(async move {
                    connection.set_nodelay(true)?;
                    let stream = TokioIo::new(tls.accept(connection).await?);
                    anyhow::Ok(http1::Builder::new().serve_connection(stream, service_fn(answer)).await?)
                });
            }
        });
        Ok(Self { port, _runtime: runtime })
    }
}

async fn answer(mut request: Request<Incoming>) -> hyper::Result<Response<String>> {
    let mut length = 0;
    while let Some(frame) = request.frame().await {
        length += frame?.data_ref().map_or(0, |data| data.len());
    }
    let mut response = Response::new(length.to_string());
    if request.headers().get(header::AUTHORIZATION).is_none_or(|key| key != KEY) {
        *response.status_mut() = StatusCode::UNAUTHORIZED;
    }
    Ok(response)
}

fn certify(folder: &Path) -> Result<TlsAcceptor> {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "Benchmark CA");
    (params.is_ca, params.key_usages) = (IsCa::Ca(BasicConstraints::Unconstrained), vec![KeyUsagePurpose::KeyCertSign]);
    let (ca, key) = (CertifiedIssuer::self_signed(params, KeyPair::generate()?)?, KeyPair::generate()?);
    let mut params = CertificateParams::new(["localhost".to_owned()])?;
    params.use_authority_key_identifier_extension = true;
    let leaf = params.signed_by(&key, &ca)?;
    fs::write(folder.join("ca.pem"), ca.pem())?;
    fs::write(folder.join("localhost.pem"), leaf.pem() + &key.serialize_pem())?;
    let builder = rustls::ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let builder = builder.with_safe_default_protocol_versions()?.with_no_client_auth();
    Ok(Arc::new(builder.with_single_cert(vec![leaf.into()], key.into())?).into())
}
