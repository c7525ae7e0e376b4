//! Pausing, resuming, forking and ending. Each runs in its sandbox's turn.
//!
//! What is kept goes to disk first, and to the verifier second. A crash between the two leaves only files that nobody
//! can open.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use cloister_identity::{Digest, Hashed, frame};
use cloister_policies::Name;
use cloister_protocol::host_api::Code;
use cloister_protocol::kept::{Keep, Keeping, Kept, MAX_COPIES, Then};
use cloister_protocol::owner::Request;
use cloister_verifier::api::{KeptItem, ListKept, Problem, RemoveKept};
use futures_util::future::join_all;

use super::shelf::Record;
use super::{About, Life, Pause, Roster, Running, Sandboxes, State, lock, new_id, now};
use crate::{Error, Placement};

impl Sandboxes {
    pub async fn volumes(&self) -> Result<Vec<KeptItem>, Error> {
        self.0.volumes().await
    }

    /// For good: its key is erased.
    pub async fn remove_volume(&self, name: Name) -> Result<(), Error> {
        let _held = self.0.hold(&BTreeSet::from([name.clone()]), &name)?;
        let removed = self.0.owner.verifier.call(&RemoveKept { kept: Kept::Volume(name) }).await?;
        removed.version.iter().for_each(|version| self.0.shelf.discard(*version));
        Ok(())
    }
}

impl Roster {
    pub(super) async fn pause(&self, id: &Name, how: Pause) -> Result<About, Error> {
        let Some(running) = self.running(id) else { return Ok(self.paused(id)?.about) };
        if how != Pause::Short {
            return Ok(self.put_away(&running, Vec::new(), how == Pause::Long).await?.about);
        } else if running.about().state == State::Running {
            running.life.halt().await?;
        }
        running.about.send_modify(|about| (about.state, about.processes_survive) = (State::Halted, Some(true)));
        Ok(running.about())
    }

    pub(super) async fn resume(self: &Arc<Self>, id: &Name, seconds: Option<u64>) -> Result<About, Error> {
        let due = self.due(seconds)?;
        if let Some(running) = self.running(id) {
            self.go_on(&running).await?;
            running.about.send_modify(|about| about.due = about.due.max(due).min(running.life.last_moment));
            return Ok(running.about());
        }
        let record = self.paused(id)?;
        // A failure removes nothing: the state may be another verifier's, or another owner's.
        let life = self.revive(&record).await.map_err(|error| match error {
            Error::Verifier(problem) if problem.code == Problem::NOT_KEPT => {
                let why = format!("{}; resume it with the verifier that paused it, or kill it", problem.message);
                Error::NoSuchSandbox { id: id.to_string(), why: Some(why) }
            }
            other => other,
        })?;
        self.forget(&record).await;
        let about = About {
            state: State::Running,
            due,
            processes_survive: Some(life.woke),
            did: life.verdict.sandbox,
            measurement: life.verdict.measurement.clone(),
            assurance: life.verdict.assurance.clone(),
            ..record.about
        };
        Ok(self.enter(about, life))
    }

    /// An ordinary VM is saved and started again beside its copies. Any other goes on, and they get its files.
    pub(super) async fn fork(
        self: &Arc<Self>,
        id: &Name,
        count: usize,
        seconds: Option<u64>,
    ) -> Result<Vec<About>, Error> {
        let (running, _) = (self.awake(id)?, self.due(seconds)?);
        let original = running.about();
        if !(1..MAX_COPIES).contains(&count) {
            return Err(Error::Unusable(format!("a fork makes from 1 to {} copies", MAX_COPIES - 1)));
        } else if !original.volumes.is_empty() {
            return Err(Error::Unusable(
                "a volume belongs to one sandbox, so one that has any cannot be forked".into(),
            ));
        }
        let copies: Vec<_> = (0..count).map(|_| About { id: new_id(), started: now(), ..original.clone() }).collect();
        if running.life.can_sleep {
            self.put_away(&running, copies.clone(), true).await?;
            self.resume(id, Some(original.due.unix().saturating_sub(now().unix()).max(1))).await?;
        } else {
            self.keep(&running, copies.clone(), Then::GoOn).await?;
        }
        let start = async |copy: About| {
            let (id, _turn) = self.turn(copy.id.as_str()).await?;
            self.resume(&id, seconds).await.or_else(|error| Ok(self.paused(&id).map_err(|_| error)?.about))
        };
        join_all(copies.into_iter().map(start)).await.into_iter().collect()
    }

