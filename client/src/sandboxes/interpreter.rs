//! Code that is run cell by cell, with its variables kept between cells.
//!
//! Each context is a process of `cloister_cells` in the sandbox, found again by its name. So it outlives whatever pause
//! processes do, and nothing about it is kept here.

use std::collections::BTreeMap;

use cloister_identity::random;
use cloister_policies::Tag;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{Answer, Answers, Command, Fault, Order, Orders, Refusal};
use crate::Error;

const PREFIX: &str = "cloister-context:";
const LANGUAGES: [&str; 2] = ["python", "bash"];
/// For one result, such as a picture.
const MAX_LINE: usize = 32 << 20;
const SIGINT: i32 = 2;
const SIGKILL: i32 = 9;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Context {
    pub id: String,
    pub language: String,
    pub cwd: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Cell {
    pub code: String,
    /// Without one, it runs in its language's own, which is started when it is first needed.
    pub context_id: Option<String>,
    pub language: Option<String>,
    /// For this cell alone.
    pub env_vars: Option<BTreeMap<String, String>>,
}

/// A cell under way. Dropping it interrupts the cell.
pub struct Run {
    orders: Orders,
    pid: u32,
    id: String,
    answers: Option<Answers>,
    unread: Vec<u8>,
    /// No line ends before this.
    searched: usize,
    has_begun: bool,
}

impl Context {
    pub(crate) fn is_one(command: &Command) -> bool {
        Self::of(command).is_some()
    }

    fn of(command: &Command) -> Option<Self> {
        let id = command.name.as_ref()?.strip_prefix(PREFIX)?.to_owned();
        Some(Self { id, language: command.words.last()?.clone(), cwd: command.folder.clone()? })
    }
}

impl Orders {
    pub async fn contexts(&self) -> Result<Vec<Context>, Error> {
        Ok(self.interpreters().await?.into_iter().map(|(_, context)| context).collect())
    }

    pub async fn create_context(&self, language: Option<&str>, folder: Option<&str>) -> Result<Context, Error> {
        let context = context(hex::encode(random::<8>()), language, folder)?;
        self.start_interpreter(&context).await.map(|_| context)
    }

    /// With `restarts`, it goes on with no variables.
    pub async fn end_context(&self, id: &str, restarts: bool) -> Result<(), Error> {
        let _starting = self.starting.lock().await;
        let (pid, context) = self.interpreter(id).await?.ok_or_else(|| no_such_context(id))?;
        let mut last = self.attach(pid).await?;
        self.ask(Order::Signal { pid, signal: SIGKILL }).await?;
        while last.next().await?.is_some() {}
        if restarts { self.start_interpreter(&context).await.map(drop) } else { Ok(()) }
    }

    /// The sandbox's label takes the tag before it gets the code.
    pub async fn run_cell(&self, cell: Cell, tag: Option<Tag>) -> Result<Run, Error> {
        let attached = async {
            let pid = self.interpreter_for(&cell).await?;
            Ok((pid, self.attach(pid).await?))
        };
        let (pid, answers) = attached.await.map_err(|error| match error {
            Error::Order(refusal) if refusal.fault == Fault::Withheld => {
                Refusal::new(Fault::Withheld, format!("the code was not run: {}", refusal.message)).into()
            }
            other => other,
        })?;
        let id = hex::encode(random::<8>());
        let line = format!("{}\n", json!({ "id": id, "code": cell.code, "environment": cell.env_vars }));
        // Made first, so that the cell is interrupted even if its caller leaves while it is sent.
        let (orders, answers) = (self.clone(), Some(answers));
        let run = Run { orders, pid, id, answers, unread: Vec::new(), searched: 0, has_begun: false };
        self.input(pid, line.as_bytes(), tag, false).await.map(|()| run)
    }

    async fn interpreter_for(&self, cell: &Cell) -> Result<u32, Error> {
        if let Some(id) = &cell.context_id {
            return Ok(self.interpreter(id).await?.ok_or_else(|| no_such_context(id))?.0);
        }
        let language = cell.language.as_deref().unwrap_or(LANGUAGES[0]);
        let (context, _starting) = (context(language.to_owned(), Some(language), None)?, self.starting.lock().await);
        match self.interpreter(&context.id).await? {
            Some((pid, _)) => Ok(pid),
            None => self.start_interpreter(&context).await,
        }
    }

    async fn attach(&self, pid: u32) -> Result<Answers, Error> {
        let mut answers = self.give(Order::Attach { pid }, None, &[]).await?;
        answers.next().await.map(|_started| answers)
    }

    async fn interpreters(&self) -> Result<Vec<(u32, Context)>, Error> {
        let found = |answer| {
            if let Answer::Process { pid, command } = answer { Some((pid, Context::of(&command)?)) } else { None }
        };
        Ok(self.ask(Order::Processes).await?.into_iter().filter_map(found).collect())
    }

    async fn interpreter(&self, id: &str) -> Result<Option<(u32, Context)>, Error> {
        Ok(self.interpreters().await?.into_iter().find(|(_, context)| context.id == id))
    }

    async fn start_interpreter(&self, Context { id, language, cwd }: &Context) -> Result<u32, Error> {
        let mut command = Command::new(["python3", "-P", "-m", "cloister_cells", language]);
        (command.takes_input, command.folder, command.name) = (true, Some(cwd.clone()), Some(format!("{PREFIX}{id}")));
        Ok(self.start(command, None, &[]).await?.0)
    }
}

impl Run {
    /// An object whose `type` is `number_of_executions`, `stdout`, `stderr`, `result` or `error`.
    pub async fn next(&mut self) -> Result<Option<Map<String, Value>>, Error> {
        while let Some(answers) = &mut self.answers {
            if let Some(end) = memchr::memchr(b'\n', &self.unread[self.searched..]) {
                let line: Vec<_> = self.unread.drain(..=std::mem::take(&mut self.searched) + end).collect();
                // It can be another cell's, or the rest of one.
                let mut said: Map<_, _> = serde_json::from_slice(&line).unwrap_or_default();
                if said.remove("id").is_some_and(|id| id == self.id) {
                    self.has_begun = true;
                    self.answers.take_if(|_| said.is_empty());
                    return Ok(Some(said).filter(|said| !said.is_empty()));
                }
                continue;
            } else if self.unread.len() > MAX_LINE {
                return Err(Refusal::new(
                    Fault::Invalid,
                    format!("a result is over {} MiB; write it to a file", MAX_LINE >> 20),
                )
                .into());
            }
            self.searched = self.unread.len();
            match answers.next().await? {
                Some((Answer::Output { sink: cloister_protocol::owner::Sink::Stdout, .. }, bytes)) => {
                    self.unread.extend(bytes)
                }
                Some((Answer::Exited { status }, _)) => {
                    self.answers = None;
                    let value = format!("the interpreter ended with status {status}, and its variables with it");
                    return Ok(json!({ "type": "error", "name": "InterpreterEnded", "value": value, "traceback": "" })
                        .as_object()
                        .cloned());
                }
                _ => {}
            }
        }
        Ok(None)
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        let Some(runtime) = tokio::runtime::Handle::try_current().ok().filter(|_| self.answers.is_some()) else {
            return;
        };
        let (orders, pid) = (self.orders.clone(), self.pid);
        if self.has_begun {
            // Only a signal reaches code that never lets the interpreter's other threads run.
            runtime.spawn(async move { orders.ask(Order::Signal { pid, signal: SIGINT }).await });
        } else {
            let line = format!("{}\n", json!({ "give_up": self.id }));
            runtime.spawn(async move { orders.input(pid, line.as_bytes(), None, false).await });
        }
    }
}

fn context(id: String, language: Option<&str>, folder: Option<&str>) -> Result<Context, Error> {
    match language.unwrap_or(LANGUAGES[0]) {
        language if LANGUAGES.contains(&language) => {
            Ok(Context { id, language: language.into(), cwd: folder.unwrap_or("/work").into() })
        }
        other => Err(Refusal::new(
            Fault::Invalid,
            format!("cells are python or bash, and not {other}; start it as a command"),
        )
        .into()),
    }
}

fn no_such_context(id: &str) -> Error {
    Refusal::new(Fault::NotFound, format!("there is no context {id}; it has ended, or did not outlive a pause")).into()
}
