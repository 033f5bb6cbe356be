//! Telling whether a path that a user typed is stored or local. Both may start with `/`.

use std::path::{Path, PathBuf};

use phdfs_common::{
    local_path::split_url,
    path::{SCHEME, StorePath},
};
use tokio::task::spawn_blocking;

use super::side::Stored;
use crate::{
    Error, Result,
    connection::Connection,
    external::{Address, Scheme},
    local_files::resolve,
};

pub(super) enum Location {
    Stored(StorePath),
    Local(PathBuf),
    Url(Address),
}

/// What a path is, if its spelling says so.
fn by_spelling(typed: &str) -> Result<Option<Location>> {
    Ok(Some(if typed.starts_with(SCHEME) {
        Location::Stored(typed.parse()?)
    } else if split_url(typed).is_some() {
        match typed.parse()? {
            Address { scheme: Scheme::File, path, .. } => {
                Location::Local(format!("/{path}").into())
            }
            address => Location::Url(address),
        }
    } else if typed.starts_with('/') {
        return Ok(None);
    } else {
        Location::Local(resolve(Path::new(typed))?)
    }))
}

async fn is_here(path: impl Into<PathBuf>) -> Result<bool> {
    let path = path.into();
    Ok(spawn_blocking(move || path.exists()).await?)
}

/// What an absolute path is, by where its first name exists. If that is in both places, a path that
/// is only read goes by where the whole of it does.
async fn by_existence(connection: &Connection, typed: &str, is_read: bool) -> Result<Location> {
    let Ok(path) = typed.parse::<StorePath>() else { return Ok(Location::Local(typed.into())) };
    if !is_here(path.tree.to_string()).await? {
        return Ok(Location::Stored(path));
    }
    let Some(stored) = Stored::present(connection, &path.tree.dataset).await? else {
        return Ok(Location::Local(typed.into()));
    };
    let is_stored = connection.namenodes.find(&stored.scope, &path.inner).await?.is_some();
    match (is_stored, is_here(typed).await?) {
        (true, false) if is_read => Ok(Location::Stored(path)),
        (false, true) if is_read => Ok(Location::Local(typed.into())),
        _ => Err(Error::invalid(
            format!("path {typed:?}"),
            format!(
                "{} is both a dataset and a directory of this machine; write phdfs:/{typed} or \
                 file://{typed}",
                path.tree
            ),
        )),
    }
}

/// What two paths are, of which at least one is stored.
pub(super) async fn locate(
    connection: &Connection,
    first: &str,
    second: &str,
) -> Result<(Location, Location)> {
    let is_outside =
        |found: &Option<Location>| matches!(found, Some(Location::Local(_) | Location::Url(_)));
    let (spelt_first, spelt_second) = (by_spelling(first)?, by_spelling(second)?);
    let one = match spelt_first {
        Some(location) => location,
        None if is_outside(&spelt_second) => Location::Stored(first.parse()?),
        None => by_existence(connection, first, true).await?,
    };
    let other = match (&one, spelt_second) {
        (Location::Stored(_), Some(location)) | (_, Some(location @ Location::Stored(_))) => {
            location
        }
        (Location::Stored(_), None) => by_existence(connection, second, false).await?,
        (_, None) => Location::Stored(second.parse()?),
        _ => {
            return Err(Error::invalid(
                "paths",
                "one of the two must be stored, as in /dataset/dir",
            ));
        }
    };
    Ok((one, other))
}
