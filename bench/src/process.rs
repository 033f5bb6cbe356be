//! Child processes, and what the kernel says of this one.

use std::{
    fmt::Display,
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Child, Command, Output, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};

const START_TIMEOUT: Duration = Duration::from_secs(60);

/// A server that is stopped when this is dropped.
pub struct Server {
    child: Child,
    stop: Signal,
    log: PathBuf,
}

impl Server {
    /// Starts `command` in `dir`, with its output in a log there.
    pub fn start(command: &mut Command, dir: &Path, stop: Signal) -> Result<Self> {
        let log = dir.join("server.log");
        let output = File::create(&log)?;
        command.current_dir(dir).stdout(output.try_clone()?).stderr(output);
        let child = command.spawn().with_context(|| format!("cannot start {command:?}"))?;
        Ok(Self { child, stop, log })
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Waits until `probe` succeeds.
    pub fn wait_for<T>(&mut self, mut probe: impl FnMut() -> Result<T>) -> Result<T> {
        let start = Instant::now();
        loop {
            match probe() {
                Err(cause)
                    if self.child.try_wait()?.is_some() || start.elapsed() > START_TIMEOUT =>
                {
                    bail!("a server did not start: {cause}\n{}", fs::read_to_string(&self.log)?)
                }
                Err(_) => std::thread::sleep(Duration::from_millis(50)),
                ready => return ready,
            }
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            let _ = kill_process(Pid::from_child(&self.child), self.stop);
            let _ = self.child.wait();
        }
    }
}

/// Runs `command`, which must succeed.
pub fn run(command: &mut Command) -> Result<Output> {
    let output = command.output().with_context(|| format!("cannot start {command:?}"))?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{command:?} ended with {}:\n{errors}", output.status);
    Ok(output)
}

/// The seconds that `command` takes, with its output thrown away.
pub fn time(command: &mut Command) -> Result<f64> {
    let start = Instant::now();
    run(command.stdout(Stdio::null()))?;
    Ok(start.elapsed().as_secs_f64())
}

/// Runs `work` on all `inputs` at once, each on a thread of its own.
pub fn on_threads<I: Send, T: Send>(
    inputs: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    std::thread::scope(|scope| {
        let running: Vec<_> = inputs.into_iter().map(|input| scope.spawn(|| work(input))).collect();
        running.into_iter().map(|thread| thread.join().expect("a thread panicked")).collect()
    })
}

/// Writes out what the last contestant left unsynced, so that the next does not pay for it.
pub fn settle(dir: &Path) -> Result<()> {
    Ok(rustix::fs::syncfs(File::open(dir)?)?)
}

/// What follows the colon on the line of a file in `/proc` that starts with `name`.
pub fn proc_field(file: &str, name: &str) -> Result<String> {
    let text = fs::read_to_string(Path::new("/proc").join(file))?;
    let line = text.lines().find(|line| line.starts_with(name));
    let (_, value) = line.and_then(|line| line.split_once(':')).context(format!("no {name}"))?;
    Ok(value.trim().to_owned())
}

/// One of the sizes in a process's `status`.
pub fn memory_mib(process: impl Display, name: &str) -> Result<f64> {
    let size = proc_field(&format!("{process}/status"), name)?;
    Ok(size.trim_end_matches(" kB").parse::<f64>()? / 1024.0)
}

/// The processor time that a process has had, that of ended threads included.
pub fn cpu_seconds(process: i32) -> Result<f64> {
    const TICKS_PER_SECOND: f64 = 100.0;
    let stat = fs::read_to_string(format!("/proc/{process}/stat"))?;
    let (_, fields) = stat.rsplit_once(')').context("it has no name")?;
    let user_and_system = fields.split_whitespace().skip(11).take(2);
    user_and_system.map(|ticks| Ok(ticks.parse::<f64>()? / TICKS_PER_SECOND)).sum()
}

/// This process's peak resident memory, less the files that it has mapped now.
pub fn peak_memory_mib() -> Result<f64> {
    Ok(memory_mib("self", "VmHWM")? - memory_mib("self", "RssFile")?)
}
