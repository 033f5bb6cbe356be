//! MinIO with one bucket that anyone may read.

use std::{
    fmt::Write as _,
    fs::{self, Permissions},
    net::{Ipv4Addr, SocketAddr, TcpListener},
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use rustix::process::Signal;
use tempfile::TempDir;

use super::{http, s3_client::Endpoint};
use crate::{
    job::Measured,
    process::{self, Server},
    workload::Workload,
};

pub const BUCKET: &str = "corpus";
pub const KEYS: [(&str, &str); 2] =
    [("AWS_ACCESS_KEY_ID", "bench"), ("AWS_SECRET_ACCESS_KEY", "bench-secret")];

fn script(action: &str) -> Command {
    let mut command = Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("../scripts/s3"));
    command.arg(action).envs(KEYS);
    command
}

/// That of a peer which was started with [`KEYS`].
pub fn peer_endpoint(address: SocketAddr) -> Endpoint {
    Endpoint { address, access_key: KEYS[0].1.into(), secret_key: KEYS[1].1.into() }
}

pub struct Minio {
    _server: Server,
    address: SocketAddr,
    dir: PathBuf,
}

impl Minio {
    /// Starts a server with its data in `dir`, where an earlier one may have left some.
    pub fn start(dir: &Path, host: Ipv4Addr) -> Result<Self> {
        fs::create_dir_all(dir)?;
        let address = TcpListener::bind((host, 0))?.local_addr()?;
        let mut serve = script("serve");
        // Or it would bypass the page cache, from which the other contestants read.
        serve.env("MINIO_API_ODIRECT", "off").args([".", &address.to_string()]);
        serve.env("MINIO_PROMETHEUS_AUTH_TYPE", "public");
        let mut server = Server::start(&mut serve, dir, Signal::KILL)?;
        let bucket = format!("http://{address}/{BUCKET}");
        let put =
            |url: &str, body| process::run(script("curl").args(["-X", "PUT", "--data", body, url]));
        let find = || process::run(script("curl").args(["--head", &bucket]));
        server.wait_for(|| find().or_else(|_| put(&bucket, "")))?;
        let policy = serde_json::json!({ "Version": "2012-10-17", "Statement": [{
            "Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"],
            "Resource": [format!("arn:aws:s3:::{BUCKET}/*"), format!("arn:aws:s3:::{BUCKET}")],
        }]});
        put(&format!("{bucket}?policy="), &policy.to_string())?;
        Ok(Self { _server: server, address, dir: dir.to_owned() })
    }

    pub fn endpoint(&self) -> Endpoint {
        peer_endpoint(self.address)
    }

    pub fn url(&self, key: &str) -> String {
        format!("http://{}/{BUCKET}/{key}", self.address)
    }

    /// Stores each of the files `keys` below `tree`.
    pub fn upload(&self, tree: &Path, keys: impl IntoIterator<Item = String>) -> Result<()> {
        let mut uploads = String::new();
        for key in keys {
            writeln!(uploads, "upload-file = {:?}\nurl = {}", tree.join(&key), self.url(&key))?;
        }
        let config = self.dir.join("uploads");
        fs::write(&config, uploads)?;
        let mut curl = script("curl");
        process::run(curl.args(["--parallel", "--parallel-max", "16", "--config"]).arg(config))?;
        Ok(())
    }

    /// Where it keeps the bucket, in a directory for each prefix.
    pub fn objects_dir(&self) -> PathBuf {
        self.dir.join("data").join(BUCKET)
    }

    /// The environment in which AWS's libraries turn to this server, and to nothing else.
    pub fn access(&self) -> impl Iterator<Item = (&'static str, String)> {
        let fixed = [
            ("AWS_DEFAULT_REGION", "us-east-1"),
            ("AWS_EC2_METADATA_DISABLED", "true"),
            ("NO_PROXY", "*"),
        ];
        let fixed = KEYS.into_iter().chain(fixed).map(|(name, value)| (name, value.to_owned()));
        fixed.chain([("AWS_ENDPOINT_URL", format!("http://{}", self.address))])
    }
}

/// A server that holds a workload.
pub struct S3 {
    minio: Minio,
    dir: TempDir,
}

impl S3 {
    /// Starts a server that holds the files of `workload`.
    pub fn start(work_dir: &Path, workload: &Workload) -> Result<Self> {
        let dir = TempDir::new_in(work_dir)?;
        let minio = Minio::start(dir.path(), Ipv4Addr::LOCALHOST)?;
        minio.upload(&workload.tree(), (0..workload.files()).map(|file| workload.path(file)))?;
        Ok(Self { minio, dir })
    }

    /// Gives a program that runs `binary` with what it needs to read the bucket. It signs nothing,
    /// so that a request costs the server what one from [`S3::read`] does.
    pub fn with_access(&self, binary: &Path) -> Result<PathBuf> {
        let settings: String =
            self.minio.access().map(|(name, value)| format!("{name}='{value}' ")).collect();
        let path = self.dir.path().join("phdfs-with-access");
        symlink(binary, self.dir.path().join("phdfs"))?;
        let command = r#"AWS_SKIP_SIGNATURE=true exec "${0%/*}/phdfs" "$@""#;
        fs::write(&path, format!("#!/bin/sh\n{settings}{command}\n"))?;
        fs::set_permissions(&path, Permissions::from_mode(0o755))?;
        Ok(path)
    }

    /// The objects that have been fetched, by the server's own count.
    pub fn requests(&self) -> Result<u64> {
        let url = format!("http://{}/minio/metrics/v3/api/requests", self.minio.address);
        let metrics = process::run(Command::new("curl").args([
            "--silent",
            "--fail",
            "--noproxy",
            "*",
            &url,
        ]))?;
        let metrics = String::from_utf8(metrics.stdout)?;
        let line = metrics
            .lines()
            .find(|line| line.starts_with(r#"minio_api_requests_total{name="GetObject""#));
        let count =
            line.and_then(|line| line.rsplit(' ').next()).context("MinIO counts no GetObject")?;
        Ok(count.parse::<f64>()? as u64)
    }

    /// Fetches every object from the server itself. Nothing is signed, which spares it work.
    pub fn read(&self, workload: &Workload, seed: u64) -> Result<Measured> {
        http::read(self.minio.address, &format!("/{BUCKET}"), workload, seed)
    }
}
