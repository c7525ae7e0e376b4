//! Secrets stay here. The agent holds a random handle, which is swapped for the value on the way out.

use std::collections::BTreeMap;

use cloister_policies::{Party, SecretName};
use cloister_protocol::verifier::Secret;
use http::{HeaderMap, HeaderName, HeaderValue};
use zeroize::Zeroizing;

pub struct Secrets(Vec<Held>);

struct Held {
    name: SecretName,
    handle: String,
    value: Secret,
}

impl Secrets {
    pub fn new(released: BTreeMap<SecretName, Secret>) -> Self {
        let handle = || format!("cloister-handle-{}", hex::encode(cloister_identity::random::<16>()));
        Self(released.into_iter().map(|(name, value)| Held { name, handle: handle(), value }).collect())
    }

    pub fn variables(&self) -> impl Iterator<Item = (String, String)> {
        self.0.iter().map(|held| (held.name.to_string(), held.handle.clone()))
    }

    pub fn any_misplaced(&self, headers: &HeaderMap, party: &Party) -> bool {
        headers
            .iter()
            .any(|(name, value)| self.0.iter().any(|held| held.find(value).is_some() && !held.goes_in(name, party)))
    }

    pub fn fill_in(&self, headers: &mut HeaderMap, party: &Party) {
        for (name, value) in headers.iter_mut() {
            for held in self.0.iter().filter(|held| held.goes_in(name, party)) {
                let Some(at) = held.find(value) else { continue };
                let (before, after) = (&value.as_bytes()[..at], &value.as_bytes()[at + held.handle.len()..]);
                let filled = Zeroizing::new([before, held.value.expose().as_bytes(), after].concat());
                *value = HeaderValue::from_bytes(&filled).expect("a secret has no control characters");
            }
        }
    }
}

impl Held {
    fn find(&self, value: &HeaderValue) -> Option<usize> {
        value.as_bytes().windows(self.handle.len()).position(|window| window == self.handle.as_bytes())
    }

    fn goes_in(&self, header: &HeaderName, party: &Party) -> bool {
        party.secrets.get(&self.name).is_some_and(|allowed| header == allowed.as_str())
    }
}
