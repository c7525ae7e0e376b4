//! The HTTP proxy that some networks put between a host and the internet.

use std::io;
use std::net::IpAddr;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use cloister_protocol::link::Undialled;
use hyper::Uri;
use ipnet::IpNet;
use percent_encoding::percent_decode_str;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

const MAX_ANSWER: usize = 16 << 10;
/// Among the exceptions, this sends loopback through the proxy too. The spelling is Chromium's.
const NOT_LOOPBACK: &str = "<-loopback>";

/// It has no `Debug`, since it may hold a password.
#[derive(Clone)]
pub struct Proxy {
    host: String,
    port: u16,
    /// A whole header line, or nothing.
    authorization: String,
    exceptions: Vec<String>,
}

/// Neither repeats the URL, which may hold a password.
#[derive(Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum InvalidProxy {
    #[error("only an http:// proxy is supported; what passes through it is still encrypted")]
    Scheme,
    #[error("write http://HOST:PORT, or http://USER:PASSWORD@HOST:PORT")]
    Form,
}

impl Proxy {
    /// `exceptions` go direct, and are written as in `NO_PROXY`.
    pub fn new(url: &str, exceptions: &str) -> Result<Self, InvalidProxy> {
        let (scheme, rest) = url.trim().split_once("://").unwrap_or(("http", url.trim()));
        if !scheme.eq_ignore_ascii_case("http") {
            return Err(InvalidProxy::Scheme);
        }
        let (credentials, address) = rest.rsplit_once('@').unwrap_or(("", rest));
        let uri = format!("http://{address}").parse::<Uri>().ok().filter(|uri| uri.path() == "/");
        let authority = uri.as_ref().and_then(Uri::authority).ok_or(InvalidProxy::Form)?;
        let host = authority.host();
        let port = if authority == host { Some(80) } else { authority.port_u16() };
        let port = port.filter(|_| !host.is_empty()).ok_or(InvalidProxy::Form)?;

        let mut authorization = String::new();
        if !credentials.is_empty() {
            let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
            let pair: Vec<_> = percent_decode_str(&format!("{user}:{password}")).collect();
            authorization = format!("Proxy-Authorization: Basic {}\r\n", STANDARD.encode(pair));
        }
        let exceptions = exceptions.split([',', ';', ' ', '\t', '\r', '\n']).filter(|entry| !entry.is_empty());
        let exceptions = exceptions.map(str::to_ascii_lowercase).collect();
        Ok(Self { host: unbracketed(host).to_owned(), port, authorization, exceptions })
    }

    /// Whether connections to this name, or to this address, go through it.
    pub(super) fn carries(&self, host: &str, port: u16) -> bool {
        let host = host.trim_end_matches('.').to_ascii_lowercase();
        let ip = host.parse::<IpAddr>().ok().map(|ip| ip.to_canonical());
        let is_loopback = ip.map_or_else(|| is_within(&host, "localhost"), |ip| ip.is_loopback());
        if is_loopback && !self.exceptions.iter().any(|entry| entry == NOT_LOOPBACK) {
            return false;
        }
        let covers = |entry: &str| match (ip, unbracketed(entry)) {
            (_, "*") => true,
            (Some(ip), entry) => entry.parse() == Ok(ip) || entry.parse().is_ok_and(|range: IpNet| range.contains(&ip)),
            (None, entry) => is_within(&host, entry.trim_start_matches('*').trim_matches('.')),
        };
        let suffix = format!(":{port}");
        !self.exceptions.iter().any(|entry| covers(entry) || entry.strip_suffix(&suffix).is_some_and(covers))
    }

    pub(super) async fn tunnel(&self, host: &str, port: u16) -> Result<TcpStream, Undialled> {
        if !host.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(Undialled::Unresolved);
        }
        let target = if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
        let request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{}\r\n", self.authorization);
        let asked = async {
            let mut connection = TcpStream::connect((self.host.as_str(), self.port)).await?;
            connection.write_all(request.as_bytes()).await?;
            io::Result::Ok((read_status(&mut connection).await?, connection))
        };
        match asked.await {
            Ok((200..300, connection)) => Ok(connection),
            Ok((407, _)) => Err(Undialled::ProxyWantsPassword),
            Ok((status, _)) => Err(Undialled::ProxyAnswered(status)),
            Err(_) => Err(Undialled::ProxyUnusable),
        }
    }
}

/// A byte at a time, since what follows the answer is the party's.
async fn read_status(connection: &mut TcpStream) -> io::Result<u16> {
    let (mut answer, not_http) = (Vec::new(), || io::Error::other("its answer is not HTTP"));
    while !answer.ends_with(b"\n\r\n") && !answer.ends_with(b"\n\n") {
        answer.push(connection.read_u8().await?);
        if answer.len() > MAX_ANSWER || !answer.iter().zip(b"HTTP/1.").all(|(got, expected)| got == expected) {
            return Err(not_http());
        }
    }
    let status = String::from_utf8_lossy(&answer).split_ascii_whitespace().nth(1).and_then(|code| code.parse().ok());
    status.ok_or_else(not_http)
}

fn is_within(host: &str, domain: &str) -> bool {
    host.strip_suffix(domain).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

fn unbracketed(host: &str) -> &str {
    host.trim_matches(['[', ']'])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_is_read_as_people_write_it() {
        let read = |url| Proxy::new(url, "").map(|proxy| (proxy.host, proxy.port, proxy.authorization));
        assert_eq!(read(" proxy.test:3128\r"), Ok(("proxy.test".into(), 3128, String::new())));
        assert_eq!(read("HTTP://[::1]/"), Ok(("::1".into(), 80, String::new())));
        let line = format!("Proxy-Authorization: Basic {}\r\n", STANDARD.encode("a\\b:c@d/@"));
        assert_eq!(read("http://a%5Cb:c@d/%40@proxy.test:1"), Ok(("proxy.test".into(), 1, line)));
        assert_eq!(read("socks5://proxy.test:1"), Err(InvalidProxy::Scheme));
        for url in ["http://", "http://:1", "proxy.test:65536", "http://user:password", "proxy.test/a.pac", "a b"] {
            assert_eq!(read(url), Err(InvalidProxy::Form), "{url}");
        }
    }

    /// Only judges: nothing is dialled.
    #[test]
    fn exceptions_and_loopback_go_direct() {
        let carries = |exceptions, host| Proxy::new("proxy.test", exceptions).unwrap().carries(host, 443);
        let listed = "A.test, .b.test,*.c.test,d.test:443,e.test:80,10.1.0.0/16,192.0.2.1,[fd00::1]:443,fd00::2";
        for host in
            ["a.test", "x.A.test.", "b.test", "x.c.test", "d.test", "10.1.2.3", "192.0.2.1", "fd00::1", "fd00::2"]
        {
            assert!(!carries(listed, host) && carries("", host) && !carries("*", host), "{host}");
        }
        for host in ["xa.test", "a.test.x", "e.test", "10.2.0.1", "192.0.2.11", "notlocalhost"] {
            assert!(carries(listed, host), "{host}");
        }
        for host in ["localhost", "a.localhost", "127.0.0.2", "::1", "::ffff:127.0.0.1"] {
            assert!(!carries("", host) && carries(NOT_LOOPBACK, host), "{host}");
        }
    }
}
