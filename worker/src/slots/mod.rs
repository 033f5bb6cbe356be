//! Keeping this datanode's part of each slot loaded.

mod keeper;
mod listing;
mod load;
mod plan;
mod supply;

pub(crate) use keeper::keep;
