//! The phdfs namenode: the namespace, the two-layer pile manager, placement and consensus.
//!
//! `state` is everything that is replicated, including layer 2, and is changed only by commands
//! that `consensus` orders. `pile_manager` is layer 1 and the datanodes, in memory.

mod admission;
mod audit;
mod backup;
mod cache_miss_backoff;
mod chores;
mod compaction;
mod config;
mod consensus;
mod database;
#[cfg(test)]
mod encodings;
mod health;
mod jobs;
mod monitor;
mod node;
mod pile_manager;
mod read_leases;
mod recent_changes;
mod revocations;
mod service;
mod slots;
mod state;
mod submit;
mod wal;

pub use backup::{restore, salvage};
pub use config::{Config, Member, Timing};
pub use node::{Namenode, StartError};
