//! Telling the namenode which changes make up one command, and when a write of many files ends.

use std::{sync::Arc, time::Duration};

use futures::future::BoxFuture;
use phdfs_common::{
    codec,
    ids::random_u64,
    path::{InnerPath, Label, StorePath},
    stored::{self, Cause, Change, Fingerprint, HistoryChange, OperationKind, SchemaEdit},
    wire::change::Outcome,
};

use super::Connection;
use crate::{Report, Result};

/// So many of the longest paths fit in a frame.
const PATHS_AT_ONCE: usize = 2048;
/// After a failure, the namenode may be what has failed.
const PATIENCE_AFTER_FAILURE: Duration = Duration::from_millis(900);

impl Connection {
    fn cause_or(&self, summary: impl ToString) -> Cause {
        let new = || Cause { command: random_u64(), summary: summary.to_string(), operation: None };
        self.namenodes.cause().cloned().unwrap_or_else(new)
    }

    pub(crate) fn with_cause(&self, cause: Cause) -> Self {
        Self { namenodes: Arc::new(self.namenodes.with_cause(cause)), ..self.clone() }
    }

    /// The same connection, whose changes have one line in the log. If they are part of a command
    /// already, they stay so.
    pub(crate) fn for_command(&self, summary: impl ToString) -> Self {
        self.with_cause(self.cause_or(summary))
    }
}

/// A write that the namenode knows to be unfinished. It begins with the first writer that starts on
/// its connection.
pub(crate) struct Operation {
    pub connection: Connection,
    pub id: u64,
    dataset: Label,
    /// It is one upload of several, which end together.
    is_part: bool,
}

impl Operation {
    /// One that the same user runs again with the same `identity` and `target` takes over from this.
    pub fn new(
        connection: &Connection,
        summary: &str,
        identity: Option<&str>,
        target: &StorePath,
        kind: OperationKind,
    ) -> Self {
        let is_staged = matches!(kind, OperationKind::Staged { .. });
        let same =
            |identity| codec::encode(&(&*connection.user, is_staged, identity, &target.inner));
        let id =
            identity.map_or_else(random_u64, |identity| Fingerprint::of(&same(identity)).short());
        let cause = connection.cause_or(summary);
        let (is_part, own) = (
            cause.operation.is_some(),
            stored::Operation { id, target: target.inner.clone(), kind },
        );
        let operation = cause.operation.or(Some(own));
        let connection = connection.with_cause(Cause { operation, ..cause });
        Self { connection, id, dataset: target.tree.dataset.clone(), is_part }
    }

    async fn submit(&self, change: HistoryChange) -> Result<Outcome> {
        self.connection.change(&self.dataset, Change::History(change)).await
    }

    pub async fn end(&self) -> Result<()> {
        self.submit(HistoryChange::End { dataset: self.dataset.clone(), is_to_resume: false })
            .await
            .map(drop)
    }

    /// Ends it if it can, or with `is_to_resume` only if it has stored nothing.
    pub async fn give_up(&self, is_to_resume: bool) {
        let end = self.submit(HistoryChange::End { dataset: self.dataset.clone(), is_to_resume });
        let _ = tokio::time::timeout(PATIENCE_AFTER_FAILURE, end).await;
    }

    /// Awaits an upload on this operation's connection. It is complete unless it fails as a whole, or
    /// could not tell which files it lacks. The upload is boxed, since it is large.
    pub async fn run(&self, upload: BoxFuture<'_, Result<Report>>) -> Result<Report> {
        let outcome = upload.await;
        match &outcome {
            _ if self.is_part => {}
            Ok(report) if !report.is_cut_short => self.end().await?,
            _ => self.give_up(true).await,
        }
        outcome
    }

    pub async fn unstage(&self, paths: &[InnerPath]) -> Result<()> {
        for paths in paths.chunks(PATHS_AT_ONCE) {
            self.submit(HistoryChange::Unstage {
                dataset: self.dataset.clone(),
                paths: paths.into(),
            })
            .await?;
        }
        Ok(())
    }

    /// Makes one version in which `removals` are gone and the staged files are there.
    pub async fn publish(&self, removals: &[InnerPath], schema: Option<SchemaEdit>) -> Result<()> {
        let (dataset, lists) = (self.dataset.clone(), removals.chunks(PATHS_AT_ONCE));
        let removals = lists.len() as u32;
        for (paths, number) in lists.zip(0..) {
            self.submit(HistoryChange::StageRemovals {
                dataset: dataset.clone(),
                number,
                paths: paths.into(),
            })
            .await?;
        }
        let mut outcome = self.submit(HistoryChange::Publish { dataset, removals, schema }).await?;
        while let Outcome::Publishing { dataset, version } = outcome {
            outcome = self.submit(HistoryChange::Proceed { dataset, version }).await?;
        }
        Ok(())
    }
}
