//! What an owner wants run, and the mistakes that can be found in it before anything starts.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use cloister_attestation::Timestamp;
use cloister_identity::credential::{Agent, Credential};
use cloister_identity::{Did, Hashed, SigningKey};
use cloister_policies::{Label, Parameters, PartyName, Policy, Recipient, SecretName, Tag, source};
use cloister_protocol::RelativePath;
use cloister_protocol::owner::{Data, Limits, Place, Task};
use cloister_protocol::verifier::Secret;
use cloister_protocol::workload::Workload;
use tokio::sync::Mutex;
use tokio::sync::mpsc::Receiver;

use crate::{Door, Error, Program, ProgramError, program};

/// A shorter secret would turn up in code by chance.
const LEAST_SEARCHED: usize = 8;
/// Seconds between the issue of a credential and the start of the time that its run is given.
const TIME_TO_START: u64 = 600;
/// Of a sandbox that takes orders, between two pauses. In seconds.
const LONGEST_LIFE: u64 = 24 * 3600;
const CLOSED: &str = "allow.'task.input' = ['caller']";

#[non_exhaustive]
pub struct Job {
    pub policy: Policy,
    pub program: Program,
    pub limits: Limits,
    pub arguments: Vec<String>,
    pub environment: BTreeMap<String, String>,
    pub parameters: Parameters,
    pub data: Vec<Item>,
    pub secrets: BTreeMap<SecretName, Secret>,
    /// Secrets that the verifier is to release from its own store.
    pub stored_secrets: BTreeSet<SecretName>,
    /// Someone else's credentials for the owner, which the sandbox's is then delegated from.
    pub credentials: Vec<Credential>,
    pub door: Option<Door>,
    /// The program is a server, for callers who come to the door.
    pub serves: bool,
    /// The program is a server for the owner's own callers.
    pub(crate) takes_calls: bool,
    /// Messages for the program's standard input, which carry no tag. The run ends as soon as its output is withheld.
    pub input: Option<Arc<Mutex<Receiver<Vec<u8>>>>>,
    /// The [`Observer`](crate::Observer) is told what the agent uses. Like its output, that needs a grant for `caller`.
    pub observes: bool,
}

/// One piece of private data.
#[derive(Clone)]
#[non_exhaustive]
pub struct Item {
    pub name: RelativePath,
    pub tag: Tag,
    pub place: Place,
    pub bytes: Vec<u8>,
}

impl Item {
    /// Named by the file's base name.
    pub fn read(path: &Path, tag: Tag, place: Place, max_bytes: u64) -> Result<Self, ProgramError> {
        let bytes =
            program::read(path, max_bytes)?.ok_or_else(|| ProgramError::TooLarge(path.to_owned(), max_bytes))?;
        Ok(Self { name: program::relative(path.file_name().map_or(path, Path::new))?, tag, place, bytes })
    }
}

impl Job {
    pub fn new(policy: Policy, program: Program, limits: Limits) -> Self {
        let (environment, secrets, stored_secrets) = Default::default();
        Self {
            policy,
            program,
            limits,
            arguments: Vec::new(),
            environment,
            parameters: Parameters::new(),
            data: Vec::new(),
            secrets,
            stored_secrets,
            credentials: Vec::new(),
            door: None,
            serves: false,
            takes_calls: false,
            input: None,
            observes: false,
        }
    }

    /// From the environment variable of that name or, if there is none, from the verifier's store.
    pub fn add_secret(&mut self, name: SecretName) -> Result<(), Error> {
        let Some(value) = std::env::var_os(name.as_str()) else {
            self.stored_secrets.insert(name);
            return Ok(());
        };
        let unusable = |why: &dyn std::fmt::Display| Error::Unusable(format!("the secret {name}: {why}"));
        let value = value.into_string().map_err(|_| unusable(&"that variable is not set to text"))?;
        self.secrets.insert(name.clone(), value.try_into().map_err(|cause| unusable(&cause))?);
        Ok(())
    }

    /// Policy and code. Its digest is what a release rule names.
    pub fn workload(&self) -> Hashed<Workload> {
        Hashed::new(Workload { policy: self.policy.clone(), code: Hashed::new(self.program.code()).digest() })
    }

    /// Of the tags that the job and its policy name, those that the policy does not give to the caller. If the agent
    /// reads one, its output is withheld.
    pub fn tags_hidden_from_caller(&self) -> BTreeSet<&Tag> {
        let (grants, caller): (Vec<_>, _) =
            (self.policy.grants().iter().collect(), [Recipient::Party(PartyName::caller())]);
        let hidden = |tag: &&Tag| self.policy.decide(&grants, &Label::from_iter([(*tag).clone()]), &caller, 0).is_err();
        self.data.iter().map(|item| &item.tag).chain(self.policy.tags()).filter(hidden).collect()
    }

