//! What each process has for itself: a runtime, and a client for each config.
//!
//! A forked child inherits these without their threads, so using or dropping them would hang. It
//! notices its new process id, makes its own, and never touches the old. The locks here are taken
//! only while holding the GIL, which the forking thread holds too.

use std::{
    collections::HashMap,
    ffi::OsString,
    mem::ManuallyDrop,
    path::{Path, PathBuf},
    pin::pin,
    time::Duration,
};

use parking_lot::Mutex;
use phdfs_cli::ClientOnly;
use phdfs_client::{Client, Config, Error, ErrorKind, Pause};
use pyo3::{exceptions::*, prelude::*};
use rustix::io::Errno;
use tokio::runtime::{Builder, Runtime};
use tracing_subscriber::EnvFilter;

/// A job has a process for each worker of each rank, so none needs many.
const MAX_THREADS: usize = 4;
const SIGNAL_CHECK_EVERY: Duration = Duration::from_millis(100);

/// A value that belongs to the runtime of the process that made it.
pub struct Local<T> {
    process: u32,
    value: ManuallyDrop<T>,
}

impl<T> Local<T> {
    pub fn new(value: T) -> Self {
        Self { process: std::process::id(), value: ManuallyDrop::new(value) }
    }

    pub fn is_own(&self) -> bool {
        self.process == std::process::id()
    }

    /// For what needs no runtime.
    pub fn inherited(&self) -> &T {
        &self.value
    }

    pub fn own(&mut self) -> PyResult<&mut T> {
        let why = "an iterator cannot cross a fork; make a new one in this process";
        self.is_own().then_some(&mut *self.value).ok_or_else(|| PyRuntimeError::new_err(why))
    }
}

impl<T> Drop for Local<T> {
    fn drop(&mut self) {
        if self.is_own() {
            // SAFETY: this is the value's last use.
            unsafe { ManuallyDrop::drop(&mut self.value) }
        }
    }
}

#[derive(Default)]
struct Process {
    runtime: Option<&'static Runtime>,
    clients: HashMap<PathBuf, Client>,
    memory_budget: Option<u64>,
    pause: Option<Pause>,
}

fn with_process<T>(_attached: Python<'_>, work: impl FnOnce(&mut Process) -> T) -> T {
    static PROCESS: Mutex<Option<Local<Process>>> = Mutex::new(None);
    let mut process = PROCESS.lock();
    process.take_if(|process| !process.is_own());
    work(&mut process.get_or_insert_with(|| Local::new(Process::default())).value)
}

/// Prints the client's warnings on stderr, such as what a stalled call is waiting for. `PHDFS_LOG`
/// chooses others, as it does for the command.
fn start_logs() {
    let filter = EnvFilter::try_from_env("PHDFS_LOG").unwrap_or_else(|_| "phdfs=warn".into());
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_ansi(false);
    // It fails only in the child of a process that has started them.
    let _ = logs.with_writer(std::io::stderr).try_init();
}

pub fn runtime(py: Python<'_>) -> PyResult<&'static Runtime> {
    with_process(py, |process| {
        if let Some(runtime) = process.runtime {
            return Ok(runtime);
        }
        start_logs();
        let threads = std::thread::available_parallelism()?.get().min(MAX_THREADS);
        let mut builder = Builder::new_multi_thread();
        let runtime = builder.worker_threads(threads).thread_name("phdfs").enable_all().build()?;
        Ok(*process.runtime.insert(Box::leak(Box::new(runtime))))
    })
}

/// Waits without the GIL, and lets Ctrl-C interrupt.
pub fn wait<T: Send>(py: Python<'_>, work: impl Future<Output = T> + Send) -> PyResult<T> {
    let (runtime, mut work) = (runtime(py)?, pin!(work));
    loop {
        let a_while = async { tokio::time::timeout(SIGNAL_CHECK_EVERY, &mut work).await };
        match py.detach(|| runtime.block_on(a_while)) {
            Ok(done) => return Ok(done),
            Err(_) => py.check_signals()?,
        }
    }
}

/// Waits for a call of the client.
pub fn call<T: Send>(
    py: Python<'_>,
    work: impl Future<Output = Result<T, Error>> + Send,
) -> PyResult<T> {
    wait(py, work)?.map_err(exception)
}

pub fn exception(error: Error) -> PyErr {
    let message = error.to_string();
    let with_errno = |errno: Errno, message| PyOSError::new_err((errno.raw_os_error(), message));
    match error.kind() {
        ErrorKind::NotFound => PyFileNotFoundError::new_err(message),
        ErrorKind::AlreadyExists => PyFileExistsError::new_err(message),
        ErrorKind::IsDirectory => PyIsADirectoryError::new_err(message),
        ErrorKind::NotDirectory => PyNotADirectoryError::new_err(message),
        ErrorKind::InvalidInput => PyValueError::new_err(message),
        ErrorKind::PermissionDenied => PyPermissionError::new_err(message),
        ErrorKind::Unavailable => PyConnectionError::new_err(message),
        ErrorKind::NotEmpty => with_errno(Errno::NOTEMPTY, message),
        ErrorKind::QuotaExceeded => with_errno(Errno::DQUOT, message),
        ErrorKind::Corrupt => with_errno(Errno::IO, message),
        _ => PyOSError::new_err(message),
    }
}

/// This process's client for the config file at `path`.
pub fn client(py: Python<'_>, path: &Path) -> PyResult<Client> {
    let (known, budget) = with_process(py, |p| (p.clients.get(path).cloned(), p.memory_budget));
    if let Some(client) = known {
        return Ok(client);
    }
    let mut config = Config::load(path).map_err(exception)?;
    if let Some(bytes) = budget {
        config = config.memory_budget(bytes);
    }
    let client = call(py, Client::connect(config))?;
    Ok(with_process(py, |process| process.clients.entry(path.into()).or_insert(client).clone()))
}

/// Sets the memory budget of the clients that this process makes from now on.
#[pyfunction]
pub fn limit_memory(py: Python<'_>, bytes: u64) {
    with_process(py, |process| process.memory_budget = Some(bytes));
}

/// Holds phdfs's threads between two tasks, so that a fork copies no lock that one has taken.
#[pyfunction]
pub fn pause(py: Python<'_>) {
    with_process(py, |process| {
        let Some(runtime) = process.runtime else { return };
        let _entered = runtime.enter();
        process.pause.get_or_insert_with(|| Pause::new(process.clients.values()));
    });
}

/// Ends a [`pause`].
#[pyfunction]
pub fn resume(py: Python<'_>) {
    with_process(py, |process| process.pause = None);
}

/// Runs the `phdfs` command, in a process that does nothing else, and gives its exit status.
#[pyfunction]
pub fn run_command(args: Vec<OsString>) -> u8 {
    phdfs_cli::main::<ClientOnly>(args)
}
