//! Fetching DID documents and status lists.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cloister_identity::{Document, InvalidDocument, WebDid};
use cloister_verifier::read_at_most;
use reqwest::{Certificate, Client, StatusCode, Url, header, redirect};

use crate::files::shown;
use crate::interrupt::runtime;
use crate::owner::read_pem;

/// For the whole of a request, so that a server cannot hold us by trickling.
const PATIENCE: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
pub struct Web {
    /// Accept web servers' certificates from these PEM authorities, in place of the system's
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
}

impl Web {
    /// The outer error is a failure to get the document, and the inner one a refusal of it.
    pub fn resolve(&self, did: &str) -> Result<Result<Document, InvalidDocument>> {
        ensure!(!did.contains('#'), "{did:?} names a key; give the DID alone, up to the #");
        if did.starts_with("did:key:") {
            return Document::of_key(did).map(Ok).with_context(|| format!("cannot resolve {did:?}"));
        }
        let did: WebDid = did.parse().with_context(|| format!("{did:?} is not a did:key, did:web or did:wba"))?;
        Ok(Document::verify(&did, &self.get(&did.document_url(), Document::MAX_LENGTH)?))
    }

    pub fn get(&self, url: &str, limit: usize) -> Result<Vec<u8>> {
        let client = self.client()?;
        let fetch = async {
            let response = client.get(url).header(header::ACCEPT, "application/json, */*").send().await?;
            let status = response.status();
            ensure!(!status.is_redirection(), "the server redirects, and only that very address is trusted");
            ensure!(status == StatusCode::OK, "the server answered {status}");
            read_at_most(response, limit)
                .await?
                .with_context(|| format!("the answer is over the limit of {limit} bytes"))
        };
        runtime()?.block_on(fetch).with_context(|| format!("cannot fetch {url}"))
    }

    fn client(&self) -> Result<Client> {
        let mut builder = Client::builder().https_only(true).redirect(redirect::Policy::none()).timeout(PATIENCE);
        if let Some(path) = &self.ca {
            let roots = Certificate::from_pem_bundle(&read_pem(path)?).ok().filter(|roots| !roots.is_empty());
            builder = builder.tls_certs_only(roots.with_context(|| format!("{} holds no certificate", shown(path)))?);
        }
        Ok(builder.build()?)
    }
}

/// In its normal form, so that two spellings name one list.
pub fn https_url(text: &str) -> Result<String, &'static str> {
    let url = Url::parse(text).ok().filter(|url| url.scheme() == "https" && url.fragment().is_none());
    url.map(String::from).ok_or("write an https:// address without a #, such as https://example.com/status.json")
}
