//! Sandboxes that stay: each takes one order after another, and can be paused, resumed and forked.
//!
//! A running one lives as long as the [`Sandboxes`] that made it. A paused one is ciphertext in a folder and a key in the
//! verifier, so any process with both can resume it.

mod interpreter;
mod keeping;
mod life;
mod orders;
mod profile;
mod requests;
mod shelf;
mod volumes;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, SystemTime};

use cloister_attestation::Timestamp;
use cloister_identity::{Did, random};
use cloister_policies::{Name, Parameters, Tag};
use cloister_protocol::RelativePath;
pub use cloister_protocol::order::{Answer, Command, Fault, File, Order, Refusal, Window};
use cloister_protocol::owner::{Limits, Place};
use serde::{Deserialize, Serialize};
use tokio::sync::{OwnedMutexGuard, watch};

pub use self::interpreter::{Cell, Context, Run};
use self::life::Life;
pub use self::orders::{Answers, Orders};
pub use self::profile::{Profile, ServedVerifier, Template};
pub(crate) use self::requests::{ORDERS_PROTOCOL, REQUESTS_PATH};
pub use self::requests::{Proxied, Request};
pub(crate) use self::shelf::Shelf;
use crate::lock;
use crate::{Error, Item, Job, Owner, Placement};

/// The template of a [`Wish`] that names none.
pub const BASE: &str = "base";
const USUAL_SECONDS: u64 = 300;
/// After a pause that was due has failed.
const RETRY_SECONDS: u64 = 60;
/// How many sandboxes that ended by themselves can still be asked why.
const REMEMBERED: usize = 256;

/// One owner's sandboxes of one workload. Clones share them.
#[derive(Clone)]
pub struct Sandboxes(Arc<Roster>);

struct Roster {
    owner: Owner,
    job: Job,
    templates: BTreeMap<String, Placement>,
    shelf: Shelf,
    running: Mutex<BTreeMap<Name, Arc<Running>>>,
    /// Each sandbox changes in one way at a time.
    turns: Mutex<HashMap<Name, Weak<tokio::sync::Mutex<()>>>>,
    /// By volume.
    holders: Mutex<BTreeMap<Name, Name>>,
    gone: Mutex<VecDeque<(Name, String)>>,
}

struct Running {
    about: watch::Sender<About>,
    life: Life,
    /// Its short pause fell due, and could not be made a long one.
    owes_a_pause: AtomicBool,
}

