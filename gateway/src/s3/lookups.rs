//! Lookups that arrive together share one call to the namenode.
//!
//! The call is sent after all its lookups have arrived, so each sees every earlier write.

use std::sync::Arc;

use phdfs_client::{Client, Result, internal::Detail};
use phdfs_common::{
    path::{InnerPath, Tree},
    stored::Node,
    wire::namenode::Scope,
};
use tokio::sync::oneshot;

use crate::shared::queues::Queues;

type Answer = oneshot::Sender<Result<Option<Node>>>;

pub(super) struct Lookups {
    client: Client,
    queues: Queues<Tree, (InnerPath, Answer)>,
}

impl Lookups {
    pub fn new(client: Client) -> Arc<Self> {
        Arc::new(Self { client, queues: Queues::new() })
    }

    /// What is at `path`. If `tree` itself is missing, that is an error.
    pub async fn find(self: &Arc<Self>, tree: &Tree, path: InnerPath) -> Result<Option<Node>> {
        let (answer, found) = oneshot::channel();
        if self.queues.push(tree, (path, answer)) {
            tokio::spawn(self.clone().drain(tree.clone()));
        }
        found.await.unwrap_or_else(|_| Err(Detail::Cancelled.into()))
    }

    async fn drain(self: Arc<Self>, tree: Tree) {
        let scope = Scope::Named(tree.clone());
        while let Some(batch) = self.queues.next_batch(&tree) {
            let (paths, answers): (Vec<_>, Vec<_>) = batch.into_iter().unzip();
            let found = self.client.connection().namenodes.lookup(&scope, &paths).await;
            let mut found = found.map(Vec::into_iter);
            for answer in answers {
                let own = found.as_mut().map(|nodes| nodes.next().flatten());
                let _ = answer.send(own.map_err(|error| error.clone()));
            }
        }
    }
}
