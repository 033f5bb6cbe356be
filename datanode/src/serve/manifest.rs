//! Serving manifests, which the worker keeps.

use std::sync::Weak;

use bytes::Bytes;
use phdfs_common::{
    transport::{Stream, TransportError},
    wire::{
        Refusal,
        manifest::{ManifestKeeper, ManifestPart, ReadManifest},
    },
};

pub(crate) async fn serve_manifest(
    keeper: Option<&Weak<dyn ManifestKeeper>>,
    request: ReadManifest,
    mut stream: Stream,
) -> Result<(), TransportError> {
    let read = async {
        let pages = if let ManifestPart::Pages(pages) = &request.part { pages.len() } else { 0 };
        Refusal::check_range("a manifest's pages", pages, 0..=ReadManifest::MAX_ITEMS)?;
        Refusal::check_range("its paths", request.id.tops.len(), 1..=ReadManifest::MAX_ITEMS)?;
        keeper.and_then(Weak::upgrade).ok_or(Refusal::Stopping)?.read(request).await
    };
    let items = match read.await {
        Ok(items) => items,
        Err(refusal) => return stream.refuse(refusal).await,
    };
    let lens = items.as_ref().map(|items| items.iter().map(Bytes::len).collect::<Vec<_>>());
    stream.queue(&Ok::<_, Refusal>(lens)).await?;
    for item in items.into_iter().flatten() {
        stream.send_bytes(item).await?;
    }
    stream.send_part(Bytes::new(), true).await
}
