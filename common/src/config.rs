//! Reading and writing the TOML files that configure nodes and clients.

use std::{
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use serde::{Serialize, de::DeserializeOwned};

use crate::{limits::MAX_CONFIG_BYTES, local_path};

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
    #[error("{} is not valid: the path {typed:?} cannot be used: {cause}", path.display())]
    BadPath { path: PathBuf, typed: PathBuf, cause: io::Error },
}

/// Where a config was read from, which is where its relative paths start.
pub struct Location(PathBuf);

impl Location {
    /// Replaces each path of the config by the absolute one that it means. See [`local_path`].
    pub fn resolve<'a>(
        &self,
        paths: impl IntoIterator<Item = &'a mut PathBuf>,
    ) -> Result<(), ConfigError> {
        let dir = self.0.parent().unwrap_or(&self.0);
        for typed in paths {
            *typed = local_path::resolve_in_config(dir, typed).map_err(|cause| {
                ConfigError::BadPath { path: self.0.clone(), typed: typed.clone(), cause }
            })?;
        }
        Ok(())
    }
}

/// Reads the file at `path`.
pub fn load<T: DeserializeOwned>(path: &Path) -> Result<(T, Location), ConfigError> {
    let unreadable = |cause| ConfigError::Read { path: path.to_owned(), cause };
    let path = local_path::resolve(path).map_err(unreadable)?;
    let text = read_small_file(&path).map_err(unreadable)?;
    let location = Location(std::path::absolute(&path).map_err(unreadable)?);
    match toml::from_str(&text) {
        Ok(config) => Ok((config, location)),
        Err(cause) => Err(ConfigError::Invalid { path, cause: Box::new(cause) }),
    }
}

/// Reads a config, certificate or the like, and refuses one that is too large to be that.
pub fn read_small_file(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_CONFIG_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_CONFIG_BYTES {
        let why = format!("it is larger than the limit of {} MiB", MAX_CONFIG_BYTES >> 20);
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, why));
    }
    String::from_utf8(bytes).map_err(|cause| io::Error::new(io::ErrorKind::InvalidData, cause))
}

/// For `#[serde(with)]`: a duration such as `15s`, short enough to add to any clock.
pub mod duration {
    use std::time::Duration;

    pub use humantime_serde::serialize;
    use serde::{Deserializer, de::Error};

    use crate::limits::MAX_DURATION;

    /// Refuses one that is over [`MAX_DURATION`].
    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
        match humantime_serde::deserialize(from)? {
            span if span <= MAX_DURATION => Ok(span),
            _ => Err(Error::custom("a duration must be at most 100 years")),
        }
    }
}

/// Replaces the file at `path`.
pub fn save<T: Serialize>(path: &Path, config: &T) -> Result<(), ConfigError> {
    toml::to_string(config)
        .map_err(io::Error::other)
        .and_then(|text| crate::durable::write(path, text.as_bytes()))
        .map_err(|cause| ConfigError::Write { path: path.to_owned(), cause })
}