    /// [`Owner::run`](crate::Owner::run) calls this too.
    pub fn check(&self) -> Result<(), Error> {
        // Each sandbox that takes orders can bring parameters of its own.
        if !self.program.command().is_empty() {
            self.check_parameters()?;
        }
        let mut names = BTreeSet::new();
        if let Some(item) = self.data.iter().find(|item| !names.insert((item.place == Place::Vault, &item.name))) {
            return Err(Error::RepeatedName(item.name.to_string()));
        }
        if let Some(item) = self.data.iter().find(|item| self.serves && item.place == Place::Input) {
            return Err(Error::InputForServer(item.name.to_string()));
        }
        let size: u64 = self.contents().map(|(_, bytes)| bytes.len() as u64).sum();
        if size > u64::from(self.limits.disk_mib) << 20 {
            return Err(Error::TooLarge { needed_mib: size.div_ceil(1 << 20), room_mib: self.limits.disk_mib });
        }
        for (name, secret) in &self.secrets {
            if !self.policy.uses_secret(name) {
                return Err(Error::UnusedSecret(name.clone()));
            }
            if let Some(place) = self.find(secret.expose()) {
                return Err(Error::ExposedSecret(name.clone(), place));
            }
        }
        Ok(())
    }

    pub(crate) fn check_parameters(&self) -> Result<(), Error> {
        self.policy.ceiling(&self.parameters).map(drop).map_err(Error::Parameter)
    }

    /// For [`Sandboxes`](crate::sandboxes::Sandboxes), whose templates set their size. With no policy, they reach nobody
    /// and show their caller what they were sent. `home` is left out of the code.
    pub fn for_orders(policy: Option<&Path>, code: Option<&Path>, home: &Path, memory_mib: u32) -> Result<Self, Error> {
        let limits = Limits::new(memory_mib, LONGEST_LIFE);
        let except: Vec<_> = policy.into_iter().chain([home]).collect();
        let program = code.map(|folder| Program::folder(folder, Vec::new(), &except, u64::from(limits.disk_mib) << 20));
        let program =
            program.transpose().map_err(|cause| Error::Unusable(cause.to_string()))?.unwrap_or_else(Program::none);
        let closed = || {
            source::parse(CLOSED.as_bytes(), &|_| Ok(Vec::new())).map_err(|cause| Error::Unusable(cause.to_string()))
        };
        Ok(Self::new(policy.map_or_else(closed, |path| crate::read_policy(path).map(|it| it.policy))?, program, limits))
    }

    /// For one more sandbox that takes orders.
    pub(crate) fn again(&self) -> Self {
        Self {
            environment: self.environment.clone(),
            parameters: self.parameters.clone(),
            data: self.data.clone(),
            secrets: self.secrets.clone(),
            stored_secrets: self.stored_secrets.clone(),
            credentials: self.credentials.clone(),
            ..Self::new(self.policy.clone(), self.program.clone(), self.limits)
        }
    }

    pub(crate) fn task(&self, owner: &SigningKey, sandbox: &Did) -> Result<Task, Error> {
        let (named, now) = (self.policy.agent(), Timestamp::from(SystemTime::now()).unix());
        let agent = Agent {
            name: named.name.to_string(),
            role: named.role.as_ref().map(ToString::to_string),
            may: named.may.iter().map(ToString::to_string).collect(),
        };
        let until = now + self.limits.seconds + TIME_TO_START;
        let data = self.data.iter().map(|Item { name, tag, place, bytes }| Data {
            name: name.clone(),
            tag: tag.clone(),
            place: *place,
            size: bytes.len() as u64,
        });
        Ok(Task {
            arguments: self.arguments.clone(),
            environment: self.environment.clone(),
            parameters: self.parameters.clone(),
            data: data.collect(),
            credentials: agent.issue(&self.credentials, owner, sandbox, now, until).map_err(Error::Credential)?,
            address: self.door.as_ref().map(|door| door.address.clone()),
            serves: self.serves,
            takes_calls: self.takes_calls,
            converses: self.input.is_some(),
            observes: self.observes,
        })
    }

    fn contents(&self) -> impl Iterator<Item = (&RelativePath, &[u8])> {
        self.program.contents().chain(self.data.iter().map(|item| (&item.name, &item.bytes[..])))
    }

    /// Where the agent could read `value`, as in a `.env` file among its code.
    fn find(&self, value: &str) -> Option<String> {
        if value.len() < LEAST_SEARCHED {
            return None;
        }
        let mut words = self.program.command().iter().chain(&self.arguments).chain(self.environment.values());
        if words.any(|word| word.contains(value)) {
            return Some("the arguments or --env".to_owned());
        }
        let finder = memchr::memmem::Finder::new(value);
        self.contents().find(|(_, bytes)| finder.find(bytes).is_some()).map(|(name, _)| format!("the file {name}"))
    }
}
