//! SeaweedFS by path: one process with a master, a volume server and a filer. It neither
//! encrypts its traffic nor syncs its writes.

use std::{
    net::{Ipv4Addr, SocketAddr, TcpListener},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Result, bail};
use rustix::process::Signal;
use tempfile::TempDir;

use super::{
    http::{self, CONNECTIONS, Connection},
    s3::{KEYS, peer_endpoint},
    s3_client::Endpoint,
};
use crate::{
    job::Measured,
    machine::Clock,
    process::{self, Server},
    workload::Workload,
};

const INGEST_ATTEMPTS: usize = 3;

pub struct Seaweedfs {
    server: Server,
    weed: PathBuf,
    filer: SocketAddr,
    filer_grpc_port: u16,
    dir: TempDir,
}

impl Seaweedfs {
    pub fn start(weed: &Path, work_dir: &Path, host: Ipv4Addr) -> Result<Self> {
        Self::start_with(weed, work_dir, host, &[])
    }

    /// The same on loopback, with S3 at its usual port. It is for a network namespace of one's own.
    pub fn start_with_s3(weed: &Path, work_dir: &Path) -> Result<(Self, Endpoint)> {
        // Each bucket takes volumes of its own.
        let flags =
            ["-s3", "-s3.localSocket=s3.sock", "-volume.max=100", "-master.volumeSizeLimitMB=2048"];
        let mut own = Self::start_with(weed, work_dir, Ipv4Addr::LOCALHOST, &flags)?;
        let endpoint = peer_endpoint((Ipv4Addr::LOCALHOST, 8333).into());
        own.server.wait_for(|| endpoint.prepare())?;
        Ok((own, endpoint))
    }

    fn start_with(weed: &Path, work_dir: &Path, host: Ipv4Addr, flags: &[&str]) -> Result<Self> {
        let dir = TempDir::new_in(work_dir)?;
        let mut command = Command::new(weed);
        command.envs(KEYS).env("AWS_EC2_METADATA_DISABLED", "true");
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
        command.args(flags);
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
        server
            .wait_for(|| Connection::open(filer, 0)?.request("PUT", "/ready", "yes").map(drop))?;
        Ok(Self { server, weed: weed.to_owned(), filer, filer_grpc_port, dir })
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
            Connection::open(self.filer, 0)?.request("DELETE", &everything, "")?;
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
        http::read(self.filer, dataset, workload, seed)
    }
}
