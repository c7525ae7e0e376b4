//! Builds every compartment but the first. For children, some are built ahead, with a fork of the interpreter waiting.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::SocketAddrV4;
use std::sync::{Arc, Mutex};

use cloister_policies::Children;
use cloister_protocol::owner::Limits;
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;
use tokio::task::JoinHandle;

use super::Program;
use super::zygote::Zygote;
use crate::compartment::{Compartment, Ends, Launch, PLACES, Role, Work};
use crate::tasks::lock;

const PROCESSES: u32 = 64;
/// Two, so that the namespaces of one are made while the interpreter forks into the other.
const SPARES: usize = 2;

type Spare = JoinHandle<io::Result<(Prepared, pipe::Sender)>>;

pub struct Nursery {
    builder: Arc<Builder>,
    environment: BTreeMap<String, String>,
    /// `None` unless the policy allows children.
    children: Option<Cradle>,
}

struct Cradle {
    limits: Limits,
    zygote: Arc<Zygote>,
    /// Oldest first.
    spares: Mutex<[Spare; SPARES]>,
}

struct Builder {
    in_vm: bool,
    doors: Vec<SocketAddrV4>,
    places: Mutex<BTreeSet<u16>>,
}

pub struct Prepared {
    pub place: Place,
    pub compartment: Compartment,
    pub ends: Ends,
}

/// A living child's number, which names its user.
pub struct Place(Arc<Builder>, u16);

impl Nursery {
    pub fn new(
        children: Option<Children>,
        environment: BTreeMap<String, String>,
        doors: Vec<SocketAddrV4>,
        in_vm: bool,
    ) -> io::Result<Self> {
        let builder = Arc::new(Builder { in_vm, doors, places: Mutex::default() });
        let cradle = |children: Children| {
            let limits = Limits { processes: PROCESSES, ..Limits::new(children.memory_mib, 0) };
            let zygote = Arc::new(Zygote::start(&limits)?);
            let spares = [(); SPARES].map(|()| tokio::spawn(builder.clone().fork(zygote.clone(), limits))).into();
            io::Result::Ok(Cradle { limits, zygote, spares })
        };
        Ok(Self { children: children.map(cradle).transpose()?, builder, environment })
    }

    pub async fn start(&self, program: &Program) -> io::Result<Prepared> {
        let Cradle { limits, zygote, spares } = self.children.as_ref().ok_or(io::ErrorKind::Unsupported)?;
        match program {
            Program::Command(words, input) => self.start_command(words.clone(), Some(input.clone()), *limits).await,
            Program::Python(call) => {
                let spare = {
                    let mut spares = lock(spares);
                    spares.rotate_left(1);
                    let next = tokio::spawn(self.builder.clone().fork(zygote.clone(), *limits));
                    std::mem::replace(&mut spares[SPARES - 1], next)
                };
                let (prepared, mut job) = spare.await??;
                job.write_all(format!("[{},{call}]", serde_json::json!(self.environment)).as_bytes()).await?;
                Ok(prepared)
            }
        }
    }

    pub async fn start_server(&self, words: Vec<String>, memory_mib: u32) -> io::Result<Prepared> {
        self.start_command(words, Some(String::new()), Limits::new(memory_mib, 0)).await
    }

    pub async fn start_filter(&self, words: Vec<String>, memory_mib: u32) -> io::Result<Prepared> {
        self.start_command(words, None, Limits::new(memory_mib, 0)).await
    }

    async fn start_command(&self, words: Vec<String>, input: Option<String>, limits: Limits) -> io::Result<Prepared> {
        self.builder.clone().build(Work::Command { words, environment: self.environment.clone(), input }, limits).await
    }
}

impl Builder {
    async fn fork(self: Arc<Self>, zygote: Arc<Zygote>, limits: Limits) -> io::Result<(Prepared, pipe::Sender)> {
        let mut prepared = self.build(Work::Forked, limits).await?;
        let job = zygote.fork_into(prepared.compartment.entrance()?).await?;
        Ok((prepared, job))
    }

    async fn build(self: Arc<Self>, work: Work, limits: Limits) -> io::Result<Prepared> {
        // At random: a child can see its own, and the lowest free one would tell it how many others are alive.
        let start = u16::from_le_bytes(cloister_identity::random()) % PLACES;
        let free = (0..PLACES).map(|step| (start + step) % PLACES).find(|place| lock(&self.places).insert(*place));
        let place =
            Place(self.clone(), free.ok_or_else(|| io::Error::other("too many children are alive; lower at_once"))?);
        let launch = Launch { work, role: Role::Child(place.1), limits, in_vm: self.in_vm };
        let (compartment, ends) = Compartment::start(launch, &self.doors).await?;
        Ok(Prepared { place, compartment, ends })
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        lock(&self.0.places).remove(&self.1);
    }
}
