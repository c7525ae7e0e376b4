//! Small tools for the supervisor's tasks, which all run on one thread.

use std::sync::{Mutex, MutexGuard, PoisonError};

use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinSet};

pub struct AbortOnDrop(pub AbortHandle);

/// Work that outlives the request that began it. A run ends when this has.
#[derive(Default)]
pub struct Background {
    tasks: Mutex<JoinSet<()>>,
    /// Each task holds a receiver.
    alive: watch::Sender<()>,
}

/// A panic ends the supervisor, so no lock is ever left poisoned.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl AbortOnDrop {
    pub fn spawn(task: impl Future<Output: Send> + Send + 'static) -> Self {
        Self(tokio::spawn(task).abort_handle())
    }
}

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Background {
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let (alive, mut tasks) = (self.alive.subscribe(), lock(&self.tasks));
        while tasks.try_join_next().is_some() {}
        tasks.spawn(async move {
            task.await;
            drop(alive);
        });
    }

    pub async fn finished(&self) {
        self.alive.closed().await;
    }

    pub async fn stop(&self) {
        lock(&self.tasks).abort_all();
        self.finished().await;
    }
}
