//! Which keys and images were good at each point of a log.

use std::collections::{HashMap, HashSet};

use cloister_attestation::Measurement;
use cloister_identity::Did;

use super::Fault;

#[derive(Default)]
pub struct Standing {
    /// Whether each key that was ever enrolled may still claim.
    keys: HashMap<Did, bool>,
    revoked_keys: HashSet<Did>,
    revoked_images: Vec<Measurement>,
    /// For each sandbox, the key that claimed it and what it reported.
    runs: HashMap<Did, (Did, Measurement)>,
}

impl Standing {
    pub fn enrol(&mut self, key: Did) -> Result<(), Fault> {
        if *self.keys.entry(key).or_insert(true) { Ok(()) } else { Err(Fault::Revoked) }
    }

    pub fn retire(&mut self, key: Did) {
        self.keys.insert(key, false);
    }

    pub fn revoke_key(&mut self, key: Did) {
        self.retire(key);
        self.revoked_keys.insert(key);
    }

    pub fn revoke_image(&mut self, measurement: Measurement) {
        self.revoked_images.push(measurement);
    }

    pub fn claim(&mut self, sandbox: Did, key: Did, reported: Measurement) -> Result<(), Fault> {
        self.runs.insert(sandbox, (key, reported));
        match self.keys.get(&key) {
            None => Err(Fault::Claim("a claim was signed by a key that the owner had not enrolled".into())),
            Some(true) if !self.has_revoked(&sandbox) => Ok(()),
            Some(_) => Err(Fault::Revoked),
        }
    }

    /// Whether this run's key or image has been revoked.
    pub fn has_revoked(&self, sandbox: &Did) -> bool {
        self.runs.get(sandbox).is_some_and(|(key, reported)| {
            self.revoked_keys.contains(key) || self.revoked_images.iter().any(|image| image.admits(reported))
        })
    }
}
