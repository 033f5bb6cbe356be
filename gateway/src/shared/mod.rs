//! What a gateway does whatever its protocol: knowing who calls, batching writes, and reading ranges.

pub mod batches;
pub mod download;
pub mod path;
pub mod peer_uid;
pub mod queues;
pub mod upload;
pub mod users;
