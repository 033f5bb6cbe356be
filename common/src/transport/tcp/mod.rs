//! TLS 1.3 over TCP, which carries all requests to datanodes, and so all file bytes.
//!
//! A connection carries one exchange at a time, so a small request never queues behind a large one,
//! and closing the connection cancels its request. A caller keeps finished connections for its next
//! requests, and closes those that it does not use.
//!
//! Each direction of an exchange is a series of *frames*: a little-endian `u32` length and that many
//! bytes. The length 0 ends the direction. While a node works on a request it also sends keepalives,
//! which have the length 2³² − 1 and no bytes. So a caller who hears nothing for two seconds knows
//! that the node, or this connection to it, is dead.

mod connection;
mod door;
mod line;
mod pool;
mod port;
mod tls;

pub(super) use connection::Connection;
pub(super) use pool::{Exchange, Pool};
pub(super) use port::Port;
