//! A sandbox's life, as the host sees it. One task owns the machine, and it ends the machine on every path.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use cloister_identity::{SigningKey, channel};
use cloister_protocol::host_api::{Code, Launch, State};
use cloister_protocol::link::ToGuest;
use cloister_protocol::mux::{self, End, Opener};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::unix::pipe;
use tokio::sync::{Mutex, MutexGuard, Notify, watch};
use tokio::time::timeout;

use super::cgroup::Group;
use super::link::Link;
use super::machine::{self, Launcher, Machine, Saved};
use super::meter::Meter;
use super::monitor::Monitor;
use super::relay::Relay;
use super::tree::Tree;
use super::{Egress, Refusal, blocking};
use crate::vm::Vm;

/// A guest that has closed its link is on its way out, and its own exit says more than a kill would.
const LAST_WORDS: Duration = Duration::from_secs(1);
/// For a guest that has closed the multiplexer to go dormant, or to leave.
const SETTLING: Duration = Duration::from_secs(60);
/// One owner needs one. This keeps a tenant from using up the descriptors of all.
const MAX_ATTENDANCE: usize = 16;
const BOOT_PATIENCE: Duration = Duration::from_secs(180);

pub struct Sandbox {
    pub launch: Launch,
    relay: Arc<Relay>,
    tree: Arc<Tree>,
    phase: watch::Sender<Phase>,
    /// Held through each pause, resume and save, so that they take turns. A VM has one until it ends.
    monitor: Mutex<Option<Monitor>>,
    paused: AtomicBool,
    wake: Notify,
    stop: watch::Sender<Option<Ending>>,
    attendance: watch::Sender<usize>,
}

enum Phase {
    /// Between two of the others.
    Changing,
    Awake(Opener),
    Dormant,
    Ended(Ending, String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The guest left, or its VMM did.
    Exited,
    Stopped,
    Saved,
    Unattended,
    TooOld,
}

/// While one exists, the sandbox does not count as deserted.
pub struct Attendance(watch::Sender<usize>);

/// A dormant guest, which nobody else can wake.
pub struct Dormant<'a> {
    sandbox: &'a Sandbox,
    monitor: MutexGuard<'a, Option<Monitor>>,
}

impl Sandbox {
    pub fn watch(machine: Machine, launcher: &Launcher) -> Result<Arc<Self>, Refusal> {
        let Machine { launch, process, link, monitor, simulated, group } = machine;
        let (id, exit) = watch_for_exit(&process).map_err(Refusal::cannot("watch the sandbox"))?;
        let tree = Arc::new(Tree::new(id));
        let config = launcher.config().clone();
        let egress = Egress::new(&config.allow, config.proxy.clone());
        let sandbox = Arc::new(Self {
            launch,
            relay: Arc::new(Relay { config, egress, simulated, meter: Meter::new(tree.clone()) }),
            tree,
            phase: watch::Sender::new(Phase::Changing),
            monitor: Mutex::new(monitor),
            paused: AtomicBool::new(false),
            wake: Notify::new(),
            stop: watch::Sender::new(None),
            attendance: watch::Sender::new(0),
        });
        tokio::spawn(sandbox.clone().live(process, exit, link, group));
        Ok(sandbox)
    }

    pub fn meter(&self) -> &Meter {
        &self.relay.meter
    }

    pub fn state(&self) -> State {
        match *self.phase.borrow() {
            Phase::Ended(..) => State::Ended,
            Phase::Dormant => State::Dormant,
            _ if self.paused.load(Ordering::SeqCst) => State::Paused,
            _ => State::Running,
        }
    }

    /// Returns once the supervisor answers. The handshake claims nothing, and it leaves in memory the code that the
    /// owner's will need.
    pub async fn greet(&self) -> Result<(), Refusal> {
        let greet = async {
            let guest = self.opener().await.ok_or(io::ErrorKind::NotConnected)?;
            channel::connect(guest.open(&ToGuest::Channel).await?, &SigningKey::generate()).await.map(drop)
        };
        match timeout(BOOT_PATIENCE, greet).await {
            Ok(Ok(())) => Ok(()),
            _ => {
                let _ = timeout(LAST_WORDS, self.ended()).await;
                Err(Refusal::cannot("boot a sandbox")(self.end(Ending::Stopped).await))
            }
        }
    }

