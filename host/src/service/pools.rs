//! Booted sandboxes that nobody has been given. One that leaves a pool never comes back.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cloister_protocol::host_api::{self, Code, Launch, PoolSize, Start, State};
use tokio::sync::Notify;
use tokio::time::sleep;

use super::blanks::Blanks;
use super::machine::Launcher;
use super::sandbox::{Ending, Sandbox};
use super::tenure::Origin;
use super::{HEAD_START, Refusal, lock};

const FIRST_RETRY: Duration = Duration::from_secs(1);
const LAST_RETRY: Duration = Duration::from_secs(60);

pub struct Pools {
    launcher: Arc<Launcher>,
    blanks: Blanks,
    all: Mutex<Vec<Arc<Pool>>>,
}

struct Pool {
    launch: Launch,
    stock: Mutex<Stock>,
    changed: Notify,
}

#[derive(Default)]
struct Stock {
    size: u32,
    ready: VecDeque<Arc<Sandbox>>,
    problem: Option<String>,
}

impl Pools {
    pub fn new(launcher: Arc<Launcher>, blanks: Blanks) -> Arc<Self> {
        Arc::new(Self { launcher, blanks, all: Mutex::default() })
    }

    pub async fn provide(&self, launch: &Launch, start: Start) -> Result<(Arc<Sandbox>, Origin), Refusal> {
        let pool = lock(&self.all).iter().find(|pool| pool.launch == *launch).cloned();
        match (start, pool) {
            (Start::Quickest, Some(pool)) => match pool.take() {
                Some(sandbox) => Ok((sandbox, Origin::Pool)),
                None => self.start_for_pool(launch).await,
            },
            (Start::Blank, _) => Ok((self.blanks.copy(launch).await?, Origin::Blank)),
            (Start::Quickest | Start::Cold, _) => self.boot(launch).await,
        }
    }

    /// Returns before the pool is full. What a smaller size leaves over has ended.
    pub async fn resize(self: &Arc<Self>, PoolSize { launch, size }: PoolSize) -> Result<(), Refusal> {
        if size > 0 {
            if !launch.gpus.is_empty() {
                return Err(Refusal::new(
                    Code::Unsupported,
                    "a GPU serves one VM, so it cannot be pooled; leave it out",
                ));
            }
            self.launcher.check(&launch).await?;
        }
        for sandbox in self.set_size(launch, size)? {
            sandbox.end(Ending::Stopped).await;
        }
        Ok(())
    }

    pub fn describe(&self) -> Vec<host_api::Pool> {
        let describe = |pool: &Arc<Pool>| {
            let Stock { size, ready, problem } = &*lock(&pool.stock);
            let ready = ready.len().try_into().unwrap_or(u32::MAX);
            host_api::Pool { launch: pool.launch.clone(), size: *size, ready, problem: problem.clone() }
        };
        lock(&self.all).iter().map(describe).collect()
    }

    /// Removes every pool, and gives what waited in them.
    pub fn drain(&self) -> Vec<Arc<Sandbox>> {
        lock(&self.all).drain(..).flat_map(|pool| pool.set_size(0)).collect()
    }

    fn set_size(self: &Arc<Self>, launch: Launch, size: u32) -> Result<Vec<Arc<Sandbox>>, Refusal> {
        let mut all = lock(&self.all);
        let others = all.iter().filter(|pool| pool.launch != launch);
        let sizes =
            others.map(|pool| (lock(&pool.stock).size, pool.launch.memory_mib)).chain([(size, launch.memory_mib)]);
        let (count, memory_mib) = sizes.fold((0u64, 0u64), |(count, memory), (size, each)| {
            (count + u64::from(size), memory.saturating_add(u64::from(size) * u64::from(each)))
        });
        let limit = self.launcher.config().limit;
        if count > limit.sandboxes || memory_mib > limit.memory_mib {
            let message = "the pools would hold more than the host may give out; raise --max-sandboxes or --max-memory";
            return Err(Refusal::new(Code::Forbidden, message));
        }
        let known = all.iter().position(|pool| pool.launch == launch).map(|index| all.remove(index));
        let pool =
            known.clone().unwrap_or_else(|| Arc::new(Pool { launch, stock: Mutex::default(), changed: Notify::new() }));
        let surplus = pool.set_size(size);
        if size > 0 {
            if known.is_none() {
                tokio::spawn(self.clone().fill(pool.clone()));
            }
            all.push(pool);
        }
        Ok(surplus)
    }

    /// One at a time, until the pool is removed.
    async fn fill(self: Arc<Self>, pool: Arc<Pool>) {
        let mut retry = FIRST_RETRY;
        loop {
            match pool.lacks() {
                None => return,
                Some(true) => {}
                Some(false) => {
                    pool.changed.notified().await;
                    sleep(HEAD_START).await;
                    continue;
                }
            }
            let started = async {
                let (sandbox, _) = self.start_for_pool(&pool.launch).await?;
                sandbox.greet().await.map(|()| sandbox)
            };
            match started.await {
                Ok(sandbox) => {
                    retry = FIRST_RETRY;
                    pool.add(sandbox).await;
                }
                Err(refusal) => {
                    lock(&pool.stock).problem = Some(refusal.message);
                    sleep(retry).await;
                    retry = LAST_RETRY.min(retry * 2);
                }
            }
        }
    }

    async fn start_for_pool(&self, launch: &Launch) -> Result<(Arc<Sandbox>, Origin), Refusal> {
        match self.blanks.copy(launch).await {
            Err(Refusal { code: Code::NoSnapshots, .. }) => self.boot(launch).await,
            copied => copied.map(|sandbox| (sandbox, Origin::Blank)),
        }
    }

    async fn boot(&self, launch: &Launch) -> Result<(Arc<Sandbox>, Origin), Refusal> {
        Ok((Sandbox::watch(self.launcher.boot(launch).await?, &self.launcher)?, Origin::Boot))
    }
}

impl Pool {
    fn take(&self) -> Option<Arc<Sandbox>> {
        let mut stock = lock(&self.stock);
        self.changed.notify_one();
        std::iter::from_fn(|| stock.ready.pop_front()).find(|sandbox| sandbox.state() == State::Running)
    }

    /// `None` once the pool is removed.
    fn lacks(&self) -> Option<bool> {
        let stock = lock(&self.stock);
        (stock.size > 0).then_some(stock.ready.len() < stock.size as usize)
    }

    /// Gives the surplus.
    fn set_size(&self, size: u32) -> Vec<Arc<Sandbox>> {
        let mut stock = lock(&self.stock);
        stock.size = size;
        self.changed.notify_one();
        let kept = stock.ready.len().min(size as usize);
        stock.ready.drain(kept..).collect()
    }

    async fn add(self: &Arc<Self>, sandbox: Arc<Sandbox>) {
        let has_room = {
            let mut stock = lock(&self.stock);
            let has_room = stock.ready.len() < stock.size as usize;
            stock.ready.extend(has_room.then(|| sandbox.clone()));
            stock.problem = None;
            has_room
        };
        if !has_room {
            sandbox.end(Ending::Stopped).await;
            return;
        }
        // One that dies while it waits is replaced.
        let pool = self.clone();
        tokio::spawn(async move {
            sandbox.ended().await;
            lock(&pool.stock).ready.retain(|waiting| !Arc::ptr_eq(waiting, &sandbox));
            pool.changed.notify_one();
        });
    }
}
