//! What every command is given.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use phdfs_client::{Client, Config, Dataset, OpenOptions, staging::SCHEME};

use crate::output::{Excerpt, Output, count, note};

/// The global options, and what depends on the build's [`Servers`](crate::Servers).
pub struct Context {
    /// What `--config` names.
    pub config: Option<PathBuf>,
    /// Where results go.
    pub out: Output,
    pub(crate) grammar: fn() -> clap::Command,
    pub(crate) salvage: fn(&Path, &Path) -> Result<()>,
    pub(crate) restore: fn(&Path, &Path) -> Result<()>,
}

impl Context {
    /// What `--config` or `PHDFS_CONFIG` names.
    pub fn config_path(&self) -> Result<PathBuf> {
        let from_env = std::env::var_os("PHDFS_CONFIG").filter(|path| !path.is_empty());
        self.config.clone().or(from_env.map(PathBuf::from)).context(
            "no cluster was named; pass --config or set PHDFS_CONFIG to the client.toml \
             that `phdfs dev` or `phdfs init` wrote",
        )
    }

    /// A client of the cluster that the config names.
    pub async fn client(&self) -> Result<Client> {
        Ok(Client::connect(Config::load(self.config_path()?).map_err(Excerpt::new)?).await?)
    }

    /// Opens a path in the cluster, or a staged copy as `file://DIR`, which needs no config.
    pub async fn open(&self, path: &str, options: OpenOptions) -> Result<Dataset> {
        if path.starts_with(SCHEME) {
            let dataset = Dataset::open_staged(path, options).await?;
            if let lacking @ 1.. = dataset.missing_files() {
                let files = count(lacking, "file");
                note(format_args!("phdfs: warning: {path} lacks {files} that could not be packed"));
            }
            return Ok(dataset);
        }
        let opened = async { Ok(self.client().await?.open_with(path, options).await?) }.await;
        let url = format!("{SCHEME}{path}");
        if opened.is_err() && Dataset::open_staged(&url, OpenOptions::default()).await.is_ok() {
            note(format_args!("phdfs: the staged copy in that directory opens as {url}"));
        }
        opened
    }
}
