//! What the suites that compare loaders share: the link, an S3 server for the peers, and a turn.

use std::{fs, path::Path};

use anyhow::Result;
use tempfile::TempDir;

use super::{outcome, script, script_on, warm};
use crate::{
    Options,
    contestants::{
        phdfs::Phdfs,
        s3::{BUCKET, Minio},
    },
    job::Measured,
    network::{Link, Network},
    process,
    suites::Cache,
    workload::Workload,
};

/// MinIO's data in the work directory, which is kept.
const SHARDS_DIR: &str = "shards";
pub const PEER_WORKERS: usize = 2;
/// In memory, so that they wait for no disk.
const PEERS_CACHE_DIR: &str = "/dev/shm";

/// How a peer's files are packed and read.
///
/// It gets only the first files, so that each worker has equally many whole shards. LitData is many
/// times slower when two workers share one.
pub struct Peer {
    pub loader: &'static str,
    pub shards: usize,
    pub files_each: usize,
    pub settings: &'static [&'static str],
}

pub struct Stage<'a> {
    pub options: &'a Options,
    minio: Minio,
    pub network: Network,
}

/// A workload, and a cluster that holds it.
pub struct Turns<'a> {
    stage: &'a Stage<'a>,
    pub files: &'a Workload,
    pub phdfs: Phdfs,
}

impl<'a> Stage<'a> {
    pub fn start(options: &'a Options) -> Result<Self> {
        let network = Network::enter(1)?;
        let minio = Minio::start(&options.work_dir.join(SHARDS_DIR), network.address(0))?;
        Ok(Self { options, minio, network })
    }

    /// Starts an empty cluster for `files`.
    pub fn turns(&'a self, files: &'a Workload) -> Result<Turns<'a>> {
        let Options { phdfs, work_dir, .. } = self.options;
        let phdfs = Phdfs::start_at(phdfs, work_dir, &[self.network.address(0)], 0)?;
        Ok(Turns { stage: self, files, phdfs })
    }
}

impl Turns<'_> {
    pub fn take(
        &self,
        cache: Cache,
        (loader, source): (&str, &str),
        settings: &[String],
        run: u64,
    ) -> Result<Measured> {
        let Stage { options, minio, network } = self.stage;
        let turn = || {
            let mut command = script_on(options, &self.phdfs, "loaders.py");
            command
                .envs(minio.access())
                .arg(loader)
                .arg(self.files.dir())
                .arg(source)
                .args(settings)
                .args((cache == Cache::Cold).then_some("--cold"));
            outcome(command.arg(format!("--seed={run}")).args(["--scratch", PEERS_CACHE_DIR]))
        };
        network.over(Link::Mtu1500, || cache.checked(&turn))
    }

    /// The setting with which phdfs's turn starts with no manifest.
    pub fn forgetting(&self) -> String {
        format!("--forget={}", self.phdfs.manifests_dir().display())
    }

    pub fn take_peers(&self, peer: &Peer, run: u64) -> Result<Measured> {
        let (prefix, minio) = (self.store(peer)?, &self.stage.minio);
        let source = match peer.loader {
            "webdataset" => minio.url(&format!("{prefix}/{{0000..{:04}}}.tar", peer.shards - 1)),
            _ => format!("s3://{BUCKET}/{prefix}"),
        };
        warm(&minio.objects_dir().join(prefix))?;
        let files = peer.shards * peer.files_each;
        let mut settings = vec![format!("--workers={PEER_WORKERS}"), format!("--files={files}")];
        settings.extend(peer.settings.iter().map(ToString::to_string));
        self.take(Cache::Warm, (peer.loader, &source), &settings, run)
    }

    /// Writes the first files to `dir`, in `shards` of a `format` that `shards.py` knows.
    pub fn pack(&self, format: &str, shards: usize, files_each: usize, dir: &Path) -> Result<()> {
        let mut pack = script(self.stage.options, "shards.py");
        pack.envs(self.stage.minio.access()).arg(format).arg(self.files.dir()).arg(dir);
        process::run(pack.args([shards.to_string(), files_each.to_string()])).map(drop)
    }

    /// Packs and uploads a peer's files, unless an earlier run did. Gives their prefix in the bucket.
    fn store(&self, Peer { loader, shards, files_each, .. }: &Peer) -> Result<String> {
        let Stage { options, minio, .. } = self.stage;
        let prefix = format!("{loader}-{shards}x{files_each}x{}", self.files.file_bytes);
        let done = options.work_dir.join(SHARDS_DIR).join(format!("{prefix}.done"));
        if !done.exists() {
            eprintln!("Writing {prefix}");
            let scratch = TempDir::new_in(&options.work_dir)?;
            let dir = scratch.path().join(&prefix);
            self.pack(loader, *shards, *files_each, &dir)?;
            let keys =
                dir.read_dir()?.map(|file| Ok(format!("{prefix}/{}", file?.file_name().display())));
            minio.upload(scratch.path(), keys.collect::<Result<Vec<_>>>()?)?;
            fs::write(done, "")?;
        }
        Ok(prefix)
    }
}
