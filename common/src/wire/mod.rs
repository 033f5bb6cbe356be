//! The messages between clients, namenodes and datanodes.
//!
//! Each request opens a stream, and is answered with a `Result<Reply, Refusal>`. Bulk data follows
//! a message as raw bytes. These types change freely with the protocol's version.

// Only the fields whose names do not say it all are documented.
#![allow(missing_docs)]

pub mod about;
pub mod access;
pub mod change;
pub mod datanode;
pub mod heartbeat;
pub mod history;
pub mod job;
pub mod manifest;
pub mod namenode;
mod refusal;
pub mod revocation;
mod rows;
pub mod slot_states;
pub mod slots;
pub mod stripes;

pub use refusal::Refusal;
pub use rows::{RowPacker, Rows};
use serde::{Deserialize, Serialize};

use crate::ids::NodeId;

/// A datanode and how to reach it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Peer {
    pub node: NodeId,
    pub address: String,
}
