//! The client's settings, as `client.toml` holds them.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use bytesize::ByteSize;
use phdfs_common::{config, limits::MAX_DURATION, local_path, transport::TlsFiles};
use serde::Deserialize;

use crate::{Error, Result, error::Detail};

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
    #[serde(default, with = "config::duration")]
    pub(crate) max_staleness: Duration,
    #[serde(default = "default_timeout", with = "config::duration")]
    pub(crate) timeout: Duration,
    #[serde(default = "default_manifest_dir")]
    pub(crate) manifest_dir: PathBuf,
    #[serde(default = "default_manifest_cache_size")]
    pub(crate) manifest_cache_size: ByteSize,
    #[serde(default)]
    pub(crate) trace: Option<PathBuf>,
    #[serde(default)]
    node_cache: NodeCache,
}

/// The `[node_cache]` of a config, which the environment may complete.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct NodeCache {
    dir: Option<PathBuf>,
    size: Option<ByteSize>,
}

pub(crate) fn default_memory_budget() -> ByteSize {
    ByteSize::mib(256)
}

fn default_guess_cache_size() -> ByteSize {
    ByteSize::mib(128)
}

fn default_manifest_cache_size() -> ByteSize {
    ByteSize::gib(8)
}

fn default_timeout() -> Duration {
    Duration::from_secs(15)
}

fn default_manifest_dir() -> PathBuf {
    let caches = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let caches = caches.or_else(|| Some(std::env::home_dir()?.join(".cache")));
    caches.unwrap_or_else(std::env::temp_dir).join("phdfs/manifests")
}

impl NodeCache {
    fn with_env(self) -> Result<Self> {
        const DIR: &str = "PHDFS_NODE_CACHE_DIR";
        const SIZE: &str = "PHDFS_NODE_CACHE_SIZE";
        let [dir, size] = [DIR, SIZE].map(|name| std::env::var_os(name).filter(|v| !v.is_empty()));
        let dir =
            dir.map(|dir| std::path::absolute(local_path::resolve(dir.as_ref())?)).transpose();
        let dir = dir.map_err(|cause| Error::invalid(DIR, cause))?.or(self.dir);
        let size = size.map(|size| size.to_string_lossy().parse::<ByteSize>()).transpose();
        let size = size.map_err(|cause| Error::invalid(SIZE, cause))?;
        // A size in the file may wait for a job to name the directory.
        let why = match (&dir, size) {
            (None, Some(ByteSize(1..))) => format!("it needs `node_cache.dir` or {DIR}"),
            (Some(_), None) if self.size.is_none() => {
                format!("it needs `node_cache.size` or {SIZE}")
            }
            _ => return Ok(Self { dir, size: size.or(self.size) }),
        };
        Err(Error::invalid("node cache", why))
    }
}

impl Config {
    /// Reads a config file. Relative paths in it start from its directory, and `~` and `$VARIABLES`
    /// are expanded.
    ///
    /// A job often learns its scratch directory only when it starts, so the environment variables
    /// `PHDFS_NODE_CACHE_DIR` and `PHDFS_NODE_CACHE_SIZE` override the file's `[node_cache]`.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let (mut config, location) = config::load::<Self>(path)?;
        if let Some(flaw) = config.flaw() {
            return Err(Error::invalid(format!("config {path:?}"), flaw));
        }
        location.resolve(config.tls.paths_mut())?;
        location.resolve([&mut config.manifest_dir])?;
        location.resolve(config.trace.iter_mut().chain(&mut config.node_cache.dir))?;
        config.node_cache = config.node_cache.with_env()?;
        Ok(config)
    }

    fn flaw(&self) -> Option<String> {
        let has_port = |at: &str| at.rsplit_once(':').is_some_and(|at| at.1.parse::<u16>().is_ok());
        if self.namenodes.is_empty() {
            Some("`namenodes` is empty".into())
        } else if self.timeout.is_zero() {
            Some("`timeout` is 0".into())
        } else {
            let bare = self.namenodes.iter().find(|address| !has_port(address))?;
            Some(format!("the namenode {bare:?} needs a port, as in `host:7700`"))
        }
    }

    /// The node cache, if it is on.
    pub(crate) fn cache(&self) -> Option<CacheConfig> {
        let size = self.node_cache.size.filter(|size| size.0 > 0)?;
        Some(CacheConfig { dir: self.node_cache.dir.clone()?, size })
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
    /// has changed, which saves lookups while a dataset is being written. By default it never does.
    pub fn max_staleness(self, max_staleness: Duration) -> Self {
        Self { max_staleness: max_staleness.min(MAX_DURATION), ..self }
    }

    /// How long one request may take, and how long a failing one is retried. The default is 15
    /// seconds.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: timeout.min(MAX_DURATION), ..self }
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
        let node_cache = NodeCache { dir: Some(dir.into()), size: Some(ByteSize(bytes)) };
        Self { node_cache, ..self }
    }

    /// The most that the [manifests](Config::manifest_dir) take, but for those in use. The default is 8 GiB.
    pub fn manifest_cache_size(self, bytes: u64) -> Self {
        Self { manifest_cache_size: ByteSize(bytes), ..self }
    }

    /// Where the manifests of open datasets are kept. The default is `~/.cache/phdfs/manifests`.
    pub fn manifest_dir(self, dir: impl Into<PathBuf>) -> Self {
        Self { manifest_dir: dir.into(), ..self }
    }
}

/// Where the node cache is, and how much it may hold.
#[derive(Clone, Debug)]
pub(crate) struct CacheConfig {
    pub dir: PathBuf,
    pub size: ByteSize,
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
        assert_eq!(config.cache().unwrap().size.0, 3_000_000_000);
    }

    #[test]
    fn settings_that_could_reach_no_namenode_are_named() {
        let flaw = |keys: &str| {
            let tls = "tls = { authority = 'a', certificate = 'c', key = 'k' }";
            toml::from_str::<Config>(&format!("{keys}\n{tls}")).unwrap().flaw()
        };
        assert_eq!(flaw("namenodes = ['a:1', '[::1]:7700']"), None);
        for (keys, why) in [
            ("namenodes = []", "is empty"),
            ("namenodes = ['a:1', 'b']", "\"b\" needs a port"),
            ("namenodes = ['[::1]']", "needs a port"),
            ("namenodes = ['a:1']\ntimeout = '0s'", "`timeout` is 0"),
        ] {
            assert!(flaw(keys).unwrap().contains(why), "{keys}");
        }
    }
}
