//! The verifier's SQLite database, behind an async interface. One thread owns the connection.

mod ledger;
mod runs;
mod schema;

use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use cloister_identity::SigningKey;
use rusqlite::{Connection, Transaction, TransactionBehavior};
use tokio::sync::oneshot;

use crate::Error;

/// Several runs in one home share the file.
const LOCK_PATIENCE: Duration = Duration::from_secs(30);

type Job = Box<dyn FnOnce(&mut Connection) + Send>;

#[derive(Clone)]
pub struct Store {
    path: Arc<PathBuf>,
    /// Signs a checkpoint with every change to a log.
    key: SigningKey,
    jobs: mpsc::Sender<Job>,
}

impl Store {
    pub fn open(path: &Path, key: SigningKey) -> Result<Self, Error> {
        let mut connection = connect(path)?;
        schema::migrate(&mut connection)?;
        let (jobs, queue) = mpsc::channel::<Job>();
        std::thread::spawn(move || queue.into_iter().for_each(|job| job(&mut connection)));
        Ok(Self { path: path.to_owned().into(), key, jobs })
    }

    /// Runs `work` in a transaction, which is on disk when this returns `Ok`.
    async fn write<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Transaction<'_>) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        self.call(|connection| {
            let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            let result = work(&transaction)?;
            transaction.commit()?;
            Ok(result)
        })
        .await
    }

    async fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Connection) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let (done, result) = oneshot::channel();
        let _ = self.jobs.send(Box::new(move |connection| drop(done.send(work(connection)))));
        result.await.unwrap_or_else(|_| Err(Error::Database("its thread has ended".into())))
    }
}

fn connect(path: &Path) -> Result<Connection, Error> {
    let connection = Connection::open(path)?;
    connection.busy_timeout(LOCK_PATIENCE)?;
    // SQLite does not wait for the lock that the first switch to WAL takes.
    let started = std::time::Instant::now();
    while let Err(error) = connection.pragma_update(None, "journal_mode", "WAL") {
        if error.sqlite_error_code() != Some(rusqlite::ErrorCode::DatabaseBusy) || started.elapsed() > LOCK_PATIENCE {
            return Err(error.into());
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    connection.execute_batch("PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON")?;
    Ok(connection)
}
