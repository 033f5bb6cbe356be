//! Where a file's blocks are said to lie.
//!
//! All bytes pass through the gateway, so they are even cuts of the file, on no host in particular.

use serde_json::{Value, json};

use super::{call::Call, exception::Result, open::find_file};
use crate::shared::users::User;

/// Hadoop's jobs split their input by this.
pub(super) const BLOCK_BYTES: u64 = 64 << 20;

/// A file's size, and the start and length of each of its blocks that the asked range touches.
async fn blocks(
    user: &User,
    call: &Call,
) -> Result<(u64, impl Iterator<Item = (u64, u64)> + use<>)> {
    let size = find_file(&user.client, &call.path).await?.size();
    let start = call.bytes("offset")?.unwrap_or(0);
    let end = start.saturating_add(call.bytes("length")?.unwrap_or(size)).min(size);
    let starts = (start - start % BLOCK_BYTES..end).step_by(BLOCK_BYTES as usize);
    let starts = starts.filter(move |_| start < end);
    Ok((size, starts.map(move |start| (start, BLOCK_BYTES.min(size - start)))))
}

pub(super) async fn block_locations(user: &User, call: &Call) -> Result<Value> {
    let locations = blocks(user, call).await?.1.map(|(offset, length)| {
        json!({
            "offset": offset, "length": length, "corrupt": false,
            "hosts": [], "names": [], "cachedHosts": [], "topologyPaths": [], "storageTypes": [],
        })
    });
    Ok(json!({ "BlockLocations": { "BlockLocation": locations.collect::<Vec<_>>() } }))
}

/// The same in the form that clients before Hadoop 3.4 ask for.
pub(super) async fn located_blocks(user: &User, call: &Call) -> Result<Value> {
    let (size, blocks) = blocks(user, call).await?;
    let blocks = blocks.map(|(offset, length)| {
        let block = json!({
            "blockPoolId": "phdfs", "blockId": offset / BLOCK_BYTES, "numBytes": length,
            "generationStamp": 0,
        });
        json!({ "block": block, "startOffset": offset, "isCorrupt": false, "locations": [] })
    });
    Ok(json!({ "LocatedBlocks": {
        "fileLength": size,
        "isUnderConstruction": false,
        "isLastBlockComplete": true,
        "locatedBlocks": blocks.collect::<Vec<_>>(),
    }}))
}
