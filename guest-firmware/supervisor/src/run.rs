//! Runs the agent, from its data coming in to its results going out.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use cloister_policies::SecretName;
use cloister_protocol::Failure;
use cloister_protocol::owner::{Data, Ending, Limits, Outcome, Place, Sink, Task};
use cloister_protocol::verifier::Secret;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};

use crate::clock::Clock;
use crate::compartment::{Compartment, Launch, Scratch};
use crate::flow::{AbortOnDrop, Flow};
use crate::gateway::{Gateway, Secrets, Vault};
use crate::output::Output;
use crate::sandbox::Sandbox;
use crate::step::Step;

pub struct Run<'a> {
    pub sandbox: &'a Sandbox,
    pub flow: &'a Arc<Flow>,
    pub clock: Arc<Clock>,
    pub scratch: Scratch,
    pub command: &'a [String],
    pub limits: Limits,
    pub secrets: BTreeMap<SecretName, Secret>,
}

impl Run<'_> {
    pub async fn execute(
        self,
        task: Task,
        mut from_owner: impl AsyncRead + Unpin,
        to_owner: &mut (impl AsyncWrite + Unpin),
    ) -> Result<Outcome, Failure> {
        let output = Output::new(self.flow.clone(), to_owner);
        let result = self.until_exit(task, &mut from_owner, &output).await;
        // A failure can depend on what the agent did, so it is withheld like any other result.
        if !output.may_conclude().await? {
            return Ok(Outcome::Withheld);
        }
        result.map_err(Failure::new)
    }

    async fn until_exit(
        self,
        task: Task,
        from_owner: &mut (impl AsyncRead + Unpin),
        output: &Output<impl AsyncWrite + Unpin>,
    ) -> io::Result<Outcome> {
        let vault = self.receive(&task.data, from_owner).await?;
        let secrets = Secrets::new(self.secrets);
        let handles: Vec<_> = secrets.variables().collect();
        let gateway = Gateway::new(self.flow.clone(), self.sandbox.host.clone(), self.clock, secrets, vault)?;
        self.scratch.trust(gateway.authority_pem())?;

        let mut environment = Gateway::variables();
        environment.extend(task.environment);
        environment.extend(handles);
        let command = self.command.iter().cloned().chain(task.arguments).collect();
        let launch = Launch { command, environment, limits: self.limits, in_vm: self.sandbox.is_vm() };
        let (mut compartment, ends) = Compartment::start(&self.scratch, launch).await?;
        let door = AbortOnDrop(tokio::spawn(gateway.serve(ends.door)).abort_handle());

        let live = async {
            let ending = tokio::select! {
                ending = compartment.wait() => ending?,
                () = tokio::time::sleep(Duration::from_secs(self.limits.seconds)) => Ending::TimedOut,
                () = self.flow.refused_too_often() => Ending::TooManyRefusals,
                _ = from_owner.read_u8() => Ending::Stopped,
            };
            compartment.kill().await?;
            drop(door);
            self.flow.end_exchanges();
            Ok(ending)
        };
        let (ending, (), ()) =
            tokio::try_join!(live, output.copy(ends.stdout, Sink::Stdout), output.copy(ends.stderr, Sink::Stderr))?;
        let skipped = if ending == Ending::Stopped { 0 } else { output.files(&self.scratch.output()).await? };
        Ok(Outcome::Ended { ending, skipped })
    }

    async fn receive(&self, data: &[Data], bytes: &mut (impl AsyncRead + Unpin)) -> io::Result<Vault> {
        let mut vault = Vault::default();
        for Data { name, tag, place, size } in data {
            match place {
                Place::Input => {
                    self.flow.raise(tag).await.map_err(io::Error::other)?;
                    self.scratch.receive_input(name, *size, bytes).await?;
                }
                Place::Vault => {
                    let mut value = Vec::new();
                    value.try_reserve_exact(*size as usize).step(format_args!("keep {name} (raise --memory)"))?;
                    value.resize(*size as usize, 0);
                    bytes.read_exact(&mut value).await?;
                    vault.insert(name.to_string(), (tag.clone(), Bytes::from(value)));
                }
            }
        }
        Ok(vault)
    }
}
