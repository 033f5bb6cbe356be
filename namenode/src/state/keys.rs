//! The key space. A key is its table's byte and then big-endian numbers, so that it sorts by them.

use phdfs_common::{
    clock::Timestamp,
    ids::{BlockId, DatasetId, LeaseId, NodeId, PileId, RequestId},
    path::Label,
    stored::Fingerprint,
};

use super::rows::DirId;

/// The last log entry applied, and the membership.
pub const APPLIED: &[u8] = b"A";
/// The `Lineage`.
pub const LINEAGE: &[u8] = b"G";
/// Block to `BlockRow`.
pub const BLOCKS: u8 = b'B';
/// Time and two numbers that make it unique to `Chore`.
pub const CHORES: u8 = b'C';
/// Dataset to `DatasetRow`.
pub const DATASETS: u8 = b'D';
/// The datanodes that are decommissioned.
pub const LEAVING: u8 = b'E';
/// The datasets whose writers are to compress.
pub const COMPRESSING: u8 = b'F';
/// Dataset, until, since, and the rest of a history row's key. It orders history for pruning.
pub const HISTORY: u8 = b'H';
/// A public key's fingerprint to `Revocation`.
pub const REVOKED: u8 = b'K';
/// Lease to the time it runs out.
pub const LEASES: u8 = b'L';
/// Lease and block or pile to `Claim`.
pub const CLAIMS: u8 = b'l';
/// Pile and entry / 64 to `Vec<Member>`: the reverse index of layer 2.
pub const MEMBERS: u8 = b'm';
/// Name to dataset.
pub const NAMES: u8 = b'N';
/// Dataset and live directory to its parent and name.
pub const PARENTS: u8 = b'P';
/// Pile to `PileRow`.
pub const PILES: u8 = b'p';
/// Request to its outcome.
pub const REQUESTS: u8 = b'Q';
/// Time and request. It orders requests for forgetting.
pub const REQUEST_TIMES: u8 = b'q';
/// Dataset, directory, name and NUL to `Row`. A history row's key goes on with its `since`.
pub const ROWS: u8 = b'R';
/// Dataset and name to `SnapshotRecord`.
pub const SNAPSHOTS: u8 = b'S';
/// Name to `UserRecord`.
pub const USERS: u8 = b'U';
/// Dataset and version to `Hold`.
pub const HOLDS: u8 = b'V';
/// Blocks to delete wherever they turn up. Kept for good, as a datanode may be away for long.
pub const DOOMED: u8 = b'X';

/// Name to `AcceleratorRecord`.
pub const ACCELERATORS: u8 = b'a';
/// Dataset and pile. It lists a dataset's piles for its slot.
pub const PILES_OF: u8 = b'd';
/// Pile and entry / 64 to `Vec<Origin>`, for a pile in an outside source.
pub const ORIGINS: u8 = b'o';
/// Dataset to `SlotRecord`.
pub const SLOTS: u8 = b's';

/// Dataset to `History`.
pub const HISTORIES: u8 = b'h';
/// Dataset and line to `LogRecord`.
pub const LOG: u8 = b'j';
/// Dataset, version and note to `ChangedPaths`.
pub const CHANGED: u8 = b'c';
/// The same for the paths that were deleted.
pub const DELETED: u8 = b'e';
/// Dataset and version to the `Schema` that it replaced.
pub const SCHEMAS: u8 = b'f';
/// Dataset and version to `VersionKind`, for one that is not ordinary.
pub const VERSION_KINDS: u8 = b'v';
/// Dataset and id to `OperationRow`.
pub const OPERATIONS: u8 = b'O';
/// Dataset, stage and number to `Vec<InnerPath>`.
pub const STAGED_REMOVALS: u8 = b'r';
/// Dataset to `Draft`.
pub const DRAFTS: u8 = b'W';

/// The fingerprint of an access key's id to `AccessKeyRecord`.
pub const ACCESS_KEYS: u8 = b'k';

/// Dataset to `Code`, for one that is to be encoded.
pub const CODES: u8 = b'T';
/// A stripe's first parity block to `StripeRow`.
pub const STRIPES: u8 = b'Y';
/// Each member of a stripe to the stripe.
pub const STRIPE_OF: u8 = b'y';

/// The entries of a pile that share a row of the reverse index.
pub const MEMBERS_PER_ROW: u32 = 64;

pub fn key(table: u8, numbers: &[u64]) -> Vec<u8> {
    let mut key = Vec::with_capacity(64);
    key.push(table);
    numbers.iter().for_each(|number| key.extend(number.to_be_bytes()));
    key
}

fn with_text(mut key: Vec<u8>, text: &str) -> Vec<u8> {
    key.extend(text.as_bytes());
    key
}

/// The `position`th number of a key.
pub fn number(key: &[u8], position: usize) -> u64 {
    let bytes = key.get(1 + 8 * position..).and_then(<[u8]>::first_chunk);
    bytes.map_or(0, |bytes| u64::from_be_bytes(*bytes))
}

pub fn block(block: BlockId) -> Vec<u8> {
    key(BLOCKS, &[block.0])
}

pub fn code(dataset: DatasetId) -> Vec<u8> {
    key(CODES, &[dataset.0])
}

