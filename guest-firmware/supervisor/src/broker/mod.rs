//! Secrets stay here. The agent holds a random handle, which is swapped for the value on the way out.

mod oauth;
mod scan;
mod sigv4;
mod svid;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use cloister_policies::{Credential, Party, PartyName, Policy, SecretName};
use cloister_protocol::verifier::Secret;
use http::request::Parts;
use http::{HeaderName, HeaderValue, header};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use time::OffsetDateTime;
use zeroize::Zeroizing;

use self::oauth::Tokens;
use self::scan::Needles;
pub use self::scan::{Echoed, Scanner};
use crate::dial::Dialer;
use crate::flow::Journal;
use crate::tasks::{AbortOnDrop, lock};

/// All but the characters that a URL never needs to escape.
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
/// With one of these, an agent could put the owner's data in an account of someone else's.
const CREDENTIAL_HEADERS: [&str; 6] =
    ["authorization", "api-key", "cookie", "private-token", "x-api-key", "x-goog-api-key"];
const ACCOUNT_HEADERS: [&str; 2] = ["openai-organization", "openai-project"];
/// After a token or a certificate could not be had.
const RETRY: Duration = Duration::from_secs(10);

pub struct Broker {
    handles: BTreeMap<SecretName, String>,
    values: Mutex<BTreeMap<SecretName, Secret>>,
    needles: Mutex<Arc<Needles>>,
    tokens: Tokens,
}

/// A handle was aimed at a party or a header that it is not for.
pub struct Misplaced;

impl Broker {
    /// `earlier` are the handles of the sandbox that this one goes on from.
    pub fn new(released: BTreeMap<SecretName, Secret>, earlier: &BTreeMap<SecretName, String>) -> Arc<Self> {
        let handle = || format!("cloister-handle-{}", hex::encode(cloister_identity::random::<16>()));
        let handles =
            released.keys().map(|name| (name.clone(), earlier.get(name).cloned().unwrap_or_else(handle))).collect();
        let broker = Self { handles, values: Mutex::default(), needles: Mutex::default(), tokens: Tokens::default() };
        broker.rotate(released);
        Arc::new(broker)
    }

    /// The handles stay as they are, and the old values are still looked for in replies.
    pub fn rotate(&self, values: BTreeMap<SecretName, Secret>) {
        values.values().for_each(|value| self.watch_for(value.expose()));
        lock(&self.values).extend(values);
    }

    /// Tokens are bought, and certificates renewed, for as long as the result is kept.
    pub fn renew_credentials(
        self: &Arc<Self>,
        policy: &Policy,
        dialer: &Arc<Dialer>,
        journal: &Arc<Journal>,
    ) -> Vec<AbortOnDrop> {
        let mut tasks = self.buy_tokens(policy, dialer, journal);
        tasks.extend(self.renew_certificates(policy, dialer, journal));
        tasks
    }

    pub fn handles(&self) -> &BTreeMap<SecretName, String> {
        &self.handles
    }

    pub fn variables(&self) -> impl Iterator<Item = (String, String)> {
        self.handles.iter().map(|(name, handle)| (name.to_string(), handle.clone()))
    }

    /// What no reply may hold.
    pub fn needles(&self) -> Arc<Needles> {
        lock(&self.needles).clone()
    }

    /// Checks where the agent put its handles, and takes out any credential of its own.
    pub fn screen(&self, head: &mut Parts, party: &Party) -> Result<(), Misplaced> {
        let is_provider = party.api.is_some() || party.takes_traces();
        let pinned = |name: &HeaderName| {
            (party.has_credentials() || is_provider) && CREDENTIAL_HEADERS.contains(&name.as_str())
                || is_provider && ACCOUNT_HEADERS.contains(&name.as_str())
                || party.secrets.values().any(|credential| credential.header() == Some(name.as_str()))
        };
        let signs = party.secrets.values().any(|credential| matches!(credential, Credential::Sigv4 { .. }));
        let mut kept = http::HeaderMap::with_capacity(head.headers.len());
        for (name, value) in &head.headers {
            let text = readable(value);
            match self.handles.iter().find(|(_, handle)| text.contains(*handle)) {
                Some((secret, handle)) => {
                    let credential =
                        party.secrets.get(secret).filter(|credential| credential.header() == Some(name.as_str()));
                    match credential.ok_or(Misplaced)? {
                        Credential::Basic(_) => {}
                        _ if value.to_str().ok().and_then(|text| text.strip_suffix(handle)).is_some_and(is_scheme) => {}
                        _ => return Err(Misplaced),
                    }
                }
                None if signs && name == header::AUTHORIZATION && sigv4::key_id(value).is_some() => {}
                None if pinned(name) => continue,
                None => {}
            }
            kept.append(name, value.clone());
        }
        head.headers = kept;
        for (secret, credential) in &party.secrets {
            if let Credential::Query(parameter) = credential {
                let own = self.handles.get(secret).map(|handle| format!("{parameter}={handle}"));
                edit_query(head, parameter, |pair| own.clone().filter(|own| own == pair)).ok_or(Misplaced)?;
            }
        }
        Ok(())
    }

