//! Finding the agents that a host lists, as ANP has it.

use std::collections::HashSet;
use std::time::Duration;

use cloister_protocol::anp::description::Description;
use cloister_protocol::anp::discovery::{PATH, Page};
use cloister_verifier::read_at_most;
use reqwest::{Certificate, Client, StatusCode, Url, header, redirect};

use crate::error::root_cause;

const MAX_PAGES: usize = 16;
const MAX_AGENTS: usize = 256;
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum DiscoveryError {
    #[error("{0:?} is not a URL to look for agents at; write it as https://host")]
    Url(String),
    #[error("the CA is not PEM certificates; convert the file to PEM")]
    Authority,
    #[error("cannot fetch {url}: {cause}; check the URL, and the CA if the host has its own")]
    Unreachable { url: String, cause: String },
    #[error("{url} answered {status}; check that the host lists its agents there, since no redirect is followed")]
    Status { url: String, status: StatusCode },
    #[error("{0} is over 1 MiB, which is too large for a list or a description")]
    TooLarge(String),
    #[error("{0} is neither a list of agents nor an agent's description; check the URL")]
    Malformed(String),
    #[error("the host lists over {MAX_AGENTS} agents or {MAX_PAGES} pages; give the URL of one agent's description")]
    TooMany,
}

/// The agents listed at `url`, which is an origin, a page of a list, or one agent's description.
///
/// `ca` is PEM certificates to trust in place of the system's. Links to other origins are passed over, so that a host
/// cannot aim this machine at another. Each description's `url` is where it was found; the rest is the host's word.
pub async fn discover(url: &str, ca: Option<&[u8]>) -> Result<Vec<Description>, DiscoveryError> {
    let start = Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let mut start = start.ok_or_else(|| DiscoveryError::Url(url.to_owned()))?;
    if start.path() == "/" {
        start.set_path(PATH);
    }
    let client = client(&start, ca)?;

    let (mut pages, mut links, mut next) = (HashSet::new(), Vec::new(), Some(start));
    while let Some(url) = next.filter(|url| pages.insert(url.clone())) {
        let body = fetch(&client, &url).await?;
        let page = match Page::parse(&body) {
            Some(page) => page,
            None if pages.len() == 1 => return Ok(vec![describe(&url, &body)?]),
            None => return Err(DiscoveryError::Malformed(url.into())),
        };
        let resolve = |link: &String| url.join(link).ok().filter(|target| target.origin() == url.origin());
        for link in page.description_urls.iter().filter_map(resolve) {
            if links.len() <= MAX_AGENTS && !links.contains(&link) {
                links.push(link);
            }
        }
        next = page.next.as_ref().and_then(resolve);
        if links.len() > MAX_AGENTS || (next.is_some() && pages.len() == MAX_PAGES) {
            return Err(DiscoveryError::TooMany);
        }
    }

    let mut found = Vec::new();
    for link in links {
        found.push(describe(&link, &fetch(&client, &link).await?)?);
    }
    Ok(found)
}

fn client(url: &Url, ca: Option<&[u8]>) -> Result<Client, DiscoveryError> {
    let builder = Client::builder().redirect(redirect::Policy::none()).timeout(PATIENCE);
    let builder = match ca.map(Certificate::from_pem_bundle) {
        Some(Ok(roots)) if !roots.is_empty() => builder.tls_certs_only(roots),
        Some(_) => return Err(DiscoveryError::Authority),
        None => builder,
    };
    let is_local = matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]"));
    if is_local { builder.no_proxy() } else { builder }.build().map_err(|cause| unreachable(url, &cause))
}

async fn fetch(client: &Client, url: &Url) -> Result<Vec<u8>, DiscoveryError> {
    let request = client.get(url.clone()).header(header::ACCEPT, "application/json, application/ld+json");
    let response = request.send().await.map_err(|cause| unreachable(url, &cause))?;
    if response.status() != StatusCode::OK {
        return Err(DiscoveryError::Status { url: url.to_string(), status: response.status() });
    }
    let body = read_at_most(response, Description::MAX_LENGTH).await.map_err(|cause| unreachable(url, &cause))?;
    body.ok_or_else(|| DiscoveryError::TooLarge(url.to_string()))
}

fn describe(url: &Url, body: &[u8]) -> Result<Description, DiscoveryError> {
    let description = Description::parse(body).ok_or_else(|| DiscoveryError::Malformed(url.to_string()))?;
    Ok(Description { url: Some(url.to_string()), ..description })
}

fn unreachable(url: &Url, error: &dyn std::error::Error) -> DiscoveryError {
    DiscoveryError::Unreachable { url: url.to_string(), cause: root_cause(error) }
}
