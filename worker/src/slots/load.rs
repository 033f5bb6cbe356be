//! Bringing one pile for the slot store, as a block that holds it alone.

use bytes::Bytes;
use futures::StreamExt;
use phdfs_client::{
    Error, Result,
    internal::{Connection, Detail},
};
use phdfs_common::{
    clock::Timestamp,
    format::{Block, BlockHeader, BlockTail, EntryKind, EntryName, PileBuilder},
    ids::{BlockId, DatasetId, FileId, PileId},
    limits::MAX_READ_BYTES,
    stored::Origin,
    transport::{Role, TransportError, unless_shed},
    wire::{
        Peer, Refusal,
        datanode::Request,
        slots::{Amount, Duty, PileLoad, SourceFault},
    },
};
use tokio::task::spawn_blocking;

use super::supply::{LOADS_AT_ONCE, Sources, is_denied};

/// So many are taken to mean that the whole source is denied.
const MAX_DENIED_IN_A_ROW: u32 = 64;

/// What is known of a pile that lacks some of its entries.
#[derive(Clone)]
pub(super) struct Gaps {
    pub present: Amount,
    /// The first object to which access was denied, which may be granted later.
    pub denied: Option<(Origin, Refusal)>,
}

/// Packs a pile from its objects. One that has changed since the listing, or is denied where others
/// are not, is left empty.
pub(super) async fn from_source(
    sources: &Sources,
    duty: &Duty,
    pile: PileLoad,
) -> Result<(Vec<Bytes>, Option<Gaps>)> {
    let entries: Vec<_> = (0..pile.entries).map(|entry| (pile.id, entry)).collect();
    let (url, origins) = sources.origins(duty.dataset, &entries).await?;
    let origins: Vec<Origin> = origins.into_iter().collect::<Option<_>>().ok_or(Detail::Freed)?;
    let url = &url;
    let fetch = |origin: Origin| async move {
        let _turn = sources.loads.acquire().await;
        let read = sources.read(url, &origin, 0..origin.len).await;
        (origin, read)
    };
    let mut fetched = futures::stream::iter(origins).map(fetch).buffered(LOADS_AT_ONCE).boxed();
    let mut builder = PileBuilder::new(pile.id);
    let mut present = Amount::default();
    let mut denied: Option<(Origin, Refusal)> = None;
    let mut denied_in_a_row: u32 = 0;
    let (mut entry, mut path_bytes) = (0, 0);
    while let Some((origin, read)) = fetched.next().await {
        denied_in_a_row = if read.as_ref().is_err_and(is_denied) { denied_in_a_row + 1 } else { 0 };
        let bytes: Option<Bytes> = match read {
            Ok(bytes) => Some(bytes),
            Err(Refusal::Source { fault: SourceFault::Changed, .. }) => None,
            Err(refusal)
                if (1..MAX_DENIED_IN_A_ROW.min(pile.entries)).contains(&denied_in_a_row) =>
            {
                denied = denied.or(Some((origin.clone(), refusal)));
                None
            }
            Err(refusal) => return Err(refusal.into()),
        };
        let name = EntryName {
            hash: None,
            object: None,
            kind: EntryKind::Plain,
            file: FileId(pile.id.0.wrapping_add(entry.into())),
            written: Timestamp::default(),
            attributes: origin.attributes,
            group: entry,
            piece_offset: origin.offset,
            file_size: Some(origin.size)
                .filter(|&size| size == origin.offset + u64::from(origin.len)),
            path: origin.path,
        };
        (entry, path_bytes) = (entry + 1, path_bytes + name.path.as_str().len());
        if !PileBuilder::can_index(entry as usize, path_bytes) {
            return Err(Detail::Unexpected.into());
        }
        builder.push(&name, bytes.as_deref().unwrap_or_default());
        present.files += u64::from(bytes.is_some());
    }
    let (shape, bytes) = builder.finish();
    present.bytes = shape.data_len.into();
    let header = BlockHeader {
        format: BlockHeader::FORMAT,
        cluster: sources.connection.cluster,
        dataset: duty.dataset,
        dataset_name: duty.dataset_name.clone(),
        block: BlockId(pile.id.0),
    };
    let mut tail = BlockTail::default();
    tail.push(&shape);
    let is_partial = present.files < pile.entries.into();
    Ok((
        vec![header.encode(), bytes, tail.finish()],
        is_partial.then_some(Gaps { present, denied }),
    ))
}

/// Copies a stored pile from the first replica that has all of it sound.
pub(super) async fn from_replica(
    connection: &Connection,
    dataset: DatasetId,
    pile: PileId,
) -> Result<Vec<Bytes>> {
    let found = connection.namenodes.locate(&[pile]).await?.pop();
    let mut location = found.ok_or(Detail::Freed)?;
    fastrand::shuffle(&mut location.replicas);
    let mut failure = Error::from(Detail::NoReplica);
    for Peer { address, .. } in location.replicas {
        failure = match unless_shed(|| copy(connection, &address, location.block, pile)).await {
            Ok(Ok(block)) => {
                let checked =
                    spawn_blocking(move || is_sound(&block, dataset, pile).then_some(block));
                if let Some(block) = checked.await? {
                    return Ok(vec![block]);
                }
                let hint = Request::Suspect(location.block);
                let _ = connection.dialer.call::<_, ()>(Role::Datanode, &address, &hint).await;
                Detail::Checksum { address }.into()
            }
            Ok(Err(refusal)) => Detail::DatanodeRefused { address, refusal }.into(),
            Err(cause) => Detail::Datanode { address, cause }.into(),
        };
    }
    Err(failure.reading(format_args!("pile {pile}")))
}

async fn copy(
    connection: &Connection,
    address: &str,
    block: BlockId,
    pile: PileId,
) -> Result<Result<Bytes, Refusal>, TransportError> {
    let mut stream = connection.dialer.open(Role::Datanode, address).await?;
    stream.send_last(&Request::CopyPile { block, pile }).await?;
    let len = match stream.receive::<Result<u32, Refusal>>().await? {
        Ok(len) if len as usize <= MAX_READ_BYTES => len as usize,
        Ok(len) => return Err(TransportError::FrameTooLarge(len as usize)),
        Err(refusal) => return Ok(Err(refusal)),
    };
    let mut bytes = vec![0; len];
    stream.receive_bytes(&mut bytes).await?;
    stream.receive_end().await?;
    Ok(Ok(bytes.into()))
}

fn is_sound(block: &[u8], dataset: DatasetId, pile: PileId) -> bool {
    let directory = Block(block).directory().ok().filter(|found| found.header.dataset == dataset);
    let placed = directory.and_then(|directory| directory.pile(pile).copied());
    placed
        .is_some_and(|placed| placed.shape.corruptions(&block[placed.offset as usize..]).is_empty())
}
