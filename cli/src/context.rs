//! What every command is given.

use std::path::PathBuf;

use anyhow::{Context as _, Result};
use phdfs_client::{Client, Config, Dataset, OpenOptions, staging::SCHEME};

use crate::output::{Excerpt, Output};

/// The global options.
pub struct Context {
    /// What `--config` names.
    pub config: Option<PathBuf>,
    pub out: Output,
}

impl Context {
    /// A client of the cluster that `--config` or `PHDFS_CONFIG` names.
    pub async fn client(&self) -> Result<Client> {
        let from_env = std::env::var_os("PHDFS_CONFIG").filter(|path| !path.is_empty());
        let path = self.config.clone().or(from_env.map(PathBuf::from)).context(
            "no cluster was named; pass --config or set PHDFS_CONFIG to the client.toml \
             that `phdfs dev` or `phdfs init` wrote",
        )?;
        Ok(Client::connect(Config::load(path).map_err(Excerpt::new)?).await?)
    }

    /// Opens a path in the cluster, or a staged copy as `file://DIR`, which needs no config.
    pub async fn open(&self, path: &str, options: OpenOptions) -> Result<Dataset> {
        Ok(match path.starts_with(SCHEME) {
            true => Dataset::open_staged(path, options).await?,
            false => self.client().await?.open_with(path, options).await?,
        })
    }
}
