//! Comparing two trees, and making one like the other.
//!
//! Each [`side`] lists its files in bytewise order, so that one pass finds their differences
//! ([`compare`]). A stored target gets those as one [`update`], which is staged and then published
//! as one version. `sync`, `cp`, `restore` and `undelete` differ only in what they compare.

mod compare;
mod copy;
mod diff;
mod download;
mod location;
mod restore;
mod side;
mod sync;
mod update;

pub use copy::CopyOptions;
pub(crate) use copy::copy;
pub(crate) use diff::diff;
pub(crate) use download::get_to_bucket;
pub(crate) use restore::{clear_fields, restore, undelete};
pub use sync::SyncOptions;
pub(crate) use sync::sync;
