//! Writing a file. It appears whole when its upload has ended, or not at all.

use std::{sync::Arc, time::Duration};

use axum::{
    body::{Body, BodyDataStream},
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures::StreamExt;
use phdfs_client::{Client, Metadata, WriteOptions};

use super::{
    Shared,
    call::Call,
    exception::{Exception, Result},
    status::find,
};
use crate::shared::{
    batches::{SmallFile, Target, Verdict},
    path::{split, split_dataset},
    users::User,
};

/// Up to this size, a file is gathered in memory and shares a block with others.
const MAX_SMALL_FILE_BYTES: usize = 1 << 20;
/// An upload holds three blocks, so these are smaller than usual.
pub(super) const BLOCK_BYTES: usize = 16 << 20;
/// A job may hold its output open while it computes.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60 * 60);

fn exists(path: &str) -> Exception {
    Exception::AlreadyExists(format!("{path} already exists"))
}

impl Target {
    fn of(call: &Call) -> Result<Self> {
        if call.lists("createflag", "append") {
            return Err(Exception::Unsupported("append with op=APPEND, not createflag".into()));
        }
        let octal = |text: &str| u32::from_str_radix(text, 8).ok().filter(|&mode| mode <= 0o1777);
        let mode = call.parsed("permission", "an octal mode up to 1777", octal)?;
        Ok(Self {
            path: call.path.clone(),
            overwrite: call.flag("overwrite", false)? || call.lists("createflag", "overwrite"),
            metadata: Metadata::default().mode(mode.unwrap_or(0o644)),
        })
    }

    /// Refuses early what the commit would refuse after the whole upload.
    async fn check(&self, client: &Client, makes_parents: bool) -> Result<()> {
        if let Some(entry) = find(client, &self.path).await? {
            return if entry.is_dir || !self.overwrite { Err(exists(&self.path)) } else { Ok(()) };
        }
        let mut parent = split(&self.path).0;
        loop {
            match find(client, parent).await? {
                Some(entry) if entry.is_dir => return Ok(()),
                Some(_) => {
                    let why = format!("{parent} is a file, not a directory");
                    return Err(Exception::ParentNotDirectory(why));
                }
                None if makes_parents => parent = split(parent).0,
                None => return Err(Exception::FileNotFound(format!("{parent} does not exist"))),
            }
        }
    }

    /// Stores `start` and what is left of `body` in blocks of their own.
    async fn store_alone(&self, client: &Client, start: &[u8], body: &mut Upload) -> Result<()> {
        let (dataset, inner) = split_dataset(&self.path);
        let options = WriteOptions::default().overwrite(self.overwrite).block_bytes(BLOCK_BYTES);
        let mut writer = client.writer(dataset, options).await?;
        let mut file = writer.create(inner, self.metadata)?;
        file.write(start).await?;
        while let Some(bytes) = body.next().await? {
            file.write(&bytes).await?;
        }
        file.finish().await?;
        // A writer skips a file that is there with the same contents. Lock files rely on a refusal.
        match writer.finish().await?.into_result()?.already_there {
            0 => Ok(()),
            _ => Err(exists(&self.path)),
        }
    }
}

const DISCARD_FOR: Duration = Duration::from_secs(5);

/// A request's body.
pub(super) struct Upload(futures::stream::Fuse<BodyDataStream>);

impl Upload {
    pub fn new(body: Body) -> Self {
        Self(body.into_data_stream().fuse())
    }

    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        let next = tokio::time::timeout(IDLE_TIMEOUT, self.0.next()).await;
        let next = next.map_err(|_| Exception::Io("the upload was idle for an hour".into()))?;
        next.transpose().map_err(|cause| Exception::Io(format!("the upload broke off: {cause}")))
    }
}

impl Drop for Upload {
    /// Many clients look for an answer only once they have sent all. If an upload is refused halfway,
    /// closing the connection would show them a broken pipe in place of the reason.
    fn drop(&mut self) {
        if !self.0.is_done()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let mut rest = std::mem::replace(&mut self.0, Body::empty().into_data_stream().fuse());
            let discard = async move { while let Some(Ok(_)) = rest.next().await {} };
            runtime.spawn(async { tokio::time::timeout(DISCARD_FOR, discard).await });
        }
    }
}

pub(super) async fn create(
    shared: &Shared,
    user: &User,
    call: &Call,
    body: Body,
) -> Result<Response> {
    let (client, target) = (&user.client, Target::of(call)?);
    if split_dataset(&target.path).1.is_empty() {
        let path = &target.path;
        return Err(match find(client, path).await? {
            Some(_) => exists(path),
            None => Exception::Io(format!("a file must be inside a dataset, as in /dataset{path}")),
        });
    }
    let makes_parents = call.flag("createparent", true)?;
    if !call.is_redirected()? {
        target.check(client, makes_parents).await?;
        return call.redirect();
    }

    // A writer always makes them.
    if !makes_parents {
        target.check(client, false).await?;
    }
    let permit = shared.transfers.enter()?;
    let (mut body, mut start) = (Upload::new(body), Vec::new());
    while start.len() <= MAX_SMALL_FILE_BYTES
        && let Some(bytes) = body.next().await?
    {
        start.extend_from_slice(&bytes);
    }
    if start.len() > MAX_SMALL_FILE_BYTES {
        let _permit = shared.large_uploads.enter()?;
        target.store_alone(client, &start, &mut body).await?;
    } else {
        let file = Arc::new(SmallFile { target, contents: start, _permit: permit });
        match user.batches.store(file.clone()).await? {
            Verdict::Stored => {}
            Verdict::AlreadyThere => return Err(exists(&file.target.path)),
            Verdict::Unknown => return Err(Exception::Retriable("the gateway is stopping".into())),
            Verdict::BatchOverQuota => {
                file.target.store_alone(client, &file.contents, &mut body).await?;
            }
        }
    }
    Ok((StatusCode::CREATED, [(header::LOCATION, call.hadoop_url())]).into_response())
}
