//! Both vendors' services on one loopback port, serving what the vendors really signed, and a proxy.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use rustls::pki_types::PrivateKeyDer;
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::Value;

#[derive(Clone, Default)]
pub struct Answer {
    pub status: u16,
    pub header: Option<(&'static str, String)>,
    pub body: Vec<u8>,
    pub delay: Duration,
}

#[derive(Clone, Default)]
pub struct Mock {
    pub url: String,
    /// The certificate of its CA in PEM, if it speaks TLS.
    pub ca: String,
    requests: Arc<Mutex<Vec<String>>>,
    queued: Arc<Mutex<VecDeque<(&'static str, Answer)>>>,
}

impl Answer {
    pub fn status(status: u16) -> Self {
        Self { status, ..Self::default() }
    }

    pub fn ok(body: impl Into<Vec<u8>>) -> Self {
        Self { body: body.into(), ..Self::status(200) }
    }

    pub fn with(self, name: &'static str, value: impl ToString) -> Self {
        Self { header: Some((name, value.to_string())), ..self }
    }
}

impl Mock {
    pub fn plain() -> Self {
        Self::start("http", String::new(), |mock, stream| mock.answer(stream))
    }

    /// Under a CA that no system trusts.
    pub fn tls() -> Self {
        let mut ca = rcgen::CertificateParams::default();
        ca.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        ca.distinguished_name.push(rcgen::DnType::CommonName, "A company's CA");
        let ca = rcgen::CertifiedIssuer::self_signed(ca, rcgen::KeyPair::generate().unwrap()).unwrap();
        let key = rcgen::KeyPair::generate().unwrap();
        let leaf = rcgen::CertificateParams::new(["127.0.0.1".into()]).unwrap().signed_by(&key, &ca).unwrap();
        let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
        let builder = ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
        let config = builder
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![leaf.der().clone()], key);
        let config = Arc::new(config.unwrap());
        Self::start("https", ca.pem(), move |mock, stream| {
            mock.answer(StreamOwned::new(ServerConnection::new(config.clone()).unwrap(), stream))
        })
    }

    /// Tunnels every CONNECT to `server`, and to nowhere else.
    pub fn proxy_to(server: &Self) -> Self {
        let address = server.url.replace("https://", "");
        Self::start("http", String::new(), move |mock, mut client| {
            mock.read_target(&mut client)?;
            let mut server = TcpStream::connect(&address)?;
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
            let (mut from, mut to) = (client.try_clone()?, server.try_clone()?);
            thread::spawn(move || io::copy(&mut from, &mut to));
            io::copy(&mut server, &mut client).map(drop)
        })
    }

    /// Gives `answer`, once, to the next request whose target holds `part`.
    pub fn queue(&self, part: &'static str, answer: Answer) {
        self.queued.lock().unwrap().push_back((part, answer));
    }

    /// The targets that were asked for since the last call.
    pub fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }

    fn start(
        scheme: &str,
        ca: String,
        serve: impl Fn(&Self, TcpStream) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mock = Self { url: format!("{scheme}://{}", listener.local_addr().unwrap()), ca, ..Self::default() };
        // Finding the samples runs Cargo, which must not count against a client's patience.
        cloister_samples::milan();
        let shared = mock.clone();
        thread::spawn(move || {
            let (shared, serve) = (&shared, &serve);
            thread::scope(|scope| {
                for stream in listener.incoming().flatten() {
                    scope.spawn(move || serve(shared, stream));
                }
            });
        });
        mock
    }

    fn read_target(&self, stream: impl Read) -> io::Result<String> {
        let lines = BufReader::new(stream).lines().take_while(|line| !line.as_ref().is_ok_and(String::is_empty));
        let head = lines.collect::<io::Result<Vec<_>>>()?;
        let target = head.first().and_then(|line| line.split(' ').nth(1)).ok_or(io::ErrorKind::UnexpectedEof)?;
        self.requests.lock().unwrap().push(target.into());
        Ok(target.into())
    }

    fn answer(&self, mut stream: impl Read + Write) -> io::Result<()> {
        let target = self.read_target(&mut stream)?;
        let queued = {
            let mut queued = self.queued.lock().unwrap();
            queued.iter().position(|(part, _)| target.contains(part)).and_then(|place| queued.remove(place))
        };
        let Answer { status, header, body, delay } = queued.map_or_else(|| vendors(&target), |(_, answer)| answer);
        thread::sleep(delay);
        let header = header.map_or(String::new(), |(name, value)| format!("{name}: {value}\r\n"));
        let head =
            format!("HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Length: {}\r\n{header}\r\n", body.len());
        stream.write_all(&[head.as_bytes(), &body].concat())?;
        stream.flush()
    }
}

/// KDS for the Milan sample, and a PCCS for the TDX sample.
pub fn vendors(target: &str) -> Answer {
    let (milan, tdx) = (cloister_samples::milan(), cloister_samples::tdx());
    let chip = hex::encode(&milan.files["report.bin"][0x1A0..0x1E0]);
    if target == format!("/vcek/v1/Milan/{chip}?blSPL=3&teeSPL=0&snpSPL=8&ucodeSPL=115") {
        return Answer::ok(&milan.files["vek.der"][..]);
    }
    if target == "/vcek/v1/Milan/cert_chain" {
        return Answer::ok(&milan.files["chain.pem"][..]);
    }
    intel(target, &tdx.files["collateral.json"])
}

pub fn intel(target: &str, collateral: &[u8]) -> Answer {
    let all: Value = serde_json::from_slice(collateral).unwrap();
    let text = |key: &str, suffix: &str| all[format!("{key}{suffix}")].as_str().unwrap();
    let chain = |key| utf8_percent_encode(text(key, "_issuer_chain"), NON_ALPHANUMERIC);
    let document = |name, key, header| {
        let body = format!(r#"{{"{name}":{},"signature":"{}"}}"#, text(key, ""), text(key, "_signature"));
        Answer::ok(body).with(header, chain(key))
    };
    match target.trim_end_matches("update=early").trim_end_matches(['?', '&']) {
        "/tdx/certification/v4/tcb?fmspc=b0c06f000000" => document("tcbInfo", "tcb_info", "TCB-Info-Issuer-Chain"),
        "/tdx/certification/v4/qe/identity" => {
            document("enclaveIdentity", "qe_identity", "SGX-Enclave-Identity-Issuer-Chain")
        }
        "/sgx/certification/v4/pckcrl?ca=platform&encoding=der" => {
            Answer::ok(hex::decode(text("pck_crl", "")).unwrap()).with("SGX-PCK-CRL-Issuer-Chain", chain("pck_crl"))
        }
        // A PCCS serves this one in hex.
        "/sgx/certification/v4/rootcacrl" => Answer::ok(text("root_ca_crl", "")),
        _ => Answer::status(404),
    }
}
