//! How long a channel may last.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use crate::clock::Clock;
use crate::flow::Terms;

#[derive(Clone)]
pub struct Bond {
    /// Revoking any of these ends it.
    names: Arc<[String]>,
    revoked: watch::Receiver<BTreeSet<String>>,
    /// By both clocks: the host can stall one, and the other counts whole seconds.
    opened: (Instant, u64),
    age: Duration,
    clock: Arc<Clock>,
}

impl Bond {
    pub fn new(names: Vec<String>, terms: &Terms) -> Self {
        Self {
            names: names.into(),
            revoked: terms.journal.revoked(),
            opened: (Instant::now(), terms.clock.now().last_heard),
            age: Duration::from_secs(terms.policy.agent().channel_seconds.into()),
            clock: terms.clock.clone(),
        }
    }

    pub fn is_revoked(&self) -> bool {
        self.is_among(&self.revoked.borrow())
    }

    pub fn holds(&self) -> bool {
        self.is_within(self.age)
    }

    /// Whether to start another request on it, which then has at least half of the whole time.
    pub fn is_young(&self) -> bool {
        self.is_within(self.age / 2)
    }

    pub async fn ended(self) {
        let mut revoked = self.revoked.clone();
        let _ = tokio::time::timeout_at(self.opened.0 + self.age, revoked.wait_for(|all| self.is_among(all))).await;
    }

    fn is_within(&self, age: Duration) -> bool {
        !self.is_revoked()
            && self.opened.0.elapsed() < age
            && self.clock.now().last_heard <= self.opened.1 + age.as_secs() + 2
    }

    fn is_among(&self, revoked: &BTreeSet<String>) -> bool {
        self.names.iter().any(|name| revoked.contains(name))
    }
}
