//! [`cloister_client::sandboxes`] for Python. Each call takes JSON and a `concurrent.futures.Future`, which it completes
//! from another thread, so one module serves blocking and async callers.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, RwLock};

use cloister_client::sandboxes::{Answers, Fault, Profile, Sandboxes};
use cloister_client::{Error, Job};
use cloister_policies::Tag;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::runtime::Runtime;
use tokio::sync::Mutex;
use tokio::task::AbortHandle;

/// Of a cell. Parsed, it can take twenty times as much.
const MAX_OUTPUT: usize = 64 << 20;

/// With the process that has its threads.
static RUNTIME: LazyLock<(std::io::Result<Runtime>, u32)> = LazyLock::new(|| (Runtime::new(), std::process::id()));

static IS_EXITING: AtomicBool = AtomicBool::new(false);
/// Each of our threads holds this while it is in the interpreter.
static ATTACHED: RwLock<()> = RwLock::new(());

#[pyclass(frozen)]
struct Connection(Sandboxes);

#[pyclass(frozen)]
struct Stream(Arc<Mutex<Answers>>);

/// Work that has begun.
#[pyclass(frozen)]
struct Work(AbortHandle);

#[pyfunction]
fn connect(
    future: Py<PyAny>,
    profile: PathBuf,
    policy: Option<PathBuf>,
    code: Option<PathBuf>,
    secrets: Vec<String>,
    simulate: bool,
) -> PyResult<Work> {
    complete(future, async move {
        let profile = Profile::read(&profile)?;
        let mut job = Job::for_orders(policy.as_deref(), code.as_deref(), &profile.home, profile.memory_mib())?;
        secrets.iter().try_for_each(|name| job.add_secret(name.parse().map_err(unusable)?))?;
        profile.connect(job, simulate).await.map(Connection)
    })
}

/// For `atexit`. Python aborts if it shuts down while another thread is inside it.
#[pyfunction]
fn leave(py: Python<'_>) {
    IS_EXITING.store(true, Ordering::SeqCst);
    if LazyLock::get(&RUNTIME).is_some_and(|(_, process)| *process == std::process::id()) {
        py.detach(|| drop(ATTACHED.write()));
    }
}

#[pymethods]
impl Connection {
    fn perform(&self, future: Py<PyAny>, request: String) -> PyResult<Work> {
        let sandboxes = self.0.clone();
        complete(future, async move { Ok(sandboxes.perform(parse(&request)?).await?.to_string()) })
    }

    fn give(
        &self,
        future: Py<PyAny>,
        id: String,
        order: String,
        tag: Option<String>,
        bytes: Vec<u8>,
    ) -> PyResult<Work> {
        let sandboxes = self.0.clone();
        complete(future, async move {
            Ok(Stream(
                Mutex::new(sandboxes.orders(&id).await?.give(parse(&order)?, parse_tag(tag)?, &bytes).await?).into(),
            ))
        })
    }

    fn run_cell(&self, future: Py<PyAny>, id: String, cell: String, tag: Option<String>) -> PyResult<Work> {
        let sandboxes = self.0.clone();
        complete(future, async move {
            let (mut run, mut lines) =
                (sandboxes.orders(&id).await?.run_cell(parse(&cell)?, parse_tag(tag)?).await?, Vec::new());
            let mut room = MAX_OUTPUT;
            while let Some(line) = run.next().await? {
                let line = json!(line).to_string();
                room = room.checked_sub(line.len()).ok_or_else(|| {
                    unusable(format!("the code printed over {} MiB; write that to a file", MAX_OUTPUT >> 20))
                })?;
                lines.push(line);
            }
            Ok(lines)
        })
    }

    fn close(&self, future: Py<PyAny>) -> PyResult<Work> {
        let sandboxes = self.0.clone();
        complete(future, async move { sandboxes.close().await.pop().map_or(Ok(true), |(_, error)| Err(error)) })
    }
}

#[pymethods]
impl Stream {
    fn next(&self, future: Py<PyAny>) -> PyResult<Work> {
        let answers = self.0.clone();
        complete(future, async move {
            Ok(answers.lock().await.next().await?.map(|(answer, bytes)| (json!(answer).to_string(), bytes)))
        })
    }
}

#[pymethods]
impl Work {
    fn abort(&self) {
        self.0.abort();
    }
}

/// The result is a pair: the kind of failure and its message, or `None` and the value.
fn complete<T>(future: Py<PyAny>, work: impl Future<Output = Result<T, Error>> + Send + 'static) -> PyResult<Work>
where
    T: for<'py> IntoPyObject<'py> + Send + 'static,
{
    let (runtime, process) = &*RUNTIME;
    if *process != std::process::id() {
        return Err(PyRuntimeError::new_err(
            "this process was forked from one that had used Cloister; make the first client after the fork, or use spawn",
        ));
    } else if IS_EXITING.load(Ordering::SeqCst) {
        return Err(PyRuntimeError::new_err("Python is exiting; register atexit functions after importing cloister"));
    }
    let task = runtime.as_ref().map_err(|cause| std::io::Error::other(cause.to_string()))?.spawn(async move {
        let outcome = work.await;
        // Waiting for the interpreter must not hold up other sandboxes. If it is closing, nobody waits for this.
        tokio::task::spawn_blocking(move || {
            let _attached = ATTACHED.read();
            if IS_EXITING.load(Ordering::SeqCst) {
                return;
            }
            Python::try_attach(|py| match outcome {
                Ok(value) => drop(future.call_method1(py, "set_result", ((None::<&str>, value),))),
                Err(error) => drop(future.call_method1(py, "set_result", ((kind(&error), error.to_string()),))),
            });
        });
    });
    Ok(Work(task.abort_handle()))
}

fn kind(error: &Error) -> &'static str {
    match error {
        Error::Order(refusal) if refusal.fault == Fault::Withheld => "withheld",
        Error::Order(refusal) if refusal.fault == Fault::Denied => "denied",
        Error::Order(refusal) if refusal.fault == Fault::NotFound => "not_found",
        Error::NoSuchSandbox { .. } => "not_found",
        Error::Paused(_) => "paused",
        Error::Verifier(_) | Error::Verdict | Error::AlreadyClaimed => "refused",
        _ => "other",
    }
}

fn parse<T: DeserializeOwned>(json: &str) -> Result<T, Error> {
    serde_json::from_str(json).map_err(unusable)
}

fn parse_tag(tag: Option<String>) -> Result<Option<Tag>, Error> {
    tag.map(|tag| tag.parse().map_err(unusable)).transpose()
}

fn unusable(cause: impl ToString) -> Error {
    Error::Unusable(cause.to_string())
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{Connection, Stream, Work, connect, leave};
}
