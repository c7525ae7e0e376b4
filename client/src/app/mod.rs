//! An HTTP application under one address, whatever becomes of its sandboxes.
//!
//! Each [`Deployment`] has replicas, which are started again when they end. A new one takes the new conversations once
//! it serves, and the old one keeps its own for a while, so an update fails no request.

mod front;
mod replica;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use cloister_protocol::owner::{Call, SUBJECT};
use tokio::sync::watch;
use tokio::task::JoinSet;

pub use self::front::Front;
use self::replica::{Replica, Seat};
use crate::lock;
use crate::{Error, Job, Owner, Placement};

/// Stands for the subject until a caller names one.
const NOBODY: &str = "nobody";

/// Clones share it.
#[derive(Clone)]
pub struct App(Arc<Shared>);

/// One version, and where it runs.
pub struct Deployment {
    job: Job,
    placement: Placement,
    /// Such as a host that was started for it.
    _belongings: Box<dyn Send + Sync>,
}

/// What the application's operator is told.
pub trait Log: Send + Sync {
    /// What the application printed, as far as `operator` may have it.
    fn output(&self, bytes: &[u8]);
    fn notice(&self, words: &str);
}

struct Shared {
    owner: Owner,
    log: Box<dyn Log>,
    replicas: usize,
    /// How long an old deployment keeps its conversations.
    drain: Duration,
    /// The number of the deployment that takes new conversations.
    current: watch::Sender<u64>,
    serving: watch::Sender<Vec<Arc<Replica>>>,
    /// So that a conversation's first two requests go to one replica.
    choosing: Mutex<()>,
    /// Held while a deployment starts.
    keepers: tokio::sync::Mutex<(u64, JoinSet<()>)>,
}

impl Deployment {
    /// Its job's `{task.subject}` is what each caller names.
    pub fn new(mut job: Job, placement: Placement, belongings: impl Send + Sync + 'static) -> Result<Self, Error> {
        Self::prepare(&mut job);
        job.check().map(|()| Self { job, placement, _belongings: Box::new(belongings) })
    }

    /// For a job that is checked before it is placed.
    pub fn prepare(job: &mut Job) {
        (job.serves, job.takes_calls) = (true, true);
        job.parameters.entry(SUBJECT.parse().expect("it is a word")).or_insert(NOBODY.into());
    }
}

impl App {
    pub fn new(owner: Owner, log: impl Log + 'static, replicas: usize, drain: Duration) -> Self {
        let (current, serving, choosing, keepers) = Default::default();
        Self(Arc::new(Shared {
            owner,
            log: Box::new(log),
            replicas: replicas.max(1),
            drain,
            current,
            serving,
            choosing,
            keepers,
        }))
    }

    /// Returns once all of its replicas serve, and it takes the new conversations. If one fails, nothing changes.
    pub async fn deploy(&self, deployment: Arc<Deployment>) -> Result<(), Error> {
        self.0.owner.check(&deployment.job).await?;
        let (last, keepers) = &mut *self.0.keepers.lock().await;
        while keepers.try_join_next().is_some() {}
        *last += 1;
        let (wanted, mut starts) = (watch::Sender::new(true), Vec::new());
        for _ in 0..self.0.replicas {
            let (started, start) = tokio::sync::oneshot::channel();
            keepers.spawn(self.0.clone().keep_replica(deployment.clone(), *last, wanted.subscribe(), started));
            starts.push(start);
        }
        for start in starts {
            start.await.unwrap_or(Err(Error::Interrupted)).inspect_err(|_| _ = wanted.send(false))?;
        }
        self.0.current.send_replace(*last);
        self.0.serving.send_modify(|_| {});
        Ok(())
    }

    /// Lets the requests under way finish, and returns once every log is sealed.
    pub async fn close(&self) {
        self.0.current.send_replace(u64::MAX);
        while self.0.keepers.lock().await.1.join_next().await.is_some() {}
    }

    /// At the replica that has this conversation or, for a new one, at the one with fewest. It waits while there is none.
    async fn seat(&self, call: &Call) -> Option<Seat> {
        let (key, mut changes) = ((call.subject.clone(), call.conversation.clone()), self.0.serving.subscribe());
        loop {
            {
                let (serving, _choosing) = (changes.borrow_and_update(), lock(&self.0.choosing));
                let current = serving.iter().filter(|replica| replica.deployment == *self.0.current.borrow());
                let own = serving.iter().find(|replica| replica.has(&key));
                if let Some(replica) = own.or_else(|| current.min_by_key(|replica| replica.load())) {
                    return Some(replica.seat(key));
                }
            }
            changes.changed().await.ok()?;
        }
    }
}
