//! Tells an owner's URL that a request waits. Nothing depends on whether that works.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::hmac;
use cloister_attestation::Timestamp;
use cloister_identity::Digest;
use reqwest::{Url, header, redirect};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use crate::verifier::now;
use crate::{Error, Verifier};

const PATIENCE: Duration = Duration::from_secs(10);
const MAX_URL: usize = 2000;
const SIGNATURE_HEADER: &str = "cloister-signature";

/// Whether a webhook may go to this address, which the host of its URL resolved to.
pub type Reach = Arc<dyn Fn(&str, SocketAddr) -> bool + Send + Sync>;

#[derive(Serialize, Deserialize)]
pub struct Webhook {
    pub url: String,
    pub key: String,
}

/// A URL, and those of its addresses that are within reach.
pub struct Target {
    url: Url,
    addresses: Vec<SocketAddr>,
}

impl Verifier {
    pub(crate) fn notify(&self, owner: &str, question: Digest, expires: Timestamp) {
        let (verifier, owner) = (self.clone(), owner.to_owned());
        tokio::spawn(timeout(PATIENCE, async move {
            let Webhook { url, key } = verifier.store.webhook(owner).await.ok()??;
            let notice = serde_json::json!({ "id": question, "expires": expires }).to_string();
            Target::find(&url, &verifier.webhook_reach).await.ok()?.post(notice, &key).await.ok()
        }));
    }
}

impl Target {
    pub async fn find(text: &str, reach: &Reach) -> Result<Self, Error> {
        let unusable = || Error::bad_request("a webhook is an https:// URL, or an http:// one on loopback");
        let url = Url::parse(text).ok().filter(|url| text.len() <= MAX_URL && matches!(url.scheme(), "http" | "https"));
        let url = url.ok_or_else(unusable)?;
        let (host, port) = url.host_str().zip(url.port_or_known_default()).ok_or_else(unusable)?;
        let host = host.trim_matches(['[', ']']);
        let is_plain = url.scheme() == "http";
        if is_plain && !host.parse().map_or(host == "localhost", |ip: std::net::IpAddr| ip.is_loopback()) {
            return Err(unusable());
        }
        // One message for both, so that an owner cannot learn which of the operator's private names exist.
        let resolved = timeout(PATIENCE, tokio::net::lookup_host((host, port))).await.into_iter().flatten().flatten();
        let addresses: Vec<_> =
            resolved.filter(|it| reach(host, *it) && (!is_plain || it.ip().is_loopback())).collect();
        if addresses.is_empty() {
            return Err(Error::bad_request(
                "the webhook's host has no public address; the verifier's operator can add a private one with --allow-webhook",
            ));
        }
        Ok(Self { url, addresses })
    }

    /// It connects to the very addresses that were judged, so that a name cannot change its answer in between.
    async fn post(self, notice: String, key: &str) -> reqwest::Result<()> {
        let time = now().unix();
        let code =
            hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key.as_bytes()), format!("{time}.{notice}").as_bytes());
        let client = reqwest::Client::builder().no_proxy().redirect(redirect::Policy::none());
        let client = if self.url.scheme() == "http" { client.tls_certs_only([]) } else { client };
        let client = client.resolve_to_addrs(self.url.host_str().unwrap_or_default(), &self.addresses).build()?;
        let request = client.post(self.url).header(header::CONTENT_TYPE, "application/json");
        request
            .header(SIGNATURE_HEADER, format!("t={time},v1={}", hex::encode(code)))
            .body(notice)
            .send()
            .await
            .map(drop)
    }
}
