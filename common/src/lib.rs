//! What every part of phdfs agrees on: ids, paths, stored formats, wire messages and the transport.
//!
//! This crate is internal. Programs use `phdfs-client`.

pub mod buffers;
pub mod checksum;
pub mod clock;
pub mod codec;
pub mod config;
pub mod content_hash;
pub mod durable;
pub mod format;
pub mod ids;
pub mod limits;
pub mod local_path;
#[cfg(feature = "monitor")]
pub mod monitor;
pub mod path;
pub mod read_ahead;
pub mod slot_store;
pub mod socket;
pub mod stored;
pub mod transport;
pub mod wire;
