//! Runs the agent, from its data coming in to its results going out.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use cloister_policies::{Name, Policy};
use cloister_protocol::Failure;
use cloister_protocol::owner::{Data, Ending, Limits, Outcome, Place, Sink, Task};
use cloister_protocol::record::{PseudonymKey, Source};
use cloister_protocol::vault::Collection;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::time::{Instant, sleep_until};

use crate::api::Vault;
use crate::broker::Broker;
use crate::children::{Brood, Nursery};
use crate::clock::Clock;
use crate::compartment::{self, Compartment, Launch, Role, Scratch, Work};
use crate::dial::Dialer;
use crate::flow::{Counts, Flow, Journal, Terms};
use crate::gateway::{Authority, Gateway, Names, Services};
use crate::handles::Handles;
use crate::output::Output;
use crate::sandbox::Sandbox;
use crate::step::Step;
use crate::tasks::{AbortOnDrop, Background};

/// Sealed values can take at least this share of the sandbox's memory.
const HANDLES_SHARE: usize = 10;

pub struct Run<'a> {
    pub sandbox: &'a Sandbox,
    pub policy: &'a Policy,
    pub command: &'a [String],
    pub limits: Limits,
    pub scratch: Scratch,
    pub journal: Arc<Journal>,
    pub clock: Arc<Clock>,
    pub pseudonyms: PseudonymKey,
    pub broker: Arc<Broker>,
    pub collections: BTreeMap<Name, Collection>,
}

impl Run<'_> {
    pub async fn execute(
        self,
        task: Task,
        mut from_owner: impl AsyncRead + Unpin,
        to_owner: &mut (impl AsyncWrite + Unpin),
    ) -> Result<Outcome, Failure> {
        let flow = Flow::first(Arc::new(Terms {
            policy: self.policy.clone(),
            ceiling: self.policy.ceiling(&task.parameters).map_err(Failure::new)?,
            parameters: task.parameters.clone(),
            sandbox: self.sandbox.key.did(),
            journal: self.journal.clone(),
            clock: self.clock.clone(),
            pseudonyms: self.pseudonyms.clone(),
            counts: Counts::default(),
        }));
        let output = Output::new(flow.clone(), to_owner);
        let result = self.until_exit(&flow, task, &mut from_owner, &output).await;
        flow.end_exchanges();
        // A failure can depend on what the agent did, so it is withheld like any other result.
        if !output.may_conclude().await? {
            return Ok(Outcome::Withheld);
        }
        result.map_err(Failure::new)
    }

    async fn until_exit(
        &self,
        flow: &Arc<Flow>,
        task: Task,
        from_owner: &mut (impl AsyncRead + Unpin),
        output: &Output<impl AsyncWrite + Unpin>,
    ) -> io::Result<Outcome> {
        let vault = self.receive(flow, &task.data, from_owner).await?;
        let environment = compartment::variables(
            Gateway::variables().into_iter().chain(task.environment).chain(self.broker.variables()),
        );
        let services = self.services(vault, &environment)?;
        let _buyers = self.broker.buy_tokens(self.policy, &services.dialer, &self.journal);

        let words = self.command.iter().cloned().chain(task.arguments).collect();
        let launch = Launch {
            work: Work::Command { words, environment, input: String::new() },
            role: if services.nursery.is_some() { Role::Parent } else { Role::Alone },
            limits: self.limits,
            in_vm: self.sandbox.is_vm(),
        };
        let (mut compartment, ends) = Compartment::start(launch, &services.names.addresses()).await?;
        let gateway = Gateway::new(services.clone(), flow.clone(), Brood::first(self.policy.children()));
        let door = AbortOnDrop::spawn(gateway.serve(ends.doors));

        let deadline = Instant::now() + Duration::from_secs(self.limits.seconds);
        let live = async {
            let ending = tokio::select! {
                ending = compartment.wait() => ending?,
                () = sleep_until(deadline) => Ending::TimedOut,
                () = services.handles.ran_out() => Ending::OutOfMemory,
                () = flow.refused_too_often() => Ending::TooManyRefusals,
                _ = from_owner.read_u8() => Ending::Stopped,
            };
            compartment.kill().await?;
            drop(door);
            flow.end_exchanges();
            // A parent cannot wait for its children and stay clean, so the run does. How they end is never told.
            if matches!(ending, Ending::Status(_)) {
                tokio::select! {
                    () = services.background.finished() => {}
                    () = sleep_until(deadline) => {}
                    _ = from_owner.read_u8() => {}
                }
            }
            Ok(ending)
        };
        let ended =
            tokio::try_join!(live, output.copy(ends.stdout, Sink::Stdout), output.copy(ends.stderr, Sink::Stderr));
        services.background.stop().await;
        let (ending, (), ()) = ended?;
        let skipped = if ending == Ending::Stopped { 0 } else { output.files(&self.scratch.output()).await? };
        Ok(Outcome::Ended { ending, skipped })
    }

    fn services(&self, vault: Vault, environment: &BTreeMap<String, String>) -> io::Result<Arc<Services>> {
        let (authority, names, children) = (Authority::generate()?, Names::of(self.policy), self.policy.children());
        compartment::lay_out_shared(authority.pem(), &names.hosts, children.is_some())?;
        let nursery = |limits| Nursery::new(limits, environment.clone(), names.addresses(), self.sandbox.is_vm());
        let nursery = children.map(nursery).transpose()?;
        Ok(Arc::new(Services {
            authority,
            names,
            broker: self.broker.clone(),
            dialer: Dialer::new(self.sandbox.host.clone(), self.clock.clone()),
            handles: Handles::new(((self.limits.memory_mib as usize) << 20) / HANDLES_SHARE),
            vault,
            nursery,
            background: Background::default(),
        }))
    }

    async fn receive(&self, flow: &Flow, data: &[Data], bytes: &mut (impl AsyncRead + Unpin)) -> io::Result<Vault> {
        let mut vault = Vault { collections: self.collections.clone(), ..Vault::default() };
        for Data { name, tag, place, size } in data {
            match place {
                Place::Input => {
                    let above =
                        |_| io::Error::other(format!("the tag of {name} is above the policy's ceiling; add it there"));
                    flow.raise(&self.policy.label_of_given(tag), Source::Input).map_err(above)?;
                    self.scratch.receive_input(name, *size, bytes).await?;
                }
                Place::Vault => {
                    let mut value = Vec::new();
                    value.try_reserve_exact(*size as usize).step(format_args!("keep {name} (raise --memory)"))?;
                    value.resize(*size as usize, 0);
                    bytes.read_exact(&mut value).await?;
                    vault.files.insert(name.to_string(), (tag.clone(), Bytes::from(value)));
                }
            }
        }
        Ok(vault)
    }
}