pub fn stripe(id: BlockId) -> Vec<u8> {
    key(STRIPES, &[id.0])
}

pub fn stripe_of(block: BlockId) -> Vec<u8> {
    key(STRIPE_OF, &[block.0])
}

pub fn leaving(node: NodeId) -> Vec<u8> {
    key(LEAVING, &[node.0])
}

pub fn doomed(block: BlockId) -> Vec<u8> {
    key(DOOMED, &[block.0])
}

pub fn pile(pile: PileId) -> Vec<u8> {
    key(PILES, &[pile.0])
}

pub fn members(pile: PileId, entry: u32) -> Vec<u8> {
    key(MEMBERS, &[pile.0, (entry / MEMBERS_PER_ROW).into()])
}

pub fn origins(pile: PileId, entry: u32) -> Vec<u8> {
    key(ORIGINS, &[pile.0, (entry / MEMBERS_PER_ROW).into()])
}

pub fn pile_of(dataset: DatasetId, pile: PileId) -> Vec<u8> {
    key(PILES_OF, &[dataset.0, pile.0])
}

pub fn accelerator(name: &Label) -> Vec<u8> {
    with_text(vec![ACCELERATORS], name.as_str())
}

pub fn slot(dataset: DatasetId) -> Vec<u8> {
    key(SLOTS, &[dataset.0])
}

pub fn dataset(dataset: DatasetId) -> Vec<u8> {
    key(DATASETS, &[dataset.0])
}

pub fn compressing(dataset: DatasetId) -> Vec<u8> {
    key(COMPRESSING, &[dataset.0])
}

pub fn history_of(dataset: DatasetId) -> Vec<u8> {
    key(HISTORIES, &[dataset.0])
}

pub fn operation(dataset: DatasetId, id: u64) -> Vec<u8> {
    key(OPERATIONS, &[dataset.0, id])
}

pub fn draft(dataset: DatasetId) -> Vec<u8> {
    key(DRAFTS, &[dataset.0])
}

pub fn name(name: &Label) -> Vec<u8> {
    with_text(vec![NAMES], name.as_str())
}

pub fn user(name: &str) -> Vec<u8> {
    with_text(vec![USERS], name)
}

pub fn revoked(key: Fingerprint) -> Vec<u8> {
    with_text(vec![REVOKED], &key.to_string())
}

pub fn access_key(id: Fingerprint) -> Vec<u8> {
    with_text(vec![ACCESS_KEYS], &id.to_string())
}

pub fn parent(dataset: DatasetId, dir: DirId) -> Vec<u8> {
    key(PARENTS, &[dataset.0, dir])
}

pub fn hold(dataset: DatasetId, version: u64) -> Vec<u8> {
    key(HOLDS, &[dataset.0, version])
}

pub fn snapshot(dataset: DatasetId, name: &Label) -> Vec<u8> {
    with_text(key(SNAPSHOTS, &[dataset.0]), name.as_str())
}

pub fn lease(lease: LeaseId) -> Vec<u8> {
    key(LEASES, &[lease.0])
}

pub fn claim(lease: LeaseId, block_or_pile: u64) -> Vec<u8> {
    key(CLAIMS, &[lease.0, block_or_pile])
}

pub fn request(request: RequestId) -> Vec<u8> {
    key(REQUESTS, &[request.0])
}

pub fn request_time(time: Timestamp, request: RequestId) -> Vec<u8> {
    key(REQUEST_TIMES, &[time.0 as u64, request.0])
}

/// What the keys of all of a directory's rows start with.
pub fn dir(dataset: DatasetId, dir: DirId) -> Vec<u8> {
    key(ROWS, &[dataset.0, dir])
}

/// A live row's key. A directory's name is stored with a `/` after it, which makes a depth-first
/// scan give whole paths in bytewise order.
pub fn row(dataset: DatasetId, parent: DirId, name: &str, is_dir: bool) -> Vec<u8> {
    with_text(with_text(dir(dataset, parent), name), if is_dir { "/\0" } else { "\0" })
}

/// The name in a row's key, with its `/` if it is a directory's.
pub fn row_name(key: &[u8]) -> &[u8] {
    key.get(17..).and_then(|rest| rest.split(|&byte| byte == 0).next()).unwrap_or_default()
}

/// Whether a row's key ends with the NUL after its name, where that of a history row goes on.
pub fn is_live(key: &[u8]) -> bool {
    key.len() == 17 + row_name(key).len() + 1
}

/// The key of a history row, and its key in [`HISTORY`].
pub fn history(live_key: &[u8], since: u64, until: u64) -> (Vec<u8>, Vec<u8>) {
    let row = [live_key, &since.to_be_bytes()].concat();
    let index = [&key(HISTORY, &[number(live_key, 0), until, since]), &row[..]].concat();
    (row, index)
}

/// The key that a history row had while it was live.
pub fn live_key(history: &[u8]) -> &[u8] {
    &history[..history.len().saturating_sub(size_of::<u64>())]
}

/// The `since`, `until` and row key in a key of [`HISTORY`].
pub fn history_parts(index: &[u8]) -> (u64, u64, &[u8]) {
    (number(index, 2), number(index, 1), index.get(25..).unwrap_or_default())
}
