//! A namenode's settings, as its `config.toml` holds them.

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

/// A namenode's settings.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// Which of `members` this is.
    pub id: u64,
    /// The UDP address to bind.
    pub listen: SocketAddr,
    /// The TCP address of its health, metrics and status page, if not loopback at the port of
    /// `listen`.
    pub http_listen: Option<SocketAddr>,
    /// Show the status page, with the names of all datasets, to whoever reaches `http_listen`.
    #[serde(default)]
    pub public_status_page: bool,
    /// Where the namespace and the replicated log are kept.
    pub data_dir: PathBuf,
    /// The replication of a dataset that is created without one.
    #[serde(default = "default_replication")]
    pub default_replication: u8,
    /// RocksDB's share of memory: its block cache and write buffers together.
    #[serde(default = "default_cache_size")]
    pub cache_size: ByteSize,
    /// The namenodes that form the group at the first start, or that a new member is to join. This
    /// one is among them.
    pub members: Vec<Member>,
    /// The namenode's certificate.
    pub tls: TlsFiles,
    /// How long things last.
    #[serde(default)]
    pub timing: Timing,
}

/// A namenode of the group.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Member {
    /// It never changes.
    pub id: u64,
    /// `host:port`, which may.
    pub address: String,
}

/// The `[timing]` table. The leader's values count.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Timing {
    /// How often datanodes report.
    #[serde(with = "config::duration")]
    pub heartbeat: Duration,
    /// A datanode that is silent for this long gets no new blocks, and its replicas do not count.
    #[serde(with = "config::duration")]
    pub dead_after: Duration,
    /// Its blocks are copied elsewhere after this long, which leaves it time for a restart.
    #[serde(with = "config::duration")]
    pub repair_after: Duration,
    /// A writer that is silent for this long loses its uncommitted blocks.
    #[serde(with = "config::duration")]
    pub lease: Duration,
    /// A pin that no reader has renewed for this long is idle.
    #[serde(with = "config::duration")]
    pub pin_idle_after: Duration,
    /// How long a pin outlives its readers, so that a requeued job resumes on the same version.
    #[serde(with = "config::duration")]
    pub pin_retention: Duration,
    /// A dataset that has not changed for this long is compacted, if that is worth it.
    #[serde(with = "config::duration")]
    pub compact_after: Duration,
    /// In a dataset that has a code, a block is encoded this long after it was written, and a stripe is
    /// regrouped this long after a block of it lost its last file.
    #[serde(with = "config::duration")]
    pub encode_after: Duration,
    /// How long datanodes honour a user's grant, and so how long a right that is taken away lingers.
    #[serde(with = "config::duration")]
    pub grant: Duration,
    /// How long what is deleted or overwritten can be brought back, unless its dataset says otherwise.
    #[serde(with = "config::duration")]
    pub undo: Duration,
}

impl Timing {
    /// The pace of heartbeats and of planning during repairs. At the usual one, a datanode would
    /// spend a third of its time waiting for its next orders.
    pub(crate) fn hurried_heartbeat(&self) -> Duration {
        self.heartbeat / 5
    }
}

impl Default for Timing {
    fn default() -> Self {
        Self {
            heartbeat: Duration::from_millis(500),
            dead_after: Duration::from_secs(5),
            repair_after: Duration::from_secs(300),
            lease: Duration::from_secs(120),
            pin_idle_after: Duration::from_secs(300),
            pin_retention: Duration::from_secs(7 * 24 * 3600),
            compact_after: Duration::from_secs(600),
            encode_after: Duration::from_secs(1800),
            grant: Duration::from_secs(900),
            undo: Duration::from_secs(24 * 3600),
        }
    }
}

fn default_replication() -> u8 {
    3
}

fn default_cache_size() -> ByteSize {
    ByteSize::mib(128)
}

impl Config {
    /// The default settings.
    pub fn new(
        id: u64,
        listen: SocketAddr,
        members: Vec<Member>,
        data_dir: PathBuf,
        tls: TlsFiles,
    ) -> Self {
        Self {
            id,
            listen,
            http_listen: None,
            public_status_page: false,
            data_dir,
            default_replication: default_replication(),
            cache_size: default_cache_size(),
            members,
            tls,
            timing: Timing::default(),
        }
    }

    /// Reads a config file. Relative paths in it start from its directory.
    pub fn load(path: &Path) -> Result<Self, ConfigError> {
        let (mut config, location) = config::load::<Self>(path)?;
        location.resolve([&mut config.data_dir])?;
        location.resolve(config.tls.paths_mut())?;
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
            id = 1
            members = [{ id = 1, address = "a:1" }]
            listen = "[::]:1"
            http_listen = "127.0.0.1:2"
            public_status_page = true
            data_dir = "data"
            default_replication = 2
            cache_size = "1 MiB"
            [timing]
            heartbeat = "250ms"
            dead_after = "1s"
            repair_after = "1m"
            lease = "1m"
            pin_idle_after = "1m"
            pin_retention = "1day"
            compact_after = "1h"
            grant = "1m"
        "#;
        let config: Config = toml::from_str(text).unwrap();
        assert_eq!((config.cache_size.0, config.default_replication), (1 << 20, 2));
        assert_eq!(config.timing.dead_after, 4 * config.timing.heartbeat);
    }
}