    pub(super) async fn save(&self, running: &Running) -> Result<(), Error> {
        if running.about().volumes.is_empty() {
            Ok(())
        } else {
            self.keep(running, Vec::new(), Then::GoOn).await.map(drop)
        }
    }

    /// It ends even if its volumes cannot be saved.
    pub(super) async fn kill(&self, id: &Name) -> Result<(), Error> {
        let Some(running) = self.running(id) else {
            let record = self.paused(id)?;
            match self.owner.verifier.call(&RemoveKept { kept: Kept::State(id.clone()) }).await {
                Err(Error::Verifier(problem)) if problem.code == Problem::NOT_KEPT => {
                    // Another process may be between writing the record and telling the verifier.
                    if !self.shelf.is_settled(id) {
                        return Err(Error::NoSuchSandbox { id: id.to_string(), why: Some(problem.message) });
                    }
                    // This verifier may not be the one that knows of its copies, which share its files.
                    let is_copy = |other: &Record| other.version == record.version && other.about.id != *id;
                    if !self.shelf.records().is_ok_and(|all| !all.iter().any(is_copy)) {
                        self.shelf.remove(id);
                        return Ok(());
                    }
                }
                removed => removed.map(|_| ())?,
            }
            self.forget(&record).await;
            return Ok(());
        };
        // A guest that is still halted would never answer.
        let saved = async {
            self.go_on(&running).await?;
            self.save(&running).await
        };
        let saved = saved.await;
        running.life.end().await;
        lock(&self.running).remove(id);
        saved.or_else(|error| match running.about().volumes.is_empty() {
            true => Ok(()),
            false => Err(Error::Unusable(format!(
                "the sandbox has ended, and its volumes are as they were last saved: {error}"
            ))),
        })
    }

    /// One that cannot be paused goes on running.
    pub(super) async fn expire(&self, id: &Name) -> Result<(), Error> {
        let Some(running) = self.running(id) else { return Ok(()) };
        let about = running.about();
        if !about.pauses_when_due && about.state != State::Halted && !running.owes_a_pause.load(Ordering::Relaxed) {
            return self.kill(id).await;
        }
        running.owes_a_pause.store(true, Ordering::Relaxed);
        self.pause(id, Pause::Long).await.map(drop)
    }

    async fn go_on(&self, running: &Running) -> Result<(), Error> {
        running.life.go_on().await?;
        running.about.send_if_modified(|about| std::mem::replace(&mut about.state, State::Running) != State::Running);
        Ok(())
    }

    /// Without its snapshot a state still has its files, so a host that fails here loses only the processes.
    async fn put_away(&self, running: &Running, copies: Vec<About>, with_memory: bool) -> Result<Record, Error> {
        let (life, about) = (&running.life, running.about());
        self.go_on(running).await?;
        let sleeps = with_memory && life.can_sleep;
        life.set_to_sleep(sleeps);
        let states = [about.clone()].into_iter().chain(copies).collect();
        let kept = self.keep(running, states, if sleeps { Then::Sleep } else { Then::End }).await;
        let mut records = kept.inspect_err(|_| life.set_to_sleep(false))?;
        life.ended().await;
        lock(&self.running).remove(&about.id);
        if sleeps {
            match life.placement.within_patience(life.placement.host.snapshot(&life.host_id)).await {
                Ok(snapshot) => records.iter_mut().try_for_each(|record| {
                    (record.snapshot, record.about.processes_survive) = (Some(snapshot.id.clone()), Some(true));
                    self.shelf.put(record)
                })?,
                Err(error) => drop(life.placement.clear_away(&life.host_id, Err(error)).await),
            }
        }
        Ok(records.swap_remove(0))
    }

