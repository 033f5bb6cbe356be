//! SeaweedFS by path: one process with a master, a volume server and a filer. It neither
//! encrypts its traffic nor syncs its writes.

use std::{
    io::{Read as _, Write},
    net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::Signal;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use crate::{
    job::{Job, Measured},
    machine::Clock,
    process::{self, Server},
    workload::Workload,
};

const CONNECTIONS: usize = 16;
const INGEST_ATTEMPTS: usize = 3;
const MAX_HEAD_BYTES: usize = 4096;

pub struct Seaweedfs {
    _server: Server,
    weed: PathBuf,
    filer: SocketAddr,
    filer_grpc_port: u16,
    dir: TempDir,
}

impl Seaweedfs {
    pub fn start(weed: &Path, work_dir: &Path, host: Ipv4Addr) -> Result<Self> {
        let dir = TempDir::new_in(work_dir)?;
        let mut command = Command::new(weed);
        command.args([
            "-logtostderr",
            "server",
            "-dir=.",
            "-filer",
            "-filer.localSocket=filer.sock",
        ]);
        command.args([format!("-ip={host}"), format!("-ip.bind={host}")]);
        command.args([
            "-master.telemetry=false",
            "-master.peers=none",
            "-volume.hasSlowRead=false",
            "-volume.preStopSeconds=0",
        ]);
        let (mut held, mut addresses) = (Vec::new(), Vec::new());
        for flag in ["filer.port", "master.port", "volume.port"] {
            for suffix in ["", ".grpc"] {
                let free = TcpListener::bind((host, 0))?;
                command.arg(format!("-{flag}{suffix}={}", free.local_addr()?.port()));
                addresses.push(free.local_addr()?);
                held.push(free);
            }
        }
        drop(held);
        let mut server = Server::start(&mut command, dir.path(), Signal::KILL)?;
        let (filer, filer_grpc_port) = (addresses[0], addresses[1].port());
        // The first write also makes the volumes, which is not to be timed.
        server.wait_for(|| Http::connect(filer, 0)?.request("PUT", "/ready", "yes").map(drop))?;
        Ok(Self { _server: server, weed: weed.to_owned(), filer, filer_grpc_port, dir })
    }

    /// Stores the files below `dataset` with SeaweedFS's own bulk loader.
    pub fn ingest(&self, dataset: &str, workload: &Workload) -> Result<Measured> {
        let mut command = Command::new(&self.weed);
        command.current_dir(&self.dir);
        command.args(["-logtostderr", "filer.copy", &format!("-c={CONNECTIONS}")]);
        command.args((0..workload.classes).map(|class| workload.folder(class)));
        command.arg(format!("http://{}.{}{dataset}/", self.filer, self.filer_grpc_port));
        // Now and then it loses its connection, drops files and waits, which is not held against it.
        for _ in 0..INGEST_ATTEMPTS {
            let clock = Clock::start()?;
            let said = process::run(command.stdout(Stdio::null()))?.stderr;
            let measured = clock.stop(workload.files(), workload.bytes())?;
            let said = String::from_utf8_lossy(&said);
            let Some(error) = said.lines().find(|line| line.contains("error")) else {
                return Ok(measured);
            };
            eprintln!("Repeating SeaweedFS's turn after: {error}");
            let everything = format!("{dataset}?recursive=true");
            Http::connect(self.filer, 0)?.request("DELETE", &everything, "")?;
        }
        bail!("filer.copy failed {INGEST_ATTEMPTS} times")
    }

    /// The command that mounts `dataset` at `dir`, read-only and for this user.
    pub fn mount(&self, dataset: &str, dir: &Path, cache: &Path) -> Command {
        let mut command = Command::new(&self.weed);
        command.args([
            "-logtostderr",
            "mount",
            "-readOnly",
            "-allowOthers=false",
            "-localSocket=mount.sock",
        ]);
        command.arg(format!("-filer={}.{}", self.filer, self.filer_grpc_port));
        command.arg(format!("-filer.path={dataset}"));
        command.arg("-dir").arg(dir).arg("-cacheDir").arg(cache);
        command
    }

    pub fn read(&self, dataset: &str, workload: &Workload, seed: u64) -> Result<Measured> {
        read_over_http(self.filer, dataset, workload, seed)
    }
}

/// Gets each file from below `dataset` on any HTTP server, over 16 connections.
pub fn read_over_http(
    filer: SocketAddr,
    dataset: &str,
    workload: &Workload,
    seed: u64,
) -> Result<Measured> {
    let (dataset, workload) = (dataset.to_owned(), workload.clone());
    Job::Seaweedfs(Read { filer, dataset, workload, seed }).measure()
}

/// Reads every file by path, in shuffled order.
#[derive(Serialize, Deserialize)]
pub struct Read {
    filer: SocketAddr,
    dataset: String,
    workload: Workload,
    seed: u64,
}

impl Read {
    pub fn perform(self) -> Result<Measured> {
        let Self { filer, dataset, workload, seed } = self;
        let mut order: Vec<_> = (0..workload.files()).collect();
        fastrand::Rng::with_seed(seed).shuffle(&mut order);
        let (checker, next) = (workload.checker()?, AtomicUsize::new(0));
        let read = |_| {
            let mut http = Http::connect(filer, workload.file_bytes)?;
            while let Some(&file) = order.get(next.fetch_add(1, Relaxed)) {
                let path = format!("{dataset}/{}", workload.path(file));
                checker.check(file, http.request("GET", &path, "")?)?;
            }
            anyhow::Ok(())
        };
        let clock = Clock::start()?;
        process::on_threads(0..CONNECTIONS, read)?;
        let measured = clock.stop(order.len(), workload.bytes())?;
        checker.expect_each(1)?;
        Ok(measured)
    }
}

/// A kept-alive connection. It does less than any HTTP library, to leave the cores to the server.
struct Http {
    socket: TcpStream,
    buffer: Vec<u8>,
}

impl Http {
    fn connect(address: SocketAddr, max_body_bytes: usize) -> Result<Self> {
        let socket = TcpStream::connect(address)?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(Duration::from_secs(30)))?;
        Ok(Self { socket, buffer: vec![0; MAX_HEAD_BYTES + max_body_bytes] })
    }

    /// The body of a successful response.
    fn request(&mut self, method: &str, path: &str, body: &str) -> Result<&[u8]> {
        let head = format!("Host: localhost\r\nContent-Length: {}", body.len());
        let request = format!("{method} {path} HTTP/1.1\r\n{head}\r\n\r\n{body}");
        self.socket.write_all(request.as_bytes())?;
        let mut filled = 0;
        loop {
            let received = self.socket.read(&mut self.buffer[filled..])?;
            ensure!(received > 0, "the response to {method} {path} was cut short");
            filled += received;
            let mut headers = [httparse::EMPTY_HEADER; 32];
            let mut response = httparse::Response::new(&mut headers);
            let httparse::Status::Complete(start) = response.parse(&self.buffer[..filled])? else {
                continue;
            };
            let status = response.code.unwrap_or_default();
            ensure!((200..300).contains(&status), "{method} {path} gave status {status}");
            let length = response.headers.iter().find(|header| header.name == "Content-Length");
            let length: usize =
                str::from_utf8(length.map_or(b"0", |length| length.value))?.parse()?;
            let rest = self.buffer.get_mut(filled..start + length).context("a wrong length")?;
            self.socket.read_exact(rest)?;
            return Ok(&self.buffer[start..start + length]);
        }
    }
}
