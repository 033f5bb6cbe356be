//! A datanode's settings, as its `config.toml` holds them.

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use bytesize::ByteSize;
use phdfs_common::{
    config::{self, ConfigError},
    transport::TlsFiles,
};
use serde::{Deserialize, Serialize};

/// A datanode's settings.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// The TCP address to bind.
    pub listen: SocketAddr,
    /// The `host:port` at which others reach it, if that is not `listen`.
    pub advertise: Option<String>,
    /// The TCP address of its health and metrics, if not loopback at the port of `listen`.
    pub http_listen: Option<SocketAddr>,
    /// The `host:port` of every namenode.
    pub namenodes: Vec<String>,
    /// One directory on each disk.
    pub disks: Vec<PathBuf>,
    /// Where it notes which disks it has formatted. It must be on none of them. By default it is the
    /// directory of the config file or, where there is no file, of the certificate.
    pub state_dir: Option<PathBuf>,
    /// Replicas are spread over racks.
    #[serde(default = "default_rack")]
    pub rack: String,
    /// The space to leave free on each disk.
    #[serde(default = "default_reserve")]
    pub reserve: ByteSize,
    /// The memory for the tables of piles.
    #[serde(default = "default_index_cache_size")]
    pub index_cache_size: ByteSize,
    /// How long a deleted block waits in the trash.
    #[serde(default = "default_trash_retention", with = "config::duration")]
    pub trash_retention: Duration,
    /// How often every replica is read and checked in the background.
    #[serde(default = "default_scrub_interval", with = "config::duration")]
    pub scrub_interval: Duration,
    /// The datanode's certificate.
    pub tls: TlsFiles,
}

fn default_rack() -> String {
    "default".into()
}

fn default_reserve() -> ByteSize {
    ByteSize::mib(256)
}

fn default_index_cache_size() -> ByteSize {
    ByteSize::mib(256)
}

fn default_trash_retention() -> Duration {
    Duration::from_secs(6 * 3600)
}

fn default_scrub_interval() -> Duration {
    Duration::from_secs(14 * 24 * 3600)
}

impl Config {
    /// The default settings.
    pub fn new(
        listen: SocketAddr,
        namenodes: Vec<String>,
        disks: Vec<PathBuf>,
        tls: TlsFiles,
    ) -> Self {
        Self {
            listen,
            advertise: None,
            http_listen: None,
            namenodes,
            disks,
            state_dir: None,
            rack: default_rack(),
            reserve: default_reserve(),
            index_cache_size: default_index_cache_size(),
            trash_retention: default_trash_retention(),
            scrub_interval: default_scrub_interval(),
            tls,
        }
    }

    pub(crate) fn state_dir(&self) -> &Path {
        self.state_dir.as_deref().or(self.tls.certificate.parent()).unwrap_or(Path::new("."))
    }

    /// Reads a config file. Relative paths in it start from its directory.
    pub fn load(path: &Path) -> Result<Self, ConfigError> {
        let (mut config, location) = config::load::<Self>(path)?;
        location.resolve(&mut config.disks)?;
        location.resolve(config.tls.paths_mut())?;
        location.resolve([config.state_dir.get_or_insert_with(|| ".".into())])?;
        Ok(config)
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
            listen = "[::]:1"
            advertise = "b:1"
            http_listen = "127.0.0.1:2"
            namenodes = ["a:1"]
            disks = ["one", "two"]
            rack = "east"
            reserve = "1 MiB"
            index_cache_size = 4096
            trash_retention = "1h"
            scrub_interval = "2days"
        "#;
        let config: Config = toml::from_str(text).unwrap();
        assert_eq!((config.reserve.0, config.index_cache_size.0), (1 << 20, 4096));
        assert_eq!(config.scrub_interval, 48 * config.trash_retention);
    }
}
