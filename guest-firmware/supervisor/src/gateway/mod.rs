//! The compartment's one way out. It looks like an HTTP proxy, but it never tunnels: every request is parsed, judged
//! and written afresh.

mod answers;
mod authority;
mod door;
mod headers;
mod secrets;
mod upstream;

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use cloister_policies::{Origin, PartyName, Tag};
use cloister_protocol::record::{Reason, Usage};
use http::request::Parts;
use http::{Method, Request, StatusCode};
use hyper::body::Incoming;

use self::answers::Answer;
use self::authority::Authority;
pub use self::secrets::Secrets;
use self::upstream::Upstreams;
use crate::clock::Clock;
use crate::compartment::{DOOR, TRUSTED_CERTIFICATES};
use crate::flow::{Denied, Destination, Flow, Permit, Refusal};
use crate::host::Host;

/// The host name under which the supervisor itself answers.
const SUPERVISOR: &str = "cloister";

/// Data that the agent gets, with its tag, only by asking for it.
pub type Vault = HashMap<String, (Tag, Bytes)>;

pub struct Gateway {
    flow: Arc<Flow>,
    authority: Authority,
    secrets: Secrets,
    upstreams: Arc<Upstreams>,
    vault: Vault,
}

impl Gateway {
    pub fn new(
        flow: Arc<Flow>,
        host: Host,
        clock: Arc<Clock>,
        secrets: Secrets,
        vault: Vault,
    ) -> io::Result<Arc<Self>> {
        let upstreams = Upstreams::new(flow.clone(), host, clock);
        Ok(Arc::new(Self { flow, authority: Authority::generate()?, secrets, upstreams, vault }))
    }

    /// The certificate that the compartment must trust.
    pub fn authority_pem(&self) -> &str {
        self.authority.pem()
    }

    /// The environment that leads stock clients here.
    pub fn variables() -> BTreeMap<String, String> {
        let proxies = ["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "http_proxy", "https_proxy", "all_proxy"];
        let roots = [
            "SSL_CERT_FILE",
            "CURL_CA_BUNDLE",
            "REQUESTS_CA_BUNDLE",
            "NODE_EXTRA_CA_CERTS",
            "GIT_SSL_CAINFO",
            "PIP_CERT",
            "AWS_CA_BUNDLE",
        ];
        let proxies = proxies.map(|name| (name.to_owned(), format!("http://{DOOR}")));
        proxies.into_iter().chain(roots.map(|name| (name.to_owned(), TRUSTED_CERTIFICATES.to_owned()))).collect()
    }

    async fn handle(&self, origin: Origin, request: Request<Incoming>) -> Answer {
        let (mut head, body) = request.into_parts();
        if origin.host() == SUPERVISOR {
            return self.read_vault(&head).await;
        }
        let awaits_continue = head.headers.contains_key(http::header::EXPECT);
        match self.admit(&origin, &mut head).await {
            Ok(permit) => self.upstreams.send(permit, head, body).await,
            Err(denied) => {
                if !awaits_continue {
                    answers::discard(body).await;
                }
                answers::denied(&denied)
            }
        }
    }

    /// The pipeline: whose address, may they have the label, log it, and only then fill in secrets.
    async fn admit(&self, origin: &Origin, head: &mut Parts) -> Result<Permit, Denied> {
        let refuse = |reason, to| self.flow.refuse(Refusal { reason, tag: None, to });
        let to_party = |name: &PartyName| Destination::Party(name.clone());
        let Some((name, party)) = self.flow.policy().route(origin, head.uri.path()) else {
            return Err(refuse(Reason::Undeclared, Destination::Undeclared(origin.clone())).await);
        };
        // A tunnel cannot be judged, and an echo would hand the agent a secret.
        if ["CONNECT", "TRACE", "TRACK"].iter().any(|method| head.method.as_str().eq_ignore_ascii_case(method)) {
            return Err(refuse(Reason::UnsupportedMethod, to_party(name)).await);
        }
        headers::rebuild_request(head, origin);
        if self.secrets.any_misplaced(&head.headers, party) {
            return Err(refuse(Reason::MisplacedSecret, to_party(name)).await);
        }
        let permit = self.flow.disclose(name, Usage { requests: 1, bytes: headers::size(head) }).await?;
        self.secrets.fill_in(&mut head.headers, party);
        Ok(permit)
    }

    async fn read_vault(&self, head: &Parts) -> Answer {
        let name = head.uri.path().strip_prefix("/vault/").map(percent_encoding::percent_decode_str);
        let Some((tag, value)) = name.and_then(|name| self.vault.get(&*name.decode_utf8_lossy())) else {
            return answers::error(
                StatusCode::NOT_FOUND,
                "no such item; ask for /vault/ and a --vault file's base name",
            );
        };
        if head.method != Method::GET {
            return answers::error(StatusCode::METHOD_NOT_ALLOWED, "the vault answers GET only");
        }
        match self.flow.raise(tag).await {
            Ok(()) => answers::bytes(StatusCode::OK, "application/octet-stream", value.clone()),
            Err(failure) => answers::denied(&Denied::Unlogged(failure)),
        }
    }
}
