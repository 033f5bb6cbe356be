//! Writing a file. It appears whole when its upload has ended, or not at all.

use std::sync::Arc;

use axum::{
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use phdfs_client::{Client, Error, Metadata, WriteOptions, internal::GatewayFile};
use phdfs_common::{
    path::{Label, StorePath},
    stored::Condition,
    wire::Refusal,
};

use super::{
    Shared,
    call::Call,
    exception::{Exception, Result},
    status::find,
};
use crate::shared::{
    batches::{MAX_SMALL_FILE_BYTES, SmallFile, Verdict},
    path::{split, split_dataset},
    upload::{BLOCK_BYTES, Upload},
    users::User,
};

fn exists(path: &str) -> Exception {
    Exception::AlreadyExists(format!("{path} already exists"))
}

/// Where a file goes, and how.
struct Target {
    path: String,
    overwrite: bool,
    metadata: Metadata,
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

    /// Its dataset, and the rest of it as a batch takes it.
    fn header(&self) -> phdfs_client::Result<(Label, GatewayFile)> {
        let StorePath { tree, inner: path } = self.path.parse().map_err(Error::from)?;
        if tree.snapshot.is_some() {
            return Err(Refusal::ReadOnly(tree.to_string()).into());
        }
        let condition = if self.overwrite { Condition::Overwrite } else { Condition::Absent };
        let attributes = self.metadata.or_default(0o644);
        Ok((tree.dataset, GatewayFile { path, attributes, condition, object: None }))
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

pub(super) async fn create(
    shared: &Shared,
    user: &User,
    call: &Call,
    mut body: Upload,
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
    let mut start = Vec::new();
    while start.len() <= MAX_SMALL_FILE_BYTES
        && let Some(bytes) = body.next().await?
    {
        start.extend_from_slice(&bytes);
    }
    if start.len() > MAX_SMALL_FILE_BYTES {
        let _permit = shared.large_uploads.enter()?;
        target.store_alone(client, &start, &mut body).await?;
    } else {
        let (dataset, header) = target.header()?;
        let file = Arc::new(SmallFile { header, contents: start, _permits: vec![permit] });
        match user.batches.store(&dataset, file.clone()).await? {
            Verdict::Stored => {}
            Verdict::AlreadyThere => return Err(exists(&target.path)),
            Verdict::Unknown => return Err(Exception::Retriable("the gateway is stopping".into())),
            Verdict::BatchOverQuota => {
                target.store_alone(client, &file.contents, &mut body).await?;
            }
        }
    }
    Ok((StatusCode::CREATED, [(header::LOCATION, call.hadoop_url())]).into_response())
}