    /// Carries one attested channel. All that the host sees of it is TLS.
    pub async fn attach(&self, owner: impl AsyncRead + AsyncWrite, _attended: Attendance) {
        let Some(guest) = self.opener().await else { return };
        let Ok(stream) = guest.open(&ToGuest::Channel).await else { return };
        let carry = self.relay.join(stream, owner, [|it| &mut it.bytes_from_owner, |it| &mut it.bytes_to_owner]);
        // An owner who has stopped reading must not hold on to anything of a sandbox that has ended.
        let too_late = async {
            self.ended().await;
            tokio::time::sleep(SETTLING).await;
        };
        tokio::select! {
            () = carry => {}
            () = too_late => {}
        }
    }

    pub fn attend(&self) -> Result<Attendance, Refusal> {
        let mut has_room = false;
        self.attendance.send_modify(|count| {
            has_room = *count < MAX_ATTENDANCE;
            *count += usize::from(has_room);
        });
        let crowded = || Refusal::new(Code::OverQuota, format!("the sandbox has {MAX_ATTENDANCE} channels; close one"));
        has_room.then(|| Attendance(self.attendance.clone())).ok_or_else(crowded)
    }

    /// Returns once nobody has attended to it for that long.
    pub async fn deserted(&self, span: Duration) {
        let mut attendance = self.attendance.subscribe();
        loop {
            let _ = attendance.wait_for(|count| *count == 0).await;
            if timeout(span, attendance.changed()).await.is_err() {
                return;
            }
        }
    }

    pub async fn pause(&self) -> Result<(), Refusal> {
        let mut monitor = self.monitor.lock().await;
        match self.state() {
            State::Running => {}
            State::Paused => return Ok(()),
            _ => return Err(self.wrong_state()),
        }
        let tree = self.tree.clone();
        let stopped = match &mut *monitor {
            // The order may still be carried out later, and then nobody would know what state it is in.
            Some(monitor) => monitor
                .pause()
                .await
                .inspect_err(|_| self.stop.send_modify(|stop| *stop = stop.or(Some(Ending::Stopped)))),
            None => blocking(move || tree.stop()).await,
        };
        stopped.map(|()| self.paused.store(true, Ordering::SeqCst)).map_err(Refusal::cannot("pause the sandbox"))
    }

    pub async fn resume(&self) -> Result<(), Refusal> {
        let mut monitor = self.monitor.lock().await;
        if self.state() == State::Ended {
            return Err(self.wrong_state());
        }
        if self.paused.load(Ordering::SeqCst) {
            match &mut *monitor {
                Some(monitor) => monitor.resume().await.map_err(Refusal::cannot("resume the sandbox"))?,
                None => self.tree.resume(),
            }
            self.paused.store(false, Ordering::SeqCst);
        }
        if self.state() == State::Dormant {
            self.enter(Phase::Changing);
            self.wake.notify_one();
        }
        Ok(())
    }

