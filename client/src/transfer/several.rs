//! Putting and getting several sources, each under its own name, as `cp` does.

use std::{
    collections::{BTreeMap, HashSet},
    io,
    path::{Path, PathBuf},
};

use phdfs_common::{
    local_path::split_url,
    path::{StorePath, names_dir, split_name},
    stored::Node,
    wire::{Refusal, namenode::Scope},
};
use tokio::task::spawn_blocking;

use super::{
    GetOptions, PutOptions,
    folder::store_scan,
    get::{get, get_version},
    mirror::get_to_bucket,
    plan::{Plan, plan, upload},
    put, put_url,
};
use crate::{
    Error, Report, Result,
    connection::Connection,
    external::Address,
    local_files::{Scan, parent, resolve},
};

const FEW_FILES: usize = 4;

fn name_of(source: &Path) -> Result<String> {
    let name = source.file_name().and_then(|name| name.to_str()).map(String::from);
    name.ok_or_else(|| {
        Error::local(source, io::Error::other("it has no name in UTF-8 to be stored under"))
    })
}

fn check_distinct<'a>(names: impl Iterator<Item = &'a str>) -> Result<()> {
    let mut seen = HashSet::new();
    let twice = names.into_iter().find(|name| !seen.insert(*name));
    twice.map_or(Ok(()), |name| {
        Err(Error::invalid("sources", format!("two of them are named {name:?}")))
    })
}

pub(crate) async fn put_all(
    connection: &Connection,
    sources: Vec<PathBuf>,
    target: &str,
    options: PutOptions,
) -> Result<Report> {
    let (target, filter): (StorePath, _) = (target.parse()?, options.filter.clone());
    let names: Vec<_> = sources.iter().map(|source| name_of(source)).collect::<Result<_>>()?;
    check_distinct(names.iter().map(String::as_str))?;
    let (all, top) = (sources.clone(), target.inner.clone());
    let sort = move || {
        let (mut files, mut others, mut report) =
            (BTreeMap::<PathBuf, Vec<_>>::new(), Vec::new(), Report::default());
        for (source, name) in sources.into_iter().zip(names) {
            if source.to_str().and_then(split_url).is_some() {
                others.push((source, name));
                continue;
            }
            let source = resolve(&source)?;
            match source.metadata().map_err(|cause| Error::local(&source, cause))? {
                found if !found.is_file() => others.push((source, name)),
                _ if !filter.accepts(&name) => report.excluded += 1,
                found => files
                    .entry(parent(&source).into())
                    .or_default()
                    .push((top.join(&name)?, found.len())),
            }
        }
        Result::<_>::Ok((files, others, report))
    };
    let (files, others, mut report) = spawn_blocking(sort).await??;
    let upload = upload(connection, "put", all, &options, &target, true).await?;
    let store = async {
        let connection = &upload.connection;
        for (dir, files) in files {
            options.progress.found(files.len() as u64, files.iter().map(|(_, size)| size).sum());
            let Plan { mut ingest, files, placed } =
                plan(connection, files, true, &target, options.clone()).await?;
            store_scan(&mut ingest, Scan::of(dir, target.inner.clone(), files), placed).await?;
            report.merge(ingest.finish().await?);
        }
        for (source, name) in others {
            let (target, options) =
                (target.tree.path_of(target.inner.join(&name)?.as_str()), options.clone());
            report.merge(match source.to_str().filter(|url| split_url(url).is_some()) {
                Some(url) => put_url(connection, url, &target, options).await?,
                None => put(connection, source, &target, options).await?,
            });
        }
        Ok(report)
    };
    upload.run(Box::pin(store)).await
}

/// Gets one source, to this machine or to S3.
pub(crate) async fn get_anywhere(
    connection: &Connection,
    source: &str,
    target: &Path,
    options: GetOptions,
) -> Result<Report> {
    match Address::of_bucket(target)? {
        Some(address) => {
            get_to_bucket(
                connection,
                source,
                address,
                names_dir(&target.to_string_lossy()),
                options,
            )
            .await
        }
        None => get(connection, source, target, options).await,
    }
}

pub(crate) async fn get_all(
    connection: &Connection,
    sources: Vec<StorePath>,
    target: &Path,
    options: GetOptions,
) -> Result<Report> {
    let name = |path: &StorePath| {
        path.inner.split().map_or(path.tree.dataset.as_str(), |(_, name)| name).to_owned()
    };
    let names: Vec<_> = sources.iter().map(name).collect();
    check_distinct(names.iter().map(String::as_str))?;
    let (mut report, is_local) = (Report::default(), Address::of_bucket(target)?.is_none());
    let is_beside = |a: &StorePath, b: &StorePath| {
        a.tree == b.tree && split_name(a.inner.as_str()).0 == split_name(b.inner.as_str()).0
    };
    for siblings in sources.chunk_by(is_beside) {
        let (tree, paths) =
            (&siblings[0].tree, siblings.iter().map(|path| path.inner.clone()).collect::<Vec<_>>());
        let nodes = connection.namenodes.lookup(&Scope::Named(tree.clone()), &paths).await?;
        let mut files = HashSet::new();
        for (source, node) in siblings.iter().zip(nodes) {
            match node {
                None => report.failures.push(Refusal::NotFound(source.to_string()).into()),
                // Opening their directory once costs less than opening each of many.
                Some(Node::File(_)) if is_local && siblings.len() > FEW_FILES => {
                    _ = files.insert(source.inner.as_str().to_owned())
                }
                Some(_) => report.merge(
                    get_anywhere(
                        connection,
                        &source.to_string(),
                        &target.join(name(source)),
                        options.clone(),
                    )
                    .await?,
                ),
            }
        }
        if !files.is_empty() {
            let dir = StorePath {
                tree: tree.clone(),
                inner: split_name(paths[0].as_str()).0.to_owned().try_into()?,
            };
            let options = GetOptions { chosen: Some(files.into()), ..options.clone() };
            report.merge(get_version(connection, &dir, None, resolve(target)?, options).await?);
        }
    }
    Ok(report)
}
