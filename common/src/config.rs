//! Reading and writing the TOML files that configure nodes and clients.

use std::{
    io,
    path::{Path, PathBuf},
};

use serde::{Serialize, de::DeserializeOwned};

/// Why a TOML file could not be used.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum ConfigError {
    #[error("cannot read {}: {cause}", path.display())]
    Read { path: PathBuf, cause: io::Error },
    #[error("cannot write {}: {cause}", path.display())]
    Write { path: PathBuf, cause: io::Error },
    #[error("{} is not valid: {cause}", path.display())]
    Invalid { path: PathBuf, cause: Box<toml::de::Error> },
}

/// Reads the file at `path`, and gives with it the directory that its relative paths start from.
pub fn load<T: DeserializeOwned>(path: &Path) -> Result<(T, PathBuf), ConfigError> {
    let unreadable = |cause| ConfigError::Read { path: path.to_owned(), cause };
    let text = std::fs::read_to_string(path).map_err(unreadable)?;
    let config = toml::from_str(&text)
        .map_err(|cause| ConfigError::Invalid { path: path.to_owned(), cause: Box::new(cause) })?;
    let mut dir = std::path::absolute(path).map_err(unreadable)?;
    dir.pop();
    Ok((config, dir))
}

/// Replaces the file at `path`.
pub fn save<T: Serialize>(path: &Path, config: &T) -> Result<(), ConfigError> {
    toml::to_string(config)
        .map_err(io::Error::other)
        .and_then(|text| crate::durable::write(path, text.as_bytes()))
        .map_err(|cause| ConfigError::Write { path: path.to_owned(), cause })
}