/// What is particular to one new sandbox.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Wish {
    pub template: Option<String>,
    /// It carries no tag.
    pub environment: BTreeMap<String, String>,
    pub parameters: Parameters,
    /// Texts that the supervisor keeps until they are asked for, each by its name.
    pub vault: BTreeMap<RelativePath, (Tag, String)>,
    /// Each is at `/work/volumes/NAME`, and is made if it does not exist.
    pub volumes: BTreeSet<Name>,
    /// The caller's own notes. They stay on this machine.
    pub metadata: BTreeMap<String, String>,
    /// Until it is killed; five minutes if not given.
    pub seconds: Option<u64>,
    /// It is then paused instead.
    pub pauses_when_due: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct About {
    pub id: Name,
    pub state: State,
    pub template: String,
    pub metadata: BTreeMap<String, String>,
    pub volumes: BTreeSet<Name>,
    pub started: Timestamp,
    pub due: Timestamp,
    pub pauses_when_due: bool,
    /// Whether its processes outlive the pause that it is in, or outlived its last one.
    pub processes_survive: Option<bool>,
    /// It has another after each long pause.
    pub did: Did,
    pub measurement: String,
    /// `hardware` or `simulated`.
    pub assurance: String,
    pub vcpus: u32,
    pub memory_mib: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum State {
    Running,
    /// In a short pause.
    Halted,
    Paused,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Pause {
    /// Stops its CPUs. It keeps its memory, and becomes a long pause when it is due.
    Short,
    /// Seals its files, label and handles. An ordinary VM's memory is saved too.
    #[default]
    Long,
    /// The same, without the memory.
    Files,
}

impl Sandboxes {
    /// The job must have no command, and each sandbox gets its data. `folder` is for the ciphertext of what is kept.
    pub fn new(owner: Owner, job: Job, templates: BTreeMap<String, Placement>, folder: &Path) -> Result<Self, Error> {
        job.check()?;
        if !job.program.command().is_empty() {
            return Err(Error::Unusable("a sandbox that takes orders has no command of its own".into()));
        }
        let (shelf, (running, turns, holders, gone)) = (Shelf::open(folder)?, Default::default());
        Ok(Self(Arc::new(Roster { owner, job, templates, shelf, running, turns, holders, gone })))
    }

    pub async fn create(&self, wish: Wish) -> Result<About, Error> {
        let id = new_id();
        self.in_turn(id.as_str(), async move |roster, id| roster.create(id, wish).await).await
    }

    /// The oldest first.
    pub fn list(&self) -> Result<Vec<About>, Error> {
        let mut all: BTreeMap<_, _> =
            self.0.shelf.records()?.into_iter().map(|it| (it.about.id.clone(), it.about)).collect();
        all.extend(lock(&self.0.running).iter().map(|(id, running)| (id.clone(), running.about())));
        let mut all: Vec<_> = all.into_values().collect();
        all.sort_by_key(|about| about.started);
        Ok(all)
    }

    pub async fn about(&self, id: &str) -> Result<About, Error> {
        let (id, _turn) = self.0.turn(id).await?;
        self.0.running(&id).map_or_else(|| self.0.paused(&id).map(|record| record.about), |running| Ok(running.about()))
    }

    /// They are good until the sandbox's next long pause, or its next fork in an ordinary VM.
    pub async fn orders(&self, id: &str) -> Result<Orders, Error> {
        let (id, _turn) = self.0.turn(id).await?;
        Ok(self.0.awake(&id)?.life.orders.clone())
    }

    /// A long pause is on disk when this returns. One that is in force already stays as it is.
    pub async fn pause(&self, id: &str, how: Pause) -> Result<About, Error> {
        self.in_turn(id, async move |roster, id| roster.pause(&id, how).await).await
    }

    /// A sandbox that is running only gets more time, if it has less than that.
    pub async fn resume(&self, id: &str, seconds: Option<u64>) -> Result<About, Error> {
        self.in_turn(id, async move |roster, id| roster.resume(&id, seconds).await).await
    }

    /// A copy that cannot be started stays paused.
    pub async fn fork(&self, id: &str, count: usize, seconds: Option<u64>) -> Result<Vec<About>, Error> {
        self.in_turn(id, async move |roster, id| roster.fork(&id, count, seconds).await).await
    }

    /// Its volumes are on disk as they now are when this returns. Pausing and killing it do the same.
    pub async fn save(&self, id: &str) -> Result<(), Error> {
        self.in_turn(id, async |roster, id| roster.save(&*roster.awake(&id)?).await).await
    }

    /// It is due this long from now, or when it has run for as long as a sandbox can.
    pub async fn set_timeout(&self, id: &str, seconds: u64) -> Result<(), Error> {
        let (id, _turn) = self.0.turn(id).await?;
        let due = self.0.due(Some(seconds))?;
        self.0
            .awake(&id)
            .map(|running| running.about.send_modify(|about| about.due = due.min(running.life.last_moment)))
    }

    pub async fn kill(&self, id: &str) -> Result<(), Error> {
        self.in_turn(id, async |roster, id| roster.kill(&id).await).await
    }

    /// Treats every running sandbox as due, and gives those that could not be paused or saved.
    pub async fn close(&self) -> Vec<(Name, Error)> {
        let ids: Vec<_> = lock(&self.0.running).keys().cloned().collect();
        let closings = ids.into_iter().map(async |id| {
            let closed = self
                .in_turn(id.as_str(), async |roster, id| {
                    let expired = roster.expire(&id).await;
                    if roster.running(&id).is_some() { expired.and(roster.kill(&id).await) } else { expired }
                })
                .await;
            closed.err().map(|error| (id, error))
        });
        futures_util::future::join_all(closings).await.into_iter().flatten().collect()
    }

    /// Whether its policy lets a sandbox reach anyone.
    pub(crate) fn has_parties(&self) -> bool {
        !self.0.job.policy.parties().is_empty()
    }

    pub(crate) fn has_template(&self, name: &str) -> bool {
        self.0.templates.contains_key(name)
    }

    /// In a task of its own, so that a caller who leaves never leaves it half done.
    async fn in_turn<T: Send + 'static, F: Future<Output = Result<T, Error>> + Send>(
        &self,
        id: &str,
        change: impl FnOnce(Arc<Roster>, Name) -> F + Send + 'static,
    ) -> Result<T, Error> {
        let (roster, (id, turn)) = (self.0.clone(), self.0.turn(id).await?);
        let task = tokio::spawn(async move {
            let _turn = turn;
            change(roster, id).await
        });
        task.await.map_err(|_| Error::Interrupted)?
    }
}

impl Roster {
    async fn create(self: &Arc<Self>, id: Name, wish: Wish) -> Result<About, Error> {
        let Wish { template, environment, parameters, vault, volumes, metadata, seconds, pauses_when_due } = wish;
        let (template, due) = (template.unwrap_or_else(|| BASE.into()), self.due(seconds)?);
        let (placement, mut job) = (self.template(&template)?, self.job_for(&template)?);
        job.environment.extend(environment);
        job.parameters.extend(parameters);
        job.data.extend(vault.into_iter().map(|(name, (tag, text))| Item {
            name,
            tag,
            place: Place::Vault,
            bytes: text.into(),
        }));
        job.check_parameters().and_then(|()| job.check())?;
        let opens = (self.hold(&volumes, &id)?, None);
        let host_id = placement.within_patience(placement.host.launch(&placement.launch)).await?;
        let life = Life::start(self.clone(), (placement.clone(), host_id), job, opens).await?;
        let about = About {
            id,
            state: State::Running,
            template,
            metadata,
            volumes,
            started: now(),
            due,
            pauses_when_due,
            processes_survive: None,
            did: life.verdict.sandbox,
            measurement: life.verdict.measurement.clone(),
            assurance: life.verdict.assurance.clone(),
            vcpus: placement.launch.vcpus,
            memory_mib: placement.launch.memory_mib,
        };
        Ok(self.enter(about, life))
    }

    /// From now on it is watched: for its end, and for its time.
    fn enter(self: &Arc<Self>, about: About, life: Life) -> About {
        let about = About { due: about.due.min(life.last_moment), ..about };
        let running = Arc::new(Running { about: watch::Sender::new(about.clone()), life, owes_a_pause: false.into() });
        lock(&self.running).insert(about.id.clone(), running.clone());
        let (roster, id) = (self.clone(), about.id.clone());
        tokio::spawn(async move {
            let is_current = || roster.running(&id).is_some_and(|current| Arc::ptr_eq(&current, &running));
            let why = loop {
                let ended = tokio::select! {
                    ended = running.life.ended() => Some(ended),
                    () = running.is_due() => None,
                };
                let _turn = roster.turn(id.as_str()).await;
                match ended {
                    _ if !is_current() => return,
                    Some(why) => break why,
                    None if running.about().due > now() => {}
                    None => match roster.expire(&id).await {
                        Err(_) if is_current() => running.about.send_modify(|about| about.due = after(RETRY_SECONDS)),
                        ended => break ended.map_or_else(|error| error.to_string(), |()| "its time was up".into()),
                    },
                }
            };
            lock(&roster.running).retain(|_, current| !Arc::ptr_eq(current, &running));
            let mut gone = lock(&roster.gone);
            gone.truncate(REMEMBERED);
            gone.push_front((id.clone(), why));
        });
        about
    }

    async fn turn(&self, id: &str) -> Result<(Name, OwnedMutexGuard<()>), Error> {
        let id: Name = id.parse().map_err(|_| Error::NoSuchSandbox { id: crate::error::printable(id), why: None })?;
        let turn = {
            let mut turns = lock(&self.turns);
            turns.retain(|_, turn| turn.strong_count() > 0);
            let turn = turns.get(&id).and_then(Weak::upgrade).unwrap_or_default();
            turns.insert(id.clone(), Arc::downgrade(&turn));
            turn
        };
        Ok((id, turn.lock_owned().await))
    }

    fn running(&self, id: &Name) -> Option<Arc<Running>> {
        lock(&self.running).get(id).cloned()
    }

    fn awake(&self, id: &Name) -> Result<Arc<Running>, Error> {
        match self.running(id) {
            Some(running) if running.about.borrow().state == State::Running => Ok(running),
            Some(_) => Err(Error::Paused(id.to_string())),
            None => self.paused(id).and(Err(Error::Paused(id.to_string()))),
        }
    }

    fn paused(&self, id: &Name) -> Result<shelf::Record, Error> {
        let why = || lock(&self.gone).iter().find(|(own, _)| own == id).map(|(_, why)| why.clone());
        self.shelf.record(id)?.ok_or_else(|| Error::NoSuchSandbox { id: id.to_string(), why: why() })
    }

    fn template(&self, name: &str) -> Result<&Placement, Error> {
        let known = || self.templates.keys().cloned().collect::<Vec<_>>().join(", ");
        self.templates
            .get(name)
            .ok_or_else(|| Error::Unusable(format!("there is no template {name:?}; there are: {}", known())))
    }

    fn job_for(&self, template: &str) -> Result<Job, Error> {
        let limits = Limits::new(self.template(template)?.launch.memory_mib, self.job.limits.seconds);
        Ok(Job { limits, ..self.job.again() })
    }

    fn due(&self, seconds: Option<u64>) -> Result<Timestamp, Error> {
        let most = self.job.limits.seconds;
        match seconds.unwrap_or(USUAL_SECONDS.min(most)) {
            seconds if seconds <= most => Ok(after(seconds)),
            _ => Err(Error::Unusable(format!("a sandbox runs for {most} seconds at most between two pauses"))),
        }
    }
}

impl Running {
    fn about(&self) -> About {
        self.about.borrow().clone()
    }

    async fn is_due(&self) {
        let mut about = self.about.subscribe();
        loop {
            let left = about.borrow_and_update().due.unix().saturating_sub(now().unix());
            if tokio::time::timeout(Duration::from_secs(left), about.changed()).await.is_err() {
                return;
            }
        }
    }
}

fn new_id() -> Name {
    hex::encode(random::<10>()).parse().expect("digits and letters make a name")
}

fn now() -> Timestamp {
    after(0)
}

fn after(seconds: u64) -> Timestamp {
    (SystemTime::now() + Duration::from_secs(seconds)).into()
}
