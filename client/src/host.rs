//! The client of a host's API.

use std::time::Duration;

use cloister_protocol::host_api::{
    CHANNEL_PROTOCOL, Created, Ended, Launch, POOLS, Pool, Problem, SANDBOXES, SNAPSHOTS, Sandbox, Save, Snapshot,
    Start,
};
use cloister_verifier::read_at_most;
use reqwest::{Client, Method, RequestBuilder, Response, StatusCode, Upgraded, Url, header, redirect};
use serde::de::DeserializeOwned;

use crate::Error;
use crate::error::printable;

const CONNECT_PATIENCE: Duration = Duration::from_secs(10);
/// Room for a list of several thousand sandboxes.
const MAX_ANSWER: usize = 4 << 20;
const MAX_RETRY_AFTER: Duration = Duration::from_secs(3600);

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

    /// Starts a sandbox in the quickest way, and gives the host's name for it.
    pub async fn launch(&self, launch: &Launch) -> Result<String, Error> {
        Ok(self.create(launch, Start::Quickest).await?.id)
    }

    pub async fn create(&self, launch: &Launch, start: Start) -> Result<Created, Error> {
        let mut url = self.url(SANDBOXES, &[]);
        url.set_query(Some(&format!("start={start}")));
        let created: Created = self.call(self.request(Method::POST, url).json(launch), StatusCode::CREATED).await?;
        Ok(Created { id: printable(&created.id), ..created })
    }

    /// Starts a copy of a snapshot, and gives the host's name for it. The copy is awake, with a key of its own.
    pub async fn restore(&self, snapshot: &str) -> Result<String, Error> {
        let request = self.request(Method::POST, self.url(SNAPSHOTS, &[snapshot, "sandboxes"]));
        Ok(printable(&self.call::<Created>(request, StatusCode::CREATED).await?.id))
    }

    /// A channel: bytes to and from whatever the host says is that sandbox.
    pub async fn connect(&self, id: &str) -> Result<Upgraded, Error> {
        let request = self.request(Method::GET, self.url(SANDBOXES, &[id, "channel"]));
        let request = request.header(header::CONNECTION, "upgrade").header(header::UPGRADE, CHANNEL_PROTOCOL);
        let response = self.send(request, StatusCode::SWITCHING_PROTOCOLS).await?;
        response.upgrade().await.map_err(|error| unreachable(&self.url, &error))
    }

    /// Stops the sandbox's CPUs. Its channels stay connected, and the guest is not told.
    pub async fn pause(&self, id: &str) -> Result<(), Error> {
        let request = self.request(Method::POST, self.url(SANDBOXES, &[id, "pause"]));
        self.send(request, StatusCode::NO_CONTENT).await.map(drop)
    }

    /// Starts a paused sandbox's CPUs again, or wakes a dormant one.
    pub async fn resume(&self, id: &str) -> Result<(), Error> {
        let request = self.request(Method::POST, self.url(SANDBOXES, &[id, "resume"]));
        self.send(request, StatusCode::NO_CONTENT).await.map(drop)
    }

    /// Waits for the guest to go dormant, saves it and ends it. A claimed guest goes dormant only on its owner's order.
    pub async fn snapshot(&self, id: &str) -> Result<Snapshot, Error> {
        let save = Save { sandbox: id.to_owned(), wait_seconds: None };
        let request = self.request(Method::POST, self.url(SNAPSHOTS, &[])).json(&save);
        self.call(request, StatusCode::CREATED).await.map(printable_snapshot)
    }

    pub async fn snapshots(&self) -> Result<Vec<Snapshot>, Error> {
        let all: Vec<_> = self.call(self.request(Method::GET, self.url(SNAPSHOTS, &[])), StatusCode::OK).await?;
        Ok(all.into_iter().map(printable_snapshot).collect())
    }

    /// Its copies go on running.
    pub async fn remove_snapshot(&self, snapshot: &str) -> Result<(), Error> {
        let request = self.request(Method::DELETE, self.url(SNAPSHOTS, &[snapshot]));
        self.send(request, StatusCode::NO_CONTENT).await.map(drop)
    }

    pub async fn inspect(&self, id: &str) -> Result<Sandbox, Error> {
        self.call(self.request(Method::GET, self.url(SANDBOXES, &[id])), StatusCode::OK).await.map(printable_sandbox)
    }

    /// This tenant's sandboxes that have not ended, oldest first.
    pub async fn list(&self) -> Result<Vec<Sandbox>, Error> {
        let all: Vec<_> = self.call(self.request(Method::GET, self.url(SANDBOXES, &[])), StatusCode::OK).await?;
        Ok(all.into_iter().map(printable_sandbox).collect())
    }

    /// For the host's operator.
    pub async fn pools(&self) -> Result<Vec<Pool>, Error> {
        let all: Vec<Pool> = self.call(self.request(Method::GET, self.url(POOLS, &[])), StatusCode::OK).await?;
        Ok(all.into_iter().map(|pool| Pool { launch: printable_launch(pool.launch), ..pool }).collect())
    }

    /// Ends a sandbox, and gives the host's account of how it ended.
    pub async fn destroy(&self, id: &str) -> Result<String, Error> {
        let request = self.request(Method::DELETE, self.url(SANDBOXES, &[id]));
        Ok(printable(&self.call::<Ended>(request, StatusCode::OK).await?.how))
    }

    fn url(&self, collection: &str, segments: &[&str]) -> Url {
        let mut url = self.url.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(collection.split('/').skip(1)).extend(segments);
        }
        url
    }

    fn request(&self, method: Method, url: Url) -> RequestBuilder {
        self.http.request(method, url).bearer_auth(&self.token)
    }

    async fn call<T: DeserializeOwned>(&self, request: RequestBuilder, expected: StatusCode) -> Result<T, Error> {
        self.read(self.send(request, expected).await?).await
    }

    async fn send(&self, request: RequestBuilder, expected: StatusCode) -> Result<Response, Error> {
        let response = request.send().await.map_err(|error| unreachable(&self.url, &error))?;
        if response.status() == expected {
            return Ok(response);
        }
        let seconds = response.headers().get(header::RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
        let retry_after = seconds.map(|seconds| Duration::from_secs(seconds).min(MAX_RETRY_AFTER));
        let Problem { code, message } = self.read(response).await?;
        Err(Error::HostRefused { code, message: printable(&message), retry_after })
    }

    async fn read<T: DeserializeOwned>(&self, response: Response) -> Result<T, Error> {
        let status = response.status();
        let body = read_at_most(response, MAX_ANSWER).await.map_err(|error| unreachable(&self.url, &error))?;
        body.and_then(|body| serde_json::from_slice(&body).ok()).ok_or_else(|| Error::HostUnreachable {
            url: self.url.to_string(),
            cause: format!("its answer ({status}) is not a Cloister host's"),
        })
    }
}

fn printable_sandbox(sandbox: Sandbox) -> Sandbox {
    Sandbox { id: printable(&sandbox.id), launch: printable_launch(sandbox.launch), ..sandbox }
}

fn printable_snapshot(snapshot: Snapshot) -> Snapshot {
    Snapshot { id: printable(&snapshot.id), launch: printable_launch(snapshot.launch), ..snapshot }
}

fn printable_launch(mut launch: Launch) -> Launch {
    let texts = [&mut launch.image, &mut launch.tee].into_iter().chain(&mut launch.firmware).chain(&mut launch.gpus);
    texts.for_each(|text| *text = printable(text));
    launch
}

fn unreachable(url: &Url, error: &dyn std::error::Error) -> Error {
    Error::HostUnreachable { url: url.to_string(), cause: crate::error::root_cause(error) }
}
