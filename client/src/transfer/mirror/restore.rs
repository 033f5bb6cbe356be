//! Going back: to a whole version, or only for what was deleted. No bytes are copied.

use std::collections::HashMap;

use phdfs_common::{
    path::{InnerPath, StorePath},
    stored::{Change, HistoryChange, Schema, SchemaEdit},
    wire::{Refusal, namenode::Describe},
};

use super::{
    compare::{Differences, pairs_within},
    diff::changes,
    side::{Stored, in_present},
    update::Update,
};
use crate::{
    Error, ErrorKind, Report, Result, connection::Connection, error::Detail,
    transfer::plan::moved_fields,
};

async fn present(connection: &Connection, path: &StorePath) -> Result<Stored> {
    let found = Stored::present(connection, &path.tree.dataset).await?;
    Ok(found.ok_or_else(|| Refusal::NotFound(format!("/{}", path.tree.dataset)))?)
}

async fn publish(connection: &Connection, update: Update) -> Result<Report> {
    update.publish(connection, Default::default(), Default::default()).await
}

pub(crate) async fn restore(
    connection: &Connection,
    path: &str,
    version: Option<u64>,
) -> Result<Report> {
    let path: StorePath = path.parse()?;
    if path.tree.snapshot.is_none() && version.is_none() {
        let why = "name a snapshot, as in /dataset@name, or a version that the log shows";
        return Err(Error::invalid(format!("restore of {path}"), why));
    }
    let (now, then) =
        (present(connection, &path).await?, Stored::pin(connection, &path, version, false).await?);
    let (top, mut found) = (&path.inner, Differences::default());
    let nodes = found
        .compare_paths(connection, &then, Some(&now), &[(top.clone(), top.clone())], &|_, _| true)
        .await?;
    let number = then.version.number;
    if nodes[0].is_none() {
        return Err(Refusal::NotFound(format!("{} in version {number}", in_present(&path))).into());
    }
    let mut update =
        Update::new("restore", format_args!("version {number} of"), &in_present(&path));
    let fields = moved_fields(&then.version.schema.fields, top, top);
    let layout = if top.is_root() { &then } else { &now }.version.schema.layout;
    update.schema =
        Some(SchemaEdit { cleared: Some(top.clone()), update: Schema { fields, layout } });
    update.may_displace = true;
    update.add(found, true)?;
    publish(connection, update).await
}

/// Forgets the fields that were declared at or below a directory.
pub(crate) async fn clear_fields(connection: &Connection, path: &str) -> Result<()> {
    let path: StorePath = path.parse()?;
    let layout = present(connection, &path).await?.version.schema.layout;
    let mut update = Update::new("clear", "the fields of", &path);
    update.schema = Some(SchemaEdit {
        cleared: Some(path.inner),
        update: Schema { fields: Vec::new(), layout },
    });
    publish(connection, update).await.map(drop)
}

/// The commands that have deleted something at, below or above `path`, the latest first. Each comes
/// as the version before that, and the paths.
async fn deletions(
    connection: &Connection,
    path: &StorePath,
) -> Result<Vec<(u64, Vec<InnerPath>)>> {
    let found = connection.namenodes.call(Describe { dataset: path.tree.dataset.clone() }).await?;
    let current = &found.record.current;
    let notes = changes(
        connection,
        current.dataset,
        found.kept_from + 1..=current.number,
        true,
        usize::MAX,
    )
    .await?;
    let mut by_command = HashMap::<u64, (u64, u64, Vec<InnerPath>)>::new();
    for (version, mut note) in notes.unwrap_or_default() {
        note.paths.retain(|own| own.starts_with(&path.inner) || path.inner.starts_with(own));
        if !note.paths.is_empty() {
            let (last, _, paths) =
                by_command.entry(note.command).or_insert((0, version - 1, Vec::new()));
            *last = version;
            paths.append(&mut note.paths);
        }
    }
    let mut commands: Vec<_> = by_command.into_values().collect();
    commands.sort_unstable_by_key(|(last, ..)| std::cmp::Reverse(*last));
    Ok(commands.into_iter().map(|(_, before, paths)| (before, paths)).collect())
}

async fn undelete_dataset(connection: &Connection, path: &StorePath) -> Result<Report> {
    let dataset = path.tree.dataset.clone();
    connection.change(&dataset, Change::History(HistoryChange::Undelete(dataset.clone()))).await?;
    let space = connection.namenodes.call(Describe { dataset }).await?.record.space;
    Ok(Report {
        files: space.files,
        bytes: space.pile_bytes - space.held_bytes,
        ..Report::default()
    })
}

pub(crate) async fn undelete(connection: &Connection, path: &str) -> Result<Report> {
    let path: StorePath = path.parse()?;
    let refuse = |why: String| Err(Error::invalid(format!("undelete of {path}"), why));
    if path.tree.snapshot.is_some() {
        return Err(Refusal::ReadOnly(path.tree.to_string()).into());
    }
    let Some(now) = Stored::present(connection, &path.tree.dataset).await? else {
        return match path.inner.is_root() {
            true => undelete_dataset(connection, &path).await,
            false => refuse(format!(
                "there is no dataset {}; if it was deleted, undelete that",
                path.tree
            )),
        };
    };
    for (before, paths) in deletions(connection, &path).await? {
        let then = Stored::pin(connection, &path, Some(before), false).await?;
        let (mut found, pairs) = (Differences::default(), pairs_within(paths, &path.inner));
        found.compare_paths(connection, &then, Some(&now), &pairs, &|_, _| true).await?;
        if !found.added.is_empty() {
            let mut update = Update::new("undelete", "in", &path);
            update.add(Differences { added: found.added, ..Differences::default() }, true)?;
            return publish(&connection.for_command(format!("undelete {path}")), update).await;
        }
    }
    if path.inner.is_root() {
        match undelete_dataset(connection, &path).await {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                return refuse(
                    "a deleted dataset had that name; `mv` this one to another first".into(),
                );
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            outcome => return outcome,
        }
    }
    Err(Detail::NothingDeleted(path.to_string()).into())
}
