//! Builds the compartments of children. Some are always built ahead, with a fork of the interpreter waiting in each.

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
    /// Oldest first.
    spares: Mutex<[Spare; SPARES]>,
}

struct Builder {
    limits: Limits,
    zygote: Zygote,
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
        children: Children,
        environment: BTreeMap<String, String>,
        doors: Vec<SocketAddrV4>,
        in_vm: bool,
    ) -> io::Result<Self> {
        let limits = Limits { processes: PROCESSES, ..Limits::new(children.memory_mib, 0) };
        let builder =
            Arc::new(Builder { limits, zygote: Zygote::start(&limits)?, in_vm, doors, places: Mutex::default() });
        let spares = Mutex::new([(); SPARES].map(|()| tokio::spawn(builder.clone().fork())));
        Ok(Self { builder, environment, spares })
    }

    pub async fn start(&self, program: &Program) -> io::Result<Prepared> {
        let builder = self.builder.clone();
        match program {
            Program::Command(words, input) => {
                let environment = self.environment.clone();
                builder.build(Work::Command { words: words.clone(), environment, input: input.clone() }).await
            }
            Program::Python(call) => {
                let spare = {
                    let mut spares = lock(&self.spares);
                    spares.rotate_left(1);
                    std::mem::replace(&mut spares[SPARES - 1], tokio::spawn(builder.fork()))
                };
                let (prepared, mut job) = spare.await??;
                job.write_all(format!("[{},{call}]", serde_json::json!(self.environment)).as_bytes()).await?;
                Ok(prepared)
            }
        }
    }
}

impl Builder {
    async fn fork(self: Arc<Self>) -> io::Result<(Prepared, pipe::Sender)> {
        let mut prepared = self.clone().build(Work::Forked).await?;
        let job = self.zygote.fork_into(prepared.compartment.entrance()?).await?;
        Ok((prepared, job))
    }

    async fn build(self: Arc<Self>, work: Work) -> io::Result<Prepared> {
        // At random: a child can see its own, and the lowest free one would tell it how many others are alive.
        let start = u16::from_le_bytes(cloister_identity::random()) % PLACES;
        let free = (0..PLACES).map(|step| (start + step) % PLACES).find(|place| lock(&self.places).insert(*place));
        let place =
            Place(self.clone(), free.ok_or_else(|| io::Error::other("too many children are alive; lower at_once"))?);
        let launch = Launch { work, role: Role::Child(place.1), limits: self.limits, in_vm: self.in_vm };
        let (compartment, ends) = Compartment::start(launch, &self.doors).await?;
        Ok(Prepared { place, compartment, ends })
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        lock(&self.0.places).remove(&self.1);
    }
}
