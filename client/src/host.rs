//! The client of a host's API.

use std::time::Duration;

use cloister_protocol::host_api::{CHANNEL_PROTOCOL, Ended, Launch, Problem, SANDBOXES, Sandbox};
use reqwest::{Client, Method, RequestBuilder, Response, StatusCode, Upgraded, Url, header, redirect};
use serde::de::DeserializeOwned;

use crate::Error;
use crate::error::printable;

const CONNECT_PATIENCE: Duration = Duration::from_secs(10);
const MAX_ANSWER: usize = 64 << 10;

/// A machine that runs sandboxes. It is not trusted.
#[derive(Clone)]
pub struct Host {
    url: Url,
    token: String,
    http: Client,
}

impl Host {
    pub fn new(url: &str, token: &str) -> Result<Self, Error> {
        let parsed = Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = parsed.ok_or_else(|| Error::HostUrl(url.to_owned()))?;
        let mut builder =
            Client::builder().http1_only().redirect(redirect::Policy::none()).connect_timeout(CONNECT_PATIENCE);
        if url.scheme() == "http" {
            // Proxies do not carry an upgrade outside TLS, and loading roots that are never used takes time.
            builder = builder.no_proxy().tls_certs_only([]);
        }
        let http = builder.build().map_err(|error| unreachable(&url, &error))?;
        Ok(Self { url, token: token.trim().to_owned(), http })
    }

    /// Starts a sandbox, and gives the host's name for it.
    pub async fn launch(&self, launch: &Launch) -> Result<String, Error> {
        let response = self.send(self.request(Method::POST, &[]).json(launch), StatusCode::CREATED).await?;
        Ok(self.read::<Sandbox>(response).await?.id)
    }

    /// Bytes to and from whatever the host says is that sandbox.
    pub async fn connect(&self, id: &str) -> Result<Upgraded, Error> {
        let request = self.request(Method::GET, &[id, "channel"]);
        let request = request.header(header::CONNECTION, "upgrade").header(header::UPGRADE, CHANNEL_PROTOCOL);
        let response = self.send(request, StatusCode::SWITCHING_PROTOCOLS).await?;
        response.upgrade().await.map_err(|error| unreachable(&self.url, &error))
    }

    /// Ends a sandbox, and gives the host's account of how it ended.
    pub async fn destroy(&self, id: &str) -> Result<String, Error> {
        let response = self.send(self.request(Method::DELETE, &[id]), StatusCode::OK).await?;
        Ok(printable(&self.read::<Ended>(response).await?.how))
    }

    fn request(&self, method: Method, segments: &[&str]) -> RequestBuilder {
        let mut url = self.url.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(SANDBOXES.split('/').skip(1)).extend(segments);
        }
        self.http.request(method, url).bearer_auth(&self.token)
    }

    async fn send(&self, request: RequestBuilder, expected: StatusCode) -> Result<Response, Error> {
        let response = request.send().await.map_err(|error| unreachable(&self.url, &error))?;
        if response.status() == expected {
            return Ok(response);
        }
        Err(Error::HostRefused(printable(&self.read::<Problem>(response).await?.message)))
    }

    async fn read<T: DeserializeOwned>(&self, mut response: Response) -> Result<T, Error> {
        let mut body = Vec::new();
        while body.len() <= MAX_ANSWER
            && let Some(piece) = response.chunk().await.map_err(|error| unreachable(&self.url, &error))?
        {
            body.extend(piece);
        }
        serde_json::from_slice(&body).map_err(|_| Error::HostUnreachable {
            url: self.url.to_string(),
            cause: format!("its answer ({}) is not a Cloister host's", response.status()),
        })
    }
}

fn unreachable(url: &Url, error: &dyn std::error::Error) -> Error {
    let root = std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error);
    Error::HostUnreachable { url: url.to_string(), cause: printable(&root.to_string()) }
}