    /// Asks the guest to go dormant, which a claimed one does only on its owner's order, and waits for that.
    pub async fn dormant(&self, patience: Duration) -> Result<Dormant<'_>, Refusal> {
        if matches!(self.state(), State::Paused | State::Ended) {
            return Err(self.wrong_state());
        }
        let fall_asleep = async {
            let asked = match self.opener().await {
                Some(guest) => guest.open(&ToGuest::Sleep).await.ok(),
                None => None,
            };
            self.reach(|phase| matches!(phase, Phase::Dormant | Phase::Ended(..)).then_some(())).await;
            drop(asked);
        };
        let _ = timeout(patience, fall_asleep).await;
        let monitor = self.monitor.lock().await;
        match self.state() {
            State::Dormant => Ok(Dormant { sandbox: self, monitor }),
            _ => Err(self.wrong_state()),
        }
    }

    /// Returns how it ended, once nothing of it is left.
    pub async fn end(&self, why: Ending) -> String {
        self.stop.send_modify(|stop| *stop = stop.or(Some(why)));
        self.ended().await.1
    }

    pub async fn ended(&self) -> (Ending, String) {
        self.reach(|phase| if let Phase::Ended(why, how) = phase { Some((*why, how.clone())) } else { None }).await
    }

    /// Why the present state does not allow what was asked.
    pub fn wrong_state(&self) -> Refusal {
        let message = match &*self.phase.borrow() {
            Phase::Ended(_, how) => format!("the sandbox has ended: {how}"),
            Phase::Dormant => "the sandbox is dormant; resume it, or save it in a snapshot".to_owned(),
            _ if self.paused.load(Ordering::SeqCst) => "the sandbox is paused; resume it first".to_owned(),
            _ => "the guest has not gone dormant; once it is claimed, only its owner can order that".to_owned(),
        };
        Refusal::new(Code::WrongState, message)
    }

    async fn live(self: Arc<Self>, mut process: Vm, exit: pipe::Receiver, link: Link, group: Option<Group>) {
        let mut stop = self.stop.subscribe();
        let why = tokio::select! {
            biased;
            _ = exit.readable() => Ending::Exited,
            () = self.keep(link) => match timeout(LAST_WORDS, exit.readable()).await {
                Ok(_) => Ending::Exited,
                Err(_) => Ending::Stopped,
            },
            why = async { stop.wait_for(Option::is_some).await.ok().and_then(|why| *why) } => {
                why.unwrap_or(Ending::Stopped)
            }
        };
        // Its times can be read only until it is reaped.
        self.meter().sample();
        self.tree.forget();
        let exit = process.kill().await;
        self.meter().sample();
        if let Some(group) = group {
            group.remove().await;
        }
        let how = match (why, &exit.stage) {
            (Ending::Exited, _) => machine::describe(&self.launch, &exit),
            (Ending::Saved, _) => "the host saved it in a snapshot".to_owned(),
            (Ending::Unattended, _) => "the host stopped it, since no owner was connected".to_owned(),
            (Ending::TooOld, _) => "the host stopped it at its longest allowed life".to_owned(),
            (Ending::Stopped, Some(stage)) => format!("the host stopped it; its last boot stage was \"{stage}\""),
            (Ending::Stopped, None) => "the host stopped it".to_owned(),
        };
        self.enter(Phase::Ended(why, how));
        self.monitor.lock().await.take();
    }

    /// Serves one multiplexer after another, until the guest leaves.
    async fn keep(&self, mut link: Link) {
        // OVMF has a driver for the link, which would swallow our first bytes. The guest's multiplexer starts with a ping.
        if self.launch.firmware.is_some() {
            link.heard_from().await;
        }
        loop {
            let (guest, incoming) = mux::start(link.clone(), End::Outside);
            self.enter(Phase::Awake(guest.clone()));
            self.relay.serve(incoming).await;
            self.enter(Phase::Changing);
            let settle = async {
                guest.close().await;
                link.settle().await
            };
            if !matches!(timeout(SETTLING, settle).await, Ok(Ok(()))) {
                return;
            }
            self.enter(Phase::Dormant);
            self.wake.notified().await;
            if link.wake().await.is_err() {
                return;
            }
        }
    }

    /// Nothing follows the end.
    fn enter(&self, next: Phase) {
        self.phase.send_modify(|phase| {
            if !matches!(phase, Phase::Ended(..)) {
                *phase = next;
            }
        });
    }

    /// `None` if the guest is dormant or gone.
    async fn opener(&self) -> Option<Opener> {
        let found = |phase: &Phase| match phase {
            Phase::Changing => None,
            Phase::Awake(guest) => Some(Some(guest.clone())),
            Phase::Dormant | Phase::Ended(..) => Some(None),
        };
        self.reach(found).await
    }

    async fn reach<T>(&self, found: impl Fn(&Phase) -> Option<T>) -> T {
        let mut phase = self.phase.subscribe();
        loop {
            if let Some(found) = found(&phase.borrow_and_update()) {
                return found;
            }
            // The sender is part of `self`, so this cannot fail.
            let _ = phase.changed().await;
        }
    }
}

impl Ending {
    pub fn name(self) -> &'static str {
        match self {
            Self::Exited => "exited",
            Self::Stopped => "stopped",
            Self::Saved => "saved",
            Self::Unattended => "unattended",
            Self::TooOld => "too_old",
        }
    }
}

impl Dormant<'_> {
    /// Whatever the outcome, the sandbox can still be resumed.
    pub async fn save(&mut self, launcher: &Arc<Launcher>, file: File) -> Result<Saved, Refusal> {
        let Sandbox { launch, relay, paused, .. } = self.sandbox;
        let (monitor, measurement) =
            self.monitor.as_mut().zip(relay.simulated).ok_or_else(|| self.sandbox.wrong_state())?;
        paused.store(true, Ordering::SeqCst);
        launcher.save(monitor, launch, measurement, file).await
    }
}

impl Drop for Attendance {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}

/// Unlike waiting for the process, this leaves it unreaped.
fn watch_for_exit(process: &Vm) -> io::Result<(Pid, pipe::Receiver)> {
    let id = process.id().and_then(|id| Pid::from_raw(id.cast_signed())).ok_or(io::ErrorKind::NotFound)?;
    // tokio's pipes ask only that a descriptor can be polled.
    Ok((id, pipe::Receiver::from_owned_fd_unchecked(pidfd_open(id, PidfdFlags::empty())?)?))
}
