//! Where a writer's blocks go: to a cluster, or into a local directory.

use std::sync::Arc;

use bytes::Bytes;
use futures::future::BoxFuture;
use phdfs_common::{
    content_hash::ContentHash,
    path::InnerPath,
    stored::{FileRecord, Node},
};
use tokio::{sync::oneshot, task::spawn_blocking};

use super::{packer::PackedBlock, session::Session};
use crate::{
    Error, Report, Result,
    error::Detail,
    fetch::Fetcher,
    local_copy::{Draft, PACKED},
};

pub(super) enum Destination {
    Cluster(Box<Session>),
    Local(Arc<Draft>),
}

/// The size and hash of a file in a commit.
pub(super) type Sent = (u64, Option<ContentHash>);

/// A block's place in its writer's sequence. Blocks upload concurrently, but commit in order.
pub(super) struct CommitTurn {
    /// Fails if the block before did.
    pub after: Option<oneshot::Receiver<()>>,
    pub done: oneshot::Sender<()>,
    pub is_last: bool,
}

impl CommitTurn {
    pub async fn take<T>(self, commit: impl Future<Output = Result<T>>) -> Result<T> {
        if let Some(before) = self.after {
            before.await.map_err(|_| Detail::Cancelled)?;
        }
        commit.await.inspect(|_| _ = self.done.send(()))
    }
}

/// Takes a block's piles once they are on disk, so that their memory can be used again.
pub(super) type OnStored = oneshot::Sender<Vec<Bytes>>;

/// What became of a block's files.
pub(super) struct Receipt {
    pub report: Report,
    /// For each file: whether it was stored, as against already there.
    pub outcomes: Vec<Result<bool>>,
}

impl Destination {
    pub fn write(
        &self,
        block: PackedBlock,
        on_stored: OnStored,
        turn: CommitTurn,
    ) -> BoxFuture<'_, Result<Receipt>> {
        Box::pin(async move {
            let sent: Vec<_> =
                block.files.iter().map(|f| (f.record.size, f.record.hash())).collect();
            let committed = match self {
                Self::Cluster(session) => session.write(block, &sent, on_stored, turn).await?,
                Self::Local(draft) => {
                    let draft = draft.clone();
                    let commit = move || {
                        draft.add_piles(&block.bytes, &block.pieces)?;
                        let _ = on_stored.send(block.bytes);
                        Ok(draft.commit(&block.dirs, block.files))
                    };
                    turn.take(async { spawn_blocking(commit).await? }).await?
                }
            };
            let (mut report, mut outcomes) =
                (Report::default(), vec![Result::<_>::Ok(true); sent.len()]);
            let same = committed.already_stored.into_iter().map(|at| (at, Ok(false)));
            let refused =
                committed.refused_files.into_iter().map(|(at, why)| (at, Err(why.into())));
            for (at, outcome) in same.chain(refused) {
                *outcomes.get_mut(at as usize).ok_or(Detail::Unexpected)? = outcome;
            }
            report
                .failures
                .extend(committed.refused_dirs.into_iter().map(|(_, why)| Error::from(why)));
            for (outcome, (size, _)) in outcomes.iter().zip(sent) {
                match outcome {
                    Ok(true) => report.count_file(size),
                    Ok(false) => report.already_there += 1,
                    Err(error) => report.failures.push(error.clone()),
                }
            }
            Ok(Receipt { report, outcomes })
        })
    }

    pub fn session(&self) -> Option<&Session> {
        if let Self::Cluster(session) = self { Some(session) } else { None }
    }

    pub async fn end(&self) {
        if let Some(session) = self.session() {
            session.end().await;
        }
    }

    /// A whole path, for messages.
    pub fn path_of(&self, path: &InnerPath) -> String {
        let top = self.session().map_or(PACKED.into(), |own| format!("/{}", own.dataset.name));
        format!("{top}/{}", path.as_str())
    }

    /// What has been committed at each path. A file comes with its hash wherever `needs_hash` says
    /// so of its position and record.
    pub async fn look_up(
        &self,
        paths: &[InnerPath],
        needs_hash: impl Fn(usize, &FileRecord) -> bool,
    ) -> Result<Vec<Option<Node>>> {
        match self {
            Self::Cluster(session) => {
                let tree = session.dataset.name.clone().into();
                session.connection.look_up_with_hashes(&tree, paths, needs_hash).await
            }
            Self::Local(draft) => {
                Ok(paths.iter().map(|path| draft.tree().file(path.as_str()).cloned()).collect())
            }
        }
    }

    /// Reads what has been committed.
    pub fn fetcher(&self) -> Fetcher {
        match self {
            Self::Cluster(session) => session.connection.fetcher.clone(),
            Self::Local(draft) => Fetcher::local(draft.clone()),
        }
    }
}