    async fn keep(&self, running: &Running, states: Vec<About>, then: Then) -> Result<Vec<Record>, Error> {
        let (own, mut outdated) = (running.about().volumes, Vec::new());
        if !own.is_empty() {
            let all = self.volumes().await?.into_iter();
            outdated.extend(
                all.filter(|it| matches!(&it.kept, Kept::Volume(name) if own.contains(name)))
                    .filter_map(|it| it.version),
            );
        }
        let keep = Keep { states: states.iter().map(|about| about.id.clone()).collect(), then };
        let mut stream = running.life.open(&Request::Keep(keep)).await?;
        let stored = self.shelf.store(&mut stream).await?;
        // The state comes last.
        let record = |about| {
            let about = About { state: State::Paused, processes_survive: Some(false), ..about };
            Some(Record::new(about, *stored.last()?, self.setting(&running.life.placement)))
        };
        let records: Vec<_> = states.into_iter().filter_map(record).collect();
        records.iter().try_for_each(|record| self.shelf.put(record))?;
        frame::write(&mut stream, &()).await?;
        // If no answer comes, the verifier may or may not have the keys, so all is left in place.
        match frame::read(&mut stream).await? {
            Keeping::Done(Ok(())) => outdated.into_iter().for_each(|version| self.shelf.discard(version)),
            Keeping::Done(Err(failure)) => {
                records.iter().for_each(|record| self.shelf.remove(&record.about.id));
                stored.into_iter().for_each(|version| self.shelf.discard(version));
                return Err(failure.into());
            }
            Keeping::InDoubt(failure) => return Err(failure.into()),
            _ => return Err(Error::Lost("it answered out of turn".into())),
        }
        Ok(records)
    }

    async fn revive(self: &Arc<Self>, Record { about, snapshot, setting, .. }: &Record) -> Result<Life, Error> {
        let (placement, mut job) = (self.template(&about.template)?, self.job_for(&about.template)?);
        job.data.clear();
        let opens = (self.hold(&about.volumes, &about.id)?, Some(about.id.clone()));
        let start = async {
            if let Some(snapshot) = snapshot.as_ref().filter(|_| *setting == self.setting(placement)) {
                match placement.host.restore(snapshot).await {
                    // It is gone, or the host has another VMM by now. The sealed files are enough.
                    Err(Error::HostRefused { code: Code::NotFound | Code::Unsupported, .. }) => {}
                    restored => return restored,
                }
            }
            placement.host.launch(&placement.launch).await
        };
        Life::start(self.clone(), (placement.clone(), placement.within_patience(start).await?), job, opens).await
    }

    fn setting(&self, placement: &Placement) -> Digest {
        Hashed::new((self.job.workload().digest(), &placement.launch)).digest()
    }

    /// Copies share their files and their snapshot, which go with the last of them.
    async fn forget(&self, record: &Record) {
        self.shelf.remove(&record.about.id);
        let users = self.owner.verifier.call(&ListKept { version: Some(record.version) }).await;
        if users.is_ok_and(|users| users.is_empty()) {
            self.shelf.discard(record.version);
            if let Some((snapshot, placement)) =
                record.snapshot.as_ref().zip(self.templates.get(&record.about.template))
            {
                let _ = placement.within_patience(placement.host.remove_snapshot(snapshot)).await;
            }
        }
    }

    async fn volumes(&self) -> Result<Vec<KeptItem>, Error> {
        let mut all = self.owner.verifier.call(&ListKept { version: None }).await?;
        all.retain(|item| matches!(item.kept, Kept::Volume(_)));
        Ok(all)
    }
}
