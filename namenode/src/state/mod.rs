//! The replicated state, and the commands that change it. No clock, randomness or network.
//!
//! # Versions
//!
//! Each change to a dataset makes a new version. A row of the tree is *live*, and knows the version
//! since which it has been. When it is replaced or removed it is dropped at once, unless a *hold*
//! (a snapshot or a pin) is on a version that sees it; then it becomes *history*, with the version
//! until which it was live. So a snapshot is one row, a lookup of the present is one point read,
//! and a dataset that nobody holds leaves no garbage. [`undo`] holds all recent versions alike.
//!
//! # Space
//!
//! A pile counts the rows that point into it, and is freed with the last. A block is *doomed* when
//! its last pile is freed and no [stripe](stripes) needs it, and only doomed blocks are ever deleted whole.
//!
//! # Bounded commands
//!
//! What could be large (emptying a removed directory, pruning history after a hold ends, ending a
//! lease) is noted as a *chore*, which later commands work off a batch at a time.
//!
//! # Releases
//!
//! A log that one release wrote is replayed by the next, and must give the same rows. So what a
//! released command writes or refuses never changes, nor do the limits and batch sizes behind it.
//! The one exception is a command that no released client sends, and that would corrupt the state.

mod command;
mod commit;
mod datasets;
mod edit;
mod holds;
pub(crate) mod journal;
pub(crate) mod keys;
pub(crate) mod leases;
pub(crate) mod listing;
mod namespace;
pub mod objects;
pub(crate) mod operations;
mod publish;
pub(crate) mod queries;
mod quota;
mod recovery;
pub(crate) mod rights;
pub(crate) mod rows;
#[cfg(test)]
mod simulation;
pub(crate) mod slots;
mod stripes;
mod sweep;
mod tree;
mod txn;
pub(crate) mod undo;
pub(crate) mod users;

pub(crate) use command::{Action, Command, Logged, Policy, execute};
pub(crate) use commit::ensure;
pub(crate) use datasets::find as find_dataset;
pub(crate) use holds::pinned_already;
pub(crate) use recovery::{
    RECOVERY_LEASE, is_under_way as is_recovering, lacks_files, lineage, strays,
};
pub(crate) use sweep::has_chores;
pub(crate) use txn::{View, Visit, Writes, decode, storage};

/// [`Refusal::Storage`](phdfs_common::wire::Refusal::Storage) stops the namenode when it comes
/// from a command. Every other refusal is an answer.
pub(crate) type Result<T, E = phdfs_common::wire::Refusal> = std::result::Result<T, E>;