    /// Whether the request's signature will cover a body that the agent has given no hash of.
    pub fn signs_body(party: &Party, head: &Parts) -> bool {
        party.secrets.values().any(|credential| matches!(credential, Credential::Sigv4 { .. }))
            && sigv4::needs_body(head)
    }

    /// The last step before a request that has been screened and permitted is sent.
    pub async fn fill_in(
        &self,
        head: &mut Parts,
        (name, party): (&PartyName, &Party),
        body: &[u8],
        now: OffsetDateTime,
    ) -> Result<(), String> {
        let mut signer = None;
        for (secret, credential) in &party.secrets {
            let Some((handle, value)) = self.handles.get(secret).zip(self.value(secret)) else { continue };
            let placed = credential.header().and_then(|header| head.headers.get_mut(header));
            let placed = placed.filter(|placed| readable(placed).contains(handle));
            let (placed, filled) = match (credential, placed) {
                (Credential::Header(_), Some(placed)) => {
                    let filled = readable(placed).replace(handle, value.expose());
                    (placed, filled)
                }
                (Credential::Basic(user), Some(placed)) => {
                    let pair = Zeroizing::new(if user.is_empty() {
                        format!("{}:", value.expose())
                    } else {
                        format!("{user}:{}", value.expose())
                    });
                    (placed, format!("Basic {}", STANDARD.encode(&*pair)))
                }
                (Credential::Oauth(_), Some(placed)) => {
                    (placed, format!("Bearer {}", self.tokens.current(name, secret).await?.expose()))
                }
                (Credential::Query(parameter), _) => {
                    edit_query(head, parameter, |_| {
                        Some(format!("{parameter}={}", utf8_percent_encode(value.expose(), RESERVED)))
                    })
                    .ok_or("the URL is too long once its secrets are in it")?;
                    continue;
                }
                (Credential::Sigv4 { region, service }, _) => {
                    signer = Some((value, region, service));
                    continue;
                }
                _ => continue,
            };
            *placed = HeaderValue::from_str(&Zeroizing::new(filled))
                .map_err(|_| format!("{secret} cannot go in a header"))?;
            placed.set_sensitive(true);
        }
        signer.map_or(Ok(()), |(key, region, service)| sigv4::sign(head, body, key.expose(), (region, service), now))
    }

    /// For the gateway to log in to a database with.
    pub fn password(&self, party: &Party) -> Option<Secret> {
        self.value(party.secrets.iter().find(|(_, credential)| **credential == Credential::Password)?.0)
    }

    fn value(&self, name: &SecretName) -> Option<Secret> {
        lock(&self.values).get(name).cloned()
    }

    fn watch_for(&self, value: &str) {
        Arc::make_mut(&mut lock(&self.needles)).add(value);
    }
}

/// A header's text, with basic authentication decoded.
fn readable(value: &HeaderValue) -> String {
    let encoded = value.as_bytes().split_at_checked(6).filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"basic "));
    let decoded = encoded.and_then(|(_, rest)| STANDARD.decode(rest).ok());
    String::from_utf8_lossy(decoded.as_deref().unwrap_or(value.as_bytes())).into_owned()
}

/// What may stand before a handle, such as `Bearer ` or `Token token=`. It has no room for a second key.
fn is_scheme(text: &str) -> bool {
    text.len() <= 24
        && (text.is_empty() || text.ends_with([' ', '=']))
        && text.bytes().all(|byte| byte.is_ascii_alphabetic() || b"-_ =".contains(&byte))
}

/// Replaces or drops each `name=value` of the query that has this name, however it is spelled.
fn edit_query(head: &mut Parts, name: &str, edit: impl Fn(&str) -> Option<String>) -> Option<()> {
    let Some(query) = head.uri.query() else { return Some(()) };
    let pairs: Vec<_> = query
        .split('&')
        .filter_map(|pair| if has_parameter(pair, name) { edit(pair) } else { Some(pair.to_owned()) })
        .collect();
    let target =
        Zeroizing::new(format!("{}{}{}", head.uri.path(), if pairs.is_empty() { "" } else { "?" }, pairs.join("&")));
    target.parse().ok().map(|uri| head.uri = uri)
}

/// Whether any server would find this parameter in the query.
pub fn has_parameter(query: &str, name: &str) -> bool {
    let mut names = query.split(['&', ';']).filter_map(|pair| pair.split('=').next());
    names.any(|own| percent_decode_str(own).decode_utf8_lossy().trim_end_matches(['[', ']']).eq_ignore_ascii_case(name))
}
