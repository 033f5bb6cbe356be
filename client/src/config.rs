//! The client's settings, as `client.toml` holds them.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use bytesize::ByteSize;
use phdfs_common::{config, transport::TlsFiles};
use serde::Deserialize;

use crate::{Error, Result, error::Detail, staging::CacheConfig};

/// Where the cluster is, who the client is, and how much it may use.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    pub(crate) namenodes: Vec<String>,
    pub(crate) tls: TlsFiles,
    #[serde(default = "default_memory_budget")]
    pub(crate) memory_budget: ByteSize,
    #[serde(default = "default_guess_cache_size")]
    pub(crate) guess_cache_size: ByteSize,
    #[serde(default = "default_max_staleness", with = "humantime_serde")]
    pub(crate) max_staleness: Duration,
    #[serde(default = "default_timeout", with = "humantime_serde")]
    pub(crate) timeout: Duration,
    #[serde(default = "default_manifest_dir")]
    pub(crate) manifest_dir: PathBuf,
    #[serde(default)]
    pub(crate) trace: Option<PathBuf>,
    #[serde(default)]
    pub(crate) node_cache: Option<CacheConfig>,
}

pub(crate) fn default_memory_budget() -> ByteSize {
    ByteSize::mib(256)
}

fn default_guess_cache_size() -> ByteSize {
    ByteSize::mib(128)
}

fn default_max_staleness() -> Duration {
    Duration::from_secs(5)
}

fn default_timeout() -> Duration {
    Duration::from_secs(15)
}

fn default_manifest_dir() -> PathBuf {
    let caches = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let caches = caches.or_else(|| Some(std::env::home_dir()?.join(".cache")));
    caches.unwrap_or_else(std::env::temp_dir).join("phdfs/manifests")
}

fn node_cache_from_env(
    dir: Option<PathBuf>,
    size: Option<ByteSize>,
) -> Result<Option<CacheConfig>> {
    const DIR: &str = "PHDFS_NODE_CACHE_DIR";
    const SIZE: &str = "PHDFS_NODE_CACHE_SIZE";
    let [own_dir, own_size] =
        [DIR, SIZE].map(|name| std::env::var_os(name).filter(|v| !v.is_empty()));
    let own_dir = own_dir.map(std::path::absolute).transpose();
    let own_size = own_size.map(|size| size.to_string_lossy().parse::<ByteSize>()).transpose();
    let dir = own_dir.map_err(|cause| Error::invalid(DIR, cause))?.or(dir);
    match (dir, own_size.map_err(|cause| Error::invalid(SIZE, cause))?.or(size)) {
        (Some(dir), Some(size)) => Ok(Some(CacheConfig { dir, size })),
        (None, None | Some(ByteSize(0))) => Ok(None),
        _ => Err(Error::invalid("node cache", format!("it needs both {DIR} and {SIZE}"))),
    }
}

impl Config {
    /// Reads a config file. Relative paths in it start from its directory.
    ///
    /// A job often learns its scratch directory only when it starts, so the environment variables
    /// `PHDFS_NODE_CACHE_DIR` and `PHDFS_NODE_CACHE_SIZE` override the file's `[node_cache]`.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let (mut config, dir) = config::load::<Self>(path)?;
        if config.namenodes.is_empty() {
            return Err(Error::invalid(format!("config {path:?}"), "`namenodes` is empty"));
        }
        config.tls.anchor(&dir);
        config.manifest_dir = dir.join(&config.manifest_dir);
        config.trace = config.trace.map(|trace| dir.join(trace));
        let (cache_dir, size) = config.node_cache.map(|c| (dir.join(c.dir), c.size)).unzip();
        config.node_cache = node_cache_from_env(cache_dir, size)?;
        Ok(config)
    }

    /// Reads the file that the environment variable `PHDFS_CONFIG` names.
    pub fn from_env() -> Result<Self> {
        let named = std::env::var_os("PHDFS_CONFIG").filter(|path| !path.is_empty());
        Self::load(named.ok_or(Detail::NoConfig)?)
    }

    /// The bytes that one epoch, `read_many` or writer may hold. The default is 256 MiB.
    pub fn memory_budget(self, bytes: u64) -> Self {
        Self { memory_budget: ByteSize(bytes), ..self }
    }

    /// The bytes that [`Client::read`](crate::Client::read) may fill with files it expects to be
    /// asked for. The default is 128 MiB, and 0 turns guessing off.
    pub fn guess_cache_size(self, bytes: u64) -> Self {
        Self { guess_cache_size: ByteSize(bytes), ..self }
    }

    /// How long [`Client::read`](crate::Client::read) may go on serving a file that another client
    /// has changed. The default is 5 seconds.
    pub fn max_staleness(self, max_staleness: Duration) -> Self {
        Self { max_staleness, ..self }
    }

    /// How long one request may take, and how long a failing one is retried. The default is 15
    /// seconds.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Adds the path of each file that is read by path to `file`, for
    /// [`Client::repile`](crate::Client::repile) to learn from. Processes on one machine may share
    /// the file.
    pub fn trace(self, file: impl Into<PathBuf>) -> Self {
        Self { trace: Some(file.into()), ..self }
    }

    /// Keeps up to `bytes` of what open datasets read in `dir`, where later epochs and this
    /// machine's other processes find it. By default there is no such cache, and 0 turns it off.
    pub fn node_cache(self, dir: impl Into<PathBuf>, bytes: u64) -> Self {
        Self { node_cache: Some(CacheConfig { dir: dir.into(), size: ByteSize(bytes) }), ..self }
    }

    /// Where the manifests of open datasets are kept. The default is `~/.cache/phdfs/manifests`.
    pub fn manifest_dir(self, dir: impl Into<PathBuf>) -> Self {
        Self { manifest_dir: dir.into(), ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An unknown key is refused, so one that was renamed would stop users' configs from loading.
    #[test]
    fn every_released_key_is_known() {
        let text = r#"
            tls = { authority = "ca.pem", certificate = "own.pem", key = "key.pem" }
            namenodes = ["a:1"]
            memory_budget = "1 MiB"
            guess_cache_size = 0
            max_staleness = "2s"
            timeout = "1m"
            manifest_dir = "manifests"
            trace = "reads.trace"
            node_cache = { dir = "cache", size = "3GB" }
        "#;
        let config: Config = toml::from_str(text).unwrap();
        assert_eq!((config.memory_budget.0, config.guess_cache_size.0), (1 << 20, 0));
        assert_eq!((config.max_staleness.as_secs(), config.timeout.as_secs()), (2, 60));
        assert_eq!(config.node_cache.unwrap().size.0, 3_000_000_000);
    }
}
