//! The messages between clients, namenodes and datanodes.
//!
//! Each request opens a stream, and is answered with a `Result<Reply, Refusal>`. Bulk data follows
//! a message as raw bytes. See [`crate::codec`] for what may change in these types.

// Only the fields whose names do not say it all are documented.
#![allow(missing_docs)]

pub mod access;
pub mod change;
pub mod datanode;
pub mod heartbeat;
pub mod job;
pub mod namenode;
mod records;
mod refusal;
pub mod revocation;
mod rows;
pub mod slot_states;
pub mod slots;

pub use records::*;
pub use refusal::Refusal;
pub use rows::{RowPacker, Rows};
