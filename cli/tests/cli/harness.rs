//! Runs the binary, and clusters of it.
//!
//! ```ignore
//! let dev = Dev::start(1);
//! write_tree(&dev.path("src"), [("a/1.txt", "one")]);
//! assert_eq!(dev.run(&["put", "src", "/ds", "--json"]).ok().json()["files"], 1);
//! dev.run(&["cat", "/ds/none"]).fails_with("/ds/none does not exist");
//! ```

use std::{
    collections::BTreeMap,
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    thread,
    time::{Duration, Instant},
};

use phdfs_common::checksum::crc32c;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

const PATIENCE: Duration = Duration::from_secs(60);

/// The binary, with no config.
pub fn phdfs(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_phdfs"));
    command.args(args).env_remove("PHDFS_CONFIG").env_remove("PHDFS_LOG").stdin(Stdio::null());
    command
}

/// Runs a command to its end.
pub fn run(command: &mut Command) -> Run {
    let output = command.output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    Run { command: format!("{command:?}"), status: output.status, stdout: output.stdout, stderr }
}

/// How a command ended.
#[must_use]
pub struct Run {
    command: String,
    pub status: ExitStatus,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Run {
    /// Expects success.
    #[track_caller]
    pub fn ok(&self) -> &Self {
        assert!(self.status.success(), "{}: {}\n{}", self.command, self.status, self.stderr);
        self
    }

    /// Expects an orderly failure, with `message` on stderr.
    #[track_caller]
    pub fn fails_with(&self, message: &str) -> &Self {
        let Self { command, status, stderr, .. } = self;
        assert!(matches!(status.code(), Some(1 | 2)), "{command}: {status}\n{stderr}");
        assert!(stderr.contains(message), "{command}: no {message:?} in\n{stderr}");
        self
    }

    pub fn text(&self) -> String {
        String::from_utf8(self.stdout.clone()).unwrap()
    }

    pub fn lines(&self) -> Vec<String> {
        self.text().lines().map(String::from).collect()
    }

    /// Each line of stdout, as JSON.
    pub fn rows(&self) -> Vec<Value> {
        self.text().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The only line of stdout, as JSON.
    #[track_caller]
    pub fn json(&self) -> Value {
        let [row] = self.rows().try_into().unwrap();
        row
    }

    /// The text under `key` in each row.
    pub fn column(&self, key: &str) -> Vec<String> {
        self.rows().iter().map(|row| row[key].as_str().unwrap().to_owned()).collect()
    }
}

/// A process in the background, which is killed when this is dropped.
pub struct Background(pub Child);

impl Background {
    pub fn spawn(command: &mut Command) -> Self {
        Self(command.spawn().unwrap())
    }

    /// Sends `signal`, and waits for the process to end.
    pub fn end(&mut self, signal: Signal) -> ExitStatus {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
        wait_until("the process ends", || self.0.try_wait().unwrap().is_some());
        self.0.wait().unwrap()
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// `phdfs dev --dir cluster`, in a temporary directory that is also where commands run.
pub struct Dev {
    pub process: Background,
    dir: TempDir,
    node_env: Vec<(&'static str, String)>,
}

impl Dev {
    pub fn start(datanodes: usize) -> Self {
        Self::start_with(&["--datanodes", &datanodes.to_string()])
    }

    pub fn start_with(args: &[&str]) -> Self {
        Self::start_with_env(args, Vec::new())
    }

    /// The nodes get `node_env`, and the clients do not.
    pub fn start_with_env(args: &[&str], node_env: Vec<(&'static str, String)>) -> Self {
        let dir = tempfile::tempdir().unwrap();
        Self { process: launch(dir.path(), args, &node_env), dir, node_env }
    }

    /// Reopens the `cluster` in `dir`.
    pub fn start_in(dir: TempDir) -> Self {
        Self { process: launch(dir.path(), &[], &[]), dir, node_env: Vec::new() }
    }

    /// Runs `dev` again, once the last one has ended.
    pub fn reopen(&mut self, args: &[&str]) {
        self.process = launch(self.dir.path(), args, &self.node_env);
    }

    /// A path in the temporary directory.
    pub fn path(&self, relative: &str) -> PathBuf {
        self.dir.path().join(relative)
    }

    /// The binary, as a client of this cluster.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = phdfs(args);
        command.current_dir(&self.dir).env("PHDFS_CONFIG", self.path("cluster/client.toml"));
        command
    }

    pub fn run(&self, args: &[&str]) -> Run {
        run(&mut self.command(args))
    }

    /// The process of a node such as `datanode-1`.
    pub fn pid(&self, node: &str) -> Pid {
        let pid = fs::read_to_string(self.path(&format!("cluster/{node}/pid"))).unwrap();
        Pid::from_raw(pid.trim().parse().unwrap()).unwrap()
    }

    /// `kill -9` of a node.
    pub fn kill(&self, node: &str) {
        kill_process(self.pid(node), Signal::KILL).unwrap();
        wait_until("the node is gone", || !is_running(self.pid(node)));
    }
}

impl Drop for Dev {
    fn drop(&mut self) {
        let _ = self.process.0.kill();
        // The nodes hold the lock, and must be gone before their directories can be removed.
        let _ = File::open(self.path("cluster/lock")).and_then(|lock| lock.lock());
        if thread::panicking() {
            for entry in fs::read_dir(self.path("cluster")).into_iter().flatten().flatten() {
                if let Ok(log) = fs::read_to_string(entry.path().join("log")) {
                    eprintln!("--- {:?}\n{log}", entry.file_name());
                }
            }
        }
    }
}

fn launch(dir: &Path, args: &[&str], env: &[(&str, String)]) -> Background {
    let (out, err) = (dir.join("dev.out"), dir.join("dev.err"));
    let mut command = phdfs(&["dev", "--dir", "cluster"]);
    command.args(args).current_dir(dir).envs(env.iter().cloned());
    command.stdout(File::create(&out).unwrap()).stderr(File::create(&err).unwrap());
    let mut process = Background::spawn(&mut command);
    wait_until("dev is ready", || {
        let has_ended = process.0.try_wait().unwrap().is_some();
        assert!(!has_ended, "dev ended: {}", fs::read_to_string(&err).unwrap());
        fs::read_to_string(&out).unwrap().contains("client.toml")
    });
    process
}

/// Whether a process exists, other than as a zombie.
pub fn is_running(pid: Pid) -> bool {
    let stat = fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_nonzero()));
    stat.is_ok_and(|stat| !stat.contains(") Z "))
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "timed out waiting until {what}");
        thread::sleep(Duration::from_millis(20));
    }
}

/// Bytes that depend only on `seed`.
pub fn contents(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    // A prime period, so that no two pieces of a large file are alike.
    let period = len.min(65_521);
    fastrand::Rng::with_seed(seed).fill(&mut bytes[..period]);
    let (first, rest) = bytes.split_at_mut(period);
    rest.chunks_mut(period.max(1)).for_each(|part| part.copy_from_slice(&first[..part.len()]));
    bytes
}

/// Other bytes with the same length and the same CRC32C: `bytes` plus the CRC's polynomial.
pub fn with_same_crc(bytes: &[u8]) -> Vec<u8> {
    let mut twin = bytes.to_vec();
    twin.iter_mut().zip(0x1_05EC_76F1_u64.to_le_bytes()).for_each(|(byte, flip)| *byte ^= flip);
    assert!(twin != bytes && crc32c(&twin) == crc32c(bytes));
    twin
}

/// Replaces a file by [`with_same_crc`] of it, and keeps its mtime too.
pub fn change_unnoticeably(path: &Path) {
    let mtime = path.metadata().unwrap().modified().unwrap();
    fs::write(path, with_same_crc(&fs::read(path).unwrap())).unwrap();
    File::open(path).unwrap().set_modified(mtime).unwrap();
}

/// Writes files below `root`. A path that ends in `/` is a directory.
pub fn write_tree<P: AsRef<str>, C: AsRef<[u8]>>(
    root: &Path,
    files: impl IntoIterator<Item = (P, C)>,
) {
    for (path, contents) in files {
        let (dir, name) = path.as_ref().rsplit_once('/').unwrap_or(("", path.as_ref()));
        fs::create_dir_all(root.join(dir)).unwrap();
        if !name.is_empty() {
            fs::write(root.join(dir).join(name), contents).unwrap();
        }
    }
}

/// What is below `root`, in the form that [`write_tree`] takes.
pub fn read_tree(root: &Path) -> BTreeMap<String, Vec<u8>> {
    let (mut tree, mut pending) = (BTreeMap::new(), vec![String::new()]);
    while let Some(dir) = pending.pop() {
        for entry in fs::read_dir(root.join(&dir)).unwrap().map(Result::unwrap) {
            let path = format!("{dir}{}", entry.file_name().to_str().unwrap());
            if entry.path().is_dir() {
                tree.insert(format!("{path}/"), Vec::new());
                pending.push(format!("{path}/"));
            } else {
                tree.insert(path, fs::read(entry.path()).unwrap());
            }
        }
    }
    tree
}

/// Expects the same paths with the same contents.
#[track_caller]
pub fn assert_same_tree(a: &Path, b: &Path) {
    let (a, b) = (read_tree(a), read_tree(b));
    assert_eq!(a.keys().collect::<Vec<_>>(), b.keys().collect::<Vec<_>>());
    for (path, contents) in &a {
        assert!(*contents == b[path], "{path} differs");
    }
}
