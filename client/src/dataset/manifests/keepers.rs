//! Asking a dataset's keepers for the parts of a manifest.

use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::future::BoxFuture;
use phdfs_common::{
    transport::{Role, TransportError, unless_shed},
    wire::{
        Peer, Refusal,
        datanode::Request,
        manifest::{Keepers, ManifestPart, ReadManifest},
    },
};

use super::ManifestSource;
use crate::{Result, cluster::present, error::Detail};

/// Listing the largest dataset that can be opened takes about half of this.
const MAX_BUILD_WAIT: Duration = Duration::from_hours(2);

impl ManifestSource {
    async fn exchange(
        &self,
        peer: &Peer,
        request: &Request,
    ) -> Result<Result<Option<Vec<Bytes>>, Refusal>, TransportError> {
        let mut stream = self.connection.dialer.open(Role::Datanode, &peer.address).await?;
        stream.send_last(request).await?;
        let answer: Result<Option<Vec<u32>>, Refusal> = stream.receive().await?;
        let mut items = Vec::new();
        for &len in answer.iter().flatten().flatten() {
            let mut item = vec![0; len as usize];
            stream.receive_bytes(&mut item).await?;
            items.push(item.into());
        }
        stream.receive_end().await?;
        Ok(answer.map(|lens| lens.map(|_| items)))
    }

    /// Asks one keeper once. It gives nothing if it is still working on the part.
    pub fn ask<'a>(
        &'a self,
        peer: &'a Peer,
        part: &'a ManifestPart,
    ) -> BoxFuture<'a, Result<Option<Vec<Bytes>>>> {
        Box::pin(async move {
            let request = Request::ReadManifest(
                ReadManifest { id: self.id.clone(), part: part.clone() }.into(),
            );
            let (source, address, mut has_shown_grant) =
                (&self.connection.source, peer.address.clone(), false);
            loop {
                match unless_shed(|| self.exchange(peer, &request)).await {
                    Ok(Ok(items)) => return Ok(items),
                    Ok(Err(Refusal::NeedsGrant(dataset))) if !has_shown_grant => {
                        present(
                            &self.connection.dialer,
                            peer,
                            source.grants.get(dataset).await?.into(),
                        )
                        .await?;
                        has_shown_grant = true;
                    }
                    Ok(Err(refusal)) => {
                        return Err(Detail::DatanodeRefused { address, refusal }.into());
                    }
                    Err(cause) => {
                        source.datanodes.failed(peer);
                        return Err(Detail::Datanode { address, cause }.into());
                    }
                }
            }
        })
    }

    /// Those to ask for something: the one at `first`, and then those that have everything.
    fn candidates(&self, first: usize) -> Vec<&Peer> {
        let mut peers: Vec<_> = self.keepers.get(first).into_iter().collect();
        peers.extend(
            self.keepers
                .iter()
                .enumerate()
                .take(Keepers::WHOLE)
                .filter(|at| at.0 != first)
                .map(|at| at.1),
        );
        peers.sort_by_key(|peer| self.connection.source.datanodes.get(peer.node).is_suspect());
        peers
    }

    /// A part from the first keeper that can give it, starting with the one at `first`. A keeper
    /// that is building a manifest is waited for. With pages, another may be quicker.
    pub async fn ask_any(&self, first: usize, part: ManifestPart) -> Option<Vec<Bytes>> {
        let is_pages = matches!(part, ManifestPart::Pages(_));
        let deadline =
            Instant::now() + if is_pages { self.connection.config.timeout } else { MAX_BUILD_WAIT };
        let mut peers = self.candidates(first);
        while !peers.is_empty() && Instant::now() < deadline {
            match self.ask(peers[0], &part).await {
                Ok(Some(items)) => return Some(items),
                Ok(None) if is_pages => peers.rotate_left(1),
                Ok(None) => tracing::debug!("waiting for {} to list the dataset", peers[0].address),
                Err(error) => {
                    tracing::debug!("no manifest from a keeper: {error}");
                    peers.remove(0);
                }
            }
        }
        None
    }
}
